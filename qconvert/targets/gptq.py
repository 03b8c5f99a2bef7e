"""The GPTQ format, for vLLM, SGLang and transformers."""

import re
from collections.abc import Mapping, Sequence

from qconvert.fields import Json
from qconvert.layouts.gptq import BIT_WIDTHS, GptqCodec
from qconvert.models.module_names import HEAD, strip_model_prefix, vocabulary_layer
from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import Scheme, Shape2
from qconvert.targets.base import Entries, Refusal, Target, codes_per_word
from qconvert.targets.module_lists import (
    absent_quantized_modules,
    float_expert_patterns,
    float_modules,
    float_towers,
    fused_float_modules,
    has_quantized_head,
    prefixless_float_modules,
    quantized_modules,
)

# Where transformers looks for quantized layers, unless the config says otherwise.
_DEFAULT_BLOCKS = (
    r"(transformer\.h|h|(model\.)?(decoder\.)?layers|gpt_neox\.layers|model\.language_model\.layers)\.\d+\."
)


class GptqTarget(Target):
    name = "gptq"
    codec = GptqCodec()
    default_scheme = "int4-sym"
    group_sizes = (128, 64, 32)
    adapter_folder = "adapter"
    fuses = True
    vocabulary_layers = (HEAD,)

    def check_scheme(self, scheme: Scheme) -> Refusal | None:
        integers = isinstance(scheme.grid, IntGrid) and not scheme.offset
        if integers and scheme.grid.bits in BIT_WIDTHS and scheme.block[0] == 1:
            return None
        return Refusal("it supports 2-, 3-, 4- and 8-bit integers with per-group or per-channel scales")

    def shape_multiples(self, scheme: Scheme) -> Shape2:
        return codes_per_word(scheme), 32

    def uniform_properties(self, scheme: Scheme) -> Mapping[str, object]:
        return {"integer type": scheme.grid, "group size": scheme.block}

    def config(self, entries: Entries) -> Json:
        scheme = next(entry.qspec.scheme for entry in entries if entry.qspec)
        quantized, kept = quantized_modules(entries), float_modules(entries)
        config: Json = {
            "quant_method": "gptq",
            "checkpoint_format": "gptq",
            "bits": scheme.grid.bits,
            "group_size": scheme.block[1],
            "sym": not scheme.zero,
            "desc_act": False,
            "lm_head": has_quantized_head(entries),
            "modules_in_block_to_quantize": [_suffixes([*quantized, *absent_quantized_modules(entries)], kept)],
        }
        if not all(re.match(_DEFAULT_BLOCKS, module) for module in quantized):
            config["block_name_to_quantize"] = ""
        if patterns := _float_patterns(entries, kept):
            config["dynamic"] = {f"-:{pattern}": {} for pattern in patterns}
        return config


def _float_patterns(entries: Entries, kept: Sequence[str]) -> list[str]:
    """Regexes for the float modules. Where that is unambiguous, they match under any prefix, as servers rename it."""
    suffixes = set(prefixless_float_modules(entries))
    inner = {*(module for module in kept if re.search(r"\.\d+\.", module)), *fused_float_modules(entries)}
    return [
        *(f"{re.escape(module)}$" for module in sorted(inner) if strip_model_prefix(module) not in suffixes),
        *(rf"(.*\.)?{re.escape(suffix)}$" for suffix in sorted(suffixes)),
        *(rf"(.*\.)?{re.escape(tower)}\." for tower in float_towers(entries)),
        *float_expert_patterns(entries),
    ]


def _suffixes(quantized: Sequence[str], kept: Sequence[str]) -> list[str]:
    """For each quantized module, a short suffix of its name that occurs in no kept module's name."""
    floats, suffixes = "\n".join(kept), set()
    for module in quantized:
        in_block = vocabulary_layer(f"{module}.weight") or strip_model_prefix(module)
        # In a vision-language model, every runtime puts the language model's blocks after "model.".
        candidates = (re.sub(r"^[^.]+\.\d+\.", "", in_block), in_block, f"model.{in_block}")
        suffixes.add(
            next((suffix for suffix in candidates if module.endswith(suffix) and suffix not in floats), module)
        )
    return sorted(suffixes)
