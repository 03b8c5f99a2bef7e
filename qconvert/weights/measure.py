"""Measuring a quantized weight against its source. `quantize` and `verify` share this code."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.kernels.quantize.blocks import broadcast_blocks, shape_of, to_blocks
from qconvert.kernels.trellis.reference import row_sizes
from qconvert.schemes.error_bounds import (
    HISTOGRAM_BINS,
    HISTOGRAM_REACH,
    ErrorMetrics,
    Histogram,
    error_limit,
    has_integer_scales,
    rounding_bound,
)
from qconvert.schemes.scheme import Scheme, ceil_div
from qconvert.weights.quantized import QuantizedWeight
from qconvert.weights.views import FoldScales

_ROW_MARGIN = 3.0

RowStats = tuple[NDArray[np.float64], NDArray[np.float64]]
"""Per row: the result of `Kernels.row_error_stats` [rows, 4], and the sum of squared min-max scales [rows]."""


@dataclass(frozen=True)
class Measurement:
    """A tensor's error, and the one rule by which `quantize`, `tune` and `verify` accept it."""

    error: ErrorMetrics
    bound: float
    """The largest relative error that correct rounding of this source can give."""
    limit: float
    """The largest relative error that `verify` accepts. It is below `bound` if the scheme is too coarse."""
    outlier_row: int | None
    """A row whose error is far above its share of `bound`. A few such rows do not show in the overall error."""

    @property
    def rounded_correctly(self) -> bool:
        return self.error.relative <= self.bound and self.outlier_row is None

    @property
    def acceptable(self) -> bool:
        return self.rounded_correctly and self.error.relative <= self.limit


def decoded_matrix(weight: QuantizedWeight, fold: FoldScales | None, kernels: Kernels) -> Tensor:
    matrix = weight.decode(kernels)
    return fold.undo(matrix) if fold else matrix


def measure(
    source: Tensor, decoded: Tensor, weight: QuantizedWeight, fold: FoldScales | None, rounding: str, kernels: Kernels
) -> Measurement:
    return summarize_rows([decoded_row_stats(source, decoded, weight, fold, kernels)], weight.scheme, rounding)


def decoded_row_stats(
    source: Tensor, decoded: Tensor, weight: QuantizedWeight, fold: FoldScales | None, kernels: Kernels
) -> RowStats:
    """`row_stats`, given the decoded matrix."""
    scale_sums = _squared_scale_sums(source, weight, fold or FoldScales(), kernels, None)
    return kernels.row_error_stats(source, decoded).cpu().numpy(), scale_sums


def row_stats(
    source: Tensor,
    weight: QuantizedWeight,
    fold: FoldScales | None,
    kernels: Kernels,
    ranges: tuple[Tensor, Tensor] | None = None,
) -> RowStats:
    """Per-row statistics for `summarize_rows`. This holds one float32 copy fewer than `measure`.

    Give `ranges`, the minimum and maximum of each block, if the blocks extend beyond this chunk of rows.
    """
    scale_sums = _squared_scale_sums(source, weight, fold or FoldScales(), kernels, ranges)
    return kernels.row_error_stats(source, decoded_matrix(weight, fold, kernels)).cpu().numpy(), scale_sums


def summarize_rows(chunks: Sequence[RowStats], scheme: Scheme, rounding: str) -> Measurement:
    sums, scales = chunks[0] if len(chunks) == 1 else (np.concatenate(each) for each in zip(*chunks, strict=True))
    return summarize_stack((sums, scales), 1, scheme, rounding)[0]


def summarize_stack(stats: RowStats, count: int, scheme: Scheme, rounding: str) -> list[Measurement]:
    """A measurement for each of `count` matrices that are stacked along the rows."""
    sums, scales = np.ascontiguousarray(stats[0].T).reshape(4, count, -1), stats[1].reshape(count, -1)
    errors, total_scales = _errors(sums), scales.sum(axis=1, keepdims=True)
    bound_for, limit = rounding_bound(scheme, rounding), error_limit(scheme, rounding)
    scale_norms = np.sqrt(total_scales[:, 0]).tolist()
    bounds = [bound_for(norm / (error.source_norm or 1.0)) for norm, error in zip(scale_norms, errors, strict=True)]
    with np.errstate(invalid="ignore"):
        totals = sums[0].sum(axis=1, keepdims=True)
        shares = np.maximum(sums[0], np.maximum(totals / scales.shape[1], scales / total_scales * totals))
        ruined = sums[2] > (_ROW_MARGIN * np.array(bounds)[:, None]) ** 2 * shares
    first_ruined = np.where(ruined.any(axis=1), ruined.argmax(axis=1), -1).tolist()
    return [
        Measurement(error, bound, min(limit, bound), None if row < 0 else row)
        for error, bound, row in zip(errors, bounds, first_ruined, strict=True)
    ]


def error_between(source: Tensor, decoded: Tensor, kernels: Kernels) -> ErrorMetrics:
    return _errors(kernels.row_error_stats(source, decoded).cpu().numpy().T[:, None].copy())[0]


def nearly_equal(stored: Tensor, expected: Tensor, within: float | None = None) -> bool:
    """Equal up to a cast to a 16-bit float or to the stored dtype. With `within`, up to that relative error."""
    if not stored.is_floating_point():
        return torch.equal(stored, expected)
    have, want = stored.float(), expected.float()
    if within is not None:
        return bool((have - want).norm() <= within * want.norm())
    info = torch.finfo(stored.dtype)
    return torch.allclose(have, want, max(2**-7, info.eps), max(2**-24, info.tiny * info.eps), equal_nan=True)


def _errors(sums: NDArray[np.float64]) -> list[ErrorMetrics]:
    """`sums` is the result of `Kernels.row_error_stats`, as a contiguous [4, matrices, rows]."""
    source, _, error, largest = sums
    with np.errstate(invalid="ignore"):
        rows = np.divide(error, source, out=(error != 0).astype(np.float64), where=source != 0)
    fields = *np.sqrt(sums[:3].sum(axis=2)), largest.max(axis=1), rows.argmax(axis=1), np.sqrt(rows.max(axis=1))
    return list(map(ErrorMetrics, *(field.tolist() for field in fields)))


def histogram(source: Tensor, decoded: Tensor, error: ErrorMetrics) -> Histogram:
    """Histograms of both matrices, from evenly spaced rows that hold about a million weights."""
    rms, step = error.source_norm / math.sqrt(source.numel()) or 1.0, max(1, source.numel() // 2**20)

    def shares(matrix: Tensor) -> list[float]:
        values = (matrix[::step].double() / rms).nan_to_num_().clamp_(-HISTOGRAM_REACH, HISTOGRAM_REACH)
        return (values.histc(HISTOGRAM_BINS, -HISTOGRAM_REACH, HISTOGRAM_REACH) / values.numel()).tolist()

    return Histogram(shares(source), shares(decoded))


def _squared_scale_sums(
    source: Tensor, weight: QuantizedWeight, fold: FoldScales, kernels: Kernels, ranges: tuple[Tensor, Tensor] | None
) -> NDArray[np.float64]:
    """Per row, the sum over its weights of their squared min-max scales, mapped back to the source's units."""
    scheme, (rows, columns) = weight.scheme, weight.shape
    matrix = source if fold.rows is None and fold.columns is None else fold.apply(source)
    if scheme.is_trellis:
        span = row_sizes(weight.transform.apply(matrix), kernels)
    else:
        low, high = ranges or kernels.ranges(to_blocks(weight.transform.apply(matrix), scheme))
        span = high.double() - low if scheme.zero or scheme.offset else torch.maximum(high, -low).double()
    if has_integer_scales(scheme):
        span = _spans_in_super_blocks(span.view(-1, scheme.scale_shape(weight.shape)[1]), scheme)

    gains = weight.transform.error_gains(span.new_ones(columns) if fold.columns is None else fold.columns.double())
    height, width = scheme.block_for(weight.shape)
    gains = torch.nn.functional.pad(gains, (0, -columns % width)) if columns % width else gains
    block_gains = gains.view(-1, 1, ceil_div(columns, width), width).sum(dim=3)  # [matrices or 1, 1, blocks in a row]

    sums = (span * span).view(len(block_gains), -1, block_gains.shape[2]).mul_(block_gains).sum(dim=2).cpu().numpy()
    scale_sums = np.repeat(sums / (scheme.grid.max_value * scheme.grid.max_value), height)[:rows]
    return scale_sums if fold.rows is None else scale_sums / fold.rows.double().cpu().numpy() ** 2


def _spans_in_super_blocks(span: Tensor, scheme: Scheme) -> Tensor:
    """Widen each group's span [rows, groups] to cover the rounding of its scale and offset.

    Both are multiples of a unit that the widest group of the super-block sets. Half a unit in the scale moves the end
    of the grid by `max_value / 2` units, and rounding the offset can move it as far again.
    """
    assert isinstance(scheme.scale, Scheme)
    widest = to_blocks(span, scheme.scale).amax(dim=1).view(len(span), -1)
    unit = broadcast_blocks(widest, scheme.scale, shape_of(span)) / scheme.scale.grid.max_value
    return torch.maximum(span + unit / 2, unit * scheme.grid.max_value * (2 if scheme.offset else 1))
