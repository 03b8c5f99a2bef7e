"""Column balance, after SINQ (arXiv 2509.22944).

Columns with small weights tend to meet large activations. Scaling them up before rounding gives them
the precision that they need, with no data.
"""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import repeat

import torch
from torch import Tensor

from qconvert.kernels import Kernels

_ROUNDS = 2
_CAP = 16.0
"""A weight counts as four times its row's typical size at most, so that one outlier cannot coarsen a whole column."""
_LIMIT = math.log(16)
_TOLERATED = math.log(1.5)
"""A large column is scaled down only by what it has beyond this. Scaling down costs it precision, and
in some models (GPT-2) the slightly large columns are those that meet the largest activations."""
_NO_CAP = 1e30


def column_scales(matrix: Tensor, kernels: Kernels) -> Tensor:
    """The float32 factors to divide the columns by. An ordinary column gets 1."""
    return column_scales_of([matrix], kernels)


def column_scales_of(chunks: Iterable[Tensor], kernels: Kernels) -> Tensor:
    """For a matrix in chunks of rows, which are gone through several times."""
    units = []
    for chunk in chunks:
        (low, high), width = kernels.ranges(chunk), chunk.shape[1]
        units.append(torch.maximum(high, -low).clamp_(min=1e-30).reciprocal_())  # keeps each row's squares in range

    def energies(chunk: Tensor, unit: Tensor, inverse: Tensor) -> Tensor:
        rows = unit * (kernels.energy(chunk, unit, inverse, 1, _NO_CAP) / width).clamp_(min=1e-12).rsqrt_()
        return kernels.energy(chunk, rows, inverse, 0, _CAP)

    height, logs = sum(map(len, units)), units[0].new_zeros(width)
    for _ in range(_ROUNDS):
        energy = reduce(torch.add, map(energies, chunks, units, repeat((-logs).exp())))
        live = energy > 0
        logs = torch.where(live, logs + 0.5 * (energy / height).log(), 0.0)
        logs = torch.where(live, logs - logs.sum() / live.sum().clamp(min=1), 0.0).clamp_(-_LIMIT, _LIMIT)
    return (logs - logs.clamp(0, _TOLERATED)).exp()


def pooled(scales: Tensor, weights: Sequence[int]) -> Tensor:
    """One vector for matrices that must share it, as if they were stacked. `scales` has a row for each."""
    shares = scales.new_tensor(weights) / sum(weights)
    return (scales.square() * shares[:, None]).sum(dim=0).sqrt()
