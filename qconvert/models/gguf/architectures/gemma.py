"""Gemma 2 and Gemma 3."""

from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

from qconvert.fields import Json
from qconvert.models.gguf import rope
from qconvert.models.gguf.architectures.base import GELUS
from qconvert.models.gguf.architectures.decoder import WINDOW_KEY, SlidingDecoder, sizes
from qconvert.models.gguf.model import Shape
from qconvert.models.gguf.settings import Settings

_SOFT_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_FINAL_CAP = "final_logit_softcapping"


class _Gemma(SlidingDecoder):
    defaults = sizes(26, 2304, 9216, 8, 4, 8192) | {"head_dim": 256, "query_pre_attn_scalar": 256}
    defaults |= {"sliding_window": 4096, "tie_word_embeddings": True}
    fixed = {"hidden_activation": GELUS, "attention_bias": (False,), "use_bidirectional_attention": (False,)}
    norms = (*SlidingDecoder.norms, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    norm_values = "plus-one"

    layers_of_27b: ClassVar[int]
    """llama.cpp has no key for the attention scale. It recognizes the one model that differs by its depth."""

    @classmethod
    def _query_scalar(cls, layers: int, hidden: int, heads: int, head_size: int) -> int:
        return hidden // heads if layers == cls.layers_of_27b else head_size

    def metadata(self) -> Json:
        scalar = self._query_scalar(self.layers, self.hidden, self.heads, self.head_size)
        self.config.require("query_pre_attn_scalar", scalar)
        return super().metadata()

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        config = super().recover(file, shapes)
        values = (config[key] for key in ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim"))
        return config | {"query_pre_attn_scalar": cls._query_scalar(*values)}


class Gemma2(_Gemma):
    name, model_types, model_class = "gemma2", ("gemma2",), "Gemma2ForCausalLM"
    defaults = _Gemma.defaults | _SOFT_CAPS
    keys = _Gemma.keys | {key: key for key in _SOFT_CAPS}
    head = "tied"
    layers_of_27b = 46

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        file.values = {**_SOFT_CAPS, **file.values}  # llama.cpp's defaults
        return super().recover(file, shapes)


class Gemma3(_Gemma):
    """Its sliding layers have their own rope, which is not scaled."""

    name, model_types, model_class = "gemma3", ("gemma3_text",), "Gemma3ForCausalLM"
    defaults = _Gemma.defaults | {"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
    fixed = _Gemma.fixed | {"attn_logit_softcapping": (None,)}
    qk_norms = True
    period = 6
    layers_of_27b = 62

    def _rope_of(self, layer_type: str) -> Json:
        return Settings(self.config.section("rope_parameters")).section(layer_type)

    @cached_property
    def rope_parameters(self) -> Settings:
        return rope.parameters_of(self.config, self._rope_of("full_attention") | self.config.section("rope_scaling"))

    def metadata(self) -> Json:
        keys, local = super().metadata(), Settings(self._rope_of("sliding_attention"))
        local.require("rope_type", "default")
        if rope.ATTENTION_FACTOR_KEY in keys:
            raise self.rope_parameters.unsupported("attention_factor", "llama.cpp would scale the sliding layers too")
        keys["rope.freq_base_swa"] = local.number("rope_theta", self.config.get("rope_local_base_freq"))
        return keys | ({_FINAL_CAP: self.config.number(_FINAL_CAP)} if self.config.get(_FINAL_CAP) else {})

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        config = super().recover(file, shapes)
        if not file.get(WINDOW_KEY):
            config["layer_types"] = ["full_attention"] * len(config["layer_types"])
        config["rope_local_base_freq"] = file.number("rope.freq_base_swa", 10000.0)
        return config | {_FINAL_CAP: file.number(_FINAL_CAP) if file.get(_FINAL_CAP) else None}
