"""The tensor subclass that `module.weight` returns for a quantized weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qconvert.errors import QConvertError
from qconvert.nn.packed import Packed

_METADATA_OPS = {
    "shape", "dtype", "device", "ndim", "layout", "itemsize", "nbytes", "requires_grad", "grad", "grad_fn", "is_leaf",
    "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_quantized", "size", "dim", "numel", "nelement",
    "element_size", "stride", "is_contiguous", "is_floating_point", "is_complex", "get_device", "__len__", "__hash__",
}  # fmt: skip
_MUTATING_OPS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__", "data_ptr"}


class LazyWeight(Tensor):
    """A read-only float parameter without storage. Any use other than reading its metadata dequantizes it."""

    module: nn.Module
    attribute: str
    packed: Packed
    _is_hf_initialized = True  # otherwise transformers would initialize it randomly

    @staticmethod
    def __new__(cls: type[LazyWeight], module: nn.Module, attribute: str, packed: Packed) -> LazyWeight:
        device = packed.codes(module).device
        self = Tensor._make_wrapper_subclass(cls, packed.shape, dtype=packed.dtype, device=device)
        vars(self).update(module=module, attribute=attribute, packed=packed, _is_param=True)
        return self

    def _decoded(self) -> Tensor:
        return self.packed.decode(self.module, self.packed.dtype)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        sets = name == "__set__"
        if sets or name == "__get__":
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        if name.startswith("requires_grad") and [*args[1:], *kwargs.values()] == [False]:
            return args[0]

        writes = sets or name in _MUTATING_OPS or (name.endswith("_") and not name.endswith("__"))
        changed = [args[0] if args else kwargs.get("tensor")] if writes else []
        for tensor in tree_leaves([changed, kwargs.get("out")]) if writes or kwargs else ():
            if isinstance(tensor, LazyWeight):
                raise QConvertError(
                    f"The {tensor.attribute} of a {type(tensor.module).__name__} is quantized: it cannot be changed "
                    "or trained, and has no data pointer. qconvert.dequantize_model(model) makes it a float one."
                )
        if name in _METADATA_OPS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in ("data", "detach"):  # return self, so that a write raises and is not lost in a copy
            return args[0]
        if func is nn.functional.linear and len(args) > 1 and not isinstance(args[0], LazyWeight):
            weight, bias = args[1], args[2] if len(args) > 2 else kwargs.get("bias")
            if isinstance(weight, LazyWeight) and weight.packed.is_matrix():
                piece = weight.packed.pieces[0]
                return piece.operators.linear(args[0], piece.parts(weight.module), bias)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyWeight, LazyWeight._decoded, (args, kwargs or {}))
        return func(*args, **kwargs)
