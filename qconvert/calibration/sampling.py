"""Self-calibration: generates calibration text, or the inputs of a decoder, with the model itself."""

import inspect
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qconvert.calibration.blockwise_model import BlockwiseModel
from qconvert.errors import QConvertError, transformers_errors
from qconvert.execution.device import total_memory
from qconvert.execution.scheduler import Progress
from qconvert.formatting import format_at_least

_USABLE_MEMORY_FRACTION = 0.8
_MAX_BATCH_SIZE = 256
_MAX_DECODER_TOKENS = 128


def sampling_batch_size(weights: BlockwiseModel, device: torch.device, length: int, limit: int | None) -> int:
    """How many sequences' KV caches and logits fit beside the model. Uses total memory, to be reproducible."""
    memory = total_memory(device) if limit is None else min(limit, total_memory(device))
    spare = memory * _USABLE_MEMORY_FRACTION - weights.nbytes
    return min(int(spare // _sequence_bytes(weights.model, length)), _MAX_BATCH_SIZE)


def sampling_bytes(weights: BlockwiseModel, length: int) -> int:
    """The least memory in which text can be generated."""
    return math.ceil((weights.nbytes + _sequence_bytes(weights.model, length)) / _USABLE_MEMORY_FRACTION) + 1


def _sequence_bytes(model: Any, length: int) -> float:
    config = model.config.get_text_config()
    if getattr(config, "is_heterogeneous", False):  # as in Gemma 4, whose head size depends on the layer
        kv_width = sum(map(_kv_width, config.per_layer_config))
    else:
        kv_width = _kv_width(config) * (getattr(config, "num_hidden_layers", 1) or 1)
    cache = 3 * kv_width * length * model.dtype.itemsize  # keys, values, and room for both to grow
    logits = 16 * (getattr(config, "vocab_size", 0) or 0)  # with the probabilities and the sampler's noise
    return float(cache + logits)


def _kv_width(config: Any) -> float:
    """The number of keys, and of values, that one layer caches for each token."""
    width, heads = (getattr(config, key, 1) or 1 for key in ("hidden_size", "num_attention_heads"))
    kv_heads = getattr(config, "num_key_value_heads", heads) or heads
    return float(kv_heads * (getattr(config, "head_dim", 0) or width / heads))


def sample(
    weights: BlockwiseModel, starts: Tensor, length: int, batch_size: int, seed: int, progress: Progress | None
) -> Tensor:
    """Extend each row of `starts` to `length` tokens, sampling at temperature 1 and continuing past EOS."""
    model: Any = weights.model
    generator = torch.Generator(starts.device).manual_seed(seed)
    options = last_logits_only(model)
    sequences: list[Tensor] = []
    with weights.materialized(model):
        for tokens in torch.split(starts, batch_size):
            cache: dict[str, Any] = {}
            while tokens.shape[1] < length:
                output = model(input_ids=tokens[:, -1:] if cache else tokens, use_cache=True, **cache, **options)
                cache = {key: output[key] for key in ("past_key_values", "cache_params") if output.get(key) is not None}
                probs = output.logits[:, -1].float().softmax(dim=1)
                if not probs.isfinite().all():
                    raise ValueError("its predictions are NaN")
                tokens = torch.cat([tokens, torch.multinomial(probs, 1, generator=generator)], dim=1)
                if progress:
                    done = sum(map(torch.numel, sequences)) + tokens.numel()
                    progress(weights.nbytes * done // (len(starts) * length), weights.nbytes)
            sequences.append(tokens)
    if starts.is_cuda:
        torch.cuda.empty_cache()  # a growing KV cache fragments the allocator's memory
    return torch.cat(sequences)


def decoder_inputs(
    weights: BlockwiseModel, inputs: Sequence[Mapping[str, Any]], folder: Path, length: int, device: torch.device,
    limit: int | None,
) -> list[dict[str, Tensor]]:  # fmt: skip
    """For each input of an encoder-decoder model, the tokens that its decoder reads: the model's own greedy output."""
    model: Any = weights.model
    name, length = type(model).__name__, min(length, _MAX_DECODER_TOKENS)
    if not model.can_generate():  # DETR, for example, whose decoder reads learned queries
        return [{} for _ in inputs]
    if sampling_batch_size(weights, device, length, limit) < 1:
        raise QConvertError(
            f"{name} must run whole to generate its decoder's inputs, which takes about "
            f"{format_at_least(sampling_bytes(weights, length))} on {device}. Raise --max-memory, or change --device."
        )
    with transformers_errors(f"Generating with {name} from the samples failed"), weights.materialized(model):
        load_generation_config(model, folder)
        greedy = {"do_sample": False, "num_beams": 1, "max_length": length, "use_cache": True}
        outputs = (model.generate(**keywords, **greedy, return_dict_in_generate=True) for keywords in inputs)
        return [{"decoder_input_ids": output.sequences[:, :-1]} for output in outputs]


def load_generation_config(model: Any, folder: Path) -> None:
    """For a model that was built from its config alone. Whisper keeps its prompt and its suppressed tokens there."""
    import transformers

    if (folder / transformers.utils.GENERATION_CONFIG_NAME).is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)


def last_logits_only(model: Any) -> dict[str, int]:
    return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
