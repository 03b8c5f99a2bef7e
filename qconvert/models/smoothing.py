"""Smoothing groups: the layers that share one vector of column scales, and the layer that it is folded into."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from qconvert.containers.dtypes import FLOAT_DTYPES
from qconvert.containers.safetensors import TensorSpec
from qconvert.models.architectures import Smoothing
from qconvert.models.roles import ModelInfo

_MLP = r"(mlp|block_sparse_moe)(\.experts(\.\d+)?|\.shared_expert)?"
_MLP_CONSUMERS = rf"{_MLP}\.(gate|router|shared_expert_gate|gate_proj|up_proj|gate_up_proj|w1|w3)"
_OTHER_MODULES = rf"{_MLP}\.(down_proj|w2|fc2)|self_attn\.(o_proj|dense)|.*norm|self_attn\.rotary_emb\.inv_freq"
# For each linear producer, the modules that read its last output rows.
_LINEAR_CONSUMERS = {"v_proj": ("o_proj", "dense"), "qkv_proj": ("o_proj",), "up_proj": ("down_proj",),
          "gate_up_proj": ("down_proj",), "w3": ("w2",)}  # fmt: skip


@dataclass(frozen=True)
class SmoothingGroup:
    """One vector of column scales, shared by `consumers` and folded into `producer`."""

    producer: TensorSpec
    consumers: tuple[str, ...]
    """The weights to balance. Consumers that are kept, such as routers, are rescaled to match."""
    length: int
    norm_offset: int | None = None
    """None if the producer is a linear layer, whose last `length` rows are scaled."""
    head_size: int = 1
    repeats: int = 1
    """The number of query heads per key-value head."""

    @property
    def rows_vector(self) -> str:
        return self.producer.name

    @property
    def columns_vector(self) -> str:
        same = self.repeats == 1 and self.length == self.producer.shape[0]
        return self.producer.name if same else f"{self.producer.name}:readers"


def transformer_blocks(model: ModelInfo) -> dict[str, dict[str, TensorSpec]]:
    """The tensors of each block, by the block's number and by module name within it."""
    blocks: dict[str, dict[str, TensorSpec]] = defaultdict(dict)
    for name, tensor in model.tensors.items():
        if match := re.fullmatch(r"(?:model\.)?layers\.(\d+)\.(.+?)(\.weight)?", name):
            blocks[match[1]][match[2]] = tensor
    return blocks


def unknown_tensor(block: Mapping[str, TensorSpec], family: Smoothing) -> str | None:
    """A tensor that the architecture does not account for. It might read a norm, so the block cannot be folded."""
    known = re.compile(rf"({family.attention_consumers}|{_MLP_CONSUMERS}|{_OTHER_MODULES})(\.bias)?")
    return next((t.name for key, t in block.items() if not known.fullmatch(key) or t.dtype not in FLOAT_DTYPES), None)


def smoothing_groups(block: Mapping[str, TensorSpec], family: Smoothing, model: ModelInfo) -> Iterator[SmoothingGroup]:
    for norm, pattern in (("input_layernorm", family.attention_consumers), (family.mlp_norm, _MLP_CONSUMERS)):
        if norm and norm in block and len(block[norm].shape) == 1:
            consumers = tuple(tensor.name for key, tensor in block.items() if re.fullmatch(pattern, key))
            yield SmoothingGroup(block[norm], consumers, block[norm].size, family.norm_offset)

    for key, producer in block.items():
        parent, _, module = key.rpartition(".")
        for consumer in filter(None, (block.get(f"{parent}.{name}") for name in _LINEAR_CONSUMERS.get(module, ()))):
            if len(producer.shape) != 2 or len(consumer.shape) != 2:
                continue
            group = SmoothingGroup(producer, (consumer.name,), consumer.shape[1])
            if parent == "self_attn":
                heads, kv_heads = model.setting("num_attention_heads"), model.setting("num_key_value_heads")
                kv_heads = kv_heads or heads
                if not (isinstance(heads, int) and isinstance(kv_heads, int) and 0 < kv_heads <= heads):
                    continue
                size = group.length // heads
                group = replace(group, length=size * kv_heads, head_size=size, repeats=heads // kv_heads)
            fused_rows = {"qkv_proj": group.length * (group.repeats + 2), "gate_up_proj": group.length * 2}
            if producer.shape[0] == fused_rows.get(module, group.length):
                yield group
