"""Low-rank pairs as a PEFT LoRA adapter, for layouts that have no place for them. Free of torch."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json
from qconvert.layouts.base import Layout
from qconvert.models.module_names import module_of
from qconvert.schemes.scheme import QuantSpec

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def place(layout: Layout, file: str) -> str:
    """One of the adapter's files, within the output."""
    return str(PurePosixPath(layout.adapter_folder or "", file))


def parts(name: str, qspec: QuantSpec, layout: Layout) -> dict[str, TensorSpec]:
    """The parts of a weight that lie in the adapter."""
    if layout.holds_extras or not qspec.rank:
        return {}
    module, (rows, columns) = f"base_model.model.{module_of(name)}", qspec.shape
    return {
        "up": TensorSpec(f"{module}.lora_B.weight", "BF16", (rows, qspec.rank)),
        "down": TensorSpec(f"{module}.lora_A.weight", "BF16", (qspec.rank, columns)),
    }


def objection(name: str, model_config: Json) -> str | None:
    """Why PEFT would not find the layer of this weight. It would then run without the correction."""
    if "model_type" not in model_config:
        return "it needs the folder of a transformers model, with its config.json"
    with_head = re.search("For[A-Z]|Head", str(model_config.get("architectures")))
    if with_head and re.match(r"(h|layers|decoder\.layers|encoder\.layer)\.", name):
        return f"transformers puts a prefix before {name}, which the adapter would lack"
    return None


def config(entries: Sequence[ManifestEntry]) -> Json:
    ranks = {module_of(entry.name): entry.qspec.rank for entry in entries if entry.qspec and entry.qspec.rank}
    rank = max(ranks.values())
    others = {module: own for module, own in sorted(ranks.items()) if own != rank}
    return {
        "peft_type": "LORA",
        "base_model_name_or_path": None,
        "task_type": None,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": rank,  # a scaling of 1
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(ranks),
        "rank_pattern": others,
        "alpha_pattern": others,
    }


def loading(path: str, entries: Sequence[ManifestEntry], layout: Layout) -> list[str]:
    if not any(entry.qspec and entry.qspec.rank for entry in entries):
        return []
    return [f"peft.PeftModel.from_pretrained(model, {f'{path}/{layout.adapter_folder}'!r})  # adds the correction"]
