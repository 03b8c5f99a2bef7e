"""Computing the per-tensor scale that fused layers, such as q, k and v, must share."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from qconvert.convert.matrices import scan_matrices, with_row_slices
from qconvert.execution.device import Device
from qconvert.kernels.quantize import Kernels
from qconvert.planning.jobs import TensorJob
from qconvert.schemes.scheme import Scheme
from qconvert.weights.views import FoldScales

_HEADROOM = 2.0
"""Leaves room for the largest scale that the search tries."""


def shared_scales(
    scale_sets: Sequence[Sequence[TensorJob]], vectors: Mapping[str, bytes], device: Device
) -> dict[str, float]:
    """Each tensor's scale. It is a power of two, so that its inverse, which the layout stores, is exact."""

    def absmaxes(stack: Sequence[TensorJob], chunks: Iterable[Tensor], _: Kernels) -> list[float]:
        if fold := FoldScales.of_stack([job.entry for job in stack], vectors, device.torch):
            chunks = (fold.of_rows(rows).apply(chunk) for rows, chunk in with_row_slices(chunks))
        ends = [end(chunk.view(len(stack), -1), dim=1) for chunk in chunks for end in (torch.amin, torch.amax)]
        return torch.stack(ends).abs().amax(dim=0).tolist()

    found = iter(scan_matrices([job for jobs in scale_sets for job in jobs], device, absmaxes))
    scales: dict[str, float] = {}
    for jobs in scale_sets:
        largest = max(2.0**-100, *(next(found) / _largest_code(job.qspec.scheme) for job in jobs))
        scales |= {job.entry.name: 2.0 ** math.ceil(math.log2(largest)) for job in jobs}
    return scales


def _largest_code(scheme: Scheme) -> float:
    return scheme.grid.max_value * (scheme.scale.grid.max_value / _HEADROOM if isinstance(scheme.scale, Scheme) else 1)
