"""The Numba loops of the `Kernels` protocol. `numba_ops` calls them, and checks their arguments.

Rows and blocks are multiples of 16 weights. An item's result never depends on the range in which it is processed. A
grid is given by its bits, its lowest value, its `GridTables.shift` (0 for an integer grid) and its tables.
"""

import math

import numpy as np

from qconvert.kernels import numba_vectors as v
from qconvert.kernels.numba_launch import Bytes, Doubles, Floats, Ints, Loop, Weights, inlined
from qconvert.kernels.numba_vectors import LANES, Value
from qconvert.kernels.quantize.reference import MIN_ABSMAX, MIN_MEAN_SQ, SMALLEST_SCALE

ROUND_MAGIC, ROUND_MAGIC_BITS = 1.5 * 2**23, 0x4B400000
"""Adding this to a small float32 rounds it to the nearest integer, which is then in the sum's low bits."""
PIECE = 64
"""The scale search sums this many terms at a time, and adds those sums with Kahan's compensation."""


@inlined
def read(source: Value, mantissa: int, index: int) -> Value:
    """16 weights as float32. `mantissa` tells their dtype: float32 (23), float16 (10) or bfloat16 (7)."""
    return v.load(v.as_floats(source), index) if mantissa == 23 else widen(v.load(source, index), mantissa)


@inlined
def widen(raw: Value, mantissa: int) -> Value:
    """The bits of 16-bit floats as float32."""
    if mantissa == 7:
        return v.from_bits(raw << 16)
    # LLVM's own conversion calls a library that Numba lacks, on CPUs without F16C.
    magnitude = raw & 0x7FFF
    normal = (magnitude << 13) + (112 << 23)
    subnormal = v.bits_of(v.from_bits(normal + (1 << 23)) - 2.0**-14)
    bits = v.where(magnitude < 0x400, subnormal, v.where(magnitude < 0x7C00, normal, normal | 0x7F800000))
    return v.from_bits(bits | (raw >> 15 << 31))


@inlined
def bfloat16_bits(x: Value) -> Value:
    raw = v.bits_of(x)
    return v.where(x <= math.inf, (raw + 0x7FFF + (raw >> 16 & 1)) >> 16, 0x7FC0)


@inlined
def safe_reciprocal(scale: Value) -> Value:
    return v.where(v.absolute(scale) >= SMALLEST_SCALE, 1.0 / scale, 0.0)


@inlined
def nearest(x: Value, bits: int, lowest: int, shift: int, buckets: Value) -> Value:
    if shift == 0:
        rounded = v.minimum(v.maximum(x, lowest), lowest + (1 << bits) - 1) + ROUND_MAGIC
        return v.bits_of(rounded) - (ROUND_MAGIC_BITS + lowest)
    raw = v.bits_of(x)
    entry = v.gather(buckets, raw >> shift)
    return v.where(raw << (32 - shift) > entry, entry >> bits, entry) & ((1 << bits) - 1)


@inlined
def value_of(codes: Value, lowest: int, shift: int, values: Value) -> Value:
    if shift == 0:
        return v.from_bits(codes | ROUND_MAGIC_BITS) - (ROUND_MAGIC - lowest)
    return v.gather(values, codes)


@inlined
def round_scale(scale: Value, mantissa: int) -> Value:
    """Round to a storage type with that many mantissa bits."""
    if mantissa == 23:
        return scale
    if mantissa == 10:
        scale = v.minimum(v.maximum(scale, -65504.0), 65504.0)
        magic = v.maximum(v.from_bits(v.bits_of(scale) & 0x7F800000), 2.0**-14) * (1.5 * 2**13)
        return scale + magic - magic
    raw = v.bits_of(v.minimum(v.maximum(scale, -(2.0**127)), 2.0**127))
    return v.from_bits((raw + (1 << (22 - mantissa))) & -(1 << (23 - mantissa)))


@inlined
def _write_eight(packed: Value, at: int, end: int, word: int, bits: int) -> None:
    """Pack the codes in the bytes of `word`. This may overwrite the bytes that follow, up to `end`."""
    word = word & 0x00FF00FF00FF00FF | (word >> 8 & 0x00FF00FF00FF00FF) << bits
    word = word & 0x0000FFFF0000FFFF | (word >> 16 & 0x0000FFFF0000FFFF) << 2 * bits
    word = word & 0xFFFFFFFF | (word >> 32 & 0xFFFFFFFF) << 4 * bits
    if at + 8 <= end:
        v.store_word(packed, at, word)
        return
    while at < end:
        packed[at], word, at = word & 255, word >> 8, at + 1


@inlined
def read_eight(packed: Value, at: int, end: int, bits: int) -> int:
    """The inverse of `_write_eight`."""
    word: int = 0
    if at + 8 <= end:
        word = v.load_word(packed, at)
    else:
        while end > at:
            end -= 1
            word = word << 8 | np.int64(packed[end])  # type: ignore[assignment]
    mask = (1 << 4 * bits) - 1
    word = word & mask | (word >> 4 * bits & mask) << 32
    mask = ((1 << 2 * bits) - 1) * 0x100000001
    word = word & mask | (word >> 2 * bits & mask) << 16
    mask = ((1 << bits) - 1) * 0x0001000100010001
    return word & mask | (word >> bits & mask) << 8


@inlined
def write_codes(packed: Value, index: int, stop: int, codes: Value, bits: int) -> None:
    """Pack the 16 codes from `index` on. The caller goes on to write all codes up to `stop`."""
    at, end = (index >> 3) * bits, (stop >> 3) * bits
    _write_eight(packed, at, end, v.word_of(codes, 0), bits)
    _write_eight(packed, at + bits, end, v.word_of(codes, 1), bits)


@inlined
def read_codes(packed: Value, index: int, stop: int, bits: int) -> Value:
    at, end = (index >> 3) * bits, (stop >> 3) * bits
    return v.from_words(read_eight(packed, at, end, bits), read_eight(packed, at + bits, end, bits))


@Loop
def pack(start: int, stop: int, codes: Bytes, bits: int, packed: Bytes) -> None:
    """An item is 16 codes."""
    for index in range(start * LANES, stop * LANES, LANES):
        write_codes(packed, index, stop * LANES, v.load(codes, index), bits)


@Loop
def unpack(start: int, stop: int, packed: Bytes, bits: int, codes: Bytes) -> None:
    """An item is 16 codes."""
    for index in range(start * LANES, stop * LANES, LANES):
        v.store(codes, index, read_codes(packed, index, stop * LANES, bits))


@Loop
def ranges(start: int, stop: int, source: Weights, mantissa: int, size: int, low: Floats, high: Floats) -> None:
    for block in range(start, stop):
        lows = highs = v.filled(0.0)
        for index in range(block * size, (block + 1) * size, LANES):
            x = read(source, mantissa, index)
            lows, highs = v.minimum(x, lows), v.maximum(x, highs)
        low[block], high[block] = v.least(lows), v.greatest(highs)


@Loop
def encode(
    start: int, stop: int, source: Weights, mantissa: int, columns: int, height: int, width: int, factors: Floats,
    has_zero: int, zeros: Floats, bits: int, lowest: int, shift: int, buckets: Ints, packed: Bytes,
) -> None:  # fmt: skip
    """An item is a row. `factors` are the scales' reciprocals, and `zeros` the zero points' values."""
    for row in range(start, stop):
        block, end = row // height * ((columns + width - 1) // width), (row + 1) * columns
        for first in range(row * columns, end, width):
            factor, zero = factors[block], zeros[block] if has_zero else np.float32(-0.0)
            for index in range(first, min(first + width, end), LANES):
                codes = nearest(read(source, mantissa, index) * factor + zero, bits, lowest, shift, buckets)
                write_codes(packed, index, stop * columns, codes, bits)
            block += 1


@Loop
def dequantize(
    start: int, stop: int, packed: Bytes, columns: int, height: int, width: int, scales: Floats, has_zero: int,
    zeros: Floats, bits: int, lowest: int, shift: int, values: Floats, limit: float, matrix: Weights, mantissa: int,
) -> None:  # fmt: skip
    """An item is a row. `matrix` is float32 or bfloat16."""
    for row in range(start, stop):
        block, end = row // height * ((columns + width - 1) // width), (row + 1) * columns
        for first in range(row * columns, end, width):
            scale, zero = scales[block], zeros[block] if has_zero else np.float32(0.0)
            for index in range(first, min(first + width, end), LANES):
                x = (value_of(read_codes(packed, index, stop * columns, bits), lowest, shift, values) - zero) * scale
                x = v.minimum(limit, v.maximum(-limit, x))
                if mantissa == 23:
                    v.store(v.as_floats(matrix), index, x)
                else:
                    v.store(matrix, index, bfloat16_bits(x))
            block += 1


@Loop
def search(
    start: int, stop: int, source: Weights, mantissa: int, size: int, plain: Floats, emphasis: float,
    has_importance: int, importance: Floats, count: int, inverse_factors: Floats, zero_shifts: Floats, has_zero: int,
    middle: Floats, lowest: float, highest: float, table_rows: int, rows_per_unit: float, approx_shift: int,
    table: Floats, scale_mantissa: int, has_outer: int, outer: Floats, outer_bits: int, outer_lowest: int,
    outer_shift: int, outer_buckets: Ints, outer_values: Floats, scales: Floats, zeros: Bytes,
) -> None:  # fmt: skip
    """An item is a block. Each lane tries one of the `count` candidates, so no sum crosses lanes.

    There are three ways to round. An integer grid needs no table. With `table_rows`, one row of `table` holds the
    rounded value of a weight under every candidate. Otherwise `table` is `GridTables.approx`.
    """
    xs, weights, positions = v.scratch(), v.scratch(), v.scratch()
    for block in range(start, stop):
        inverse, best = safe_reciprocal(v.filled(plain[block])), np.float32(math.inf)
        for batch in range(0, count, LANES):
            factor, zero = v.load(inverse_factors, batch), v.filled(0.0)
            if has_zero:
                zero = highest * 0.5 - middle[block] * inverse * factor + v.load(zero_shifts, batch)
                zero = v.rint(v.minimum(v.maximum(zero, lowest), highest))
            low, high = lowest - zero + ROUND_MAGIC, highest - zero + ROUND_MAGIC
            sum_xq = sum_qq = lost_xq = lost_qq = v.filled(0.0)
            for first in range(block * size, (block + 1) * size, PIECE):
                length = min(PIECE, (block + 1) * size - first)
                for i in range(0, length, LANES):
                    x = read(source, mantissa, first + i) * inverse
                    weight = x * x * emphasis + 1.0
                    v.store(xs, i, x)
                    v.store(weights, i, weight * v.load(importance, first + i) if has_importance else weight)
                    position = v.minimum(v.maximum(x * rows_per_unit + (table_rows >> 1), 0.0), table_rows - 1)
                    v.store(v.as_ints(positions), i, v.to_ints(v.rint(position)) * count)
                xq, qq = lost_xq, lost_qq
                if table_rows:
                    for i in range(length):
                        q = v.load(table, batch + v.as_ints(positions)[i])
                        weighted = q * weights[i]
                        xq, qq = v.multiply_add(weighted, xs[i], xq), v.multiply_add(weighted, q, qq)
                elif approx_shift:
                    for i in range(length):
                        q = v.gather(table, v.bits_of(factor * xs[i]) >> approx_shift)
                        weighted = q * weights[i]
                        xq, qq = v.multiply_add(weighted, xs[i], xq), v.multiply_add(weighted, q, qq)
                else:
                    for i in range(length):
                        q = v.minimum(v.maximum(v.multiply_add(factor, xs[i], ROUND_MAGIC), low), high) - ROUND_MAGIC
                        weighted = q * weights[i]
                        xq, qq = v.multiply_add(weighted, xs[i], xq), v.multiply_add(weighted, q, qq)
                next_xq, next_qq = sum_xq + xq, sum_qq + qq
                lost_xq, lost_qq = xq - (next_xq - sum_xq), qq - (next_qq - sum_qq)
                sum_xq, sum_qq = next_xq, next_qq

            fitted = round_scale(sum_xq / v.maximum(sum_qq, SMALLEST_SCALE) * plain[block], scale_mantissa)
            if has_outer:
                relative = fitted * safe_reciprocal(v.filled(outer[block]))
                codes = nearest(relative, outer_bits, outer_lowest, outer_shift, outer_buckets)
                fitted = value_of(codes, outer_lowest, outer_shift, outer_values) * outer[block]
            ratio = fitted * inverse
            losses = v.minimum(ratio * (ratio * sum_qq - 2.0 * sum_xq), math.inf)
            loss = v.least(losses)
            if batch == 0 or loss < best:
                winner, best = v.first_true(losses <= loss), loss
                scales[block], zeros[block] = v.lane(fitted, winner), v.lane(zero - lowest, winner)


@Loop
def gptq_block(
    start: int, stop: int, original: Floats, current: Floats, upper: Floats, scales: Floats, has_zero: int,
    zeros: Floats, columns: int, rows: int, bits: int, lowest: int, shift: int, buckets: Ints, values: Floats,
    codes: Bytes, errors: Floats,
) -> None:  # fmt: skip
    """An item is 16 rows."""
    updated = v.scratch()
    for row in range(start * LANES, stop * LANES, LANES):
        for j in range(columns):
            v.store(updated, j * LANES, v.load(current, j * rows + row))
        for j in range(columns):
            index = j * rows + row
            scale, zero = v.load(scales, index), v.load(zeros, index) if has_zero else v.filled(0.0)
            code = nearest(v.load(updated, j * LANES) * safe_reciprocal(scale) + zero, bits, lowest, shift, buckets)
            error = v.load(original, index) - (value_of(code, lowest, shift, values) - zero) * scale
            v.store(codes, index, code)
            v.store(errors, index, error)
            for k in range(j + 1, columns):
                v.store(updated, k * LANES, v.multiply_add(error, upper[j * columns + k], v.load(updated, k * LANES)))


@Loop
def row_error_stats(
    start: int, stop: int, source: Weights, source_mantissa: int, decoded: Weights, decoded_mantissa: int,
    columns: int, stats: Doubles,
) -> None:  # fmt: skip
    for row in range(start, stop):
        sum_a = sum_b = sum_error = largest = v.to_doubles(v.filled(0.0))
        # Two passes, because four vectors of float64 sums would not leave any of AVX2's registers free.
        for index in range(row * columns, (row + 1) * columns, LANES):
            a, b = (
                v.to_doubles(read(source, source_mantissa, index)),
                v.to_doubles(read(decoded, decoded_mantissa, index)),
            )
            sum_a, sum_b = v.multiply_add(a, a, sum_a), v.multiply_add(b, b, sum_b)
        for index in range(row * columns, (row + 1) * columns, LANES):
            a, b = (
                v.to_doubles(read(source, source_mantissa, index)),
                v.to_doubles(read(decoded, decoded_mantissa, index)),
            )
            error = a - b
            sum_error, largest = v.multiply_add(error, error, sum_error), v.maximum(largest, v.absolute(error))
        stats[4 * row], stats[4 * row + 1], stats[4 * row + 2] = v.total(sum_a), v.total(sum_b), v.total(sum_error)
        stats[4 * row + 3] = math.nan if math.isnan(stats[4 * row + 2]) else v.greatest(largest)


@Loop
def column_energies(
    start: int, stop: int, source: Weights, mantissa: int, rows: int, columns: int, bands: int, band_rows: int,
    factors: Floats, cap: float, sums: Floats,
) -> None:  # fmt: skip
    """An item is a band of rows, which has its own row of `sums`. Each matrix has `rows` rows, in `bands` bands."""
    for band in range(start, stop):
        matrix, first = band // bands, band % bands * band_rows
        vector, out = matrix * columns, band * columns
        for row in range(matrix * rows + first, matrix * rows + min(first + band_rows, rows)):
            largest, squares = v.filled(MIN_ABSMAX), v.filled(0.0)
            for i in range(0, columns, LANES):
                largest = v.maximum(v.absolute(read(source, mantissa, row * columns + i)), largest)
            inverse = 1.0 / v.filled(v.greatest(largest))
            for i in range(0, columns, LANES):
                x = read(source, mantissa, row * columns + i) * inverse * v.load(factors, vector + i)
                squares = v.multiply_add(x, x, squares)
            normalizer = 1.0 / v.maximum(v.filled(v.total(squares)) / columns, MIN_MEAN_SQ)
            for i in range(0, columns, LANES):
                x = read(source, mantissa, row * columns + i) * inverse * v.load(factors, vector + i)
                v.store(sums, out + i, v.load(sums, out + i) + v.minimum(x * x * normalizer, cap))
