"""Filling a model that already exists. Everything is checked and read before the model is touched."""

import sys
from collections.abc import Iterator, Mapping
from importlib import import_module

import torch
from torch import Tensor, nn

from qconvert.errors import QConvertError, first_line
from qconvert.integrations.library import Library, some
from qconvert.integrations.tensor_loader import TensorLoader
from qconvert.nn.matching import Binding, Match
from qconvert.nn.modules import pack, packed_of, share, unpack, unpack_all
from qconvert.readers.checkpoint import QuantizedCheckpoint
from qconvert.runtime.device import open_device
from qconvert.runtime.scheduler import Scheduler

_CPU = torch.device("cpu")
_LIBRARIES = {
    ("transformers.modeling_utils", "PreTrainedModel"): ("transformers_models", "Transformers"),
    ("diffusers.models.modeling_utils", "ModelMixin"): ("diffusers_models", "Diffusers"),
}
"""Each library's base class for models, and our `Library` subclass for it, which is imported only when needed."""


def library_of(model: nn.Module) -> Library:
    for (module, base), (own_module, name) in _LIBRARIES.items():
        if (imported := sys.modules.get(module)) and isinstance(model, getattr(imported, base)):
            kind: type[Library] = getattr(import_module(f"qconvert.integrations.{own_module}"), name)
            return kind(model)
    return Library(model)


def fill(model: nn.Module, converted: QuantizedCheckpoint, device: str | torch.device | int | None) -> None:
    target, library = None if device is None else _usable(device), library_of(model)
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise QConvertError(f"{path or 'The model'} is TorchScript, whose layers cannot be changed.")
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            raise QConvertError(
                f"{path or 'The model'} is offloaded. Load the model first, and dispatch it afterwards."
            )
    found = library.match(converted.entries)
    _require_complete(found, library, converted)
    buffers = list(unsaved_buffers(model, found))

    def read(binding: Binding) -> dict[str, Tensor]:
        return loader.read(binding, target or (_CPU if binding.slot.device.type == "meta" else binding.slot.device))

    def size(binding: Binding) -> int:
        return sum(part.nbytes for entry in binding.source.entries for part in converted.parts[entry.name].values())

    loader = TensorLoader(converted)
    with Scheduler(0, None) as scheduler:
        tensors = scheduler.start(read, found.bindings, size, 8 if target and target.type == "cuda" else 2)()
    loader.wait()

    for binding, held in zip(found.bindings, tensors, strict=True):
        install(binding, held)
    for module, name, buffer in buffers:
        module._buffers[name] = buffer
    if target:
        nn.Module.to(model, target)
    mark(model)


def install(binding: Binding, tensors: Mapping[str, Tensor]) -> None:
    first = binding.slot
    if binding.packed:
        pack(first.module, first.attribute, binding.packed, tensors)
        for slot in binding.tied:
            share(slot.module, slot.attribute, first.module, first.attribute)
        return
    tensor, old = tensors[first.attribute], getattr(first.module, first.attribute)
    parameter = nn.Parameter(tensor, old.requires_grad)
    for slot in (first, *binding.tied):
        if slot.is_buffer:
            slot.module._buffers[slot.attribute] = tensor
        elif slot.attribute in packed_of(slot.module):
            unpack(slot.module, slot.attribute, parameter)
        else:
            setattr(slot.module, slot.attribute, parameter)


def mark(model: nn.Module) -> None:
    """Inner models too, since each can be saved by itself."""
    for module in model.modules():
        if any(map(packed_of, module.modules())):
            library_of(module).mark()


def to_float(model: nn.Module) -> None:
    unpack_all(model)
    for module in model.modules():
        library_of(module).unmark()


def _usable(device: str | torch.device | int) -> torch.device:
    if str(device).startswith(("auto", "cuda")) or isinstance(device, int):
        return open_device(f"cuda:{device}" if isinstance(device, int) else device).torch
    try:
        usable = torch.empty(0, device=device).device
    except Exception as error:  # each backend has its own way to be absent
        raise QConvertError(f"There is no device '{device}': {first_line(error)}") from None
    if usable.type == "meta":
        raise QConvertError("The meta device cannot hold weights. Give another, such as cpu or cuda.")
    return usable


def _require_complete(found: Match, library: Library, converted: QuantizedCheckpoint) -> None:
    # Like torch, do without a batch norm's counter, which older checkpoints lack.
    absent = [slot for slot in found.missing if slot.attribute != "num_batches_tracked"]
    missing, extra = library.unexcused([slot.name for slot in absent], found.extra)
    missing |= {slot.name for slot in absent if slot.device.type == "meta" and not slot.is_buffer}
    faults = [f"it lacks {some(missing)}"] if missing else []
    faults += [f"the model has no place for {some(extra)}"] if extra else []
    if faults:
        raise QConvertError(f"{converted.path} does not fit {type(library.model).__name__}: {'; '.join(faults)}.")


def unsaved_buffers(model: nn.Module, found: Match) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Values for buffers on the meta device that no checkpoint holds, such as rotary frequencies."""
    filled = {(slot.module, slot.attribute) for binding in found.bindings for slot in (binding.slot, *binding.tied)}
    libraries: dict[str, Library] = {}
    for path, module in model.named_modules():
        own = library_of(module)
        libraries[path] = libraries.get(path.rpartition(".")[0], own) if type(own) is Library else own
        stored = {name for packed in packed_of(module).values() for name in packed.names}
        blank = {n: b for n, b in module.named_buffers(recurse=False, remove_duplicate=False) if b.is_meta}
        names = [name for name in blank if (module, name) not in filled and name not in stored]
        values = libraries[path].rebuilt_buffers(module) if names else {}
        for name in names:
            if name == "num_batches_tracked":
                values[name] = torch.zeros_like(blank[name], device=_CPU)
            if name not in values:
                raise QConvertError(
                    f"The buffer {f'{path}.' if path else ''}{name} is on the meta device, and checkpoints do not hold "
                    "it. Build the model under accelerate.init_empty_weights(), which leaves buffers real."
                )
            yield module, name, values[name]
