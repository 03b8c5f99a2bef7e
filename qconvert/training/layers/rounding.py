"""What is left of a matrix that is quantized and decoded again."""

from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels, kernels_for
from qconvert.kernels.quantize.blocks import shape_of, spread, to_blocks
from qconvert.kernels.quantize.reference import MANTISSA_BITS, SMALLEST_SCALE, inverse, nearest
from qconvert.methods.rounding import round_to_nearest
from qconvert.nn.operators import on_device
from qconvert.schemes.grids import Grid, levels
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import Scheme

scheme_of = cache(parse_scheme)
_kernels_for = cache(kernels_for)


def simulate(matrix: Tensor, text: str, seed: Tensor | None) -> Tensor:
    """Round as the converter's method "rtn" does or, with a seed, without bias.

    What is not finite stays as it is, since a gradient scaler looks for that.
    """
    matrix, scheme, kernels = matrix.contiguous(), scheme_of(text), _kernels_for(matrix.device)
    finite = matrix.isfinite()
    clean = torch.where(finite, matrix, 0.0)
    clean = clean.float() if clean.dtype == torch.float64 else clean
    with on_device(matrix.device):
        if seed is None:
            rounded = round_to_nearest(clean, scheme, kernels).decode(kernels, clean.dtype)
        else:
            scale, zero = _covering(clean, scheme, kernels)
            codes = kernels.encode(clean, scheme, scale, zero, int(seed))
            rounded = kernels.dequantize(codes, clean.shape[1], scheme, scale, zero, clean.dtype)
    return torch.where(finite, rounded, matrix)


def _covering(matrix: Tensor, scheme: Scheme, kernels: Kernels) -> tuple[Tensor, Tensor | None]:
    """Storable scales and zero points under which nothing is clipped, for no chance could make up for that.

    Plain rounding does clip: a little where a scale or zero point is rounded, and up to a quarter by the MX rule.
    """
    blocks = scheme.scale_shape(shape_of(matrix))
    low, high = (end.view(blocks) for end in kernels.ranges(to_blocks(matrix, scheme)))
    room = _room(scheme.grid)
    wanted = high / room - low / room if scheme.zero else torch.maximum(high, -low).abs() / room
    if isinstance(nested := scheme.scale, Scheme):
        outer = spread(_covering(wanted, nested, kernels)[0], nested, blocks)
        scale = _level_above(wanted * inverse(outer), nested.grid) * outer
    else:
        step = 1 << 23 - MANTISSA_BITS[nested]
        scale = ((wanted.clamp(SMALLEST_SCALE, 2.0**127).view(torch.int32) + (step - 1)) & -step).view(torch.float32)
    return scale, nearest(_level_above(-low * inverse(scale), scheme.grid), scheme.grid) if scheme.zero else None


@cache
def _room(grid: Grid) -> float:
    """How far the grid reaches to either side or, wherever a zero point falls, in all."""
    ladder = levels(grid)
    return min(grid.top, -ladder[0]) if grid.signed else grid.top - max(b - a for a, b in pairwise(ladder))


@cache
def _ladder(grid: Grid, device: torch.device) -> Tensor:
    return torch.tensor(levels(grid), dtype=torch.float32, device=device)


def _level_above(values: Tensor, grid: Grid) -> Tensor:
    ladder = _ladder(grid, values.device)
    return ladder[torch.bucketize(values, ladder).clamp_(max=len(ladder) - 1)]
