"""Runtimes know layers as modules, by names that may differ from those on disk. Free of torch."""

import re
import shlex
from collections.abc import Sequence

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.fields import Json

# A head that is tied to the embedding is a Linear too, though no tensor bears its name.
_TIED_HEADS = ("lm_head", "lm_head.decoder", "cls.predictions.decoder", "vocab_projector", "proj_out")
_RARE_HEADS = {
    "head": "decoder",
    "predictions": "predictions.decoder",
    "generator_predictions": "generator_lm_head",
    "biogpt": "output_projection",
}
"""More of them, by the first word of a tensor's name that gives the model away."""
# Libraries leave these out whatever the config says.
_FLOAT32 = re.compile(
    r"(^|\.)(DenseReluDense\.wo|qformer|indexer\.weights_proj|time_embedder|time_embeddings"
    r"|(visual_|text_)?modulation)\."
)

_FUSED = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj"),
    **dict.fromkeys(["gate_proj", "up_proj", "w1", "w3"], "gate_up_proj"),
    **dict.fromkeys(["q_a_proj", "kv_a_proj_with_mqa"], "fused_qkv_a_proj"),
}
"""The module into which vLLM and SGLang join each of these."""


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def fused_into(name: str) -> str | None:
    """The one module that servers make of this weight and its siblings."""
    parent, dot, module = module_of(name).rpartition(".")
    return f"{parent}{dot}{_FUSED[module]}" if module in _FUSED and name.endswith(".weight") else None


def from_block(module: str) -> str:
    """A module's name from its list of blocks on, as in `layers.3.mlp.fc1`. Runtimes rename only what is above."""
    match = re.search(r"[^.]+\.\d+\..*", module)
    return match[0] if match else module


def quantized_modules(entries: Sequence[ManifestEntry]) -> list[str]:
    return [module_of(entry.name) for entry in entries if entry.qspec]


def has_experts(entries: Sequence[ManifestEntry]) -> bool:
    return any(entry.qspec and entry.role == "expert" and ".experts." in entry.name for entry in entries)


def _kept(entries: Sequence[ManifestEntry]) -> list[ManifestEntry]:
    return [r for r in entries if r.kept and len(r.source.shape) == 2 and r.name.endswith(".weight")]


def float_modules(entries: Sequence[ManifestEntry]) -> list[str]:
    """The modules that a runtime might take for quantized, and that are not."""
    quantized = quantized_modules(entries)
    rare = [_RARE_HEADS[word] for word in _RARE_HEADS.keys() & {entry.name.partition(".")[0] for entry in entries}]
    heads = {head for head in (*_TIED_HEADS, *rare) if not any(head in module for module in quantized)}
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


def stays_float32(name: str) -> str | None:
    return "a layer that transformers or diffusers runs in float32" if _FLOAT32.search(name) else None


def fused_expert(name: str, layout: str) -> str | None:
    return f"experts, which transformers cannot load from {layout} tensors" if ".experts." in name else None


def expert_warning(what: str) -> str:
    return (
        f"WARNING: transformers cannot load experts as {what}, and would run with wrong ones. Use vLLM or SGLang. "
        "For transformers, convert all experts with -s int4-sym --layout compressed-tensors."
    )


def pretrained_line(path: str, model: Json, needs: str, *arguments: str) -> str:
    library = "diffusers" if "_class_name" in model else "transformers"
    classes = model.get("architectures")
    kind = model.get("_class_name") or (classes[0] if isinstance(classes, list) and classes else "AutoModel")
    if "auto_map" in model:
        kind = "AutoModelForCausalLM" if str(kind).endswith("CausalLM") else "AutoModel"
    return f"{library}.{kind}.from_pretrained({', '.join([repr(path), *arguments])})  # needs {needs}"


def vllm_line(path: str, entries: Sequence[ManifestEntry], adapter_folder: str | None) -> str:
    words = ["vllm", "serve", path]
    if rank := max(entry.qspec.rank for entry in entries if entry.qspec):
        most = max(8, 1 << (rank - 1).bit_length())
        words += ["--enable-lora", "--max-lora-rank", str(most), "--lora-modules", f"corrected={path}/{adapter_folder}"]
    return shlex.join(words)
