"""Triton functions that decode trellis codes."""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import INTERPRETED, ROUND_MAGIC, ROUND_MAGIC_BITS, look_up, masked_load, stack
from qconvert.schemes import grids

RUN = tl.constexpr(grids.TRELLIS_RUN)
WINDOWS = tl.constexpr(1 << grids.TRELLIS_WINDOW)
MULTIPLIER = tl.constexpr(grids.TRELLIS_MULTIPLIER)
MAX_VALUE = tl.constexpr(grids.TRELLIS_MAX)


@triton.jit
def value_plus(window: tl.tensor, ADDEND: tl.constexpr) -> tl.tensor:
    """A window's int32 value, plus ADDEND."""
    hashed = window.to(tl.uint32) * MULTIPLIER
    start = tl.full((), ADDEND - MAX_VALUE, tl.int32)
    if INTERPRETED:
        value = ((hashed & 255) + (hashed >> 8 & 255) + (hashed >> 16 & 255) + (hashed >> 24)).to(tl.int32) + start
    else:
        SUM_OF_BYTES: tl.constexpr = "dp4a.u32.u32 $0, $1, 0x01010101, $2;"
        value = tl.inline_asm_elementwise(SUM_OF_BYTES, "=r,r,r", [hashed, start], tl.int32, True, 1)
    return value


@triton.jit
def _band(codes: tl.tensor, tile: tl.tensor, columns: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    return codes + (tile // 4).to(tl.int64) * (RUN * BITS // 8 * columns + (columns + 3) // 4 * 2)


@triton.jit
def load_gain_codes(
    codes: tl.tensor, tile: tl.tensor, start: tl.tensor, columns: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The packed gain codes [tiles, WIDTH / 2] for `decode_rows`. Triton does not prefetch so small a load itself."""
    byte = start // 2 + tl.arange(0, WIDTH // 2)[None, :]
    gain_codes = _band(codes, tile, columns, BITS) + RUN * BITS // 8 * columns
    return masked_load(gain_codes, byte, (columns + 1) // 2, columns % WIDTH == 0)


@triton.jit
def decode_rows(
    codes: tl.tensor, gains: tl.tensor, gain_codes: tl.tensor, tile: tl.tensor, start: tl.tensor,
    columns: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """WIDTH columns from `start` on, of the 16 rows of each `tile` [tiles, 1], without the rows' scales.

    The result is 16 float32 tensors [tiles, WIDTH]. Out-of-bounds columns are finite, but not zero.
    """
    WORDS: tl.constexpr = RUN * BITS // 16
    band, column = (
        _band(codes, tile, columns, BITS).to(tl.pointer_type(tl.uint16)),
        start + tl.arange(0, WIDTH)[None, :],
    )
    gain = look_up(gains, tl.interleave(gain_codes.to(tl.uint32) & 15, gain_codes.to(tl.uint32) >> 4))
    words = ()
    for i in tl.static_range(BITS + 1):
        pointer = band + (tile % 4 * BITS + i) % WORDS * columns
        words += (masked_load(pointer, column, columns, columns % WIDTH == 0).to(tl.uint32),)
    values = ()
    for bit in tl.static_range(0, 16 * BITS, BITS):
        window = (words[bit // 16] | words[bit // 16 + 1] << 16) >> (bit % 16) & (WINDOWS - 1)
        shifted = value_plus(window, ROUND_MAGIC_BITS).to(tl.float32, bitcast=True)
        if INTERPRETED:  # its `fma` rounds twice
            values += ((shifted - ROUND_MAGIC) * gain,)
        else:
            values += (tl.fma(shifted, gain, -ROUND_MAGIC * gain),)
    return values


@triton.jit
def as_tile(rows: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    """The result of `decode_rows` as one tensor [16 * tiles, width].

    Triton lays a tile out in shared memory along the axis that was joined last. Joining the columns again makes that
    the axis in which neighbouring threads differ, which avoids bank conflicts.
    """
    TILES: tl.constexpr = rows[0].shape[0]
    WIDTH: tl.constexpr = rows[0].shape[1]
    tile = tl.permute(tl.reshape(stack(rows), (TILES, WIDTH, 16)), (0, 2, 1))
    even, odd = tl.split(tl.reshape(tile, (16 * TILES, WIDTH // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    columns = first.to(DTYPE), second.to(DTYPE), third.to(DTYPE), fourth.to(DTYPE)
    return tl.reshape(stack(columns), (16 * TILES, WIDTH))
