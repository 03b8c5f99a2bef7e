"""LoRA adapters that peft saves for small random models."""

import json
import warnings
from pathlib import Path

import torch

from tests.support.optional import require
from tests.support.tiny_models import CONFIGS, saved

peft, transformers = require("peft"), require("transformers")


def base_model(kind="llama", fused=False, dtype=torch.float32, auto="AutoModelForCausalLM", **config):
    """A model that is loaded from the folder `original`, so that an adapter records that as its base."""
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, {}) | config)
    folder = saved(getattr(transformers, auto).from_config(config, dtype=dtype), fused)
    return getattr(transformers, auto).from_pretrained(folder)


def fine_tune(model, folder="adapter", **options):
    """Save an adapter in which every trainable parameter has moved, and return the PeftModel."""
    with warnings.catch_warnings(action="ignore"):
        options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options
        tuned = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
        with torch.no_grad():
            for parameter in tuned.parameters():
                if parameter.requires_grad:
                    parameter += 0.03 * torch.randn_like(parameter)
        tuned.save_pretrained(folder)
    return tuned


def edit_config(folder="adapter", **changes):
    file = Path(folder, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
