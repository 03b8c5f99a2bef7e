"""Compares the types of each mix with those that `llama-quantize --dry-run` chooses for sparse files of zeros."""

import os
import re
import subprocess

import pytest

from qconvert.containers.gguf import GgufSpec, build_gguf_header
from qconvert.models.gguf.mixes import MIXES, tensor_types
from tests.runtimes.programs import llama_cpp

ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
DENSE = ("ffn_gate", "ffn_up", "ffn_down")
ROUTED = ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
SHARED = ("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")
MLA = ("attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_k_b", "attn_v_b", "attn_output")
LINEAR_ATTENTION = ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_conv1d", "ssm_out")
MLA_KEYS = {
    "attention.q_lora_rank": 256, "attention.kv_lora_rank": 256, "expert_feed_forward_length": 256,
    "expert_shared_count": 1, "leading_dense_block_count": 1, "vocab_size": 4,
}  # fmt: skip
QWEN35_KEYS = {
    "rope.dimension_sections": [4, 2, 2, 0], "ssm.conv_kernel": 4, "ssm.inner_size": 256, "ssm.state_size": 32,
    "ssm.time_step_rank": 8, "ssm.group_count": 4, "full_attention_interval": 4,
}  # fmt: skip


def model(architecture, layers, block=ATTENTION + DENSE, *, gqa=1, experts=0, width=256, tied=False, keys=None, top=()):
    """A model's metadata and shapes. `block` names each layer's weights, or is a function of the layer's number."""
    settings = {
        "block_count": layers, "context_length": 64, "embedding_length": 256, "feed_forward_length": 256,
        "attention.head_count": 8, "attention.head_count_kv": 8 // gqa, "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.layer_norm_epsilon": 1e-5, "expert_count": experts, "expert_used_count": min(experts, 2),
    } | (keys or {})  # fmt: skip
    metadata = {"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in settings.items()}
    shapes = {f"{name}.weight": (4, width) for name in ("token_embd", *top, *(() if tied else ("output",)))}
    for layer in reversed(range(layers)):  # the order in the file must not matter
        shapes |= {f"blk.{layer}.attn_norm.weight": (width,), f"blk.{layer}.attn_output.bias": (4, width)}
        for name in block(layer) if callable(block) else block:
            stack = experts if name.endswith("_exps") else 8 if name in ("attn_k_b", "attn_v_b") else None
            shapes[f"blk.{layer}.{name}.weight"] = (stack, 4, width) if stack else (4, width)
    return metadata, shapes


MODELS = {
    "one layer": model("llama", 1),
    "tied": model("llama", 30, gqa=2, tied=True),
    "grouped queries": model("qwen3", 36, gqa=4),
    "llama 70B": model("llama", 80, gqa=8),
    "llama 65B": model("llama", 80),
    "qwen2 72B": model("qwen2", 80),
    "80 layers": model("qwen3", 80, gqa=8),
    "width 576": model("llama", 17, gqa=4, width=576, tied=True),
    "eight experts": model("llama", 16, ATTENTION + ROUTED, gqa=4, experts=8),
    "many experts": model("qwen3moe", 23, ATTENTION + ROUTED, gqa=8, experts=16),
    "fused": model("phi3", 32, ("attn_qkv", "attn_output", "ffn_up", "ffn_down")),
    "gpt2": model("gpt2", 12, ("attn_qkv", "attn_output", "ffn_up", "ffn_down"), top=["position_embd"]),
    "bert": model(
        "bert", 6, tied=True, top=["position_embd", "token_types"], keys={"attention.causal": False}, width=384
    ),
    "gpt-oss": model(
        "gpt-oss", 24, ATTENTION + ROUTED, gqa=8, experts=32, width=2880,
        keys={"expert_feed_forward_length": 256, "attention.sliding_window": 16},
    ),
    "mla": model(
        "deepseek2", 27, lambda layer: MLA + (ROUTED + SHARED if layer else DENSE), gqa=8, experts=4, keys=MLA_KEYS
    ),
    "unsplit mla": model("deepseek2", 9, ("attn_kv_b", *ROUTED, *SHARED), experts=8, keys=MLA_KEYS),
    "qwen35": model(
        "qwen35", 24, lambda layer: DENSE + (ATTENTION if layer % 4 == 3 else LINEAR_ATTENTION), gqa=4, keys=QWEN35_KEYS
    ),
}  # fmt: skip


def write(file, metadata, shapes, types, data=b""):
    header, _, size = build_gguf_header(file, [GgufSpec(name, types[name], shapes[name]) for name in shapes], metadata)
    file.write_bytes(header + data)
    os.truncate(file, size)
    return file


def dry_run(file, mix, *options):
    """The type that llama-quantize would give each tensor."""
    command = [llama_cpp("llama-quantize"), "--dry-run", *options, file, mix]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=120)
    assert result.returncode == 0, result.stderr[-2000:]
    lines = re.findall(r"^\[ *\d+/ *\d+\] +(\S+) .*type = +(\w+),(?:.*\((\w+)\))?", result.stderr, re.MULTILINE)
    return {name: (new or old).upper() for name, old, new in lines}


@pytest.mark.parametrize("name", MODELS)
def test_every_mix_has_the_types_of_llama_quantize(name, tmp_path):
    metadata, shapes = MODELS[name]
    file = write(tmp_path / "model.gguf", metadata, shapes, dict.fromkeys(shapes, "F32"))
    for mix in MIXES if name == "tied" else {mix.name for mix in MIXES.values()}:
        assert tensor_types(MIXES[mix], shapes, metadata, calibrated=False) == dry_run(file, mix), mix


def test_every_mix_has_the_types_of_llama_quantize_with_an_imatrix(tmp_path):
    metadata, shapes = MODELS["grouped queries"]
    file = write(tmp_path / "model.gguf", metadata, shapes, dict.fromkeys(shapes, "F32"))
    sums = {"blk.0.attn_q.weight.in_sum2": (1, 256), "blk.0.attn_q.weight.counts": (1, 1)}
    keys = {"general.type": "imatrix", "imatrix.datasets": ["a"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    imatrix = write(tmp_path / "imatrix.gguf", keys, sums, dict.fromkeys(sums, "F32"))
    for name, mix in MIXES.items():
        assert tensor_types(mix, shapes, metadata, calibrated=True) == dry_run(file, name, "--imatrix", imatrix), name


def test_file_types_are_those_that_llama_quantize_lists():
    usage = subprocess.run([llama_cpp("llama-quantize"), "--help"], capture_output=True, text=True).stdout
    listed = {name: int(number) for number, name in re.findall(r"(\d+) +or +(\w+)", usage)}
    assert {name: mix.file_type for name, mix in MIXES.items()} == {name: listed[name] for name in MIXES}
