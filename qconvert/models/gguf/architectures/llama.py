"""Llama, and the Mistral models that llama.cpp runs with the same code."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from qconvert.fields import Json
from qconvert.models.gguf import rope
from qconvert.models.gguf.architectures.decoder import Decoder, Tensors, expert_keys, sizes
from qconvert.models.gguf.model import Shape
from qconvert.models.gguf.settings import Settings

_TEMPERATURE_KEY = "attention.temperature_scale"


class Llama(Decoder):
    name, model_class = "llama", "LlamaForCausalLM"
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    defaults = sizes(32, 4096, 11008, 32, None, 2048)
    fixed = {key: allowed for key, allowed in Decoder.fixed.items() if not key.endswith("_bias")}
    rope_types = (*Decoder.rope_types, "llama3", "longrope")

    def linear(self, module: str, rows: int, columns: int) -> Tensors:
        weight, bias = self.biased(module, rows, columns)
        has_bias = self.config.get("attention_bias" if ".self_attn." in module else "mlp_bias")
        for tensor in (weight, replace(bias, optional=True)) if has_bias else (weight,):
            if module.endswith(("q_proj", "k_proj")):
                # transformers rotates value i of a head with value i + half, and llama.cpp with its neighbour.
                size, half = self.head_size, self.head_size // 2
                piece = replace(tensor.placement.pieces[0], sizes=(rows // size, half, 2), strides=(size, 1, half))
                tensor = replace(tensor, placement=replace(tensor.placement, pieces=(piece,)))
            yield tensor

    def store_rope(self) -> rope.StoredRope:
        return rope.store_as_divisors(self.rope_parameters, super().store_rope())

    @classmethod
    def recognizes(cls, architecture: str, file: Settings) -> bool:
        return architecture in ("llama", "mistral3")

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        biases = [name for name in shapes if name.endswith(".bias")]
        flags = {"attention_bias": ".attn_", "mlp_bias": ".ffn_"}
        return super().recover(file, shapes) | {
            key: True for key, part in flags.items() if any(part in name for name in biases)
        }


class Mistral(Llama):
    model_types, model_class = ("mistral", "ministral"), "MistralForCausalLM"
    defaults = sizes(32, 4096, 14336, 32, 8, 131072) | {"sliding_window": 4096}
    fixed = Decoder.fixed

    @classmethod
    def recognizes(cls, architecture: str, file: Settings) -> bool:
        return False  # Without its sliding window, which the file lacks, it is Llama.


class Mixtral(Llama):
    model_types, model_class = ("mixtral",), "MixtralForCausalLM"
    defaults = sizes(32, 4096, 14336, 32, 8, 131072) | {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
    defaults |= {"num_local_experts": 8, "num_experts_per_tok": 2}
    aliases = {"num_experts": "num_local_experts"}
    keys = Llama.keys | expert_keys("num_local_experts")
    fixed = Decoder.fixed

    def feed_forward(self, block: str, layer: int) -> Tensors:
        return self.experts(
            f"{block}.block_sparse_moe", layer, self.config.count("intermediate_size"), ("w1", "w3", "w2")
        )

    @classmethod
    def recognizes(cls, architecture: str, file: Settings) -> bool:
        return architecture == cls.name and bool(file.get("expert_count"))


class Ministral3(Llama):
    """It scales its queries by their position."""

    name, model_types, model_class = "mistral3", ("ministral3",), "Ministral3ForCausalLM"
    defaults = sizes(34, 4096, 14336, 32, 8, 262144) | {"head_dim": 128, "rms_norm_eps": 1e-5}
    defaults["rope_parameters"] = {
        "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, rope.ORIGINAL_CONTEXT: 16384,
        "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
    }  # fmt: skip
    fixed = Decoder.fixed
    rope_types = ("yarn",)
    reads_yarn_betas = True

    def metadata(self) -> Json:
        keys, parameters = super().metadata(), self.rope_parameters
        keys |= {f"rope.scaling.yarn_{key}": parameters.number(key, value) for key, value in rope.BETAS.items()}
        if parameters.get("mscale_all_dim"):
            # llama.cpp divides YaRN's scale by the one for this multiplier.
            keys[rope.LOG_MULTIPLIER_KEY] = multiplier = parameters.number("mscale_all_dim")
            correction = keys.pop(rope.ATTENTION_FACTOR_KEY, 1.0) * rope.yarn_scale(
                keys["rope.scaling.factor"], multiplier
            )
            if abs(correction - 1) > 1e-6:
                keys[rope.ATTENTION_FACTOR_KEY] = correction
        return keys | {_TEMPERATURE_KEY: _temperature(parameters, "llama_4_scaling_beta")}

    @classmethod
    def recognizes(cls, architecture: str, file: Settings) -> bool:
        return architecture == cls.name and file.get("rope.scaling.type") == "yarn"

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        config = super().recover(file, shapes)
        scaling = config["rope_scaling"]
        scaling |= {key: file.number(f"rope.scaling.yarn_{key}", value) for key, value in rope.BETAS.items()}
        scaling |= {"rope_theta": config["rope_theta"], "llama_4_scaling_beta": _temperature(file, _TEMPERATURE_KEY)}
        if file.get(rope.LOG_MULTIPLIER_KEY):
            scaling |= {"mscale": 1.0, "mscale_all_dim": file.number(rope.LOG_MULTIPLIER_KEY)}
            if "attention_factor" in scaling:
                scaling["attention_factor"] /= rope.yarn_scale(scaling["factor"], scaling["mscale_all_dim"])
        return config


def _temperature(settings: Settings, key: str) -> float:
    return settings.number(key) if settings.get(key) else 0.0
