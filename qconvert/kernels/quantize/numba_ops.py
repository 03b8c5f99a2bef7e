"""The `Kernels` protocol on CPUs: Numba loops for large matrices, and the reference for all others.

Starting Numba takes most of a second, so this module imports it only for work that is worth that. Most loops equal the
reference bit for bit, and any rule may choose between the two. The others sum in another order. They are chosen by the
matrix's width alone, so that splitting a matrix into chunks of rows does not change its bytes.
"""

from __future__ import annotations

import sys
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from qconvert.kernels.quantize import reference
from qconvert.kernels.quantize.blocks import ErrorWeights, Multiples, ScaleCandidates, shape_of, to_blocks
from qconvert.kernels.quantize.reference import MANTISSA_BITS, largest_finite, minmax_scale, safe_reciprocal, value_of
from qconvert.kernels.tables import tables
from qconvert.schemes.grids import Grid, IntGrid
from qconvert.schemes.scheme import Scheme, Shape2, ceil_div, packed_width

NAME = "numba"

MIN_WEIGHTS = 2**17
"""The smallest matrix for the loops that equal the reference."""
MIN_WIDTH = 320
"""The narrowest matrix for the other loops."""

_LANES = 16
MANTISSAS = {torch.float32: 23, torch.float16: 10, torch.bfloat16: 7}
_MAX_TILE_ROWS = 128
"""The most vectors that fit in `numba_vectors.scratch`."""
_BAND_ROWS = 64
_TABLE_ROWS = 2048
_CPU = torch.device("cpu")
_KERNELS = "qconvert.kernels.quantize.numba_kernels"
_OFFSETS = "qconvert.kernels.quantize.numba_offsets"

balance_factors = reference.balance_factors


@cache
def _loops(module: str = _KERNELS) -> Any:
    return import_module(module)


def _is_large(shape: Shape2) -> bool:
    return shape[0] * shape[1] >= MIN_WEIGHTS and shape[1] % _LANES == 0


def _is_wide(columns: int) -> bool:
    return columns >= MIN_WIDTH and columns % _LANES == 0


def _started() -> bool:
    """Packing and finding ranges are too quick in torch to be a reason for starting Numba, as when a model loads."""
    return _KERNELS in sys.modules


def _weights(matrix: Tensor) -> tuple[Tensor, int]:
    matrix = matrix if matrix.dtype in MANTISSAS else matrix.float()
    return matrix.contiguous(), MANTISSAS[matrix.dtype]


def sized(tensor: Tensor, count: int) -> Tensor:
    """The loops do not check bounds, so every tensor's size is checked here."""
    if tensor.numel() != count:
        raise ValueError(f"expected {count} elements, but got the shape {list(tensor.shape)}")
    return tensor.contiguous()


def _floats(tensor: Tensor, count: int) -> Tensor:
    return sized(tensor.float(), count)


def _optional(tensor: Tensor | None, count: int) -> tuple[bool, Tensor | None]:
    return (False, None) if tensor is None else (True, _floats(tensor, count))


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=_CPU)


@lru_cache(maxsize=64)
def _grid(grid: Grid) -> tuple[int, int, int, Tensor | None, Tensor | None]:
    """A grid as the loops take it: bits, lowest value, shift, buckets and values."""
    if isinstance(grid, IntGrid):
        return grid.bits, grid.lowest, 0, None, None
    table = tables(grid, _CPU)
    return grid.bits, 0, table.shift, table.buckets, table.values


def pack(codes: Tensor, bits: int) -> Tensor:
    rows, columns = shape = shape_of(codes)
    if not (_started() and _is_large(shape)):
        return reference.pack(codes, bits)
    packed = _empty(rows, packed_width(columns, bits), dtype=torch.uint8)
    _loops().pack(codes.numel() // _LANES, _LANES, codes.contiguous(), bits, packed)
    return packed


def unpack(packed: Tensor, columns: int, bits: int) -> Tensor:
    if not (_started() and _is_large((len(packed), columns)) and packed.shape[1] == packed_width(columns, bits)):
        return reference.unpack(packed, columns, bits)
    codes = _empty(len(packed), columns, dtype=torch.uint8)
    _loops().unpack(codes.numel() // _LANES, _LANES, packed.contiguous(), bits, codes)
    return codes


def ranges(blocks: Tensor) -> tuple[Tensor, Tensor]:
    count, size = shape = shape_of(blocks)
    if not (_started() and _is_large(shape)):
        return reference.ranges(blocks)
    low, high = _empty(count), _empty(count)
    _loops().ranges(count, size, *_weights(blocks), size, low, high)
    return low, high


def quantize(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor | None]:
    low, high = (end.view(scheme.scale_shape(shape_of(weight))) for end in ranges(to_blocks(weight, scheme)))
    scale, zero = minmax_scale(low, high, scheme)
    return encode(weight, scheme, scale, zero), scale, zero


def _has_large_blocks(shape: Shape2, scheme: Scheme, scale: Tensor) -> bool:
    return _is_large(shape) and scheme.block_for(shape)[1] % _LANES == 0 and scale.shape == scheme.scale_shape(shape)


def _blocks(shape: Shape2, scheme: Scheme, scale: Tensor, zero: Tensor | None) -> tuple[object, ...]:
    zeros = _optional(None if zero is None else value_of(zero, scheme.grid), scale.numel())
    return shape[1], *scheme.block_for(shape), scale.float().contiguous(), *zeros


def encode(weight: Tensor, scheme: Scheme, scale: Tensor, zero: Tensor | None, seed: int | None = None) -> Tensor:
    rows, columns = shape = shape_of(weight)
    if seed is not None or not _has_large_blocks(shape, scheme, scale):
        return reference.encode(weight, scheme, scale, zero, seed)
    packed = _empty(rows, packed_width(columns, scheme.grid.bits), dtype=torch.uint8)
    blocks = _blocks(shape, scheme, safe_reciprocal(scale), zero)
    _loops().encode(rows, columns, *_weights(weight), *blocks, *_grid(scheme.grid)[:4], packed)
    return packed


def dequantize(
    codes: Tensor, columns: int, scheme: Scheme, scale: Tensor, zero: Tensor | None, dtype: torch.dtype
) -> Tensor:
    shape = len(codes), columns
    if (
        dtype not in (torch.float32, torch.bfloat16)
        or scale.requires_grad
        or not _has_large_blocks(shape, scheme, scale)
    ):
        return reference.dequantize(codes, columns, scheme, scale, zero, dtype)
    bits, lowest, shift, _, values = _grid(scheme.grid)
    matrix, codes = _empty(*shape, dtype=dtype), sized(codes, len(codes) * packed_width(columns, bits))
    blocks = _blocks(shape, scheme, scale, zero)
    _loops().dequantize(*shape, codes, *blocks, bits, lowest, shift, values, largest_finite(dtype), *_weights(matrix))
    return matrix


@lru_cache(maxsize=64)
def _candidates(pairs: tuple[tuple[float, ...], ...], grid: Grid) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """The candidates, padded to whole vectors, and how `search` rounds to `grid`."""
    padded = torch.tensor(pairs + pairs[:1] * (-len(pairs) % _LANES), dtype=torch.float32, device=_CPU)
    inverses = padded[:, 0].reciprocal()
    candidates = len(padded), inverses, padded[:, 1].contiguous()
    if isinstance(grid, IntGrid):
        return candidates, (grid.lowest, grid.max_value, 0, 0, 0, None)
    if grid.bits > 4:
        return candidates, (0, 0, 0, 0, tables(grid, _CPU).approx_shift, tables(grid, _CPU).approx)
    # The rows span twice the grid's range, because a power-of-two scale leaves weights beyond it.
    rows_per_unit = _TABLE_ROWS / (4 * grid.max_value)
    centers = (torch.arange(_TABLE_ROWS, dtype=torch.float32, device=_CPU) - _TABLE_ROWS // 2) / rows_per_unit
    table = value_of(reference.nearest(centers[:, None] * inverses, grid), grid)
    return candidates, (0, 0, _TABLE_ROWS, rows_per_unit, 0, table)


def search(blocks: Tensor, scheme: Scheme, trials: ScaleCandidates) -> tuple[Tensor, Tensor | None]:
    (count, size), grid, storage = shape_of(blocks), scheme.grid, scheme.scale
    if not _is_wide(trials.columns) or size % _LANES or (scheme.zero and not isinstance(grid, IntGrid)):
        return reference.search(blocks, scheme, trials)
    candidates, rounding = _candidates(tuple(map(tuple, trials.candidates.tolist())), grid)
    if isinstance(storage, Scheme):
        stored = 23, *_optional(trials.outer, count), *_grid(storage.grid)
    else:
        stored = MANTISSA_BITS[storage], False, None, 0, 0, 0, None, None
    scale, zero = _empty(count), _empty(count, dtype=torch.uint8)
    _loops().search(
        count, size, *_weights(blocks), size, _floats(trials.plain, count), trials.emphasis,
        *_optional(trials.importance, count * size), *candidates, scheme.zero, _floats(trials.middle, count),
        *rounding, *stored, scale, zero,
    )  # fmt: skip
    return scale, zero if scheme.zero else None


def _fits_tiles(blocks: Tensor) -> bool:
    return blocks.shape[1] % _LANES == 0 and blocks.shape[1] <= _MAX_TILE_ROWS


def _tiles(blocks: Tensor, weights: ErrorWeights) -> tuple[object, ...]:
    """The items of a loop in `numba_offsets`, and the arguments that describe them."""
    (count, size), importance = shape_of(blocks), _optional(weights.importance, blocks.numel())
    return ceil_div(count, _LANES), _LANES * size, *_weights(blocks), count, size, weights.emphasis, *importance


def fit_affine(
    blocks: Tensor, top: float, starts: Tensor, refits: int, nonpositive: bool, weights: ErrorWeights
) -> tuple[Tensor, Tensor]:
    if not (_is_wide(weights.columns) and _fits_tiles(blocks)):
        return reference.fit_affine(blocks, top, starts, refits, nonpositive, weights)
    count, trials = len(blocks), (len(starts), _floats(starts, 2 * len(starts)), refits)
    scales, offsets = _empty(count + _LANES), _empty(count + _LANES)
    _loops(_OFFSETS).fit_affine(*_tiles(blocks, weights), top, *trials, nonpositive, scales, offsets)
    return scales[:count], offsets[:count]


def choose_multiples(
    blocks: Tensor, grid: Grid, scale: Multiples, offset: Multiples | None, moves: Tensor, weights: ErrorWeights
) -> tuple[Tensor, Tensor | None]:
    count, exact = len(blocks), len(moves) == 1  # with one move there is no sum to compare
    if not ((_is_large(shape_of(blocks)) if exact else _is_wide(weights.columns)) and _fits_tiles(blocks)):
        return reference.choose_multiples(blocks, grid, scale, offset, moves, weights)

    def multiples(of: Multiples) -> tuple[object, ...]:
        padded = (torch.nn.functional.pad(_floats(each, count), (0, -count % _LANES)) for each in (of.ideal, of.unit))
        return *padded, of.grid.lowest, of.grid.max_value

    if isinstance(grid, IntGrid):
        rounding: tuple[object, ...] = grid.lowest, grid.max_value, 0, None
    else:
        rounding = 0, grid.max_value, tables(grid, _CPU).approx_shift, tables(grid, _CPU).approx
    scale_codes, offset_codes = (_empty(count + _LANES, dtype=torch.uint8) for _ in range(2))
    _loops(_OFFSETS).choose_multiples(
        *_tiles(blocks, weights), *rounding, len(moves), _floats(moves, 2 * len(moves)), *multiples(scale),
        offset is not None, *(multiples(offset) if offset else (None, None, 0, 0)), scale_codes, offset_codes,
    )  # fmt: skip
    return scale_codes[:count], offset_codes[:count] if offset else None


def gptq_block(
    original: Tensor, current: Tensor, upper: Tensor, scale: Tensor, offset: Tensor | None, grid: Grid
) -> tuple[Tensor, Tensor]:
    (columns, rows), size = original.shape[-2:], original.numel()
    if not _is_wide(rows) or columns > _MAX_TILE_ROWS:
        return reference.gptq_block(original, current, upper, scale, offset, grid)
    if original.dim() == 3:
        experts = zip(original, current, upper, scale, [None] * len(scale) if offset is None else offset, strict=True)
        all_codes, all_errors = zip(*(gptq_block(*expert, grid) for expert in experts), strict=True)
        return torch.stack(all_codes), torch.stack(all_errors)
    codes, errors = _empty(columns, rows, dtype=torch.uint8), _empty(columns, rows)
    _loops().gptq_block(
        rows // _LANES, columns * _LANES * 4, _floats(original, size), _floats(current, size),
        _floats(upper, columns * columns), _floats(scale, size), *_optional(offset, size), columns, rows, *_grid(grid),
        codes, errors,
    )  # fmt: skip
    return codes, errors


def row_error_stats(source: Tensor, decoded: Tensor) -> Tensor:
    rows, columns = shape_of(source)
    if not _is_wide(columns) or torch.float64 in (source.dtype, decoded.dtype):
        return reference.row_error_stats(source, decoded)
    stats = _empty(rows, 4, dtype=torch.float64)
    _loops().row_error_stats(
        rows, columns, *_weights(source), *_weights(sized(decoded, rows * columns)), columns, stats
    )
    return stats


def column_energies(weight: Tensor, factors: Tensor, cap: float) -> Tensor:
    count, columns = len(factors), weight.shape[1]
    if not _is_wide(columns):
        return reference.column_energies(weight, factors, cap)
    rows, factors = len(weight) // count, _floats(factors, count * columns)
    bands = ceil_div(rows, _BAND_ROWS)
    sums = _empty(count, bands, columns).zero_()
    _loops().column_energies(
        count * bands, _BAND_ROWS * columns, *_weights(weight), rows, columns, bands, _BAND_ROWS, factors, cap, sums
    )  # fmt: skip
    return sums.sum(dim=1, dtype=torch.float64)
