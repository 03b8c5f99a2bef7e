"""Quantizing one matrix: fit the input transform, run the method, and add the low-rank correction."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.methods import METHODS
from qconvert.methods.awq import Consumer, GqaScaleSharing
from qconvert.methods.balance import chunked_column_scales, column_scales
from qconvert.methods.low_rank import round_with_low_rank, weighted_low_rank_factors
from qconvert.methods.options import DEFAULT_OPTIONS, MethodOptions
from qconvert.schemes.scheme import QuantSpec
from qconvert.weights.quantized import QuantizedWeight
from qconvert.weights.transform import InputTransform

_LOW_RANK_ALTERNATIONS = 4


def quantize_matrix(
    matrix: Tensor, qspec: QuantSpec, method: str, kernels: Kernels, options: MethodOptions = DEFAULT_OPTIONS,
    transform: InputTransform | None = None,
) -> QuantizedWeight:  # fmt: skip
    """Quantize a finite matrix [out, in]. Give `transform` if the matrix is a chunk of rows, or a stack."""
    matrix, options, transform = _transformed(matrix, qspec, method, kernels, options, transform)
    quantize = partial(METHODS[method].quantize, qspec=qspec, kernels=kernels, options=options)
    if options.stats or not qspec.rank:
        weight = _with_weighted_low_rank(quantize(matrix), matrix, qspec.rank, kernels, options)
    else:
        refits = METHODS[method].refits_low_rank and not options.optional_low_rank
        weight = round_with_low_rank(matrix.float(), quantize, qspec.rank, _LOW_RANK_ALTERNATIONS * refits, kernels)
    return replace(weight, transform=transform)


def quantize_matrices(
    matrices: Iterable[tuple[Tensor, MethodOptions]], qspec: QuantSpec, method: str, kernels: Kernels
) -> list[QuantizedWeight]:
    """`quantize_matrix` on several matrices with activation statistics, by a method that has a `batched_function`."""
    prepared = [_transformed(matrix, qspec, method, kernels, options, None) for matrix, options in matrices]
    targets, options, _ = zip(*prepared, strict=True)
    weights = resolve_name(str(METHODS[method].batched_function))(targets, qspec, kernels, options)
    return [
        replace(_with_weighted_low_rank(weight, target, qspec.rank, kernels, own), transform=transform)
        for weight, (target, own, transform) in zip(weights, prepared, strict=True)
    ]


def _transformed(
    matrix: Tensor, qspec: QuantSpec, method: str, kernels: Kernels, options: MethodOptions,
    transform: InputTransform | None,
) -> tuple[Tensor, MethodOptions, InputTransform]:  # fmt: skip
    """The matrix and the options that the method gets, and the transform, which is fitted unless it is given."""
    if transform is None and options.stats and qspec.column_scale:
        consumers, balance = [Consumer(matrix, qspec, options.stats)], column_scales(matrix, kernels)
        scales = calibrated_scales(method, consumers, balance, GqaScaleSharing(), kernels)
        transform = InputTransform(scales.bfloat16(), qspec.hadamard)
    elif transform is None:
        transform = data_free_transform([matrix], qspec, kernels)
    matrix = transform.apply(matrix)
    if options.importance is not None and transform.column_scale is not None:
        options = replace(options, importance=options.importance * transform.column_scale.float().square())
    if options.stats:
        matrix = matrix.to(torch.float32, copy=True)
        options = replace(options, stats=[stats.transformed(transform) for stats in options.stats])
    return matrix, options, transform


def _with_weighted_low_rank(
    weight: QuantizedWeight, matrix: Tensor, rank: int, kernels: Kernels, options: MethodOptions
) -> QuantizedWeight:
    if not rank:
        return weight
    up, down = weighted_low_rank_factors(matrix.sub_(weight.decode(kernels)), options.stats, rank, options.damping)
    return replace(weight, up=up, down=down)


def data_free_transform(
    chunks: Iterable[Tensor], qspec: QuantSpec, kernels: Kernels, matrices: int = 1
) -> InputTransform:
    """The transform that `qspec` asks for, fitted to the rows as `chunked_column_scales` takes them."""
    scales = chunked_column_scales(chunks, kernels, matrices).bfloat16() if qspec.column_scale else None
    return InputTransform(scales, qspec.hadamard, qspec.column_order, matrices)


def calibrated_scales(
    method: str, consumers: Sequence[Consumer], balance: Tensor, sharing: GqaScaleSharing, kernels: Kernels
) -> Tensor:
    """The column scales [in] that a method chooses for some layers. `balance` holds their data-free scales."""
    scales: Tensor = resolve_name(METHODS[method].column_scales)(consumers, balance, sharing, kernels)
    return scales
