"""The Triton kernels that SwitchBack needs in addition to those in `matmul`. `reference` defines their results."""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import ROUND_MAGIC, inverse, tile_position


@triton.jit
def _tile(columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row and column indices."""
    row, column_tile = tile_position(columns, ROWS, COLUMNS)
    return row, column_tile * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _offsets(row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's element offsets and its in-bounds mask."""
    return row[:, None].to(tl.int64) * columns + column[None, :], (row[:, None] < rows) & (column[None, :] < columns)


@triton.jit
def find_absmax(
    weight: tl.tensor, absmax: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    ROWWISE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Atomically update `absmax` from one tile. Magnitudes are compared as integers, so that NaN propagates."""
    row, column = _tile(columns, ROWS, COLUMNS)
    offset, mask = _offsets(row, column, rows, columns)
    abs_w = tl.load(weight + offset, mask, other=0.0).to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    if ROWWISE:
        tl.atomic_max(absmax + row, tl.max(abs_w, 1), row < rows, sem="relaxed")
        tl.atomic_max(absmax + rows + column, tl.max(abs_w, 0), column < columns, sem="relaxed")
    else:
        tl.atomic_max(absmax, tl.max(tl.max(abs_w, 0)), sem="relaxed")


@triton.jit
def round_weight(
    weight: tl.tensor, scales: tl.tensor, codes: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    ROWWISE: tl.constexpr, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize one tile to int8, and optionally store it transposed."""
    row, column = _tile(columns, ROWS, COLUMNS)
    offset, mask = _offsets(row, column, rows, columns)
    tile = tl.load(weight + offset, mask, other=0.0).to(tl.float32)
    if not ROWWISE:
        tile *= inverse(tl.load(scales))
    elif TRANSPOSED:
        tile *= inverse(tl.load(scales + column, column < columns, other=0.0))[None, :]
    else:
        tile *= inverse(tl.load(scales + row, row < rows, other=0.0))[:, None]
    code = (tile + (ROUND_MAGIC + 128)).to(tl.int32, bitcast=True).to(tl.uint8)
    if TRANSPOSED:
        out_offset, out_mask = _offsets(column, row, columns, rows)
        tl.store(codes + out_offset, tl.trans(code), out_mask)
    else:
        tl.store(codes + offset, code, mask)


@triton.jit(do_not_specialize=["rows"])
def dequantize_per_token(
    x_codes: tl.tensor, scales: tl.tensor, x: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = _tile(columns, ROWS, COLUMNS)
    offset, mask = _offsets(row, column, rows, columns)
    tile = tl.load(x_codes + offset, mask).to(tl.float32) * tl.load(scales + row, row < rows)[:, None]
    tl.store(x + offset, tile, mask)
