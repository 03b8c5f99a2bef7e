"""Creates a model with its parameters on the meta device, from a checkpoint's config or from the user's model."""

import copy
from typing import Any

import torch
from torch import nn

from qconvert.checkpoint.source import CONFIG, Checkpoint
from qconvert.errors import QConvertError, require_extra, transformers_errors
from qconvert.readers.source import model_folder

FROM_PYTHON = "From Python, pass the module as `model=` and its inputs as `calibration=`"


def build(source: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> nn.Module:
    config = source.config or {}
    if "_class_name" in config:
        require_extra("diffusers", "Running the model")
        import accelerate
        import diffusers

        with transformers_errors(f"diffusers cannot build the model of {source.path}"):
            with accelerate.init_empty_weights():
                model: nn.Module = getattr(diffusers, str(config["_class_name"])).from_config(config)
            nn.Module.to(model, dtype)
            return model.eval()
    if "model_type" not in config:
        raise QConvertError(f"{source.path} has no {CONFIG} from which to build the model to calibrate. {FROM_PYTHON}.")
    model = _from_transformers(source, dtype, trust_remote_code)
    for module in model.modules():
        if hasattr(module, "masked_spec_embed"):  # wav2vec 2.0 uses it only in training, and is published without it
            module.register_parameter("masked_spec_embed", None)
    return model.eval()  # type: ignore[no-any-return]


def _from_transformers(source: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    require_extra("transformers", "Running the model")
    import transformers

    raw_config = source.config or {}
    name = next(iter(raw_config.get("architectures") or ()), None)
    remote_classes = [key for key, code in (raw_config.get("auto_map") or {}).items() if str(code).endswith(f".{name}")]
    if remote_classes and not trust_remote_code and not hasattr(transformers, str(name)):
        raise QConvertError(
            f"{name} is defined by Python files in {source.path}, which calibration would run. "
            "Read them, and then pass --trust-remote-code."
        )
    with transformers_errors(f"transformers cannot build the model of {source.path}"), model_folder(source) as folder:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        vars(config).pop("quantization_config", None)  # the weights are dequantized as they are read
        with torch.device("meta"):
            if name is not None and not (remote_classes and trust_remote_code):
                return getattr(transformers, name)._from_config(config, dtype=dtype)
            causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            auto_class = remote_classes[0] if remote_classes else "AutoModelForCausalLM" if causal else "AutoModel"
            factory = getattr(transformers, auto_class)
            return factory.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)


def meta_copy(model: object) -> nn.Module:
    """Copy the user's model without its weights, because calibration modifies the model that it runs."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise QConvertError(f"`model` takes an ordinary torch.nn.Module, not a {type(model).__name__}.")
    inner: nn.Module = getattr(model, "_orig_mod", model)
    if not all(p.is_floating_point() or p.dim() == 0 for p in inner.parameters()):
        raise QConvertError("`model` has quantized layers. Give the float model, which may be on the meta device.")
    memo: dict[int, object] = {
        id(p): nn.Parameter(torch.empty_like(p, device="meta"), False) for p in inner.parameters()
    }
    # accelerate's offloading hooks would load the original weights into the copy.
    memo |= {id(module._hf_hook): None for module in inner.modules() if "_hf_hook" in vars(module)}
    try:
        copied = copy.deepcopy(inner, memo).eval()
    except Exception as error:  # a module may hold anything
        raise QConvertError(f"Calibration needs a copy of the model, but copying it failed: {error}") from error
    for module in copied.modules():
        if "_hf_hook" in vars(module):
            for name in ("_hf_hook", "_old_forward", "forward"):
                vars(module).pop(name, None)
    return copied


def disable_kv_cache(model: nn.Module) -> None:
    """Each block runs several times on a batch, and would append to its KV cache each time."""
    for module in model.modules():
        if getattr(config := vars(module).get("config"), "use_cache", False) is True:
            config.use_cache = False  # type: ignore[union-attr]
