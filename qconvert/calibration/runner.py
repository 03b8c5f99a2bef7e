"""Builds the model and its calibration batches, and runs them through it one block at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from qconvert.calibration.batches import sample_batches, text_batches, user_batches
from qconvert.calibration.blockwise_model import BlockwiseModel, MaterializedBlock
from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.empty_model import build, disable_kv_cache, meta_copy
from qconvert.calibration.forward_threads import Call, PausedGroups, run_in_lockstep
from qconvert.calibration.gradients import Gradients, output_gradients
from qconvert.calibration.hessians import BlockInputs
from qconvert.calibration.inputs import CalibrationInputs
from qconvert.calibration.offloading import Offloader
from qconvert.calibration.samples import Samples
from qconvert.checkpoint.entry import ManifestEntry
from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import OutOfMemory, QConvertError
from qconvert.execution.device import Device, free_memory, total_memory
from qconvert.execution.scheduler import Progress
from qconvert.methods import METHODS
from qconvert.planning.calibration_memory import calibration_memory, deciding_entries, runs_in_float32
from qconvert.planning.head_calibration import is_head
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan

Visit = Callable[[MaterializedBlock, BlockInputs, dict[str, TensorJob]], None]
"""A callback for one block. It receives the block's pending jobs by name, and removes those that it completes."""

_LIBRARY_BYTES = 2**29
"""GPU memory that CUDA takes outside torch's allocator, once cuBLAS, cuSOLVER and the kernels are loaded."""


def compute_dtype(entries: Iterable[ManifestEntry], device: torch.device) -> torch.dtype:
    """float32 on a CPU or for a small model. Otherwise float16 for a float16 checkpoint, and bfloat16 for the rest."""
    chosen = deciding_entries(entries)
    if runs_in_float32(chosen, device.type):
        return torch.float32
    return torch.float16 if chosen[0].source.dtype == "F16" else torch.bfloat16


def _hidden_state_budget(plan: Plan, device: torch.device, uses_text: bool) -> int | None:
    """The bytes of hidden states to keep on a GPU. None on the CPU, where there is nowhere else to keep them."""
    if device.type != "cuda":
        return None
    free = free_memory(device) - _LIBRARY_BYTES
    return calibration_memory(plan, device.type, uses_text).room(min(free, plan.max_memory or free))


class SequentialRunner:
    def __init__(self, plan: Plan, device: Device, request: CalibrationInputs, progress: Progress | None) -> None:
        self.device, (data, model, trust_remote_code) = device, request
        with self._running():
            entries, self._limited = plan.model_entries, plan.max_memory is not None
            budget = _hidden_state_budget(plan, device.torch, isinstance(data, TextDataset | None))
            dtype = compute_dtype(entries, device.torch)
            empty = build(plan.source, dtype, trust_remote_code) if model is None else meta_copy(model)
            disable_kv_cache(empty)
            # A user's model may read a block's weights from outside the block, so keep all loaded if they are small.
            resident_bytes = min(filter(None, [total_memory(device.torch), plan.max_memory])) // 8
            self._weights = BlockwiseModel(empty, plan.source, entries, device, 0 if model is None else resident_bytes)
            self._offloader = Offloader(device.torch, budget, empty.buffers(), return_memory=self._limited)
            if data is None or isinstance(data, TextDataset):
                self.batches = text_batches(self._weights, plan, data, device.torch, trust_remote_code, progress)
            elif isinstance(data, Samples):
                self.batches = sample_batches(self._weights, plan, data, device.torch, trust_remote_code)
            else:
                self.batches = user_batches(empty, data, plan, device.torch)
            methods = {job.choice.method for job in plan.jobs if job.calibrated}
            for name in () if plan.target.stores_transforms or plan.smoothing.groups else sorted(methods):
                if METHODS[name].balance:
                    self.batches.notes.append(
                        f"WARNING: {name} could only clip, because its scales cannot be folded. gptq needs no folding."
                    )
            if hasattr(empty, "set_experts_implementation"):  # the other implementations hide the routing
                empty.set_experts_implementation("eager")  # type: ignore[operator]

    @contextmanager
    def _running(self) -> Iterator[None]:
        fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # the fused fast path hides its matmuls from the observer
        try:
            with torch.inference_mode(False), torch.no_grad(), self.device.current():
                yield
        except torch.OutOfMemoryError:
            raise OutOfMemory(
                "The GPU ran out of memory in calibration. Lower --calibration-windows, or use --device cpu."
            ) from None
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)

    @contextmanager
    def _paused(self, calls: Sequence[Call], with_original: bool) -> Iterator[PausedGroups]:
        weights, offloader = self._weights, self._offloader
        with self._running():
            offloader.restore(weights.embeddings())
            with run_in_lockstep(weights.model, weights.blocks, calls, self.device.torch, with_original) as paused:
                yield paused
            if self._limited:  # the jobs that come next may use all of the limit
                offloader.evict(weights.embeddings())

    def for_each_block(
        self, jobs: Mapping[str, TensorJob], visit: Visit, with_original: bool, calls: Sequence[Call] = ()
    ) -> list[TensorJob]:
        """Call `visit` on each block that holds some of `jobs`, and return the jobs that it did not complete.

        By default all batches run, and otherwise the given `calls`.
        """
        weights, remaining = self._weights, dict(jobs)
        heads = {name for name, job in jobs.items() if is_head(job.entry)}
        unvisited = {entry.name for binding in weights.bindings for entry in binding.source.entries}
        with self._paused(calls or self.batches.calls, with_original) as paused:
            for module, pairs in paused:
                with weights.materialized(module) as block:
                    if pending := {name: job for name, job in remaining.items() if name in block.names}:
                        self._offloader.make_room(weights.embeddings())
                        visit(block, BlockInputs(pairs, self._offloader), pending)
                        remaining = {
                            name: job for name, job in remaining.items() if name in pending or name not in block.names
                        }
                    unvisited -= block.names
                    # Jobs may remain, such as unused experts, but computing the logits would not reach them.
                    past_heads = heads and heads.isdisjoint(remaining) and unvisited.isdisjoint(remaining)
                    if not remaining or past_heads:
                        break
                    self._offloader.restore(weights.embeddings())
                    for quantized in (False, True):
                        block.use(quantized)
                        threads = (pair.quantized if quantized else pair.original for pair in pairs)
                        self._offloader.advance(list(filter(None, threads)))
                del block
        if jobs and len(remaining) == len(jobs):
            raise QConvertError("The calibration input reached none of the weights that are to be quantized.")
        return list(remaining.values())

    def gradients(self, calls: Sequence[Call], spare_bytes: int | None) -> Gradients:
        with self._running():
            self._offloader.restore(self._weights.embeddings())
            return output_gradients(self._weights, calls, self.batches.is_text, spare_bytes, self.device.torch)

    def parent_of_layer(self, weight: str) -> torch.nn.Module | None:
        """The module above the layer that holds a tensor of the checkpoint, whatever the model calls them."""
        for binding in self._weights.bindings:
            if any(entry.name == weight for entry in binding.source.entries):
                return self._weights.model.get_submodule(".".join(binding.slot.name.split(".")[:-2]))
        return None

    def run_weights_of(self, checkpoint: Checkpoint) -> None:
        """Run every batch through the model with the weights of another checkpoint."""
        calls = [replace(call, keywords={**call.keywords, **self.batches.fewer_logits}) for call in self.batches.calls]
        original = self._weights.source
        with self._running():
            self._weights.switch_to(checkpoint)
        with self._paused(calls, with_original=False) as paused:
            for module, pairs in paused:
                with self._weights.materialized(module):
                    self._offloader.advance([pair.quantized for pair in pairs])
        with self._running():  # `--max-kl` may calibrate again
            self._weights.switch_to(original)
