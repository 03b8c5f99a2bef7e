"""Triton functions that read a weight's parts: scales, zero points and codes.

FORM is a `coding.MatmulConstants`. `lookups` holds the values of the weights' grid and of the scales', where they
are tables.
"""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import INTERPRETED

TWO_TO_23 = tl.constexpr(8388608.0)
TWO_TO_23_BITS = tl.constexpr(0x4B000000)


@triton.jit
def _fetch(pointer: tl.tensor) -> tl.tensor:
    """A load that leaves the tile in the threads that hold it, as `primitives.look_up` does, for any small type."""
    KIND: tl.constexpr = pointer.dtype.element_ty
    if INTERPRETED:
        item = tl.load(pointer)
    elif KIND.primitive_bitwidth == 8:
        item = tl.inline_asm_elementwise("ld.global.nc.u8 $0, [$1];", "=r,l", [pointer], tl.int32, True, 1)
    elif KIND.primitive_bitwidth == 16:
        item = tl.inline_asm_elementwise("ld.global.nc.b16 $0, [$1];", "=h,l", [pointer], tl.int16, True, 1)
        item = item.to(KIND, bitcast=True)
    else:
        item = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [pointer], tl.float32, True, 1)
    return item


@triton.jit
def _above_two_to_23(code: tl.tensor) -> tl.tensor:
    """`code + 2 ** 23`, without a conversion."""
    return (code | TWO_TO_23_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _value(code: tl.tensor, table: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    """The float32 number for each code."""
    if LEVEL.kind == "int":
        number = _above_two_to_23(code) - (TWO_TO_23 - LEVEL.lowest)
    elif LEVEL.kind == "float":
        # Moved to a float32's fields, a minifloat is right but for its exponent's bias, subnormals included.
        SIGN: tl.constexpr = 1 << (LEVEL.bits - 1)
        raw = ((code & (SIGN - 1)) << (23 - LEVEL.mantissa)) | ((code & SIGN) << (32 - LEVEL.bits))
        number = raw.to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (LEVEL.bits - 2 - LEVEL.mantissa))
    else:
        number = _fetch(table + code.to(tl.uint32))
    return number


@triton.jit
def _plain_scale(pointer: tl.tensor) -> tl.tensor:
    scale = _fetch(pointer)
    if scale.dtype.is_int():  # E8M0, whose lowest power of two is a subnormal float32
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scale.to(tl.float32)


@triton.jit
def _block(place: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    if SIDE > 1:
        place = (place.to(tl.uint32) // SIDE).to(place.dtype)
    return place


@triton.jit
def scales_and_zeros(
    parts: tl.tuple, lookups: tl.tuple, expert: tl.tensor, row: tl.tensor, column: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and the zero point's code at places inside the matrix. Without zero points, the code of 0."""
    LEVEL: tl.constexpr = FORM.weights
    down, across = _block(row, LEVEL.height), _block(column, LEVEL.width)
    stored = parts.scale + expert * FORM.stack.scale + down * LEVEL.across + across
    if parts.scale_scale is None:
        scale = _plain_scale(stored)
    else:
        OUTER: tl.constexpr = FORM.scales
        outer = parts.scale_scale + expert * FORM.stack.scale_scale + _block(down, OUTER.height) * OUTER.across
        if OUTER.across > 1:
            outer += _block(across, OUTER.width)
        scale = _value(_fetch(stored).to(tl.int32), lookups[1], OUTER) * _plain_scale(outer)
    if parts.zero is None:
        zero = tl.full(scale.shape, -LEVEL.lowest, tl.int32)
    else:
        bit = across * LEVEL.bits
        byte = _fetch(parts.zero + expert * FORM.stack.zero + down * LEVEL.zero_bytes + (bit >> 3))
        zero = (byte.to(tl.int32) >> (bit & 7)) & ((1 << LEVEL.bits) - 1)
    return scale, zero


@triton.jit
def _nibble(word: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Four bits as a float. They stay where they are, in the mantissa of a power of two that makes them whole."""
    MAGIC: tl.constexpr = TWO_TO_23_BITS - (SHIFT << 23)
    if INTERPRETED:
        raw = (word & (15 << SHIFT)) | MAGIC
    else:
        operands = [word, tl.full((), 15 << SHIFT, tl.int32), tl.full((), MAGIC, tl.int32)]
        raw = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
    return raw.to(tl.float32, bitcast=True) - TWO_TO_23 / (1 << SHIFT)


@triton.jit
def _shuffled(code: tl.tensor, table: tl.tensor) -> tl.tensor:
    """`table[code % 16]`. Each thread of a warp holds one entry, which the others read from its register."""
    if INTERPRETED:
        number = tl.load(table + (code & 15))
    else:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        SHUFFLE: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        number = tl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [_fetch(table + (lane & 15)), code], tl.float32, True, 1)
    return number


@triton.jit
def _values_of_words(word: tl.tensor, table: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    """The numbers for all codes in 32-bit words. An integer grid's are counted from 0: see `scales_and_zeros`."""
    word = tl.interleave(word, word >> 16)
    if LEVEL.bits == 4 and LEVEL.kind == "int":
        even = tl.interleave(_nibble(word, 0), _nibble(word, 8))
        number = tl.interleave(even, tl.interleave(_nibble(word, 4), _nibble(word, 12)))
    else:
        code = tl.interleave(word, word >> 8)
        if LEVEL.bits == 4:
            number = _shuffled(tl.interleave(code, code >> 4), table)
        elif LEVEL.kind == "int":
            number = _above_two_to_23(code & 255) - TWO_TO_23
        else:
            number = _value(code & 255, table, LEVEL)
    return number


@triton.jit
def load_runs(
    parts: tl.tuple, lookups: tl.tuple, expert: tl.tensor, row: tl.tensor, start: tl.tensor,
    FORM: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """[rows, RUNS, RUN] numbers from the column `start` on, and each run's scale and zero. A thread has whole runs."""
    LEVEL: tl.constexpr = FORM.weights
    EACH: tl.constexpr = 32 // LEVEL.bits
    words = (parts.codes + expert * FORM.stack.codes).to(tl.pointer_type(tl.int32))
    place = start // EACH + tl.arange(0, RUNS * RUN // EACH)[None, :]
    words += row[:, None] * (FORM.columns // EACH) + place
    first = start + tl.arange(0, RUNS) * RUN
    if FORM.columns % (RUNS * RUN) == 0:
        word = tl.load(words, eviction_policy="evict_first")
    else:
        word = tl.load(words, place < FORM.columns // EACH, other=0, eviction_policy="evict_first")
        first = tl.minimum(first, FORM.columns - RUN)
    scale, zero = scales_and_zeros(parts, lookups, expert, row[:, None], first[None, :], FORM)
    number = _values_of_words(word, lookups[0], LEVEL)
    return tl.reshape(number, (row.shape[0], RUNS, RUN)), scale, zero.to(tl.float32)


@triton.jit
def load_core(
    parts: tl.tuple, lookups: tl.tuple, row: tl.tensor, start: tl.tensor,
    FORM: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A float32 tile of `(grid[codes] - grid[zero]) * scale`. Past the last column it is finite, but not zero."""
    number, scale, zero = load_runs(parts, lookups, 0, row, start, FORM, RUNS, RUN)
    if FORM.weights.kind == "int":
        number -= zero[:, :, None]
    return tl.reshape(number * scale[:, :, None], (row.shape[0], RUNS * RUN))


@triton.jit
def _spread(each: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = each.shape[0]
    SPANS: tl.constexpr = each.shape[1]
    return tl.reshape(tl.broadcast_to(each[:, :, None], (ROWS, SPANS, TIMES)), (ROWS, SPANS * TIMES))


@triton.jit
def as_word(scale: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """A float32 scale, with the zero point in place of its last byte. A 16-bit scale loses nothing."""
    return ((scale.to(tl.int32, bitcast=True) + 128) & -256) | zero


@triton.jit
def decode_tile(
    byte: tl.tensor, word: tl.tensor, table: tl.tensor, KIND: tl.constexpr, LEVEL: tl.constexpr, UNPACK: tl.constexpr
) -> tl.tensor:
    """Weights of type KIND, from bytes of codes and an `as_word` for each span. UNPACK is from `assembly`.

    Triton decodes straight into the tensor cores' registers only if all here comes from loads and constants.
    """
    BYTES: tl.constexpr = byte.shape[1] // word.shape[1]
    zero = word & 255
    if INTERPRETED or UNPACK is None:
        code = byte.to(tl.int32)
        if LEVEL.bits == 4:
            code = tl.interleave(code & 15, code >> 4)
        SPAN: tl.constexpr = BYTES * 8 // LEVEL.bits
        if LEVEL.kind == "int":
            number = _above_two_to_23(code) - _spread(_above_two_to_23(zero), SPAN)
        else:
            number = _value(code, table, LEVEL)
        tile = (number * _spread((word & -256).to(tl.float32, bitcast=True), SPAN)).to(KIND)
    else:
        scale = tl.inline_asm_elementwise(UNPACK.double, "=r,r", [word], tl.int32, True, 1)
        operands = [byte, _spread(scale, BYTES), _spread(zero * 0x10001 + UNPACK.minus_magic, BYTES)]
        pair = tl.inline_asm_elementwise(UNPACK.four, "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r", operands, tl.int32, True, 4)
        low, high = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (tl.int16, tl.int16), True, 1)
        tile = tl.interleave(low, high).to(KIND, bitcast=True)
    return tile
