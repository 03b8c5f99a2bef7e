"""The Triton program of every optimizer. `triton_ops` launches it, and `reference` says what it computes.

A tile is [ROWS, BLOCK // SPAN, SPAN]: ROWS blocks, each cut into the spans that a warp reads at once. Triton then
deals whole blocks to warps, and finding a scale needs no shared memory.
"""

import math

import triton
import triton.language as tl

from qconvert.kernels.optim import rules
from qconvert.kernels.triton_common import INTERPRETED, ROUNDER, SMALLEST_SCALE, clamp, look_up
from qconvert.schemes.grids import DYNAMIC

BLOCK = tl.constexpr(rules.BLOCK)
SQUARE = tl.constexpr(rules.SQUARE)
NOISE_BITS = tl.constexpr(rules.NOISE_BITS)
STRIDE_A, STRIDE_B, STRIDE_C = map(tl.constexpr, rules.NOISE_STRIDES)
ZERO_CODE = tl.constexpr(DYNAMIC.values.index(0))
SMALLEST_MEAN = tl.constexpr(min(value for value in DYNAMIC.values if value > 0))
# A float's bits, read as a number, are nearly its logarithm. These turn them into log10(x / 0.5) + 5.5.
DECADES_PER_BIT = tl.constexpr(math.log10(2) / 2**23)
DECADE_OF_NO_BITS = tl.constexpr(5.5 - 126 * math.log10(2))
LOG2_OF_5 = tl.constexpr(math.log2(5))


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """In one instruction. Triton's division takes seven, and its `exp2` four, to care for subnormals."""
    if INTERPRETED:
        y = 1 / x
    else:
        y = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return y


@triton.jit
def _exp2(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        y = tl.exp2(x)
    else:
        y = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return y


@triton.jit
def _inverse(scale: tl.tensor) -> tl.tensor:
    usable = tl.abs(scale) >= SMALLEST_SCALE
    return tl.where(usable, _reciprocal(tl.where(usable, scale, 1.0)), 0.0)


# A rule gives the direction and three moments. It hands back those that it does not use.


@triton.jit
def _plain(n: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    return g, a, b, c


@triton.jit
def _momentum(n: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    a = n.keep_a * a + n.take_a * g
    return n.weight_a * a + n.weight_g * g, a, b, c


@triton.jit
def _lion(n: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    mixed = n.weight_a * a + n.weight_g * g
    return (mixed > 0).to(tl.float32) - (mixed < 0).to(tl.float32), n.keep_a * a + n.take_a * g, b, c


@triton.jit
def _rms(n: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    a = n.keep_a * a + n.take_a * g * g
    return g * _reciprocal(tl.sqrt(a) + n.eps), a, b, c


@triton.jit
def _rms_momentum(n: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    direction, a, b, c = _rms(n, g, a, b, c)
    b = n.keep_c * b + direction
    return b, a, b, c


@triton.jit
def _centered(n: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    a = n.keep_a * (a + n.take_a * (g - b) * (g - b))
    return g * _reciprocal(tl.sqrt(a) + n.eps), a, n.keep_a * b + n.take_a * g, c


@triton.jit
def _centered_momentum(n: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    direction, a, b, c = _centered(n, g, a, b, c)
    c = n.keep_c * c + direction
    return c, a, b, c


@triton.jit
def _adam(n: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    a, b = n.keep_a * a + n.take_a * g, n.keep_b * b + n.take_b * g * g
    return n.weight_a * a * _reciprocal(n.weight_b * tl.sqrt(b) + n.eps), a, b, c


@triton.jit
def _amsgrad(n: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    a, b = n.keep_a * a + n.take_a * g, n.keep_b * b + n.take_b * g * g
    c = tl.maximum(b, c)
    return n.weight_a * a * _reciprocal(n.weight_b * tl.sqrt(c) + n.eps), a, b, c


@triton.jit
def _ademamix(n: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    a, b, c = n.keep_a * a + n.take_a * g, n.keep_b * b + n.take_b * g * g, n.keep_c * c + n.take_c * g
    return (n.weight_a * a + n.weight_c * c) * _reciprocal(n.weight_b * tl.sqrt(b) + n.eps), a, b, c


RULES = {name: globals()[f"_{name}"] for name in rules.RULES}


@triton.jit
def _rung(x: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """Where x lies in a dynamic table whose top decade has STEPS: i at its ith positive number, and linear between.

    STEPS is 64 or 128. Decade d holds the middles of 2^d * STEPS / 64 even steps, each a fifth as long as the next
    decade's. So about the end of a decade there are three straight lines, and the rung is the least of them.
    A table would take two gathers.
    """
    nearly = x.to(tl.int32, bitcast=True).to(tl.float32) * DECADES_PER_BIT + DECADE_OF_NO_BITS
    rounded = tl.maximum(nearly, 0.0) + ROUNDER  # the decade whose end is nearest
    steps = ((rounded.to(tl.int32, bitcast=True) << 23) + ((126 + STEPS // 64) << 23)).to(tl.float32, bitcast=True)
    past = x * _exp2((rounded - (ROUNDER + 6)) * -LOG2_OF_5 + (5 + STEPS // 64)) - steps
    lines = tl.minimum(past * (1 / 0.9) + 0.5, tl.minimum(past * (1 / 2.7) + 1 / 6, past * (1 / 4.5) + 0.5))
    rung = lines + (2 * steps - STEPS // 64)
    return tl.maximum(rung, (x - 1) * (2 * STEPS / 0.9) + (2 * STEPS + 1 - STEPS // 64))  # 1 is half a step further


@triton.jit
def _load(moment: tl.tuple, place: tl.tuple, KIND: tl.constexpr) -> tl.tensor:
    stored, scales, levels = moment
    start, offset, inside, block, present = place
    if stored is None:
        value = tl.zeros(offset.shape, tl.float32)
    elif scales is None:
        value = tl.load(stored + start + offset, inside, other=0.0)
    else:
        code = tl.load(stored + start + offset, inside, other=0 if KIND == SQUARE else ZERO_CODE)
        value = look_up(levels, code.to(tl.uint32)) * tl.load(scales + block, present, other=0.0)[:, None, None]
        if KIND == SQUARE:
            value = value * value
    return value


@triton.jit
def _store(moment: tl.tuple, place: tl.tuple, value: tl.tensor, noise: tl.tensor, KIND: tl.constexpr) -> None:
    stored, scales, _ = moment
    start, offset, inside, block, present = place
    if scales is not None:
        if KIND == SQUARE:
            value = tl.sqrt(value)
            scale = tl.max(tl.max(value.to(tl.int32, bitcast=True), 1), 1).to(tl.float32, bitcast=True)
            rung = _rung(value * _inverse(scale)[:, None, None], 128)
            code = tl.where(value > 0, clamp(rung + 256, 257.0, 511.0), 256.0)
        else:
            raw = value.to(tl.uint32, bitcast=True)
            peak = tl.max(tl.max((raw << 1) | (raw >> 31), 1), 1)  # by size, with the sign riding along
            scale = ((peak >> 1) | (peak << 31)).to(tl.float32, bitcast=True)
            x = value * _inverse(scale)[:, None, None]
            rung = tl.minimum(_rung(tl.abs(x), 64), tl.abs(x) * (1 / SMALLEST_MEAN))
            code = clamp(tl.where(x < 0, -rung, rung) + (256 + ZERO_CODE), 256.0, 511.0)
        # With 256 added, as here, a float's mantissa is the code and then its fraction.
        fixed = code.to(tl.uint32, bitcast=True) + (noise >> (32 - NOISE_BITS))
        tl.store(stored + start + offset, (fixed >> NOISE_BITS).to(tl.uint8), inside)
        tl.store(scales + block, scale, present)
    elif stored is not None:
        tl.store(stored + start + offset, value, inside)


@triton.jit(do_not_specialize=["grains", "seed"])
def update(
    parameter: tl.tensor, gradient: tl.tensor, first: tl.tuple, second: tl.tuple, third: tl.tuple,
    gain: tl.tensor, clip: tl.tensor, squares: tl.tensor, n: tl.tuple, grains: tl.int64, seed: tl.int32,
    RULE: tl.constexpr, KIND_A: tl.constexpr, KIND_B: tl.constexpr, KIND_C: tl.constexpr, SKIP_ZEROS: tl.constexpr,
    GRAIN: tl.constexpr, ROWS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """One step on `grains * GRAIN` elements, of which a thread takes RUN neighbours at a time.

    A moment is its values or codes, its scales and its table, each None if there is none. Given `squares`, nothing
    changes, and each program leaves there its sums for the norms of direction and parameter.
    """
    SPAN: tl.constexpr = 32 * RUN
    TILE: tl.constexpr = ROWS * BLOCK
    program = tl.program_id(0).to(tl.int64)
    start = program * TILE
    left = tl.minimum(grains - program * (TILE // GRAIN), TILE // GRAIN).to(tl.int32) * GRAIN
    row = tl.arange(0, ROWS)
    column = tl.max_contiguous(tl.arange(0, SPAN), RUN)  # the same layout for every type
    offset = row[:, None, None] * BLOCK + tl.arange(0, BLOCK // SPAN)[None, :, None] * SPAN + column[None, None, :]
    inside = offset < left
    place = start, offset, inside, program * ROWS + row, row * BLOCK < left

    p = tl.load(parameter + start + offset, inside, other=0.0).to(tl.float32)
    given = tl.load(gradient + start + offset, inside, other=0.0).to(tl.float32)
    old_a, old_b, old_c = _load(first, place, KIND_A), _load(second, place, KIND_B), _load(third, place, KIND_C)
    if gain is None:
        g = given * n.gain
    else:
        g = given * (tl.load(gain) * n.gain)
    direction, a, b, c = RULE(n, tl.where(n.l2 == 0, g, g + n.l2 * p), old_a, old_b, old_c)
    if SKIP_ZEROS:
        direction = tl.where(given == 0, 0.0, direction)
        a, b, c = tl.where(given == 0, old_a, a), tl.where(given == 0, old_b, b), tl.where(given == 0, old_c, c)

    if squares is not None:
        tl.store(squares + 2 * program, tl.sum(direction * direction))
        tl.store(squares + 2 * program + 1, tl.sum(p * p))
    else:
        if clip is None:
            moved = n.shrink * p - n.lr * direction
        else:
            moved = n.shrink * p - (tl.load(clip) * n.lr) * direction
        if SKIP_ZEROS:
            moved = tl.where(given == 0, p, moved)
        tl.store(parameter + start + offset, moved.to(parameter.dtype.element_ty), inside)
        index = (start + seed).to(tl.uint32) + offset.to(tl.uint32)
        _store(first, place, a, index * STRIDE_A, KIND_A)
        _store(second, place, b, index * STRIDE_B, KIND_B)
        _store(third, place, c, index * STRIDE_C, KIND_C)
