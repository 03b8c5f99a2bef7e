"""The Triton kernels that fit real-valued offsets and the integer scales of super-blocks.

A tile is [BLOCKS, SIZE]: whole blocks, padded to a power of two. Values per block are [BLOCKS, 1].
"""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import ROUND_MAGIC, SMALLEST_SCALE, inverse, load_rows, look_up


@triton.jit
def _round_within(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (tl.minimum(tl.maximum(x, low), high) + ROUND_MAGIC) - ROUND_MAGIC


@triton.jit
def _sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _load_blocks(
    blocks: tl.tensor, importance: tl.tensor, count: tl.tensor, size: tl.tensor, emphasis: tl.tensor,
    BLOCKS: tl.constexpr, SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The blocks' indices, their values, their error weights, which are 0 in the padding, and their inverse absmax."""
    block, column = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS), tl.arange(0, SIZE)[None, :]
    x = load_rows(blocks, block, column, count, size)
    inv_absmax = inverse(tl.max(tl.abs(x), 1, keep_dims=True))
    relative = x * inv_absmax
    w = tl.where(column < size, relative * relative * emphasis + 1.0, 0.0)
    if importance is not None:
        w *= load_rows(importance, block, column, count, size)
    return block[:, None], x, w, inv_absmax


@triton.jit(do_not_specialize=["count", "num_starts", "refits", "nonpositive"])
def fit_affine(
    blocks: tl.tensor, importance: tl.tensor, starts: tl.tensor, scales: tl.tensor, offsets: tl.tensor,
    count: tl.tensor, size: tl.tensor, num_starts: tl.tensor, refits: tl.tensor, nonpositive: tl.tensor,
    top: tl.tensor, emphasis: tl.tensor, MIN_DETERMINANT: tl.constexpr, BLOCKS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    block, x, w, _ = _load_blocks(blocks, importance, count, size, emphasis, BLOCKS, SIZE)
    inside = tl.arange(0, SIZE)[None, :] < size
    low = tl.min(tl.where(inside, x, float("inf")), 1, keep_dims=True)
    low = tl.where(nonpositive != 0, tl.minimum(low, 0.0), low)
    step = (tl.max(tl.where(inside, x, -float("inf")), 1, keep_dims=True) - low) / top
    inv_step = inverse(step)
    x, sum_w = tl.where(inside, (x - low) * inv_step, 0.0), _sum(w)
    ceiling = tl.where(nonpositive != 0, -low * inv_step, float("inf"))

    best_loss = tl.full((BLOCKS, 1), float("inf"), tl.float32)
    scale = tl.full((BLOCKS, 1), 1.0, tl.float32)
    offset = tl.zeros((BLOCKS, 1), tl.float32)
    i = 0
    while i < num_starts + refits:
        start = starts + 2 * tl.minimum(i, num_starts - 1)
        trial_scale = tl.where(i < num_starts, tl.load(start), scale)
        trial_offset = tl.where(i < num_starts, tl.load(start + 1), offset)
        q = _round_within((x - trial_offset) * inverse(trial_scale), 0.0, top)
        r = x - q
        wq, wr = w * q, w * r
        sum_q, sum_r, sum_qq, sum_rq, sum_rr = _sum(wq), _sum(wr), _sum(wq * q), _sum(wr * q), _sum(wr * r)
        determinant = sum_w * sum_qq - sum_q * sum_q
        solvable = determinant > MIN_DETERMINANT * sum_w * sum_qq
        a = tl.where(solvable, (sum_qq * sum_r - sum_q * sum_rq) / tl.where(solvable, determinant, 1.0), 0.0)
        a = tl.minimum(a, ceiling)
        rest = sum_rq - a * sum_q
        b = rest / tl.maximum(sum_qq, SMALLEST_SCALE)
        loss = sum_rr + a * (a * sum_w - 2 * sum_r) - b * rest
        better = loss < best_loss
        best_loss = tl.where(better, loss, best_loss)
        scale, offset = tl.where(better, 1 + b, scale), tl.where(better, a, offset)
        i += 1
    tl.store(scales + block, scale * step, block < count)
    tl.store(offsets + block, offset * step + low, block < count)


@triton.jit
def _moved(ideal: tl.tensor, inv_unit: tl.tensor, move: tl.tensor, lowest: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(_round_within(ideal * inv_unit, lowest, top) + tl.load(move), lowest), top)


@triton.jit(do_not_specialize=["count", "num_moves"])
def choose_multiples(
    blocks: tl.tensor, importance: tl.tensor, moves: tl.tensor, approx: tl.tensor,
    ideal_scales: tl.tensor, scale_units: tl.tensor, scale_codes: tl.tensor, scale_lowest: tl.tensor,
    scale_top: tl.tensor,
    ideal_offsets: tl.tensor, offset_units: tl.tensor, offset_codes: tl.tensor, offset_lowest: tl.tensor,
    offset_top: tl.tensor,
    count: tl.tensor, size: tl.tensor, num_moves: tl.tensor, lowest: tl.tensor, top: tl.tensor, emphasis: tl.tensor,
    APPROX_SHIFT: tl.constexpr, BLOCKS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    block, x, w, inv_absmax = _load_blocks(blocks, importance, count, size, emphasis, BLOCKS, SIZE)
    clamped = tl.minimum(block, count - 1)
    ideal_scale, scale_unit = look_up(ideal_scales, clamped), look_up(scale_units, clamped)
    inv_scale_unit = inverse(scale_unit)
    if ideal_offsets is not None:
        ideal_offset, offset_unit = look_up(ideal_offsets, clamped), look_up(offset_units, clamped)
        inv_offset_unit = inverse(offset_unit)

    best_loss = tl.zeros((BLOCKS, 1), tl.float32)
    best_scale = tl.zeros((BLOCKS, 1), tl.float32)
    best_offset = tl.zeros((BLOCKS, 1), tl.float32)
    i = 0
    while i < num_moves:
        integer = _moved(ideal_scale, inv_scale_unit, moves + 2 * i, scale_lowest, scale_top)
        scale, shifted = integer * scale_unit, x
        if ideal_offsets is not None:
            centered = ideal_offset + (ideal_scale - scale) * (top / 2)
            offset_integer = _moved(centered, inv_offset_unit, moves + 2 * i + 1, offset_lowest, offset_top)
            shifted = x - offset_integer * offset_unit
        if approx is None:
            q = _round_within(shifted * inverse(scale), lowest, top)
        else:
            q = look_up(approx, (shifted * inverse(scale)).to(tl.uint32, bitcast=True) >> APPROX_SHIFT)
        error = (q * scale - shifted) * inv_absmax
        loss = _sum(error * error * w)
        better = (loss < best_loss) | (i == 0)
        best_loss, best_scale = tl.where(better, loss, best_loss), tl.where(better, integer, best_scale)
        if ideal_offsets is not None:
            best_offset = tl.where(better, offset_integer, best_offset)
        i += 1
    tl.store(scale_codes + block, (best_scale - scale_lowest).to(tl.int32).to(tl.uint8), block < count)
    if ideal_offsets is not None:
        tl.store(offset_codes + block, (best_offset - offset_lowest).to(tl.int32).to(tl.uint8), block < count)
