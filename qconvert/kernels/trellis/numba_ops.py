"""The `TrellisKernels` protocol on CPUs, and a matmul. Numba is imported only for work that is worth its start."""

import torch
from torch import Tensor

from qconvert.kernels.quantize.numba_ops import MIN_WEIGHTS, sized
from qconvert.kernels.quantize.reference import largest_finite
from qconvert.kernels.trellis import reference
from qconvert.kernels.trellis.constants import trellis_tables
from qconvert.schemes.grids import TRELLIS_RUN, TRELLIS_WINDOW, TrellisGrid
from qconvert.schemes.scheme import ceil_div


def _encode(
    original: Tensor | None, current: Tensor, upper: Tensor | None, error_weights: Tensor, errors: Tensor | None,
    grid: TrellisGrid,
) -> Tensor:  # fmt: skip
    from qconvert.kernels.trellis import numba_kernels

    (problems, columns, rows), codes = current.shape, torch.empty_like(current, dtype=torch.uint8)
    bands, tables = rows // TRELLIS_RUN, trellis_tables(grid, current.device)
    numba_kernels.encode(
        problems * bands, columns * TRELLIS_RUN << TRELLIS_WINDOW, original, current, upper, error_weights, codes,
        errors, *tables, grid.bits, bands, columns, upper is not None,
    )  # fmt: skip
    return codes


def encode(values: Tensor, error_weights: Tensor, grid: TrellisGrid) -> Tensor:
    return _encode(None, values[:, None], None, sized(error_weights, values.shape[1]), None, grid)[:, 0]


def encode_with_feedback(
    original: Tensor, current: Tensor, upper: Tensor, error_weights: Tensor, grid: TrellisGrid
) -> tuple[Tensor, Tensor]:
    (experts, columns, rows), errors = original.shape, torch.empty_like(original)
    upper, error_weights = sized(upper, experts * columns**2), sized(error_weights, experts * rows)
    return _encode(original, current.view_as(original), upper, error_weights, errors, grid), errors


def _words(codes: Tensor, rows: int, columns: int, grid: TrellisGrid) -> Tensor:
    """The loops take 16-bit words as they take 16-bit floats."""
    return sized(codes, ceil_div(rows, TRELLIS_RUN) * grid.band_bytes(columns)).view(torch.float16)


def dequantize(codes: Tensor, columns: int, grid: TrellisGrid, scale: Tensor, dtype: torch.dtype) -> Tensor:
    rows, limit = len(scale), largest_finite(dtype)
    if rows * columns < MIN_WEIGHTS or columns % 16:
        return reference.dequantize(codes, columns, grid, scale, dtype)
    from qconvert.kernels.trellis.numba_kernels import TILE_ROWS, decode

    tiles, gains = ceil_div(rows, TILE_ROWS), trellis_tables(grid, codes.device).gains
    matrix = scale.new_empty(tiles * TILE_ROWS, columns)
    decode(tiles, TILE_ROWS * columns, _words(codes, rows, columns, grid), gains, matrix, grid.bits, columns)
    return matrix[:rows].mul_(scale).clamp_(-limit, limit).to(dtype)


def multiply(x: Tensor, codes: Tensor, grid: TrellisGrid, scale: Tensor) -> Tensor:
    """`x @ matrix.T` for a float32 `x` [tokens, columns]. `columns` is a multiple of 16."""
    from qconvert.kernels.trellis import numba_kernels as loops

    (tokens, columns), rows = x.shape, len(scale)
    tiles, gains = ceil_div(rows, loops.TILE_ROWS), trellis_tables(grid, codes.device).gains
    y, words = x.new_empty(tiles * loops.TILE_ROWS, tokens), _words(codes, rows, columns, grid)
    loops.multiply(tiles, loops.TILE_ROWS * columns, x.contiguous(), words, gains, y, grid.bits, columns, tokens)
    return y[:rows].mul_(scale).T.contiguous()
