"""Low-rank factors as a PEFT LoRA adapter, for layouts that cannot store them."""

import re
from collections.abc import Sequence

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json
from qconvert.models.module_names import module_of
from qconvert.schemes.scheme import QuantSpec

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def parts(name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
    """The low-rank factors of a weight, under PEFT's names."""
    if not qspec.rank:
        return {}
    module, (rows, columns) = f"base_model.model.{module_of(name)}", qspec.shape
    return {
        "up": TensorSpec(f"{module}.lora_B.weight", "BF16", (rows, qspec.rank)),
        "down": TensorSpec(f"{module}.lora_A.weight", "BF16", (qspec.rank, columns)),
    }


def peft_incompatibility(name: str, model_config: Json) -> str | None:
    """Why PEFT would not find this weight's layer, and so would silently run without the correction."""
    if "model_type" not in model_config:
        return "it needs the folder of a transformers model, with its config.json"
    with_head = re.search("For[A-Z]|Head", str(model_config.get("architectures")))
    if with_head and re.match(r"(h|layers|decoder\.layers|encoder\.layer)\.", name):
        return f"transformers puts a prefix before {name}, which the adapter would lack"
    return None


def config(entries: Sequence[ManifestEntry]) -> Json:
    ranks = {module_of(entry.name): entry.qspec.rank for entry in entries if entry.qspec and entry.qspec.rank}
    rank = max(ranks.values())
    others = {module: module_rank for module, module_rank in sorted(ranks.items()) if module_rank != rank}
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
