"""Fake quantization: quantizing a matrix and dequantizing it again."""

from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from qconvert.errors import QConvertError
from qconvert.kernels.quantize import Kernels, kernels_for
from qconvert.kernels.quantize.blocks import broadcast_blocks, shape_of, to_blocks
from qconvert.kernels.quantize.reference import MANTISSA_BITS, SMALLEST_SCALE, nearest, safe_reciprocal
from qconvert.methods.rounding import round_to_nearest
from qconvert.nn.operators import on_device
from qconvert.schemes.grids import Grid, levels
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import Scheme

_kernels_for = cache(kernels_for)


@cache
def scheme_of(name: str) -> Scheme:
    if (scheme := parse_scheme(name)).is_trellis:
        raise QConvertError(f"{scheme.name} is too slow to encode at every training step. Use `qconvert tune`.")
    return scheme


def fake_quantize(matrix: Tensor, scheme_name: str, seed: Tensor | None) -> Tensor:
    """Round to nearest, as the "rtn" method does, or stochastically if there is a seed.

    Infinities and NaNs are passed through, because a gradient scaler looks for them.
    """
    matrix, scheme, kernels = matrix.contiguous(), scheme_of(scheme_name), _kernels_for(matrix.device)
    finite = matrix.isfinite()
    clean = torch.where(finite, matrix, 0.0)
    clean = clean.float() if clean.dtype == torch.float64 else clean
    with on_device(matrix.device):
        if seed is None:
            rounded = round_to_nearest(clean, scheme, kernels).decode(kernels, clean.dtype)
        else:
            scale, zero = _scales_without_clipping(clean, scheme, kernels)
            codes = kernels.encode(clean, scheme, scale, zero, int(seed))
            rounded = kernels.dequantize(codes, clean.shape[1], scheme, scale, zero, clean.dtype)
    return torch.where(finite, rounded, matrix)


def _scales_without_clipping(matrix: Tensor, scheme: Scheme, kernels: Kernels) -> tuple[Tensor, Tensor | None]:
    """Representable scales and zero points that clip no value. Clipping would bias stochastic rounding.

    Round-to-nearest does clip: slightly when a scale or zero point is rounded, and by up to 25% with MX scales.
    """
    blocks = scheme.scale_shape(shape_of(matrix))
    low, high = (end.view(blocks) for end in kernels.ranges(to_blocks(matrix, scheme)))
    span = _usable_range(scheme.grid)
    min_scale = high / span - low / span if scheme.zero else torch.maximum(high, -low).abs() / span
    if isinstance(nested := scheme.scale, Scheme):
        outer = broadcast_blocks(_scales_without_clipping(min_scale, nested, kernels)[0], nested, blocks)
        scale = _round_up(min_scale * safe_reciprocal(outer), nested.grid) * outer
    else:
        step = 1 << 23 - MANTISSA_BITS[nested]
        scale = ((min_scale.clamp(SMALLEST_SCALE, 2.0**127).view(torch.int32) + (step - 1)) & -step).view(torch.float32)
    return scale, nearest(_round_up(-low * safe_reciprocal(scale), scheme.grid), scheme.grid) if scheme.zero else None


@cache
def _usable_range(grid: Grid) -> float:
    """The largest magnitude that a signed grid has on both sides, or the span left after rounding a zero point."""
    grid_levels = levels(grid)
    return (
        min(grid.max_value, -grid_levels[0])
        if grid.signed
        else grid.max_value - max(b - a for a, b in pairwise(grid_levels))
    )


@cache
def _levels_tensor(grid: Grid, device: torch.device) -> Tensor:
    return torch.tensor(levels(grid), dtype=torch.float32, device=device)


def _round_up(values: Tensor, grid: Grid) -> Tensor:
    grid_levels = _levels_tensor(grid, values.device)
    return grid_levels[torch.bucketize(values, grid_levels).clamp_(max=len(grid_levels) - 1)]
