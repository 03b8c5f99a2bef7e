"""Finding the scale of scales that fused layers share. A server keeps one for q, k and v, and would misread three."""

import math
from collections.abc import Mapping

from qconvert.engine.converter import finite_matrix
from qconvert.engine.crew import Crew
from qconvert.engine.device import Device
from qconvert.engine.views import Rescaling
from qconvert.planning.plan import Plan
from qconvert.schemes.scheme import Scheme

_HEADROOM = 2.0
"""For the largest scale that a search tries."""


def shared_scales(plan: Plan, vectors: Mapping[str, bytes], device: Device, crew: Crew) -> dict[str, float]:
    """Each is a power of two, so that its inverse, which the layout stores, is exact."""
    jobs = {job.record.name: job for job in plan.jobs}

    def needed(name: str) -> float:
        job, record = jobs[name], jobs[name].record
        assert record.form is not None and isinstance(record.form.scheme.scale, Scheme)
        top = record.form.scheme.grid.top * record.form.scheme.scale.grid.top
        tensor, _ = device.load(job.source)
        with device.computing(name):
            matrix = finite_matrix(tensor, job.source, record.view)
            if record.fold:
                matrix = Rescaling.of(record.fold, vectors, device.torch).apply(matrix)
            peak = max(abs(end.item()) for end in matrix.aminmax())
        return _HEADROOM * float(peak) / top

    names = [name for names in plan.scale_sharers for name in names]
    found = dict(zip(names, crew.start(needed, names, lambda n: jobs[n].source.nbytes, device.threads)(), strict=True))
    scales: dict[str, float] = {}
    for sharers in plan.scale_sharers:
        largest = max(2.0**-100, *(found[name] for name in sharers))
        scales |= dict.fromkeys(sharers, 2.0 ** math.ceil(math.log2(largest)))
    return scales
