"""Column balance, after SINQ (arXiv 2509.22944).

Columns with small weights tend to meet large activations. Scaling them up before rounding gives them
the precision that they need, with no data.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.models.smoothing import SmoothingGroup

_ROUNDS = 2
_CAP = 16.0
"""A weight counts as four times its row's typical size at most, so that one outlier cannot coarsen a whole column."""
_LIMIT = 16.0
_TOLERATED = 1.5
"""A large column is scaled down only by what it has beyond this. Scaling down costs it precision, and
in some models (GPT-2) the slightly large columns are those that meet the largest activations."""


def column_scales(matrix: Tensor, kernels: Kernels) -> Tensor:
    """The float32 factors to divide the columns by. An ordinary column gets 1."""
    return column_scales_of([matrix], kernels)


def column_scales_of(chunks: Iterable[Tensor], kernels: Kernels) -> Tensor:
    """For a matrix in chunks of rows, which are gone through several times."""
    factors = _evened(chunks, None, kernels)
    for _ in range(_ROUNDS - 1):
        factors = _evened(chunks, factors, kernels)
    return factors.clamp(1 / _TOLERATED, 1) / factors


def _evened(chunks: Iterable[Tensor], factors: Tensor | None, kernels: Kernels) -> Tensor:
    """One round, which refines the factors that multiply the columns."""
    total = None
    for chunk in chunks:
        factors = chunk.new_ones(chunk.shape[1], dtype=torch.float32) if factors is None else factors
        energies = kernels.column_energies(chunk, factors, _CAP)
        total = energies if total is None else total.add_(energies)
    assert factors is not None and total is not None
    return kernels.balance_factors(factors, total, _LIMIT)


def pooled(scales: Tensor, weights: Sequence[int]) -> Tensor:
    """One vector for matrices that must share it, as if they were stacked. `scales` has a row for each."""
    shares = scales.new_tensor(weights) / sum(weights)
    return (scales.square() * shares[:, None]).sum(dim=0).sqrt()


def group_vectors(group: SmoothingGroup, scales: Tensor) -> dict[str, Tensor]:
    """The vectors for the feeder's rows and the readers' columns, by name."""
    rows = torch.cat([scales.new_ones(group.producer.shape[0] - group.length), scales])
    columns = scales.view(-1, 1, group.head_size).expand(-1, group.repeats, -1).reshape(-1)
    return {group.rows_vector: rows, group.columns_vector: columns}
