"""The passes over a matrix that is never whole in memory, and placing each chunk's parts among the others'."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from qconvert.containers.files import Sink
from qconvert.containers.safetensors import TensorLocation
from qconvert.convert.matrices import Chunks, numbered
from qconvert.kernels.quantize import Kernels
from qconvert.kernels.quantize.blocks import shape_of, to_blocks
from qconvert.methods.balance import column_scales_of
from qconvert.methods.pipeline import rounder
from qconvert.schemes.scheme import WHOLE, QuantSpec, Scheme, ceil_div
from qconvert.weights.measure import RowFigures, row_figures
from qconvert.weights.quantized import QuantizedWeight
from qconvert.weights.transform import transformed
from qconvert.weights.views import FoldScales


def quantize_chunks(
    chunks: Chunks, fold: FoldScales | None, method: str, kernels: Kernels, seed: int | None, outer: Tensor | None
) -> Iterator[tuple[QuantizedWeight, RowFigures]]:
    """Each chunk as a weight of its own, measured. What all rows share is found first, and is the same in each."""
    qspec, scheme = chunks.job.qspec, chunks.job.qspec.scheme
    column_scale = column_scales_of(chunks, kernels).bfloat16() if qspec.column_scale else None

    def prepared(rows: slice, chunk: Tensor) -> Tensor:
        return transformed(fold.of_rows(rows).apply(chunk) if fold else chunk, column_scale, qspec.hadamard)

    shared, ranges = None, None
    tall = scheme.block[0] == WHOLE
    if tall or (outer is None and isinstance(scheme.scale, Scheme) and scheme.scale.block[0] == WHOLE):
        sample, ends = _sample(((rows, prepared(rows, chunk)) for rows, chunk in numbered(chunks)), chunks, kernels)
        fitted = rounder(qspec, method, kernels, seed, outer)(sample)
        del sample
        if tall:
            shared, ranges = fitted, ends
        elif isinstance(fitted.scale, QuantizedWeight):
            outer = fitted.scale.scales(kernels)

    for rows, chunk in numbered(chunks):
        # A row's random numbers follow from `seed ^ row`, so chunks of 2^n rows draw those of the whole matrix.
        own_seed = None if seed is None else (seed ^ rows.start) % 2**31
        if shared is None:
            weight = rounder(qspec, method, kernels, own_seed, outer)(prepared(rows, chunk))
        else:
            weight = _under(shared, prepared(rows, chunk), qspec, own_seed, kernels)
        weight = replace(weight, column_scale=column_scale, hadamard=qspec.hadamard)
        own = fold.of_rows(rows) if fold else None
        yield weight, row_figures(chunk, weight, own, kernels, ranges)


def _sample(
    matrices: Iterable[tuple[slice, Tensor]], chunks: Chunks, kernels: Kernels
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Rows to fit scales on that span all rows, and the range of each column of blocks.

    Two added rows hold those ranges, so plain scales come out exactly as for the whole matrix.
    """
    qspec = chunks.job.qspec
    stride, width = ceil_div(2 * qspec.shape[0], chunks.rows), qspec.scheme.block_for(qspec.shape)[1]
    tall = replace(qspec.scheme, block=(WHOLE, width))
    extremes = torch.zeros(2, qspec.shape[1], dtype=torch.float32, device=chunks.device.torch)
    low, high = extremes[:, ::width]
    picked = [extremes]
    for rows, matrix in matrices:
        least, greatest = kernels.ranges(to_blocks(matrix, tall))
        low.clamp_(max=least), high.clamp_(min=greatest)
        picked.append(matrix[-rows.start % stride :: stride].to(torch.float32, copy=True))
    return torch.cat(picked), (low.contiguous(), high.contiguous())


def _under(
    shared: QuantizedWeight, matrix: Tensor, qspec: QuantSpec, seed: int | None, kernels: Kernels
) -> QuantizedWeight:
    scales = shared.scales(kernels)
    zero = None if shared.zero is None else kernels.unpack(shared.zero, scales.shape[1], qspec.scheme.grid.bits)
    return replace(shared, shape=shape_of(matrix), codes=kernels.encode(matrix, qspec.scheme, scales, zero, seed))


class ChunkJoiner:
    """Joins a part of each chunk into the whole matrix's part, along the axis on which it is shorter.

    That is the first axis, or the second in layouts that transpose. A part that all rows share is not shorter.
    """

    def __init__(self, target: TensorLocation) -> None:
        self._target, self._filled = target, 0

    def place(self, part: Tensor, sink: Sink) -> Sink:
        """Where the next chunk's part goes, given the sink of the whole."""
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
