"""Finding the scale of scales that fused layers share. A server keeps one for q, k and v, and would misread three."""

import math
from collections.abc import Mapping, Sequence

from qconvert.engine.converter import finite_matrix
from qconvert.engine.crew import Crew
from qconvert.engine.device import Device
from qconvert.engine.views import Rescaling
from qconvert.planning.plan import Job, Plan
from qconvert.schemes.scheme import Scheme

_HEADROOM = 2.0
"""For the largest scale that a search tries."""


def shared_scales(plan: Plan, vectors: Mapping[str, bytes], device: Device, crew: Crew) -> dict[str, float]:
    jobs = {job.record.name: job for job in plan.jobs}
    groups = [[jobs[name] for name in names] for names in plan.scale_sharers]

    def size(group: Sequence[Job]) -> int:
        return sum(job.source.nbytes for job in group)

    scales = crew.start(lambda group: shared_scale(group, vectors, device), groups, size, device.threads)()
    return {name: scale for names, scale in zip(plan.scale_sharers, scales, strict=True) for name in names}


def shared_scale(jobs: Sequence[Job], vectors: Mapping[str, bytes], device: Device) -> float:
    """A power of two, so that its inverse, which the layout stores, is exact."""
    largest = 2.0**-100
    for job in jobs:
        record, scheme = job.record, job.form.scheme
        assert isinstance(scheme.scale, Scheme)
        tensor, _ = device.load(job.source)
        with device.computing(record.name):
            matrix = finite_matrix(tensor, job.source, record.view)
            if record.fold:
                matrix = Rescaling.of(record.fold, vectors, device.torch).apply(matrix)
            peak = max(abs(float(end)) for end in matrix.aminmax())
        largest = max(largest, _HEADROOM * peak / (scheme.grid.top * scheme.scale.grid.top))
    return float(2.0 ** math.ceil(math.log2(largest)))
