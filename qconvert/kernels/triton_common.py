"""Constants and Triton functions shared by several kernels."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

# Adding 1.5 * 2^23 rounds a small float to an integer, ties to even, and leaves that in the low bits.
ROUND_MAGIC = tl.constexpr(12582912.0)
ROUND_MAGIC_BITS = tl.constexpr(0x4B400000)
SMALLEST_SCALE = tl.constexpr(2.0**-126)
LARGEST_SCALE = tl.constexpr(2.0**127)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def look_up(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`table[index]` for 32-bit entries.

    Triton gives each `tl.load` its own thread layout, and converts the tile to it and back through shared memory.
    Inline PTX keeps the current layout, which halves the kernels' work.
    """
    if INTERPRETED:
        entry = tl.load(table + index)
    else:
        word = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [table + index], tl.int32, True, 1)
        entry = word.to(table.dtype.element_ty, bitcast=True)
    return entry


@triton.jit
def stack(items: tl.tuple) -> tl.tensor:
    """Join 2 ** n tensors, in order, along n new axes of size 2. Each thread keeps its own elements."""
    HALF: tl.constexpr = len(items) // 2
    if HALF == 0:
        whole = items[0]
    else:
        pairs = ()
        for i in tl.static_range(HALF):
            pairs += (tl.join(items[i], items[i + HALF]),)
        whole = stack(pairs)
    return whole


@triton.jit
def clamp(x: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, tl.full((), LOW, tl.float32)), tl.full((), HIGH, tl.float32))


@triton.jit
def inverse(scale: tl.tensor) -> tl.tensor:
    usable = tl.abs(scale) >= SMALLEST_SCALE
    return tl.where(usable, tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), tl.where(usable, scale, 1.0)), 0.0)


@triton.jit
def tile_position(columns: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's int64 row indices, and the index of its tile along the columns."""
    column_tiles = tl.cdiv(columns, WIDTH)
    pid = tl.program_id(0)
    return (pid // column_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS), pid % column_tiles


@triton.jit
def masked_load(pointer: tl.tensor, offset: tl.tensor, LENGTH: tl.constexpr, IN_BOUNDS: tl.constexpr) -> tl.tensor:
    if IN_BOUNDS:
        tile = tl.load(pointer + offset)
    else:
        tile = tl.load(pointer + offset, offset < LENGTH, other=0.0)
    return tile


@triton.jit
def load_rows(matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Load a tile as float32, with zeros where it is out of bounds."""
    mask = (row[:, None] < rows) & (column < columns)
    return tl.load(matrix + row[:, None] * columns + column, mask, other=0.0).to(tl.float32)


@triton.jit
def wait_for_prior_kernel() -> None:
    """On Hopper and later, kernels use programmatic dependent launch and must call this before any memory access."""
    if not INTERPRETED:  # noqa: SIM102 (Triton prunes one condition at a time)
        if cuda_capability_geq(9, 0):
            tl.extra.cuda.gdc_wait()


@triton.jit
def allow_next_kernel() -> None:
    """Let the next kernel start, and run as far as its `wait_for_prior_kernel`."""
    if not INTERPRETED:  # noqa: SIM102
        if cuda_capability_geq(9, 0):
            tl.extra.cuda.gdc_launch_dependents()
