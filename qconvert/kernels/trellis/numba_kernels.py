"""The trellis kernels for CPUs. `reference` explains the search."""

import numpy as np

from qconvert.kernels import numba_vectors as v
from qconvert.kernels.numba_launch import Bytes, Floats, Ints, Loop, Weights, inlined
from qconvert.kernels.numba_vectors import LANES, Value
from qconvert.kernels.quantize.numba_kernels import ROUND_MAGIC, ROUND_MAGIC_BITS
from qconvert.kernels.trellis.constants import ERROR_UNIT, MAX_COST
from qconvert.schemes.grids import TRELLIS_MAX, TRELLIS_MULTIPLIER, TRELLIS_WINDOW
from qconvert.schemes.grids import TRELLIS_RUN as RUN

TILE_ROWS, _TILE_COLUMNS = 16, 128
_WINDOW_MASK = (1 << TRELLIS_WINDOW) - 1


@inlined
def _branch(table: Value, costs: Value, window: int, bits: int, weight: Value, target: Value) -> Value:
    """The cost of the paths that start with each of 16 consecutive windows."""
    error = v.load(table, window) * weight - target
    return error * error + v.bits_of(v.lookup(v.advanced(costs, window >> bits), v.lane_numbers() >> bits))


@inlined
def _search(
    targets: Value, weights: Value, first: int, end: int, bits: int, table: Value, buffers: Value, choices: Value
) -> Value:
    """Fill `choices` [steps, states] from the run's element `first` on, and return each state's cost.

    The low bits of a cost hold the state's high bits, which are the branch that leads to it. A negative `end` is any.
    """
    states, tag_shift = 1 << (TRELLIS_WINDOW - bits), TRELLIS_WINDOW - 2 * bits
    costs, earlier = buffers, v.advanced(buffers, states + LANES)
    for state in range(0, states, LANES):
        v.store(v.as_ints(costs), state, v.filled_ints((MAX_COST if end >= 0 else 0) | state >> tag_shift))
    if end >= 0:
        v.as_ints(costs)[end] = end >> tag_shift
    for step in range(RUN - 1, -1, -1):
        weight = v.filled_ints(weights[(first + step) % RUN] * ERROR_UNIT)
        target = weight * targets[(first + step) % RUN]
        for state in range(0, states, LANES):
            best = v.filled_ints(2**31 - 1)
            for window in range(state, states << bits, 4 * states):
                a = _branch(table, costs, window, bits, weight, target)
                b = _branch(table, costs, window + states, bits, weight, target)
                c = _branch(table, costs, window + 2 * states, bits, weight, target)
                d = _branch(table, costs, window + 3 * states, bits, weight, target)
                best = v.minimum(best, v.minimum(v.minimum(a, b), v.minimum(c, d)))
            v.store(choices, step * states + state, best & 15)
            v.store(v.as_ints(earlier), state, v.minimum(best, MAX_COST) >> 4 << 4 | state >> tag_shift)
        costs, earlier = earlier, costs
    return v.as_ints(costs)


@Loop
def encode(
    start: int, stop: int, original: Floats, current: Floats, upper: Floats, error_weights: Ints, codes: Bytes,
    errors: Floats, table: Ints, gains: Floats, thresholds: Floats, bits: int, bands: int, columns: int, feedback: int,
) -> None:  # fmt: skip
    """An item is one band of one of several problems [columns, rows]. With `feedback`, each has its own weights."""
    states, rows = 1 << (TRELLIS_WINDOW - bits), bands * RUN
    buffers, choices = v.allocate(2 * (states + LANES)), v.as_bytes(v.allocate(RUN * states // 4))
    values, targets = v.scratch(), v.as_ints(v.scratch())
    for item in range(start, stop):
        problem, base = item // bands, item // bands * columns * rows + item % bands * RUN
        weights = v.advanced(error_weights, (item if feedback else item % bands) * RUN)
        for column in range(columns):
            at, powers, used = base + column * rows, v.filled(0.0), 0
            for i in range(0, RUN, LANES):
                value = v.load(current, at + i)
                for earlier in range(column):
                    factor = upper[(problem * columns + earlier) * columns + column]
                    value += v.load(errors, base + earlier * rows + i) * factor
                value = v.where(v.load(weights, i) > 0, value, 0.0)
                v.store(values, i, value)
                powers += (value * value) * (value * value)
            for i in range(RUN):
                used += weights[i] > 0
            moment = v.total(powers) / np.float32(max(used, 1))
            gain_code = v.first_true(v.load(thresholds, 0) >= moment)
            for i in range(0, RUN, LANES):
                target = v.maximum(v.minimum(v.load(values, i) / gains[gain_code], TRELLIS_MAX), -TRELLIS_MAX)
                v.store(targets, i, v.to_ints(v.rint(target)))

            costs, state = _search(targets, weights, RUN // 2, -1, bits, table, buffers, choices), 0
            for other in range(states):
                state = other if costs[other] < costs[state] else state
            for step in range(RUN // 2):
                state = (choices[step * states + state] * states + state) >> bits
            _search(targets, weights, 0, state, bits, table, buffers, choices)
            for step in range(RUN):
                window = choices[step * states + state] * states + state
                codes[at + step], state = window & ((1 << bits) - 1) | gain_code << 4, window >> bits
                if feedback:
                    decoded = np.float32(np.int32(table[window])) * gains[gain_code]
                    errors[at + step] = original[at + step] - decoded if weights[step] else 0.0


@inlined
def _decode(
    words: Value, gains: Value, bits: int, columns: int, tile: int, column: int, out: Value, stride: int
) -> None:
    """Write 16 columns of a tile's TILE_ROWS rows to `out`, without the rows' scales. `columns` is a multiple of 16."""
    count = RUN * bits // 16
    band, lanes = v.advanced(words, tile // 4 * (count * columns + columns // 4)), v.lane_numbers()
    packed = v.load_word(band, count * columns + column // 4)
    nibbles = v.where(lanes < 8, v.filled_ints(packed), v.filled_ints(packed >> 32)) >> ((lanes & 7) << 2)
    gain, first = v.lookup(gains, nibbles), tile % 4 * bits
    for word in range(bits):
        following = first + word + 1 if first + word + 1 < count else 0
        pair = v.load(band, (first + word) * columns + column) | v.load(band, following * columns + column) << 16
        for row in range((16 * word + bits - 1) // bits, (16 * word + 15) // bits + 1):
            hashed = (pair >> (row * bits & 15) & _WINDOW_MASK) * TRELLIS_MULTIPLIER
            halves = (hashed & 0xFF00FF) + (hashed >> 8 & 0xFF00FF)
            value = v.from_bits((halves * 0x10001) >> 16 | ROUND_MAGIC_BITS) - np.float32(ROUND_MAGIC + TRELLIS_MAX)
            v.store(out, row * stride, value * gain)


@Loop
def decode(start: int, stop: int, words: Weights, gains: Floats, matrix: Floats, bits: int, columns: int) -> None:
    """An item is TILE_ROWS rows. The result lacks the rows' scales."""
    for tile in range(start, stop):
        for column in range(0, columns, LANES):
            out = v.advanced(matrix, tile * TILE_ROWS * columns + column)
            _decode(words, gains, bits, columns, tile, column, out, columns)


@Loop
def multiply(
    start: int, stop: int, x: Floats, words: Weights, gains: Floats, y: Floats, bits: int, columns: int, tokens: int
) -> None:
    """`decode`, multiplied by `x` [tokens, columns] into `y` [rows, tokens]."""
    weights, sums = v.scratch(), v.allocate(tokens * TILE_ROWS * LANES)
    for tile in range(start, stop):
        for i in range(tokens * TILE_ROWS):
            v.store(sums, i * LANES, v.filled(0.0))
        for first in range(0, columns, _TILE_COLUMNS):
            width = min(_TILE_COLUMNS, columns - first)
            for at in range(0, width, LANES):
                _decode(words, gains, bits, columns, tile, first + at, v.advanced(weights, at * TILE_ROWS), LANES)
            for token in range(tokens):
                for row in range(0, TILE_ROWS, 4):
                    own = v.advanced(sums, (token * TILE_ROWS + row) * LANES)
                    a, b, c, d = v.load(own, 0), v.load(own, LANES), v.load(own, 2 * LANES), v.load(own, 3 * LANES)
                    for at in range(0, width, LANES):
                        inputs, index = v.load(x, token * columns + first + at), at * TILE_ROWS + row * LANES
                        a = v.multiply_add(inputs, v.load(weights, index), a)
                        b = v.multiply_add(inputs, v.load(weights, index + LANES), b)
                        c = v.multiply_add(inputs, v.load(weights, index + 2 * LANES), c)
                        d = v.multiply_add(inputs, v.load(weights, index + 3 * LANES), d)
                    v.store(own, 0, a)
                    v.store(own, LANES, b)
                    v.store(own, 2 * LANES, c)
                    v.store(own, 3 * LANES, d)
        for token in range(tokens):
            for row in range(TILE_ROWS):
                y[(tile * TILE_ROWS + row) * tokens + token] = v.total(v.load(sums, (token * TILE_ROWS + row) * LANES))
