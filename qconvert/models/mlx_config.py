"""The config keys that mlx-lm reads, for a config.json that states the same things under other keys.

mlx-lm ignores keys that it does not know, and has defaults for most others. Given only the `rope_parameters` that
transformers 5 saves, for example, its Llama runs with a RoPE base of 10,000 and reports nothing.
"""

from qconvert.fields import Json
from qconvert.models.mlx import family_of, reason_to_drop
from qconvert.models.roles import ModelInfo

_SYNONYMS = {"num_experts": "num_local_experts", "n_ctx": "n_positions"}
_GEMMA4 = ("gemma4", "gemma4_text")
_PERIOD_KEYS = {
    **dict.fromkeys(["gemma3", "gemma3_text", "cohere2"], "sliding_window_pattern"),
    **dict.fromkeys(["qwen3_next", "qwen3_5", "qwen3_5_moe"], "full_attention_interval"),
}
"""For these families mlx-lm does not read `layer_types`, and gives every nth layer full attention."""


def config_for_mlx(model: ModelInfo) -> Json:
    """The content of config.json, without the quantization settings."""
    if not family_of(model.config):
        return model.config
    text = _text_config(model)
    added = {key: text[other] for key, other in _SYNONYMS.items() if other in text}
    added |= _global_attention_keys(text) if model.config["model_type"] in _GEMMA4 else _rope_keys(text)
    added = {key: value for key, value in added.items() if text.get(key) is None}
    if period := _period(model):
        added[_PERIOD_KEYS[model.config["model_type"]]] = period
    heads = (name for name in model.tensors if name.endswith("lm_head.weight") and not reason_to_drop(name, model))
    added["tie_word_embeddings"] = not any(heads)
    if text is model.config:
        return text | added
    config = {key: value for key, value in model.config.items() if key != "vision_config"}  # as mlx-lm saves it
    # mlx-lm's Gemma wrappers overwrite the text model's vocabulary size with their own.
    return config | {"text_config": text | added} | {key: text[key] for key in ("vocab_size",) if key in text}


def has_irregular_layers(model: ModelInfo) -> bool:
    """Whether mlx-lm would give full attention to other layers than the config does."""
    if model.config.get("model_type") == "llama4":  # a layer without RoPE has full attention
        has_rope = _text_config(model).get("no_rope_layers") or ()
        return any(bool(flag) == (n % 4 == 0) for n, flag in enumerate(has_rope, 1))
    period, layer_types = _period(model), _text_config(model).get("layer_types")
    return bool(period) and any(
        (kind == "full_attention") != (n % period == 0) for n, kind in enumerate(layer_types or (), 1)
    )


def _text_config(model: ModelInfo) -> Json:
    return text if isinstance(text := model.config.get("text_config"), dict) else model.config


def _period(model: ModelInfo) -> int:
    """The number of layers up to the first with full attention, or 0 if mlx-lm needs none."""
    layer_types = _text_config(model).get("layer_types")
    if model.config.get("model_type") not in _PERIOD_KEYS or not isinstance(layer_types, list):
        return 0
    return [*layer_types, "full_attention"].index("full_attention") + 1


def _global_attention_keys(text: Json) -> Json:
    """transformers saves the head sizes of Gemma 4's full attention layer by layer."""
    layers = text.get("per_layer_config")
    layer = next(iter(layers.values()), None) if isinstance(layers, dict) else None
    keys = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    if not isinstance(layer, dict):  # a layer's entry has only what differs from the model's settings
        return {"global_head_dim": text.get("head_dim")} if layers == {} else {}
    return {new: layer.get(old, text.get(old)) for old, new in keys.items()}


def _rope_keys(text: Json) -> Json:
    if not isinstance(rope := text.get("rope_parameters"), dict):
        return {}
    keys: Json = {}
    if isinstance(local := rope.get("sliding_attention"), dict):
        keys["rope_local_base_freq"] = local.get("rope_theta")
    rope = full if isinstance(full := rope.get("full_attention"), dict) else rope
    keys |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.get("rope_type", rope.get("type", "default"))
    return keys | {"rope_scaling": None if kind == "default" else rope | {"type": kind}}
