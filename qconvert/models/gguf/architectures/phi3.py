"""Phi-3 and Phi-4, whose fused projections stay fused."""

from collections.abc import Mapping
from functools import cached_property

from qconvert.fields import Json
from qconvert.models.gguf import rope
from qconvert.models.gguf.architectures.decoder import WINDOW_KEY, Decoder, Tensors, sizes
from qconvert.models.gguf.model import Shape
from qconvert.models.gguf.settings import Settings


class Phi3(Decoder):
    name, model_types, model_class = "phi3", ("phi3",), "Phi3ForCausalLM"
    defaults = sizes(32, 3072, 8192, 32, None, 4096) | {"rms_norm_eps": 1e-5, rope.ORIGINAL_CONTEXT: 4096}
    fixed = Decoder.fixed | {"lm_head_bias": (False,)}
    rope_types = ("default", "longrope")
    heads_fill_hidden = partial_rope = True

    @cached_property
    def rope_parameters(self) -> Settings:
        parameters = rope.parameters_of(self.config)
        is_old_name = parameters.get("rope_type") == "yarn"  # The first Phi-3 configs call LongRoPE that.
        return Settings({**parameters.values, "rope_type": "longrope"}) if is_old_name else parameters

    def attention(self, block: str, layer: int) -> Tensors:
        rows = (self.heads + 2 * self.kv_heads) * self.head_size
        yield from self.linear(f"{block}.self_attn.qkv_proj", rows, self.hidden)
        yield from self.linear(f"{block}.self_attn.o_proj", self.hidden, self.heads * self.head_size)

    def mlp(self, module: str, width: int) -> Tensors:
        yield from self.linear(f"{module}.gate_up_proj", 2 * width, self.hidden)
        yield from self.linear(f"{module}.down_proj", self.hidden, width)

    def metadata(self) -> Json:
        return super().metadata() | {rope.ORIGINAL_CONTEXT_KEY: self.rope_parameters.count(rope.ORIGINAL_CONTEXT)}

    def window_keys(self) -> Json:
        """llama.cpp reads this key, but does not apply the window."""
        return super().window_keys() | {WINDOW_KEY: self.config.count("sliding_window", 0, least=0)}

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        config = super().recover(file, shapes)
        config[rope.ORIGINAL_CONTEXT] = file.count(rope.ORIGINAL_CONTEXT_KEY, config["max_position_embeddings"])
        return config | {"sliding_window": file.count(WINDOW_KEY, 0, least=0) or None}
