"""What `vllm_end_to_end` runs, and the limit for each case."""

from typing import Any, NamedTuple

from tests.runtimes.cases import SCHEMES as SERVING_SCHEMES
from tests.support.families import FAMILIES

FLOAT = "float"
"""The unquantized model. Its distance from transformers is vLLM's float noise for that family."""
OWN_MODEL = "model"
"""Takes the place of a family for the folder given as --model."""

SCHEMES: dict[str, dict[str, Any]] = {"default": {}, **SERVING_SCHEMES}
"""Keywords of `qconvert.quantize`, besides `runtime="vllm"`."""

FLOAT_LIMIT = 0.06
NOISE_FACTOR = 3
"""Limits are multiples of the float noise, since a model that amplifies one rounding error amplifies the others."""
ROUNDING_FACTORS = {"int8": 3, "fp8": 9, "kv": 9}
"""Added for what vLLM rounds and the reference does not: int8 or FP8 activations, and an FP8 KV cache."""


class Case(NamedTuple):
    family: str
    scheme: str
    variant: str = ""
    """Either "calibrated", or "kv" for a calibrated FP8 KV cache."""
    damage: str = ""
    """A key of `vllm_damage.DAMAGE`. It makes the case a control, which must exceed its limit."""

    @property
    def id(self) -> str:
        return "-".join(filter(None, self))

    def limit(self, noise: float) -> float:
        if self.scheme == FLOAT:
            return FLOAT_LIMIT
        rounded = (SCHEMES[self.scheme].get("activations", ""), self.variant)
        return noise * (NOISE_FACTOR + sum(ROUNDING_FACTORS.get(name, 0) for name in rounded))

    @property
    def slow_kernels(self) -> set[str]:
        """Names for the kernels that take minutes to compile on first use, and are then cached on disk."""
        names = {"delta-net"} if self.family.startswith(("qwen3_5", "qwen3_next")) else set()
        has_experts = self.family != OWN_MODEL and FAMILIES[self.family].experts
        if has_experts and self.scheme != FLOAT and "activations" not in SCHEMES[self.scheme]:
            names.add("int4-sym" if self.scheme == "gptq" else self.scheme)
        return names


_PAIRS = {
    "llama3": "default int4-sym int8-row fp8 fp8-block nvfp4 mxfp4 awq gptq",
    "qwen3_moe": "int4-sym fp8 fp8-block nvfp4 awq gptq",
    "qwen3_vl_moe": "int4-sym fp8 fp8-block nvfp4 awq gptq",
    "qwen3_5": "int4-sym fp8-block nvfp4 awq gptq",
    "qwen3_5_moe": "int4-sym fp8-block nvfp4",
    "gemma4": "int4-sym nvfp4",
    "gemma4_moe": "int4-sym fp8",
    "llama4": "int4-sym fp8",
    "deepseek_v3": "int4-sym fp8-block nvfp4 awq",
    "gpt_oss": "int4-sym mxfp4",
    **dict.fromkeys(("mixtral", "qwen2_5", "qwen3", "qwen3_next", "qwen3_vl"), "int4-sym"),
    **dict.fromkeys(("gemma3", "phi3", "glm4_moe", "nemotron_h"), "int4-sym"),
}
FAMILY_CASES = [
    *(Case(family, "w8a8", "calibrated") for family in ("llama3", "qwen3_moe")),
    *(Case(family, "int4-sym", "kv") for family in ("llama3", "qwen3_vl_moe")),
    Case("llama3", "fp8", "kv"),
    Case("llama3", "int4-sym", damage="unquantized"),
    Case("llama3", "w8a8", "calibrated", "shifted-scales"),
    Case("llama3", "int4-sym", "kv", "small-kv-scales"),
    Case("qwen3_moe", "int4-sym", damage="swapped-experts"),
    Case("qwen3_vl_moe", "fp8", damage="swapped-experts"),
    *(Case(family, scheme) for family, schemes in _PAIRS.items() for scheme in schemes.split()),
]
KNOWN_FAULTS = {
    **dict.fromkeys(("gpt_oss-int4-sym", "gpt_oss-mxfp4"), "vLLM 0.25 cannot load gpt-oss with separate experts"),
}
"""These cases still run, but their failure does not fail the script."""
OWN_MODEL_CASES = [
    *(Case(OWN_MODEL, scheme) for scheme in ("default", "fp8", "nvfp4")),
    Case(OWN_MODEL, "w8a8", "calibrated"),
    Case(OWN_MODEL, "default", "kv"),
    Case(OWN_MODEL, "default", damage="unquantized"),
    Case(OWN_MODEL, "default", "kv", "small-kv-scales"),
]
