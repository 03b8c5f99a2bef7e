"""Loading a peft adapter on a quantized base."""

import math
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.integrations import transformers_load
from qconvert.readers.lora.adapter import Adapter
from qconvert.readers.lora.names import HEAD_WEIGHT, trained_class
from qconvert.readers.quantized import QuantizedCheckpoint

_PEFT_OPTIONS = "adapter_name", "is_trainable", "autocast_adapter_dtype"


def from_pretrained(
    adapter: Adapter, base: QuantizedCheckpoint, folder: Path, config: Json, options: dict[str, Any]
) -> Any:
    """A PeftModel. `folder` and `config` are the base's."""
    import peft

    peft_options = {key: options.pop(key) for key in _PEFT_OPTIONS if key in options}
    saved = {name.removeprefix("base_model.model."): tensor.shape for name, tensor in adapter.weights.tensors.items()}
    # A multimodal model is trained as a causal language model too, but then keeps the class in its config.
    if adapter.config.task_type != "CAUSAL_LM" and (name := trained_class(config, adapter.config)):
        options.setdefault("architectures", [name])
    if labels := next((shape[0] for name, shape in saved.items() if HEAD_WEIGHT.search(name)), None):
        options.setdefault("num_labels", labels)
    loaded = transformers_load.from_pretrained(base, folder, options, provided=saved)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    _fit_vocabulary(model, saved)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            model = peft.PeftModel.from_pretrained(model, adapter.path, **peft_options)
    except (ValueError, RuntimeError, UserWarning) as error:
        why = " ".join(str(error).split())[:300]
        raise QConvertError(f"The adapter {adapter.path} does not fit {base.path}: {why}") from error
    # peft skips the factors of layers that the model lacks. Fusing experts' factors can only add values.
    values = sum(tensor.numel() for name, tensor in model.state_dict().items() if ".lora_" in name)
    if values < sum(math.prod(shape) for name, shape in saved.items() if ".lora_" in name):
        raise QConvertError(f"The adapter {adapter.path} does not fit {base.path}: it has factors for other layers.")
    return (model, loaded[1]) if isinstance(loaded, tuple) else model


def _fit_vocabulary(model: Any, saved: dict[str, tuple[int, ...]]) -> None:
    """An adapter that was trained with added tokens holds the larger embedding."""
    for path, module in model.named_modules():
        shape = saved.get(f"{path}.weight") or saved.get(f"{path}.base_layer.weight")
        shape = shape or saved.get(f"{path}.token_adapter.base_layer.weight")
        is_resized = shape and isinstance(module, nn.Embedding) and shape[0] != module.num_embeddings
        if shape and is_resized and module is model.get_input_embeddings():
            model.resize_token_embeddings(shape[0], mean_resizing=False)
            return
