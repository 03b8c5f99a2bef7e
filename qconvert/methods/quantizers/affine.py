"""The quantizer for schemes in which a block has a float scale and a real-valued offset: Q4_1, Q5_1 and MLX's."""

from functools import lru_cache
from itertools import product

import torch
from torch import Tensor

from qconvert.errors import QConvertError
from qconvert.kernels.quantize import Kernels
from qconvert.kernels.quantize.blocks import ErrorWeights, add_blocks, shape_of, to_blocks
from qconvert.kernels.quantize.reference import round_scale
from qconvert.methods.quantizers.scaled import Candidates, on_device
from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import Scheme
from qconvert.weights.quantized import QuantizedWeight, stored_scale

_INSETS = (0.0, 0.35, -0.35, 0.7)
"""How far the search moves each end of the min-max grid inward, in steps. The last helps only with importance."""
_REFITS = 1
_FLOATS = ("F16", "BF16", "F32")


def round_to_nearest(
    matrix: Tensor, scheme: Scheme, kernels: Kernels, seed: int | None, outer: Tensor | None
) -> QuantizedWeight:
    return _round(matrix, scheme, *minmax(to_blocks(matrix, scheme), scheme), kernels, seed)


def round_with_search(
    matrix: Tensor, scheme: Scheme, kernels: Kernels, seed: int | None, outer: Tensor | None, weights: ErrorWeights
) -> QuantizedWeight:
    return _round(matrix, scheme, *fit(to_blocks(matrix, scheme), scheme, kernels, weights), kernels, seed)


def search_group(
    values: Tensor, weight: QuantizedWeight, rows: slice, group: int, kernels: Kernels, weights: ErrorWeights
) -> tuple[Tensor, Tensor | None]:
    return _storable(*fit(values, weight.scheme, kernels, weights), weight.scheme)


def minmax(blocks: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The float32 scale and offset that map each block's range onto the grid.

    Integer offsets share one sign in a super-block, so they are at most zero, here and in `fit`.
    """
    low, high = blocks.amin(dim=1).float(), blocks.amax(dim=1).float()
    low = low.clamp(max=0) if isinstance(scheme.offset, Scheme) else low
    return (high - low) * (1 / scheme.grid.max_value), low


def fit(blocks: Tensor, scheme: Scheme, kernels: Kernels, weights: ErrorWeights) -> tuple[Tensor, Tensor]:
    """The float32 scale and offset with the least weighted error that the search finds for each block."""
    top = scheme.grid.max_value
    starts = on_device(_starts(top, _INSETS[:-1] if weights.importance is None else _INSETS), blocks.device)
    return kernels.fit_affine(blocks, top, starts, _REFITS, isinstance(scheme.offset, Scheme), weights)


@lru_cache(maxsize=16)
def _starts(top: float, insets: tuple[float, ...]) -> Candidates:
    return tuple((1 - (low + high) / top, low) for low, high in product(insets, insets))


def without_offsets(matrix: Tensor, offsets: Tensor | None, scheme: Scheme) -> Tensor:
    """The part of `matrix` that the codes times the scales must represent."""
    return matrix if offsets is None else add_blocks(matrix.to(torch.float32, copy=True), -offsets, scheme)


def _storable(ideal_scale: Tensor, ideal_offset: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Round both for storage. The offset makes up for the scale's rounding, to keep the middle of the grid in place."""
    if not (isinstance(scheme.grid, IntGrid) and scheme.scale in _FLOATS and scheme.offset in _FLOATS):
        raise QConvertError(
            "A scheme with an offset needs an integer grid. Its scales and offsets must be F16, BF16 or F32, or both "
            "be unsigned integers with F16 scales, as in Q4_K."
        )
    scale = round_scale(ideal_scale, scheme.scale)
    return scale, round_scale(ideal_offset + (ideal_scale - scale) * (scheme.grid.max_value / 2), str(scheme.offset))


def _round(
    matrix: Tensor, scheme: Scheme, ideal_scale: Tensor, ideal_offset: Tensor, kernels: Kernels, seed: int | None
) -> QuantizedWeight:
    shape = shape_of(matrix)
    scale, offset = (each.view(scheme.scale_shape(shape)) for each in _storable(ideal_scale, ideal_offset, scheme))
    codes = kernels.encode(without_offsets(matrix, offset, scheme), scheme, scale, None, seed)
    scale, offset = stored_scale(scale, str(scheme.scale)), stored_scale(offset, str(scheme.offset))
    return QuantizedWeight(scheme, shape, codes, scale, offset=offset)
