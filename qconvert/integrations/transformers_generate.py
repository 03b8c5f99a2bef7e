"""Running transformers' `generate` so that its Python work for one token overlaps the GPU's work on the one before.

transformers normally waits for each token, to see whether to stop. It can check one token late instead, and then
discards the extra token, but it does so only on Apple GPUs and has no option for others.
"""

from contextvars import ContextVar
from typing import Any

import torch
from transformers.generation.utils import DeferredStopCheck

_deferring = ContextVar("deferring", default=False)
_is_supported = DeferredStopCheck.is_supported


def _is_supported_on_cuda(device: torch.device, *arguments: Any, **keywords: Any) -> bool:
    """Outside `generate` below, this is transformers' own answer."""
    as_if = torch.device("mps") if _deferring.get() and device.type == "cuda" else device
    return bool(_is_supported(as_if, *arguments, **keywords))


DeferredStopCheck.is_supported = staticmethod(_is_supported_on_cuda)


def generate(model: Any, *arguments: Any, **keywords: Any) -> Any:
    if "past_key_values" not in keywords:
        keywords.setdefault("cache_implementation", "static")
    token = _deferring.set(True)
    try:
        return model.generate(*arguments, **keywords)
    finally:
        _deferring.reset(token)
