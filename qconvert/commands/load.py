"""The public loaders: `load_state_dict`, `load_into`, `from_pretrained` and `dequantize_model`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from qconvert.checkpoint.hub import DOWNLOAD_OPTIONS
from qconvert.checkpoint.pipeline import is_pipeline, require_intact_weights
from qconvert.checkpoint.source import CONFIG, PathLike, locate, read_config
from qconvert.containers.dtypes import DTYPE_NAMES
from qconvert.errors import QConvertError, explained_os_errors, require_extra
from qconvert.readers.checkpoint import open_quantized
from qconvert.runtime.scheduler import Scheduler
from qconvert.runtime.startup import start_device

if TYPE_CHECKING:
    import torch

Model = TypeVar("Model", bound="torch.nn.Module")


def load_state_dict(
    path: PathLike, *, dtype: torch.dtype | None = None, device: str | torch.device = "cpu"
) -> dict[str, torch.Tensor]:
    """Decode a converted checkpoint into ordinary tensors, under the source's names and shapes.

    Floats come back in the source's dtype, or in `dtype`. Raises IntegrityError if a checksum fails or
    a tensor is missing.
    """
    if dtype is not None and (isinstance(dtype, str) or str(dtype).removeprefix("torch.") not in DTYPE_NAMES):
        raise QConvertError(f"dtype must be None or one of torch.{', torch.'.join(DTYPE_NAMES)}, not {dtype!r}.")
    with explained_os_errors():
        converted = open_quantized(path)
        converted.require_intact()
        opened = start_device(device)
        from qconvert.readers.tensors import TensorReader

        reader, entries = TensorReader(converted, opened), converted.entries
        with Scheduler(0, None) as scheduler:
            tensors = scheduler.start(
                lambda r: reader.tensor(r, dtype), entries.values(), lambda r: r.source.nbytes, opened.threads
            )()
        opened.wait()
        return dict(zip(entries, tensors, strict=True))


def load_into(model: Model, path: PathLike, *, device: str | torch.device | int | None = None) -> Model:
    """Load a converted checkpoint into a model, which may be on the meta device, and return that model.

    Quantized weights stay so. The other tensors take the dtypes that the model has. All go to `device`, or else to
    where the model has them, and to the CPU from meta. Raises QConvertError if a tensor is missing, left over, of
    another shape or damaged; the model is then unchanged.
    """
    inner = unwrapped(model, "load_into")
    from qconvert.integrations.load_into import fill

    with explained_os_errors():
        converted = open_quantized(path)
        converted.require_intact()
        fill(inner, converted, device)
    return model


def from_pretrained(path: PathLike, **kwargs: Any) -> Any:
    """The transformers or diffusers model, or the diffusers pipeline, that a converted checkpoint holds.

    Its weights stay quantized. The keywords, such as `dtype` and `device_map`, go to that library's `from_pretrained`.
    """
    download_options = {key: value for key in DOWNLOAD_OPTIONS if (value := kwargs.pop(key, None)) is not None}
    with explained_os_errors():
        place = locate(path, kwargs.pop("subfolder", None) or "", **download_options)
        if is_pipeline(place):
            require_intact_weights(place)
            require_extra("diffusers", str(place))
            import diffusers

            return diffusers.DiffusionPipeline.from_pretrained(place, **kwargs)
        converted = open_quantized(place)
        converted.require_intact()
        folder = converted.path if converted.path.is_dir() else converted.path.parent
        config = read_config(folder) or {}

    if "_class_name" in config:
        require_extra("diffusers", str(place))
        from qconvert.integrations import diffusers_models

        return diffusers_models.from_pretrained(converted, config, kwargs)
    if "model_type" in config or "config" in kwargs:
        require_extra("transformers", str(place))
        from qconvert.integrations import transformers_load

        return transformers_load.from_pretrained(converted, folder, kwargs)
    raise QConvertError(
        f"{folder} has no {CONFIG} that names a model of transformers or diffusers. Build the model, and use load_into."
    )


def dequantize_model(model: Model) -> Model:
    """Turn a loaded model's quantized layers into the float layers that they stand for, and return that model."""
    inner = unwrapped(model, "dequantize_model")
    from qconvert.integrations.load_into import to_float

    to_float(inner)
    return model


def unwrapped(model: object, function: str) -> torch.nn.Module:
    """Without the wrapper of `torch.compile`, whose names no checkpoint has."""
    import torch

    if not isinstance(model, torch.nn.Module):
        raise QConvertError(f"The first argument of {function} is a torch.nn.Module, not a {type(model).__name__}.")
    return getattr(model, "_orig_mod", model)
