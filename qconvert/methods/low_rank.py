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
_solver_lock = threading.Lock()
"""torch loads its CUDA solvers on first use, which fails if threads for two GPUs do it at the same time."""


def _orthonormal(tall: Tensor) -> Tensor:
    """An orthonormal basis of the columns, by Cholesky QR, which needs far fewer kernel launches than Householder."""
    tall = torch.nn.functional.normalize(tall.double(), dim=0, eps=1e-150)
    identity = torch.eye(tall.shape[1], dtype=tall.dtype, device=tall.device)
    # The ridge term allows rank-deficient input. The missing directions get near-zero norm, and have no effect.
    gram = torch.addmm(identity, tall.T, tall, beta=1e-13)
    with _solver_lock:
        factor, _ = torch.linalg.cholesky_ex(gram, upper=True)
    basis: Tensor = tall @ torch.linalg.solve_triangular(factor, identity, upper=True)
    return basis.float()


def low_rank_factors(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """bfloat16 factors `up` [out, rank] and `down` [rank, in] that approximate a float32 matrix's truncated SVD.

    Rows of zeros get zeros in `up`.
    """
    width = min(rank + _OVERSAMPLING, *matrix.shape)
    generator = torch.Generator(matrix.device).manual_seed(0)
    left = matrix.new_empty(len(matrix), width).normal_(std=len(matrix) ** -0.5, generator=generator)
    for iteration in range(_ITERATIONS + 1):
        right = _orthonormal(matrix.T @ (_orthonormal(left) if iteration else left))
        left = matrix @ right

    left64 = left.double()
    eigenvalues, directions = torch.linalg.eigh((left64.T @ left64).cpu().nan_to_num(0, 0, 0))
    directions = directions[:, -rank:].flip(1)
    # Split each singular value evenly, so that both factors also fit float16 for ordinary weights.
    root = eigenvalues[-rank:].flip(0).clamp(min=0) ** 0.25
    to_up = (directions * torch.where(root > 0, 1 / root, 0)).to(matrix.device)
    to_down = (directions * root).to(matrix.device)
    return (left64 @ to_up).bfloat16(), (to_down.T @ right.double().T).bfloat16().contiguous()


def round_with_low_rank(
    matrix: Tensor, rounded: Callable[[Tensor], QuantizedWeight], rank: int, alternations: int, kernels: Kernels
) -> QuantizedWeight:
    """Quantize, and fit low-rank factors to the residual.

    Each alternation (LoftQ, arXiv 2310.08659) subtracts the factors before rounding and then refits them.
    The best result is kept, so alternating never increases the error.
    """

    def attempt(target: Tensor) -> tuple[float, QuantizedWeight, Tensor, Tensor]:
        weight = rounded(target)
        residual = weight.decode(kernels).neg_().add_(matrix)
        up, down = low_rank_factors(residual, rank)
        residual.addmm_(up.float(), down.float(), alpha=-1)
        return kernels.row_error_stats(residual, residual)[:, 0].sum().item(), weight, up, down

    best = attempt(matrix)
    if alternations:
        up, down = low_rank_factors(matrix, rank)
        for _ in range(alternations):
            latest = attempt(torch.addmm(matrix, up.float(), down.float(), alpha=-1))
            best, (up, down) = min(best, latest, key=lambda result: result[0]), latest[2:]
    return replace(best[1], up=best[2], down=best[3])


def weighted_low_rank_factors(
    error: Tensor, inputs: Sequence[ActivationStats], rank: int, damping: float
) -> tuple[Tensor, Tensor]:
    """The low-rank factors that minimize the output error (QERA, arXiv 2410.06040).

    With the Hessian as C Cᵀ they are SVD(error C) C⁻¹: `error` projected onto the leading left singular vectors.
    """
    tokens = sum(s.tokens for s in inputs)
    hessian = torch.zeros_like(inputs[0].hessian)
    for s in inputs:
        hessian.add_(s.hessian, alpha=s.tokens / tokens).diagonal().add_(s.damping_term(damping) * s.tokens / tokens)
    leading, _ = low_rank_factors(error @ cholesky(hessian.div_(hessian.diagonal().mean())), rank)
    basis = torch.nn.functional.normalize(leading.float(), dim=0, eps=1e-30)
    down = basis.T @ error
    root = torch.linalg.vector_norm(down, dim=1).sqrt_().clamp_(min=1e-15)  # split evenly, to suit float16 too
    return (basis * root).bfloat16(), (down / root[:, None]).bfloat16()
