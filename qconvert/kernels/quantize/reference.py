"""The torch twin of every kernel: the definition of what it computes, and the CPU path.

The `Kernels` protocol documents each function.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from qconvert.kernels.quantize.blocks import ScaleCandidates, shape_of, spread, to_blocks
from qconvert.kernels.tables import tables
from qconvert.schemes.grids import Grid, IntGrid
from qconvert.schemes.scheme import Scheme, packed_width

NAME = "torch"

SMALLEST_SCALE = 2.0**-126
"""Below this a scale has no finite inverse, and its block is stored as zeros."""
LEAST_PEAK, LEAST_MEAN = 1e-30, 1e-12
"""What a row of zeros is taken to have, as its largest size and, in units of that, as its mean square."""
MANTISSA_BITS = {"F32": 23, "F16": 10, "BF16": 7, "E8M0": 0}


def _slabs(rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    """Runs of rows whose temporaries stay in a CPU's cache, or small beside a GPU's memory."""
    step = max(1, (2**18 if device.type == "cpu" else 2**24) // columns)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def _take(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.reshape(-1).int()).view(index.shape)


def pack(codes: Tensor, bits: int) -> Tensor:
    rows, columns = shape_of(codes)
    count = 8 // math.gcd(bits, 8)  # the fewest codes that fill whole bytes
    runs = torch.nn.functional.pad(codes, (0, -columns % count)).view(rows, -1, count)
    packed = runs.new_zeros(rows, runs.shape[1], count * bits // 8)
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        packed[..., byte] |= runs[..., i] << shift
        if shift + bits > 8:
            packed[..., byte + 1] |= runs[..., i] >> (8 - shift)
    return packed.view(rows, -1)[:, : packed_width(columns, bits)].contiguous()


def unpack(packed: Tensor, columns: int, bits: int) -> Tensor:
    rows, width = shape_of(packed)
    if bits == 8:
        return packed.clone(memory_format=torch.contiguous_format)
    if bits == 4:
        return torch.stack([packed & 15, packed >> 4], dim=-1).view(rows, -1)[:, :columns].contiguous()
    count = 8 // math.gcd(bits, 8)
    size = count * bits // 8
    runs = torch.nn.functional.pad(packed, (0, -width % size)).view(rows, -1, size)
    codes = []
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes.append(code & (2**bits - 1))
    return torch.stack(codes, dim=-1).view(rows, -1)[:, :columns].contiguous()


def nearest(values: Tensor, grid: Grid) -> Tensor:
    """The code of the grid's nearest number. On integer and float grids a tie goes to the even one."""
    if isinstance(grid, IntGrid):
        return values.clamp(grid.lowest, grid.top).round_().sub_(grid.lowest).to(torch.uint8)
    table = tables(grid, values.device)
    return _take(table.order, torch.bucketize(values.contiguous(), table.thresholds, out_int32=True))


def value_of(codes: Tensor, grid: Grid) -> Tensor:
    if isinstance(grid, IntGrid):
        return codes.float().add_(grid.lowest)
    return _take(tables(grid, codes.device).values, codes)


def largest_finite(dtype: torch.dtype) -> float:
    """The most that a float32 result may be, if it is to stay finite as `dtype`."""
    return min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)


def inverse(scale: Tensor) -> Tensor:
    return torch.where(scale.abs() >= SMALLEST_SCALE, scale.reciprocal(), 0.0)


def _divide(dividend: Tensor, divisor: float) -> Tensor:
    # On a GPU torch would multiply by the inverse of a plain number, which rounds differently.
    return dividend / torch.full_like(dividend, divisor)


def storable(scale: Tensor, storage: str | Scheme) -> Tensor:
    """The nearest scale that a plain number type holds. Scales that will be quantized pass unchanged."""
    if isinstance(storage, Scheme) or storage == "F32":
        return scale
    if storage == "F16":
        return scale.clamp(-65504, 65504).half().float()
    dropped = 23 - MANTISSA_BITS[storage]
    raw = scale.clamp(-(2.0**127), 2.0**127).view(torch.int32)
    return ((raw + (1 << (dropped - 1))) & -(1 << dropped)).view(torch.float32)


def plain_scale(low: Tensor, high: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor | None]:
    """The scales and zero points that map each block's range onto the grid."""
    top = scheme.grid.top
    reach = high * 0.5 - low * 0.5 if scheme.zero else torch.maximum(high, -low).abs()
    if scheme.scale == "E8M0" and not scheme.zero:  # the MX rule: line up the exponents, and clip
        scale = ((reach * 2.0 ** -math.floor(math.log2(top))).view(torch.int32) & 0x7F800000).view(torch.float32)
    else:
        scale = storable(_divide(reach, top / 2 if scheme.zero else top), scheme.scale)
    return scale, nearest(low.abs() * inverse(scale), scheme.grid) if scheme.zero else None


def ranges(blocks: Tensor) -> tuple[Tensor, Tensor]:
    return blocks.amin(dim=1).float().clamp_(max=0), blocks.amax(dim=1).float().clamp_(min=0)


def quantize(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor | None]:
    low, high = (end.view(scheme.scale_shape(shape_of(weight))) for end in ranges(to_blocks(weight, scheme)))
    scale, zero = plain_scale(low, high, scheme)
    return encode(weight, scheme, scale, zero), scale, zero


def _uniform(rows: slice, columns: int, seed: int, device: torch.device) -> Tensor:
    """A number in [0, 1) for each element, from a hash of the seed and its place."""

    def mix(x: Tensor) -> Tensor:
        for _ in range(2):
            x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
        return x ^ (x >> 16)

    row = mix(torch.arange(rows.start, rows.stop, device=device) ^ seed)
    return (mix(row[:, None] ^ mix(torch.arange(1, columns + 1, device=device))) >> 8).float() * 2.0**-24


def encode(weight: Tensor, scheme: Scheme, scale: Tensor, zero: Tensor | None, seed: int | None = None) -> Tensor:
    rows, columns = shape = shape_of(weight)
    grid, factor = scheme.grid, inverse(scale)
    offset = None if zero is None else value_of(zero, grid)
    packed = weight.new_empty(rows, packed_width(columns, grid.bits), dtype=torch.uint8)
    for slab in _slabs(rows, columns, weight.device):
        values = weight[slab].float() * spread(factor, scheme, shape, slab)
        if offset is not None:
            values += spread(offset, scheme, shape, slab)
        codes = nearest(values, grid)
        if seed is not None:
            near = value_of(codes, grid)
            other = _take(tables(grid, weight.device).neighbours, codes.int() * 2 + (values > near))
            chance = _uniform(slab, columns, seed, weight.device) * (value_of(other, grid) - near).abs()
            codes = torch.where(chance < (values - near).abs(), other, codes).to(torch.uint8)
        packed[slab] = pack(codes, grid.bits)
    return packed


def dequantize(
    codes: Tensor, columns: int, scheme: Scheme, scale: Tensor, zero: Tensor | None, dtype: torch.dtype
) -> Tensor:
    shape = (codes.shape[0], columns)
    offset = None if zero is None else value_of(zero, scheme.grid)
    limit = largest_finite(dtype)
    matrix = codes.new_empty(shape, dtype=dtype)
    for slab in _slabs(*shape, codes.device):
        values = value_of(unpack(codes[slab], columns, scheme.grid.bits), scheme.grid)
        if offset is not None:
            values -= spread(offset, scheme, shape, slab)
        matrix[slab] = values.mul_(spread(scale, scheme, shape, slab)).clamp_(-limit, limit)
    return matrix


def _roughly_nearest(values: Tensor, grid: Grid) -> Tensor:
    """The nearest number of the grid, or close to a threshold its neighbour. Overwrites `values`."""
    if isinstance(grid, IntGrid):
        return values.clamp_(grid.lowest, grid.top).round_()
    table = tables(grid, values.device)
    cell = values.view(torch.int32).bitwise_right_shift_(table.rough_shift).bitwise_and_(len(table.rough) - 1)
    return _take(table.rough, cell)


def search(blocks: Tensor, scheme: Scheme, trials: ScaleCandidates) -> tuple[Tensor, Tensor | None]:
    grid, (count, size) = scheme.grid, shape_of(blocks)
    unit = inverse(trials.plain)
    scale = torch.empty_like(unit)
    zero = torch.empty_like(unit, dtype=torch.uint8)
    factors, nudges = trials.candidates[:, :1], trials.candidates[:, 1:]
    wide = torch.float64 if size >= 2**15 else None  # torch may split so long a sum among however many threads it has
    for slab in _slabs(count, size, blocks.device):
        # In units of the plain scale, so that no square can overflow or vanish.
        x = blocks[slab].float() * unit[slab, None]
        if scheme.zero:
            zeros = nearest(grid.top / 2 - trials.middle[slab] * unit[slab] / factors + nudges, grid)
            offsets = value_of(zeros, grid)[..., None]
        importance = (x * x).mul_(trials.emphasis).add_(1)
        if trials.importance is not None:
            importance *= trials.importance[slab]
        cross, power = x.new_empty(2, len(factors), len(x))
        for i, factor in enumerate(factors.reciprocal()):
            if scheme.zero:
                q = _roughly_nearest((x * factor).add_(offsets[i]), grid).sub_(offsets[i])
            else:
                q = _roughly_nearest(x * factor, grid)
            weighted = importance * q
            power[i], cross[i] = q.mul_(weighted).sum(1, dtype=wide), weighted.mul_(x).sum(1, dtype=wide)

        fitted = storable(cross / power.clamp(min=SMALLEST_SCALE) * trials.plain[slab], scheme.scale)
        if isinstance(scheme.scale, Scheme) and trials.outer is not None:
            outer, outer_grid = trials.outer[slab], scheme.scale.grid
            fitted = value_of(nearest(fitted * inverse(outer), outer_grid), outer_grid) * outer
        ratio = fitted * unit[slab]
        best = (ratio * (ratio * power - 2 * cross)).argmin(dim=0, keepdim=True)
        scale[slab] = fitted.gather(0, best)[0]
        if scheme.zero:
            zero[slab] = zeros.gather(0, best)[0]
    return scale, zero if scheme.zero else None


def gptq_block(
    wanted: Tensor, running: Tensor, upper: Tensor, scale: Tensor, offset: Tensor | None, grid: Grid
) -> tuple[Tensor, Tensor]:
    running, factor = running.clone(), inverse(scale)
    codes, lost = torch.empty_like(wanted, dtype=torch.uint8), torch.empty_like(wanted)
    offset = torch.zeros_like(scale) if offset is None else offset
    for j in range(len(wanted)):
        codes[j] = code = nearest(running[j] * factor[j] + offset[j], grid)
        torch.sub(wanted[j], value_of(code, grid).sub_(offset[j]).mul_(scale[j]), out=lost[j])
        running[j + 1 :].addr_(upper[j, j + 1 :], lost[j])
    return codes, lost


def compare(source: Tensor, decoded: Tensor) -> Tensor:
    sums = source.new_empty(len(source), 4, dtype=torch.float64)
    for slab in _slabs(*shape_of(source), source.device):
        a, b = source[slab].double(), decoded[slab].double()
        gap = a - b
        energies = [torch.linalg.vector_norm(x, dim=1).square() for x in (a, b, gap)]
        sums[slab] = torch.stack([*energies, gap.abs_().amax(dim=1)], dim=1)
    return sums


def column_energies(weight: Tensor, factors: Tensor, cap: float) -> Tensor:
    sums = torch.zeros_like(factors)
    for slab in _slabs(*shape_of(weight), weight.device):
        x = weight[slab].float()
        peaks = x.abs().amax(dim=1, keepdim=True).clamp_(min=LEAST_PEAK)  # keeps each row's squares in range
        squares = (x / peaks).mul_(factors).square_()
        # Threads share out a lone sum, which in float32 would then depend on their number.
        means = squares.mean(dim=1, keepdim=True, dtype=torch.float64 if len(x) == 1 else None).float()
        sums += squares.div_(means.clamp_(min=LEAST_MEAN)).clamp_(max=cap).sum(dim=0)
    return sums


def balance_factors(factors: Tensor, energies: Tensor, limit: float) -> Tensor:
    live = energies > 0
    logs = torch.where(live, factors.log() - 0.5 * energies.log(), 0.0)
    mean = logs.sum(dtype=torch.float64) / live.sum().clamp(min=1)
    return torch.where(live, logs - mean.float(), 0.0).exp().clamp_(1 / limit, limit)
