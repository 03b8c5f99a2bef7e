"""compressed-tensors, for vLLM, SGLang and transformers."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import ClassVar

from qconvert.checkpoint.entry import KV_SCALE, ManifestEntry
from qconvert.fields import Json
from qconvert.layouts.compressed_tensors import FP8_BLOCK, MXFP4, NVFP4, CompressedTensorsCodec, format_of
from qconvert.models.experts import experts_module
from qconvert.models.module_names import EMBEDDING, HEAD, module_of, strip_model_prefix, vocabulary_layer
from qconvert.schemes.grids import E2M1, E4M3, IntGrid
from qconvert.schemes.presets import PRESETS, ROW, TENSOR
from qconvert.schemes.scheme import QuantSpec, Scheme, Shape2
from qconvert.targets.base import Entries, Refusal, Target
from qconvert.targets.module_lists import (
    expert_patterns,
    float_expert_patterns,
    float_modules,
    fused_float_modules,
    fused_names,
    renamed_float_modules,
)

_VOCABULARY_TARGETS = {
    HEAD: [rf"re:(.*\.)?{HEAD}$"],
    EMBEDDING: [rf"re:(.*\.)?{EMBEDDING}$", "VocabParallelEmbedding"],  # vLLM's Llama gives this layer no name
}


class CompressedTensorsTarget(Target):
    name = "compressed-tensors"
    codec = CompressedTensorsCodec()
    default_scheme = "int4-sym"
    activations: ClassVar = {"int8": "int8-row", "fp8": "fp8"}
    group_sizes = (128, 64, 32)
    # Marlin's formats. It has none of 2, 3, 5, 6 or 7 bits, and no zero points at 8.
    budget_schemes = (
        "int4-sym:128", "int4:128", "int4-sym:64", "int4:64", "int4-sym:32", "int4:32", "int8-row", "int8-sym:128",
        "int8-sym:64", "int8-sym:32",
    )  # fmt: skip
    adapter_folder = "adapter"  # beside config.json, from_pretrained would attach it to packed layers, and fail
    fuses = True
    vocabulary_layers = (HEAD, EMBEDDING)
    stores_kv_scales = True

    def check_scheme(self, scheme: Scheme) -> Refusal | None:
        if isinstance(scheme.grid, IntGrid) and not scheme.offset:
            per_row = scheme.block[0] == 1
            return None if per_row else Refusal("its runtimes need per-group or per-channel scales for integers")
        fp8 = scheme.grid == E4M3 and scheme.block in (ROW, TENSOR, FP8_BLOCK) and scheme.scale != "E8M0"
        if fp8 or scheme in (PRESETS["nvfp4"], PRESETS["mxfp4"]):
            return None
        return Refusal("it supports integers, fp8, fp8:tensor, fp8-block, nvfp4 and mxfp4")

    def shape_multiples(self, scheme: Scheme) -> Shape2:
        if scheme.block == FP8_BLOCK:
            return 1, FP8_BLOCK[1]
        return 1, min(self.group_sizes) if self.limits_group_size(scheme) else max(1, scheme.block[1])

    def limits_group_size(self, scheme: Scheme) -> bool:
        return scheme.grouped and isinstance(scheme.grid, IntGrid)

    def with_load_dtype_scales(self, scheme: Scheme, dtype: str) -> Scheme:
        """Scales are loaded in the model's dtype."""
        if scheme.grid == E2M1 or dtype not in ("F16", "BF16"):
            return scheme
        # FP8 scales are so small that they would be subnormal in float16.
        return replace(scheme, scale="BF16" if scheme.grid == E4M3 else dtype)

    def shares_tensor_scale(self, scheme: Scheme) -> bool:
        return isinstance(scheme.scale, Scheme) or scheme.block == TENSOR

    def config(self, entries: Entries) -> Json:
        members: dict[QuantSpec, list[ManifestEntry]] = defaultdict(list)
        vocabulary = []
        for entry in entries:
            if entry.qspec and (layer := vocabulary_layer(entry.name)):
                vocabulary.append({"targets": _VOCABULARY_TARGETS[layer], **_config_group(entry.qspec)})
            elif qspec := entry.qspec:
                members[QuantSpec(qspec.scheme, (1, 1), activations=qspec.activations)].append(entry)
        # SGLang lets the class Linear override the names of fused layers, so it is used only for a single group.
        groups = [
            {"targets": _targets(members[qspec], entries) if len(members) > 1 else ["Linear"], **_config_group(qspec)}
            for qspec in members
        ]
        groups += vocabulary
        formats = {group["format"] for group in groups}
        renamed = [f"re:{pattern}" for pattern in (*renamed_float_modules(entries), *float_expert_patterns(entries))]
        return {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision" if len(formats) > 1 else formats.pop(),
            "quantization_status": "compressed",
            **_kv_cache_config(entries),
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": float_modules(entries) + fused_float_modules(entries) + renamed,
        }


def _kv_cache_config(entries: Entries) -> Json:
    if not (sizes := [entry.source.size for entry in entries if entry.role == KV_SCALE]):
        return {}
    strategy = "tensor" if max(sizes) == 1 else "attn_head"
    return {
        "kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": True, "dynamic": False}
    }


def _config_group(qspec: QuantSpec) -> Json:
    scheme, kind = qspec.scheme, format_of(qspec)
    number_format = {"num_bits": scheme.grid.bits, "type": "int" if isinstance(scheme.grid, IntGrid) else "float"}
    blocks: Json = {"strategy": "tensor_group" if kind == NVFP4 else "group", "group_size": scheme.block[1]}
    if not scheme.grouped:
        blocks = {"strategy": {ROW: "channel", TENSOR: "tensor", FP8_BLOCK: "block"}[scheme.block]}
    if scheme.block == FP8_BLOCK:
        blocks["block_structure"] = list(FP8_BLOCK)
    if kind in (NVFP4, MXFP4):
        blocks["scale_dtype"] = "torch.uint8" if kind == MXFP4 else "torch.float8_e4m3fn"
    inputs = None
    if qspec.activations:
        input_blocks = (
            {"strategy": "group", "group_size": FP8_BLOCK[1]} if scheme.block == FP8_BLOCK else {"strategy": "token"}
        )
        inputs = {**number_format, "symmetric": True, "dynamic": True, **input_blocks}
    weights = {**number_format, "symmetric": not scheme.zero, "dynamic": False, **blocks}
    return {"format": kind, "weights": weights, "input_activations": inputs, "output_activations": None}


def _targets(members: Entries, entries: Entries) -> list[str]:
    """Regexes for a config group's modules, which match under any prefix, since runtimes rename those."""
    names = {entry.name for entry in members}
    others = {strip_model_prefix(module_of(entry.name)) for entry in entries if entry.name not in names}
    modules = [module_of(name) for name in names if not experts_module(name)] + fused_names(names, entries)
    clashing = {module.rpartition(".")[0] for module in modules if strip_model_prefix(module) in others}
    suffixes = {module if module.rpartition(".")[0] in clashing else strip_model_prefix(module) for module in modules}
    patterns = [rf"(.*\.)?{re.escape(suffix)}$" for suffix in sorted(suffixes)]
    return [f"re:{pattern}" for pattern in (*patterns, *expert_patterns(names, entries))]
