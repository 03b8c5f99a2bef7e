"""The quantizer for K-quants and IQ4_XS, where a group's scale and offset are integers times F16 units.

Real scales and offsets are fitted first. The largest of them in a super-block set its units. The integers are then
chosen by the error of the weights against the values that will be stored.
"""

from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.kernels.quantize.blocks import ErrorWeights, Multiples, broadcast_blocks, shape_of, to_blocks
from qconvert.kernels.quantize.reference import minmax_scale, value_of
from qconvert.methods.quantizers import affine, scaled
from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import Scheme, Shape2
from qconvert.weights.quantized import QuantizedWeight

_NEAREST = ((0.0, 0.0),)
_F16_MAX, _F16_SUBNORMAL_STEP = 65504.0, 2.0**-24


def round_to_nearest(
    matrix: Tensor, scheme: Scheme, kernels: Kernels, seed: int | None, outer: Tensor | None
) -> QuantizedWeight:
    blocks = to_blocks(matrix, scheme)
    scale, offset = affine.minmax(blocks, scheme) if scheme.offset else minmax_scale(*kernels.ranges(blocks), scheme)
    return _round(matrix, scheme, scale, offset, _NEAREST, ErrorWeights(), kernels, seed)


def round_with_search(
    matrix: Tensor, scheme: Scheme, kernels: Kernels, seed: int | None, outer: Tensor | None, weights: ErrorWeights
) -> QuantizedWeight:
    scale, offset = _fit(matrix, scheme, kernels, weights)
    return _round(matrix, scheme, scale, offset, _moves(scheme, weights), weights, kernels, seed)


def search_group(
    values: Tensor, weight: QuantizedWeight, rows: slice, group: int, kernels: Kernels, weights: ErrorWeights
) -> tuple[Tensor, Tensor | None]:
    def multiples(ideal: Tensor, of: Tensor | QuantizedWeight | None) -> Multiples:
        assert isinstance(of, QuantizedWeight) and isinstance(of.scale, Tensor) and isinstance(of.scheme.grid, IntGrid)
        return Multiples(ideal, of.scale[rows, group // of.scheme.block[1]].float().contiguous(), of.scheme.grid)

    scheme = weight.scheme
    ideal_scale, ideal_offset = _fit(values, scheme, kernels, weights)
    scale = multiples(ideal_scale, weight.scale)
    offset = None if ideal_offset is None else multiples(ideal_offset, weight.offset)
    moves = scaled.on_device(_moves(scheme, weights), values.device)
    scale_codes, offset_codes = kernels.choose_multiples(values, scheme.grid, scale, offset, moves, weights)
    offsets = None if offset is None or offset_codes is None else value_of(offset_codes, offset.grid) * offset.unit
    return value_of(scale_codes, scale.grid) * scale.unit, offsets


def _fit(matrix: Tensor, scheme: Scheme, kernels: Kernels, weights: ErrorWeights) -> tuple[Tensor, Tensor | None]:
    """Each group's best scale and offset, if they could be stored in float32."""
    if scheme.offset:
        return affine.fit(to_blocks(matrix, scheme), scheme, kernels, weights)
    return scaled.search_scales(matrix, replace(scheme, scale="F32"), kernels, None, weights)[0].view(-1), None


def _moves(scheme: Scheme, weights: ErrorWeights) -> scaled.Candidates:
    """The steps from the nearest integers that are tried. Distant ones only help if a few weights matter most."""
    reach = 1 if weights.importance is None else 2 if scheme.offset else 8
    steps = sorted(map(float, range(-reach, reach + 1)), key=abs)
    return tuple(product(steps, steps[: 3 if scheme.offset else 1]))


def _units(ideal: Tensor, nested: Scheme, shape: Shape2) -> tuple[Tensor, Multiples]:
    """Each super-block's F16 unit, which maps its largest value to the integer of the largest magnitude."""
    assert isinstance(nested.grid, IntGrid)
    values = to_blocks(ideal.view(shape), nested)
    low, high = values.amin(dim=1), values.amax(dim=1)
    unit = torch.where(high >= -low, high, low) * (1 / (nested.grid.lowest or nested.grid.max_value))
    # Subnormal units are coarse. They round away from zero, so that they neither clip the largest value nor vanish.
    magnitude = (unit.abs() / _F16_SUBNORMAL_STEP).ceil_().mul_(_F16_SUBNORMAL_STEP).clamp_(max=_F16_MAX)
    unit = magnitude.copysign_(unit).half().view(nested.scale_shape(shape))
    return unit, Multiples(ideal, broadcast_blocks(unit.float(), nested, shape).reshape(-1).contiguous(), nested.grid)


def _round(
    matrix: Tensor, scheme: Scheme, ideal_scale: Tensor, ideal_offset: Tensor | None, moves: scaled.Candidates,
    weights: ErrorWeights, kernels: Kernels, seed: int | None,
) -> QuantizedWeight:  # fmt: skip
    nested, groups = scheme.scale, scheme.scale_shape(shape_of(matrix))
    assert isinstance(nested, Scheme)
    scale_unit, scales = _units(ideal_scale, nested, groups)
    offset_unit, offsets = (None, None) if ideal_offset is None else _units(ideal_offset, nested, groups)
    scale_codes, offset_codes = kernels.choose_multiples(
        to_blocks(matrix, scheme), scheme.grid, scales, offsets, scaled.on_device(moves, matrix.device), weights
    )

    def stored(codes: Tensor, unit: Tensor) -> QuantizedWeight:
        return QuantizedWeight(nested, groups, kernels.pack(codes.view(groups), nested.grid.bits), unit)

    scale = stored(scale_codes, scale_unit)
    offset = None if offset_codes is None or offset_unit is None else stored(offset_codes, offset_unit)
    shifted = affine.without_offsets(matrix, None if offset is None else offset.decode(kernels), scheme)
    codes = kernels.encode(shifted, scheme, scale.decode(kernels), None, seed)
    return QuantizedWeight(scheme, shape_of(matrix), codes, scale, offset=offset)
