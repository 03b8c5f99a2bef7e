"""Small models that transformers saved, and the stock loader in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers

from tests.support.paths import child_environment

TOKENS = list(range(260, 300))
GPTQMODEL = Path(sys.prefix) / "gptqmodel"
"""Where the Makefile installs it, apart from the other packages."""

SIZES = {
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 320, "pad_token_id": 0,
}  # fmt: skip
_VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_FAMILIES = {
    "gpt2": {"n_embd": 128, "n_layer": 2, "n_head": 4, "vocab_size": 320, "n_positions": 64},
    "qwen3_moe": SIZES | {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128},
    "gemma3": {"text_config": SIZES, "vision_config": _VISION | {"image_size": 32}, "mm_tokens_per_image": 4},
}


def tiny_model(family="llama", dtype=torch.bfloat16, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_FAMILIES.get(family, SIZES) | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            uneven = (0.4 * torch.randn(parameter.shape[-1])).exp()
            parameter.normal_(*(0, 0.05) if parameter.dim() > 1 else (0.7, 0.1)).mul_(uneven)
    return model.to(dtype).eval()


def logits_with(weights, folder):
    """Of the architecture in `folder`, with ordinary weights."""
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = kind.from_pretrained(None, config=config, state_dict=dict(weights), dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0]


def run_peer(script, *arguments, gptqmodel=False):
    environment = {key: value for key, value in child_environment().items() if key != "TRITON_INTERPRET"}
    paths = os.pathsep.join(filter(None, [environment["PYTHONPATH"], str(GPTQMODEL) * gptqmodel]))
    environment |= {"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1", "PYTHONPATH": paths}
    command = [sys.executable, "-m", f"tests.support.{script}", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=Path(arguments[0]).parent)
    assert done.returncode == 0, done.stderr[-4000:]


def stock_results(jobs, scratch, gptqmodel=False):
    """For each named job of stock_loader.py, what it gave."""
    listed = [{**job, "folder": str(job["folder"]), "tokens": TOKENS} for job in jobs.values()]
    (file := scratch / "jobs.json").write_text(json.dumps(listed))
    run_peer("stock_loader", file, gptqmodel=gptqmodel)
    return {name: torch.load(f"{job['folder']}.result") for name, job in jobs.items()}
