"""Calibration text that the model writes itself."""

import inspect
from typing import Any

import torch
from torch import Tensor

from qconvert.calibration.blockwise_model import BlockwiseModel
from qconvert.runtime.device import total_memory
from qconvert.runtime.scheduler import Progress

_USABLE = 0.8
_MOST_AT_ONCE = 256


def sampling_batch_size(weights: BlockwiseModel, device: torch.device, length: int, limit: int | None) -> int:
    """How many fit beside the whole model, which every token needs. It follows from the device, not from its load."""
    model: Any = weights.model
    config = model.config.get_text_config()
    layers, width = (getattr(config, key, 1) or 1 for key in ("num_hidden_layers", "hidden_size"))
    heads = getattr(config, "num_attention_heads", 1) or 1
    shared = (getattr(config, "num_key_value_heads", heads) or heads) * (
        getattr(config, "head_dim", 0) or width / heads
    )
    cache = 3 * layers * shared * length * model.dtype.itemsize  # keys, values, and room for both to grow
    memory = total_memory(device) if limit is None else min(limit, total_memory(device))
    return min(int((memory * _USABLE - weights.nbytes) // cache), _MOST_AT_ONCE)


def sample(
    weights: BlockwiseModel, starts: Tensor, length: int, at_once: int, seed: int, progress: Progress | None
) -> Tensor:
    """Windows that go on from the rows of `starts`, at temperature 1, and through the ends of documents."""
    model: Any = weights.model
    generator = torch.Generator(starts.device).manual_seed(seed)
    options = last_logits_only(model)
    windows: list[Tensor] = []
    with weights.materialized(model):
        for tokens in torch.split(starts, at_once):
            kept: dict[str, Any] = {}
            while tokens.shape[1] < length:
                output = model(input_ids=tokens[:, -1:] if kept else tokens, use_cache=True, **kept, **options)
                kept = {key: output[key] for key in ("past_key_values", "cache_params") if output.get(key) is not None}
                chances = output.logits[:, -1].float().softmax(dim=1)
                if not chances.isfinite().all():
                    raise ValueError("its predictions are NaN")
                tokens = torch.cat([tokens, torch.multinomial(chances, 1, generator=generator)], dim=1)
                if progress:
                    done = sum(map(torch.numel, windows)) + tokens.numel()
                    progress(weights.nbytes * done // (len(starts) * length), weights.nbytes)
            windows.append(tokens)
    if starts.is_cuda:
        torch.cuda.empty_cache()  # a growing cache leaves blocks of every size behind
    return torch.cat(windows)


def last_logits_only(model: Any) -> dict[str, int]:
    return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
