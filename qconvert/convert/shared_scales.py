"""Computing the per-tensor scale that fused layers, such as q, k and v, must share."""

import math
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from qconvert.convert.matrices import scan_matrix, with_row_slices
from qconvert.execution.device import Device
from qconvert.kernels.quantize import Kernels
from qconvert.planning.jobs import TensorJob
from qconvert.schemes.scheme import Scheme
from qconvert.weights.views import FoldScales

_HEADROOM = 2.0
"""Leaves room for the largest scale that the search tries."""


def shared_scale(jobs: Sequence[TensorJob], vectors: Mapping[str, bytes], device: Device) -> float:
    """The scale is a power of two, so that its inverse, which the layout stores, is exact."""
    largest = 2.0**-100
    for job in jobs:
        scheme = job.qspec.scheme
        largest_code = scheme.grid.max_value * (
            scheme.scale.grid.max_value / _HEADROOM if isinstance(scheme.scale, Scheme) else 1
        )
        largest = max(largest, _absmax(job, vectors, device) / largest_code)
    return float(2.0 ** math.ceil(math.log2(largest)))


def _absmax(job: TensorJob, vectors: Mapping[str, bytes], device: Device) -> float:
    def absmax(chunks: Iterable[Tensor], _: Kernels) -> float:
        if job.entry.fold:
            fold = FoldScales.of(job.entry.fold, vectors, device.torch)
            chunks = (fold.of_rows(rows).apply(chunk) for rows, chunk in with_row_slices(chunks))
        return max(abs(float(end)) for chunk in chunks for end in chunk.aminmax())

    return scan_matrix(job, device, absmax)
