"""The Triton side of every kernel: allocates, picks tiles, and launches `triton_kernels` and `balancing`.

Tiles are computed, never tuned at launch. The `Kernels` protocol documents each function.
"""

import math
import threading
from typing import Any

import torch
from torch import Tensor

from qconvert.kernels.quantize import reference, triton_balance, triton_kernels
from qconvert.kernels.quantize.blocks import GPTQ_BLOCK_COLUMNS, ScaleCandidates, shape_of, to_blocks
from qconvert.kernels.quantize.reference import MANTISSA_BITS, largest_finite, plain_scale
from qconvert.kernels.tables import tables
from qconvert.schemes.grids import Grid, IntGrid
from qconvert.schemes.scheme import WHOLE, Scheme, Shape2, ceil_div, packed_width

NAME = "triton"

_TILE = 4096
"""Elements for one program of four warps."""
_TILE_WIDTHS = (256, 1024, _TILE)
"""A tile of one row is fastest. Few widths mean few variants to compile."""
_WIDEST_FUSED_BLOCK = 16384
"""Up to here a block stays in registers between finding its scale and rounding it."""
_SEARCH_PIECE = 64
"""Weights that one thread keeps in registers through all trials."""
_SEARCH_TILE = 128 * _SEARCH_PIECE

Constants = dict[str, int]

_launching = threading.Lock()
"""Threads for several cards launch at once, and Triton sets up, compiles and fills its caches with no lock."""


def launch(program: Any, count: int, *arguments: Tensor | int | None, **constants: float) -> None:
    # Without fused multiply-adds, results equal the torch twin's bit for bit.
    with _launching:
        program[(count,)](*arguments, **{"enable_fp_fusion": False, **constants})


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _grid_constants(grid: Grid, device: torch.device) -> Constants:
    if isinstance(grid, IntGrid):
        return {"BITS": grid.bits, "LOWEST": grid.lowest, "SHIFT": 0}
    return {"BITS": grid.bits, "LOWEST": 0, "SHIFT": tables(grid, device).shift}


def _lookups(grid: Grid, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
    """The cells and values of a grid that needs them."""
    if isinstance(grid, IntGrid):
        return None, None
    table = tables(grid, device)
    return table.cells, table.values


def _mantissa(scheme: Scheme) -> int:
    return MANTISSA_BITS["F32" if isinstance(scheme.scale, Scheme) else scheme.scale]


def _tiling(shape: Shape2, scheme: Scheme, whole_block: int = 0) -> tuple[int, Constants]:
    """The number of programs, and their tile. `whole_block` is the span that holds one block, if it must."""
    height, width = scheme.block
    columns = max(whole_block, next((w for w in _TILE_WIDTHS if shape[1] <= 2 * w), _TILE))
    span = whole_block or (columns if width == WHOLE else math.gcd(width, columns))
    rows = max(1, _TILE // columns)
    tile = {"ROWS": rows, "SPANS": columns // span, "SPAN": span, "num_warps": max(4, columns // 1024)}
    return ceil_div(shape[0], rows) * ceil_div(shape[1], columns), {"HEIGHT": height, "WIDTH": width, **tile}


def _repack(program: Any, source: Tensor, out_width: int, columns: int, bits: int) -> Tensor:
    rows = len(source)
    out = source.new_empty(rows, out_width)
    count = ceil_div(rows, 16) * ceil_div(columns, 256)
    launch(program, count, source, out, rows, columns, packed_width(columns, bits), BITS=bits, ROWS=16, COLUMNS=256)
    return out


def pack(codes: Tensor, bits: int) -> Tensor:
    return _repack(triton_kernels.pack, codes, packed_width(codes.shape[1], bits), codes.shape[1], bits)


def unpack(packed: Tensor, columns: int, bits: int) -> Tensor:
    return _repack(triton_kernels.unpack, packed, columns, columns, bits)


def _pieces(blocks: Tensor, tile: int, longest: int) -> tuple[int, int, Constants]:
    """The number of programs, the pieces that each block is cut into, and the tile."""
    count, size = shape_of(blocks)
    piece = min(_power_of_two(size), longest)
    parts = ceil_div(size, piece)
    return ceil_div(count * parts, tile // piece), parts, {"SPLIT": parts > 1, "PIECES": tile // piece, "PIECE": piece}


def ranges(blocks: Tensor) -> tuple[Tensor, Tensor]:
    count, parts, tile = _pieces(blocks, _TILE, 1024)
    low, high = (blocks.new_empty(len(blocks) * parts, dtype=torch.float32) for _ in range(2))
    launch(triton_kernels.ranges, count, blocks, low, high, *blocks.shape, **tile)
    return (low.view(-1, parts).amin(dim=1), high.view(-1, parts).amax(dim=1)) if parts > 1 else (low, high)


def _round(
    weight: Tensor, scheme: Scheme, scale: Tensor, zero: Tensor | None, seed: int | None, whole_block: int = 0
) -> Tensor:
    rows, columns = shape = shape_of(weight)
    grid, device = scheme.grid, weight.device
    packed = weight.new_empty(rows, packed_width(columns, grid.bits), dtype=torch.uint8)
    neighbours = None if seed is None else tables(grid, device).neighbours
    count, tile = _tiling(shape, scheme, whole_block)
    top = 2.0 ** math.floor(math.log2(grid.top)) if scheme.scale == "E8M0" and not scheme.zero else grid.top
    launch(
        triton_kernels.quantize, count, weight, packed, scale, zero, *_lookups(grid, device), neighbours,
        rows, columns, packed.shape[1], seed or 0,
        TOP=top, MANTISSA=_mantissa(scheme), FIT=whole_block > 0, RAGGED=columns * grid.bits % 8 > 0,
        **_grid_constants(grid, device), **tile,
    )  # fmt: skip
    return packed


def encode(weight: Tensor, scheme: Scheme, scale: Tensor, zero: Tensor | None, seed: int | None = None) -> Tensor:
    return _round(weight, scheme, scale, zero, seed)


def quantize(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor | None]:
    blocks = scheme.scale_shape(shape_of(weight))
    height, width = scheme.block
    span = _power_of_two(weight.shape[1]) if width == WHOLE else width
    if height != 1 or span != _power_of_two(span) or span > _WIDEST_FUSED_BLOCK:
        low, high = ranges(to_blocks(weight, scheme))
        scale, zero = plain_scale(low.view(blocks), high.view(blocks), scheme)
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
    if trials.importance is not None:  # only calibration weighs, and the model's own work dwarfs this
        return reference.search(blocks, scheme, trials)
    grid, device, tried = scheme.grid, blocks.device, len(trials.candidates)
    constants = _grid_constants(grid, device)
    cells, values = _lookups(grid, device)
    rough = None if cells is None else tables(grid, device).rough
    middle = trials.middle if scheme.zero else None
    count, parts, tile = _pieces(blocks, _SEARCH_TILE, _SEARCH_PIECE)
    tile["RUN"] = min(tile["PIECE"], 16 // blocks.element_size())
    sums = trials.plain.new_empty(tried, 2, len(blocks), parts)
    launch(
        triton_kernels.try_scales, count, blocks, trials.plain, middle, trials.candidates, sums, cells, values, rough,
        *blocks.shape, len(blocks) * parts, TOP=grid.top, ROUGH_SHIFT=tables(grid, device).rough_shift,
        EMPHASIS=trials.emphasis, TRIALS=tried, enable_fp_fusion=True, **constants, **tile,
    )  # fmt: skip

    scale = torch.empty_like(trials.plain)
    zero = torch.empty_like(scale, dtype=torch.uint8) if scheme.zero else None
    outer_grid = scheme.scale.grid if isinstance(scheme.scale, Scheme) else grid
    outer = {f"OUTER_{name}": value for name, value in _grid_constants(outer_grid, device).items()}
    launch(
        triton_kernels.choose_scales, ceil_div(len(blocks), 256), sums.sum(dim=3) if parts > 1 else sums,
        trials.plain, middle, trials.outer, trials.candidates, scale, zero, cells, *_lookups(outer_grid, device),
        len(blocks), BITS=grid.bits, SHIFT=constants["SHIFT"], TOP=grid.top, MANTISSA=_mantissa(scheme),
        TRIALS=tried, BLOCKS=256, **outer,
    )  # fmt: skip
    return scale, zero


def gptq_block(
    wanted: Tensor, running: Tensor, upper: Tensor, scale: Tensor, offset: Tensor | None, grid: Grid
) -> tuple[Tensor, Tensor]:
    codes, lost = torch.empty_like(wanted, dtype=torch.uint8), torch.empty_like(wanted)
    lines, rows = shape_of(wanted)
    launch(
        triton_kernels.gptq_block, ceil_div(rows, 8), wanted, running, upper, scale, offset, codes, lost,
        *_lookups(grid, wanted.device), lines, rows,
        LINES=GPTQ_BLOCK_COLUMNS, ROWS=8, num_warps=1, **_grid_constants(grid, wanted.device),
    )  # fmt: skip
    return codes, lost


def compare(source: Tensor, decoded: Tensor) -> Tensor:
    sums = source.new_empty(len(source), 4, dtype=torch.float64)
    launch(triton_kernels.compare, len(source), source, decoded, sums, source.shape[1], COLUMNS=1024)
    return sums


def column_energies(weight: Tensor, factors: Tensor, cap: float) -> Tensor:
    rows, columns = shape_of(weight)
    units, sums = factors.new_empty(rows), factors.new_empty(ceil_div(rows, 64), columns)
    launch(
        triton_balance.row_units, ceil_div(rows, 2), weight, factors, units, rows, columns,
        LEAST_PEAK=reference.LEAST_PEAK, LEAST_MEAN=reference.LEAST_MEAN, ROWS=2, COLUMNS=1024,
    )  # fmt: skip
    launch(
        triton_balance.column_energies, len(sums) * ceil_div(columns, 128), weight, units, factors, sums, rows, columns,
        CAP=cap, ROWS=64, COLUMNS=128,
    )  # fmt: skip
    return sums.sum(dim=0)


def balance_factors(factors: Tensor, energies: Tensor, limit: float) -> Tensor:
    result = torch.empty_like(factors)
    launch(triton_balance.even_out, 1, factors, energies, result, len(factors), LIMIT=limit, COLUMNS=2048, num_warps=16)
    return result
