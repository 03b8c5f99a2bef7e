"""Runs checkpoints as a user without qconvert would: python stock_loader.py JOBS.json

Each job names a folder, and leaves its logits or its failure in FOLDER.result.
"""

import json
import sys
import traceback

import torch
import transformers


def load(folder, dtype, overrides, adapter):
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config |= overrides
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=getattr(torch, dtype), device_map="cpu", output_loading_info=True
    )
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, f"{folder}/{adapter}")
    return model, {key: sorted(map(str, names)) for key, names in info.items() if names}


def run(folder, tokens, dtype="float32", overrides=None, adapter=None):
    model, complaints = load(folder, dtype, overrides or {}, adapter)
    for module in model.modules():
        # Where the processor has AVX512-BF16, bitsandbytes would round scales and inputs to bfloat16.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    with torch.no_grad():
        return {"logits": model(torch.tensor([tokens])).logits[0].float(), "complaints": complaints}


if __name__ == "__main__":
    sys.modules["qconvert"] = None  # any import of it fails
    with open(sys.argv[1]) as file:  # noqa: PTH123
        jobs = json.load(file)
    for job in jobs:
        try:
            result = run(**job)
        except Exception:
            result = {"failure": traceback.format_exc()}
        torch.save(result, f"{job['folder']}.result")
