"""What is loaded in each runtime, and what must happen. The manual's table of families is generated from this."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.support.families import FAMILIES, TOKENS

_CT = {"layout": "compressed-tensors"}
SCHEMES = {
    "int4-sym": _CT | {"scheme": "int4-sym"},
    "int8-row": _CT | {"scheme": "int8-row"},
    "w8a8": _CT | {"scheme": "int8-row", "activations": "int8"},
    "fp8": _CT | {"scheme": "fp8", "activations": "fp8"},
    "fp8-block": _CT | {"scheme": "fp8-block", "activations": "fp8"},
    "nvfp4": _CT | {"scheme": "nvfp4"},
    "mxfp4": _CT | {"scheme": "mxfp4"},
    "awq": {"layout": "awq"},
    "gptq": {"layout": "gptq"},
}
"""The serving schemes, as keywords of `qconvert.quantize`."""
TRANSFORMERS_SCHEMES = {"native": {"layout": "native"}, "bnb": {"layout": "bnb"}, "int4-sym": SCHEMES["int4-sym"]}


@dataclass(frozen=True)
class Case:
    runtime: str
    family: str
    scheme: str
    variant: str = ""
    """A name for `options`. The cases without one make up the table of families against schemes."""
    options: dict = field(default_factory=dict)

    @property
    def id(self):
        return "-".join(filter(None, [self.runtime, self.family, self.scheme, self.variant]))

    @property
    def keywords(self):
        """For `qconvert.quantize`."""
        scheme = (SCHEMES | TRANSFORMERS_SCHEMES)[self.scheme]
        return {"runtime": self.runtime, "method": "rtn", "device": "cpu"} | scheme | self.options

    @property
    def refused(self):
        """How qconvert refuses it. If None, it converts and loads."""
        return next((refusal for pattern, refusal in _REFUSED.items() if re.fullmatch(pattern, self.id)), None)


class Refusal(NamedTuple):
    message: str
    """A regular expression for the error, with the choice that it offers."""
    instead: dict
    """The fields of the case that follows this advice, and that must load."""


_CALIBRATED = {"calibration": [TOKENS[:1], TOKENS[1:]]}
_EXPERTS = {"skip": "*.experts.*"}
_VARIANTS = [
    ("llama3", "int4-sym", "int8-attention", {"set": "*self_attn*=int8-row"}),
    ("llama3", "int4-sym", "int8-gate-up", {"set": ["*gate_proj*=int8-row", "*up_proj*=int8-row"]}),
    *(
        (family, "int4-sym", "budget", {"scheme": None, "target_bits": 5.5, "embeddings": "auto", "tensor_parallel": 2})
        for family in ("llama3", "qwen3_moe")
    ),
    ("llama3", "nvfp4", "fp8-down", {"set": "*down_proj*=fp8"}),
    ("qwen3_5", "int4-sym", "int8-delta-net", {"set": "*linear_attn*=int8-row"}),
    ("qwen3_5", "nvfp4", "skip-z", {"skip": "*in_proj_z*"}),
    ("deepseek_v3", "int4-sym", "int8-attention", {"set": "*self_attn*=int8-row"}),
    ("gemma3", "int4-sym", "int8-attention", {"set": "*language_model*self_attn*_proj*=int8-row"}),
    *((family, "int4-sym", "int8-experts", {"set": "*.experts.*=int8-row"}) for family in ("mixtral", "qwen3_5_moe")),
    *(
        (family, scheme, "skip-attention", {"skip": "*self_attn*"})
        for family in ("llama3", "qwen3_vl", "deepseek_v3")
        for scheme in ("int4-sym", "awq", "gptq")
    ),
    *(
        (family, scheme, "skip-experts", _EXPERTS)
        for family in ("mixtral", "qwen3_moe", "qwen3_vl_moe", "nemotron_h")
        for scheme in ("int4-sym", "awq", "gptq")
    ),
    ("qwen3_next", "int4-sym", "skip-one-layer", {"skip": "*layers.1.*"}),
    *((family, "fp8", "weight-only", {"activations": None}) for family in ("llama3", "qwen3_moe")),
    ("llama3", "fp8-block", "weight-only", {"activations": None}),
    ("llama3", "fp8", "per-tensor", {"scheme": "fp8:tensor"}),
    ("llama3", "int4-sym", "zero-points", {"scheme": "int4"}),
    *(("llama3", "int4-sym", scheme, {"scheme": scheme}) for scheme in ("int8", "int8-sym")),
    *(("llama3", "gptq", scheme, {"scheme": scheme}) for scheme in ("int8-sym", "int8-row")),
    *(
        (family, scheme, "2-ranks", {"tensor_parallel": 2})
        for family in ("llama3", "qwen3_moe", "qwen3_5")
        for scheme in ("int4-sym", "nvfp4", "awq", "gptq")
    ),
    ("llama3", "int4-sym", "4-ranks", {"tensor_parallel": 4}),
    ("qwen3_5", "nvfp4", "skip-qkvz", {"skip": ["*in_proj_z*", "*in_proj_qkv*"]}),
    *(("gemma4_moe", scheme, "skip-attention", {"skip": "*self_attn*"}) for scheme in ("int4-sym", "awq", "gptq")),
    ("gemma4_moe", "int4-sym", "int8-attention", {"set": "*language_model*self_attn*_proj*=int8-row"}),
    *(
        (family, "fp8", "kv", _CALIBRATED | {"kv_cache": "fp8"})
        for family in ("llama3", "phi3", "qwen3_moe", "qwen3_vl_moe", "qwen3_5", "gemma3", "gemma4", "nemotron_h")
    ),
    ("llama3", "int4-sym", "kv", _CALIBRATED | {"kv_cache": "fp8"}),
    *((family, "w8a8", "calibrated", _CALIBRATED | {"method": "gptq"}) for family in ("llama3", "qwen3_moe", "gemma3")),
]

_MOE = "|".join(name for name, family in FAMILIES.items() if family.experts)
_REFUSED = {
    r".*-skip-z": Refusal("fuse them into one layer", {"variant": "skip-qkvz"}),
    r"vllm-gpt_oss-(w8a8|fp8|fp8-block|nvfp4|awq|gptq)": Refusal(
        "only as MXFP4 or symmetric integers. Use --layout compressed-tensors with -s mxfp4", {"scheme": "mxfp4"}
    ),
    r"sglang-gpt_oss-.*": Refusal(
        "only in their original format. Use --runtime vllm .* -s mxfp4", {"runtime": "vllm", "scheme": "mxfp4"}
    ),
    rf"sglang-({_MOE})-w8a8(-calibrated)?": Refusal(
        "experts with int8 inputs. Use -s fp8 with --activations fp8", {"scheme": "fp8", "variant": ""}
    ),
    rf"sglang-({_MOE})-mxfp4": Refusal("skips MXFP4 experts.* Use -s nvfp4", {"scheme": "nvfp4"}),
    r"sglang-nemotron_h-(int4-sym|int8-row|awq|gptq)": Refusal(
        "need a gate projection.* Use --layout compressed-tensors with -s nvfp4", {"scheme": "nvfp4"}
    ),
    r"sglang-\w+-gptq-skip-experts": Refusal(
        "needs all experts quantized.* Use --layout compressed-tensors", {"scheme": "int4-sym"}
    ),
    r"vllm-llama4-(nvfp4|mxfp4)": Refusal("router weights twice.* Use -s int4-sym", {"scheme": "int4-sym"}),
    r"sglang-qwen3_(vl_)?moe-fp8-kv": Refusal("KV-cache scales.* Use --runtime vllm", {"runtime": "vllm"}),
    r"transformers-llama4-(int4-sym|bnb)": Refusal("--layout native", {"scheme": "native"}),
}
"""By a regular expression for the ids of the cases."""

RUNTIMES = ("vllm", "sglang")
CASES = [
    *(Case(runtime, family, scheme) for runtime in RUNTIMES for family in FAMILIES for scheme in SCHEMES),
    *(Case(runtime, *variant) for runtime in RUNTIMES for variant in _VARIANTS),
    *(Case("transformers", family, scheme) for family in FAMILIES for scheme in TRANSFORMERS_SCHEMES),
]
