"""Seeing a checkpoint that another tool quantized as the ordinary one that it stands for. Free of torch."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint.entry import TRANSPOSED
from qconvert.checkpoint.source import Checkpoint
from qconvert.containers.dtypes import DTYPE_BITS, DTYPE_NAMES, FLOAT_DTYPES
from qconvert.containers.files import read_json
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.layouts.third_party import IMPORTERS, Importer, TensorStore
from qconvert.models.architectures import CONV1D_MODULES, architecture_of

_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
_CONFIG_FILES = {"quantization_config.json": None, "quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where tools put their config if it is not in config.json, and the method that the file implies."""
THIRD_PARTY_CONFIG_FILES = (*_CONFIG_FILES, "quanto_qmap.json", "quantization_map.json")
_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scales", "scale_weight")


class UnreadableError(QConvertError):
    """The checkpoint is quantized in a way that qconvert does not know."""


def detect_third_party(checkpoint: Checkpoint) -> tuple[Importer, Checkpoint] | None:
    """The tool that quantized a checkpoint, and the checkpoint with QuantizedTensor tensors. None if it is an
    ordinary one."""
    settings = _settings(checkpoint)
    if (importer := _importer(checkpoint, settings)) is None:
        return None
    store = TensorStore(checkpoint, settings)
    try:
        found = list(importer.find(store))
        if stray := _looks_quantized(store.tensors):
            raise ValueError(f"{stray} is part of no weight that is known here")
        plain = FLOAT_DTYPES + ("F8_E4M3", "F8_E5M2") * importer.has_plain_fp8
        if bare := next((n for n, t in store.tensors.items() if n.endswith("weight") and t.dtype not in plain), None):
            raise ValueError(f"{bare} is {store.tensors[bare].dtype}, and has no scales")
        if not found:
            raise ValueError("none of its tensors is quantized as its config says")
        if twice := next((tensor.name for tensor in found if tensor.name in store.tensors), None):
            raise ValueError(f"it holds {twice} both quantized and not")
    # A config of someone else's may hold a value of any type, anywhere.
    except (ValueError, TypeError, AttributeError, KeyError, re.error) as error:
        why = error if isinstance(error, ValueError) else f"its config is malformed ({error!r})"
        message = f"{checkpoint.path} is a {importer.name} checkpoint that qconvert cannot read: {why}."
        raise UnreadableError(message) from None

    config = checkpoint.config or {}
    dtype = _model_dtype(store.tensors, config)
    conv1d = importer.transposes_conv1d and architecture_of(config).conv1d
    tensors = {**store.tensors, **{tensor.name: _settled(tensor, dtype, conv1d) for tensor in found}}
    ordinary = with_tensors(checkpoint, tensors, THIRD_PARTY_CONFIG_FILES)
    shards = (
        replace(h, metadata={k: v for k, v in h.metadata.items() if k != importer.metadata_key})
        for h in ordinary.shards
    )
    return importer, replace(ordinary, shards=tuple(shards))


def with_tensors(checkpoint: Checkpoint, tensors: Mapping[str, TensorLocation], dropped: Collection[str]) -> Checkpoint:
    """A quantized checkpoint with these tensors for its own, and without the config and files that described those."""
    # A shard of torch.save may have some tensors in a second, temporary file.
    homes = {tensor.file: header.file for header in checkpoint.shards for tensor in header.tensors.values()}
    held: dict[Path, dict[str, TensorLocation]] = {header.file: {} for header in checkpoint.shards}
    for name, tensor in sorted(tensors.items()):
        held[homes.get(tensor.file, tensor.file)][name] = tensor
    shards = (replace(header, tensors=held[header.file]) for header in checkpoint.shards)
    return replace(
        checkpoint,
        shards=tuple(shards),
        config=checkpoint.config and unquantized(checkpoint.config),
        side_files=tuple(name for name in checkpoint.side_files if name not in dropped),
    )


def unquantized(config: Json) -> Json:
    """A config.json without what it says of quantization."""
    plain = {key: value for key, value in config.items() if key not in _CONFIG_KEYS}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = unquantized(text)
    return plain


def _settings(checkpoint: Checkpoint) -> Json:
    config = checkpoint.config or {}
    for scope in (config, config.get("text_config")):
        if isinstance(scope, dict) and (settings := next(filter(None, map(scope.get, _CONFIG_KEYS)), None)):
            return settings if isinstance(settings, dict) else {"quant_method": settings}
    folder = checkpoint.path if checkpoint.is_folder else checkpoint.path.parent
    for name, method in _CONFIG_FILES.items():
        if (folder / name).is_file() and _looks_quantized(checkpoint.tensors):
            return {"quant_method": method} | read_json(folder / name)
    return {}


def _importer(checkpoint: Checkpoint, settings: Json) -> Importer | None:
    stray, method = _looks_quantized(checkpoint.tensors), settings.get("quant_method")
    names, metadata = "\n".join(checkpoint.tensors), checkpoint.shards[0].metadata
    for importer in IMPORTERS:
        marked = importer.metadata_key in metadata or re.search(rf"(^|\.)({importer.mark})$", names, re.MULTILINE)
        if method in importer.methods if method else marked:
            return importer
    if settings or stray:
        what = f"its quant_method is '{method}'" if method else f"{stray or 'its config'} is of no known format"
        known = ", ".join(importer.name for importer in IMPORTERS)
        raise UnreadableError(f"{checkpoint.path} is quantized, but {what}. qconvert reads: {known}.")
    return None


def _looks_quantized(tensors: Mapping[str, TensorLocation]) -> str | None:
    """A tensor that would be taken for an ordinary one, and is not."""
    marks = "|".join(importer.mark for importer in IMPORTERS)
    marked = re.compile(rf"(^|\.)({marks}|\w+_scale_inv|qzeros|weight\._\w+)$|\.quant_state\.")
    for name, tensor in tensors.items():
        stem = name.removesuffix("weight")
        scaled = any(other in tensors for other in (f"{name}_scale", *(stem + s for s in _SCALES if stem != name)))
        if marked.search(name) or DTYPE_BITS[tensor.dtype] < 8 or (scaled and tensor.dtype not in FLOAT_DTYPES):
            return f"{name} ({tensor.dtype})"
    return None


def _model_dtype(tensors: Mapping[str, TensorLocation], config: Json) -> str:
    """That of most of the float values, or else the config's."""
    counts: Counter[str] = Counter()
    for tensor in tensors.values():
        if tensor.dtype in FLOAT_DTYPES:
            counts[tensor.dtype] += tensor.size
    stated = DTYPE_NAMES.get(str(config.get("dtype") or config.get("torch_dtype")), "F32")
    return max(counts, key=counts.__getitem__, default=stated)


def _settled(tensor: QuantizedTensor, dtype: str, conv1d: bool) -> QuantizedTensor:
    if conv1d and re.search(rf"(^|\.)({CONV1D_MODULES})\.weight$", tensor.name):
        tensor = replace(tensor, shape=tensor.shape[::-1], view=TRANSPOSED)
    return replace(tensor, dtype=dtype)
