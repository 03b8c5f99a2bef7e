"""DeepSeek-V2 and V3, with multi-head latent attention."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

from qconvert.checkpoint.placement import Piece, Placement, renamed
from qconvert.fields import Json
from qconvert.models.gguf import rope
from qconvert.models.gguf.architectures.base import ModelTensor
from qconvert.models.gguf.architectures.decoder import Decoder, Tensors, expert_keys, sizes
from qconvert.models.gguf.model import Shape
from qconvert.models.gguf.settings import Settings, shortest_decimal

_SOFTMAX, _SIGMOID = 1, 2
_LATENT_SIZES = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_LATENT_SIZES |= {"v_head_dim": 128}


class _Deepseek(Decoder):
    name = "deepseek2"
    aliases = {"num_experts": "n_routed_experts", "num_local_experts": "n_routed_experts"}
    keys = Decoder.keys | expert_keys("n_routed_experts")
    keys |= {
        "attention.kv_lora_rank": "kv_lora_rank",
        "rope.dimension_count": "qk_rope_head_dim",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_count": "n_shared_experts",
        "expert_weights_scale": "routed_scaling_factor",
    }
    fixed = Decoder.fixed | {"moe_layer_freq": (1,), "rope_interleave": (True,)}
    rope_types = ("default", "yarn")

    gating: ClassVar[int]

    @cached_property
    def head_size(self) -> int:
        """Only the rotated part."""
        return self.config.count("qk_rope_head_dim")

    @cached_property
    def query_rank(self) -> int:
        return self.config.count("q_lora_rank", 0, least=0)

    @cached_property
    def dense_layers(self) -> int:
        return self.config.count("first_k_dense_replace", 0, least=0)

    @cached_property
    def latent_sizes(self) -> tuple[int, ...]:
        """The rank of the keys and values, and a head's unrotated key size and value size."""
        return tuple(self.config.count(key) for key in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))

    def attention(self, block: str, layer: int) -> Tensors:
        module, heads, (rank, unrotated, value) = f"{block}.self_attn", self.heads, self.latent_sizes
        query_rows = heads * (unrotated + self.head_size)
        if self.query_rank:
            yield from self.linear(f"{module}.q_a_proj", self.query_rank, self.hidden)
            yield self.norm(f"{module}.q_a_layernorm", self.query_rank)
            yield from self.linear(f"{module}.q_b_proj", query_rows, self.query_rank)
        else:
            yield from self.linear(f"{module}.q_proj", query_rows, self.hidden)
        yield from self.linear(f"{module}.kv_a_proj_with_mqa", rank + self.head_size, self.hidden)
        yield self.norm(f"{module}.kv_a_layernorm", rank)
        yield from self.linear(f"{module}.o_proj", self.hidden, heads * value)

        whole = self.whole(f"{module}.kv_b_proj.weight", heads * (unrotated + value), rank)
        keys, values = (self.stored_name(f"{module}.{name}_b_proj.weight") for name in "kv")
        if whole.placement.pieces[0].name in self.shapes and keys not in self.shapes:  # an older GGUF file
            yield whole
            return
        # llama.cpp multiplies the queries by the keys' half, so that it can cache the latent vectors.
        strides = (unrotated + value, 1)
        pieces = (
            Piece(keys, (heads, rank, unrotated), (heads, unrotated), strides, transposed=True),
            Piece(values, (heads, value, rank), (heads, value), strides, first=unrotated),
        )
        yield ModelTensor(whole.name, whole.shape, Placement(pieces, rank))

    def feed_forward(self, block: str, layer: int) -> Tensors:
        if layer < self.dense_layers:
            yield from super().feed_forward(block, layer)
            return
        width = self.config.count("moe_intermediate_size")
        yield from self.experts(f"{block}.mlp", layer, width)
        yield from self.mlp(f"{block}.mlp.shared_experts", width * self.config.count("n_shared_experts"))
        if self.gating == _SIGMOID:
            bias, shape = f"{block}.mlp.gate.e_score_correction", (self.expert_count,)
            yield ModelTensor(f"{bias}_bias", shape, renamed(self.stored_name(f"{bias}.bias"), shape))

    def head_keys(self) -> Json:
        """llama.cpp treats the latent vector as the key and value of a single head."""
        rank, unrotated, value = self.latent_sizes
        if self.query_rank and (self.layers in (26, 27) or (self.layers, self.vocabulary) == (48, 128256)):
            raise self.config.unsupported("q_lora_rank", f"llama.cpp assumes none in a model of {self.layers} layers")
        return {
            "attention.head_count_kv": 1,
            "attention.key_length": rank + self.head_size,
            "attention.value_length": rank,
            "attention.key_length_mla": unrotated + self.head_size,
            "attention.value_length_mla": value,
            "attention.q_lora_rank": self.query_rank,
        }

    def metadata(self) -> Json:
        keys = super().metadata() | {"leading_dense_block_count": self.dense_layers, "expert_gating_func": self.gating}
        keys["expert_weights_norm"] = bool(self.config.get("norm_topk_prob"))
        if (parameters := self.rope_parameters).get("rope_type") == "yarn":
            # llama.cpp scales the attention logits by this multiplier's scale, and the rotated values by 1.
            multiplier = parameters.number("mscale_all_dim")
            if not math.isclose(parameters.number("mscale"), multiplier):
                raise parameters.unsupported("mscale", "llama.cpp assumes that it equals mscale_all_dim")
            parameters.require("attention_factor", 1.0)
            keys.pop(rope.ATTENTION_FACTOR_KEY, None)
            keys[rope.LOG_MULTIPLIER_KEY] = 0.1 * multiplier
        return keys | self.group_keys()

    def group_keys(self) -> Json:
        groups = self.config.count("n_group", 1)
        used = self.config.count("topk_group", groups, most=groups)
        if used == groups:  # This limits nothing, and llama.cpp would abort.
            return {}
        if self.expert_count % groups or self.expert_count == groups:
            raise self.config.unsupported("n_group", "llama.cpp needs equal groups of at least two experts")
        return {"expert_group_count": groups, "expert_group_used_count": used}

    @classmethod
    def recognizes(cls, architecture: str, file: Settings) -> bool:
        # llama.cpp knows the first files of GLM-4.7-Flash, which lack the key, by their sizes.
        is_glm = file.get("block_count") in (47, 48) and file.get("vocab_size") == 154880
        gating = file.get("expert_gating_func") or (_SIGMOID if is_glm else _SOFTMAX)
        return architecture == cls.name and gating == cls.gating

    @classmethod
    def recover_heads(cls, file: Settings, heads: int, hidden: int) -> Json:
        suffix, rotated = "_mla" if file.get("attention.key_length_mla") else "", file.count("rope.dimension_count")
        return {
            "num_key_value_heads": heads,
            "head_dim": rotated,
            "qk_nope_head_dim": file.count(f"attention.key_length{suffix}", least=rotated + 1) - rotated,
            "v_head_dim": file.count(f"attention.value_length{suffix}"),
            "q_lora_rank": file.count("attention.q_lora_rank", 0, least=0) or None,
        }

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        file.values = {**file.values, "expert_weights_scale": file.get("expert_weights_scale") or 1.0}
        config = super().recover(file, shapes)
        if (scaling := config["rope_scaling"]) and scaling["rope_type"] == "yarn":
            multiplier = shortest_decimal(round(10 * file.number(rope.LOG_MULTIPLIER_KEY), 6))
            scaling |= {"mscale": multiplier, "mscale_all_dim": multiplier}
        groups = file.count("expert_group_count", 1, least=0) or 1
        return config | {
            "first_k_dense_replace": file.count("leading_dense_block_count", 0, least=0),
            "norm_topk_prob": bool(file.get("expert_weights_norm")),
            "n_group": groups,
            "topk_group": file.count("expert_group_used_count", groups, least=0) or groups,
        }


class DeepseekV2(_Deepseek):
    model_types, model_class = ("deepseek_v2",), "DeepseekV2ForCausalLM"
    defaults = sizes(32, 4096, 11008, 32, None, 2048) | _LATENT_SIZES | {"topk_method": "greedy"}
    defaults |= {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407}
    defaults |= {"routed_scaling_factor": 1.0}
    fixed = _Deepseek.fixed | {"scoring_func": ("softmax",), "norm_topk_prob": (False,)}
    fixed |= {"topk_method": ("greedy", "group_limited_greedy")}
    gating = _SOFTMAX

    def group_keys(self) -> Json:
        keys = super().group_keys() if self.config.get("topk_method") == "group_limited_greedy" else {}
        if keys:
            self.notes.append(
                "llama.cpp ranks each group of experts by its two best scores, and this model by its best one, "
                "so some tokens go to other experts."
            )
        return keys

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        config = super().recover(file, shapes)
        return config | {"topk_method": "group_limited_greedy" if config["n_group"] > 1 else "greedy"}


class DeepseekV3(_Deepseek):
    model_types, model_class = ("deepseek_v3",), "DeepseekV3ForCausalLM"
    defaults = sizes(61, 7168, 18432, 128, 128, 4096) | _LATENT_SIZES | {"first_k_dense_replace": 3}
    defaults |= {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048, "n_group": 8}
    defaults |= {"topk_group": 4, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
    fixed = _Deepseek.fixed | {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}
    gating = _SIGMOID
