"""The low-rank correction: a seeded, randomized SVD."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.methods.activation_stats import ActivationStats
from qconvert.methods.gptq import cholesky
from qconvert.weights.quantized import QuantizedWeight

_OVERSAMPLING = 16
_ITERATIONS = 3
_solver = threading.Lock()
"""torch loads its CUDA solvers at the first call, and fails if threads for two cards make that call together."""


def _orthonormal(tall: Tensor) -> Tensor:
    """An orthonormal basis of the columns, by Cholesky QR: a few small launches, where Householder takes many."""
    tall = torch.nn.functional.normalize(tall.double(), dim=0, eps=1e-150)
    identity = torch.eye(tall.shape[1], dtype=tall.dtype, device=tall.device)
    # The ridge lets a matrix of lower rank through; its missing directions come out short, and count for nothing.
    gram = torch.addmm(identity, tall.T, tall, beta=1e-13)
    with _solver:
        factor, _ = torch.linalg.cholesky_ex(gram, upper=True)
    basis: Tensor = tall @ torch.linalg.solve_triangular(factor, identity, upper=True)
    return basis.float()


def low_rank_factors(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """bfloat16 `up` and `down` whose product is close to the best of that rank for a float32 matrix.

    Rows of zeros get zeros in `up`.
    """
    width = min(rank + _OVERSAMPLING, *matrix.shape)
    generator = torch.Generator(matrix.device).manual_seed(0)
    left = matrix.new_empty(len(matrix), width).normal_(std=len(matrix) ** -0.5, generator=generator)
    for iteration in range(_ITERATIONS + 1):
        right = _orthonormal(matrix.T @ (_orthonormal(left) if iteration else left))
        left = matrix @ right

    left64 = left.double()
    energies, directions = torch.linalg.eigh((left64.T @ left64).cpu().nan_to_num(0, 0, 0))
    directions = directions[:, -rank:].flip(1)
    # Split each singular value evenly, so that both factors also fit float16 for ordinary weights.
    root = energies[-rank:].flip(0).clamp(min=0) ** 0.25
    to_up = (directions * torch.where(root > 0, 1 / root, 0)).to(matrix.device)
    to_down = (directions * root).to(matrix.device)
    return (left64 @ to_up).bfloat16(), (to_down.T @ right.double().T).bfloat16().contiguous()


def round_with_low_rank(
    matrix: Tensor, rounded: Callable[[Tensor], QuantizedWeight], rank: int, alternations: int, kernels: Kernels
) -> QuantizedWeight:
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


def weighted_low_rank_factors(
    lost: Tensor, inputs: Sequence[ActivationStats], rank: int, damping: float
) -> tuple[Tensor, Tensor]:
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
