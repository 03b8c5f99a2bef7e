"""`qconvert.from_pretrained` for transformers: choosing the class, and opening any layout with our quantizer."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from qconvert.converted import Converted
from qconvert.errors import QConvertError, first_line
from qconvert.integrations.library import some
from qconvert.integrations.quantizers import loading_from
from qconvert.weight import TORCH_DTYPES


def from_pretrained(converted: Converted, folder: Path, options: dict[str, Any]) -> Any:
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


def load_model(converted: Converted, kind: Any, config: Any, **options: Any) -> Any:
    """`kind.from_pretrained` for a file or folder of any layout, which must hold all of the model."""
    config = copy.deepcopy(config)
    config.quantization_config = {"quant_method": "qconvert"}
    if config.dtype is None:  # or transformers might take a scale's dtype for the model's
        config.dtype = next(TORCH_DTYPES[record.source.dtype] for record in converted.records.values() if record.form)
    wants_info, folder = options.pop("output_loading_info", False), None
    if converted.path.is_dir():
        folder = str(converted.path)
    else:  # transformers opens no lone file, and needs only its names
        options["state_dict"] = dict.fromkeys(converted.headers[0].tensors, torch.empty(0))
    with loading_from(converted):
        model, info = kind.from_pretrained(folder, config=config, output_loading_info=True, **options)
    if missing := info["missing_keys"]:
        raise QConvertError(f"{converted.path} does not fit {type(model).__name__}: it lacks {some(missing)}.")
    return (model, info) if wants_info else model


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
