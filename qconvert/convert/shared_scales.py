"""Finding the per-tensor scale that fused layers share. A server keeps one for q, k and v."""

import math
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from qconvert.convert.matrices import numbered, survey
from qconvert.kernels.quantize import Kernels
from qconvert.planning.plan import Plan, TensorJob
from qconvert.runtime.device import Device
from qconvert.runtime.executor import Executor, TaskBatch
from qconvert.runtime.scheduler import Scheduler
from qconvert.schemes.scheme import Scheme
from qconvert.weights.views import FoldScales

_HEADROOM = 2.0
"""For the largest scale that a search tries."""


def shared_scales(
    plan: Plan, vectors: Mapping[str, bytes], executor: Executor, scheduler: Scheduler
) -> dict[str, float]:
    jobs = {job.entry.name: job for job in plan.jobs}
    groups = [[jobs[name] for name in names] for names in plan.scale_sharers]

    def size(group: Sequence[TensorJob]) -> int:
        return sum(job.source.nbytes for job in group)

    scales = executor.compute(
        scheduler, lambda device, group: shared_scale(group, vectors, device), TaskBatch(groups, size)
    )()
    return {name: scale for names, scale in zip(plan.scale_sharers, scales, strict=True) for name in names}


def shared_scale(jobs: Sequence[TensorJob], vectors: Mapping[str, bytes], device: Device) -> float:
    """A power of two, so that its inverse, which the layout stores, is exact."""
    largest = 2.0**-100
    for job in jobs:
        scheme = job.qspec.scheme
        reach = scheme.grid.top * (scheme.scale.grid.top / _HEADROOM if isinstance(scheme.scale, Scheme) else 1)
        largest = max(largest, _peak(job, vectors, device) / reach)
    return float(2.0 ** math.ceil(math.log2(largest)))


def _peak(job: TensorJob, vectors: Mapping[str, bytes], device: Device) -> float:
    def peak(chunks: Iterable[Tensor], _: Kernels) -> float:
        if job.entry.fold:
            fold = FoldScales.of(job.entry.fold, vectors, device.torch)
            chunks = (fold.of_rows(rows).apply(chunk) for rows, chunk in numbered(chunks))
        return max(abs(float(end)) for chunk in chunks for end in chunk.aminmax())

    return survey(job, device, peak)
