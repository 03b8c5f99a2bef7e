"""Quantizing a matrix that does not fit in memory, one chunk of rows at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from qconvert.containers.files import Sink
from qconvert.containers.safetensors import TensorLocation
from qconvert.convert.matrices import Chunks, with_row_slices
from qconvert.kernels.quantize import Kernels
from qconvert.kernels.quantize.blocks import shape_of, to_blocks
from qconvert.methods import METHODS
from qconvert.methods.options import MethodOptions
from qconvert.methods.quantize_matrix import data_free_transform, quantize_matrix
from qconvert.schemes.scheme import WHOLE, QuantSpec, Scheme, ceil_div
from qconvert.weights.measure import RowStats, row_stats
from qconvert.weights.quantized import QuantizedWeight
from qconvert.weights.views import FoldScales


def quantize_chunks(
    chunks: Chunks, fold: FoldScales | None, kernels: Kernels, options: MethodOptions
) -> Iterator[tuple[QuantizedWeight, RowStats]]:
    """Quantize and measure each chunk. The transform, and any scales that span all rows, are fitted first."""
    qspec, scheme, method = chunks.job.qspec, chunks.job.qspec.scheme, chunks.job.choice.method
    transform = data_free_transform(chunks, qspec, kernels)

    def folded(rows: slice, chunk: Tensor) -> Tensor:
        return fold.of_rows(rows).apply(chunk) if fold else chunk

    shared, ranges = None, None
    spans_rows = scheme.block[0] == WHOLE
    if spans_rows or (options.outer is None and isinstance(scheme.scale, Scheme) and scheme.scale.block[0] == WHOLE):
        matrices = ((rows, transform.apply(folded(rows, chunk))) for rows, chunk in with_row_slices(chunks))
        sample, extremes = _sample(matrices, chunks, kernels)
        fitted = METHODS[method].quantize(sample, qspec, kernels, replace(options, stats=()))
        del sample
        if spans_rows:
            shared, ranges = replace(fitted, transform=transform), extremes
        elif isinstance(fitted.scale, QuantizedWeight):
            options = replace(options, outer=fitted.scale.scales(kernels))

    for rows, chunk in with_row_slices(chunks):
        # A row's random numbers depend on `seed ^ row`, so chunks of 2^n rows get the same ones as the whole matrix.
        seed = None if options.seed is None else (options.seed ^ rows.start) % 2**31
        if shared is None:
            own = replace(options, seed=seed, importance=_importance_of(options.importance, rows, qspec.shape[0]))
            weight = quantize_matrix(folded(rows, chunk), qspec, method, kernels, own, transform)
        else:
            weight = _quantize_with_scales(shared, transform.apply(folded(rows, chunk)), qspec, seed, kernels)
        yield weight, row_stats(chunk, weight, fold.of_rows(rows) if fold else None, kernels, ranges)


def _importance_of(importance: Tensor | None, rows: slice, total_rows: int) -> Tensor | None:
    """The rows of `importance` [experts, in] for a chunk, which holds whole experts."""
    if importance is None or len(importance) == 1:
        return importance
    return importance[rows.start * len(importance) // total_rows : rows.stop * len(importance) // total_rows]


def _sample(
    matrices: Iterable[tuple[slice, Tensor]], chunks: Chunks, kernels: Kernels
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """A sample of rows for fitting scales that span all rows, and the minimum and maximum of each block.

    Two extra rows hold those extremes, so min-max scales come out exactly as for the whole matrix.
    """
    qspec = chunks.job.qspec
    stride, width = ceil_div(2 * qspec.shape[0], chunks.rows), qspec.scheme.block_for(qspec.shape)[1]
    all_rows = replace(qspec.scheme, block=(WHOLE, width))
    extremes = torch.zeros(2, qspec.shape[1], dtype=torch.float32, device=chunks.device.torch)
    low, high = extremes[:, ::width]
    picked = [extremes]
    for rows, matrix in matrices:
        least, greatest = kernels.ranges(to_blocks(matrix, all_rows))
        low.clamp_(max=least), high.clamp_(min=greatest)
        picked.append(matrix[-rows.start % stride :: stride].to(torch.float32, copy=True))
    return torch.cat(picked), (low.contiguous(), high.contiguous())


def _quantize_with_scales(
    shared: QuantizedWeight, matrix: Tensor, qspec: QuantSpec, seed: int | None, kernels: Kernels
) -> QuantizedWeight:
    """Quantize a chunk with the scales and zero points of `shared`."""
    scales = shared.scales(kernels)
    zero = None if shared.zero is None else kernels.unpack(shared.zero, scales.shape[1], qspec.scheme.grid.bits)
    return replace(shared, shape=shape_of(matrix), codes=kernels.encode(matrix, qspec.scheme, scales, zero, seed))


class ChunkJoiner:
    """Concatenates each chunk's stored part, such as its codes or scales, into the part of the whole matrix.

    The axis is the first, or the second in layouts that transpose. A part that all rows share is written as it is.
    """

    def __init__(self, target: TensorLocation) -> None:
        self._target, self._filled = target, 0

    def place(self, part: Tensor, sink: Sink) -> Sink:
        """The sink for the next chunk's part, given the sink for the whole part."""
        target = self._target
        if part.shape == target.shape:
            return sink
        lines = 1 if part.shape[1:] == target.shape[1:] else len(part)
        assert lines == 1 or (part.dim(), lines) == (2, target.shape[0])
        length, stride, start = part.nbytes // lines, target.nbytes // lines, self._filled
        self._filled += length
        assert self._filled <= stride

        def write(position: int, data: memoryview) -> None:
            while data:
                line, within = divmod(position, length)
                piece, data = data[: length - within], data[length - within :]
                sink(line * stride + start + within, piece)
                position += len(piece)

        return write
