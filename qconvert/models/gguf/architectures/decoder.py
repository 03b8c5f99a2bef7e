"""The decoder that most architectures vary: RMS norms, grouped-query attention with rope, and a gated MLP."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Literal

from qconvert.checkpoint.placement import Piece, Placement
from qconvert.fields import Json
from qconvert.models.gguf import rope
from qconvert.models.gguf.architectures.base import GgufArchitecture, ModelTensor
from qconvert.models.gguf.model import Shape
from qconvert.models.gguf.settings import Settings, Unsupported

Tensors = Iterator[ModelTensor]

PATTERN_KEY = "attention.sliding_window_pattern"
WINDOW_KEY = "attention.sliding_window"

# These are far above any real model's sizes, and bound the work that a damaged header can cause.
_MAX_HEAD_SIZE = 2**14
_MAX_EXPERTS_IN_ALL_LAYERS = 2**16


def sizes(layers: int, hidden: int, intermediate: int, heads: int, kv_heads: int | None, context: int) -> Json:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
    }


def expert_keys(count: str) -> dict[str, str]:
    return {"expert_count": count, "expert_used_count": "num_experts_per_tok"}


class Decoder(GgufArchitecture):
    keys = GgufArchitecture.keys | {"attention.layer_norm_rms_epsilon": "rms_norm_eps"}
    fixed = {"hidden_act": ("silu", "swish"), "attention_bias": (False,), "mlp_bias": (False,), "is_causal": (True,)}

    norms: ClassVar[tuple[str, ...]] = ("input_layernorm", "post_attention_layernorm")
    norm_values: ClassVar[Literal["same", "plus-one"]] = "same"
    qk_norms: ClassVar[bool] = False
    heads_fill_hidden: ClassVar[bool] = False
    """Whether llama.cpp assumes that the heads together are as wide as the hidden state."""
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn", "dynamic")
    partial_rope: ClassVar[bool] = False
    reads_yarn_betas: ClassVar[bool] = False

    @cached_property
    def kv_heads(self) -> int:
        count = self.config.count("num_key_value_heads", self.heads)
        if self.heads % count:
            raise self.config.unsupported("num_key_value_heads", f"it must divide the {self.heads} heads")
        return count

    @cached_property
    def head_size(self) -> int:
        return self.config.count("head_dim", self.hidden // self.heads, most=_MAX_HEAD_SIZE)

    @cached_property
    def rope_parameters(self) -> Settings:
        return rope.parameters_of(self.config)

    @cached_property
    def expert_count(self) -> int:
        count = self.config.count(self.keys["expert_count"], most=_MAX_EXPERTS_IN_ALL_LAYERS // self.layers)
        self.config.count("num_experts_per_tok", most=count)
        return count

    # Tensors

    def tensors(self) -> Tensors:
        yield self.whole(self.embedding, self.vocabulary, self.hidden)
        for layer in range(self.layers):
            block = f"model.layers.{layer}"
            yield from (self.norm(f"{block}.{norm}", self.hidden) for norm in self.norms)
            yield from self.attention(block, layer)
            yield from self.feed_forward(block, layer)
        yield self.norm("model.norm", self.hidden)
        if self.head != "tied":
            yield self.output_head()

    def norm(self, module: str, size: int) -> ModelTensor:
        tensor = self.whole(f"{module}.weight", size)
        return replace(tensor, placement=replace(tensor.placement, values=self.norm_values))

    def linear(self, module: str, rows: int, columns: int) -> Tensors:
        yield self.whole(f"{module}.weight", rows, columns)

    def attention(self, block: str, layer: int) -> Tensors:
        for name, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads)):
            yield from self.linear(f"{block}.self_attn.{name}_proj", heads * self.head_size, self.hidden)
        yield from self.linear(f"{block}.self_attn.o_proj", self.hidden, self.heads * self.head_size)
        if self.qk_norms:
            yield from (self.norm(f"{block}.self_attn.{name}_norm", self.head_size) for name in "qk")

    def feed_forward(self, block: str, layer: int) -> Tensors:
        return self.mlp(f"{block}.mlp", self.config.count("intermediate_size"))

    def mlp(self, module: str, width: int) -> Tensors:
        yield from self.linear(f"{module}.gate_proj", width, self.hidden)
        yield from self.linear(f"{module}.up_proj", width, self.hidden)
        yield from self.linear(f"{module}.down_proj", self.hidden, width)

    def experts(
        self, module: str, layer: int, width: int, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    ) -> Tensors:
        """A router and its experts, separate or fused. GGUF has a stack [experts, out, in] for each projection."""
        count, hidden = self.expert_count, self.hidden
        yield self.whole(f"{module}.gate.weight", count, hidden)
        gate, up, down = (self.expert_stack(layer, name) for name in ("gate", "up", "down"))
        if fused := self._fused_shapes:
            inputs_first = fused == {"gate_up_proj": (hidden, 2 * width), "down_proj": (width, hidden)}
            halves = tuple(
                Piece(stack, (count, width, hidden), (count, width), (2 * width, 1), first)
                for stack, first in ((gate, 0), (up, width))
            )
            whole = (Piece(down, (count, hidden, width), (count * hidden,)),)
            for name, pieces, rows, columns in ("gate_up", halves, 2 * width, hidden), ("down", whole, hidden, width):
                shape = (count, columns, rows) if inputs_first else (count, rows, columns)
                yield ModelTensor(f"{module}.experts.{name}_proj", shape, Placement(pieces, columns, inputs_first))
            return
        shapes = (width, hidden), (width, hidden), (hidden, width)
        for expert in range(count):
            for name, stack, (rows, columns) in zip(names, (gate, up, down), shapes, strict=True):
                piece = Piece(stack, (count, rows, columns), (rows,), start=expert * rows)
                yield ModelTensor(
                    f"{module}.experts.{expert}.{name}.weight", (rows, columns), Placement((piece,), columns)
                )

    def expert_stack(self, layer: int, projection: str, suffix: str = "weight") -> str:
        return self.stored_name(f"model.layers.{layer}.mlp.experts.{projection}_proj.{suffix}")

    @cached_property
    def _fused_shapes(self) -> dict[str, Shape]:
        """The shape of one expert in each fused stack. Qwen3-VL's are [in, out]."""
        stacks = {name.rpartition(".experts.")[2]: shape[1:] for name, shape in self.shapes.items()}
        return {name: stacks[name] for name in ("gate_up_proj", "down_proj") if name in stacks}

    # Keys

    def metadata(self) -> Json:
        keys = super().metadata() | {"vocab_size": self.vocabulary} | self.head_keys()
        stored = self.store_rope()
        self.constants, self.notes = stored.constants, [*self.notes, *stored.notes]
        return keys | stored.keys | self.window_keys()

    def head_keys(self) -> Json:
        if self.heads_fill_hidden and self.heads * self.head_size != self.hidden:
            raise self.config.unsupported("head_dim", f"llama.cpp assumes {self.hidden / self.heads:g}")
        lengths = dict.fromkeys(["attention.key_length", "attention.value_length"], self.head_size)
        return {"attention.head_count_kv": self.kv_heads} | lengths

    def store_rope(self) -> rope.StoredRope:
        parameters = self.rope_parameters
        parameters.require("rope_type", *self.rope_types)
        fraction = parameters.number("partial_rotary_factor", 1.0)
        if not self.partial_rope or fraction > 1:
            parameters.require("partial_rotary_factor", 1.0)
        if not self.reads_yarn_betas and parameters.get("rope_type") == "yarn":
            for key, value in rope.BETAS.items():
                parameters.require(key, value)
        return rope.store(parameters, int(self.head_size * fraction), self.context)

    def window_keys(self) -> Json:
        """By default there are none, since llama.cpp has a sliding window for only a few architectures."""
        slides = self.config.get("use_sliding_window", True) and self.config.get("sliding_window")
        if slides and (window := self.config.count("sliding_window")) < self.context:
            self.notes.append(
                f"llama.cpp ignores this model's sliding window, so its results differ after {window} tokens."
            )
        return {}

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        config = super().recover(file, shapes)
        config |= cls.recover_heads(file, config["num_attention_heads"], config["hidden_size"])
        size = config["head_dim"]
        rotated = file.count("rope.dimension_count", size, least=2, most=size)
        if rotated != size:
            fraction = rotated / size  # transformers rounds the product down
            config["partial_rotary_factor"] = (
                fraction if int(size * fraction) == rotated else math.nextafter(fraction, 1)
            )
        return config | rope.recover(file, rotated)

    @classmethod
    def recover_heads(cls, file: Settings, heads: int, hidden: int) -> Json:
        size = file.count("attention.key_length", hidden // heads, least=2, most=_MAX_HEAD_SIZE)
        return {"num_key_value_heads": file.count("attention.head_count_kv", heads), "head_dim": size}

    def full_attention_period(self, other: str, period: int) -> int:
        """The n for which every nth layer has full attention and the rest the `other` type. `period` is preferred."""
        given = self.config.get("layer_types", periodic_layers(other, period, self.layers))
        for candidate in (period, *range(1, self.layers + 2)):
            if periodic_layers(other, candidate, self.layers) == given:
                return candidate
        raise Unsupported(f"llama.cpp needs layer_types to be {other}, with full_attention in every nth layer")


class SlidingDecoder(Decoder):
    """A decoder in which every nth layer has full attention, and the others a sliding window."""

    period: ClassVar[int] = 2
    """llama.cpp's default for n."""

    def window_keys(self) -> Json:
        period = self.full_attention_period(
            "sliding_attention", self.config.count("sliding_window_pattern", self.period)
        )
        keys = {WINDOW_KEY: self.config.count("sliding_window")}
        return keys if period == self.period else keys | {PATTERN_KEY: period}

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        config = super().recover(file, shapes)
        if isinstance(pattern := file.get(PATTERN_KEY), list | tuple):
            types = ["sliding_attention" if slides else "full_attention" for slides in pattern]
        else:
            layers = min(config["num_hidden_layers"], len(shapes))
            types = periodic_layers("sliding_attention", file.count(PATTERN_KEY, cls.period), layers)
        window = file.count(WINDOW_KEY, 0, least=0) or cls.defaults["sliding_window"]
        return config | {"sliding_window": window, "layer_types": types}


def periodic_layers(other: str, period: int, layers: int) -> list[str]:
    return [other if (layer + 1) % period else "full_attention" for layer in range(layers)]
