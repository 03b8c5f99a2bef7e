"""The compute device, and copying tensors between it and files."""

import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from qconvert import _os
from qconvert.containers.files import CHUNK_BYTES, Sink, new_checksum, stream_all
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import OutOfMemory, QConvertError
from qconvert.execution.device_names import validate_device_name
from qconvert.kernels.quantize import Kernels, kernels_for
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.weights.quantized import TORCH_DTYPES
from qconvert.weights.views import to_source_shape

_PINNED_BYTES = 16 * 2**20
"""The size of a pinned staging buffer. It is large because each torch call releases and reacquires the GIL."""
_SMALL_BYTES = 2**20
"""Tensors up to this size are copied on the default stream."""


def _memory(tensor: Tensor) -> memoryview:
    return tensor.numpy().data


class Device:
    """The CPU. Many threads may load and store at once, while one at a time computes."""

    torch_version = str(torch.__version__)
    stack_weights = 2**20
    """The most weights in a stack of small matrices. A larger one would take more memory, and be no faster."""

    def __init__(self, device: torch.device) -> None:
        self.torch, self.model = device, "cpu"
        self.kernels: Kernels = kernels_for(device)
        self.threads = 2  # one computes, on all of torch's threads, while the other reads or writes
        self.out_of_memory: set[str] = set()
        """The tensors that ran out of memory and were retried in smaller chunks."""
        self._computing, self._admission = threading.Lock(), threading.Lock()
        self._active_jobs, self._job_finished = 0, threading.Condition()

    def __str__(self) -> str:
        return str(self.torch)

    @property
    def description(self) -> str:
        return f"{self}, {self.kernels.NAME} kernels"

    @property
    def kind(self) -> str:
        """Devices of one kind give the same bytes."""
        return f"{self.model}, {self.kernels.NAME} kernels"

    @contextmanager
    def reserved(self, exclusive: bool) -> Iterator[None]:
        """Held while a job uses device memory. An `exclusive` job waits for running jobs and blocks new ones."""
        with self._admission:
            if exclusive:
                with self._job_finished:
                    self._job_finished.wait_for(lambda: not self._active_jobs)
                yield
                return
            with self._job_finished:
                self._active_jobs += 1
        try:
            yield
        finally:
            with self._job_finished:
                self._active_jobs -= 1
                self._job_finished.notify_all()

    @contextmanager
    def computing(self, name: str) -> Iterator[Kernels]:
        """Lock the device for computing on tensor `name`, so that only one tensor's temporaries exist at a time."""
        with self._computing, _translated_oom(name), self.current():
            yield self.kernels

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.torch) if self.torch.type == "cuda" else nullcontext()

    def load(self, tensor: TensorLocation) -> tuple[Tensor, str]:
        """Read a tensor, and return it with the checksum of its bytes. A quantized one is decoded to float32."""
        if isinstance(tensor, QuantizedTensor):
            parts, checksum = self.load_parts(tensor)
            with self.computing(tensor.name) as kernels:
                return to_source_shape(tensor.matrix(parts, kernels), tensor.shape, tensor.view), checksum
        loaded, [checksum] = self._read([tensor], tensor.shape)
        return loaded, checksum

    def load_stack(self, tensors: Sequence[TensorLocation]) -> tuple[Tensor, list[str]]:
        """`load` for tensors of one type and shape, into one tensor [tensors, *shape]."""
        if not isinstance(tensors[0], QuantizedTensor):
            return self._read(tensors, (len(tensors), *tensors[0].shape))
        decoded, checksums = zip(*map(self.load, tensors), strict=True)
        with self.computing(tensors[0].name):
            return torch.stack(decoded) if decoded[1:] else decoded[0][None], list(checksums)

    def _read(self, tensors: Sequence[TensorLocation], shape: tuple[int, ...]) -> tuple[Tensor, list[str]]:
        with _translated_oom(tensors[0].name):
            loaded = torch.empty(shape, dtype=TORCH_DTYPES[tensors[0].dtype], device=self.torch)
            return loaded, self._read_into(_bytes_of(loaded), tensors) if tensors[0].nbytes else stream_all(tensors)

    def load_parts(self, tensor: QuantizedTensor) -> tuple[dict[str, Tensor], str]:
        """The stored parts of a quantized tensor, and their combined checksum."""
        parts, checksums = {}, new_checksum()
        for key, part in sorted(tensor.parts.items()):
            parts[key], checksum = self.load(part)
            checksums.update(checksum.encode())
        return parts, checksums.hexdigest()

    def store(self, tensor: Tensor, sink: Sink) -> str:
        """Write a tensor out, and return the checksum of its bytes."""
        return self.store_stack(tensor, sink, [0])[0]

    def store_stack(self, stack: Tensor, sink: Sink, offsets: Sequence[int]) -> list[str]:
        """`store` for each tensor of a stack, at its own byte offset."""
        digests, size, position = [new_checksum() for _ in offsets], stack.nbytes // len(offsets), 0
        with _translated_oom("a copy from the device"):  # a thread's first copy allocates a stream
            for chunk in self._host_chunks(_bytes_of(stack)):
                while chunk:
                    index, within = divmod(position, size)
                    piece, chunk = chunk[: size - within], chunk[size - within :]
                    digests[index].update(piece)
                    sink(offsets[index] + within, piece)
                    position += len(piece)
        return [digest.hexdigest() for digest in digests]

    def wait(self) -> None:
        """Return once all queued work is done, so that its results can be used on any stream."""

    def _read_into(self, data: Tensor, tensors: Sequence[TensorLocation]) -> list[str]:
        memory = _memory(data)
        return stream_all(tensors, buffer=lambda position: memory[position : position + CHUNK_BYTES])

    def _host_chunks(self, data: Tensor) -> Iterator[memoryview]:
        memory = _memory(data)
        return (memory[start : start + CHUNK_BYTES] for start in range(0, len(memory), CHUNK_BYTES))


class _CopyStream:
    """One thread's CUDA stream and pinned buffer, so that its copies do not block other threads."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pinned = torch.empty(_PINNED_BYTES, dtype=torch.uint8, pin_memory=True)
        self.memory = _memory(self._pinned)

    def buffer_for(self, piece: Tensor) -> Tensor:
        """The start of the pinned buffer, with the length of `piece`."""
        return self._pinned if len(piece) == _PINNED_BYTES else self._pinned[: len(piece)]


class Gpu(Device):
    """Kernels and allocations use the default stream. Copies overlap them, on one stream per thread."""

    stack_weights = sys.maxsize  # as many as the plan allows

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.threads = max(2, min(8, os.cpu_count() or 1))
        self.model = torch.cuda.get_device_name(device)
        self._local = threading.local()

    def __str__(self) -> str:
        return f"{self.torch} ({self.model})"

    def wait(self) -> None:
        torch.cuda.default_stream(self.torch).synchronize()

    @contextmanager
    def _copy_stream(self) -> Iterator[_CopyStream]:
        with self.current():  # a new thread defaults to GPU 0, and would create a context there
            if not hasattr(self._local, "copier"):
                self._local.copier = _CopyStream(self.torch)
            copier: _CopyStream = self._local.copier
            # Queued kernels may still be writing the tensor, or using the memory that it was just given.
            copier.stream.wait_stream(torch.cuda.default_stream(self.torch))
            with torch.cuda.stream(copier.stream):
                yield copier

    def _read_into(self, data: Tensor, tensors: Sequence[TensorLocation]) -> list[str]:
        if len(data) <= _SMALL_BYTES:
            checksums = super()._read_into(host := torch.empty_like(data, device="cpu"), tensors)
            data.copy_(host)
            return checksums
        pieces = iter(data.split(_PINNED_BYTES))  # type: ignore[no-untyped-call]
        with self._copy_stream() as copier:

            def upload(_position: int, _read: memoryview) -> None:
                (piece := next(pieces)).copy_(copier.buffer_for(piece))

            return stream_all(tensors, upload, lambda _: copier.memory)

    def _host_chunks(self, data: Tensor) -> Iterator[memoryview]:
        if len(data) <= _SMALL_BYTES:
            yield from super()._host_chunks(data.cpu())
            return
        with self._copy_stream() as copier:
            for piece in data.split(_PINNED_BYTES):  # type: ignore[no-untyped-call]
                copier.buffer_for(piece).copy_(piece)
                yield copier.memory[: len(piece)]


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@contextmanager
def _translated_oom(name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            raise OutOfMemory(f"The machine ran out of memory at {name}. Free some.") from None
        # cuBLAS and Triton bypass torch's allocator, and raise their own errors.
        if isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|_ALLOC_FAILED", str(error)):
            raise OutOfMemory(f"The GPU ran out of memory at {name}. Free some, or use --device cpu.") from None
        raise


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return _os.total_ram()


def free_memory(gpu: torch.device) -> int:
    """What torch can still allocate, including the unused memory in its cache."""
    return int(torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu))


def open_device(name: str | torch.device) -> Device:
    text = validate_device_name(name)
    if text == "auto":
        text = "cuda" if torch.cuda.is_available() else "cpu"
    if text == "cpu":
        return Device(torch.device("cpu"))
    index, count = text.partition(":")[2], torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= count:
        raise QConvertError(f"There is no device '{text}': torch sees {count} CUDA GPUs. --device cpu always works.")
    return Gpu(torch.device("cuda", int(index) if index else torch.cuda.current_device()))
