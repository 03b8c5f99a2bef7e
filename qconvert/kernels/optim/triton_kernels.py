"""The fused Triton kernel for all optimizers. `triton_ops` launches it, and `reference` defines its result.

A tile is [ROWS, BLOCK // SPAN, SPAN]: ROWS quantization blocks, each split into the spans that a warp loads at once.
Triton then assigns whole blocks to warps, so computing a scale needs no shared memory.
"""

import math

import triton
import triton.language as tl

from qconvert.kernels.optim import rules
from qconvert.kernels.triton_common import INTERPRETED, ROUND_MAGIC, SMALLEST_SCALE, clamp, look_up
from qconvert.schemes.grids import DYNAMIC

BLOCK = tl.constexpr(rules.BLOCK)
SECOND_MOMENT = tl.constexpr(rules.SECOND_MOMENT)
NOISE_BITS = tl.constexpr(rules.NOISE_BITS)
STRIDE_A, STRIDE_B, STRIDE_C = map(tl.constexpr, rules.NOISE_STRIDES)
ZERO_CODE = tl.constexpr(DYNAMIC.values.index(0))
SMALLEST_MEAN = tl.constexpr(min(value for value in DYNAMIC.values if value > 0))
# A float's bits, read as an integer, approximate its logarithm. These map them to log10(x / 0.5) + 5.5.
DECADES_PER_BIT = tl.constexpr(math.log10(2) / 2**23)
DECADE_OFFSET = tl.constexpr(5.5 - 126 * math.log10(2))
LOG2_OF_5 = tl.constexpr(math.log2(5))


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """One instruction. Triton's division takes seven, and its `exp2` four, because they handle subnormals."""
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


# Each rule returns the update direction and three moments. Unused moments pass through unchanged.


@triton.jit
def _plain(hp: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    return g, a, b, c


@triton.jit
def _momentum(hp: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    a = hp.beta_a * a + hp.rate_a * g
    return hp.weight_a * a + hp.weight_g * g, a, b, c


@triton.jit
def _lion(hp: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    mixed = hp.weight_a * a + hp.weight_g * g
    return (mixed > 0).to(tl.float32) - (mixed < 0).to(tl.float32), hp.beta_a * a + hp.rate_a * g, b, c


@triton.jit
def _rms(hp: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    a = hp.beta_a * a + hp.rate_a * g * g
    return g * _reciprocal(tl.sqrt(a) + hp.eps), a, b, c


@triton.jit
def _rms_momentum(hp: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    direction, a, b, c = _rms(hp, g, a, b, c)
    b = hp.beta_c * b + direction
    return b, a, b, c


@triton.jit
def _centered(hp: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    a = hp.beta_a * (a + hp.rate_a * (g - b) * (g - b))
    return g * _reciprocal(tl.sqrt(a) + hp.eps), a, hp.beta_a * b + hp.rate_a * g, c


@triton.jit
def _centered_momentum(hp: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    direction, a, b, c = _centered(hp, g, a, b, c)
    c = hp.beta_c * c + direction
    return c, a, b, c


@triton.jit
def _adam(hp: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    a, b = hp.beta_a * a + hp.rate_a * g, hp.beta_b * b + hp.rate_b * g * g
    return hp.weight_a * a * _reciprocal(hp.weight_b * tl.sqrt(b) + hp.eps), a, b, c


@triton.jit
def _amsgrad(hp: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    a, b = hp.beta_a * a + hp.rate_a * g, hp.beta_b * b + hp.rate_b * g * g
    c = tl.maximum(b, c)
    return hp.weight_a * a * _reciprocal(hp.weight_b * tl.sqrt(c) + hp.eps), a, b, c


@triton.jit
def _ademamix(hp: tl.tuple, g: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    a, b, c = hp.beta_a * a + hp.rate_a * g, hp.beta_b * b + hp.rate_b * g * g, hp.beta_c * c + hp.rate_c * g
    return (hp.weight_a * a + hp.weight_c * c) * _reciprocal(hp.weight_b * tl.sqrt(b) + hp.eps), a, b, c


RULES = {name: globals()[f"_{name}"] for name in rules.RULES}


@triton.jit
def _code_position(x: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """The fractional index of x in a dynamic 8-bit table: i at its ith positive value, and linear in between.

    STEPS (64 or 128) is the number of values in the top decade. Decade d holds the midpoints of 2^d * STEPS / 64 equal
    intervals, each a fifth as long as those of the next decade. Near a decade boundary the index is therefore the
    minimum of three linear functions. This closed form avoids two table lookups.
    """
    decade = x.to(tl.int32, bitcast=True).to(tl.float32) * DECADES_PER_BIT + DECADE_OFFSET
    rounded = tl.maximum(decade, 0.0) + ROUND_MAGIC  # the decade whose end is nearest
    steps = ((rounded.to(tl.int32, bitcast=True) << 23) + ((126 + STEPS // 64) << 23)).to(tl.float32, bitcast=True)
    excess = x * _exp2((rounded - (ROUND_MAGIC + 6)) * -LOG2_OF_5 + (5 + STEPS // 64)) - steps
    lines = tl.minimum(excess * (1 / 0.9) + 0.5, tl.minimum(excess * (1 / 2.7) + 1 / 6, excess * (1 / 4.5) + 0.5))
    position = lines + (2 * steps - STEPS // 64)
    return tl.maximum(position, (x - 1) * (2 * STEPS / 0.9) + (2 * STEPS + 1 - STEPS // 64))  # 1 is half a step further


@triton.jit
def _load(moment: tl.tuple, indices: tl.tuple, KIND: tl.constexpr) -> tl.tensor:
    stored, scales, levels = moment
    start, offset, mask, block, block_mask = indices
    if stored is None:
        value = tl.zeros(offset.shape, tl.float32)
    elif scales is None:
        value = tl.load(stored + start + offset, mask, other=0.0)
    else:
        code = tl.load(stored + start + offset, mask, other=0 if KIND == SECOND_MOMENT else ZERO_CODE)
        value = look_up(levels, code.to(tl.uint32)) * tl.load(scales + block, block_mask, other=0.0)[:, None, None]
        if KIND == SECOND_MOMENT:
            value = value * value
    return value


@triton.jit
def _store(moment: tl.tuple, indices: tl.tuple, value: tl.tensor, noise: tl.tensor, KIND: tl.constexpr) -> None:
    stored, scales, _ = moment
    start, offset, mask, block, block_mask = indices
    if scales is not None:
        if KIND == SECOND_MOMENT:
            value = tl.sqrt(value)
            scale = tl.max(tl.max(value.to(tl.int32, bitcast=True), 1), 1).to(tl.float32, bitcast=True)
            position = _code_position(value * _inverse(scale)[:, None, None], 128)
            code = tl.where(value > 0, clamp(position + 256, 257.0, 511.0), 256.0)
        else:
            raw = value.to(tl.uint32, bitcast=True)
            absmax = tl.max(tl.max((raw << 1) | (raw >> 31), 1), 1)  # by magnitude, with the sign in the low bit
            scale = ((absmax >> 1) | (absmax << 31)).to(tl.float32, bitcast=True)
            x = value * _inverse(scale)[:, None, None]
            position = tl.minimum(_code_position(tl.abs(x), 64), tl.abs(x) * (1 / SMALLEST_MEAN))
            code = clamp(tl.where(x < 0, -position, position) + (256 + ZERO_CODE), 256.0, 511.0)
        # With 256 added, the float's mantissa holds the 8-bit code followed by its fractional part.
        fixed = code.to(tl.uint32, bitcast=True) + (noise >> (32 - NOISE_BITS))
        tl.store(stored + start + offset, (fixed >> NOISE_BITS).to(tl.uint8), mask)
        tl.store(scales + block, scale, block_mask)
    elif stored is not None:
        tl.store(stored + start + offset, value, mask)


@triton.jit(do_not_specialize=["aligned_count", "seed"])
def update(
    parameter: tl.tensor, gradient: tl.tensor, first: tl.tuple, second: tl.tuple, third: tl.tuple,
    gain: tl.tensor, clip: tl.tensor, sq_norms: tl.tensor, hp: tl.tuple, aligned_count: tl.int64, seed: tl.int32,
    RULE: tl.constexpr, KIND_A: tl.constexpr, KIND_B: tl.constexpr, KIND_C: tl.constexpr, SKIP_ZEROS: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """One optimizer step on `aligned_count * ALIGN` elements. Each thread loads VECTOR consecutive ones at a time.

    Each moment is (values or codes, scales, lookup table), with None for what is absent. If `sq_norms` is given,
    nothing is updated: each program only writes its partial squared norms of the update direction and the parameter.
    """
    SPAN: tl.constexpr = 32 * VECTOR
    TILE: tl.constexpr = ROWS * BLOCK
    pid = tl.program_id(0).to(tl.int64)
    start = pid * TILE
    remaining = tl.minimum(aligned_count - pid * (TILE // ALIGN), TILE // ALIGN).to(tl.int32) * ALIGN
    row = tl.arange(0, ROWS)
    column = tl.max_contiguous(tl.arange(0, SPAN), VECTOR)  # the same layout for every type
    offset = row[:, None, None] * BLOCK + tl.arange(0, BLOCK // SPAN)[None, :, None] * SPAN + column[None, None, :]
    mask = offset < remaining
    indices = start, offset, mask, pid * ROWS + row, row * BLOCK < remaining

    p = tl.load(parameter + start + offset, mask, other=0.0).to(tl.float32)
    grad = tl.load(gradient + start + offset, mask, other=0.0).to(tl.float32)
    old_a, old_b, old_c = _load(first, indices, KIND_A), _load(second, indices, KIND_B), _load(third, indices, KIND_C)
    if gain is None:
        g = grad * hp.gain
    else:
        g = grad * (tl.load(gain) * hp.gain)
    direction, a, b, c = RULE(hp, tl.where(hp.l2 == 0, g, g + hp.l2 * p), old_a, old_b, old_c)
    if SKIP_ZEROS:
        direction = tl.where(grad == 0, 0.0, direction)
        a, b, c = tl.where(grad == 0, old_a, a), tl.where(grad == 0, old_b, b), tl.where(grad == 0, old_c, c)

    if sq_norms is not None:
        tl.store(sq_norms + 2 * pid, tl.sum(direction * direction))
        tl.store(sq_norms + 2 * pid + 1, tl.sum(p * p))
    else:
        if clip is None:
            updated = hp.decay_factor * p - hp.lr * direction
        else:
            updated = hp.decay_factor * p - (tl.load(clip) * hp.lr) * direction
        if SKIP_ZEROS:
            updated = tl.where(grad == 0, p, updated)
        tl.store(parameter + start + offset, updated.to(parameter.dtype.element_ty), mask)
        index = (start + seed).to(tl.uint32) + offset.to(tl.uint32)
        _store(first, indices, a, index * STRIDE_A, KIND_A)
        _store(second, indices, b, index * STRIDE_B, KIND_B)
        _store(third, indices, c, index * STRIDE_C, KIND_C)
