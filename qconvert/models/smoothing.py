"""Smoothing groups: the layers that share one vector of column scales, and the layer that it is folded into."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from qconvert.containers.dtypes import FLOAT_DTYPES
from qconvert.containers.safetensors import TensorSpec
from qconvert.models.architectures import COMMON_MODULES, Smoothing
from qconvert.models.roles import ModelInfo

Block = Mapping[str, TensorSpec]
"""The tensors of a transformer block, by module name within it."""

_BLOCK_TENSOR = re.compile(
    r"((?:(?:model|backbone|language_model|model\.language_model|language_model\.model)\.)?layers\.\d+)"
    r"\.(.+?)(?:\.weight)?"
)
_OUTPUT_PROJECTIONS = ("o_proj", "dense")
_DOWN_PROJECTIONS = ("down_proj", "w2")


@dataclass(frozen=True)
class SmoothingGroup:
    """One vector of column scales, shared by `consumers` and folded into `producer`."""

    producer: TensorSpec
    consumers: tuple[str, ...]
    """The weights to balance. Consumers that are kept, such as routers, are rescaled to match."""
    length: int
    norm_offset: int | None = None
    """None if the producer is a linear layer, of which `length` rows are scaled."""
    head_size: int = 1
    repeats: int = 1
    """The number of consecutive heads of a consumer's input that share their scales."""
    sections: int = 1
    """The producer's rows form this many equal sections, and the scaled rows are the last ones of each."""
    degree: int = 1
    """Multiplying the producer's rows by c multiplies the consumer's input by c to this power."""

    @property
    def rows_vector(self) -> str:
        return self.producer.name

    @property
    def columns_vector(self) -> str:
        same = self.repeats == self.degree == 1 and self.length == self.producer.shape[0]
        return self.producer.name if same else f"{self.producer.name}:readers"


def transformer_blocks(model: ModelInfo) -> dict[str, dict[str, TensorSpec]]:
    """The blocks of the language model, by name."""
    blocks: dict[str, dict[str, TensorSpec]] = defaultdict(dict)
    for name, tensor in model.tensors.items():
        if match := _BLOCK_TENSOR.fullmatch(name):
            blocks[match[1]][match[2]] = tensor
    return blocks


def unknown_tensor(block: Block, family: Smoothing) -> str | None:
    """A tensor that the architecture does not account for. It might read a norm, so the block cannot be folded."""
    patterns = [COMMON_MODULES, family.others]
    for norm in family.norms:
        patterns += [re.escape(norm.name), norm.consumers]
    known = re.compile(rf"({'|'.join(filter(None, patterns))})(\.bias)?")
    return next((t.name for key, t in block.items() if not known.fullmatch(key) or t.dtype not in FLOAT_DTYPES), None)


def smoothing_groups(block: Block, family: Smoothing, model: ModelInfo) -> Iterator[SmoothingGroup]:
    yield from _norm_groups(block, family)
    for key, producer in block.items():
        if family.values and re.fullmatch(family.values, key):
            for consumer in _siblings(block, key, _OUTPUT_PROJECTIONS):
                yield from _value_group(key, producer, consumer, model)
        gated = family.gated_up_projs and re.fullmatch(family.gated_up_projs, key)
        squared = family.ungated_up_projs and re.fullmatch(family.ungated_up_projs, key)
        if gated or (squared and model.setting("mlp_hidden_act") == "relu2"):
            for consumer in _siblings(block, key, _DOWN_PROJECTIONS):
                length = consumer.shape[1]
                if producer.shape[0] == length * (2 if key.endswith("gate_up_proj") else 1):
                    yield SmoothingGroup(producer, (consumer.name,), length, degree=1 if gated else 2)


def _norm_groups(block: Block, family: Smoothing) -> Iterator[SmoothingGroup]:
    seen = set()
    for norm in family.norms:
        if norm.name in seen or norm.name not in block or (norm.only_with and norm.only_with not in block):
            continue
        seen.add(norm.name)
        weight = block[norm.name]
        consumers = [tensor for key, tensor in block.items() if re.fullmatch(norm.consumers, key)]
        if len(weight.shape) != 1 or not weight.size or not consumers or any(len(t.shape) < 2 for t in consumers):
            continue
        group = SmoothingGroup(weight, tuple(tensor.name for tensor in consumers), weight.size, norm.offset)
        if norm.per_head:
            group = replace(group, head_size=weight.size, repeats=consumers[0].shape[-1] // weight.size)
        yield group


def _siblings(block: Block, key: str, names: tuple[str, ...]) -> list[TensorSpec]:
    """The matrices with these names in the same module as the matrix `key`. Fused experts have none."""
    found = (block.get(f"{key.rpartition('.')[0]}.{name}") for name in names)
    return [tensor for tensor in found if tensor and len(tensor.shape) == len(block[key].shape) == 2]


def _value_group(key: str, producer: TensorSpec, consumer: TensorSpec, model: ModelInfo) -> Iterator[SmoothingGroup]:
    """The group of an attention's values and its output projection, if their shapes agree with the config."""
    heads = model.setting("num_attention_heads")
    kv_heads = model.setting("num_key_value_heads") or heads
    if not (isinstance(heads, int) and isinstance(kv_heads, int) and 0 < kv_heads <= heads):
        return
    size, rows = consumer.shape[1] // heads, producer.shape[0]
    if key.endswith("kv_b_proj"):  # in latent attention, each head has its rows of keys and then its rows of values
        key_size = model.setting("qk_nope_head_dim")
        if isinstance(key_size, int) and rows == heads * (key_size + size):
            yield SmoothingGroup(producer, (consumer.name,), heads * size, sections=heads)
        return
    length, repeats = size * kv_heads, heads // kv_heads
    if rows == length * (repeats + 2 if key.endswith("qkv_proj") else 1):
        yield SmoothingGroup(producer, (consumer.name,), length, head_size=size, repeats=repeats)
