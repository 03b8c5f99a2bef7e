"""Keeps the hidden states that do not fit on the GPU in pinned host memory, and copies them while the GPU computes.

A paused forward pass holds its hidden states in the model's own local variables. So a tensor is moved by replacing its
`data`, which keeps the object that those variables refer to. The copies are exact, and change no result.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_map_only

from qconvert.calibration.forward_threads import Call, ForwardThread
from qconvert.errors import OutOfMemory

Item = TypeVar("Item")
_Aliases = dict[UntypedStorage, list[Tensor]]
_Copies = dict[UntypedStorage, UntypedStorage]


class Offloader:
    """Advances forward passes, and keeps at most `budget` bytes of their tensors on the device. None means all."""

    def __init__(
        self, device: torch.device, budget: int | None, buffers: Iterable[Tensor], return_memory: bool = False
    ) -> None:
        self._device, self._budget, self._return_memory = device, budget, return_memory
        self._backend: Any = torch.get_device_module(device)
        self._upload_stream, self._download_stream = self._backend.Stream(), self._backend.Stream()
        self._on_host: WeakSet[UntypedStorage] = WeakSet()
        self._fixed: WeakSet[UntypedStorage] = WeakSet(_by_storage(buffers))
        """Storages that never move, because every batch may use them."""
        self._kept: dict[ForwardThread, int] = {}
        """The bytes that each paused thread has on the device."""
        self._downloading: tuple[Any, _Copies] | None = None

    def make_room(self, tensors: Sequence[Tensor]) -> None:
        """Evict these tensors, unless they fit in the budget together with all the hidden states."""
        needed = sum(self._kept.values()) + sum(tensor.nbytes for tensor in tensors)
        if self._on_host or needed > (self._budget or 0):
            self.evict(tensors)

    def release_cache(self) -> None:
        """Call this between phases whose tensors differ in size, so that the allocator does not keep both sets.

        Without `--max-memory`, the allocator does so by itself when the GPU is full.
        """
        if self._return_memory and self._on_host:
            torch.cuda.empty_cache()

    def advance(self, threads: Sequence[ForwardThread]) -> None:
        """Advance each thread to its next block."""
        if self._budget is None:
            for thread in threads:
                thread.advance()
            return
        self._kept = {thread: size for thread, size in self._kept.items() if thread.call}
        for thread, copies in self._prefetched(threads, lambda thread: self._upload(thread.tensors.values())):
            _rebind(thread.tensors.values(), copies)
            copies.clear()
            thread.advance()
            self._place(thread)
        self._finish_download()

    def calls(self, threads: Sequence[ForwardThread]) -> Iterator[Call]:
        """Each thread's pending call, with its arguments on the device. The thread's own tensors do not move."""
        calls = [thread.call for thread in threads if thread.call]
        for call, copies in self._prefetched(calls, lambda call: self._upload(call.tensors())):
            arguments, keywords = tree_map_only(Tensor, partial(_in_copy, copies), (call.arguments, call.keywords))
            yield replace(call, arguments=arguments, keywords=keywords) if copies else call

    def evict(self, tensors: Sequence[Tensor]) -> None:
        """Move tensors to the host, except those whose memory something else refers to."""
        if self._budget is not None:
            self._download(self._movable(tensors))
            self._finish_download()
            self.release_cache()

    def restore(self, tensors: Sequence[Tensor]) -> None:
        self.release_cache()
        for _, copies in self._prefetched([tensors], self._upload):
            _rebind(tensors, copies)

    def _place(self, thread: ForwardThread) -> None:
        """The first thread always stays. It shows which tensors the model caches, and so shares between batches."""
        assert self._budget is not None
        first = next(iter(self._kept), thread) is thread
        aliases = (_by_storage if first else self._movable)(thread.tensors.values())
        self._kept[thread] = sum(storage.nbytes() for storage in aliases)
        if first:
            self._fixed.update(aliases)
        elif sum(self._kept.values()) > self._budget:
            self._kept[thread] = 0
            self._download(aliases)

    def _movable(self, tensors: Iterable[Tensor]) -> _Aliases:
        return {
            storage: aliases
            for storage, aliases in _by_storage(tensors).items()
            if storage.device == self._device
            and storage not in self._on_host
            and storage not in self._fixed
            and _references(storage) == len(aliases)
        }

    def _prefetched(self, items: Sequence[Item], upload: Callable[[Item], _Copies]) -> Iterator[tuple[Item, _Copies]]:
        """Each item with its uploaded storages. The next item's upload runs while the caller computes."""
        following = upload(items[0]) if items else {}
        self._await_upload(following)
        for index, item in enumerate(items):
            copies, following = following, upload(items[index + 1]) if index + 1 < len(items) else {}
            try:
                yield item, copies
            finally:  # also if the caller stops here, because the memory must not be reused during the copy
                copies.clear()
                self._await_upload(following)

    def _await_upload(self, copies: _Copies) -> None:
        if copies:
            self._backend.current_stream(self._device).wait_stream(self._upload_stream)

    def _upload(self, tensors: Iterable[Tensor]) -> _Copies:
        storages = [storage for storage in _by_storage(tensors) if storage in self._on_host] if self._on_host else []
        allocate = partial(torch.empty, dtype=torch.uint8, device=self._device)
        return self._copy({storage: allocate(storage.nbytes()) for storage in storages}, self._upload_stream)

    def _download(self, aliases: _Aliases) -> None:
        self._finish_download()
        copies = self._copy(
            {storage: self._host_buffer(storage.nbytes()) for storage in aliases}, self._download_stream
        )
        self._on_host.update(copies.values())
        _rebind([tensor for tensors in aliases.values() for tensor in tensors], copies)
        done = self._backend.Event()
        done.record(self._download_stream)
        self._downloading = done, copies

    def _finish_download(self) -> None:
        """Wait for the last download, and free its source. Waiting also keeps the CPU from pinning more buffers."""
        if self._downloading:
            self._downloading[0].synchronize()
            self._downloading = None

    def _host_buffer(self, nbytes: int) -> Tensor:
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")
        except RuntimeError:
            raise OutOfMemory(
                "The hidden states fit neither on the GPU nor in RAM. Lower --calibration-windows."
            ) from None

    def _copy(self, targets: dict[UntypedStorage, Tensor], stream: Any) -> _Copies:
        if targets:
            # Queued kernels may still be writing the source, or using the memory that the target was just given.
            stream.wait_stream(self._backend.current_stream(self._device))
            with self._backend.stream(stream):
                for storage, target in targets.items():
                    source = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                    target.copy_(source, non_blocking=True)
        return {storage: target.untyped_storage() for storage, target in targets.items()}


def _is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_nested or tensor.is_inference() or tensor.is_conj()) and tensor.numel() > 0


def _by_storage(tensors: Iterable[Tensor]) -> _Aliases:
    """The distinct tensors, and those that they are views of, by storage."""
    distinct = {id(each): each for tensor in tensors for each in (tensor, tensor._base) if each is not None}
    found: _Aliases = defaultdict(list)
    for tensor in filter(_is_plain, distinct.values()):
        found[tensor.untyped_storage()].append(tensor)
    return found


def _references(storage: UntypedStorage) -> int:
    """The number of tensors that use a storage. Moving only some of them would break their aliasing."""
    unused = torch.empty(0).untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata) - torch._C._storage_Use_Count(unused._cdata))


def _in_copy(copies: _Copies, tensor: Tensor) -> Tensor:
    """The same view of the copy of the tensor's storage, if there is one."""
    if not _is_plain(tensor) or (storage := copies.get(tensor.untyped_storage())) is None:
        return tensor
    empty = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _rebind(tensors: Iterable[Tensor], copies: _Copies) -> None:
    for storage, aliases in _by_storage(tensors).items() if copies else ():
        for tensor in aliases if storage in copies else ():
            tensor.data = _in_copy(copies, tensor)
