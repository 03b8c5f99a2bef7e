"""Which layouts and runtimes take a quantized head or embedding. tests/runtimes loads what is accepted here."""

import json
from pathlib import Path

import pytest

import qconvert
from tests.support.checkpoints import llama_config, llama_tensors, write_folder

CT = "compressed-tensors"
HEAD, BOTH = {"lm_head.weight"}, {"lm_head.weight", "model.embed_tokens.weight"}


def llama(vocab=128, **changes):
    config = llama_config(layers=1, hidden=128, inner=128, vocab=vocab) | {"num_key_value_heads": 4} | changes
    return write_folder(Path("llama"), llama_tensors(config), config)


def quantized(report):
    return {tensor.name for tensor in report.quantized} & BOTH


@pytest.mark.parametrize(
    ("layout", "runtime", "scheme", "expected", "note"),
    [
        (CT, "vllm", "int8-row", BOTH, None),
        (CT, "vllm", "int4", HEAD, "only as int4-sym"),
        (CT, "vllm", "int3-sym", HEAD, "only as int4-sym"),
        (CT, "sglang", "int8-row", HEAD, "SGLang does not load a quantized embedding"),
        (CT, "transformers", "fp8", BOTH, None),
        (CT, None, "int8-row", HEAD, "--runtime vllm loads integers"),
        ("gptq", None, "int4-sym", HEAD, "inner nn.Linear"),
        ("awq", "vllm", "int4", HEAD, "inner nn.Linear"),
        ("bnb", None, "nf4", HEAD, "inner nn.Linear"),
    ],
)
def test_what_is_quantized(layout, runtime, scheme, expected, note):
    report = qconvert.quantize(llama(), layout=layout, runtime=runtime, embeddings=scheme, dry_run=True)
    assert quantized(report) == expected
    assert [note in line for line in report.notes if "--embeddings" in line] == [True] * bool(note)


@pytest.mark.parametrize(
    ("layout", "runtime", "scheme", "config", "reason"),
    [
        (CT, "vllm", "int8-row", {"tie_word_embeddings": True}, "cannot share"),
        (CT, "vllm", "int8-row", {"tie_word_embeddings": None}, "cannot share"),
        (CT, "vllm", "int8-row", {"text_config": {"tie_word_embeddings": True}}, "cannot share"),
        ("bnb", None, "nf4", {"tie_word_embeddings": True}, "cannot share"),
        (CT, "sglang", "int8-row", {"model_type": "mixtral"}, "not known to load a quantized output head in mixtral"),
        (CT, "vllm", "fp8-block", {}, "block scales"),
        ("awq", None, "int4", {}, "random head"),
        ("awq", "sglang", "int4", {}, "in the awq layout"),
        ("gptq", "vllm", "int4-sym", {"vocab": 136}, "multiple of 64"),
        ("awq-v2", None, "int4", {}, "inner nn.Linear"),
        ("comfyui", None, "fp8", {}, "inner nn.Linear"),
    ],
)
def test_a_head_that_would_not_load_is_refused(layout, runtime, scheme, config, reason):
    source = llama(**config)
    name = "embed_tokens" if config.get("tie_word_embeddings") and layout == CT else "lm_head"
    with pytest.raises(qconvert.QConvertError, match=reason):
        qconvert.quantize(source, layout=layout, runtime=runtime, set=f"*{name}={scheme}", dry_run=True)


def test_the_config_names_both_and_they_get_no_adapter():
    source = llama()
    report = qconvert.quantize(source, "out", runtime="vllm", embeddings="int8-row", method="rtn", rank=2)
    config = json.loads(Path("out/config.json").read_text())["quantization_config"]
    bits = {group["targets"][0]: group["weights"]["num_bits"] for group in config["config_groups"].values()}
    assert bits == {"Linear": 4, r"re:(.*\.)?lm_head$": 8, r"re:(.*\.)?embed_tokens$": 8} and not config["ignore"]
    assert {tensor.name for tensor in report.quantized if "rank" not in tensor.scheme} == BOTH
    assert qconvert.verify("out", source).ok


def test_repacking_dequantizes_a_head_that_was_not_asked_for():
    qconvert.quantize(llama(), "first", layout=CT, embeddings="int8-row", method="rtn")
    report = qconvert.quantize("first", layout="gptq", dry_run=True)
    assert report.quantized and not quantized(report)
