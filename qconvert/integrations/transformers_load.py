"""`qconvert.from_pretrained` for transformers: choosing the class, and opening any layout with our quantizer."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from qconvert.checkpoint.folder import USUAL_ENTRIES
from qconvert.errors import QConvertError, first_line
from qconvert.integrations.library import require_whole
from qconvert.integrations.quantizers import loading_from
from qconvert.readers.checkpoint import QuantizedCheckpoint
from qconvert.weights.quantized import TORCH_DTYPES


def from_pretrained(converted: QuantizedCheckpoint, folder: Path, options: dict[str, Any]) -> Any:
    own = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
    trust = options.pop("trust_remote_code", False)
    if (config := options.pop("config", None)) is None or isinstance(config, str | Path):
        try:
            config, options = transformers.AutoConfig.from_pretrained(
                config or folder, return_unused_kwargs=True, trust_remote_code=trust, **options
            )
        except (OSError, ValueError) as error:
            raise QConvertError(f"transformers cannot open the config of {folder}: {first_line(error)}") from error
        options.pop("name_or_path", None)
    kind = _model_class(config, folder, trust)
    return load_model(converted, kind, config, trust_remote_code=trust, **own, **options)


def load_model(converted: QuantizedCheckpoint, kind: Any, config: Any, **options: Any) -> Any:
    """`kind.from_pretrained` for a file or folder of any layout, which must hold all of the model."""
    config = copy.deepcopy(config)
    config.quantization_config = {"quant_method": "qconvert"}
    if config.dtype is None:  # or transformers might take a scale's dtype for the model's
        config.dtype = next(TORCH_DTYPES[entry.source.dtype] for entry in converted.entries.values() if entry.qspec)
    wants_info = options.pop("output_loading_info", False)
    usual = any((converted.path / name).is_file() for name in USUAL_ENTRIES)  # and no variant, such as fp16
    with loading_from(converted):
        if usual and not _has_adapter(converted):
            model, info = kind.from_pretrained(str(converted.path), config=config, output_loading_info=True, **options)
        else:
            model, info = _by_names_alone(converted, kind, config, options)
    require_whole(converted, model, info["missing_keys"])
    return (model, info) if wants_info else model


def _has_adapter(converted: QuantizedCheckpoint) -> bool:
    """Whether low-rank pairs lie beside the weights as LoRA, which transformers would apply a second time."""
    return not converted.layout.holds_extras and any(r.qspec and r.qspec.rank for r in converted.entries.values())


def _by_names_alone(converted: QuantizedCheckpoint, kind: Any, config: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """Without showing transformers the files."""
    folder = converted.path if converted.path.is_dir() else converted.path.parent
    if (folder / transformers.utils.GENERATION_CONFIG_NAME).is_file():
        options.setdefault("generation_config", transformers.GenerationConfig.from_pretrained(folder))
    names = dict.fromkeys((name for header in converted.headers for name in header.tensors), torch.empty(0))
    model, info = kind.from_pretrained(None, config=config, state_dict=names, output_loading_info=True, **options)
    model.name_or_path = model.config.name_or_path = str(converted.path)
    return model, info


def _model_class(config: Any, folder: Path, trust: bool) -> Any:
    name = next(iter(config.architectures or ()), None)
    shipped = [key for key, code in getattr(config, "auto_map", {}).items() if str(code).endswith(f".{name}")]
    if shipped and trust:
        return getattr(transformers, shipped[0])
    if name is None:
        return transformers.AutoModel
    if not hasattr(transformers, name):
        hint = "Pass trust_remote_code=True to run the folder's code" if shipped else "Build it, and use load_into"
        raise QConvertError(f"{folder} holds a {name}, which transformers {transformers.__version__} lacks. {hint}.")
    return getattr(transformers, name)
