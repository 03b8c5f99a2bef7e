"""Follows a checkpoint's tensors through a loader, to find the parameters that each of them reaches."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tracker(TorchDispatchMode):
    """Labels each storage with the names of the checkpoint's tensors from which it was computed or copied.

    Loaders skip unknown names silently, and report a parameter as loaded when one of its shards is.
    """

    def __init__(self):
        super().__init__()
        self.names = []
        self._sources = {}
        self._alive = []  # so that no address is used twice
        self._read_as_numbers = set()
        self._last_number = None, set()

    def follow(self, tensors):
        for name, tensor in tensors:
            tensor = tensor.clone()  # the tensors of a mapped file may share a storage
            self.names.append(name)
            self._label(tensor, {name})
            yield name, tensor

    def sources(self, tensor):
        return self._sources.get(tensor.untyped_storage().data_ptr(), set())

    def unused(self, model):
        held = [*model.parameters(), *model.buffers()]
        held += [value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value)]
        used = self._read_as_numbers.union(*map(self.sources, held))
        return [name for name in self.names if name not in used]

    def _label(self, tensor, names):
        if address := tensor.untyped_storage().data_ptr():
            self._alive.append(tensor)
            self._sources.setdefault(address, set()).update(names)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        names = set().union(*(self.sources(leaf) for leaf in tree_leaves(args) if torch.is_tensor(leaf)))
        if function is torch.ops.aten._local_scalar_dense.default:
            self._read_as_numbers |= names
            self._last_number = result, names
        elif function is torch.ops.aten.fill_.Scalar and args[1] == self._last_number[0]:  # fill_(tensor.item())
            names |= self._last_number[1]
        for leaf in tree_leaves(result) if names else ():
            if torch.is_tensor(leaf):
                self._label(leaf, names)
        return result


@contextmanager
def nan_for_empty():
    """In deterministic mode, `torch.empty` fills floats with NaN, so a shard that is never loaded shows."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public function imports all of Inductor
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
