"""Running transformers' `generate` so that its Python work for one token overlaps the GPU's work on the one before.

transformers normally waits for each token, to see whether to stop. It can check one token late instead, and then
discards the extra token, but it does so only on Apple GPUs and has no option for others.
"""

from contextvars import ContextVar
from typing import Any

import torch
from transformers.generation.utils import DeferredStopCheck

_CACHES = ("past_key_values", "cache", "cache_params", "cache_implementation")
_ASSISTANTS = ("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp")
"""The settings of assisted generation, which refuses a static cache."""

_deferring = ContextVar("deferring", default=False)
_is_supported = DeferredStopCheck.is_supported


def _is_supported_on_cuda(device: torch.device, *arguments: Any, **keywords: Any) -> bool:
    """Outside `generate` below, this is transformers' own answer."""
    as_if = torch.device("mps") if _deferring.get() and device.type == "cuda" else device
    return bool(_is_supported(as_if, *arguments, **keywords))


DeferredStopCheck.is_supported = staticmethod(_is_supported_on_cuda)


def _takes_static_cache(model: Any, settings: dict[str, Any]) -> bool:
    """The cache type in a checkpoint's own generation config does not count, because the caller did not choose it."""
    assisted = any((vars(model.generation_config) | settings).get(key) for key in _ASSISTANTS)
    return not assisted and all(settings.get(key) is None for key in _CACHES)


def generate(model: Any, *arguments: Any, **keywords: Any) -> Any:
    config = arguments[1] if arguments[1:] else keywords.get("generation_config")
    configured = {key: value for key, value in vars(config).items() if value is not None} if config else {}
    if _takes_static_cache(model, configured | keywords):
        keywords.setdefault("cache_implementation", "static")
    token = _deferring.set(True)
    try:
        return model.generate(*arguments, **keywords)
    finally:
        _deferring.reset(token)
