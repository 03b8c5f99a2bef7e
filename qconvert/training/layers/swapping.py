"""Swapping training layers into a model. Each module changes class, and keeps its identity, parameters and hooks."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import nn

from qconvert.checkpoint.entry import ROWS_FIRST, TRANSPOSED
from qconvert.containers.dtypes import from_torch
from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import QConvertError, suggest
from qconvert.models.roles import RULES, ModelInfo, rule_for, view_for
from qconvert.nn.modules import packed_of
from qconvert.planning.selection import SKIPPED, NameIndex
from qconvert.training.layers.base import Layer
from qconvert.training.layers.blockwise import (
    DEFAULT_PRECISION,
    BlockQuantized,
    BlockQuantizedLinear,
    Precision,
    validate_precision,
)
from qconvert.training.layers.switchback import SwitchBack, SwitchBackLinear, validate_form
from qconvert.training.layers.wrappers import without_wrappers

_LINEAR_CLASSES: dict[type[Layer], type[Layer]] = {SwitchBack: SwitchBackLinear, BlockQuantized: BlockQuantizedLinear}
_ROLES = sorted({rule.role for rule in RULES if rule.quantizable})


@dataclass(frozen=True)
class Swapped:
    """The weight names of the swapped layers, and for each other weight the reason why it was not swapped."""

    layers: tuple[str, ...]
    kept: Mapping[str, str]


def use_switchback(
    model: nn.Module, form: str | None = "global", *, roles: Mapping[str, str | None] = {},
    set: Mapping[str, str | None] = {}, skip: str | Iterable[str] = (),
) -> Swapped:  # fmt: skip
    """Turn the linear layers that `quantize` would quantize into SwitchBack layers, in place.

    `roles` overrides the form by a layer's role, and `set` by a glob. A form of None, or a glob in `skip`, leaves a
    layer unchanged. If QConvertError is raised, the model is unchanged.
    """
    with without_wrappers(model, "use_switchback") as inner:
        return _swap(inner, SwitchBack, "form", *_select_layers(inner, validate_form, form, roles, set, skip))


def use_block_quantized(
    model: nn.Module, precision: Precision | None = DEFAULT_PRECISION, *, roles: Mapping[str, Precision | None] = {},
    set: Mapping[str, Precision | None] = {}, skip: str | Iterable[str] = (),
) -> Swapped:  # fmt: skip
    """Like `use_switchback`, but makes block-quantized layers, with a `Precision` in place of a form."""
    with without_wrappers(model, "use_block_quantized") as inner:
        choice = _select_layers(inner, validate_precision, precision, roles, set, skip)
        return _swap(inner, BlockQuantized, "precision", *choice)


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Change the module's class in place."""
    if isinstance(module, Layer):
        for name in ("form", "precision", "observer"):
            vars(module).pop(name, None)
    module.__class__ = cls
    if "_old_forward" in vars(module):  # accelerate hooks call this bound method
        vars(module)["_old_forward"] = MethodType(cls.forward, module)


def parameter_aliases(model: nn.Module) -> list[list[str]]:
    """All the names of each parameter. A tied parameter has several."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return list(names.values())


def parent_module(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _weight_view(module: nn.Module) -> str | None:
    """How a linear layer stores its weight: ROWS_FIRST or TRANSPOSED. None for any other module."""
    if isinstance(module, nn.Linear):
        return ROWS_FIRST
    names = {(cls.__module__, cls.__name__) for cls in type(module).__mro__}
    return TRANSPOSED if ("transformers.pytorch_utils", "Conv1D") in names else None


def _reason_unsupported(module: nn.Module, tensor: TensorSpec, info: ModelInfo) -> str | None:
    if packed_of(module):
        return "already quantized"
    if any(word.startswith("lora_") for word in tensor.name.split(".")):
        return "part of a LoRA adapter, which is saved and merged as floats"
    if not (view := _weight_view(module)):
        return "not the weight of a linear layer"
    if type(module) not in (nn.Linear, *_LINEAR_CLASSES.values()) and (view == ROWS_FIRST or not _is_conv1d(module)):
        return f"a {type(module).__name__}, which may have a custom forward"
    if "weight" not in module._parameters or ("forward" in vars(module) and "_old_forward" not in vars(module)):
        return "its weight or its forward has been replaced"
    return None if view == view_for(tensor, info) else "its name makes qconvert treat it as transposed"


def _is_conv1d(module: nn.Module) -> bool:
    from qconvert.training.layers import conv1d

    return type(module) in (conv1d.SwitchBackConv1D.float_class, *conv1d.CLASSES.values())


def _model_info(model: nn.Module) -> ModelInfo:
    """The `ModelInfo` that `quantize` would build from the model's checkpoint."""
    tensors = dict(model.named_parameters(remove_duplicate=False))
    if any(map(nn.parameter.is_lazy, tensors.values())):
        raise QConvertError("The model has lazy layers, whose shapes are not known yet. Run it once first.")
    specs = {name: TensorSpec(name, from_torch(t.dtype), tuple(t.shape)) for name, t in tensors.items()}
    for path, module in model.named_modules(remove_duplicate=False):
        if _weight_view(module) and (name := f"{path}.weight".lstrip(".")) not in specs:  # quantized, or parametrized
            weight: Any = module.weight
            specs[name] = TensorSpec(name, from_torch(weight.dtype), tuple(weight.shape))
    config: Any = getattr(model, "config", None)
    return ModelInfo(specs, json.loads(config.to_json_string(False)) if hasattr(config, "to_diff_dict") else None)


def _select_layers(
    model: nn.Module, validate: Callable[[object], object], default: object, roles: Mapping[str, object],
    overrides: Mapping[str, object], skip: str | Iterable[str],
) -> tuple[dict[str, object], dict[str, str]]:  # fmt: skip
    """Returns the form or precision of each weight to swap, and the reason why each other weight is left alone."""
    if default is not None:
        validate(default)
    for option, given in (("roles", roles), ("set", overrides)):
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise QConvertError(f"`{option}` takes a dict with string keys, not {given!r}.")
        for value in given.values():
            if value is not None:
                validate(value)
    for role in roles:
        if role not in _ROLES:
            raise QConvertError(f"There is no role '{role}'. {suggest(role, _ROLES)}")

    info = _model_info(model)
    names, rules = NameIndex(info.tensors), {name: rule_for(tensor, info) for name, tensor in info.tensors.items()}
    linear = {
        name for name in rules if name.rpartition(".")[2] == "weight" and _weight_view(parent_module(model, name))
    }
    wanted = {name: default for name in linear if not rules[name].kept}
    wanted |= {name: roles[rules[name].role] for name in linear if rules[name].role in roles}
    for glob, value in overrides.items():
        if not (matched := names.matching(glob, "set") & linear):
            raise QConvertError(f"set '{glob}' matches no linear layer.")
        # As in `quantize`, a broad glob does not select output heads and routers.
        wanted |= dict.fromkeys({name for name in matched if not rules[name].kept} or matched, value)
    for glob in [skip] if isinstance(skip, str) else skip:
        wanted |= dict.fromkeys(names.matching(glob, "skip"))

    chosen, kept = {}, {}
    for name, rule in rules.items():
        if name in linear or not rule.kept:
            reason = _reason_unsupported(parent_module(model, name), info.tensors[name], info)
            reason = reason or (rule.kept if name not in wanted or not rule.quantizable else None)
            if reason := reason or (SKIPPED if wanted[name] is None else None):
                kept[name] = reason
            else:
                chosen[name] = wanted[name]
    for tied in parameter_aliases(model):
        if other := next((name for name in tied if chosen.get(name) != chosen.get(tied[0])), None):
            for name in tied:
                if chosen.pop(name, None):
                    kept[name] = f"tied to {other if name == tied[0] else tied[0]}, which has different settings"
    if not chosen:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in list(kept.items())[:3]) or "it has no linear layer"
        raise QConvertError(f"No layer of {type(model).__name__} would be swapped ({reasons}).")
    return chosen, kept


def _swap(
    model: nn.Module, mixin: type[Layer], attribute: str, chosen: Mapping[str, object], kept: Mapping[str, str]
) -> Swapped:
    for name, value in chosen.items():
        module = parent_module(model, name)
        if _weight_view(module) == TRANSPOSED:
            from qconvert.training.layers import conv1d

            set_class(module, conv1d.CLASSES[mixin])
        else:
            set_class(module, _LINEAR_CLASSES[mixin])
        setattr(module, attribute, value)
    return Swapped(tuple(chosen), kept)
