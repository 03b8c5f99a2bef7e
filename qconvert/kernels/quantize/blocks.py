"""Moving between a matrix, its blocks, and the one value that each block has."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.schemes.scheme import Scheme, Shape2

GPTQ_BLOCK_COLUMNS = 128
"""The most that `gptq_block` takes at once."""


def shape_of(matrix: Tensor) -> Shape2:
    rows, columns = matrix.shape
    return rows, columns


def to_blocks(matrix: Tensor, scheme: Scheme) -> Tensor:
    """One row for each block, filled up with zeros at the edges. A view where blocks are whole runs."""
    rows, columns = shape = shape_of(matrix)
    height, width = scheme.block_for(shape)
    down, across = scheme.scale_shape(shape)
    if (down * height, across * width) != shape:
        matrix = torch.nn.functional.pad(matrix, (0, across * width - columns, 0, down * height - rows))
    if height == 1:
        return matrix.contiguous().view(-1, width)
    return matrix.view(down, height, across, width).transpose(1, 2).reshape(down * across, -1).contiguous()


def spread(per_block: Tensor, scheme: Scheme, shape: Shape2, rows: slice = slice(None)) -> Tensor:
    """Each block's value at each of its elements, for some rows of a matrix of `shape`."""
    height, width = scheme.block_for(shape)
    start, stop, _ = rows.indices(shape[0])
    picked = rows if height == 1 else torch.arange(start, stop, device=per_block.device) // height
    return per_block[picked, :, None].expand(-1, -1, width).reshape(stop - start, -1)[:, : shape[1]]


@dataclass(frozen=True)
class ScaleCandidates:
    """What a scale search tries. Apart from `candidates` and `importance`, each tensor has one value for a block."""

    candidates: Tensor
    """Rows of (factor on the plain scale, nudge to the zero point)."""
    emphasis: float
    """The squared error of a weight x, in units of the plain scale, counts `1 + emphasis * x * x` times."""
    plain: Tensor
    """The scale that plain rounding takes."""
    middle: Tensor
    """The middle of the block's range."""
    outer: Tensor | None
    """Where scales are quantized too, the scale of the block's scale."""
    importance: Tensor | None = None
    """A factor on each weight's squared error, arranged as the blocks are."""
