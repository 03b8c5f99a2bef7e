"""llama-quantize's named mixes: which type each tensor of a GGUF file gets.

Language models follow the rules of build 9222. Diffusion models follow those of ComfyUI-GGUF's patch to llama-quantize.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from qconvert.containers.gguf import Metadata
from qconvert.models.gguf.diffusion import DIFFUSION_ARCHITECTURES, is_block_matrix, is_layer_weight
from qconvert.models.gguf.model import Shape
from qconvert.schemes.gguf import FLOAT_TYPES, GGUF_TYPES, block_weights


@dataclass(frozen=True)
class _Context:
    """What a rule may depend on."""

    index: int
    """The tensor is this one of `count` tensors with its role."""
    count: int
    gqa: int = 1
    """The number of query heads for each key and value head."""
    calibrated: bool = False


_CONDITIONS: dict[str, Callable[[_Context], bool]] = {
    "all": lambda c: True,
    "first 2": lambda c: c.index < 2,
    "first 4": lambda c: c.index < 4,
    "first 1/16": lambda c: c.index < c.count // 16,
    "first 1/8": lambda c: c.index < c.count // 8,
    "first 1/8, calibrated": lambda c: c.index < c.count // 8 and c.calibrated,
    "first 1/8, uncalibrated": lambda c: c.index < c.count // 8 and not c.calibrated,
    "ends and every third": lambda c: (
        not c.count // 8 <= c.index < 7 * c.count // 8 or (c.index - c.count // 8) % 3 == 2
    ),
    "gqa": lambda c: c.gqa >= 4,
}


@dataclass(frozen=True)
class Mix:
    name: str
    base: str
    """The type of the tensors that no rule names."""
    file_type: int
    """The value of `general.file_type`."""
    summary: str
    rules: Mapping[str, Mapping[str, str]] = field(default_factory=dict, compare=False, repr=False)
    """For a role, a type by condition. The first condition that holds decides."""


_Q2_K_RULES = {"attn_v": {"gqa": "Q4_K", "all": "Q3_K"}, "ffn_down": {"all": "Q3_K"}, "attn_output": {"all": "Q3_K"}}
_Q2_K_S_RULES = {"attn_v": {"gqa": "Q4_K"}, "ffn_down": {"first 1/8": "Q4_K"}}
_Q3_K_M_RULES = {
    "attn_v": {"first 2": "Q5_K", "all": "Q4_K"},
    "ffn_down": {"first 1/16": "Q5_K", "all": "Q4_K"},
    "attn_output": {"all": "Q4_K"},
}
_Q3_K_L_RULES = {role: {"all": "Q5_K"} for role in ("attn_v", "ffn_down", "attn_output")}
_Q4_K_S_RULES = {"attn_v": {"first 4": "Q5_K"}, "ffn_down": {"first 1/8": "Q5_K"}}
_MEDIUM_RULES = {role: {"ends and every third": "Q6_K"} for role in ("attn_v", "ffn_down")}
_IQ4_RULES = {"attn_v": {"gqa": "Q5_K"}, "ffn_down": {"first 1/8, uncalibrated": "Q5_K"}}

MIXES = {
    mix.name: mix
    for mix in (
        Mix("Q2_K_S", "Q2_K", 21, "2 bits, with 4 for a few value and down projections", _Q2_K_S_RULES),
        Mix("Q2_K", "Q2_K", 10, "2 bits, with 3 or 4 for value, output and down projections", _Q2_K_RULES),
        Mix("Q3_K_S", "Q3_K", 11, "3 bits"),
        Mix("Q3_K_M", "Q3_K", 12, "3 bits, with 4 or 5 for value, output and down projections", _Q3_K_M_RULES),
        Mix("Q3_K_L", "Q3_K", 13, "3 bits, with 5 for value, output and down projections", _Q3_K_L_RULES),
        Mix("IQ4_XS", "IQ4_XS", 30, "4 bits on a non-uniform grid, with 6-bit scales", _IQ4_RULES),
        Mix("IQ4_NL", "IQ4_NL", 25, "4 bits on a non-uniform grid, in blocks of 32", _IQ4_RULES),
        Mix("Q4_0", "Q4_0", 2, "4 bits in blocks of 32", {"ffn_down": {"first 1/8, calibrated": "Q4_1"}}),
        Mix("Q4_1", "Q4_1", 3, "4 bits in blocks of 32, with offsets"),
        Mix("Q4_K_S", "Q4_K", 14, "4 bits, with 5 for the first value and down projections", _Q4_K_S_RULES),
        Mix("Q4_K_M", "Q4_K", 15, "4 bits, with 6 for half of the value and down projections", _MEDIUM_RULES),
        Mix("Q5_0", "Q5_0", 8, "5 bits in blocks of 32", {"ffn_down": {"first 1/8, calibrated": "Q5_1"}}),
        Mix("Q5_1", "Q5_1", 9, "5 bits in blocks of 32, with offsets"),
        Mix("Q5_K_S", "Q5_K", 16, "5 bits"),
        Mix("Q5_K_M", "Q5_K", 17, "5 bits, with 6 for half of the value and down projections", _MEDIUM_RULES),
        Mix("Q6_K", "Q6_K", 18, "6 bits"),
        Mix("Q8_0", "Q8_0", 7, "8 bits in blocks of 32"),
        Mix("MXFP4_MOE", "MXFP4", 38, "MXFP4 for experts, and 8 bits for the rest"),
        Mix("F16", "F16", 1, "float16, not quantized"),
        Mix("BF16", "BF16", 32, "bfloat16, not quantized"),
        Mix("F32", "F32", 0, "float32, not quantized"),
    )
}
"""An alias, such as Q4_K, maps to the mix that it stands for."""
MIXES |= {alias: MIXES[f"{alias}_M"] for alias in ("Q3_K", "Q4_K", "Q5_K")}

_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
_ROLES = {
    "attn_v": re.compile(r"attn_(v|qkv|kv_b)\.weight"),
    "attn_k": re.compile(r"attn_k\.weight"),
    "attn_output": re.compile(r"attn_output\.weight"),
    "ffn_down": re.compile(r"ffn_down"),
}
_NEVER_QUANTIZED = re.compile(r"_norm\.weight|ffn_gate_inp\.weight|ssm_conv1d|^(position_embd|token_types)\.weight")
_EIGHT_EXPERT_OUTPUT_MIXES = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS")
"""The mixes that give `attn_output` Q5_K in a model with eight experts."""

_DIFFUSION_ROLES = {
    "value": re.compile(r"(attn_v|\.to_v|\.v|\.w[12]v|attn\.v_proj)\.weight"),
    "qkv": re.compile(r"(attn[._]|attention\.)qkv\.weight"),
    "down": re.compile(
        r"(experts\..*w2|\.(ffn\.2|ff\.net\.2|mlp\.layer2|adaln_modulation_mlp\.2|feed_forward\.w2))\.weight"
    ),
}
_DIFFUSION_RULES: dict[str, dict[str, dict[str, str]]] = {
    "Q2_K": {"value": {"all": "Q3_K"}},
    "Q3_K_M": {"value": {"first 2": "Q5_K", "all": "Q4_K"}, "qkv": {"all": "Q4_K"}, "down": {"all": "Q4_K"}},
    "Q3_K_L": {"value": {"all": "Q5_K"}, "qkv": {"all": "Q4_K"}, "down": {"all": "Q5_K"}},
    "Q4_K_S": {"value": {"first 4": "Q5_K"}, "down": {"all": "Q5_K"}},
    "Q4_K_M": {"value": {"all": "Q6_K"}, "qkv": {"all": "Q5_K"}, "down": {"all": "Q6_K"}},
    "Q5_K_M": {role: {"all": "Q6_K"} for role in _DIFFUSION_ROLES},
    "Q4_0": {"down": {"all": "Q4_1"}},
    "Q5_0": {"down": {"all": "Q5_1"}},
}


def fallback(type: str, width: int) -> str:
    """`type` if it can store rows of `width` weights. Otherwise its substitute with blocks of 32, or else F16."""
    if type in FLOAT_TYPES:
        return type
    choices = (type, _FALLBACKS.get(type, type))
    return next((choice for choice in choices if width % block_weights(GGUF_TYPES[choice]) == 0), "F16")


def is_quantizable(name: str, shape: Shape) -> bool:
    """Whether a language model's tensor may have a type other than F32. ggml ignores leading axes of size 1."""
    return max(shape[:-1], default=1) > 1 and name.endswith("weight") and not _NEVER_QUANTIZED.search(name)


def tensor_types(mix: Mix | str, shapes: Mapping[str, Shape], metadata: Metadata, calibrated: bool) -> dict[str, str]:
    """The type of each tensor. `shapes` has all of the file's tensors, and `calibrated` stands for an imatrix."""
    mix = MIXES[mix] if isinstance(mix, str) else mix
    if metadata.get("general.architecture") in DIFFUSION_ARCHITECTURES:
        types = _diffusion_types(mix, shapes)
    else:
        types = {name: mix.base for name, shape in shapes.items() if is_quantizable(name, shape)}
        if mix.base not in FLOAT_TYPES:
            types |= _language_model_types(mix, {name: shapes[name] for name in types}, metadata, calibrated)
    return {name: fallback(types[name], shape[-1]) if name in types else "F32" for name, shape in shapes.items()}


def _apply(rules: Mapping[str, str], context: _Context, default: str) -> str:
    return next((type for condition, type in rules.items() if _CONDITIONS[condition](context)), default)


def _diffusion_types(mix: Mix, shapes: Mapping[str, Shape]) -> dict[str, str]:
    """The types of the layers' weights, before fallbacks."""
    types, base = {}, "Q8_0" if mix.name == "MXFP4_MOE" else mix.base  # these models have no stacked experts
    for name, shape in shapes.items():
        if is_layer_weight(name, shape):
            # ComfyUI-GGUF treats BF16 as a quantized type, which a 3D convolution cannot have.
            takes_base = is_block_matrix(name, shape) or base == "F32" or (base == "BF16" and len(shape) == 2)
            types[name] = base if takes_base else "F16"
    for role, rules in _DIFFUSION_RULES.get(mix.name, {}).items():
        names = [name for name in filter(_DIFFUSION_ROLES[role].search, shapes) if is_block_matrix(name, shapes[name])]
        types |= {name: _apply(rules, _Context(index, len(names)), base) for index, name in enumerate(names)}
    return types


def _layer(name: str) -> int:
    match = re.match(r"blk\.(\d{1,9})\.", name)
    return int(match[1]) if match else -1


def _setting(metadata: Metadata, key: str, default: int = 0) -> int:
    """An integer of the architecture. Of a list with one for each layer, the first."""
    value = metadata.get(f"{metadata.get('general.architecture')}.{key}")
    value = value[0] if value and isinstance(value, list) else value
    return value if isinstance(value, int) else default


def _language_model_types(
    mix: Mix, shapes: Mapping[str, Shape], metadata: Metadata, calibrated: bool
) -> dict[str, str]:
    """The types that may differ from the base type, before fallbacks."""
    if mix.name == "MXFP4_MOE":
        return {name: mix.base if len(shape) > 2 and shape[-3] > 1 else "Q8_0" for name, shape in shapes.items()}

    layers, experts, heads = (_setting(metadata, k) for k in ("block_count", "expert_count", "attention.head_count"))
    kv_heads = _setting(metadata, "attention.head_count_kv", heads)
    architecture = metadata.get("general.architecture")
    is_70b = layers == 80 and (architecture == "qwen2" or (architecture == "llama" and heads != kv_heads))

    types = {}
    for role, pattern in _ROLES.items():
        names = sorted(filter(pattern.search, shapes), key=lambda name: (_layer(name), name))
        for index, name in enumerate(names):
            if role == "ffn_down" and experts > 1:  # a layer may also have a shared expert
                index = _layer(name)
            count = layers if role == "ffn_down" else len(names)
            context = _Context(index, count, heads // kv_heads if kv_heads else 0, calibrated)
            type = _apply(mix.rules.get(role, {}), context, mix.base)
            if experts == 8 and role in ("attn_v", "attn_k"):
                type = "Q8_0"
            elif experts == 8 and role == "attn_output":
                type = "Q5_K" if mix.name in _EIGHT_EXPERT_OUTPUT_MIXES else mix.base
            elif is_70b and role == "attn_v" and type in ("Q3_K", "Q4_K"):
                type = "Q5_K"
            types[name] = type

    head = "output.weight" if "output.weight" in shapes else "token_embd.weight"
    if head in shapes and mix.base != "Q8_0":
        types[head] = "Q6_K"
    return types
