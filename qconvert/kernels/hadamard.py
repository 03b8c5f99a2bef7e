"""The block Hadamard rotation, computed as a small matmul on both CPU and GPU."""

import math
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from qconvert.kernels.tables import persistent_copy


def hadamard_segments(columns: int, block_size: int) -> Iterator[tuple[slice, int]]:
    """Yield (column range, block size): `block_size` while it fits, then smaller powers of two for the remainder."""
    start, size = 0, block_size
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
    return persistent_copy(matrix / math.sqrt(size), device)


def rotate(matrix: Tensor, block_size: int) -> Tensor:
    """Apply the block Hadamard rotation to each row of a float32 matrix. The rotation is its own inverse."""
    parts = [
        (matrix[:, segment].reshape(-1, size) @ _sylvester(size, matrix.device)).view(len(matrix), -1)
        for segment, size in hadamard_segments(matrix.shape[1], block_size)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
