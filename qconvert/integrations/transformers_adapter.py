"""Loading through transformers' own `from_pretrained`.

transformers builds the model, places and offloads its tensors, and reports on what is left over. The tensors come from
our reader, through one weight converter that claims all that the model can use.
"""

import re
from typing import Any, Self

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.integrations.accelerate import get_device

from qconvert.errors import QConvertError
from qconvert.integrations.load_into import mark
from qconvert.integrations.tensor_loader import TensorLoader
from qconvert.integrations.transformers_models import Transformers
from qconvert.nn.matching import Binding
from qconvert.nn.modules import pack
from qconvert.readers.checkpoint import QuantizedCheckpoint

_PATTERN = "qconvert"


class _Unused(ConversionOps):  # type: ignore[misc]
    def convert(self, input_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return input_dict


class TransformersLoaderAdapter(WeightConverter):  # type: ignore[misc]
    def __init__(self, model: Any, converted: QuantizedCheckpoint, device_map: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise QConvertError("Quantized layers cannot be cut for tensor parallelism. Spread them with device_map.")
        super().__init__(_PATTERN, _PATTERN, [_Unused()])
        self.device_map, self._loader, self._library = device_map, TensorLoader(converted), Transformers(model)
        _keep_in_float32(model)
        self._targets: dict[str, str] = {}
        self._bindings: dict[str, list[Binding]] = {}
        for binding in self._library.match(converted.entries).bindings:
            _prepare(model, binding)
            stored = [part.name for entry in binding.source.entries for part in entry.parts.values()]
            # One stored tensor may feed several entries, which are then read together.
            target = self._targets.get(stored[0]) or binding.slot.beside(_first_attribute(binding))
            self._targets |= dict.fromkeys(stored, target)
            self._bindings.setdefault(target, []).append(binding)
            for slot in binding.tied:  # a second copy in the checkpoint is not left over
                self._targets |= dict.fromkeys(_stored_names(converted, slot.name), target)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self._targets[source_key], _PATTERN) if source_key in self._targets else (source_key, None)

    def add_tensor(self, *args: Any, **kwargs: Any) -> None:
        """transformers offers its own, unchecked, reading of the tensor."""

    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        named, ties = {}, self._library.model.all_tied_weights_keys
        for binding in self._bindings[layer_name]:
            first = binding.slot
            on_disk = any(get_device(self.device_map, slot.name) == "disk" for slot in (first, *binding.tied))
            for attribute, tensor in self._loader.read(binding, self._device(first.name)).items():
                named[first.beside(attribute)] = tensor
                for slot in binding.tied:
                    name = slot.name + attribute.removeprefix(first.attribute)
                    if on_disk:  # the index of offloaded tensors knows no ties
                        ties.pop(name, None)
                    if name not in ties:
                        named[name] = tensor.to(self._device(slot.name))
        return named

    def _device(self, name: str) -> torch.device:
        return torch.device(get_device(self.device_map, name, valid_torch_device=True))

    def finish(self) -> None:
        self._loader.wait()
        self._library.model._weight_conversions = list(self._library.conversions)
        mark(self._library.model)


def _prepare(model: Any, binding: Binding) -> None:
    """Swap in quantized layers with blank tensors, and list the parameters that transformers is to tie."""
    ties, first = model.all_tied_weights_keys, binding.slot
    for slot in (first, *binding.tied):
        ties.pop(slot.name, None)
        if binding.packed:
            packed = binding.packed.renamed(first.attribute, slot.attribute)
            pack(slot.module, slot.attribute, packed, packed.blanks())
    for attribute in [piece.names[0] for piece in binding.packed.pieces] if binding.packed else [first.attribute]:
        suffix = attribute.removeprefix(first.attribute)
        ties |= {slot.name + suffix: first.name + suffix for slot in binding.tied if not slot.is_buffer}


def _first_attribute(binding: Binding) -> str:
    return binding.packed.names[0] if binding.packed else binding.slot.attribute


def _stored_names(converted: QuantizedCheckpoint, name: str) -> list[str]:
    return [part.name for part in converted.parts.get(name, {}).values()]


def _keep_in_float32(model: Any) -> None:
    """Tensors are read in the dtype that the blank model gives them, so its exceptions are applied first."""
    for pattern, dtype in model._get_dtype_plan(model.config.dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name) and tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
