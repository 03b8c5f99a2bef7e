"""Triton functions that load and decode a quantized weight's codes, scales and zero points.

SPEC is a `MatmulConstants` and FORMAT is a `CodeFormat`. `luts` holds the lookup tables of the weight grid and the
scale grid. A chunk is CHUNK consecutive columns that one thread holds and that share a scale.
"""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import INTERPRETED, stack

TWO_TO_23 = tl.constexpr(8388608.0)
TWO_TO_23_BITS = tl.constexpr(0x4B000000)


@triton.jit
def _fetch(pointer: tl.tensor) -> tl.tensor:
    """A load that keeps the tile's thread layout, like `triton_common.look_up`, for types of 8, 16 or 32 bits."""
    DTYPE: tl.constexpr = pointer.dtype.element_ty
    if INTERPRETED:
        item = tl.load(pointer)
    elif DTYPE.primitive_bitwidth == 8:
        item = tl.inline_asm_elementwise("ld.global.nc.u8 $0, [$1];", "=r,l", [pointer], tl.int32, True, 1)
    elif DTYPE.primitive_bitwidth == 16:
        item = tl.inline_asm_elementwise("ld.global.nc.b16 $0, [$1];", "=h,l", [pointer], tl.int16, True, 1)
        item = item.to(DTYPE, bitcast=True)
    else:
        item = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [pointer], tl.float32, True, 1)
    return item


@triton.jit
def _plus_two_to_23(code: tl.tensor) -> tl.tensor:
    """`code + 2 ** 23` as a float32, without an int-to-float conversion."""
    return (code | TWO_TO_23_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _value(code: tl.tensor, table: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The float32 value of each code."""
    if FORMAT.kind == "int":
        value = _plus_two_to_23(code) - (TWO_TO_23 - FORMAT.lowest)
    elif FORMAT.kind == "float":
        # Shift the minifloat's fields into a float32, then correct the exponent bias. This also handles subnormals.
        SIGN: tl.constexpr = 1 << (FORMAT.bits - 1)
        raw = ((code & (SIGN - 1)) << (23 - FORMAT.mantissa)) | ((code & SIGN) << (32 - FORMAT.bits))
        value = raw.to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (FORMAT.bits - 2 - FORMAT.mantissa))
    else:
        value = _fetch(table + code.to(tl.uint32))
    return value


@triton.jit
def _load_scale(pointer: tl.tensor) -> tl.tensor:
    scale = _fetch(pointer)
    if scale.dtype.is_int():  # E8M0, whose lowest power of two is a subnormal float32
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scale.to(tl.float32)


@triton.jit
def _block_index(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    if SIZE > 1:
        index = (index.to(tl.uint32) // SIZE).to(index.dtype)
    return index


@triton.jit
def _load_code(stream: tl.tensor, index: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Code number `index` of a packed row."""
    BITS: tl.constexpr = FORMAT.bits
    bit = index * BITS
    window = _fetch(stream + (bit >> 3)).to(tl.int32)
    if 8 % BITS != 0:  # the code may end in the next byte
        window |= _fetch(stream + ((bit + BITS - 1) >> 3)).to(tl.int32) << 8
    return (window >> (bit & 7)) & ((1 << BITS) - 1)


@triton.jit
def scales_and_zeros(
    parts: tl.tuple, luts: tl.tuple, expert: tl.tensor, row: tl.tensor, column: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and zero-point code at in-bounds (row, column) positions. Symmetric schemes get the code of 0."""
    FORMAT: tl.constexpr = SPEC.weights
    i, j = _block_index(row, FORMAT.block_rows), _block_index(column, FORMAT.block_columns)
    stored = parts.scale + expert * SPEC.strides.scale + i * FORMAT.blocks_per_row + j
    if parts.scale_scale is None:
        scale = _load_scale(stored)
    else:
        OUTER: tl.constexpr = SPEC.scales
        outer = (
            parts.scale_scale
            + expert * SPEC.strides.scale_scale
            + _block_index(i, OUTER.block_rows) * OUTER.blocks_per_row
        )
        if OUTER.blocks_per_row > 1:
            outer += _block_index(j, OUTER.block_columns)
        scale = _value(_fetch(stored).to(tl.int32), luts[1], OUTER) * _load_scale(outer)
    if parts.zero is None:
        zero = tl.full(scale.shape, -FORMAT.lowest, tl.int32)
    else:
        zero = _load_code(parts.zero + expert * SPEC.strides.zero + i * FORMAT.zero_row_bytes, j, FORMAT)
    return scale, zero


@triton.jit
def zero_value(zero: tl.tensor, parts: tl.tuple, luts: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """The float32 that is subtracted from decoded codes. Integer codes are decoded as unsigned."""
    FORMAT: tl.constexpr = SPEC.weights
    if FORMAT.kind == "int":
        value = zero.to(tl.float32)
    elif parts.zero is None:
        value = tl.zeros(zero.shape, tl.float32)
    else:
        value = _value(zero, luts[0], FORMAT)
    return value


@triton.jit
def _bit_field(word: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """BITS bits from bit SHIFT on as a float, by masking them into a mantissa in which bit SHIFT is worth 1."""
    MASK: tl.constexpr = ((1 << BITS) - 1) << SHIFT
    MAGIC: tl.constexpr = TWO_TO_23_BITS - (SHIFT << 23)
    if INTERPRETED:
        raw = (word & MASK) | MAGIC
    else:
        operands = [word, tl.full((), MASK, tl.int32), tl.full((), MAGIC, tl.int32)]
        raw = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
    return raw.to(tl.float32, bitcast=True) - TWO_TO_23 / (1 << SHIFT)


@triton.jit
def _shuffle_lookup(code: tl.tensor, table: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`table[code % SIZE]` as a warp shuffle: each lane holds one of up to 32 entries in a register."""
    if INTERPRETED:
        value = tl.load(table + (code & (SIZE - 1)))
    else:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        SHUFFLE: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        entry = _fetch(table + (lane & (SIZE - 1)))
        value = tl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [entry, code], tl.float32, True, 1)
    return value


@triton.jit
def _decode_words(word: tl.tensor, table: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Decode the 4- or 8-bit codes in 32-bit words. Integers stay unsigned: the caller subtracts the zero point."""
    word = tl.interleave(word, word >> 16)
    if FORMAT.bits == 4 and FORMAT.kind == "int":
        even = tl.interleave(_bit_field(word, 0, 4), _bit_field(word, 8, 4))
        value = tl.interleave(even, tl.interleave(_bit_field(word, 4, 4), _bit_field(word, 12, 4)))
    else:
        code = tl.interleave(word, word >> 8)
        if FORMAT.bits == 4:
            value = _shuffle_lookup(tl.interleave(code, code >> 4), table, 16)
        elif FORMAT.kind == "int":
            value = _plus_two_to_23(code & 255) - TWO_TO_23
        else:
            value = _value(code & 255, table, FORMAT)
    return value


@triton.jit
def _decode_stream(words: tl.tuple, table: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Like `_decode_words` for other widths, whose codes cross words. A tuple of `bits` words holds 32 codes."""
    BITS: tl.constexpr = FORMAT.bits
    windows = ()  # one starts at every 16th bit, so each code lies in the low 23 bits of some window
    for i in tl.static_range(BITS):
        high = (words[i].to(tl.uint32) >> 16).to(tl.int32)
        if i + 1 < BITS:
            high |= words[i + 1] << 16
        windows += (words[i], high)
    values = ()
    for bit in tl.static_range(0, 32 * BITS, BITS):
        if FORMAT.kind == "int":
            values += (_bit_field(windows[bit // 16], bit % 16, BITS),)
        else:
            values += (windows[bit // 16] >> (bit % 16),)
    value = tl.reshape(stack(values), (words[0].shape[0], 32 * words[0].shape[1]))
    if FORMAT.kind != "int":
        if BITS <= 5:
            value = _shuffle_lookup(value, table, 1 << BITS)
        else:
            value = _value(value & ((1 << BITS) - 1), table, FORMAT)
    return value


@triton.jit
def load_chunks(
    parts: tl.tuple, luts: tl.tuple, expert: tl.tensor, row: tl.tensor, start: tl.tensor,
    SPEC: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Unscaled values [rows, CHUNKS, CHUNK] from column `start` on, with scales and `zero_value`s [rows, CHUNKS]."""
    FORMAT: tl.constexpr = SPEC.weights
    BITS: tl.constexpr = FORMAT.bits
    ROW_WORDS: tl.constexpr = SPEC.columns * BITS // 32
    EVEN: tl.constexpr = SPEC.columns % (CHUNKS * CHUNK) == 0
    words = (parts.codes + expert * SPEC.strides.codes).to(tl.pointer_type(tl.int32))
    if BITS % 4 == 0:
        PER_WORD: tl.constexpr = 32 // BITS
        index = start // PER_WORD + tl.arange(0, CHUNKS * CHUNK // PER_WORD)[None, :]
        words += row[:, None] * ROW_WORDS + index
        if EVEN:
            word = tl.load(words, eviction_policy="evict_first")
        else:
            word = tl.load(words, index < ROW_WORDS, other=0, eviction_policy="evict_first")
    else:
        index = start // 32 + tl.arange(0, CHUNKS * CHUNK // 32)[None, :]
        if not EVEN:
            index = tl.minimum(index, SPEC.columns // 32 - 1)
        words += row[:, None] * ROW_WORDS + index * BITS
        flat = tl.reshape(words, (words.numel,))  # in 2-D, Triton would give consecutive threads different rows
        stream = ()
        for i in tl.static_range(BITS):
            stream += (tl.reshape(tl.load(flat + i), words.shape),)
    first = start + tl.arange(0, CHUNKS) * CHUNK
    if not EVEN:
        first = tl.minimum(first, SPEC.columns - CHUNK)
    scale, zero = scales_and_zeros(parts, luts, expert, row[:, None], first[None, :], SPEC)
    if BITS % 4 == 0:
        value = _decode_words(word, luts[0], FORMAT)
    else:
        value = _decode_stream(stream, luts[0], FORMAT)
    return tl.reshape(value, (row.shape[0], CHUNKS, CHUNK)), scale, zero_value(zero, parts, luts, SPEC)


@triton.jit
def load_weight(
    parts: tl.tuple, luts: tl.tuple, expert: tl.tensor, row: tl.tensor, start: tl.tensor,
    SPEC: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A float32 tile of `(grid[codes] - grid[zero]) * scale`. Out-of-bounds columns are finite, but not zero."""
    value, scale, zero = load_chunks(parts, luts, expert, row, start, SPEC, CHUNKS, CHUNK)
    if SPEC.weights.kind == "int" or parts.zero is not None:
        value -= zero[:, :, None]
    return tl.reshape(value * scale[:, :, None], (row.shape[0], CHUNKS * CHUNK))


@triton.jit
def _repeat(x: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = x.shape[0]
    SPANS: tl.constexpr = x.shape[1]
    return tl.reshape(tl.broadcast_to(x[:, :, None], (ROWS, SPANS, TIMES)), (ROWS, SPANS * TIMES))


@triton.jit
def pack_scale_zero(scale: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """Pack a zero point into the low byte of a float32 scale. This is lossless for 16-bit scales."""
    return ((scale.to(tl.int32, bitcast=True) + 128) & -256) | zero


@triton.jit
def decode_tile(
    byte: tl.tensor, word: tl.tensor, table: tl.tensor, DTYPE: tl.constexpr, FORMAT: tl.constexpr, UNPACK: tl.constexpr
) -> tl.tensor:
    """Dequantize code bytes to DTYPE, given one `pack_scale_zero` word per span. UNPACK is a `ptx.UnpackPtx`.

    Triton decodes directly into tensor-core registers only if every input here comes from a load or a constant.
    """
    BYTES: tl.constexpr = byte.shape[1] // word.shape[1]
    zero = word & 255
    if INTERPRETED or UNPACK is None:
        code = byte.to(tl.int32)
        if FORMAT.bits == 4:
            code = tl.interleave(code & 15, code >> 4)
        SPAN: tl.constexpr = BYTES * 8 // FORMAT.bits
        if FORMAT.kind == "int":
            value = _plus_two_to_23(code) - _repeat(_plus_two_to_23(zero), SPAN)
        else:
            value = _value(code, table, FORMAT)
        tile = (value * _repeat((word & -256).to(tl.float32, bitcast=True), SPAN)).to(DTYPE)
    else:
        scale = tl.inline_asm_elementwise(UNPACK.broadcast, "=r,r", [word], tl.int32, True, 1)
        operands = [byte, _repeat(scale, BYTES), _repeat(zero * 0x10001 + UNPACK.zero_bias, BYTES)]
        pair = tl.inline_asm_elementwise(UNPACK.unpack, "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r", operands, tl.int32, True, 4)
        low, high = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (tl.int16, tl.int16), True, 1)
        tile = tl.interleave(low, high).to(DTYPE, bitcast=True)
    return tile
