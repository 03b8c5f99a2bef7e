"""The constants and Triton functions that programs of several kinds share."""

import triton
import triton.language as tl

# Adding 1.5 * 2^23 rounds a small float to an integer, ties to even, and leaves that in the low bits.
ROUNDER = tl.constexpr(12582912.0)
ROUNDER_BITS = tl.constexpr(0x4B400000)
SMALLEST_SCALE = tl.constexpr(2.0**-126)
LARGEST_SCALE = tl.constexpr(2.0**127)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def look_up(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`table[index]` for 32-bit entries.

    Triton gives each `tl.load` a thread layout of its own, and moves the tile there and back through
    shared memory. An elementwise instruction leaves the tile where it is, which halves the kernels' work.
    """
    if INTERPRETED:
        entry = tl.load(table + index)
    else:
        word = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [table + index], tl.int32, True, 1)
        entry = word.to(table.dtype.element_ty, bitcast=True)
    return entry


@triton.jit
def clamp(x: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, tl.full((), LOW, tl.float32)), tl.full((), HIGH, tl.float32))


@triton.jit
def inverse(scale: tl.tensor) -> tl.tensor:
    usable = tl.abs(scale) >= SMALLEST_SCALE
    return tl.where(usable, tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), tl.where(usable, scale, 1.0)), 0.0)


@triton.jit
def own_tile(columns: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, in 64 bits, and its place across the matrix."""
    across = tl.cdiv(columns, WIDTH)
    program = tl.program_id(0)
    return (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS), program % across


@triton.jit
def load_rows(matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Some columns of some rows, as float32, with zeros past the edges."""
    inside = (row[:, None] < rows) & (column < columns)
    return tl.load(matrix + row[:, None] * columns + column, inside, other=0.0).to(tl.float32)
