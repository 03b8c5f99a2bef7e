"""The passes in their order, for a matrix whose inputs are known."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.methods.activation_stats import ActivationStats
from qconvert.methods.awq import Consumer, HeadSharing, blended_scales, searched_scales
from qconvert.methods.balance import column_scales
from qconvert.methods.gptq import Decomposition, Unsolvable, cholesky, round_with_feedback
from qconvert.methods.low_rank import low_rank_factors
from qconvert.methods.rounding import round_with_search
from qconvert.schemes.scheme import QuantSpec
from qconvert.weights.quantized import QuantizedWeight
from qconvert.weights.transform import transformed


@dataclass(frozen=True)
class Approach:
    method: str
    drift: float = 0.0
    """The share of earlier layers' error that this one makes up for (after GPTAQ, arXiv 2504.02692)."""
    damping: float = 0.01


def scales_for(
    consumers: list[Consumer], method: str, balance: Tensor, sharing: HeadSharing, kernels: Kernels
) -> Tensor:
    if method == "awq":
        return searched_scales(consumers, balance, sharing, kernels)
    return blended_scales(consumers, balance, sharing)


def quantize_calibrated(
    matrix: Tensor,
    qspec: QuantSpec,
    inputs: list[ActivationStats],
    approach: Approach,
    kernels: Kernels,
    outer: Tensor | None = None,
) -> QuantizedWeight:
    """Rows that `inputs` leaves out are rounded as if all columns mattered alike."""
    column_scale = None
    if qspec.column_scale:
        consumers, balance = [Consumer(matrix, qspec, inputs)], column_scales(matrix, kernels)
        column_scale = scales_for(consumers, approach.method, balance, HeadSharing(), kernels).bfloat16()
    target = transformed(matrix, column_scale, qspec.hadamard).to(torch.float32, copy=True)
    inputs = [one.through(None, column_scale, qspec.hadamard) for one in inputs]

    importance, parts = torch.ones_like(target), []
    for one in inputs:
        squares = one.hessian.diagonal() + one.ridge(approach.damping)
        importance[one.rows] = squares / squares.mean()
        if approach.method == "gptq":
            parts.append((one.rows, decomposition := Decomposition.of(one, approach.damping)))
            if approach.drift and one.drift is not None:
                alive = target[one.rows].any(dim=1, keepdim=True)
                target[one.rows] += decomposition.solve(one.drift).mul_(alive * approach.drift)
    if not target.isfinite().all():
        raise Unsolvable("the correction is not finite")
    weight = round_with_search(target, qspec.scheme, kernels, outer=outer, emphasis=0.0, importance=importance)
    del importance
    if parts:
        weight = replace(weight, codes=round_with_feedback(target, weight, parts, kernels))
    del parts
    if qspec.rank:
        up, down = _weighted_factors(target.sub_(weight.decode(kernels)), inputs, qspec.rank, approach.damping)
        weight = replace(weight, up=up, down=down)
    return replace(weight, column_scale=column_scale, hadamard=qspec.hadamard)


def _weighted_factors(lost: Tensor, inputs: list[ActivationStats], rank: int, damping: float) -> tuple[Tensor, Tensor]:
    """The pair that restores most output (QERA, arXiv 2410.06040).

    With the Hessian as C Cᵀ that is SVD(lost C) C⁻¹, which is `lost` projected onto the leading left singular vectors.
    """
    tokens = sum(one.tokens for one in inputs)
    hessian = torch.zeros_like(inputs[0].hessian)
    for one in inputs:
        hessian.add_(one.hessian, alpha=one.tokens / tokens).diagonal().add_(one.ridge(damping) * one.tokens / tokens)
    leading, _ = low_rank_factors(lost @ cholesky(hessian.div_(hessian.diagonal().mean())), rank)
    basis = torch.nn.functional.normalize(leading.float(), dim=0, eps=1e-30)
    down = basis.T @ lost
    root = torch.linalg.vector_norm(down, dim=1).sqrt_().clamp_(min=1e-15)  # split evenly, to suit float16 too
    return (basis * root).bfloat16(), (down / root[:, None]).bfloat16()
