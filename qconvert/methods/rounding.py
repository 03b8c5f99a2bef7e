"""The methods `rtn` (round to nearest) and `search` (round after a search for the best scales)."""

from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.kernels.quantize.blocks import ScaleCandidates, broadcast_blocks, shape_of, to_blocks
from qconvert.kernels.quantize.reference import minmax_scale
from qconvert.methods.options import MethodOptions
from qconvert.schemes.grids import FloatGrid, IntGrid, levels
from qconvert.schemes.scheme import QuantSpec, Scheme
from qconvert.weights.quantized import QuantizedWeight, stored_scale

_EMPHASIS = 4.0


def rtn(matrix: Tensor, qspec: QuantSpec, kernels: Kernels, options: MethodOptions) -> QuantizedWeight:
    return round_to_nearest(matrix, qspec.scheme, kernels, options.seed, options.outer)


def search(matrix: Tensor, qspec: QuantSpec, kernels: Kernels, options: MethodOptions) -> QuantizedWeight:
    """With calibration, each column's error counts by its mean squared input. Rows without statistics count evenly."""
    importance = torch.ones_like(matrix) if options.stats else None
    for stats in options.stats:
        squares = stats.hessian.diagonal() + stats.ridge(options.damping)
        importance[stats.rows] = squares / squares.mean()  # type: ignore[index]
    # Large weights need no extra emphasis after a rotation, or when the inputs show which columns matter.
    emphasis = 0.0 if options.stats or qspec.hadamard else _EMPHASIS
    return round_with_search(matrix, qspec.scheme, kernels, options.seed, options.outer, emphasis, importance)


def round_to_nearest(
    matrix: Tensor, scheme: Scheme, kernels: Kernels, seed: int | None = None, outer: Tensor | None = None
) -> QuantizedWeight:
    """Map each block's range onto the grid. With a seed, rounding is stochastic.

    Under double quantization the nearest codes are chosen before the scales are rounded, as
    bitsandbytes chooses them. Float scales (NVFP4) are too coarse for that, and are rounded first.
    `outer` fixes the outermost scales, which are otherwise fitted: the scales' own, if they have any.
    """
    if outer is not None and not isinstance(scheme.scale, Scheme):
        return _assemble(matrix, scheme, kernels.encode(matrix, scheme, outer, None, seed), outer, None, kernels)
    codes, scale, zero = kernels.quantize(matrix, scheme)
    nested = scheme.scale if isinstance(scheme.scale, Scheme) else None
    stored: Tensor | QuantizedWeight = scale
    if nested:
        stored = (
            round_to_nearest(scale, nested, kernels) if outer is None else scales_under(outer, scale, nested, kernels)
        )
    weight = _assemble(matrix, scheme, codes, stored, zero, kernels)
    if seed is not None or (nested and isinstance(nested.grid, FloatGrid)):
        return replace(weight, codes=kernels.encode(matrix, scheme, weight.scales(kernels), zero, seed))
    return weight


def round_with_search(
    matrix: Tensor,
    scheme: Scheme,
    kernels: Kernels,
    seed: int | None = None,
    outer: Tensor | None = None,
    emphasis: float = _EMPHASIS,
    importance: Tensor | None = None,
) -> QuantizedWeight:
    """Try several scales for each block, and round against the best as it will be stored.

    The squared error of a block's largest weight counts `1 + emphasis` times, and that of a zero once. Models
    depend on their large weights: a search that treats all alike can lower the weight error and still harm them.
    `importance`, of the matrix's shape, weighs the errors further.
    """
    if outer is not None and not isinstance(scheme.scale, Scheme):  # nothing is left to search for
        return round_to_nearest(matrix, scheme, kernels, seed, outer)
    shape = scheme.scale_shape(shape_of(matrix))
    blocks = to_blocks(matrix, scheme)
    low, high = kernels.ranges(blocks)
    plain, _ = minmax_scale(low, high, scheme)
    tried = candidates(scheme, blocks.shape[1])

    nested = scheme.scale if isinstance(scheme.scale, Scheme) else None
    if (
        nested and outer is None
    ):  # fixed first, with room for the largest candidate, so that trials see the stored scale
        _, outer, _ = kernels.quantize(plain.view(shape) * max(abs(factor) for factor, _ in tried), nested)
    trials = ScaleCandidates(
        _on_device(tried, matrix.device),
        emphasis / (scheme.grid.top / (2 if scheme.zero else 1)) ** 2,
        plain,
        low * 0.5 + high * 0.5 if scheme.zero else plain,
        broadcast_blocks(outer, nested, shape).reshape(-1).contiguous() if nested and outer is not None else None,
        None if importance is None else to_blocks(importance, scheme),
    )
    scale, zero = kernels.search(blocks, scheme, trials)
    scale, zero = scale.view(shape), None if zero is None else zero.view(shape)

    codes = kernels.encode(matrix, scheme, scale, zero, seed)
    if nested and outer is not None:
        return _assemble(matrix, scheme, codes, scales_under(outer, scale, nested, kernels), zero, kernels)
    return _assemble(matrix, scheme, codes, scale, zero, kernels)


def scales_under(outer: Tensor, scale: Tensor, nested: Scheme, kernels: Kernels) -> QuantizedWeight:
    """Scales, quantized under scales of their own that are already fixed."""
    return _assemble(scale, nested, kernels.encode(scale, nested, outer, None), outer, None, kernels)


def _assemble(
    matrix: Tensor,
    scheme: Scheme,
    codes: Tensor,
    scale: Tensor | QuantizedWeight,
    zero: Tensor | None,
    kernels: Kernels,
) -> QuantizedWeight:
    if isinstance(scale, Tensor) and isinstance(scheme.scale, str):
        scale = stored_scale(scale, scheme.scale)
    packed_zero = None if zero is None else kernels.pack(zero, scheme.grid.bits)
    return QuantizedWeight(scheme, shape_of(matrix), codes, scale, packed_zero)


Candidates = tuple[tuple[float, float], ...]


@lru_cache(maxsize=256)
def candidates(scheme: Scheme, block_size: int) -> Candidates:
    """Pairs of (factor on the plain scale, nudge to the zero point). Plain rounding is always among them."""
    grid = scheme.grid
    if scheme.scale == "E8M0":
        return ((1.0, 0.0), (2.0, 0.0), (0.5, 0.0))
    if isinstance(grid, FloatGrid):  # clipping seldom pays, but the largest weight may sit anywhere in the top binade
        factors = [2.0 ** (step / 12) for step in range(-3, 10)]
    else:
        # Clipping pays more as the grid gets coarser and the block larger.
        depth = min(0.55, 3.0 / 2**grid.bits)
        if block_size > 256:
            depth = min(0.75, 3 * depth)
        step = depth / 5
        factors = [1 + step * i for i in range(-5, 3)]
        if isinstance(grid, IntGrid) and block_size > 256:
            factors = [1 - depth * i / 9 for i in range(10)]
    factors.sort(key=lambda factor: abs(factor - 1))
    if scheme.zero:
        return tuple((factor, nudge) for factor in factors for nudge in (-0.499, 0.499))
    ladder = levels(grid)
    lopsided = grid.bits <= 6 and ladder != [-value for value in reversed(ladder)]
    return tuple((sign * factor, 0.0) for factor in factors for sign in ((1, -1) if lopsided else (1,)))


@lru_cache(maxsize=256)
def _on_device(tried: Candidates, device: torch.device) -> Tensor:
    return torch.tensor(tried, dtype=torch.float32, device=device)
