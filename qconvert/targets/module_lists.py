"""The lists of quantized and float modules that a `quantization_config` holds."""

import functools
import re
from collections.abc import Sequence, Set

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.models.architectures import RARE_TIED_HEADS, TIED_HEADS
from qconvert.models.experts import experts_module
from qconvert.models.fused import FusedSet, absent_members, fused_sets
from qconvert.models.module_names import HEAD, module_of, strip_model_prefix, vocabulary_layer


def quantized_modules(entries: Sequence[ManifestEntry]) -> list[str]:
    return [module for entry in entries if entry.qspec for module in _modules(entry)]


def has_quantized_head(entries: Sequence[ManifestEntry]) -> bool:
    return any(entry.qspec and vocabulary_layer(entry.name) == HEAD for entry in entries)


def _modules(entry: ManifestEntry) -> list[str]:
    if not entry.split:
        return [module_of(entry.name)]
    experts = range(entry.source.shape[0])
    return [f"{experts_module(entry.name)}.{expert}.{prefix[:-1]}" for expert in experts for prefix in entry.split]


def _fused_sets(names: Set[str], entries: Sequence[ManifestEntry]) -> list[FusedSet]:
    layers = (entry.name for entry in entries if not experts_module(entry.name))
    return [fused for fused in fused_sets(layers) if fused.members[0] in names]


def fused_names(names: Set[str], entries: Sequence[ManifestEntry]) -> list[str]:
    """The other names under which servers look up the layers into which they fuse these weights, apart from experts."""
    sets = _fused_sets(names, entries)
    found = [name for fused in sets for name in (fused.module, *fused.aliases, *absent_members(fused))]
    # Servers also build a fused layer around a q that has no k, in a layer that reuses another's keys.
    queries = {name.removesuffix("q_proj.weight") for name in names if name.endswith(".q_proj.weight")}
    lone = queries - {entry.name.removesuffix("k_proj.weight") for entry in entries}
    return found + [parent + module for parent in sorted(lone) for module in ("qkv_proj", "k_proj", "v_proj")]


def absent_quantized_modules(entries: Sequence[ManifestEntry]) -> list[str]:
    """Modules that do not exist, but that servers must find listed to treat their fused layer as quantized."""
    sets = _fused_sets({entry.name for entry in entries if entry.qspec}, entries)
    return [name for fused in sets for name in absent_members(fused)]


def fused_float_modules(entries: Sequence[ManifestEntry]) -> list[str]:
    """The names under which servers look up the float layers that they fuse."""
    kept = {entry.name for entry in entries if entry.kept and entry.role != "vision"}
    quantized = "\n".join(quantized_modules(entries))  # some loaders match by substring
    separate = {experts_module(name) for name in kept if name.endswith(".weight")}
    return sorted(name for name in {*fused_names(kept, entries), *separate} if name and name not in quantized)


def expert_patterns(names: Set[str], entries: Sequence[ManifestEntry]) -> list[str]:
    """Regexes for the routed experts among `names`, whatever a runtime calls them within their block."""
    inside = {experts_module(name) for name in names}
    outside = {experts_module(entry.name) for entry in entries} - inside

    def pattern(module: str) -> str:
        block = re.match(r"[^.]+\.\d+\.", strip_model_prefix(module))
        if block and not any(strip_model_prefix(other).startswith(block[0]) for other in outside if other):
            return rf"(.*\.)?{re.escape(block[0])}(.*\.)?experts(\..*)?$"
        return rf"{re.escape(module)}(\..*)?$"

    return sorted({pattern(module) for module in inside if module})


def float_expert_patterns(entries: Sequence[ManifestEntry]) -> list[str]:
    quantized = {experts_module(entry.name) for entry in entries if entry.qspec}
    return expert_patterns({entry.name for entry in entries if experts_module(entry.name) not in quantized}, entries)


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
    if has_quantized_head(entries):
        heads = set()
    elif not any(entry.role == "embedding" for entry in entries):
        heads &= {"lm_head"}
    fused_experts = {
        entry.name.rpartition(".")[0]
        for entry in entries
        if entry.kept and entry.role == "expert" and len(entry.source.shape) == 3
    }
    kept = {module_of(entry.name) for entry in _kept_matrices(entries)}
    routers = {module.replace("block_sparse_moe.gate", "mlp.router") for module in kept}  # as PhiMoE renames them
    return sorted(kept | routers | fused_experts | heads)


def prefixless_float_modules(entries: Sequence[ManifestEntry]) -> list[str]:
    """The float modules without the prefix that servers rename. None is a substring of a quantized module's name.

    Routed experts are named by their parent. Servers also rename the layers within a tower, so see `float_towers`.
    """
    kept = [entry.name for entry in entries if entry.kept and entry.role != "vision" and experts_module(entry.name)]
    kept += [entry.name for entry in _kept_matrices(entries) if entry.role != "vision"]
    modules = {experts_module(name) or module_of(name) for name in kept} | {*fused_float_modules(entries)}
    suffixes = {strip_model_prefix(module) for module in modules if strip_model_prefix(module) != module}
    quantized = "\n".join(quantized_modules(entries))
    return sorted(suffix for suffix in suffixes if suffix not in quantized)


def float_towers(entries: Sequence[ManifestEntry]) -> list[str]:
    """The outermost float modules of vision and audio towers, by names that occur in no quantized module's name."""
    quantized = "\n".join(quantized_modules(entries))
    is_float = functools.cache(lambda module: module not in quantized)
    towers = set()
    for entry in _kept_matrices(entries):
        if entry.role == "vision":
            words = module_of(entry.name).removeprefix("model.").split(".")
            parents = (".".join(words[:count]) for count in range(1, len(words)) if not words[count - 1].isdigit())
            towers.add(next(filter(is_float, parents), ""))
    return sorted(towers - {""})


def renamed_float_modules(entries: Sequence[ManifestEntry]) -> list[str]:
    """Regexes for float modules that transformers renames, by adding a prefix or in models with a vision tower."""
    kept = [entry for entry in _kept_matrices(entries) if entry.role != "embedding"]
    has_tower = any(entry.role == "vision" for entry in kept)
    quantized, patterns = "\n".join(quantized_modules(entries)), set()
    for entry in kept:
        module = module_of(entry.name)
        if has_tower or not module.startswith("model."):
            tower = re.escape(module.removeprefix("model.").partition(".")[0]) + r"(\.|$)"
            suffixes = [tower] * (entry.role == "vision") + [re.escape(strip_model_prefix(module)) + "$"]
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
