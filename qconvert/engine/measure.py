"""Measuring a quantized weight against its source. `quantize` and `verify` judge by the same code."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qconvert.engine.views import Rescaling
from qconvert.kernels import Kernels
from qconvert.kernels.blocks import to_blocks
from qconvert.kernels.hadamard import stretches
from qconvert.passes.pipeline import transformed
from qconvert.schemes.quality import HISTOGRAM_BINS, HISTOGRAM_REACH, Error, Histogram, rounding_bound
from qconvert.schemes.scheme import Scheme
from qconvert.weight import QuantizedWeight

_ROW_MARGIN = 3.0

RowFigures = tuple[NDArray[np.float64], NDArray[np.float64]]
"""For each row: what `compare` gives, and the energy of its plain scales."""


@dataclass(frozen=True)
class Measurement:
    error: Error
    bound: float
    """The most relative error that correct rounding of this source could have given."""
    ruined_row: int | None
    """A row whose error is far beyond its share of that bound. A few such rows vanish in the whole."""


def decoded_matrix(weight: QuantizedWeight, fold: Rescaling | None, kernels: Kernels) -> Tensor:
    matrix = weight.decode(kernels)
    return fold.undo(matrix) if fold else matrix


def measure(
    source: Tensor, decoded: Tensor, weight: QuantizedWeight, fold: Rescaling | None, rounding: str, kernels: Kernels
) -> Measurement:
    return judged([row_figures(source, decoded, weight, fold, kernels)], weight.scheme, rounding)


def row_figures(
    source: Tensor,
    decoded: Tensor,
    weight: QuantizedWeight,
    fold: Rescaling | None,
    kernels: Kernels,
    ranges: tuple[Tensor, Tensor] | None = None,
) -> RowFigures:
    """`ranges` are those of the blocks, where these reach beyond the rows at hand."""
    sums = kernels.compare(source, decoded).cpu().numpy()
    return sums, _scale_energies(source, weight, fold or Rescaling(), kernels, ranges).cpu().numpy()


def judged(chunks: Sequence[RowFigures], scheme: Scheme, rounding: str) -> Measurement:
    sums, scales = chunks[0] if len(chunks) == 1 else (np.concatenate(each) for each in zip(*chunks, strict=True))
    error = _error(sums)
    bound = rounding_bound(scheme, math.sqrt(scales.sum()) / (error.source_norm or 1.0), rounding)
    with np.errstate(invalid="ignore"):
        shares = np.maximum(sums[:, 0], np.maximum(sums[:, 0].mean(), scales / scales.sum() * sums[:, 0].sum()))
        ruined = np.flatnonzero(sums[:, 2] > (_ROW_MARGIN * bound) ** 2 * shares)
    return Measurement(error, bound, int(ruined[0]) if len(ruined) else None)


def error_between(source: Tensor, decoded: Tensor, kernels: Kernels) -> Error:
    return _error(kernels.compare(source, decoded).cpu().numpy())


def nearly_equal(stored: Tensor, expected: Tensor, within: float | None = None) -> bool:
    """Up to a cast of each value to a 16-bit float or to its stored dtype, or else `within` a relative error."""
    if not stored.is_floating_point():
        return torch.equal(stored, expected)
    have, want = stored.float(), expected.float()
    if within is not None:
        return bool((have - want).norm() <= within * want.norm())
    info = torch.finfo(stored.dtype)
    return torch.allclose(have, want, max(2**-7, info.eps), max(2**-24, info.tiny * info.eps), equal_nan=True)


def _error(sums: NDArray[np.float64]) -> Error:
    before, after, lost, largest = sums.T
    with np.errstate(invalid="ignore"):
        rows = np.divide(lost, before, out=(lost != 0).astype(np.float64), where=before != 0)
    source_norm, decoded_norm, error_norm = (math.sqrt(energy.sum()) for energy in (before, after, lost))
    worst = int(rows.argmax())
    return Error(source_norm, decoded_norm, error_norm, float(largest.max()), worst, math.sqrt(rows[worst]))


def histogram(source: Tensor, decoded: Tensor, error: Error) -> Histogram:
    """From rows spread over the matrix, a million weights or so."""
    rms, step = error.source_norm / math.sqrt(source.numel()) or 1.0, max(1, source.numel() // 2**20)

    def shares(matrix: Tensor) -> list[float]:
        values = (matrix[::step].double() / rms).nan_to_num_().clamp_(-HISTOGRAM_REACH, HISTOGRAM_REACH)
        return (values.histc(HISTOGRAM_BINS, -HISTOGRAM_REACH, HISTOGRAM_REACH) / values.numel()).tolist()

    return Histogram(shares(source), shares(decoded))


def _scale_energies(
    source: Tensor, weight: QuantizedWeight, fold: Rescaling, kernels: Kernels, ranges: tuple[Tensor, Tensor] | None
) -> Tensor:
    """Each row's sum of its weights' squared plain scales: found as they were rounded, weighed as in the source."""
    scheme, (rows, columns) = weight.scheme, weight.shape
    row_gain, column_gain = (source.new_ones(n, dtype=torch.float64) for n in (rows, columns))
    matrix = source
    if fold.rows is not None or fold.columns is not None:
        matrix = fold.apply(matrix)
        row_gain = row_gain if fold.rows is None else fold.rows.double() ** -2
        column_gain = column_gain if fold.columns is None else fold.columns.double() ** 2
    matrix = transformed(matrix, weight.column_scale, weight.hadamard)
    if weight.column_scale is not None:
        column_gain = column_gain * weight.column_scale.double() ** 2
    if weight.hadamard:
        for stretch, size in stretches(columns, weight.hadamard):
            runs = column_gain[stretch].view(-1, size)
            runs.copy_(runs.mean(dim=1, keepdim=True))

    low, high = (end.double() for end in ranges or kernels.ranges(to_blocks(matrix, scheme)))
    reach = (high - low if scheme.zero else torch.maximum(high, -low)).view(scheme.scale_shape(weight.shape))
    height, width = scheme.block_for(weight.shape)
    across = torch.nn.functional.pad(column_gain, (0, -columns % width)).view(-1, width).sum(dim=1)
    energies = (reach * reach * across).sum(dim=1) / (scheme.grid.top * scheme.grid.top)
    return energies[:, None].expand(-1, height).reshape(-1)[:rows] * row_gain
