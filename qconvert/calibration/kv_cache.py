"""Measures the keys and values that a model puts in its KV cache, and derives their FP8 scales."""

import inspect
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.calibration.runner import SequentialRunner
from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import QConvertError
from qconvert.models.kv_cache import SCALE_NAMES, Attention

HEADROOM = 2
"""Other text has larger values than the calibration's, which would be clipped. In a float format this margin costs no
precision, except in values below 1/14000 of the largest."""
_CACHE_ARGUMENTS = ("past_key_values", "past_key_value")


class _RecordingCache:
    """Takes the place of one attention module's cache. It keeps only the largest magnitudes of keys and of values."""

    def __init__(self) -> None:
        self.peaks: Tensor | None = None

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        peaks = torch.stack([keys.abs().max().float(), values.abs().max().float()])
        self.peaks = peaks if self.peaks is None else torch.maximum(self.peaks, peaks)
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return 0

    def insert(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A forward pre-hook that passes this object as the module's cache."""
        parameters = list(inspect.signature(type(module).forward).parameters)[1:]
        if (name := next((name for name in _CACHE_ARGUMENTS if name in parameters), None)) is None:
            return None
        if (index := parameters.index(name)) < len(args):
            return (*args[:index], self, *args[index + 1 :]), kwargs
        return args, kwargs | {name: self}


def kv_cache_scales(runner: SequentialRunner, stored: Checkpoint, attentions: Sequence[Attention]) -> dict[str, float]:
    """The scales by tensor name. They are measured on the `stored` weights, since folding changes the values."""
    caches, owners = {}, [attention for attention in attentions if attention.owner == attention.module]
    with ExitStack() as hooks:
        for attention in owners:
            cache = caches[attention.module] = _RecordingCache()
            if module := runner.parent_of_layer(attention.weight):
                hooks.enter_context(module.register_forward_pre_hook(cache.insert, with_kwargs=True))
        runner.run_weights_of(stored)
    scales = {}
    for attention in attentions:
        if (peaks := caches[attention.owner].peaks) is None:
            raise QConvertError(f"{attention.owner} cached nothing for the calibration input. Drop --kv-cache.")
        for key, peak in zip(SCALE_NAMES, peaks.tolist(), strict=True):
            if not math.isfinite(peak):
                raise QConvertError(f"The keys or values of {attention.owner} are NaN or Inf. Drop --kv-cache.")
            scales[f"{attention.module}.{key}"] = HEADROOM * peak / torch.finfo(torch.float8_e4m3fn).max or 1.0
    return scales
