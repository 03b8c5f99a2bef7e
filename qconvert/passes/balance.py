"""Column balance, after SINQ (arXiv 2509.22944).

Columns with small weights tend to meet large activations. Scaling them up before rounding gives them
the precision that they need, with no data.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qconvert.kernels import Kernels

_ROUNDS = 2
_CAP = 16.0
"""A weight counts as four times its row's typical size at most, so that one outlier cannot coarsen a whole column."""
_LIMIT = 16.0
_NO_CAP = 1e30


def column_scales(matrix: Tensor, kernels: Kernels) -> Tensor:
    """The float32 factors to divide the columns by. Their geometric mean is about 1."""
    height, width = matrix.shape
    low, high = kernels.ranges(matrix)
    unit = torch.maximum(high, -low).clamp_(min=1e-30).reciprocal_()  # keeps each row's squares in range
    logs = unit.new_zeros(width)
    for _ in range(_ROUNDS):
        inverse = (-logs).exp()
        rows = unit * (kernels.energy(matrix, unit, inverse, 1, _NO_CAP) / width).clamp_(min=1e-12).rsqrt_()
        energy = kernels.energy(matrix, rows, inverse, 0, _CAP)
        live = energy > 0
        logs = torch.where(live, logs + 0.5 * (energy / height).log(), 0.0)
        logs = torch.where(live, logs - logs.sum() / live.sum().clamp(min=1), 0.0).clamp_(-2.77, 2.77)
    return logs.exp()


def pooled(scales: Tensor, weights: Sequence[int]) -> Tensor:
    """One vector for matrices that must share it, as if they were stacked. `scales` has a row for each."""
    shares = scales.new_tensor(weights) / sum(weights)
    logs = (scales.square() * shares[:, None]).sum(dim=0).log() / 2
    return (logs - logs.mean()).exp()
