"""Builds the model and its calibration batches, and runs them through it one block at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch

from qconvert.calibration.batches import text_batches, user_batches
from qconvert.calibration.blockwise_model import BlockwiseModel, MaterializedBlock
from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.empty_model import build, disable_kv_cache, meta_copy
from qconvert.calibration.forward_threads import BatchPair, run_in_lockstep
from qconvert.calibration.inputs import CalibrationInputs
from qconvert.checkpoint.entry import ManifestEntry
from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import OutOfMemory, QConvertError
from qconvert.execution.device import Device, total_memory
from qconvert.execution.scheduler import Progress
from qconvert.methods import METHODS
from qconvert.planning.head_calibration import is_head
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan

Visit = Callable[[MaterializedBlock, list[BatchPair], dict[str, TensorJob]], None]
"""A callback for one block. It receives the block's pending jobs by name, and removes those that it completes."""

_SMALL_MODEL_WEIGHTS = 2 * 10**8


def compute_dtype(entries: Iterable[ManifestEntry], device: torch.device) -> torch.dtype:
    """float32 on a CPU or for a small model. Otherwise float16 for a float16 checkpoint, and bfloat16 for the rest."""
    chosen = [entry for entry in entries if entry.qspec]
    # Quantizing the embeddings as well must not change how the blocks are calibrated.
    quantized = [e.source for e in chosen if not is_head(e)] or [e.source for e in chosen]
    if device.type != "cuda" or sum(tensor.size for tensor in quantized) < _SMALL_MODEL_WEIGHTS:
        return torch.float32
    return torch.float16 if quantized[0].dtype == "F16" else torch.bfloat16


class SequentialRunner:
    def __init__(self, plan: Plan, device: Device, request: CalibrationInputs, progress: Progress | None) -> None:
        self.device, (data, model, trust_remote_code) = device, request
        with self._running():
            entries = plan.model_entries
            dtype = compute_dtype(entries, device.torch)
            empty = build(plan.source, dtype, trust_remote_code) if model is None else meta_copy(model)
            disable_kv_cache(empty)
            # A user's model may read a block's weights from outside the block, so keep all loaded if they are small.
            resident_bytes = min(filter(None, [total_memory(device.torch), plan.max_memory])) // 8
            self._weights = BlockwiseModel(empty, plan.source, entries, device, 0 if model is None else resident_bytes)
            if data is None or isinstance(data, TextDataset):
                self.batches = text_batches(self._weights, plan, data, device.torch, trust_remote_code, progress)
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

    def for_each_block(self, jobs: Mapping[str, TensorJob], visit: Visit, with_original: bool) -> list[TensorJob]:
        """Call `visit` on each block that holds some of `jobs`, and return the jobs that it did not complete."""
        weights, remaining = self._weights, dict(jobs)
        calls, device = self.batches.calls, self.device.torch
        heads = {name for name, job in jobs.items() if is_head(job.entry)}
        unvisited = {entry.name for binding in weights.bindings for entry in binding.source.entries}
        with self._running(), run_in_lockstep(weights.model, weights.blocks, calls, device, with_original) as paused:
            for module, pairs in paused:
                with weights.materialized(module) as block:
                    if pending := {name: job for name, job in remaining.items() if name in block.names}:
                        visit(block, pairs, pending)
                        remaining = {
                            name: job for name, job in remaining.items() if name in pending or name not in block.names
                        }
                    unvisited -= block.names
                    # Jobs may remain, such as unused experts, but computing the logits would not reach them.
                    past_heads = heads and heads.isdisjoint(remaining) and unvisited.isdisjoint(remaining)
                    if not remaining or past_heads:
                        break
                    for quantized in (False, True):
                        block.use(quantized)
                        for thread in filter(None, (pair.quantized if quantized else pair.original for pair in pairs)):
                            thread.advance()
                del block
        if jobs and len(remaining) == len(jobs):
            raise QConvertError("The calibration input reached none of the weights that are to be quantized.")
        return list(remaining.values())

    def parent_of_layer(self, weight: str) -> torch.nn.Module | None:
        """The module above the layer that holds a tensor of the checkpoint, whatever the model calls them."""
        for binding in self._weights.bindings:
            if any(entry.name == weight for entry in binding.source.entries):
                return self._weights.model.get_submodule(".".join(binding.slot.name.split(".")[:-2]))
        return None

    def run_weights_of(self, checkpoint: Checkpoint) -> None:
        """Run every batch through the model, which from now on has the weights of another checkpoint."""
        weights, device = self._weights, self.device.torch
        calls = [replace(call, keywords={**call.keywords, **self.batches.fewer_logits}) for call in self.batches.calls]
        with self._running():
            weights.switch_to(checkpoint)
            with run_in_lockstep(weights.model, weights.blocks, calls, device, with_original=False) as paused:
                for module, pairs in paused:
                    with weights.materialized(module):
                        for pair in pairs:
                            pair.quantized.advance()
