"""The Triton implementation of the `Kernels` protocol: allocates outputs, picks tile sizes and launches kernels.

Tile sizes are computed from the shapes. There is no autotuning.
"""

import math
from typing import Any

import torch
from torch import Tensor

from qconvert.kernels.quantize import reference, triton_affine, triton_balance, triton_kernels
from qconvert.kernels.quantize.blocks import (
    GPTQ_BLOCK_COLUMNS,
    ErrorWeights,
    Multiples,
    ScaleCandidates,
    shape_of,
    to_blocks,
)
from qconvert.kernels.quantize.reference import MANTISSA_BITS, largest_finite, minmax_scale
from qconvert.kernels.quantize.triton_launch import launch
from qconvert.kernels.tables import tables
from qconvert.schemes.grids import Grid, IntGrid
from qconvert.schemes.scheme import WHOLE, Scheme, Shape2, ceil_div, next_power_of_2, packed_width

NAME = "triton"

_TILE = 4096
"""Elements per program of four warps."""
_TILE_WIDTHS = (256, 1024, _TILE)
"""A tile of one row is fastest. Few widths mean few variants to compile."""
_MAX_FUSED_BLOCK = 16384
"""The largest block that stays in registers between computing its scale and rounding it."""
_SEARCH_CHUNK = 64
"""The number of weights that one thread keeps in registers while it scores all the candidates."""
_SEARCH_TILE = 128 * _SEARCH_CHUNK
_AFFINE_TILE = 2048

Constants = dict[str, int]


def _grid_constants(grid: Grid, device: torch.device) -> Constants:
    if isinstance(grid, IntGrid):
        return {"BITS": grid.bits, "LOWEST": grid.lowest, "SHIFT": 0}
    return {"BITS": grid.bits, "LOWEST": 0, "SHIFT": tables(grid, device).shift}


def _lookups(grid: Grid, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
    """The bucket and value tables of a grid. Integer grids need neither."""
    if isinstance(grid, IntGrid):
        return None, None
    table = tables(grid, device)
    return table.buckets, table.values


def _mantissa(scheme: Scheme) -> int:
    return MANTISSA_BITS["F32" if isinstance(scheme.scale, Scheme) else scheme.scale]


def _tiling(shape: Shape2, scheme: Scheme, fused_span: int = 0) -> tuple[int, Constants]:
    """The number of programs and the tile constants. A nonzero `fused_span` makes each span hold one whole block."""
    height, width = scheme.block
    columns = max(fused_span, next((w for w in _TILE_WIDTHS if shape[1] <= 2 * w), _TILE))
    span = fused_span or (columns if width == WHOLE else math.gcd(width, columns))
    rows = max(1, _TILE // columns)
    tile = {"ROWS": rows, "SPANS": columns // span, "SPAN": span, "num_warps": max(4, columns // 1024)}
    return ceil_div(shape[0], rows) * ceil_div(shape[1], columns), {"HEIGHT": height, "WIDTH": width, **tile}


def _repack(kernel: Any, source: Tensor, out_width: int, columns: int, bits: int) -> Tensor:
    rows = len(source)
    out = source.new_empty(rows, out_width)
    count = ceil_div(rows, 16) * ceil_div(columns, 256)
    launch(kernel, count, source, out, rows, columns, packed_width(columns, bits), BITS=bits, ROWS=16, COLUMNS=256)
    return out


def pack(codes: Tensor, bits: int) -> Tensor:
    return _repack(triton_kernels.pack, codes, packed_width(codes.shape[1], bits), codes.shape[1], bits)


def unpack(packed: Tensor, columns: int, bits: int) -> Tensor:
    return _repack(triton_kernels.unpack, packed, columns, columns, bits)


def _chunks(blocks: Tensor, tile: int, limit: int) -> tuple[int, int, Constants]:
    """The number of programs, the number of chunks per block, and the tile constants."""
    count, size = shape_of(blocks)
    chunk = min(next_power_of_2(size), limit)
    splits = ceil_div(size, chunk)
    return (
        ceil_div(count * splits, tile // chunk),
        splits,
        {"SPLIT": splits > 1, "CHUNKS": tile // chunk, "CHUNK": chunk},
    )


def ranges(blocks: Tensor) -> tuple[Tensor, Tensor]:
    count, splits, tile = _chunks(blocks, _TILE, 1024)
    low, high = (blocks.new_empty(len(blocks) * splits, dtype=torch.float32) for _ in range(2))
    launch(triton_kernels.ranges, count, blocks, low, high, *blocks.shape, **tile)
    return (low.view(-1, splits).amin(dim=1), high.view(-1, splits).amax(dim=1)) if splits > 1 else (low, high)


def _round(
    weight: Tensor, scheme: Scheme, scale: Tensor, zero: Tensor | None, seed: int | None, fused_span: int = 0
) -> Tensor:
    rows, columns = shape = shape_of(weight)
    grid, device = scheme.grid, weight.device
    packed = weight.new_empty(rows, packed_width(columns, grid.bits), dtype=torch.uint8)
    neighbours = None if seed is None else tables(grid, device).neighbours
    count, tile = _tiling(shape, scheme, fused_span)
    top = 2.0 ** math.floor(math.log2(grid.max_value)) if scheme.scale == "E8M0" and not scheme.zero else grid.max_value
    launch(
        triton_kernels.quantize, count, weight, packed, scale, zero, *_lookups(grid, device), neighbours,
        rows, columns, packed.shape[1], seed or 0,
        TOP=top, MANTISSA=_mantissa(scheme), FIND_SCALE=fused_span > 0, RAGGED=columns * grid.bits % 8 > 0,
        **_grid_constants(grid, device), **tile,
    )  # fmt: skip
    return packed


def encode(weight: Tensor, scheme: Scheme, scale: Tensor, zero: Tensor | None, seed: int | None = None) -> Tensor:
    return _round(weight, scheme, scale, zero, seed)


def quantize(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor | None]:
    blocks = scheme.scale_shape(shape_of(weight))
    height, width = scheme.block
    span = next_power_of_2(weight.shape[1]) if width == WHOLE else width
    if height != 1 or span != next_power_of_2(span) or span > _MAX_FUSED_BLOCK:
        low, high = ranges(to_blocks(weight, scheme))
        scale, zero = minmax_scale(low.view(blocks), high.view(blocks), scheme)
        return encode(weight, scheme, scale, zero), scale, zero
    scale = weight.new_empty(blocks, dtype=torch.float32)
    zero = weight.new_empty(blocks, dtype=torch.uint8) if scheme.zero else None
    return _round(weight, scheme, scale, zero, None, max(span, 256) if width == WHOLE else span), scale, zero


def dequantize(
    codes: Tensor, columns: int, scheme: Scheme, scale: Tensor, zero: Tensor | None, dtype: torch.dtype
) -> Tensor:
    rows, width = shape_of(codes)
    matrix = codes.new_empty(rows, columns, dtype=dtype)
    count, tile = _tiling((rows, columns), scheme)
    _, values = _lookups(scheme.grid, codes.device)
    limit = largest_finite(dtype)
    launch(
        triton_kernels.dequantize, count, codes, scale, zero, values, matrix, rows, columns, width,
        LIMIT=limit, **_grid_constants(scheme.grid, codes.device), **tile,
    )  # fmt: skip
    return matrix


def search(blocks: Tensor, scheme: Scheme, trials: ScaleCandidates) -> tuple[Tensor, Tensor | None]:
    grid, device, num_candidates = scheme.grid, blocks.device, len(trials.candidates)
    constants = _grid_constants(grid, device)
    buckets, values = _lookups(grid, device)
    approx = None if buckets is None else tables(grid, device).approx
    middle = trials.middle if scheme.zero else None
    share = 1 if trials.importance is None else 2  # the importances take half of the registers
    count, splits, tile = _chunks(blocks, _SEARCH_TILE // share, _SEARCH_CHUNK // share)
    tile["VECTOR"] = min(tile["CHUNK"], 16 // blocks.element_size())
    sums = trials.plain.new_empty(num_candidates, 2, len(blocks), splits)
    launch(
        triton_kernels.score_scales, count, blocks, trials.plain, middle, trials.candidates, sums, buckets, values,
        approx, trials.importance, *blocks.shape, len(blocks) * splits, TOP=grid.max_value,
        APPROX_SHIFT=tables(grid, device).approx_shift, EMPHASIS=trials.emphasis, CANDIDATES=num_candidates,
        enable_fp_fusion=True, **constants, **tile,
    )  # fmt: skip

    scale = torch.empty_like(trials.plain)
    zero = torch.empty_like(scale, dtype=torch.uint8) if scheme.zero else None
    outer_grid = scheme.scale.grid if isinstance(scheme.scale, Scheme) else grid
    outer = {f"OUTER_{name}": value for name, value in _grid_constants(outer_grid, device).items()}
    if splits > 1:  # in float64, since the order in which torch adds depends on the number of blocks
        sums = sums.sum(dim=3, dtype=torch.float64).float()
    launch(
        triton_kernels.choose_scales, ceil_div(len(blocks), 256), sums,
        trials.plain, middle, trials.outer, trials.candidates, scale, zero, buckets, *_lookups(outer_grid, device),
        len(blocks), BITS=grid.bits, SHIFT=constants["SHIFT"], TOP=grid.max_value, MANTISSA=_mantissa(scheme),
        CANDIDATES=num_candidates, BLOCKS=256, **outer,
    )  # fmt: skip
    return scale, zero


def _whole_blocks(blocks: Tensor) -> tuple[int, Constants]:
    """The number of programs and the tile constants, for kernels that keep whole blocks in registers."""
    size = next_power_of_2(blocks.shape[1])
    per_program = _AFFINE_TILE // size
    return ceil_div(len(blocks), per_program), {"BLOCKS": per_program, "SIZE": size}


def fit_affine(
    blocks: Tensor, top: float, starts: Tensor, refits: int, nonpositive: bool, weights: ErrorWeights
) -> tuple[Tensor, Tensor]:
    if blocks.shape[1] > _AFFINE_TILE:
        return reference.fit_affine(blocks, top, starts, refits, nonpositive, weights)
    scale, offset = (blocks.new_empty(len(blocks), dtype=torch.float32) for _ in range(2))
    count, tile = _whole_blocks(blocks)
    launch(
        triton_affine.fit_affine, count, blocks, weights.importance, starts, scale, offset, *blocks.shape, len(starts),
        refits, int(nonpositive), float(top), float(weights.emphasis), MIN_DETERMINANT=reference.MIN_DETERMINANT,
        enable_fp_fusion=True, **tile,
    )  # fmt: skip
    return scale, offset


def choose_multiples(
    blocks: Tensor, grid: Grid, scale: Multiples, offset: Multiples | None, moves: Tensor, weights: ErrorWeights
) -> tuple[Tensor, Tensor | None]:
    if blocks.shape[1] > _AFFINE_TILE:
        return reference.choose_multiples(blocks, grid, scale, offset, moves, weights)

    def arguments(of: Multiples | None, codes: Tensor | None) -> tuple[Tensor | float | None, ...]:
        return (of.ideal, of.unit, codes, float(of.grid.lowest), of.grid.max_value) if of else (None,) * 5

    scale_codes = blocks.new_empty(len(blocks), dtype=torch.uint8)
    offset_codes = None if offset is None else torch.empty_like(scale_codes)
    table = None if isinstance(grid, IntGrid) else tables(grid, blocks.device)
    count, tile = _whole_blocks(blocks)
    launch(
        triton_affine.choose_multiples, count, blocks, weights.importance, moves, table.approx if table else None,
        *arguments(scale, scale_codes), *arguments(offset, offset_codes), *blocks.shape, len(moves),
        float(grid.values[0]), float(grid.max_value), float(weights.emphasis),
        APPROX_SHIFT=table.approx_shift if table else 0, enable_fp_fusion=True, **tile,
    )  # fmt: skip
    return scale_codes, offset_codes


def gptq_block(
    original: Tensor, current: Tensor, upper: Tensor, scale: Tensor, offset: Tensor | None, grid: Grid
) -> tuple[Tensor, Tensor]:
    codes, errors = torch.empty_like(original, dtype=torch.uint8), torch.empty_like(original)
    columns, rows = original.shape[-2:]
    programs = original.shape[:-2].numel() * ceil_div(rows, 8)
    launch(
        triton_kernels.gptq_block, programs, original, current, upper, scale, offset, codes, errors,
        *_lookups(grid, original.device), columns, rows,
        COLUMNS=GPTQ_BLOCK_COLUMNS, ROWS=8, num_warps=1, **_grid_constants(grid, original.device),
    )  # fmt: skip
    return codes, errors


def row_error_stats(source: Tensor, decoded: Tensor) -> Tensor:
    sums = source.new_empty(len(source), 4, dtype=torch.float64)
    launch(triton_kernels.row_error_stats, len(source), source, decoded, sums, source.shape[1], COLUMNS=1024)
    return sums


def column_energies(weight: Tensor, factors: Tensor, cap: float) -> Tensor:
    (count, columns), rows = shape_of(factors), len(weight) // len(factors)
    bands = ceil_div(rows, 64)
    row_scale, sums = factors.new_empty(len(weight)), factors.new_empty(count, bands, columns)
    launch(
        triton_balance.row_normalizers, count * ceil_div(rows, 2), weight, factors, row_scale, rows, columns,
        MIN_ABSMAX=reference.MIN_ABSMAX, MIN_MEAN_SQ=reference.MIN_MEAN_SQ, ROWS=2, COLUMNS=1024,
    )  # fmt: skip
    launch(
        triton_balance.column_energies, count * bands * ceil_div(columns, 128), weight, row_scale, factors, sums,
        rows, columns, cap, ROWS=64, COLUMNS=128,
    )  # fmt: skip
    return sums.sum(dim=1, dtype=torch.float64)


def balance_factors(factors: Tensor, energies: Tensor, limit: float) -> Tensor:
    (count, columns), result = shape_of(factors), torch.empty_like(factors)
    launch(
        triton_balance.balance_factors, count, factors, energies, result, columns,
        LIMIT=limit, COLUMNS=2048, num_warps=16,
    )  # fmt: skip
    return result
