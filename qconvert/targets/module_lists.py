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


def _kept(entries: Sequence[ManifestEntry]) -> list[ManifestEntry]:
    return [r for r in entries if r.kept and len(r.source.shape) == 2 and r.name.endswith(".weight")]


def float_modules(entries: Sequence[ManifestEntry]) -> list[str]:
    """The modules that a runtime might take for quantized, and that are not."""
    quantized = quantized_modules(entries)
    rare = [
        RARE_TIED_HEADS[word] for word in RARE_TIED_HEADS.keys() & {entry.name.partition(".")[0] for entry in entries}
    ]
    heads = {head for head in (*TIED_HEADS, *rare) if not any(head in module for module in quantized)}
    if not any(entry.role == "embedding" for entry in entries):
        heads &= {"lm_head"}
    fused_experts = {r.name.rpartition(".")[0] for r in entries if r.role == "expert" and len(r.source.shape) == 3}
    kept = {module_of(entry.name) for entry in _kept(entries)}
    routers = {module.replace("block_sparse_moe.gate", "mlp.router") for module in kept}  # as PhiMoE renames them
    return sorted(kept | routers | fused_experts | heads)


def renamed_float_modules(entries: Sequence[ManifestEntry]) -> list[str]:
    """Patterns for float modules that transformers moves: below a prefix, or about a model with a vision tower."""
    kept = [entry for entry in _kept(entries) if entry.role != "embedding"]
    towers = any(entry.role == "vision" for entry in kept)
    quantized, patterns = "\n".join(quantized_modules(entries)), set()
    for entry in kept:
        module = module_of(entry.name)
        if towers or not module.startswith("model."):
            tower = re.escape(module.removeprefix("model.").partition(".")[0]) + r"(\.|$)"
            tails = [tower] * (entry.role == "vision") + [re.escape(from_block(module)) + "$"]
            safe = (tail for tail in tails if not re.search(rf"(^|\.){tail}", quantized, re.MULTILINE))
            if tail := next(safe, None):
                patterns.add(rf"(.*\.)?{tail}")
    return sorted(patterns)


def skip_list(entries: Sequence[ManifestEntry]) -> list[str]:
    """The float modules for transformers, which takes an entry for a suffix, and for a pattern that starts a name."""
    quantized = "\n".join(["", *quantized_modules(entries), ""])

    def unmistakable(module: str) -> str:
        return f"{re.escape(module)}$" if f"\n{module}" in quantized or f"{module}\n" in quantized else module

    return [*map(unmistakable, float_modules(entries)), *renamed_float_modules(entries)]
