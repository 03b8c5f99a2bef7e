"""The Numba loops for real-valued offsets and super-blocks.

An item is 16 blocks, one in each lane, so the loops follow the reference line by line. Arrays with one value per block
are padded to whole items.
"""

import math

from qconvert.kernels import numba_vectors as v
from qconvert.kernels.numba_launch import Bytes, Floats, Loop, Weights, inlined
from qconvert.kernels.numba_vectors import LANES, Value
from qconvert.kernels.quantize.numba_kernels import read, safe_reciprocal
from qconvert.kernels.quantize.reference import MIN_DETERMINANT, SMALLEST_SCALE


@inlined
def _load_tiles(
    source: Value, mantissa: int, importance: Value, has_importance: int, emphasis: float, first: int, count: int,
    size: int, xs: Value, ws: Value,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """Fill `xs` and `ws` [size, 16] with the weights of 16 blocks, and with how much their errors count.

    Returns the blocks' minimums, maximums and inverse absmaxes.
    """
    for tile, matrix, kind in ((xs, source, mantissa), (ws, importance, 23 if has_importance else 0)):
        for column in range(0, size if kind else 0, LANES):
            for i in range(LANES):
                v.store(tile, (column + i) * LANES, read(matrix, kind, min(first + i, count - 1) * size + column))
            v.transpose(tile, column * LANES)
    low = high = v.load(xs, 0)
    for i in range(0, size * LANES, LANES):
        low, high = v.minimum(low, v.load(xs, i)), v.maximum(high, v.load(xs, i))
    inv_absmax = safe_reciprocal(v.maximum(high, 0.0 - low))
    for i in range(0, size * LANES, LANES):
        x = v.load(xs, i) * inv_absmax
        w = x * x * emphasis + 1.0
        v.store(ws, i, w * v.load(ws, i) if has_importance else w)
    return low, high, inv_absmax


@Loop
def fit_affine(
    start: int, stop: int, source: Weights, mantissa: int, count: int, size: int, emphasis: float, has_importance: int,
    importance: Weights, top: float, start_count: int, starts: Floats, refits: int, nonpositive: int, scales: Floats,
    offsets: Floats,
) -> None:  # fmt: skip
    xs, ws = v.scratch(), v.scratch()
    for first in range(start * LANES, stop * LANES, LANES):
        low, high, _ = _load_tiles(source, mantissa, importance, has_importance, emphasis, first, count, size, xs, ws)
        low = v.minimum(low, 0.0) if nonpositive else low
        step = (high - low) / top
        inverse, sum_w = safe_reciprocal(step), v.filled(0.0)
        for i in range(0, size * LANES, LANES):
            v.store(xs, i, (v.load(xs, i) - low) * inverse)
            sum_w += v.load(ws, i)
        ceiling = (0.0 - low) * inverse if nonpositive else v.filled(math.inf)

        best_loss, scale, offset = v.filled(math.inf), v.filled(1.0), v.filled(0.0)
        for trial in range(start_count + refits):
            factor = safe_reciprocal(v.filled(starts[2 * trial]) if trial < start_count else scale)
            shift = (0.0 - (v.filled(starts[2 * trial + 1]) if trial < start_count else offset)) * factor
            sum_q = sum_r = sum_qq = sum_rq = sum_rr = v.filled(0.0)
            for i in range(0, size * LANES, LANES):
                x, w = v.load(xs, i), v.load(ws, i)
                q = v.rint(v.minimum(v.maximum(v.multiply_add(x, factor, shift), 0.0), top))
                r = x - q
                wq, wr = w * q, w * r
                sum_q, sum_r, sum_qq = sum_q + wq, sum_r + wr, v.multiply_add(wq, q, sum_qq)
                sum_rq, sum_rr = v.multiply_add(wr, q, sum_rq), v.multiply_add(wr, r, sum_rr)
            determinant = sum_w * sum_qq - sum_q * sum_q
            solvable = determinant > MIN_DETERMINANT * sum_w * sum_qq
            a = v.minimum(v.where(solvable, (sum_qq * sum_r - sum_q * sum_rq) / determinant, 0.0), ceiling)
            rest = sum_rq - a * sum_q
            b = rest / v.maximum(sum_qq, SMALLEST_SCALE)
            loss = sum_rr + a * (a * sum_w - 2.0 * sum_r) - b * rest
            better = loss < best_loss
            scale, offset = v.where(better, 1.0 + b, scale), v.where(better, a, offset)
            best_loss = v.where(better, loss, best_loss)
        v.store(scales, first, scale * step)
        v.store(offsets, first, offset * step + low)


@inlined
def _moved(ideal: Value, inv_unit: Value, move: float, lowest: float, highest: float) -> Value:
    nearest = v.rint(v.minimum(v.maximum(ideal * inv_unit, lowest), highest))
    return v.minimum(v.maximum(nearest + move, lowest), highest)


@Loop
def choose_multiples(
    start: int, stop: int, source: Weights, mantissa: int, count: int, size: int, emphasis: float, has_importance: int,
    importance: Weights, lowest: float, highest: float, approx_shift: int, approx: Floats, move_count: int,
    moves: Floats, ideal_scales: Floats, scale_units: Floats, scale_lowest: float, scale_highest: float,
    has_offset: int, ideal_offsets: Floats, offset_units: Floats, offset_lowest: float, offset_highest: float,
    scale_codes: Bytes, offset_codes: Bytes,
) -> None:  # fmt: skip
    """The grid is the integers from `lowest` to `highest`, or with `approx_shift` that of `GridTables.approx`."""
    xs, ws = v.scratch(), v.scratch()
    for first in range(start * LANES, stop * LANES, LANES):
        _, _, inverse = _load_tiles(source, mantissa, importance, has_importance, emphasis, first, count, size, xs, ws)
        ideal_scale, scale_unit = v.load(ideal_scales, first), v.load(scale_units, first)
        ideal_offset = offset_unit = best_loss = best_scale = best_offset = v.filled(0.0)
        if has_offset:
            ideal_offset, offset_unit = v.load(ideal_offsets, first), v.load(offset_units, first)
        inv_scale_unit, inv_offset_unit = safe_reciprocal(scale_unit), safe_reciprocal(offset_unit)
        for move in range(move_count):
            scale_integer = _moved(ideal_scale, inv_scale_unit, moves[2 * move], scale_lowest, scale_highest)
            scale = scale_integer * scale_unit
            centered = ideal_offset + (ideal_scale - scale) * (highest / 2)
            offset_integer = _moved(centered, inv_offset_unit, moves[2 * move + 1], offset_lowest, offset_highest)
            offset, factor, loss = offset_integer * offset_unit, safe_reciprocal(scale), v.filled(0.0)
            for i in range(0, size * LANES, LANES):
                x = v.load(xs, i) - offset
                if approx_shift:
                    q = v.gather(approx, v.bits_of(x * factor) >> approx_shift)
                else:
                    q = v.rint(v.minimum(v.maximum(x * factor, lowest), highest))
                error = (q * scale - x) * inverse
                loss = v.multiply_add(error * v.load(ws, i), error, loss)
            if move == 0:
                best_loss, best_scale, best_offset = loss, scale_integer, offset_integer
            better = loss < best_loss
            best_scale, best_offset = (
                v.where(better, scale_integer, best_scale),
                v.where(better, offset_integer, best_offset),
            )
            best_loss = v.where(better, loss, best_loss)
        v.store(scale_codes, first, v.to_ints(best_scale - scale_lowest))
        v.store(offset_codes, first, v.to_ints(best_offset - offset_lowest))
