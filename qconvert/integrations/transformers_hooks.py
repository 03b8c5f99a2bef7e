"""Loading through transformers' own `from_pretrained`.

transformers builds the model, places and offloads its tensors, and reports missing and unexpected keys. qconvert reads
the tensors, through a single `WeightConverter` that matches every checkpoint tensor that the model uses.
"""

import re
from typing import Any, Self

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.integrations.accelerate import get_device

from qconvert.errors import QConvertError
from qconvert.integrations.load_into import mark_quantized
from qconvert.integrations.tensor_loader import TensorLoader
from qconvert.integrations.transformers_models import Transformers
from qconvert.nn.matching import Binding
from qconvert.nn.modules import pack, put_float_parameter_first
from qconvert.readers.quantized import QuantizedCheckpoint

_PATTERN = "qconvert"


class _Identity(ConversionOps):  # type: ignore[misc]
    def convert(self, input_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return input_dict


class TransformersLoaderAdapter(WeightConverter):  # type: ignore[misc]
    def __init__(self, model: Any, checkpoint: QuantizedCheckpoint, device_map: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise QConvertError("Quantized layers do not support tensor parallelism. Use device_map instead.")
        super().__init__(_PATTERN, _PATTERN, [_Identity()])
        self.device_map, self._loader, self._library = device_map, TensorLoader(checkpoint), Transformers(model)
        _keep_in_float32(model)
        self._targets: dict[str, str] = {}
        self._bindings: dict[str, list[Binding]] = {}
        for binding in self._library.match(checkpoint.model_entries).bindings:
            _install_empty(model, binding)
            stored = [part.name for entry in binding.source.entries for part in entry.parts.values()]
            # One stored tensor may fill several parameters, which are then loaded together.
            target = self._targets.get(stored[0]) or binding.slot.beside(_first_attribute(binding))
            self._targets |= dict.fromkeys(stored, target)
            self._bindings.setdefault(target, []).append(binding)
            for slot in binding.tied:  # a stored copy of a tied weight is not an unexpected key
                self._targets |= dict.fromkeys(_stored_names(checkpoint, slot.name), target)
        if any_target := next(iter(self._bindings), None):  # nor is a scale that only a server uses
            self._targets |= {name: any_target for name, entry in checkpoint.entries.items() if entry.is_runtime_scale}

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self._targets[source_key], _PATTERN) if source_key in self._targets else (source_key, None)

    def add_tensor(self, *args: Any, **kwargs: Any) -> None:
        """Ignore the tensor that transformers offers: `convert` reads it and verifies its checksum."""

    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        state_dict, ties = {}, self._library.model.all_tied_weights_keys
        for binding in self._bindings[layer_name]:
            first = binding.slot
            on_disk = any(get_device(self.device_map, slot.name) == "disk" for slot in (first, *binding.tied))
            for attribute, tensor in self._loader.read(binding, self._device(first.name)).items():
                state_dict[first.beside(attribute)] = tensor
                for slot in binding.tied:
                    name = slot.name + attribute.removeprefix(first.attribute)
                    if on_disk:  # the disk offload index does not support tied weights
                        ties.pop(name, None)
                    if name not in ties:
                        state_dict[name] = tensor.to(self._device(slot.name))
        return state_dict

    def _device(self, name: str) -> torch.device:
        return torch.device(get_device(self.device_map, name, valid_torch_device=True))

    def finish(self) -> None:
        self._loader.wait()
        self._library.model._weight_conversions = list(self._library.conversions)
        mark_quantized(self._library.model)
        put_float_parameter_first(self._library.model)


def _install_empty(model: Any, binding: Binding) -> None:
    """Install quantized layers with meta tensors, and update the list of parameters that transformers will tie."""
    ties, first = model.all_tied_weights_keys, binding.slot
    for slot in (first, *binding.tied):
        ties.pop(slot.name, None)
        if binding.packed:
            packed = binding.packed.renamed(first.attribute, slot.attribute)
            pack(slot.module, slot.attribute, packed, packed.meta_tensors())
    for attribute in [piece.names[0] for piece in binding.packed.pieces] if binding.packed else [first.attribute]:
        suffix = attribute.removeprefix(first.attribute)
        ties |= {slot.name + suffix: first.name + suffix for slot in binding.tied if not slot.is_buffer}


def _first_attribute(binding: Binding) -> str:
    return binding.packed.names[0] if binding.packed else binding.slot.attribute


def _stored_names(checkpoint: QuantizedCheckpoint, name: str) -> list[str]:
    return [part.name for part in checkpoint.parts.get(name, {}).values()]


def _keep_in_float32(model: Any) -> None:
    """Apply `_keep_in_fp32_modules` to the empty model, because tensors are read in the dtypes that it has."""
    for pattern, dtype in model._get_dtype_plan(model.config.dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name) and tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
