"""Where column scales can be folded into the layer before, for layouts that have no place for them. Free of torch.

Dividing a layer's columns by c changes nothing if whatever feeds it is multiplied by c. That holds for
a norm and the layers that read it, for v and o, and for up and down, given the architecture below.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from qconvert.checkpoint.entry import Fold
from qconvert.containers.safetensors import FLOAT_DTYPES, TensorSpec
from qconvert.models.roles import ModelInfo
from qconvert.models.smoothing import SmoothingGroup
from qconvert.planning.repacking import REPACK
from qconvert.planning.selection import SKIPPED, Choice


@dataclass(frozen=True)
class Family:
    attention_consumers: str = r"self_attn\.(q|k|v|qkv)_proj"
    """The modules of a block that read `input_layernorm`."""
    mlp_norm: str | None = "post_attention_layernorm"
    norm_offset: int = 0
    """Gemma's norms multiply by 1 + weight."""


_LLAMA = Family()
_GEMMA2 = Family(mlp_norm="pre_feedforward_layernorm", norm_offset=1)
FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"], _LLAMA),
    **dict.fromkeys(["phi3", "phimoe"], _LLAMA),
    "phi": Family(attention_consumers=r"self_attn\.(q|k|v)_proj|mlp\.fc1", mlp_norm=None),
    "gemma": Family(norm_offset=1),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2,
}

_MLP = r"(mlp|block_sparse_moe)(\.experts(\.\d+)?|\.shared_expert)?"
_MLP_CONSUMERS = rf"{_MLP}\.(gate|router|shared_expert_gate|gate_proj|up_proj|gate_up_proj|w1|w3)"
_OTHERS = rf"{_MLP}\.(down_proj|w2|fc2)|self_attn\.(o_proj|dense)|.*norm|self_attn\.rotary_emb\.inv_freq"
# The module whose last rows feed another, and that other.
_FEEDS = {"v_proj": ("o_proj", "dense"), "qkv_proj": ("o_proj",), "up_proj": ("down_proj",),
          "gate_up_proj": ("down_proj",), "w3": ("w2",)}  # fmt: skip


@dataclass
class SmoothingPlan:
    groups: list[SmoothingGroup] = field(default_factory=list)
    folds: dict[str, Fold] = field(default_factory=dict)
    lengths: dict[str, int] = field(default_factory=dict)
    """Of each vector."""
    notes: list[str] = field(default_factory=list)


def plan_smoothing(model: ModelInfo, choices: Mapping[str, Choice], whole: bool) -> SmoothingPlan:
    if not any(choice.balance for choice in choices.values()):
        return SmoothingPlan()
    if not whole:  # it may be one shard, which holds a norm but not all that read it
        return SmoothingPlan(notes=["Columns were not balanced: scales are folded only in a model's whole folder."])
    kind = str(model.config.get("model_type", "an unnamed architecture"))
    if kind not in FAMILIES:
        return SmoothingPlan(
            notes=[f"Columns were not balanced: qconvert does not know how to fold scales into {kind}."]
        )
    family, smoothing = FAMILIES[kind], SmoothingPlan()

    blocks: dict[str, dict[str, TensorSpec]] = defaultdict(dict)
    for name, tensor in model.tensors.items():
        if match := re.fullmatch(r"(?:model\.)?layers\.(\d+)\.(.+?)(\.weight)?", name):
            blocks[match[1]][match[2]] = tensor
    known = re.compile(rf"({family.attention_consumers}|{_MLP_CONSUMERS}|{_OTHERS})(\.bias)?")
    for number, block in blocks.items():
        if strangers := [t.name for key, t in block.items() if not known.fullmatch(key) or t.dtype not in FLOAT_DTYPES]:
            smoothing.notes.append(f"Layer {number} was not balanced: it has the unknown tensor {strangers[0]}.")
            continue
        for group in _groups(block, family, model):
            width = group.length * group.repeats
            voters = tuple(name for name in group.consumers if choices[name].balance)
            untouchable = any(_untouchable(choices[name]) for name in (group.producer.name, *group.consumers))
            if (
                voters
                and not untouchable
                and all(model.tensors[name].shape[-1:] == (width,) for name in group.consumers)
            ):
                _add(smoothing, group, model)
                smoothing.groups.append(replace(group, consumers=voters))
    return smoothing


def _untouchable(choice: Choice) -> bool:
    return choice.kept == SKIPPED or choice.method == REPACK


def _groups(block: Mapping[str, TensorSpec], family: Family, model: ModelInfo) -> Iterator[SmoothingGroup]:
    for norm, pattern in (("input_layernorm", family.attention_consumers), (family.mlp_norm, _MLP_CONSUMERS)):
        if norm and norm in block and len(block[norm].shape) == 1:
            consumers = tuple(tensor.name for key, tensor in block.items() if re.fullmatch(pattern, key))
            yield SmoothingGroup(block[norm], consumers, block[norm].size, family.norm_offset)

    for key, producer in block.items():
        parent, _, module = key.rpartition(".")
        for consumer in filter(None, (block.get(f"{parent}.{name}") for name in _FEEDS.get(module, ()))):
            if len(producer.shape) != 2 or len(consumer.shape) != 2:
                continue
            group = SmoothingGroup(producer, (consumer.name,), consumer.shape[1])
            if parent == "self_attn":
                heads, shared = model.setting("num_attention_heads"), model.setting("num_key_value_heads")
                shared = shared or heads
                if not (isinstance(heads, int) and isinstance(shared, int) and 0 < shared <= heads):
                    continue
                size = group.length // heads
                group = replace(group, length=size * shared, head_size=size, repeats=heads // shared)
            fused_rows = {"qkv_proj": group.length * (group.repeats + 2), "gate_up_proj": group.length * 2}
            if producer.shape[0] == fused_rows.get(module, group.length):
                yield group


def _add(smoothing: SmoothingPlan, group: SmoothingGroup, model: ModelInfo) -> None:
    def fold(name: str) -> Fold:
        return smoothing.folds.get(name, Fold())

    producer, bias = group.producer, model.tensors.get(group.producer.name.removesuffix("weight") + "bias")
    smoothing.folds[producer.name] = replace(fold(producer.name), rows=group.rows_vector, offset=group.norm_offset or 0)
    if bias is not None:
        smoothing.folds[bias.name] = Fold(rows=group.rows_vector)
    for consumer in group.consumers:
        smoothing.folds[consumer] = replace(fold(consumer), columns=group.columns_vector)
    smoothing.lengths[group.rows_vector] = producer.shape[0]
    smoothing.lengths[group.columns_vector] = group.length * group.repeats
