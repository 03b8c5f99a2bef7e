"""The Triton programs that training adds to those of `products`. `reference` says what they compute."""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import ROUNDER, inverse, own_tile


@triton.jit
def _tile(columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows and columns."""
    row, across = own_tile(columns, ROWS, COLUMNS)
    return row, across * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _places(row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a tile's elements are, and which of them exist."""
    return row[:, None].to(tl.int64) * columns + column[None, :], (row[:, None] < rows) & (column[None, :] < columns)


@triton.jit
def find_peaks(
    weight: tl.tensor, peaks: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    ROWWISE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Raise `peaks` to the largest sizes in a tile. They are compared by their bits, so that a NaN wins."""
    row, column = _tile(columns, ROWS, COLUMNS)
    place, inside = _places(row, column, rows, columns)
    sizes = tl.load(weight + place, inside, other=0.0).to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    if ROWWISE:
        tl.atomic_max(peaks + row, tl.max(sizes, 1), row < rows, sem="relaxed")
        tl.atomic_max(peaks + rows + column, tl.max(sizes, 0), column < columns, sem="relaxed")
    else:
        tl.atomic_max(peaks, tl.max(tl.max(sizes, 0)), sem="relaxed")


@triton.jit
def round_weight(
    weight: tl.tensor, scales: tl.tensor, codes: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    ROWWISE: tl.constexpr, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Round a tile, and transpose it on its way out."""
    row, column = _tile(columns, ROWS, COLUMNS)
    place, inside = _places(row, column, rows, columns)
    tile = tl.load(weight + place, inside, other=0.0).to(tl.float32)
    if not ROWWISE:
        tile *= inverse(tl.load(scales))
    elif TRANSPOSED:
        tile *= inverse(tl.load(scales + column, column < columns, other=0.0))[None, :]
    else:
        tile *= inverse(tl.load(scales + row, row < rows, other=0.0))[:, None]
    code = (tile + (ROUNDER + 128)).to(tl.int32, bitcast=True).to(tl.uint8)
    if TRANSPOSED:
        target, within = _places(column, row, columns, rows)
        tl.store(codes + target, tl.trans(code), within)
    else:
        tl.store(codes + place, code, inside)


@triton.jit(do_not_specialize=["rows"])
def restore_tokens(
    line: tl.tensor, scales: tl.tensor, x: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = _tile(columns, ROWS, COLUMNS)
    place, inside = _places(row, column, rows, columns)
    tile = tl.load(line + place, inside).to(tl.float32) * tl.load(scales + row, row < rows)[:, None]
    tl.store(x + place, tile, inside)
