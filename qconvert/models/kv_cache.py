"""The attention modules of a language model that use a KV cache, and the names of their scales."""

import re
from dataclasses import dataclass

from qconvert.models.roles import ModelInfo
from qconvert.models.smoothing import transformer_blocks

SCALE_NAMES = ("k_scale", "v_scale")
_OUTPUT = re.compile(r"(self_attn|mixer)\.(o_proj|dense)")


@dataclass(frozen=True)
class Attention:
    module: str
    weight: str
    """The name of one of its own layers' weights, by which it is found in a shard and in a loaded model."""
    owner: str
    """The module that fills the cache that it reads: itself, unless it shares that of an earlier layer."""


def has_latent_attention(model: ModelInfo) -> bool:
    return any(name.endswith(".kv_b_proj.weight") for name in model.tensors)


def cached_attentions(model: ModelInfo) -> list[Attention]:
    """Linear attention and Mamba layers have no KV cache. Layers beyond `num_hidden_layers` only draft tokens."""
    found: dict[int, tuple[str, str]] = {}
    count = model.setting("num_hidden_layers")
    for block_name, block in transformer_blocks(model).items():
        number = int(block_name.rpartition(".")[2])
        for match in filter(None, map(_OUTPUT.fullmatch, block)):
            has_queries = any(f"{match[1]}.{layer}" in block for layer in ("q_proj", "qkv_proj"))
            if has_queries and not (isinstance(count, int) and number >= count):
                found[number] = f"{block_name}.{match[1]}", block[match[0]].name
    owners = _owners(model)
    return [
        Attention(module, weight, found.get(owners.get(number, number), (module,))[0])
        for number, (module, weight) in sorted(found.items())
    ]


def _owners(model: ModelInfo) -> dict[int, int]:
    """Each of Gemma's last `num_kv_shared_layers` layers reads the cache of the last unshared layer of its type."""
    shared, types = model.setting("num_kv_shared_layers"), model.setting("layer_types")
    if not (isinstance(shared, int) and isinstance(types, list) and 0 < shared < len(types)):
        return {}
    first = len(types) - shared
    last_of_type = {str(kind): number for number, kind in enumerate(types[:first])}
    return {number: last_of_type.get(str(types[number]), number) for number in range(first, len(types))}
