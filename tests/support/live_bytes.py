"""Counts the bytes of live tensors, which is what a GPU's allocator would report as allocated."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Follows each storage that an operator of this thread reads or returns, until it is freed."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0
        self.ignoring = False
        """While it is set, new storages never count."""
        self._known = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in (*args, *tree_leaves(result)):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta and tensor.numel():
                self._add(tensor.untyped_storage())
        self.peak = max(self.peak, self.live)
        return result

    def _add(self, storage):
        if (key := id(storage)) not in self._known:
            size = 0 if self.ignoring else storage.nbytes()
            self._known[key] = weakref.ref(storage, lambda _: self._remove(key, size))
            self.live += size

    def _remove(self, key, size):
        del self._known[key]
        self.live -= size
