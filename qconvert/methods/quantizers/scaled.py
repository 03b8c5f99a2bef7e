"""The quantizer for schemes in which a block has a scale, and perhaps a zero point."""

from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.kernels.quantize.blocks import ErrorWeights, ScaleCandidates, broadcast_blocks, shape_of, to_blocks
from qconvert.kernels.quantize.reference import minmax_scale
from qconvert.schemes.grids import FloatGrid, IntGrid, levels
from qconvert.schemes.scheme import Scheme
from qconvert.weights.quantized import QuantizedWeight, stored_scale


def round_to_nearest(
    matrix: Tensor, scheme: Scheme, kernels: Kernels, seed: int | None = None, outer: Tensor | None = None
) -> QuantizedWeight:
    """Map each block's range onto the grid. With a seed, rounding is stochastic.

    Under double quantization the nearest codes are chosen before the scales are rounded, as
    bitsandbytes chooses them. Float scales (NVFP4) are too coarse for that, and are rounded first.
    `outer` fixes the outermost scales instead of fitting them. Under double quantization, those are the scales' scales.
    """
    if outer is not None and not isinstance(scheme.scale, Scheme):
        return _assemble(matrix, scheme, kernels.encode(matrix, scheme, outer, None, seed), outer, None, kernels)
    codes, scale, zero = kernels.quantize(matrix, scheme)
    nested = scheme.scale if isinstance(scheme.scale, Scheme) else None
    stored: Tensor | QuantizedWeight = scale
    if nested:
        stored = (
            round_to_nearest(scale, nested, kernels)
            if outer is None
            else quantize_scales(outer, scale, nested, kernels)
        )
    weight = _assemble(matrix, scheme, codes, stored, zero, kernels)
    if seed is not None or (nested and isinstance(nested.grid, FloatGrid)):
        return replace(weight, codes=kernels.encode(matrix, scheme, weight.scales(kernels), zero, seed))
    return weight


def round_with_search(
    matrix: Tensor, scheme: Scheme, kernels: Kernels, seed: int | None, outer: Tensor | None, weights: ErrorWeights
) -> QuantizedWeight:
    if outer is not None and not isinstance(scheme.scale, Scheme):  # nothing is left to search for
        return round_to_nearest(matrix, scheme, kernels, seed, outer)
    scale, zero, outer = search_scales(matrix, scheme, kernels, outer, weights)
    codes = kernels.encode(matrix, scheme, scale, zero, seed)
    if isinstance(scheme.scale, Scheme) and outer is not None:
        return _assemble(matrix, scheme, codes, quantize_scales(outer, scale, scheme.scale, kernels), zero, kernels)
    return _assemble(matrix, scheme, codes, scale, zero, kernels)


def search_group(
    values: Tensor, weight: QuantizedWeight, rows: slice, group: int, kernels: Kernels, weights: ErrorWeights
) -> tuple[Tensor, Tensor | None]:
    assert isinstance(weight.scheme.scale, str) and not weight.scheme.zero
    return search_scales(values, weight.scheme, kernels, None, weights)[0].view(-1), None


def search_scales(
    matrix: Tensor, scheme: Scheme, kernels: Kernels, outer: Tensor | None, weights: ErrorWeights
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The best scales as they will be stored, their zero points, and under double quantization the scales' scales."""
    shape = scheme.scale_shape(shape_of(matrix))
    blocks = to_blocks(matrix, scheme)
    low, high = kernels.ranges(blocks)
    minmax, _ = minmax_scale(low, high, scheme)
    pairs = candidates(scheme, blocks.shape[1])

    nested = scheme.scale if isinstance(scheme.scale, Scheme) else None
    # The outer scales are fixed first, with room for the largest candidate, so that the search sees stored values.
    if nested and outer is None:
        _, outer, _ = kernels.quantize(minmax.view(shape) * max(abs(factor) for factor, _ in pairs), nested)
    trials = ScaleCandidates(
        on_device(pairs, matrix.device),
        weights.emphasis / (scheme.grid.max_value / (2 if scheme.zero else 1)) ** 2,
        minmax,
        low * 0.5 + high * 0.5 if scheme.zero else minmax,
        broadcast_blocks(outer, nested, shape).reshape(-1).contiguous() if nested and outer is not None else None,
        weights.importance,
        weights.columns,
    )
    scale, zero = kernels.search(blocks, scheme, trials)
    return scale.view(shape), None if zero is None else zero.view(shape), outer


def quantize_scales(outer: Tensor, scale: Tensor, nested: Scheme, kernels: Kernels) -> QuantizedWeight:
    """Quantize `scale` in the `nested` scheme, with the fixed second-level scales `outer`."""
    return _assemble(scale, nested, kernels.encode(scale, nested, outer, None), outer, None, kernels)


def with_scales(weight: QuantizedWeight, scales: Tensor, offsets: Tensor | None, kernels: Kernels) -> QuantizedWeight:
    """`weight` with other float32 scales and offsets, which its scheme and second-level scales can store exactly."""

    def stored(values: Tensor, old: Tensor | QuantizedWeight) -> Tensor | QuantizedWeight:
        if isinstance(old, QuantizedWeight):
            return quantize_scales(old.scales(kernels), values, old.scheme, kernels)
        return values.to(old.dtype)

    offset = None if offsets is None or weight.offset is None else stored(offsets, weight.offset)
    return replace(weight, scale=stored(scales, weight.scale), offset=offset)


def _assemble(
    matrix: Tensor, scheme: Scheme, codes: Tensor, scale: Tensor | QuantizedWeight, zero: Tensor | None,
    kernels: Kernels,
) -> QuantizedWeight:  # fmt: skip
    if isinstance(scale, Tensor) and isinstance(scheme.scale, str):
        scale = stored_scale(scale, scheme.scale)
    packed_zero = None if zero is None else kernels.pack(zero, scheme.grid.bits)
    return QuantizedWeight(scheme, shape_of(matrix), codes, scale, packed_zero)


Candidates = tuple[tuple[float, float], ...]


@lru_cache(maxsize=256)
def candidates(scheme: Scheme, block_size: int) -> Candidates:
    """Pairs of (factor on the min-max scale, shift of the zero point). They always include round-to-nearest."""
    grid = scheme.grid
    if scheme.scale == "E8M0":
        return ((1.0, 0.0), (2.0, 0.0), (0.5, 0.0))
    if isinstance(grid, FloatGrid):  # clipping rarely helps, so try the largest weight across the top binade
        factors = [2.0 ** (step / 12) for step in range(-3, 10)]
    else:
        # Clipping helps more with fewer bits and larger blocks.
        depth = min(0.55, 3.0 / 2**grid.bits)
        if block_size > 256:
            depth = min(0.75, 3 * depth)
        step = depth / 5
        factors = [1 + step * i for i in range(-5, 3)]
        if isinstance(grid, IntGrid) and block_size > 256:
            factors = [1 - depth * i / 9 for i in range(10)]
    factors.sort(key=lambda factor: abs(factor - 1))
    if scheme.zero:
        return tuple((factor, shift) for factor in factors for shift in (-0.499, 0.499))
    values = levels(grid)
    asymmetric = grid.bits <= 6 and values != [-value for value in reversed(values)]
    return tuple((sign * factor, 0.0) for factor in factors for sign in ((1, -1) if asymmetric else (1,)))


@lru_cache(maxsize=256)
def on_device(pairs: Candidates, device: torch.device) -> Tensor:
    return torch.tensor(pairs, dtype=torch.float32, device=device)
