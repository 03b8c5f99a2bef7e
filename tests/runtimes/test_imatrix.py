"""Reads what llama-imatrix writes for a tiny model with experts."""

import subprocess

import numpy as np
import pytest

from qconvert.calibration.imatrix import read_imatrix
from qconvert.containers.gguf import GgufSpec, build_gguf_header
from tests.runtimes.programs import llama_cpp

WIDTH, INNER, EXPERTS = 32, 64, 4
METADATA = {
    "general.architecture": "llama", "llama.block_count": 1, "llama.context_length": 64,
    "llama.embedding_length": WIDTH, "llama.feed_forward_length": INNER, "llama.attention.head_count": 1,
    "llama.attention.layer_norm_rms_epsilon": 1e-9, "llama.expert_count": EXPERTS, "llama.expert_used_count": 1,
    "tokenizer.ggml.model": "llama", "tokenizer.ggml.add_bos_token": False,
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))],
    "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256],
}  # fmt: skip
SHAPES = {
    "token_embd.weight": (259, WIDTH),
    **{f"{name}_norm.weight": (WIDTH,) for name in ("output", "blk.0.attn", "blk.0.ffn")},
    **{f"blk.0.attn_{name}.weight": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")},
    **{f"blk.0.ffn_{name}_exps.weight": (EXPERTS, INNER, WIDTH) for name in ("gate", "up")},
    "blk.0.ffn_down_exps.weight": (EXPERTS, WIDTH, INNER),
    "blk.0.ffn_gate_inp.weight": (EXPERTS, WIDTH),
}


@pytest.mark.parametrize("format", ["gguf", "dat"])
def test_means_from_llama_imatrix_are_those_of_the_layers_inputs(format, tmp_path):
    # All tokens have the same embedding, so the first layer's inputs are known, and only one expert is ever chosen.
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
    embedding = weights["token_embd.weight"][:] = weights["token_embd.weight"][0].copy()
    weights["blk.0.attn_output.weight"][:] = 0
    model, text, output = tmp_path / "model.gguf", tmp_path / "text.txt", tmp_path / f"imatrix.{format}"
    header, _, _ = build_gguf_header(model, [GgufSpec(name, "F32", shape) for name, shape in SHAPES.items()], METADATA)
    model.write_bytes(header + b"".join(weight.tobytes() for weight in weights.values()))
    text.write_text("Some words. " * 30)
    options = ["-m", model, "-f", text, "-o", output, "--output-format", format, "-c", "32", "--chunks", "3", "-t", "1"]
    subprocess.run([llama_cpp("llama-imatrix"), *options], check=True, stdin=subprocess.DEVNULL, timeout=120)

    imatrix, normalized = read_imatrix(output), embedding / np.sqrt(np.mean(embedding**2))
    attention, ffn = (normalized * weights[f"blk.0.{name}_norm.weight"] for name in ("attn", "ffn"))
    experts = np.ones((EXPERTS, WIDTH))
    experts[np.argmax(weights["blk.0.ffn_gate_inp.weight"] @ ffn)] = ffn**2
    for name, expected in ("blk.0.attn_q.weight", attention[None] ** 2), ("blk.0.ffn_up_exps.weight", experts):
        np.testing.assert_allclose(imatrix.for_weight(name, SHAPES[name]), expected, rtol=1e-4)
    assert imatrix.for_weight("token_embd.weight", SHAPES["token_embd.weight"]) is None
