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
from qconvert.schemes.error_bounds import (
    HISTOGRAM_BINS,
    HISTOGRAM_REACH,
    ErrorMetrics,
    Histogram,
    error_limit,
    has_integer_scales,
    rounding_bound,
)
from qconvert.schemes.scheme import Scheme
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
    scale_sums = _squared_scale_sums(source, weight, fold or FoldScales(), kernels, None)
    return summarize_rows(
        [(kernels.row_error_stats(source, decoded).cpu().numpy(), scale_sums)], weight.scheme, rounding
    )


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
    error = _error(sums)
    bound = rounding_bound(scheme, math.sqrt(scales.sum()) / (error.source_norm or 1.0), rounding)
    with np.errstate(invalid="ignore"):
        shares = np.maximum(sums[:, 0], np.maximum(sums[:, 0].mean(), scales / scales.sum() * sums[:, 0].sum()))
        ruined = np.flatnonzero(sums[:, 2] > (_ROW_MARGIN * bound) ** 2 * shares)
    return Measurement(error, bound, min(error_limit(scheme, rounding), bound), int(ruined[0]) if len(ruined) else None)


def error_between(source: Tensor, decoded: Tensor, kernels: Kernels) -> ErrorMetrics:
    return _error(kernels.row_error_stats(source, decoded).cpu().numpy())


def nearly_equal(stored: Tensor, expected: Tensor, within: float | None = None) -> bool:
    """Equal up to a cast to a 16-bit float or to the stored dtype. With `within`, up to that relative error."""
    if not stored.is_floating_point():
        return torch.equal(stored, expected)
    have, want = stored.float(), expected.float()
    if within is not None:
        return bool((have - want).norm() <= within * want.norm())
    info = torch.finfo(stored.dtype)
    return torch.allclose(have, want, max(2**-7, info.eps), max(2**-24, info.tiny * info.eps), equal_nan=True)


def _error(sums: NDArray[np.float64]) -> ErrorMetrics:
    source, decoded, error, largest = sums.T
    with np.errstate(invalid="ignore"):
        rows = np.divide(error, source, out=(error != 0).astype(np.float64), where=source != 0)
    source_norm, decoded_norm, error_norm = (math.sqrt(squares.sum()) for squares in (source, decoded, error))
    worst = int(rows.argmax())
    return ErrorMetrics(source_norm, decoded_norm, error_norm, float(largest.max()), worst, math.sqrt(rows[worst]))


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
    low, high = ranges or kernels.ranges(to_blocks(weight.transform.apply(matrix), scheme))
    span = high.double() - low if scheme.zero or scheme.offset else torch.maximum(high, -low).double()
    if has_integer_scales(scheme):
        span = _spans_in_super_blocks(span.view(-1, scheme.scale_shape(weight.shape)[1]), scheme)

    gains = weight.transform.error_gains(span.new_ones(columns) if fold.columns is None else fold.columns.double())
    height, width = scheme.block_for(weight.shape)
    block_gains = (torch.nn.functional.pad(gains, (0, -columns % width)) if columns % width else gains).view(-1, width)

    sums = (span * span).view(-1, len(block_gains)).mul_(block_gains.sum(dim=1)).sum(dim=1).cpu().numpy()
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
