"""The torch reference implementation of the `Kernels` protocol."""

import math
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from qconvert.kernels.quantize.blocks import (
    ErrorWeights,
    Multiples,
    ScaleCandidates,
    broadcast_blocks,
    shape_of,
    to_blocks,
)
from qconvert.kernels.tables import tables
from qconvert.schemes.grids import Grid, IntGrid
from qconvert.schemes.scheme import Scheme, packed_width

NAME = "torch"

SMALLEST_SCALE = 2.0**-126
"""Below this a scale has no finite inverse, and its block is stored as zeros."""
MIN_ABSMAX, MIN_MEAN_SQ = 1e-30, 1e-12
"""Lower bounds that keep all-zero rows finite: on a row's absmax, and on its mean square after dividing by that."""
MIN_DETERMINANT = 1e-5
"""Below this fraction of its first term, the determinant of a least-squares fit is mostly rounding error."""
MANTISSA_BITS = {"F32": 23, "F16": 10, "BF16": 7, "E8M0": 0}


def _row_chunks(rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    """Row ranges whose temporaries fit in a CPU's cache, or use little GPU memory."""
    step = max(1, (2**18 if device.type == "cpu" else 2**24) // columns)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def _take(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.reshape(-1).int()).view(index.shape)


def pack(codes: Tensor, bits: int) -> Tensor:
    rows, columns = shape_of(codes)
    count = 8 // math.gcd(bits, 8)  # the fewest codes that fill whole bytes
    groups = torch.nn.functional.pad(codes, (0, -columns % count)).view(rows, -1, count)
    packed = groups.new_zeros(rows, groups.shape[1], count * bits // 8)
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        packed[..., byte] |= groups[..., i] << shift
        if shift + bits > 8:
            packed[..., byte + 1] |= groups[..., i] >> (8 - shift)
    return packed.view(rows, -1)[:, : packed_width(columns, bits)].contiguous()


def unpack(packed: Tensor, columns: int, bits: int) -> Tensor:
    rows, width = shape_of(packed)
    if bits == 8:
        return packed.clone(memory_format=torch.contiguous_format)
    if bits == 4:
        return torch.stack([packed & 15, packed >> 4], dim=-1).view(rows, -1)[:, :columns].contiguous()
    count = 8 // math.gcd(bits, 8)
    size = count * bits // 8
    groups = torch.nn.functional.pad(packed, (0, -width % size)).view(rows, -1, size)
    codes = []
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        code = groups[..., byte] >> shift
        if shift + bits > 8:
            code |= groups[..., byte + 1] << (8 - shift)
        codes.append(code & (2**bits - 1))
    return torch.stack(codes, dim=-1).view(rows, -1)[:, :columns].contiguous()


def nearest(values: Tensor, grid: Grid) -> Tensor:
    """The code of the nearest grid value. Integer and float grids round ties to even."""
    if isinstance(grid, IntGrid):
        return values.clamp(grid.lowest, grid.max_value).round_().sub_(grid.lowest).to(torch.uint8)
    table = tables(grid, values.device)
    return _take(table.order, torch.bucketize(values.contiguous(), table.thresholds, out_int32=True))


def value_of(codes: Tensor, grid: Grid) -> Tensor:
    if isinstance(grid, IntGrid):
        return codes.float().add_(grid.lowest)
    return _take(tables(grid, codes.device).values, codes)


def largest_finite(dtype: torch.dtype) -> float:
    """The largest float32 value that stays finite when cast to `dtype`."""
    return min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)


def safe_reciprocal(scale: Tensor) -> Tensor:
    return torch.where(scale.abs() >= SMALLEST_SCALE, scale.reciprocal(), 0.0)


def _divide(dividend: Tensor, divisor: float) -> Tensor:
    # On a GPU torch would multiply by the reciprocal of a Python scalar, which rounds differently.
    return dividend / torch.full_like(dividend, divisor)


def round_scale(scale: Tensor, storage: str | Scheme) -> Tensor:
    """Round scales to their storage dtype. Scales that will be double-quantized are returned unchanged."""
    if isinstance(storage, Scheme) or storage == "F32":
        return scale
    if storage == "F16":
        return scale.clamp(-65504, 65504).half().float()
    dropped = 23 - MANTISSA_BITS[storage]
    raw = scale.clamp(-(2.0**127), 2.0**127).view(torch.int32)
    return ((raw + (1 << (dropped - 1))) & -(1 << dropped)).view(torch.float32)


def minmax_scale(low: Tensor, high: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor | None]:
    """The min-max scales and zero points, which map each block's range onto the grid."""
    top = scheme.grid.max_value
    extent = high * 0.5 - low * 0.5 if scheme.zero else torch.maximum(high, -low).abs()
    if scheme.scale == "E8M0" and not scheme.zero:  # as in the OCP MX spec: align the exponents, and clip
        scale = ((extent * 2.0 ** -math.floor(math.log2(top))).view(torch.int32) & 0x7F800000).view(torch.float32)
    else:
        scale = round_scale(_divide(extent, top / 2 if scheme.zero else top), scheme.scale)
    return scale, nearest(low.abs() * safe_reciprocal(scale), scheme.grid) if scheme.zero else None


def ranges(blocks: Tensor) -> tuple[Tensor, Tensor]:
    return blocks.amin(dim=1).float().clamp_(max=0), blocks.amax(dim=1).float().clamp_(min=0)


def quantize(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor | None]:
    low, high = (end.view(scheme.scale_shape(shape_of(weight))) for end in ranges(to_blocks(weight, scheme)))
    scale, zero = minmax_scale(low, high, scheme)
    return encode(weight, scheme, scale, zero), scale, zero


def _uniform(rows: slice, columns: int, seed: int, device: torch.device) -> Tensor:
    """A uniform random number in [0, 1) per element, hashed from the seed and the element's position."""

    def mix(x: Tensor) -> Tensor:
        for _ in range(2):
            x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
        return x ^ (x >> 16)

    row = mix(torch.arange(rows.start, rows.stop, device=device) ^ seed)
    return (mix(row[:, None] ^ mix(torch.arange(1, columns + 1, device=device))) >> 8).float() * 2.0**-24


def encode(weight: Tensor, scheme: Scheme, scale: Tensor, zero: Tensor | None, seed: int | None = None) -> Tensor:
    rows, columns = shape = shape_of(weight)
    grid, factor = scheme.grid, safe_reciprocal(scale)
    offset = None if zero is None else value_of(zero, grid)
    packed = weight.new_empty(rows, packed_width(columns, grid.bits), dtype=torch.uint8)
    for chunk in _row_chunks(rows, columns, weight.device):
        values = weight[chunk].float() * broadcast_blocks(factor, scheme, shape, chunk)
        if offset is not None:
            values += broadcast_blocks(offset, scheme, shape, chunk)
        codes = nearest(values, grid)
        if seed is not None:
            near = value_of(codes, grid)
            other = _take(tables(grid, weight.device).neighbours, codes.int() * 2 + (values > near))
            threshold = _uniform(chunk, columns, seed, weight.device) * (value_of(other, grid) - near).abs()
            codes = torch.where(threshold < (values - near).abs(), other, codes).to(torch.uint8)
        packed[chunk] = pack(codes, grid.bits)
    return packed


def dequantize(
    codes: Tensor, columns: int, scheme: Scheme, scale: Tensor, zero: Tensor | None, dtype: torch.dtype
) -> Tensor:
    shape = (codes.shape[0], columns)
    offset = None if zero is None else value_of(zero, scheme.grid)
    limit = largest_finite(dtype)
    matrix = codes.new_empty(shape, dtype=dtype)
    for chunk in _row_chunks(*shape, codes.device):
        values = value_of(unpack(codes[chunk], columns, scheme.grid.bits), scheme.grid)
        if offset is not None:
            values -= broadcast_blocks(offset, scheme, shape, chunk)
        matrix[chunk] = values.mul_(broadcast_blocks(scale, scheme, shape, chunk)).clamp_(-limit, limit)
    return matrix


def _approx_nearest(values: Tensor, grid: Grid) -> Tensor:
    """The nearest grid value, or possibly its neighbour close to a rounding threshold. Overwrites `values`."""
    if isinstance(grid, IntGrid):
        return values.clamp_(grid.lowest, grid.max_value).round_()
    table = tables(grid, values.device)
    bucket = values.view(torch.int32).bitwise_right_shift_(table.approx_shift).bitwise_and_(len(table.approx) - 1)
    return _take(table.approx, bucket)


def search(blocks: Tensor, scheme: Scheme, trials: ScaleCandidates) -> tuple[Tensor, Tensor | None]:
    grid, (count, size) = scheme.grid, shape_of(blocks)
    inv_scale = safe_reciprocal(trials.plain)
    scale = torch.empty_like(inv_scale)
    zero = torch.empty_like(inv_scale, dtype=torch.uint8)
    factors, zero_shifts = trials.candidates[:, :1], trials.candidates[:, 1:]
    # torch splits long sums across threads, and a float32 result would depend on the thread count.
    sum_dtype = torch.float64 if size >= 2**15 else None
    for chunk in _row_chunks(count, size, blocks.device):
        # Work in units of the min-max scale, so that squares neither overflow nor underflow.
        x = blocks[chunk].float() * inv_scale[chunk, None]
        if scheme.zero:
            zeros = nearest(grid.max_value / 2 - trials.middle[chunk] * inv_scale[chunk] / factors + zero_shifts, grid)
            offsets = value_of(zeros, grid)[..., None]
        importance = (x * x).mul_(trials.emphasis).add_(1)
        if trials.importance is not None:
            importance *= trials.importance[chunk]
        sum_xq, sum_qq = x.new_empty(2, len(factors), len(x))
        for i, factor in enumerate(factors.reciprocal()):
            if scheme.zero:
                q = _approx_nearest((x * factor).add_(offsets[i]), grid).sub_(offsets[i])
            else:
                q = _approx_nearest(x * factor, grid)
            weighted = importance * q
            sum_qq[i], sum_xq[i] = q.mul_(weighted).sum(1, dtype=sum_dtype), weighted.mul_(x).sum(1, dtype=sum_dtype)

        fitted = round_scale(sum_xq / sum_qq.clamp(min=SMALLEST_SCALE) * trials.plain[chunk], scheme.scale)
        if isinstance(scheme.scale, Scheme) and trials.outer is not None:
            outer, outer_grid = trials.outer[chunk], scheme.scale.grid
            fitted = value_of(nearest(fitted * safe_reciprocal(outer), outer_grid), outer_grid) * outer
        ratio = fitted * inv_scale[chunk]
        best = (ratio * (ratio * sum_qq - 2 * sum_xq)).argmin(dim=0, keepdim=True)
        scale[chunk] = fitted.gather(0, best)[0]
        if scheme.zero:
            zero[chunk] = zeros.gather(0, best)[0]
    return scale, zero if scheme.zero else None


def _error_weights(x: Tensor, weights: ErrorWeights, chunk: slice) -> tuple[Tensor, Tensor]:
    """The weight of each element's squared error, and the inverse of each block's absmax."""
    inv_absmax = safe_reciprocal(x.abs().amax(dim=1))
    result = (x * inv_absmax[:, None]).square_().mul_(weights.emphasis).add_(1)
    return result if weights.importance is None else result.mul_(weights.importance[chunk]), inv_absmax


def fit_affine(
    blocks: Tensor, top: float, starts: Tensor, refits: int, nonpositive: bool, weights: ErrorWeights
) -> tuple[Tensor, Tensor]:
    scales, offsets = blocks.new_empty(2, len(blocks), dtype=torch.float32)
    for chunk in _row_chunks(*shape_of(blocks), blocks.device):
        x = blocks[chunk].float()
        w, _ = _error_weights(x, weights, chunk)
        low = x.amin(dim=1).clamp_(max=0 if nonpositive else math.inf)
        step = _divide(x.amax(dim=1) - low, top)
        # Work in units of the min-max scale, from the block's minimum, so that x runs from 0 to `top`.
        x, sum_w = (x - low[:, None]).mul_(safe_reciprocal(step)[:, None]), w.sum(1)
        ceiling = -low * safe_reciprocal(step) if nonpositive else torch.full_like(low, math.inf)

        best_loss, scale, offset = torch.full_like(low, math.inf), torch.ones_like(low), torch.zeros_like(low)
        for i in range(len(starts) + refits):
            trial_scale, trial_offset = starts[i] if i < len(starts) else (scale, offset)
            q = (x - trial_offset[..., None]).mul_(safe_reciprocal(trial_scale)[..., None]).clamp_(0, top).round_()
            # Fit `a + b * q` to the residual. Sums of x itself would lose the error to cancellation at 8 bits.
            r = x - q
            wq, wr = w * q, w * r
            sum_q, sum_r = wq.sum(1), wr.sum(1)
            sum_qq, sum_rq, sum_rr = wq.mul_(q).sum(1), q.mul_(wr).sum(1), r.mul_(wr).sum(1)
            determinant = sum_w * sum_qq - sum_q * sum_q
            solvable = determinant > MIN_DETERMINANT * sum_w * sum_qq
            a = torch.where(solvable, (sum_qq * sum_r - sum_q * sum_rq) / determinant, 0.0).minimum(ceiling)
            rest = sum_rq - a * sum_q
            b = rest / sum_qq.clamp(min=SMALLEST_SCALE)
            loss = sum_rr + a * (a * sum_w - 2 * sum_r) - b * rest
            better = loss < best_loss
            best_loss, scale, offset = (
                loss.where(better, best_loss),
                (1 + b).where(better, scale),
                a.where(better, offset),
            )
        scales[chunk], offsets[chunk] = scale * step, offset * step + low
    return scales, offsets


def choose_multiples(
    blocks: Tensor, grid: Grid, scale: Multiples, offset: Multiples | None, moves: Tensor, weights: ErrorWeights
) -> tuple[Tensor, Tensor | None]:
    def moved(of: Multiples, ideal: Tensor, chunk: slice, by: Tensor) -> Tensor:
        lowest, top = of.grid.lowest, of.grid.max_value
        return ((ideal * safe_reciprocal(of.unit[chunk])).clamp_(lowest, top).round_() + by).clamp_(lowest, top)

    scale_codes, offset_codes = blocks.new_empty(2, len(blocks), dtype=torch.uint8)
    for chunk in _row_chunks(*shape_of(blocks), blocks.device):
        x = blocks[chunk].float()
        w, inv_absmax = _error_weights(x, weights, chunk)
        integers = moved(scale, scale.ideal[chunk], chunk, moves[:, :1])  # [moves, blocks]
        scales = integers * scale.unit[chunk]
        if offset is not None:
            centered = offset.ideal[chunk] + (scale.ideal[chunk] - scales) * (grid.max_value / 2)
            offset_integers = moved(offset, centered, chunk, moves[:, 1:])
            offsets = offset_integers * offset.unit[chunk]
        losses, inverses = torch.empty_like(scales), safe_reciprocal(scales)
        for i in range(len(moves)):
            shifted = x if offset is None else x - offsets[i, :, None]
            error = _approx_nearest(shifted * inverses[i, :, None], grid).mul_(scales[i, :, None]).sub_(shifted)
            losses[i] = error.mul_(inv_absmax[:, None]).square_().mul_(w).sum(1)
        best = losses.min(dim=0, keepdim=True).indices
        scale_codes[chunk] = integers.gather(0, best)[0] - scale.grid.lowest
        if offset is not None:
            offset_codes[chunk] = offset_integers.gather(0, best)[0] - offset.grid.lowest
    return scale_codes, None if offset is None else offset_codes


def gptq_block(
    original: Tensor, current: Tensor, upper: Tensor, scale: Tensor, offset: Tensor | None, grid: Grid
) -> tuple[Tensor, Tensor]:
    current, factor = current.clone(), safe_reciprocal(scale)
    codes, errors = torch.empty_like(original, dtype=torch.uint8), torch.empty_like(original)
    offset = torch.zeros_like(scale) if offset is None else offset
    for j in range(original.shape[-2]):
        column, later = (..., slice(j, j + 1), slice(None)), slice(j + 1, None)
        codes[column] = code = nearest(current[column] * factor[column] + offset[column], grid)
        errors[column] = error = original[column] - value_of(code, grid).sub_(offset[column]).mul_(scale[column])
        current[..., later, :].addcmul_(upper[..., j, later, None], error)
    return codes, errors


def row_error_stats(source: Tensor, decoded: Tensor) -> Tensor:
    sums = source.new_empty(len(source), 4, dtype=torch.float64)
    for chunk in _row_chunks(*shape_of(source), source.device):
        a, b = source[chunk].double(), decoded[chunk].double()
        error = a - b
        energies = [torch.linalg.vector_norm(x, dim=1).square() for x in (a, b, error)]
        sums[chunk] = torch.stack([*energies, error.abs_().amax(dim=1)], dim=1)
    return sums


def column_energies(weight: Tensor, factors: Tensor, cap: float) -> Tensor:
    sums, stack = torch.zeros_like(factors, dtype=torch.float64), weight.view(len(factors), -1, weight.shape[1])
    count, rows, columns = stack.shape
    for matrices, chunk in product(
        _row_chunks(count, rows * columns, weight.device), _row_chunks(rows, columns, weight.device)
    ):
        x = stack[matrices, chunk].float()
        absmax = x.abs().amax(dim=2, keepdim=True).clamp_(min=MIN_ABSMAX)  # keeps each row's squares in range
        squares = (x / absmax).mul_(factors[matrices, None]).square_()
        # The order in which torch adds depends on the thread count and on the other axes. In float64 that is harmless.
        means = squares.mean(dim=2, keepdim=True, dtype=torch.float64 if x.shape[1] == 1 else None).float()
        sums[matrices] += squares.div_(means.clamp_(min=MIN_MEAN_SQ)).clamp_(max=cap).sum(dim=1, dtype=torch.float64)
    return sums


def balance_factors(factors: Tensor, energies: Tensor, limit: float) -> Tensor:
    nonzero = energies > 0
    logs = torch.where(nonzero, factors.log() - 0.5 * energies.log(), 0.0)
    mean = logs.sum(dim=1, keepdim=True, dtype=torch.float64) / nonzero.sum(dim=1, keepdim=True).clamp(min=1)
    return torch.where(nonzero, logs - mean.float(), 0.0).exp().clamp_(1 / limit, limit)
