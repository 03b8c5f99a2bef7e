"""The quantizer for trellis codes. Each row has a scale, and the kernels choose each run's gain and codes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.kernels.quantize.blocks import ErrorWeights, shape_of
from qconvert.kernels.quantize.reference import round_scale, safe_reciprocal
from qconvert.kernels.trellis import reference, trellis_kernels
from qconvert.kernels.trellis.constants import MAX_ERROR_WEIGHT
from qconvert.schemes.grids import TRELLIS_RMS, TRELLIS_RUN, TrellisGrid
from qconvert.schemes.scheme import Scheme, ceil_div
from qconvert.weights.quantized import QuantizedWeight, stored_scale


def round_to_nearest(
    matrix: Tensor, scheme: Scheme, kernels: Kernels, seed: int | None, outer: Tensor | None
) -> QuantizedWeight:
    return round_except(matrix, scheme, kernels, ())


def round_with_search(
    matrix: Tensor, scheme: Scheme, kernels: Kernels, seed: int | None, outer: Tensor | None, weights: ErrorWeights
) -> QuantizedWeight:
    """There are no scales to search for. A run lies in one column, so the columns' importance does not change it."""
    return round_except(matrix, scheme, kernels, ())


def search_group(
    values: Tensor, weight: QuantizedWeight, rows: slice, group: int, kernels: Kernels, weights: ErrorWeights
) -> tuple[Tensor, Tensor | None]:
    raise TypeError("a trellis scheme has no groups")


def bands_within(rows: slice, total: int) -> slice:
    """The bands of a matrix of `total` rows that have no rows outside `rows`."""
    start, stop, _ = rows.indices(total)
    first = ceil_div(start, TRELLIS_RUN)
    return slice(first, max(first, ceil_div(stop, TRELLIS_RUN) if stop == total else stop // TRELLIS_RUN))


def band_rows(matrix: Tensor, bands: slice) -> Tensor:
    """The rows of some bands. Those beyond the matrix are zero, so they get no scale and their errors do not count."""
    rows = matrix[bands.start * TRELLIS_RUN : bands.stop * TRELLIS_RUN]
    return torch.nn.functional.pad(rows, (0, 0, 0, missing)) if (missing := -len(rows) % TRELLIS_RUN) else rows


def round_except(matrix: Tensor, scheme: Scheme, kernels: Kernels, skipped: Sequence[slice]) -> QuantizedWeight:
    """Fit all scales, but leave unset the codes of the bands within the `skipped` ranges of rows, which ascend."""
    grid, (rows, columns) = scheme.grid, shape_of(matrix)
    assert isinstance(grid, TrellisGrid) and isinstance(scheme.scale, str)
    scale = round_scale((reference.row_sizes(matrix, kernels) / TRELLIS_RMS).float(), scheme.scale)[:, None]
    packed = matrix.new_empty(scheme.codes_shape((rows, columns)), dtype=torch.uint8)
    edges = [edge for each in skipped for bands in [bands_within(each, rows)] for edge in (bands.start, bands.stop)]
    for start, stop in zip([0, *edges[1::2]], [*edges[::2], len(packed)], strict=True):
        if start < stop:
            own = band_rows(scale, bands := slice(start, stop))
            values = (band_rows(matrix, bands) * safe_reciprocal(own)).T.contiguous()
            codes = trellis_kernels(kernels).encode(values, _error_weights(own[:, 0]), grid)
            packed[bands] = reference.pack(codes.T, grid, kernels)
    return QuantizedWeight(scheme, (rows, columns), packed, stored_scale(scale, scheme.scale))


def gptq_block(
    original: Tensor, current: Tensor, upper: Tensor, scale: Tensor, grid: TrellisGrid, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    """`Kernels.gptq_block` for a trellis, with the rows' scales [experts, 1, rows]."""
    inverse, encode = safe_reciprocal(scale), trellis_kernels(kernels).encode_with_feedback
    codes, errors = encode(original * inverse, current * inverse, upper, _error_weights(scale[:, 0]), grid)
    return codes, errors.mul_(scale)


def _error_weights(scale: Tensor) -> Tensor:
    """The factor on each row's errors, which are in grid units: the square root of its scale, relative to its band's.

    The scale itself would minimize the weight error, but it neglects the small rows, and the model is worse for it.
    """
    bands = scale.reshape(-1, TRELLIS_RUN)
    used = safe_reciprocal(bands) > 0
    median = bands.where(used, torch.nan).nanmedian(dim=1, keepdim=True).values
    weights = ((bands / median).sqrt_() * (MAX_ERROR_WEIGHT / 2)).round_().clamp_(1, MAX_ERROR_WEIGHT)
    return weights.where(used, 0).int().view(scale.shape)
