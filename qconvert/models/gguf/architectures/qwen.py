"""Qwen2 and Qwen3, with their mixtures of experts and the text models of their vision-language models."""

from collections.abc import Mapping
from typing import ClassVar

from qconvert.fields import Json
from qconvert.models.gguf.architectures.decoder import Decoder, Tensors, expert_keys, sizes
from qconvert.models.gguf.model import Shape
from qconvert.models.gguf.settings import Settings

_SECTIONS_KEY = "rope.dimension_sections"
_DEEPSTACK_KEY = "n_deepstack_layers"
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}


class Qwen2(Decoder):
    name, model_class = "qwen2", "Qwen2ForCausalLM"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)
    defaults = sizes(32, 4096, 22016, 32, 32, 32768) | _NO_WINDOW
    fixed = {key: allowed for key, allowed in Decoder.fixed.items() if key != "attention_bias"}
    heads_fill_hidden = True

    def linear(self, module: str, rows: int, columns: int) -> Tensors:
        yield from super().linear(module, rows, columns)
        if module.endswith(("q_proj", "k_proj", "v_proj")):
            yield self.whole(f"{module}.bias", rows)


class Qwen3(Decoder):
    name, model_types, model_class = "qwen3", ("qwen3",), "Qwen3ForCausalLM"
    defaults = Qwen2.defaults | {"head_dim": 128}
    qk_norms = True


class Qwen3Moe(Decoder):
    name, model_types, model_class = "qwen3moe", ("qwen3_moe",), "Qwen3MoeForCausalLM"
    defaults = sizes(24, 2048, 6144, 32, 4, 32768) | _NO_WINDOW
    defaults |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False}
    aliases = {"num_local_experts": "num_experts"}
    keys = Decoder.keys | expert_keys("num_experts") | {"expert_feed_forward_length": "moe_intermediate_size"}
    fixed = Decoder.fixed | {"norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)}
    qk_norms = True

    def feed_forward(self, block: str, layer: int) -> Tensors:
        return self.experts(f"{block}.mlp", layer, self.config.count("moe_intermediate_size"))

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        width = file.count("feed_forward_length") // file.count("expert_used_count")
        file.values = {"expert_feed_forward_length": width, **file.values}  # llama.cpp's default
        return super().recover(file, shapes) | {"norm_topk_prob": True}


class MultimodalRope(Decoder):
    """Its rope has sections for time, height and width. For text they all hold the position, as in plain rope.

    So a restored config can name the plain text model, which transformers can build without a vision tower. It keeps
    the sections in a setting that transformers ignores.
    """

    sections: ClassVar[list[int]]

    def metadata(self) -> Json:
        keys = super().metadata()
        given = self.rope_parameters.get("mrope_section", self.config.get("mrope_section", self.sections))
        if not isinstance(given, list) or len(given) not in (3, 4):
            raise self.rope_parameters.unsupported("mrope_section", "it must be three integers")
        sections = [Settings({"mrope_section": size}).count("mrope_section", least=0) for size in given]
        return keys | {_SECTIONS_KEY: [*sections, 0][:4]}

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        sections = file.get(_SECTIONS_KEY, cls.sections)
        if not isinstance(sections, list | tuple):
            raise file.unsupported(_SECTIONS_KEY, "it must be four integers")
        return super().recover(file, shapes) | {"mrope_section": list(sections[:3])}


class Qwen2Vl(MultimodalRope, Qwen2):
    name, model_types, restored_as = "qwen2vl", ("qwen2_vl_text", "qwen2_5_vl_text"), "qwen2"
    defaults = sizes(80, 8192, 29568, 64, 8, 32768) | _NO_WINDOW | {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
    sections = [16, 24, 24]

    def metadata(self) -> Json:
        self.notes.append("llama.cpp ignores the epsilon of this architecture's norms, so its results differ a little.")
        return super().metadata()


class _Deepstack(MultimodalRope):
    """An image's features are added to the outputs of the first few layers."""

    sections = [24, 20, 20]

    def metadata(self) -> Json:
        features = self.config.section("vision_config").get("deepstack_visual_indexes", [8, 16, 24])
        count = self.config.count(_DEEPSTACK_KEY, len(features) if isinstance(features, list) else 0, least=0)
        # Without this key, Ollama assumes that the file has a vision tower, and crashes.
        return super().metadata() | {_DEEPSTACK_KEY: count, "vision.block_count": 0}

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        return super().recover(file, shapes) | {_DEEPSTACK_KEY: file.count(_DEEPSTACK_KEY, 0, least=0)}


class Qwen3Vl(_Deepstack, Qwen3):
    name, model_types, restored_as = "qwen3vl", ("qwen3_vl_text",), "qwen3"
    defaults = sizes(32, 4096, 22016, 32, 32, 128000) | {"head_dim": 128, "rope_theta": 500000.0}


class Qwen3VlMoe(_Deepstack, Qwen3Moe):
    name, model_types, restored_as = "qwen3vlmoe", ("qwen3_vl_moe_text",), "qwen3_moe"
    defaults = sizes(24, 2048, 5632, 16, 16, 128000) | {"rope_theta": 500000.0}
    defaults |= {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
