"""Detecting third-party quantized checkpoints, and presenting them with their original tensor names and shapes."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint.entry import TRANSPOSED
from qconvert.checkpoint.source import Checkpoint
from qconvert.containers.dtypes import DTYPE_BITS, DTYPE_NAMES, FLOAT_DTYPES
from qconvert.containers.files import read_floats, read_json
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.layouts.third_party import IMPORTERS, Importer, TensorStore
from qconvert.models.architectures import CONV1D_MODULES, architecture_of
from qconvert.models.roles import EXPERT_NUMBER
from qconvert.models.transformers_limits import IMPORT_HINT

_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
_CONFIG_FILES = {"quantization_config.json": None, "quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Quantization config files other than config.json, and the `quant_method` that each implies."""
THIRD_PARTY_CONFIG_FILES = (*_CONFIG_FILES, "quanto_qmap.json", "quantization_map.json")
_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scales", "scale_weight")
_INPUT_SCALES = ("input_scale", "scale_input", "input_global_scale", "activation_scale")


class UnreadableError(QConvertError):
    """The checkpoint is quantized in a format that qconvert cannot read."""


def detect_third_party(checkpoint: Checkpoint) -> tuple[Importer, Checkpoint] | None:
    """The matching importer and the checkpoint with a `QuantizedTensor` for each weight, or None if unquantized."""
    settings = _quantization_config(checkpoint)
    if (importer := _find_importer(checkpoint, settings)) is None:
        return None
    store = TensorStore(checkpoint, settings)
    try:
        found = list(importer.find(store))
        if suspect := _looks_quantized(store.tensors):
            raise ValueError(f"{suspect} does not belong to any recognized weight")
        plain = FLOAT_DTYPES + ("F8_E4M3", "F8_E5M2") * importer.has_plain_fp8
        if bare := next((n for n, t in store.tensors.items() if n.endswith("weight") and t.dtype not in plain), None):
            raise ValueError(f"{bare} is {store.tensors[bare].dtype}, and has no scales")
        if not found:
            raise ValueError("none of its tensors is quantized as its config says")
        if duplicate := next((tensor.name for tensor in found if tensor.name in store.tensors), None):
            raise ValueError(f"it holds {duplicate} both quantized and not")
        _require_no_unknown_parts(found, store.tensors)
    # A third-party config may hold a value of any type, anywhere.
    except (ValueError, TypeError, AttributeError, KeyError, re.error) as error:
        why = error if isinstance(error, ValueError) else f"its config is malformed ({error!r})"
        message = f"{checkpoint.path} is a {importer.name} checkpoint that qconvert cannot read: {why}."
        raise UnreadableError(message) from None

    config = checkpoint.config or {}
    dtype = _model_dtype(store.tensors, config)
    conv1d = importer.transposes_conv1d and architecture_of(config).conv1d
    tensors = {**store.tensors, **{tensor.name: _with_model_dtype_and_shape(tensor, dtype, conv1d) for tensor in found}}
    unpacked = with_tensors(checkpoint, tensors, THIRD_PARTY_CONFIG_FILES)
    shards = (
        replace(h, metadata={k: v for k, v in h.metadata.items() if k != importer.metadata_key})
        for h in unpacked.shards
    )
    scales = store.runtime_scales | _input_scales(found, importer)
    return importer, replace(unpacked, shards=tuple(shards), runtime_scales=scales, has_fp8_kv_cache=_is_fp8(settings))


def _input_scales(found: Collection[QuantizedTensor], importer: Importer) -> dict[str, TensorLocation]:
    parts = (part for tensor in found for key, part in tensor.parts.items() if key in _INPUT_SCALES)
    # quanto stores a scale of 1 in the layers whose inputs it does not quantize.
    return {part.name: part for part in parts if "quanto" not in importer.methods or read_floats(part) != [1]}


def _is_fp8(settings: Json) -> bool:
    """Whether the config describes a KV cache in FP8, which is also what servers assume if it describes none."""
    match settings.get("kv_cache_scheme"):
        case None | {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "tensor" | "attn_head"}:
            return True
    return False


def _require_no_unknown_parts(found: Collection[QuantizedTensor], remaining: Collection[str]) -> None:
    """Any tensor but a bias that is left in a quantized layer may change what the layer computes."""
    owners = {tensor.name.removesuffix(".weight"): tensor.name for tensor in found}
    for name in remaining:
        for separator in re.finditer(r"[._]", name):
            layer, part = name[: separator.start()], name[separator.end() :]
            # The parts of a bare parameter, such as gpt-oss's `down_proj`, follow an underscore.
            belongs = layer in owners and (separator[0] == "." or owners[layer] == layer)
            if belongs and not re.fullmatch(r"\w*bias", part):
                raise ValueError(f"{name} is an unknown part of the quantized weight {owners[layer]}")


def with_tensors(checkpoint: Checkpoint, tensors: Mapping[str, TensorLocation], dropped: Collection[str]) -> Checkpoint:
    """A copy of `checkpoint` with these tensors, and without its quantization config and the `dropped` files."""
    # A shard written by torch.save may have some of its tensors in a second, temporary file.
    shard_files = {tensor.file: header.file for header in checkpoint.shards for tensor in header.tensors.values()}
    by_shard: dict[Path, dict[str, TensorLocation]] = {header.file: {} for header in checkpoint.shards}
    for name, tensor in sorted(tensors.items()):
        by_shard[shard_files.get(tensor.file, tensor.file)][name] = tensor
    shards = (replace(header, tensors=by_shard[header.file]) for header in checkpoint.shards)
    return replace(
        checkpoint,
        shards=tuple(shards),
        config=checkpoint.config and unquantized(checkpoint.config),
        side_files=tuple(name for name in checkpoint.side_files if name not in dropped),
    )


def unquantized(config: Json) -> Json:
    """A config.json without its quantization settings."""
    plain = {key: value for key, value in config.items() if key not in _CONFIG_KEYS}
    plain = {key: value for key, value in plain.items() if (key, value) not in IMPORT_HINT.items()}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = unquantized(text)
    return plain


def _quantization_config(checkpoint: Checkpoint) -> Json:
    config = checkpoint.config or {}
    if isinstance(mlx := config.get("quantization"), dict) and {"bits", "group_size"} <= mlx.keys():
        return {"quant_method": "mlx"} | mlx
    for scope in (config, config.get("text_config")):
        if isinstance(scope, dict) and (settings := next(filter(None, map(scope.get, _CONFIG_KEYS)), None)):
            return settings if isinstance(settings, dict) else {"quant_method": settings}
    folder = checkpoint.path if checkpoint.is_folder else checkpoint.path.parent
    for name, method in _CONFIG_FILES.items():
        if (folder / name).is_file() and _looks_quantized(checkpoint.tensors):
            return {"quant_method": method} | read_json(folder / name)
    return {}


def _find_importer(checkpoint: Checkpoint, settings: Json) -> Importer | None:
    suspect, method = _looks_quantized(checkpoint.tensors), settings.get("quant_method")
    names = "\n".join({EXPERT_NUMBER.sub("0", name) for name in checkpoint.tensors})
    metadata = checkpoint.shards[0].metadata
    for importer in IMPORTERS:
        named = importer.mark and re.search(rf"(^|\.)({importer.mark})$", names, re.MULTILINE)
        marked = named or importer.metadata_key in metadata
        if method in importer.methods if method else marked:
            return importer
    if settings or suspect:
        what = f"its quant_method is '{method}'" if method else f"{suspect or 'its config'} is of no known format"
        known = ", ".join(importer.name for importer in IMPORTERS)
        raise UnreadableError(f"{checkpoint.path} is quantized, but {what}. qconvert reads: {known}.")
    return None


def _looks_quantized(tensors: Mapping[str, TensorLocation]) -> str | None:
    """The name and dtype of the first tensor that appears to be part of a quantized weight, if there is one."""
    marks = "|".join(importer.mark for importer in IMPORTERS if importer.mark)
    marked = re.compile(rf"(^|\.)({marks}|\w+_scale_inv|qzeros|weight\._\w+)$|\.quant_state\.")
    for name, tensor in tensors.items():
        stem = name.removesuffix("weight")
        scaled = tensor.dtype not in FLOAT_DTYPES and (
            f"{name}_scale" in tensors or (stem != name and any(stem + scale in tensors for scale in _SCALES))
        )
        if marked.search(name) or DTYPE_BITS[tensor.dtype] < 8 or scaled:
            return f"{name} ({tensor.dtype})"
    return None


def _model_dtype(tensors: Mapping[str, TensorLocation], config: Json) -> str:
    """The dtype of most of the floating-point values, or the config's dtype if there are none."""
    counts: Counter[str] = Counter()
    for tensor in tensors.values():
        if tensor.dtype in FLOAT_DTYPES:
            counts[tensor.dtype] += tensor.size
    stated = DTYPE_NAMES.get(str(config.get("dtype") or config.get("torch_dtype")), "F32")
    return max(counts, key=counts.__getitem__, default=stated)


def _with_model_dtype_and_shape(tensor: QuantizedTensor, dtype: str, conv1d: bool) -> QuantizedTensor:
    """Give the tensor the model's dtype, and restore the [in, out] shape of a Conv1D weight."""
    if conv1d and re.search(rf"(^|\.)({CONV1D_MODULES})\.weight$", tensor.name):
        tensor = replace(tensor, shape=tensor.shape[::-1], view=TRANSPOSED)
    return replace(tensor, dtype=dtype)
