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
from qconvert.models.roles import Model
from qconvert.models.smoothing import Link
from qconvert.planning.repacking import REPACK
from qconvert.planning.selection import SKIPPED, Choice


@dataclass(frozen=True)
class Family:
    attention_readers: str = r"self_attn\.(q|k|v|qkv)_proj"
    """The modules of a block that read `input_layernorm`."""
    mlp_norm: str | None = "post_attention_layernorm"
    norm_offset: int = 0
    """Gemma's norms multiply by 1 + weight."""


_LLAMA = Family()
_GEMMA2 = Family(mlp_norm="pre_feedforward_layernorm", norm_offset=1)
FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"], _LLAMA),
    **dict.fromkeys(["phi3", "phimoe"], _LLAMA),
    "phi": Family(attention_readers=r"self_attn\.(q|k|v)_proj|mlp\.fc1", mlp_norm=None),
    "gemma": Family(norm_offset=1),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2,
}

_MLP = r"(mlp|block_sparse_moe)(\.experts(\.\d+)?|\.shared_expert)?"
_MLP_READERS = rf"{_MLP}\.(gate|router|shared_expert_gate|gate_proj|up_proj|gate_up_proj|w1|w3)"
_OTHERS = rf"{_MLP}\.(down_proj|w2|fc2)|self_attn\.(o_proj|dense)|.*norm|self_attn\.rotary_emb\.inv_freq"
# The module whose last rows feed another, and that other.
_FEEDS = {"v_proj": ("o_proj", "dense"), "qkv_proj": ("o_proj",), "up_proj": ("down_proj",),
          "gate_up_proj": ("down_proj",), "w3": ("w2",)}  # fmt: skip


@dataclass
class Folding:
    links: list[Link] = field(default_factory=list)
    folds: dict[str, Fold] = field(default_factory=dict)
    lengths: dict[str, int] = field(default_factory=dict)
    """Of each vector."""
    notes: list[str] = field(default_factory=list)


def plan_folds(model: Model, choices: Mapping[str, Choice], whole: bool) -> Folding:
    if not any(choice.balance for choice in choices.values()):
        return Folding()
    if not whole:  # it may be one shard, which holds a norm but not all that read it
        return Folding(notes=["Columns were not balanced: scales are folded only in a model's whole folder."])
    kind = str(model.config.get("model_type", "an unnamed architecture"))
    if kind not in FAMILIES:
        return Folding(notes=[f"Columns were not balanced: qconvert does not know how to fold scales into {kind}."])
    family, folding = FAMILIES[kind], Folding()

    blocks: dict[str, dict[str, TensorSpec]] = defaultdict(dict)
    for name, tensor in model.tensors.items():
        if match := re.fullmatch(r"(?:model\.)?layers\.(\d+)\.(.+?)(\.weight)?", name):
            blocks[match[1]][match[2]] = tensor
    known = re.compile(rf"({family.attention_readers}|{_MLP_READERS}|{_OTHERS})(\.bias)?")
    for number, block in blocks.items():
        if strangers := [t.name for key, t in block.items() if not known.fullmatch(key) or t.dtype not in FLOAT_DTYPES]:
            folding.notes.append(f"Layer {number} was not balanced: it has the unknown tensor {strangers[0]}.")
            continue
        for link in _links(block, family, model):
            width = link.length * link.repeats
            voters = tuple(name for name in link.readers if choices[name].balance)
            untouchable = any(_untouchable(choices[name]) for name in (link.feeder.name, *link.readers))
            if voters and not untouchable and all(model.tensors[name].shape[-1:] == (width,) for name in link.readers):
                _add(folding, link, model)
                folding.links.append(replace(link, readers=voters))
    return folding


def _untouchable(choice: Choice) -> bool:
    return choice.kept == SKIPPED or choice.method == REPACK


def _links(block: Mapping[str, TensorSpec], family: Family, model: Model) -> Iterator[Link]:
    for norm, pattern in (("input_layernorm", family.attention_readers), (family.mlp_norm, _MLP_READERS)):
        if norm and norm in block and len(block[norm].shape) == 1:
            readers = tuple(tensor.name for key, tensor in block.items() if re.fullmatch(pattern, key))
            yield Link(block[norm], readers, block[norm].size, family.norm_offset)

    for key, feeder in block.items():
        parent, _, module = key.rpartition(".")
        for reader in filter(None, (block.get(f"{parent}.{name}") for name in _FEEDS.get(module, ()))):
            if len(feeder.shape) != 2 or len(reader.shape) != 2:
                continue
            link = Link(feeder, (reader.name,), reader.shape[1])
            if parent == "self_attn":
                heads, shared = model.setting("num_attention_heads"), model.setting("num_key_value_heads")
                shared = shared or heads
                if not (isinstance(heads, int) and isinstance(shared, int) and 0 < shared <= heads):
                    continue
                size = link.length // heads
                link = replace(link, length=size * shared, head_size=size, repeats=heads // shared)
            fused_rows = {"qkv_proj": link.length * (link.repeats + 2), "gate_up_proj": link.length * 2}
            if feeder.shape[0] == fused_rows.get(module, link.length):
                yield link


def _add(folding: Folding, link: Link, model: Model) -> None:
    def fold(name: str) -> Fold:
        return folding.folds.get(name, Fold())

    feeder, bias = link.feeder, model.tensors.get(link.feeder.name.removesuffix("weight") + "bias")
    folding.folds[feeder.name] = replace(fold(feeder.name), rows=link.rows_vector, offset=link.norm_offset or 0)
    if bias is not None:
        folding.folds[bias.name] = Fold(rows=link.rows_vector)
    for reader in link.readers:
        folding.folds[reader] = replace(fold(reader), columns=link.columns_vector)
    folding.lengths[link.rows_vector] = feeder.shape[0]
    folding.lengths[link.columns_vector] = link.length * link.repeats
