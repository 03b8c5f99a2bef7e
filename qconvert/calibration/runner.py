"""A model with its calibration batches, ready to be walked through."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch

from qconvert.calibration.batches import own_batches, text_batches
from qconvert.calibration.blockwise_model import BlockwiseModel, MaterializedBlock
from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.empty_model import build, switch_caches_off, weightless_copy
from qconvert.calibration.forward_threads import BatchPair, walk
from qconvert.calibration.inputs import CalibrationInputs
from qconvert.checkpoint.entry import ManifestEntry
from qconvert.errors import OutOfMemory, QConvertError
from qconvert.methods import METHODS
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan
from qconvert.runtime.device import Device, total_memory
from qconvert.runtime.scheduler import Progress

Visit = Callable[[MaterializedBlock, list[BatchPair], dict[str, TensorJob]], None]
"""Is given the jobs that a block holds, and takes out those that it has done."""

_SMALL_MODEL = 2 * 10**8


def running_dtype(entries: Iterable[ManifestEntry], device: torch.device) -> torch.dtype:
    """float32 where it costs little. Otherwise float16 for a model that was made in it, and bfloat16 for the rest."""
    quantized = [entry.source for entry in entries if entry.qspec]
    if device.type != "cuda" or sum(tensor.size for tensor in quantized) < _SMALL_MODEL:
        return torch.float32
    return torch.float16 if quantized[0].dtype == "F16" else torch.bfloat16


class SequentialRunner:
    def __init__(self, plan: Plan, device: Device, request: CalibrationInputs, progress: Progress | None) -> None:
        self.device, (data, model, trust) = device, request
        with self._running():
            entries = [job.entry for job in plan.jobs]
            dtype = running_dtype(entries, device.torch)
            blank = build(plan.source, dtype, trust) if model is None else weightless_copy(model)
            switch_caches_off(blank)
            # A user's own code may reach into its blocks from outside, so it gets all its weights if that is cheap.
            cheap = min(filter(None, [total_memory(device.torch), plan.max_memory])) // 8
            self._weights = BlockwiseModel(blank, plan.source, entries, device, 0 if model is None else cheap)
            if data is None or isinstance(data, TextDataset):
                self.batches = text_batches(self._weights, plan, data, device.torch, trust, progress)
            else:
                self.batches = own_batches(blank, data, plan, device.torch)
            methods = {job.choice.method for job in plan.jobs if job.calibrated}
            for name in () if plan.target.stores_transforms or plan.smoothing.groups else sorted(methods):
                if METHODS[name].balance:
                    self.batches.notes.append(
                        f"WARNING: with no fold for its scales, {name} could only clip. gptq needs none."
                    )
            if hasattr(blank, "set_experts_implementation"):  # its other ways hide which tokens an expert gets
                blank.set_experts_implementation("eager")  # type: ignore[operator]

    @contextmanager
    def _running(self) -> Iterator[None]:
        fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # it hides its products too
        try:
            with torch.inference_mode(False), torch.no_grad(), self.device.current():
                yield
        except torch.OutOfMemoryError:
            raise OutOfMemory(
                "The GPU ran out of memory in calibration. Lower --calibration-windows, or use --device cpu."
            ) from None
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)

    def walk(self, jobs: Mapping[str, TensorJob], visit: Visit, beside_original: bool) -> list[TensorJob]:
        """Visit each block that holds some of `jobs`, and return those that are left."""
        weights, left = self._weights, dict(jobs)
        calls, device = self.batches.calls, self.device.torch
        with self._running(), walk(weights.model, weights.blocks, calls, device, beside_original) as stops:
            for module, pairs in stops:
                with weights.materialized(module) as block:
                    held = [name for name in left if name in block.names]
                    if pending := {name: left[name] for name in held}:
                        visit(block, pairs, pending)
                        left = {name: job for name, job in left.items() if name in pending or name not in block.names}
                    if not left:
                        break
                    for rounded in (False, True):
                        block.use(rounded)
                        for run in filter(None, (pair.rounded if rounded else pair.original for pair in pairs)):
                            run.advance()
                del block
        if jobs and len(left) == len(jobs):
            raise QConvertError("The calibration input reached none of the weights that are to be quantized.")
        return list(left.values())
