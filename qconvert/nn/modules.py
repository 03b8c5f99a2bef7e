"""Converts a module's parameter to quantized storage (`pack`) and back (`unpack`).

The module is not replaced: its class is swapped for a subclass. So its hooks, attributes and identity are kept, and
code that looks for an `nn.Linear`, as peft does, still finds one.

Pickled models refer to `_packed` and `_blank` by name, so those cannot be renamed.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from qconvert.errors import QConvertError
from qconvert.nn.layers import Experts, layer_for
from qconvert.nn.lazy_weight import LazyWeight
from qconvert.nn.lora import lora_of
from qconvert.nn.packed import Packed


class Quantized(nn.Module):
    """The base class of every module with a quantized parameter."""

    _packed: dict[str, Packed]
    """The metadata of each quantized parameter, by its name."""
    _recipe: tuple[type[nn.Module], type[nn.Module] | None, tuple[str, ...]]
    """The arguments of `_subclass` that created this class. Unrelated to recipe files."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `.to()` move the quantized tensors but never cast them. A cast changes the dtype that they decode to."""
        held = (tensors_of(self, name).values() for name in self._packed)
        stored = {id(tensor): tensor for tensors in held for tensor in tensors}
        for name, packed in self._packed.items():
            like = packed.codes(self).new_empty(0, dtype=packed.dtype)
            self._packed[name] = replace(packed, dtype=fn(like).dtype)

        def without_casts(tensor: Tensor) -> Tensor:
            if id(tensor) not in stored:
                return fn(tensor)
            moved = fn(data := tensor.view(torch.uint8))
            if moved is data:
                return tensor
            return moved.view(tensor.dtype) if moved.dtype == torch.uint8 else tensor.to(moved.device)

        super()._apply(without_casts, recurse)  # type: ignore[no-untyped-call]
        return self

    def _settings_json(self) -> str:
        """The quantization settings as JSON. Shapes are not enough, because two schemes may have the same ones."""
        held = self._packed.values()
        return json.dumps([(p.view, piece.qspec.to_json(), piece.experts) for p in held for piece in p.pieces])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        getattr(destination, "_metadata", {}).get(prefix[:-1], {})["qconvert"] = self._settings_json()

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        if "qconvert" in metadata and metadata["qconvert"] != self._settings_json():
            errors = rest[3]
            errors.append(f"{prefix[:-1] or 'The layer'} was quantized with other options in the state dict.")
        else:
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigning another quantized weight ties the two. Assigning a parameter makes it a float parameter again."""
        if name not in vars(self).get("_packed", ()):
            super().__setattr__(name, value)
        elif isinstance(value, LazyWeight):
            share(self, name, value.module, value.attribute)
        elif isinstance(value, nn.Parameter) or value is None:
            unpack(self, name, value)
        else:
            raise TypeError(f"cannot assign '{type(value).__name__}' as parameter '{name}'")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        if moved := [key for key in _code_names(self) if key in self._buffers]:  # in a pickle, codes are parameters
            state["_parameters"] = self._parameters | {key: _frozen(getattr(self, key)) for key in moved}
            state["_buffers"] = {key: tensor for key, tensor in self._buffers.items() if key not in moved}
        return _blank, self._recipe, state

    def _get_name(self) -> str:
        return f"Quantized{type(self).__name__}"

    def extra_repr(self) -> str:
        schemes = dict.fromkeys(piece.qspec.scheme.name for packed in self._packed.values() for piece in packed.pieces)
        return ", ".join(filter(None, [super().extra_repr(), f"scheme={'+'.join(schemes)}"]))


def _weight_property(name: str) -> property:
    def get(self: Quantized) -> Tensor:
        packed = self._packed[name]
        if lora := lora_of(self, name):
            updates = ((factors.left @ factors.right).view(packed.shape).to(packed.dtype) for factors in lora)
            return sum(updates, packed.decode(self, packed.dtype))
        if torch.compiler.is_compiling():  # the compiler removes the decode if only its dtype or shape is used
            return packed.decode(self, packed.dtype)
        return LazyWeight(self, name, packed)

    return property(get)


@cache
def _subclass(base: type[nn.Module], layer: type[nn.Module] | None, names: tuple[str, ...]) -> type[Quantized]:
    """The quantized subclass of `base`, with the `forward` of `layer` and a property for each parameter in `names`."""
    bases: tuple[type, ...]
    if layer is None:
        bases = (base,)
    elif issubclass(layer, base):
        bases = (layer,)
    elif layer.__base__ is nn.Module:
        bases = layer, base
    else:  # a subclass, such as a scaled embedding, keeps its own `forward`, and finds ours as its `super()`
        bases = base, layer
    # Keep the class name, because libraries look modules up by it.
    members = {
        "__module__": __name__,
        "_recipe": (base, layer, names),
        **{name: _weight_property(name) for name in names},
    }
    return type(base.__name__, (Quantized, *(kind for kind in bases if kind is not nn.Module)), members)


def _blank(*recipe: Any) -> Quantized:
    """An uninitialized instance of a generated class, for unpickling."""
    return object.__new__(_subclass(*recipe))


def packed_of(module: nn.Module) -> dict[str, Packed]:
    return module._packed if isinstance(module, Quantized) else {}


def takes_lora(module: nn.Module) -> bool:
    """Whether the module's `forward` applies `lora_of`. peft wraps the other kinds of layer as a whole."""
    return isinstance(module, Quantized) and module._recipe[1] in (Experts, None)


def tensors_of(module: nn.Module, name: str) -> dict[str, Tensor]:
    """The stored tensors of a quantized parameter."""
    found = {key: module._parameters.get(key, module._buffers.get(key)) for key in packed_of(module)[name].names}
    return {key: tensor for key, tensor in found.items() if tensor is not None}


def _code_names(module: nn.Module) -> list[str]:
    return [piece.names[0] for packed in packed_of(module).values() for piece in packed.pieces]


def _frozen(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)


def put_float_parameter_first(model: nn.Module) -> None:
    """Turn the codes that precede the model's first float parameter into buffers, under the same state-dict keys.

    Libraries such as sentence-transformers take `next(model.parameters()).dtype` for the model's dtype. Nothing
    changes if any of those codes are tied or offloaded, since both need a parameter.
    """
    everything = list(model.named_parameters(remove_duplicate=False))
    first_float = next((index for index, (_, tensor) in enumerate(everything) if tensor.is_floating_point()), 0)
    uses = Counter(id(tensor) for _, tensor in everything)
    if any(tensor.is_meta or uses[id(tensor)] > 1 for _, tensor in everything[:first_float]):
        return
    for name, tensor in reversed(everything[:first_float]):
        path, _, key = name.rpartition(".")
        if key in _code_names(module := model.get_submodule(path)):
            del module._parameters[key]
            module._buffers = {key: tensor.data, **module._buffers}


def _set_packed(module: nn.Module, packed: dict[str, Packed]) -> None:
    base = module._recipe[0] if isinstance(module, Quantized) else type(module)
    if packed:
        vars(module)["_packed"] = packed
        recipe: tuple[Any, ...] = base, layer_for(module, base, packed), tuple(packed)
        module.__class__ = _subclass(*recipe)
    else:
        vars(module).pop("_packed", None)
        module.__class__ = base
    if "_old_forward" in vars(module):  # what an accelerate hook calls
        vars(module)["_old_forward"] = MethodType(type(module).forward, module)


def _remove_parameter(module: nn.Module, name: str) -> dict[str, Packed]:
    """Remove the tensors of parameter `name`, and return the module's other quantized parameters."""
    others = dict(packed_of(module))
    for key in others.pop(name).names if name in others else [name]:
        module._parameters.pop(key, None)
        module._buffers.pop(key, None)
    return others


def pack(module: nn.Module, name: str, packed: Packed, tensors: Mapping[str, Tensor]) -> None:
    """Replace parameter `name` with a quantized one that is stored in `tensors`."""
    others = _remove_parameter(module, name)
    codes = {piece.names[0] for piece in packed.pieces}
    for key in packed.names:
        if key in codes:
            module._parameters[key] = _frozen(tensors[key])
        else:
            module._buffers[key] = tensors.get(key)
    _set_packed(module, others | {name: packed})


def share(module: nn.Module, name: str, owner: nn.Module, owner_name: str) -> None:
    """Tie a parameter to a quantized one."""
    tensors = {name + key[len(owner_name) :]: tensor for key, tensor in tensors_of(owner, owner_name).items()}
    pack(module, name, packed_of(owner)[owner_name].renamed(owner_name, name), tensors)


def unpack(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """Replace a quantized parameter with an ordinary one."""
    _set_packed(module, _remove_parameter(module, name))
    module.register_parameter(name, parameter)
    if name == "weight":  # put it before the bias, as in a new layer, because optimizer states are matched by position
        module._parameters = {name: parameter, **module._parameters}


def unpack_all(model: nn.Module) -> None:
    """Dequantize every quantized parameter, one at a time. Tied parameters stay tied."""
    work = [(path, module, name) for path, module in model.named_modules() for name in packed_of(module)]
    groups: dict[int, list[tuple[nn.Module, str]]] = {}
    for path, module, name in work:
        codes = packed_of(module)[name].codes(module)
        if codes.is_meta:
            raise QConvertError(f"{path or 'The model'} is offloaded. To dequantize it, load it without offloading.")
        groups.setdefault(id(codes), []).append((module, name))
    for group in groups.values():
        module, name = group[0]
        packed = packed_of(module)[name]
        parameter = nn.Parameter(packed.decode(module, packed.dtype))
        for module, name in group:
            unpack(module, name, parameter)
