"""What is loaded in each runtime, and what must happen. The manual's table of families is generated from this."""

import re
from dataclasses import dataclass, field

from tests.support.families import FAMILIES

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
    def refused(self):
        """Words of the error with which qconvert refuses it. If None, it converts and loads."""
        return _lookup(_REFUSED, self)

    @property
    def fault(self):
        """Why it does not yet do what it should."""
        return _lookup(_FAULTS, self)

    @property
    def unchecked(self):
        """Why its outcome is not known."""
        return _lookup(_UNCHECKED, self)


def _lookup(table, case):
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, case.id)), None)


_EXPERTS = {"skip": "*.experts.*"}
_VARIANTS = [
    ("llama3", "int4-sym", "int8-attention", {"set": "*self_attn*=int8-row"}),
    ("llama3", "int4-sym", "int8-gate-up", {"set": ["*gate_proj*=int8-row", "*up_proj*=int8-row"]}),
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
    *(
        (family, scheme, "2-ranks", {"tensor_parallel": 2})
        for family in ("llama3", "qwen3_moe", "qwen3_5")
        for scheme in ("int4-sym", "nvfp4", "awq", "gptq")
    ),
    ("llama3", "int4-sym", "4-ranks", {"tensor_parallel": 4}),
]

_REFUSED = {
    r".*-skip-z": "fuse them into one layer",
    r"vllm-gpt_oss-(w8a8|fp8|fp8-block|nvfp4|awq|gptq)": "only as MXFP4 or symmetric integers",
    r"sglang-gpt_oss-.*": "only in their original format",
}
"""By a regular expression for the ids of the cases."""
_FAULTS = {
    r"vllm-gemma4_moe-gptq": "the list of quantized modules lacks v_proj where a layer has none",
    r"vllm-(qwen3_vl_moe|nemotron_h)-gptq-skip-experts": "vLLM builds the skipped experts quantized",
    r"sglang-(?!gpt_oss)\w+-(nvfp4|mxfp4)(-2-ranks|-fp8-down)?": "refused, though only MXFP4 experts need to be",
    r"sglang-(llama4|mixtral|\w+_moe|qwen3_next|deepseek_v3|nemotron_h)-w8a8": "SGLang has no W8A8 int8 experts",
    r"sglang-(mistral3|gemma3|gemma4)-(awq|gptq)|sglang-gemma4_moe-gptq": "SGLang builds the vision tower quantized",
    r"sglang-glm4_moe-(int4-sym|int8-row|gptq)": "SGLang reads the shared expert's weight directly",
    r"sglang-nemotron_h-(int4-sym|int8-row|gptq)": "SGLang's integer experts need a gate",
    r"sglang-nemotron_h-awq(-skip-experts)?": "the skip list misses layers that SGLang renames",
    r"sglang-\w+-gptq-skip-experts": "SGLang quantizes all experts in the gptq layout",
    r"sglang-mixtral-awq-skip-experts": "SGLang builds the skipped experts quantized",
}
_UNCHECKED = {
    r"sglang-llama4-(int4-sym|int8-row|fp8|fp8-block|awq|gptq)": "not yet loaded with its vision tower",
    r"sglang-deepseek_v3-(?!w8a8|nvfp4|mxfp4).*": "not yet loaded with a complete config",
    r"sglang-\w+-(int4-sym|awq|gptq)-\d-ranks|sglang-gemma4_moe-awq": "not yet loaded with complete process groups",
    r"vllm-gpt_oss-(int4-sym|int8-row)": "loaded, but its decoded weights are not yet confirmed",
}

RUNTIMES = ("vllm", "sglang")
CASES = [
    *(Case(runtime, family, scheme) for runtime in RUNTIMES for family in FAMILIES for scheme in SCHEMES),
    *(Case(runtime, *variant) for runtime in RUNTIMES for variant in _VARIANTS),
]
