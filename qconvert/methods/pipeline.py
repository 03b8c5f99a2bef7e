"""The passes in their order: transform, fit scales and round, correct."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.methods.balance import column_scales
from qconvert.methods.low_rank import low_rank_factors
from qconvert.methods.rounding import round_to_nearest, round_with_search
from qconvert.schemes.scheme import QuantSpec
from qconvert.weights.quantized import QuantizedWeight
from qconvert.weights.transform import transformed

_ALTERNATIONS = 4

Rounder = Callable[[Tensor], QuantizedWeight]


def quantize_matrix(
    matrix: Tensor,
    qspec: QuantSpec,
    method: str,
    kernels: Kernels,
    seed: int | None = None,
    outer: Tensor | None = None,
    detachable: bool = False,
) -> QuantizedWeight:
    """Quantize a finite [out, in] matrix. With a seed, rounding is stochastic.

    `outer` fixes its outermost scale. A `detachable` low-rank pair leaves a weight that is sound without it.
    """
    column_scale = column_scales(matrix, kernels).bfloat16() if qspec.column_scale else None
    matrix = transformed(matrix, column_scale, qspec.hadamard)
    rounded = rounder(qspec, method, kernels, seed, outer)
    if qspec.rank:
        alternations = 0 if method == "rtn" or detachable else _ALTERNATIONS
        weight = _corrected(matrix.float(), rounded, qspec.rank, alternations, kernels)
    else:
        weight = rounded(matrix)
    return replace(weight, column_scale=column_scale, hadamard=qspec.hadamard)


def rounder(
    qspec: QuantSpec, method: str, kernels: Kernels, seed: int | None = None, outer: Tensor | None = None
) -> Rounder:
    if method == "rtn":
        return partial(round_to_nearest, scheme=qspec.scheme, kernels=kernels, seed=seed, outer=outer)
    search = partial(round_with_search, scheme=qspec.scheme, kernels=kernels, seed=seed, outer=outer)
    return partial(search, emphasis=0.0) if qspec.hadamard else search  # after a rotation, no weight is special


def _corrected(matrix: Tensor, rounded: Rounder, rank: int, alternations: int, kernels: Kernels) -> QuantizedWeight:
    """Fit a low-rank pair to what rounding lost.

    With alternations (LoftQ, arXiv 2310.08659), also take the pair out before rounding, and refit the two
    in turn. The best result is kept, so alternating never does harm.
    """

    def attempt(target: Tensor) -> tuple[float, QuantizedWeight, Tensor, Tensor]:
        weight = rounded(target)
        residual = weight.decode(kernels).neg_().add_(matrix)
        up, down = low_rank_factors(residual, rank)
        residual.addmm_(up.float(), down.float(), alpha=-1)
        return kernels.compare(residual, residual)[:, 0].sum().item(), weight, up, down

    best = attempt(matrix)
    if alternations:
        up, down = low_rank_factors(matrix, rank)
        for _ in range(alternations):
            latest = attempt(torch.addmm(matrix, up.float(), down.float(), alpha=-1))
            best, (up, down) = min(best, latest, key=lambda result: result[0]), latest[2:]
    return replace(best[1], up=best[2], down=best[3])
