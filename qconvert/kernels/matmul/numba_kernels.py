"""The matmul for CPUs. It decodes the weight 64 columns at a time, and computes in float32.

Each lane holds four adjacent codes, so the 64 columns become four vectors, and column `4 * i + j` is lane i of vector
j. The input is put in that order, because it is much smaller than the weight. The scheme is given at run time, so the
loops compile once for all schemes.
"""

import numpy as np

from qconvert.kernels import numba_vectors as v
from qconvert.kernels.numba_launch import Bytes, Floats, Ints, Loop, Weights, inlined
from qconvert.kernels.numba_vectors import LANES, Value
from qconvert.kernels.quantize.numba_kernels import ROUND_MAGIC_BITS, bfloat16_bits, read, read_eight, widen

ROWS = 12 if "+avx512f" in v.FEATURES else 6
"""The rows that are multiplied together. Each has a vector of sums, and those must fit in the registers."""
CHUNK = 64
INTEGER, SMALL_TABLE, FLOAT, TABLE = range(4)
"""The ways to decode a code. A small table has 16 values, and it and FLOAT have no zero point."""
_PREFETCH_BYTES = 2048
_SQRT_HALF = 0.5**0.5


@inlined
def _read_one(source: Value, mantissa: int, index: int) -> Value:
    if mantissa == 23:
        return v.as_floats(source)[index]
    return v.lane(widen(v.filled_ints(source[index]), mantissa), 0)


@Loop
def arrange_inputs(
    start: int, stop: int, x: Weights, inputs: Floats, mantissa: int, tokens: int, tile: int, columns: int,
    scale_mantissa: int, column_scale: Weights, hadamard: int,
) -> None:  # fmt: skip
    """`x @ T`. An item is a tile of tokens, and `inputs` is [tiles, columns, tile], padded with zeros."""
    row = v.allocate(columns)
    for token in range(start * tile, stop * tile):
        for at in range(0, columns, LANES):
            values = read(x, mantissa, token * columns + at) if token < tokens else v.filled(0.0)
            v.store(row, at, values * read(column_scale, scale_mantissa, at) if scale_mantissa else values)
        half = 1
        while half < hadamard:  # the last columns take part in fewer stages, which gives them smaller blocks
            for at in range(0, columns & -(2 * half), LANES):
                if half < LANES:
                    own, other = v.load(row, at), v.lookup(v.advanced(row, at), v.lane_numbers() ^ half)
                    v.store(row, at, v.where(v.lane_numbers() & half > 0, other - own, own + other) * _SQRT_HALF)
                elif not at & half:
                    own, other = v.load(row, at), v.load(row, at + half)
                    v.store(row, at, (own + other) * _SQRT_HALF)
                    v.store(row, at + half, (own - other) * _SQRT_HALF)
            half *= 2
        base = token // tile * tile * columns + token % tile
        for at in range(0, columns, CHUNK):
            for i in range(LANES):
                for j in range(4):
                    inputs[base + (at + j * LANES + i) * tile] = row[at + 4 * i + j]


@inlined
def _float_value(codes: Value, bits: int, mantissa: int, smallest: Value) -> Value:
    """The value of the minifloat in the low bits. `smallest` is its least normal value."""
    magnitude = codes << (33 - bits) >> (10 - bits + mantissa)
    normal = v.from_bits(magnitude + (v.bits_of(smallest) - (1 << 23)))
    return v.from_bits(v.bits_of(v.minimum(normal, normal + normal - smallest)) | (codes << (32 - bits) & 0x80000000))


@inlined
def _decode(quads: Value, kind: int, bits: int, mantissa: int, values: Value, zero: Value) -> tuple[Value, ...]:
    """The unscaled values of `load_quads`, as four vectors."""
    a, b, c, d, mask = quads, quads >> bits, quads >> 2 * bits, quads >> 3 * bits, (1 << bits) - 1
    if kind == SMALL_TABLE:
        return v.lookup(values, a), v.lookup(values, b), v.lookup(values, c), v.lookup(values, d)
    if kind == INTEGER:
        return (
            v.from_bits(a & mask | ROUND_MAGIC_BITS) - zero, v.from_bits(b & mask | ROUND_MAGIC_BITS) - zero,
            v.from_bits(c & mask | ROUND_MAGIC_BITS) - zero, v.from_bits(d & mask | ROUND_MAGIC_BITS) - zero,
        )  # fmt: skip
    if kind == FLOAT:
        smallest = v.filled(values[1 << mantissa])
        return (
            _float_value(a, bits, mantissa, smallest), _float_value(b, bits, mantissa, smallest),
            _float_value(c, bits, mantissa, smallest), _float_value(d, bits, mantissa, smallest),
        )  # fmt: skip
    return (
        v.gather(values, a & mask) - zero, v.gather(values, b & mask) - zero,
        v.gather(values, c & mask) - zero, v.gather(values, d & mask) - zero,
    )  # fmt: skip


@inlined
def _per_lane(per_group: Value, offset: int, groups: Value, chunk: int, uniform: int) -> Value:
    first = groups[chunk * LANES]
    if uniform:
        return v.filled(per_group[offset + first])
    return v.lookup(v.advanced(per_group, offset + first), v.load(groups, chunk * LANES) - first)


@Loop
def multiply(
    start: int, stop: int, inputs: Floats, y: Weights, y_mantissa: int, tokens: int, tile: int, bias_mantissa: int,
    bias: Weights, rows: int, columns: int, codes: Bytes, kind: int, bits: int, mantissa: int, values: Floats,
    height: int, group_count: int, uniform: int, groups: Ints, scale_mantissa: int, scale: Weights, scale_codes: Bytes,
    scale_values: Floats, outer_mantissa: int, outer: Weights, outer_height: int, has_zero: int, zero: Bytes,
    zero_base: float,
) -> None:  # fmt: skip
    """An item is ROWS rows. `y` is float32 or bfloat16. A mantissa of 0 means that there is no such tensor.

    With a `tile` of 1, the lanes are columns. With 16, they are tokens. `groups` holds the group of every four columns,
    and `uniform` says that a chunk never spans two. A scale is `scale` or `scale_values[scale_codes]`, times `outer`.
    """
    stride, chunks, row_bytes = (group_count + LANES - 1) // LANES * LANES, columns // CHUNK, columns // 8 * bits
    scales, zeros = v.allocate(ROWS * stride + LANES), v.allocate(ROWS * stride + LANES)
    weights, sums, results = v.scratch(), v.scratch(), v.scratch()
    scale_count, zero_bytes = (rows + height - 1) // height * group_count, (group_count * bits + 7) // 8
    zero_size = (rows + height - 1) // height * zero_bytes
    for at in range(0, ROWS * stride, LANES):
        v.store(zeros, at, v.filled(zero_base))

    for first in range(start * ROWS, stop * ROWS, ROWS):
        count = min(ROWS, rows - first)
        for i in range(count):
            block, at = first + i if height == 1 else (first + i) // height, i * stride
            index = block * group_count
            if not scale_mantissa:
                for group in range(group_count):
                    scales[at + group] = scale_values[scale_codes[index + group]]
            elif index + stride <= scale_count:
                for group in range(0, group_count, LANES):
                    v.store(scales, at + group, read(scale, scale_mantissa, index + group))
            else:
                for group in range(group_count):
                    scales[at + group] = _read_one(scale, scale_mantissa, index + group)
            for group in range(0, group_count if has_zero else 0, LANES):
                byte = block * zero_bytes + (group >> 3) * bits
                points = v.from_words(
                    read_eight(zero, byte, zero_size, bits), read_eight(zero, byte + bits, zero_size, bits)
                )
                v.store(
                    zeros, at + group,
                    v.from_bits(points | ROUND_MAGIC_BITS) if kind == INTEGER else v.gather(values, points),
                )  # fmt: skip

        for token in range(0, tokens, tile):
            if tile == 1:
                for i in range(count):
                    total, byte, at = v.filled(0.0), (first + i) * row_bytes, token * columns
                    for chunk in range(chunks):
                        v.prefetch(codes, byte + _PREFETCH_BYTES)
                        point = _per_lane(zeros, i * stride, groups, chunk, uniform)
                        a, b, c, d = _decode(v.load_quads(codes, byte, bits), kind, bits, mantissa, values, point)
                        part = v.multiply_add(b, v.load(inputs, at + LANES), a * v.load(inputs, at))
                        part = v.multiply_add(c, v.load(inputs, at + 2 * LANES), part)
                        part = v.multiply_add(d, v.load(inputs, at + 3 * LANES), part)
                        total = v.multiply_add(part, _per_lane(scales, i * stride, groups, chunk, uniform), total)
                        byte, at = byte + 8 * bits, at + CHUNK
                    results[i * LANES] = v.total(total)
            else:
                for i in range(ROWS):
                    v.store(sums, i * LANES, v.filled(0.0))
                for chunk in range(chunks):
                    for i in range(ROWS):
                        row = min(i, count - 1)
                        byte = (first + row) * row_bytes + chunk * 8 * bits
                        v.prefetch(codes, byte + ROWS * row_bytes)
                        point = _per_lane(zeros, row * stride, groups, chunk, uniform)
                        a, b, c, d = _decode(v.load_quads(codes, byte, bits), kind, bits, mantissa, values, point)
                        factor = _per_lane(scales, row * stride, groups, chunk, uniform)
                        v.store(weights, i * CHUNK, a * factor)
                        v.store(weights, i * CHUNK + LANES, b * factor)
                        v.store(weights, i * CHUNK + 2 * LANES, c * factor)
                        v.store(weights, i * CHUNK + 3 * LANES, d * factor)
                    for k in range(CHUNK):
                        x = v.load(inputs, token * columns + (chunk * CHUNK + k) * LANES)
                        for i in range(ROWS):
                            v.store(sums, i * LANES, v.multiply_add(x, weights[i * CHUNK + k], v.load(sums, i * LANES)))
                for i in range(ROWS):
                    v.store(results, i * LANES, v.load(sums, i * LANES))

            for i in range(count):
                row = first + i
                result = v.filled(results[i * LANES]) if tile == 1 else v.load(results, i * LANES)
                if outer_mantissa:
                    result *= _read_one(outer, outer_mantissa, row if outer_height == 1 else row // outer_height)
                result += _read_one(bias, bias_mantissa, row) if bias_mantissa else np.float32(0.0)
                rounded = bfloat16_bits(result)
                for j in range(min(tile, tokens - token)):
                    if y_mantissa == 23:
                        v.as_floats(y)[(token + j) * rows + row] = v.lane(result, j)
                    else:
                        y[(token + j) * rows + row] = v.lane(rounded, j)
