"""The public loaders: `load_state_dict`, `load_into`, `from_pretrained`, and two functions for their models."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from qconvert.checkpoint.hub import DOWNLOAD_OPTIONS
from qconvert.checkpoint.pipeline import is_pipeline, require_intact_weights
from qconvert.checkpoint.source import CONFIG, PathLike, locate, read_config
from qconvert.containers.dtypes import DTYPE_NAMES
from qconvert.errors import QConvertError, explained_os_errors, require_extra
from qconvert.execution.scheduler import Scheduler
from qconvert.execution.startup import start_device
from qconvert.fields import Json
from qconvert.readers.checkpoint import NotQuantizedError, open_quantized
from qconvert.readers.lora.adapter import Adapter, adapter_folder, needs_peft, open_adapter
from qconvert.readers.lora.folds import foreign_folds
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.readers.source import require_no_base

if TYPE_CHECKING:
    import torch

Model = TypeVar("Model", bound="torch.nn.Module")


def load_state_dict(
    path: PathLike, *, dtype: torch.dtype | None = None, device: str | torch.device = "cpu"
) -> dict[str, torch.Tensor]:
    """Dequantize a checkpoint into ordinary tensors, with the source's names and shapes.

    Float tensors are returned in the source's dtype, or in `dtype`. Raises IntegrityError if a checksum fails or
    a tensor is missing.
    """
    if dtype is not None and (isinstance(dtype, str) or str(dtype).removeprefix("torch.") not in DTYPE_NAMES):
        raise QConvertError(f"dtype must be None or one of torch.{', torch.'.join(DTYPE_NAMES)}, not {dtype!r}.")
    with explained_os_errors():
        checkpoint = open_quantized(path)
        checkpoint.require_intact()
        target = start_device(device)
        from qconvert.readers.tensors import TensorReader

        reader, entries = TensorReader(checkpoint, target), checkpoint.model_entries
        with Scheduler(0, None) as scheduler:
            tensors = scheduler.start(
                lambda e: reader.tensor(e, dtype), entries.values(), lambda e: e.source.nbytes, target.threads
            )()
        target.wait()
        return dict(zip(entries, tensors, strict=True))


def load_into(model: Model, path: PathLike, *, device: str | torch.device | int | None = None) -> Model:
    """Load a quantized checkpoint into a model, which may be on the meta device, and return that model.

    Quantized weights stay quantized, and other tensors are cast to the model's dtypes. Tensors go to `device` if it is
    given, otherwise to their current device, or to the CPU if that is meta. Raises QConvertError, and leaves the model
    unchanged, if a tensor is missing, unexpected, damaged or of the wrong shape.
    """
    inner = unwrapped(model, "load_into")
    from qconvert.integrations.load_into import load_checkpoint_into

    with explained_os_errors():
        checkpoint = open_quantized(path)
        _require_runnable(checkpoint)
        load_checkpoint_into(inner, checkpoint, device)
    return model


def from_pretrained(path: PathLike, *, base: PathLike | None = None, **kwargs: Any) -> Any:
    """Load a quantized checkpoint as a transformers model, a diffusers model or a diffusers pipeline.

    Its weights stay quantized. The keywords, such as `dtype` and `device_map`, go to that library's `from_pretrained`.
    A peft adapter is loaded as a PeftModel, on the quantized base that it records or on `base`.
    """
    download_options = {key: value for key in DOWNLOAD_OPTIONS if (value := kwargs.pop(key, None)) is not None}
    with explained_os_errors():
        location = locate(path, kwargs.pop("subfolder", None) or "", **download_options)
        if adapter := adapter_folder(location):
            download_options.pop("revision", None)
            opened = open_adapter(adapter)
            return _with_adapter(opened, opened.locate_base(base, **download_options), base, kwargs)
        require_no_base(location, base)
        if needs_peft(location):
            return _with_adapter(open_adapter(location), location, None, kwargs)
        if is_pipeline(location):
            require_intact_weights(location)
            require_extra("diffusers", str(location))
            import diffusers

            return diffusers.DiffusionPipeline.from_pretrained(location, **kwargs)
        checkpoint, folder, config = _open_model(location)

    if "_class_name" in config:
        require_extra("diffusers", str(location))
        from qconvert.integrations import diffusers_models

        return diffusers_models.from_pretrained(checkpoint, config, kwargs)
    if "model_type" in config or "config" in kwargs:
        require_extra("transformers", str(location))
        from qconvert.integrations import transformers_load

        return transformers_load.from_pretrained(checkpoint, folder, kwargs)
    raise QConvertError(
        f"{folder} has no {CONFIG} that names a model of transformers or diffusers. Build the model, and use load_into."
    )


def _open_model(path: Path) -> tuple[QuantizedCheckpoint, Path, Json]:
    """A checkpoint that can run, with its folder and its config."""
    checkpoint = open_quantized(path)
    _require_runnable(checkpoint)
    folder = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
    return checkpoint, folder, read_config(folder) or {}


def _with_adapter(adapter: Adapter, path: Path, base: PathLike | None, kwargs: Json) -> Any:
    """`path` is the base's location, and `base` what the user gave for it."""
    try:
        checkpoint, folder, config = _open_model(path)
    except NotQuantizedError:
        raise QConvertError(
            f"{adapter.path} is an adapter, and its base {path} is not quantized. "
            "Pass a quantized one as `base=`, or merge and quantize the two with qconvert.quantize."
        ) from None
    if foreign_folds(adapter, base, path):
        raise QConvertError(
            f"{base} has column scales folded into its layers, so it does not fit an adapter that was trained on "
            f"{adapter.recorded_base}. Quantize the base with --no-balance, or in the native layout."
        )
    if "model_type" not in config:
        raise QConvertError(f"{folder} is not a transformers model. Load it first, and then add the adapter with peft.")
    require_extra("peft", str(adapter.path))
    from qconvert.integrations import peft_load

    return peft_load.from_pretrained(adapter, checkpoint, folder, config, kwargs)


def _require_runnable(checkpoint: QuantizedCheckpoint) -> None:
    checkpoint.require_intact()
    if (layout := checkpoint.layout.name) in ("gguf", "mlx"):
        raise QConvertError(
            f"qconvert's layers do not run the {layout} layout of {checkpoint.path}. "
            "Use qconvert.load_state_dict or `qconvert dequantize` for its weights as floats."
        )


def dequantize_model(model: Model) -> Model:
    """Replace a model's quantized layers with dequantized float layers, in place, and return the model."""
    inner = unwrapped(model, "dequantize_model")
    from qconvert.integrations.load_into import dequantize_in_place

    dequantize_in_place(inner)
    return model


def generate(model: Any, *arguments: Any, **keywords: Any) -> Any:
    """A transformers model's `generate`, made fast on a GPU. The first call is slow, because it compiles the model.

    The cache is static by default. On an NVIDIA GPU, logits processors and stopping criteria may see one extra token.
    """
    require_extra("transformers", "qconvert.generate")
    if not hasattr(model, "generate"):
        raise QConvertError(
            f"The first argument of generate must be a model that generates text, not a {type(model).__name__}."
        )
    from qconvert.integrations import transformers_generate

    return transformers_generate.generate(model, *arguments, **keywords)


def unwrapped(model: object, function: str) -> torch.nn.Module:
    """The model without its `torch.compile` wrapper, which would add a prefix to every parameter name."""
    import torch

    if not isinstance(model, torch.nn.Module):
        raise QConvertError(
            f"The first argument of {function} must be a torch.nn.Module, not a {type(model).__name__}."
        )
    return getattr(model, "_orig_mod", model)
