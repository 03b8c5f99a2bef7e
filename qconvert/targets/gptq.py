"""The GPTQ format, for vLLM, SGLang and transformers."""

import math
import re
from collections.abc import Mapping, Sequence

from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json
from qconvert.layouts.gptq import WIDTHS, GptqCodec
from qconvert.models.module_names import from_block, fused_into
from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import Scheme, Shape2
from qconvert.targets.base import Entries, Refusal, Target, expert_warning
from qconvert.targets.load_commands import peft_lines, pretrained_line, vllm_line
from qconvert.targets.module_lists import (
    float_modules,
    has_experts,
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

    def check_scheme(self, scheme: Scheme) -> Refusal | None:
        if isinstance(scheme.grid, IntGrid) and scheme.grid.bits in WIDTHS and scheme.block[0] == 1:
            return None
        return Refusal("it supports 2-, 3-, 4- and 8-bit integers with per-group or per-channel scales")

    def check_tensor(self, tensor: TensorSpec, role: str, view: str, scheme: Scheme, config: Json) -> Refusal | None:
        refusal = super().check_tensor(tensor, role, view, scheme, config)
        if not refusal and role == "expert" and (scheme.zero or scheme.grid.bits not in (4, 8)):
            return Refusal("its runtimes load experts only as symmetric integers of 4 or 8 bits. Use -s int4-sym")
        return refusal

    def check_model(self, entries: Entries) -> Refusal | None:
        return expert_warning(self.name) if has_experts(entries) else None

    def shape_multiples(self, scheme: Scheme) -> Shape2:
        return 32 // math.gcd(32, scheme.grid.bits), 32

    def model_wide(self, scheme: Scheme) -> Mapping[str, object]:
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
            "lm_head": False,
            "modules_in_block_to_quantize": [_suffixes(quantized, kept)],
        }
        if not all(re.match(_DEFAULT_BLOCKS, module) for module in quantized):
            config["block_name_to_quantize"] = ""
        if inner := [module for module in kept if re.search(r"\.\d+\.", module)]:  # SGLang also needs the fused names
            names = sorted({name for module in inner for name in (module, fused_into(f"{module}.weight")) if name})
            config["dynamic"] = {f"-:{re.escape(name)}$": {} for name in names}
        return config

    def load_commands(self, path: str, entries: Entries, config: Json) -> list[str]:
        grid = next(entry.qspec.scheme.grid for entry in entries if entry.qspec)
        vllm = [vllm_line(path, entries)] * (grid.signed and grid.bits in (4, 8))
        transformers = [pretrained_line(path, config, "gptqmodel and optimum"), *peft_lines(path, entries)]
        return vllm if self.check_model(entries) else vllm + transformers


def _suffixes(quantized: Sequence[str], kept: Sequence[str]) -> list[str]:
    """For each quantized module, a short suffix of its name that occurs in no kept module's name."""
    floats, suffixes = "\n".join(kept), set()
    for module in quantized:
        in_block = from_block(module)
        # In a vision-language model, every runtime puts the language model's blocks after "model.".
        candidates = (re.sub(r"^[^.]+\.\d+\.", "", in_block), in_block, f"model.{in_block}")
        suffixes.add(
            next((suffix for suffix in candidates if module.endswith(suffix) and suffix not in floats), module)
        )
    return sorted(suffixes)
