"""Data-free column balancing, after SINQ (arXiv 2509.22944).

Columns with small weights tend to have large activations, so they are scaled up before rounding.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.models.smoothing import SmoothingGroup

_OUTLIER_CAP = 16.0
"""Caps a squared weight, relative to its row's mean, so that one outlier cannot dominate its column's scale."""
_TYPICAL_CAP = 0.5
"""The cap in the second pass, which measures a column by its typical weights. A column that reads a massive activation
is small in most rows and huge in a few, so its mean square looks ordinary.
"""
_MAX_CORRECTION = 2.0
"""Limits the second pass: a column's huge weights grow with it, and coarsen the other weights of their groups."""
_MAX_SCALE = 16.0
_TOLERATED_RATIO = 1.5
"""A large column is scaled down only by its excess over this factor, because in some models (GPT-2) the slightly
large columns have the largest activations.
"""


def column_scales(matrix: Tensor, kernels: Kernels) -> Tensor:
    """The float32 factors to divide the columns by. An ordinary column gets 1."""
    return chunked_column_scales([matrix], kernels)


def chunked_column_scales(chunks: Iterable[Tensor], kernels: Kernels, matrices: int = 1) -> Tensor:
    """`column_scales` for a matrix in chunks of rows, which are iterated several times.

    The only chunk may instead be a stack of several `matrices`. The result is then [matrices, in].
    """
    factors = _refine_factors(chunks, None, _OUTLIER_CAP, kernels, matrices)
    # Under so low a cap, a column's measured magnitude changes with about the cube root of its true one.
    correction = _refine_factors(chunks, factors, _TYPICAL_CAP, kernels, matrices).div_(factors).pow_(3)
    factors.mul_(correction.clamp_(1 / _MAX_CORRECTION, _MAX_CORRECTION)).clamp_(1 / _MAX_SCALE, _MAX_SCALE)
    return (factors.clamp(1 / _TOLERATED_RATIO, 1) / factors).squeeze(0)


def _refine_factors(
    chunks: Iterable[Tensor], factors: Tensor | None, cap: float, kernels: Kernels, matrices: int
) -> Tensor:
    """One pass over the weights, which refines the factors that multiply the columns."""
    total = None
    for chunk in chunks:
        factors = chunk.new_ones(matrices, chunk.shape[1], dtype=torch.float32) if factors is None else factors
        squares = kernels.column_energies(chunk, factors, cap)
        total = squares if total is None else total.add_(squares)
    assert factors is not None and total is not None
    return kernels.balance_factors(factors, total.float(), _MAX_SCALE)


def pooled(scales: Tensor, weights: Sequence[int]) -> Tensor:
    """The weighted root mean square of `scales` [matrices, in], for matrices that must share one vector."""
    shares = scales.new_tensor(weights) / sum(weights)
    return (scales.square() * shares[:, None]).sum(dim=0).sqrt()


def group_vectors(group: SmoothingGroup, scales: Tensor) -> dict[str, Tensor]:
    """The vectors for the producer's rows and the consumers' columns, by name."""
    unscaled = scales.new_ones(group.sections, (group.producer.shape[0] - group.length) // group.sections)
    scaled = scales if group.degree == 1 else scales ** (1 / group.degree)
    rows = torch.cat([unscaled, scaled.view(group.sections, -1)], dim=1).flatten()
    columns = scales.view(-1, 1, group.head_size).expand(-1, group.repeats, -1).reshape(-1)
    return {group.rows_vector: rows, group.columns_vector: columns}
