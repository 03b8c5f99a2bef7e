"""`qconvert.from_pretrained` for transformers: picks the model class and loads any layout with our quantizer."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers

from qconvert.checkpoint.folder import STANDARD_WEIGHT_FILES
from qconvert.errors import QConvertError, first_line
from qconvert.integrations.library import require_no_missing_keys
from qconvert.integrations.quantizers import loading_from
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.weights.quantized import TORCH_DTYPES


def from_pretrained(
    checkpoint: QuantizedCheckpoint, folder: Path, options: dict[str, Any], provided: Collection[str] | None = None
) -> Any:
    dtype_options = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
    trust_remote_code = options.pop("trust_remote_code", False)
    if (config := options.pop("config", None)) is None or isinstance(config, str | Path):
        try:
            config, options = transformers.AutoConfig.from_pretrained(
                config or folder, return_unused_kwargs=True, trust_remote_code=trust_remote_code, **options
            )
        except (OSError, ValueError) as error:
            raise QConvertError(f"transformers cannot open the config of {folder}: {first_line(error)}") from error
        options.pop("name_or_path", None)
    cls = _model_class(config, folder, trust_remote_code)
    return load_model(
        checkpoint, cls, config, provided, trust_remote_code=trust_remote_code, **dtype_options, **options
    )


def load_model(
    checkpoint: QuantizedCheckpoint, cls: Any, config: Any, provided: Collection[str] | None = None, **options: Any
) -> Any:
    """`cls.from_pretrained` for a file or folder in any layout. Missing weights are an error.

    `provided` names the tensors of an adapter that the caller adds. Those may be missing, and an adapter in the
    checkpoint's own folder is then not applied.
    """
    config = copy.deepcopy(config)
    config.quantization_config = {"quant_method": "qconvert"}
    if config.dtype is None:  # otherwise transformers might infer the model's dtype from a scale
        config.dtype = next(TORCH_DTYPES[entry.source.dtype] for entry in checkpoint.entries.values() if entry.qspec)
    return_info = options.pop("output_loading_info", False)
    standard_names = any(
        (checkpoint.path / name).is_file() for name in STANDARD_WEIGHT_FILES
    )  # not a variant such as fp16
    with loading_from(checkpoint):
        if standard_names and not _has_adapter(checkpoint) and provided is None:
            model, info = cls.from_pretrained(str(checkpoint.path), config=config, output_loading_info=True, **options)
        else:
            model, info = _load_without_files(checkpoint, cls, config, options)
    require_no_missing_keys(checkpoint, model, {*info["missing_keys"]} - {*(provided or ())})
    return (model, info) if return_info else model


def _has_adapter(checkpoint: QuantizedCheckpoint) -> bool:
    """Whether low-rank corrections are stored as a LoRA adapter, which transformers would apply a second time."""
    return not checkpoint.layout.stores_transforms and any(
        e.qspec and e.qspec.rank for e in checkpoint.entries.values()
    )


def _load_without_files(
    checkpoint: QuantizedCheckpoint, cls: Any, config: Any, options: dict[str, Any]
) -> tuple[Any, Any]:
    """Give transformers a state dict of placeholders instead of a path. Our quantizer still reads the real files."""
    folder = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
    if (folder / transformers.utils.GENERATION_CONFIG_NAME).is_file():
        options.setdefault("generation_config", transformers.GenerationConfig.from_pretrained(folder))
    names = dict.fromkeys((name for header in checkpoint.headers for name in header.tensors), torch.empty(0))
    model, info = cls.from_pretrained(None, config=config, state_dict=names, output_loading_info=True, **options)
    model.name_or_path = model.config.name_or_path = str(checkpoint.path)
    return model, info


def _model_class(config: Any, folder: Path, trust_remote_code: bool) -> Any:
    name = next(iter(config.architectures or ()), None)
    remote_classes = [key for key, code in getattr(config, "auto_map", {}).items() if str(code).endswith(f".{name}")]
    if remote_classes and trust_remote_code:
        return getattr(transformers, remote_classes[0])
    if name is None:
        return transformers.AutoModel
    if not hasattr(transformers, name):
        hint = "Pass trust_remote_code=True to run its code" if remote_classes else "Build it and use load_into"
        raise QConvertError(f"{folder} holds a {name}, which transformers {transformers.__version__} lacks. {hint}.")
    return getattr(transformers, name)
