"""Reading jobs' matrices: small ones in stacks, and those that do not fit in memory in chunks of rows."""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from qconvert import _os
from qconvert.checkpoint.entry import TRANSPOSED
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import OutOfMemory, QConvertError
from qconvert.execution.device import Device
from qconvert.kernels.quantize import Kernels
from qconvert.layouts.merged_tensor import BASE, MergedTensor
from qconvert.planning.jobs import TensorJob
from qconvert.planning.stacks import stacked
from qconvert.weights.quantized import TORCH_DTYPES
from qconvert.weights.views import joined, to_matrix

Result = TypeVar("Result")


def finite_matrix(tensor: Tensor, source: TensorLocation, view: str) -> Tensor:
    """The matrix to quantize, which must hold no NaN or Inf."""
    matrix = to_matrix(tensor, view)
    if not _is_finite(matrix):
        raise _not_finite([matrix], source)
    if tensor.dtype == torch.float64:
        _require_no_underflow(_absmax(tensor), source)
    return matrix


def finite_stack(tensors: Tensor, job: TensorJob) -> Tensor:
    """`finite_matrix` for tensors [tensors, *shape] like that of `job`. Their matrices are stacked along the rows."""
    return finite_matrix(joined(tensors, job.entry.view), job.source, job.entry.view)


def _absmax(tensor: Tensor) -> float:
    return max(abs(end.item()) for end in torch.aminmax(tensor))


def _require_no_underflow(absmax: float, source: TensorLocation) -> None:
    """A float64 tensor is quantized and measured as float32, so underflow to zero would go unnoticed."""
    if 0 < absmax < torch.finfo(torch.float32).tiny:
        raise QConvertError(
            f"{source.file}: {source.name} reaches only {absmax:.3g}, which float32 cannot hold. "
            f"To copy the tensor as it is: --skip '{source.name}'"
        )


def _is_finite(matrix: Tensor) -> bool:
    return all(math.isfinite(end.item()) for end in torch.aminmax(matrix))


def _not_finite(chunks: Iterable[Tensor], source: TensorLocation) -> QConvertError:
    count = sum(chunk.numel() - int(chunk.isfinite().count_nonzero()) for chunk in chunks)
    kinds = "NaN, Inf or beyond float32" if source.dtype == "F64" else "NaN or Inf"
    return QConvertError(
        f"{source.file}: {source.name} has {count} value{'s that are' if count > 1 else ' that is'} {kinds}. "
        f"The checkpoint is probably damaged. To copy the tensor as it is: --skip '{source.name}'"
    )


@dataclass(frozen=True)
class Chunks:
    """A finite matrix, which is read from its file again each time that it is iterated."""

    job: TensorJob
    device: Device
    rows: int

    def __iter__(self) -> Iterator[Tensor]:
        starts, absmax = range(0, self.job.qspec.shape[0], self.rows), 0.0
        for chunk in map(self.read, starts):
            if chunk.dtype == torch.float64:
                absmax, chunk = max(absmax, _absmax(chunk)), chunk.float()
            if not _is_finite(chunk):
                raise _not_finite((self.read(start).float() for start in starts), self.job.source)
            yield chunk
            if chunk.is_cpu:
                _os.trim_heap()
        _require_no_underflow(absmax, self.job.source)

    def read(self, start: int) -> Tensor:
        return self._read(self.job.source, start)

    def _read(self, source: TensorLocation, start: int) -> Tensor:
        if isinstance(source, MergedTensor):
            parts = {key: self.device.load(part)[0] for key, part in source.parts.items() if key != BASE}
            return source.update.merged(self._read(source.parts[BASE], start), parts, start, self.job.entry.view)
        rows, columns = self.job.qspec.shape
        count = min(self.rows, rows - start)
        if self.job.entry.view == TRANSPOSED:
            return self._transposed(source, start, start + count)
        offset = source.offset + start * (source.nbytes // rows)
        return self.device.load(TensorLocation(source.name, source.dtype, (count, columns), source.file, offset))[0]

    def _transposed(self, source: TensorLocation, start: int, stop: int) -> Tensor:
        """Rows of the matrix, which are columns of one or more [in, out] slices in the file."""
        dtype = TORCH_DTYPES[source.dtype]
        (inputs, outputs), width, pieces = source.shape[-2:], dtype.itemsize, []
        with source.file.open("rb", buffering=0) as file:
            while start < stop:
                index, first = divmod(start, outputs)
                count = min(stop - start, outputs - first)
                piece = torch.empty(inputs, count, dtype=dtype)
                for number, line in enumerate(piece.view(torch.uint8).numpy(), index * inputs):
                    file.seek(source.offset + (number * outputs + first) * width)
                    if file.readinto(line) != len(line):
                        raise QConvertError(f"{source.file} got shorter while {source.name} was being read.")
                pieces.append(piece.T)
                start += count
        return torch.cat(pieces).contiguous().to(self.device.torch)


def with_row_slices(chunks: Iterable[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk with its slice of the matrix's rows."""
    stop = 0
    for chunk in chunks:
        yield slice(stop, stop := stop + len(chunk)), chunk


def run_jobs(
    jobs: Sequence[TensorJob], device: Device, whole: Callable[[Sequence[TensorJob]], Sequence[Result]],
    chunked: Callable[[Chunks, Kernels], Result],
) -> list[Result]:  # fmt: skip
    """Each job's result. `whole` gets a stack of one or more jobs.

    If a stack fails, its jobs run one by one, so that the error is that of one tensor, or so that they fit in memory.
    """

    def alone(job: TensorJob) -> Result:
        return whole([job])[0]

    def run(stack: Sequence[TensorJob]) -> Sequence[Result]:
        if stack[1:]:
            try:
                with device.reserved(exclusive=False):
                    return whole(stack)
            except QConvertError as error:
                _clear_frames(error)
        return [_retry_on_oom(job, device, partial(alone, job), chunked) for job in stack]

    results: dict[str, Result] = {}
    for stack in stacked(jobs, lambda job: job.stacking, device.stack_weights):
        results.update(zip((job.entry.name for job in stack), run(stack), strict=True))
    return [results[job.entry.name] for job in jobs]


def _retry_on_oom(
    job: TensorJob, device: Device, whole: Callable[[], Result], chunked: Callable[[Chunks, Kernels], Result]
) -> Result:
    """Run a job as planned. If memory runs out, retry it alone on the device, then in smaller and smaller chunks."""
    chunking, exclusive = job.chunking, False
    while True:
        try:
            with device.reserved(exclusive):
                if not chunking.rows:
                    return whole()
                with device.computing(job.entry.name) as kernels:
                    return chunked(Chunks(job, device, chunking.rows), kernels)
        except OutOfMemory as error:
            _clear_frames(error)
            if exclusive:
                if (smaller := chunking.halved(job.entry.qspec)) is None:
                    raise
                chunking = smaller
                device.out_of_memory.add(job.entry.name)
        exclusive = True


def _clear_frames(error: BaseException | None) -> None:
    """Free a failed attempt's tensors now. Its traceback holds them in reference cycles."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def scan_matrices(
    jobs: Sequence[TensorJob], device: Device,
    work: Callable[[Sequence[TensorJob], Iterable[Tensor], Kernels], Sequence[Result]],
) -> list[Result]:  # fmt: skip
    """Call `work`, with the device locked, on some jobs and their rows, for a result for each of them.

    The rows can be iterated repeatedly. They are either the chunks of one matrix, or one stack of matrices.
    """

    def whole(stack: Sequence[TensorJob]) -> Sequence[Result]:
        tensors, _ = device.load_stack([job.source for job in stack])
        with device.computing(stack[0].entry.name) as kernels:
            return work(stack, [finite_stack(tensors, stack[0])], kernels)

    return run_jobs(jobs, device, whole, lambda chunks, kernels: work([chunks.job], chunks, kernels)[0])


def scan_matrix(job: TensorJob, device: Device, work: Callable[[Iterable[Tensor], Kernels], Result]) -> Result:
    """`scan_matrices` for one job."""
    return scan_matrices([job], device, lambda _, chunks, kernels: [work(chunks, kernels)])[0]
