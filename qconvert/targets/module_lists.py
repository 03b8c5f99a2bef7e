"""The lists of quantized and float modules that a `quantization_config` holds."""

import re
from collections.abc import Sequence

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.models.architectures import RARE_TIED_HEADS, TIED_HEADS
from qconvert.models.module_names import from_block, module_of


def quantized_modules(entries: Sequence[ManifestEntry]) -> list[str]:
    return [module_of(entry.name) for entry in entries if entry.qspec]


def has_experts(entries: Sequence[ManifestEntry]) -> bool:
    return any(entry.qspec and entry.role == "expert" and ".experts." in entry.name for entry in entries)


def _kept_matrices(entries: Sequence[ManifestEntry]) -> list[ManifestEntry]:
    return [
        entry for entry in entries if entry.kept and len(entry.source.shape) == 2 and entry.name.endswith(".weight")
    ]


def float_modules(entries: Sequence[ManifestEntry]) -> list[str]:
    """The unquantized modules that a runtime would otherwise assume to be quantized."""
    quantized = quantized_modules(entries)
    rare = [
        RARE_TIED_HEADS[word] for word in RARE_TIED_HEADS.keys() & {entry.name.partition(".")[0] for entry in entries}
    ]
    heads = {head for head in (*TIED_HEADS, *rare) if not any(head in module for module in quantized)}
    if not any(entry.role == "embedding" for entry in entries):
        heads &= {"lm_head"}
    fused_experts = {
        entry.name.rpartition(".")[0] for entry in entries if entry.role == "expert" and len(entry.source.shape) == 3
    }
    kept = {module_of(entry.name) for entry in _kept_matrices(entries)}
    routers = {module.replace("block_sparse_moe.gate", "mlp.router") for module in kept}  # as PhiMoE renames them
    return sorted(kept | routers | fused_experts | heads)


def renamed_float_modules(entries: Sequence[ManifestEntry]) -> list[str]:
    """Regexes for float modules that transformers renames, by adding a prefix or in models with a vision tower."""
    kept = [entry for entry in _kept_matrices(entries) if entry.role != "embedding"]
    has_tower = any(entry.role == "vision" for entry in kept)
    quantized, patterns = "\n".join(quantized_modules(entries)), set()
    for entry in kept:
        module = module_of(entry.name)
        if has_tower or not module.startswith("model."):
            tower = re.escape(module.removeprefix("model.").partition(".")[0]) + r"(\.|$)"
            suffixes = [tower] * (entry.role == "vision") + [re.escape(from_block(module)) + "$"]
            safe = (suffix for suffix in suffixes if not re.search(rf"(^|\.){suffix}", quantized, re.MULTILINE))
            if suffix := next(safe, None):
                patterns.add(rf"(.*\.)?{suffix}")
    return sorted(patterns)


def skip_list(entries: Sequence[ManifestEntry]) -> list[str]:
    """The float modules for transformers, which matches each entry both as a suffix and as a regex prefix."""
    quantized = "\n".join(["", *quantized_modules(entries), ""])

    def unambiguous(module: str) -> str:
        return f"{re.escape(module)}$" if f"\n{module}" in quantized or f"{module}\n" in quantized else module

    return [*map(unambiguous, float_modules(entries)), *renamed_float_modules(entries)]
