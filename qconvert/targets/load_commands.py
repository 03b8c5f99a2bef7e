"""The lines that the summary prints to load an output."""

import shlex
from collections.abc import Sequence

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.fields import Json


def max_rank(entries: Sequence[ManifestEntry]) -> int:
    """The highest rank of any tensor's low-rank correction, or 0."""
    return max(entry.qspec.rank for entry in entries if entry.qspec)


def qconvert_lines(path: str, config: Json) -> list[str]:
    lines = [f"qconvert.from_pretrained({path!r})"] * ("model_type" in config or "_class_name" in config)
    return [*lines, f"qconvert.load_into(model, {path!r})"]


def pretrained_line(path: str, config: Json, needs: str, *arguments: str) -> str:
    library = "diffusers" if "_class_name" in config else "transformers"
    classes = config.get("architectures")
    class_name = config.get("_class_name") or (classes[0] if isinstance(classes, list) and classes else "AutoModel")
    if "auto_map" in config:
        class_name = "AutoModelForCausalLM" if str(class_name).endswith("CausalLM") else "AutoModel"
    return f"{library}.{class_name}.from_pretrained({', '.join([repr(path), *arguments])})  # needs {needs}"


def peft_lines(path: str, entries: Sequence[ManifestEntry]) -> list[str]:
    line = f"peft.PeftModel.from_pretrained(model, {f'{path}/adapter'!r})  # adds the correction"
    return [line] if max_rank(entries) else []


def vllm_line(path: str, entries: Sequence[ManifestEntry]) -> str:
    words = ["vllm", "serve", path]
    if rank := max_rank(entries):
        max_lora_rank = max(8, 1 << (rank - 1).bit_length())
        words += ["--enable-lora", "--max-lora-rank", str(max_lora_rank), "--lora-modules", f"corrected={path}/adapter"]
    return shlex.join(words)
