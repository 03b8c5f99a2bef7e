"""Loading diffusers models. qconvert reads the tensors, and diffusers places and offloads them."""

import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.quantizers.auto import AUTO_QUANTIZER_MAPPING, DiffusersAutoQuantizer
from torch import Tensor

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.checkpoint.folder import index_bytes
from qconvert.checkpoint.source import CONFIG
from qconvert.containers.files import json_bytes
from qconvert.containers.safetensors import TensorSpec, build_header
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.integrations.library import Library, require_no_missing_keys
from qconvert.integrations.load_into import install
from qconvert.integrations.quantizers import loading_from
from qconvert.integrations.tensor_loader import TensorLoader
from qconvert.nn.matching import Source
from qconvert.readers.quantized import QuantizedCheckpoint


class Diffusers(Library):
    model: Any

    def sources(self, entries: Mapping[str, ManifestEntry]) -> dict[str, Source]:
        sources = super().sources(entries)
        self.model._fix_state_dict_keys_on_load(sources)
        return sources

    def filter_ignored_keys(self, missing: Collection[str], unexpected: Collection[str]) -> tuple[set[str], set[str]]:
        patterns = self.model._keys_to_ignore_on_load_unexpected or ()
        return set(missing), {name for name in unexpected if not any(re.search(pattern, name) for pattern in patterns)}

    def mark_quantized(self) -> None:
        self.model.hf_quantizer = DiffusersAutoQuantizer.from_config({"quant_method": "qconvert"})

    def unmark_quantized(self) -> None:
        if isinstance(vars(self.model).get("hf_quantizer"), AUTO_QUANTIZER_MAPPING["qconvert"]):
            del self.model.hf_quantizer
            vars(self.model).pop("quantization_method", None)
            config = {k: v for k, v in self.model.config.items() if k != "quantization_config"}
            self.model._internal_dict = type(self.model.config)(config)


class DiffusersLoaderAdapter:
    """Installs empty quantized layers in a meta-device model, then supplies the state dict of each shard."""

    def __init__(self, model: Any, checkpoint: QuantizedCheckpoint, keep_in_float32: Collection[str]) -> None:
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and not set(name.split(".")).isdisjoint(keep_in_float32):
                tensor.data = tensor.data.float()
        matched = Diffusers(model).match(checkpoint.model_entries)
        for binding in matched.bindings:
            if binding.packed:
                install(binding, binding.packed.meta_tensors())
        self._bindings, self._loader = matched.bindings, TensorLoader(checkpoint)
        self._sharded = len(checkpoint.headers) > 1
        missing = {slot.name for slot in matched.missing}
        self.keys = [name for name in model.state_dict() if name not in missing] + matched.extra

    def shard(self, stored: Collection[str]) -> dict[str, Tensor]:
        """The state dict to load in place of the shard that holds the tensors named in `stored`."""
        state_dict = {}
        for binding in self._bindings:
            if self._sharded and not any(part.name in stored for part in binding.source.entries[0].parts.values()):
                continue
            for attribute, tensor in self._loader.read(binding, torch.device("cpu")).items():
                for slot in (binding.slot, *binding.tied):
                    local_name = slot.attribute + attribute.removeprefix(binding.slot.attribute)
                    if binding.packed and local_name in slot.module._buffers:  # diffusers would cast the scales
                        slot.module._buffers[local_name] = tensor
                    else:
                        state_dict[slot.beside(local_name)] = tensor
        return state_dict


def from_pretrained(checkpoint: QuantizedCheckpoint, config: Json, options: dict[str, Any]) -> Any:
    name = str(config["_class_name"])
    if not hasattr(diffusers, name):
        raise QConvertError(
            f"{checkpoint.path} holds a {name}, which diffusers {diffusers.__version__} lacks. "
            "Build it and use load_into."
        )
    return_info = options.pop("output_loading_info", False)
    # diffusers reads the config only from a folder. A temporary one selects our quantizer, whatever the layout.
    with tempfile.TemporaryDirectory(prefix="qconvert-") as scratch, loading_from(checkpoint):
        folder, shards = Path(scratch), {}
        (folder / CONFIG).write_bytes(json_bytes(config | {"quantization_config": {"quant_method": "qconvert"}}))
        for number, header in enumerate(checkpoint.headers):
            # The quantizer reads the real shard, so this one needs only its names.
            shards[file := Path(f"{number}.safetensors")] = [TensorSpec(key, "U8", (0,)) for key in header.tensors]
            (folder / file).write_bytes(build_header(file, shards[file], {"format": "pt"})[0])
        (folder / diffusers.utils.SAFE_WEIGHTS_INDEX_NAME).write_bytes(index_bytes(shards))
        model, info = getattr(diffusers, name).from_pretrained(scratch, output_loading_info=True, **options)
    require_no_missing_keys(checkpoint, model, info["missing_keys"])
    model.register_to_config(_name_or_path=str(checkpoint.path))
    return (model, info) if return_info else model
