"""The block Hadamard rotation. It is a small matrix product, which the BLAS of either device does well."""

import math
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from qconvert.kernels.tables import lasting


def stretches(columns: int, widest: int) -> Iterator[tuple[slice, int]]:
    """Stretches of columns and their run size: `widest` while that fits, then ever smaller powers of two."""
    start, size = 0, widest
    while start < columns:
        stop = start + (columns - start) // size * size
        if stop > start:
            yield slice(start, stop), size
        start, size = stop, size // 2


@lru_cache(maxsize=32)
def _sylvester(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return lasting(matrix / math.sqrt(size), device)


def rotate(matrix: Tensor, widest: int) -> Tensor:
    """Rotate each row of a float32 matrix, run by run. The rotation is its own inverse."""
    parts = [
        (matrix[:, stretch].reshape(-1, size) @ _sylvester(size, matrix.device)).view(len(matrix), -1)
        for stretch, size in stretches(matrix.shape[1], widest)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
