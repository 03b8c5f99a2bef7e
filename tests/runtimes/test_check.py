"""The check fails files that are wrong in ways that a runtime does not report."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import qconvert
from tests.runtimes.cases import SCHEMES

pytestmark = pytest.mark.xdist_group("vllm")
LAYER = "model.layers.0"


@pytest.fixture
def check_edited(runtime, source):
    def check(family, scheme, edit, ranks=1, **config_changes):
        qconvert.quantize(source(family), "good", method="rtn", device="cpu", **SCHEMES[scheme])
        folder = Path(shutil.copytree("good", "edited"))
        edit(tensors := load_file("good/model.safetensors"))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] |= config_changes
        (folder / "config.json").write_text(json.dumps(config))
        return runtime("vllm").check(folder, ranks, decodes_like="good")

    return check


def test_fused_layers_with_different_global_scales(check_edited):
    def rescale_k(tensors):
        """Alone, k_proj still decodes to the same values, except for scales that become subnormal."""
        module = f"{LAYER}.self_attn.k_proj"
        tensors[f"{module}.weight_global_scale"] /= 2
        tensors[f"{module}.weight_scale"] = (tensors[f"{module}.weight_scale"].float() / 2).to(torch.float8_e4m3fn)

    [problem] = check_edited("llama3", "nvfp4", rescale_k)["problems"]
    assert problem.startswith(f"differs: {LAYER}.self_attn.qkv_proj.weight: relative error")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("self_attn.o_proj.weight_scale", "unloaded: model.layers.0.self_attn.o_proj.weight_scale"),
        ("self_attn.v_proj.weight_scale", "differs: model.layers.0.self_attn.qkv_proj.weight: part of it was not"),
        ("mlp.experts.3.up_proj.weight_scale", "differs: model.layers.0.mlp.experts.routed_experts.w13_weight"),
    ],
)
def test_a_missing_tensor(check_edited, name, expected):
    problems = check_edited("qwen3_moe", "int4-sym", lambda tensors: tensors.pop(f"{LAYER}.{name}"))["problems"]
    assert problems[0].startswith(expected)


def test_a_tensor_that_is_skipped_silently(check_edited):
    name = f"{LAYER}.self_attn.rotary_emb.inv_freq"
    report = check_edited("llama3", "gptq", lambda tensors: tensors.update({name: torch.ones(32)}))
    assert report["problems"] == [f"unused: {name}"]


def test_one_wrong_code_in_the_last_rank(check_edited):
    def flip(tensors):
        tensors[f"{LAYER}.mlp.down_proj.qweight"][-1, -1] ^= 1

    [problem] = check_edited("llama3", "awq", flip, ranks=2)["problems"]
    assert problem.startswith(f"differs: {LAYER}.mlp.down_proj.weight")


def test_groups_that_do_not_divide_a_rank(check_edited):
    [problem] = check_edited("qwen3_moe", "int4-sym", lambda tensors: None, ranks=4)["problems"]
    assert problem.startswith("raises") and "vllm/model_executor/layers/" in problem


@pytest.mark.parametrize("missing", [None, "v_scale"])
def test_kv_cache_scales_arrive_or_are_missed(check_edited, missing):
    scales = {f"{LAYER}.self_attn.{name}": value for name, value in [("k_scale", 0.25), ("v_scale", 0.5)]}
    scales.pop(f"{LAYER}.self_attn.{missing}", None)
    added = {name: torch.tensor([value]) for name, value in scales.items()}
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
    report = check_edited("llama3", "fp8", lambda tensors: tensors.update(added), kv_cache_scheme=scheme)
    assert report["kv_scales"] == scales
    assert report["problems"] == ([f"unloaded: {LAYER}.self_attn.attn.v_scale"] if missing else [])
