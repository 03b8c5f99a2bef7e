"""Loading a checkpoint into an existing model. All tensors are checked and read before the model is changed."""

import sys
from collections.abc import Iterator, Mapping
from importlib import import_module

import torch
from torch import Tensor, nn

from qconvert.errors import QConvertError, first_line
from qconvert.execution.device import open_device
from qconvert.execution.scheduler import Scheduler
from qconvert.integrations.library import Library, format_names
from qconvert.integrations.tensor_loader import TensorLoader
from qconvert.nn.matching import Binding, Match
from qconvert.nn.modules import pack, packed_of, share, unpack, unpack_all
from qconvert.readers.quantized import QuantizedCheckpoint

_CPU = torch.device("cpu")
_LIBRARIES = {
    ("transformers.modeling_utils", "PreTrainedModel"): ("transformers_models", "Transformers"),
    ("diffusers.models.modeling_utils", "ModelMixin"): ("diffusers_models", "Diffusers"),
}
"""Each library's base class for models, and our `Library` subclass for it, which is imported only when needed."""


def library_of(model: nn.Module) -> Library:
    for (module, base), (our_module, name) in _LIBRARIES.items():
        if (imported := sys.modules.get(module)) and isinstance(model, getattr(imported, base)):
            library_class: type[Library] = getattr(import_module(f"qconvert.integrations.{our_module}"), name)
            return library_class(model)
    return Library(model)


def load_checkpoint_into(
    model: nn.Module, checkpoint: QuantizedCheckpoint, device: str | torch.device | int | None
) -> None:
    target, library = None if device is None else _resolve_device(device), library_of(model)
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise QConvertError(f"{path or 'The model'} is TorchScript, whose layers cannot be changed.")
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            raise QConvertError(
                f"{path or 'The model'} is offloaded. Load the model first, and dispatch it afterwards."
            )
    matched = library.match(checkpoint.model_entries)
    _require_complete(matched, library, checkpoint)
    buffers = list(rebuild_meta_buffers(model, matched))

    def read(binding: Binding) -> dict[str, Tensor]:
        return loader.read(binding, target or (_CPU if binding.slot.device.type == "meta" else binding.slot.device))

    def size(binding: Binding) -> int:
        return sum(part.nbytes for entry in binding.source.entries for part in checkpoint.parts[entry.name].values())

    loader = TensorLoader(checkpoint)
    with Scheduler(0, None) as scheduler:
        tensors = scheduler.start(read, matched.bindings, size, 8 if target and target.type == "cuda" else 2)()
    loader.wait()

    for binding, loaded in zip(matched.bindings, tensors, strict=True):
        install(binding, loaded)
    for module, name, buffer in buffers:
        module._buffers[name] = buffer
    if target:
        nn.Module.to(model, target)
    mark_quantized(model)


def install(binding: Binding, tensors: Mapping[str, Tensor]) -> None:
    """Put the loaded tensors in the binding's module, and in the modules that are tied to it."""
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


def mark_quantized(model: nn.Module) -> None:
    """Mark the model as quantized. Submodels are marked too, because each can be saved on its own."""
    for module in model.modules():
        if any(map(packed_of, module.modules())):
            library_of(module).mark_quantized()


def dequantize_in_place(model: nn.Module) -> None:
    unpack_all(model)
    for module in model.modules():
        library_of(module).unmark_quantized()


def _resolve_device(device: str | torch.device | int) -> torch.device:
    if str(device).startswith(("auto", "cuda")) or isinstance(device, int):
        return open_device(f"cuda:{device}" if isinstance(device, int) else device).torch
    try:
        resolved = torch.empty(0, device=device).device
    except Exception as error:  # each backend raises a different exception when it is unavailable
        raise QConvertError(f"There is no device '{device}': {first_line(error)}") from None
    if resolved.type == "meta":
        raise QConvertError("The meta device cannot hold weights. Choose another device, such as cpu or cuda.")
    return resolved


def _require_complete(matched: Match, library: Library, checkpoint: QuantizedCheckpoint) -> None:
    # Like torch, allow a missing `num_batches_tracked`, which older checkpoints do not have.
    absent = [slot for slot in matched.missing if slot.attribute != "num_batches_tracked"]
    missing, unexpected = library.filter_ignored_keys([slot.name for slot in absent], matched.extra)
    missing |= {slot.name for slot in absent if slot.device.type == "meta" and not slot.is_buffer}
    problems = [f"it lacks {format_names(missing)}"] if missing else []
    problems += [f"the model has no place for {format_names(unexpected)}"] if unexpected else []
    if problems:
        raise QConvertError(f"{checkpoint.path} does not fit {type(library.model).__name__}: {'; '.join(problems)}.")


def rebuild_meta_buffers(model: nn.Module, matched: Match) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Yield (module, name, value) for meta-device buffers that are not in the checkpoint, like rotary frequencies."""
    filled = {(slot.module, slot.attribute) for binding in matched.bindings for slot in (binding.slot, *binding.tied)}
    libraries: dict[str, Library] = {}
    for path, module in model.named_modules():
        library = library_of(module)
        libraries[path] = libraries.get(path.rpartition(".")[0], library) if type(library) is Library else library
        stored = {name for packed in packed_of(module).values() for name in packed.names}
        on_meta = {n: b for n, b in module.named_buffers(recurse=False, remove_duplicate=False) if b.is_meta}
        names = [name for name in on_meta if (module, name) not in filled and name not in stored]
        values = libraries[path].rebuilt_buffers(module) if names else {}
        for name in names:
            if name == "num_batches_tracked":
                values[name] = torch.zeros_like(on_meta[name], device=_CPU)
            if name not in values:
                raise QConvertError(
                    f"The buffer {f'{path}.' if path else ''}{name} is on the meta device, and checkpoints do not hold "
                    "it. Build the model under accelerate.init_empty_weights(), which still allocates buffers."
                )
            yield module, name, values[name]
