"""Conversions between a matrix, its quantization blocks, and per-block values such as scales."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import Scheme, Shape2

GPTQ_BLOCK_COLUMNS = 128
"""The maximum number of columns in one `gptq_block` call."""


def shape_of(matrix: Tensor) -> Shape2:
    rows, columns = matrix.shape
    return rows, columns


def to_blocks(matrix: Tensor, scheme: Scheme) -> Tensor:
    """Reshape to [blocks, block size], zero-padded at the edges. Returns a view where possible."""
    rows, columns = shape = shape_of(matrix)
    height, width = scheme.block_for(shape)
    m, n = scheme.scale_shape(shape)
    if (m * height, n * width) != shape:
        matrix = torch.nn.functional.pad(matrix, (0, n * width - columns, 0, m * height - rows))
    if height == 1:
        return matrix.contiguous().view(-1, width)
    return matrix.view(m, height, n, width).transpose(1, 2).reshape(m * n, -1).contiguous()


def broadcast_blocks(per_block: Tensor, scheme: Scheme, shape: Shape2, rows: slice = slice(None)) -> Tensor:
    """Broadcast per-block values to per-element values, for the given rows of a matrix of `shape`."""
    height, width = scheme.block_for(shape)
    start, stop, _ = rows.indices(shape[0])
    picked = rows if height == 1 else torch.arange(start, stop, device=per_block.device) // height
    return per_block[picked, :, None].expand(-1, -1, width).reshape(stop - start, -1)[:, : shape[1]]


def add_blocks(matrix: Tensor, per_block: Tensor, scheme: Scheme) -> Tensor:
    """Add each block's value to its elements, in place."""
    shape = shape_of(matrix)
    height, width = scheme.block_for(shape)
    if height > 1 or shape[1] % width:
        return matrix.add_(broadcast_blocks(per_block, scheme, shape))
    matrix.view(shape[0], -1, width).add_(per_block[..., None])
    return matrix


@dataclass(frozen=True)
class ScaleCandidates:
    """The inputs of a scale search. Except for `candidates` and `importance`, tensors have one value per block."""

    candidates: Tensor
    """[candidates, 2]: a multiplier for the min-max scale, and a shift for the zero point."""
    emphasis: float
    """The squared error of a weight x, in units of the min-max scale, is weighted by `1 + emphasis * x * x`."""
    plain: Tensor
    """The min-max scale, which round-to-nearest uses."""
    middle: Tensor
    """The midpoint of the block's range."""
    outer: Tensor | None
    """With double quantization, the second-level scale that applies to the block's scale."""
    importance: Tensor | None = None
    """[blocks, block size]: a multiplier for each weight's squared error."""
    columns: int = 0
    """The width of the blocks' matrix, by which the CPU kernels decide whether Numba is worth starting."""


@dataclass(frozen=True)
class ErrorWeights:
    """How much the squared error of each weight x counts: `importance * (1 + emphasis * (x / block absmax) ** 2)`."""

    emphasis: float = 0.0
    importance: Tensor | None = None
    """Positive float32 [blocks, block size], or None for ones."""
    columns: int = 0
    """As in `ScaleCandidates`."""


@dataclass(frozen=True)
class Multiples:
    """A float32 value for each block, which must be stored as an integer of `grid` times the block's `unit`."""

    ideal: Tensor
    unit: Tensor
    grid: IntGrid
