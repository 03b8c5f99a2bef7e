"""The lines that the summary prints to load an output."""

import shlex
from collections.abc import Sequence

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.fields import Json


def low_rank(entries: Sequence[ManifestEntry]) -> int:
    """The highest rank of any tensor's low-rank correction, or 0."""
    return max(entry.qspec.rank for entry in entries if entry.qspec)


def qconvert_lines(path: str, config: Json) -> list[str]:
    lines = [f"qconvert.from_pretrained({path!r})"] * ("model_type" in config or "_class_name" in config)
    return [*lines, f"qconvert.load_into(model, {path!r})"]


def pretrained_line(path: str, config: Json, needs: str, *arguments: str) -> str:
    library = "diffusers" if "_class_name" in config else "transformers"
    classes = config.get("architectures")
    kind = config.get("_class_name") or (classes[0] if isinstance(classes, list) and classes else "AutoModel")
    if "auto_map" in config:
        kind = "AutoModelForCausalLM" if str(kind).endswith("CausalLM") else "AutoModel"
    return f"{library}.{kind}.from_pretrained({', '.join([repr(path), *arguments])})  # needs {needs}"


def peft_lines(path: str, entries: Sequence[ManifestEntry]) -> list[str]:
    line = f"peft.PeftModel.from_pretrained(model, {f'{path}/adapter'!r})  # adds the correction"
    return [line] if low_rank(entries) else []


def vllm_line(path: str, entries: Sequence[ManifestEntry]) -> str:
    words = ["vllm", "serve", path]
    if rank := low_rank(entries):
        most = max(8, 1 << (rank - 1).bit_length())
        words += ["--enable-lora", "--max-lora-rank", str(most), "--lora-modules", f"corrected={path}/adapter"]
    return shlex.join(words)
