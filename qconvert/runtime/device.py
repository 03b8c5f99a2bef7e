"""The device that does the arithmetic, and moving tensors between it and files."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from qconvert import _os
from qconvert.containers.files import CHUNK_BYTES, Sink, new_checksum, stream
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import OutOfMemory, QConvertError
from qconvert.kernels.quantize import Kernels, kernels_for
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.runtime.device_names import checked_name
from qconvert.weights.quantized import TORCH_DTYPES
from qconvert.weights.views import shaped

_PINNED_BYTES = 16 * 2**20
"""Each call into torch passes the interpreter lock around, which costs more than a small copy. So pieces are large."""
_SMALL_BYTES = 2**20
"""A tensor of this size is not worth a stream of its own."""


def _memory(tensor: Tensor) -> memoryview:
    return tensor.numpy().data


class Device:
    """The CPU. Many threads may load and store at once, while one at a time computes."""

    torch_version = str(torch.__version__)

    def __init__(self, device: torch.device) -> None:
        self.torch, self.model = device, "cpu"
        self.kernels: Kernels = kernels_for(device)
        self.threads = 2  # one computes, on all of torch's threads, while the other reads or writes
        self.out_of_memory: set[str] = set()
        """The tensors that ran out of memory, and were done again in smaller chunks."""
        self._computing, self._entrance = threading.Lock(), threading.Lock()
        self._occupants, self._left = 0, threading.Condition()

    def __str__(self) -> str:
        return str(self.torch)

    @property
    def described(self) -> str:
        return f"{self}, {self.kernels.NAME} kernels"

    @property
    def kind(self) -> str:
        """Devices of one kind give the same bytes."""
        return f"{self.model}, {self.kernels.NAME} kernels"

    @contextmanager
    def occupied(self, alone: bool) -> Iterator[None]:
        """The span in which a job holds memory. One that is to be `alone` keeps others out, and waits for the rest."""
        with self._entrance:
            if alone:
                with self._left:
                    self._left.wait_for(lambda: not self._occupants)
                yield
                return
            with self._left:
                self._occupants += 1
        try:
            yield
        finally:
            with self._left:
                self._occupants -= 1
                self._left.notify_all()

    @contextmanager
    def computing(self, name: str) -> Iterator[Kernels]:
        """A turn at the device. Taking turns keeps one tensor's temporaries alive, not every thread's."""
        with self._computing, _memory_explained(name), self.current():
            yield self.kernels

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.torch) if self.torch.type == "cuda" else nullcontext()

    def load(self, tensor: TensorLocation) -> tuple[Tensor, str]:
        """A tensor from its file, and the checksum of its bytes. An encoded one comes decoded, in float32."""
        if isinstance(tensor, QuantizedTensor):
            parts, checksum = self.load_parts(tensor)
            with self.computing(tensor.name) as kernels:
                return shaped(tensor.matrix(parts, kernels), tensor.shape, tensor.view), checksum
        with _memory_explained(tensor.name):
            loaded = torch.empty(tensor.shape, dtype=TORCH_DTYPES[tensor.dtype], device=self.torch)
            return loaded, self._fill(_bytes_of(loaded), tensor) if tensor.nbytes else stream(tensor)

    def load_parts(self, tensor: QuantizedTensor) -> tuple[dict[str, Tensor], str]:
        """The parts of an encoded tensor, and one checksum for them all."""
        parts, checksums = {}, new_checksum()
        for key, part in sorted(tensor.parts.items()):
            parts[key], checksum = self.load(part)
            checksums.update(checksum.encode())
        return parts, checksums.hexdigest()

    def store(self, tensor: Tensor, sink: Sink) -> str:
        """Write a tensor out, and return the checksum of its bytes."""
        digest, position = new_checksum(), 0
        with _memory_explained("a copy from the device"):  # a thread's first one opens a stream
            for piece in self._drain(_bytes_of(tensor)):
                digest.update(piece)
                sink(position, piece)
                position += len(piece)
        return digest.hexdigest()

    def wait(self) -> None:
        """Return once all queued work is done, so that its results can be used on any stream."""

    def _fill(self, data: Tensor, tensor: TensorLocation) -> str:
        memory = _memory(data)
        return stream(tensor, buffer=lambda position: memory[position : position + CHUNK_BYTES])

    def _drain(self, data: Tensor) -> Iterator[memoryview]:
        memory = _memory(data)
        return (memory[start : start + CHUNK_BYTES] for start in range(0, len(memory), CHUNK_BYTES))


class _CopyStream:
    """One thread's way to the GPU: a stream, and a pinned buffer. While it waits for a copy, the others go on."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pinned = torch.empty(_PINNED_BYTES, dtype=torch.uint8, pin_memory=True)
        self.memory = _memory(self._pinned)

    def beside(self, piece: Tensor) -> Tensor:
        """As much of the buffer as `piece` takes."""
        return self._pinned if len(piece) == _PINNED_BYTES else self._pinned[: len(piece)]


class Gpu(Device):
    """Kernels and allocations use the default stream. Copies run beside them, on a stream for each thread."""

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
    def _lane(self) -> Iterator[_CopyStream]:
        with self.current():  # a new thread starts on the first card, and would open a context there
            if not hasattr(self._local, "lane"):
                self._local.lane = _CopyStream(self.torch)
            lane: _CopyStream = self._local.lane
            # Queued kernels may still be writing the tensor, or using the memory that it was just given.
            lane.stream.wait_stream(torch.cuda.default_stream(self.torch))
            with torch.cuda.stream(lane.stream):
                yield lane

    def _fill(self, data: Tensor, tensor: TensorLocation) -> str:
        if len(data) <= _SMALL_BYTES:
            checksum = super()._fill(host := torch.empty_like(data, device="cpu"), tensor)
            data.copy_(host)
            return checksum
        pieces = iter(data.split(_PINNED_BYTES))  # type: ignore[no-untyped-call]
        with self._lane() as lane:

            def upload(_position: int, _read: memoryview) -> None:
                (piece := next(pieces)).copy_(lane.beside(piece))

            return stream(tensor, upload, lambda _: lane.memory)

    def _drain(self, data: Tensor) -> Iterator[memoryview]:
        if len(data) <= _SMALL_BYTES:
            yield from super()._drain(data.cpu())
            return
        with self._lane() as lane:
            for piece in data.split(_PINNED_BYTES):  # type: ignore[no-untyped-call]
                lane.beside(piece).copy_(piece)
                yield lane.memory[: len(piece)]


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@contextmanager
def _memory_explained(name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            raise OutOfMemory(f"The machine ran out of memory at {name}. Free some.") from None
        # cuBLAS and Triton allocate past torch, and fail in their own words.
        if isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|_ALLOC_FAILED", str(error)):
            raise OutOfMemory(f"The GPU ran out of memory at {name}. Free some, or use --device cpu.") from None
        raise


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return _os.total_ram()


def open_device(name: str | torch.device) -> Device:
    text = checked_name(name)
    if text == "auto":
        text = "cuda" if torch.cuda.is_available() else "cpu"
    if text == "cpu":
        return Device(torch.device("cpu"))
    index, count = text.partition(":")[2], torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= count:
        raise QConvertError(f"There is no device '{text}': torch sees {count} CUDA GPUs. --device cpu always works.")
    return Gpu(torch.device("cuda", int(index) if index else torch.cuda.current_device()))
