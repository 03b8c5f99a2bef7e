"""The low-rank correction: a seeded, randomized SVD."""

import threading

import torch
from torch import Tensor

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
