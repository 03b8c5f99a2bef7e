"""Quantized output heads and token embeddings, in each model, layout and scheme that a runtime's limits accept."""

import functools

import pytest
import torch

import qconvert
from qconvert.commands.dequantize import dequantize
from tests.runtimes.cases import SCHEMES
from tests.support.families import load_family, logits, save_family

_IN_ALL = ["llama3", "mistral3", "qwen2_5", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "phi3", "deepseek_v3"]
_HEAD_IN_ALL = ["qwen3_5", "qwen3_5_moe", "glm4_moe", "nemotron_h"]


def case(runtime, family, options, head, embedding=None):
    chosen = {"*lm_head.weight": head} | ({"*embed_tokens.weight": embedding} if embedding else {})
    name = "-".join(map(str, [runtime, family, *options.values(), *chosen.values()]))
    keywords = {"runtime": runtime, "set": chosen, "method": "rtn", "device": "cpu"} | options
    return pytest.param(family, keywords, id=name, marks=pytest.mark.xdist_group(runtime))


_SERVED = [
    *(case("vllm", family, SCHEMES["int4-sym"], "int8-row", "int4-sym") for family in [*_IN_ALL, "llama4"]),
    *(case("vllm", family, SCHEMES["int4-sym"], "int4-sym") for family in [*_HEAD_IN_ALL, "mixtral"]),
    *(case("sglang", family, SCHEMES["nvfp4"], "int4-sym") for family in [*_IN_ALL, *_HEAD_IN_ALL, "qwen3_next"]),
    case("sglang", "llama4", SCHEMES["int4-sym"], "int4-sym"),
    case("vllm", "llama3", SCHEMES["w8a8"] | {"tensor_parallel": 2}, "int8-row", "int8-row"),
    *(case("vllm", family, SCHEMES["awq"], "int4") for family in ("llama3", "mistral3")),
    *(
        each
        for runtime in ("vllm", "sglang")
        for each in [
            *(case(runtime, family, SCHEMES["gptq"], "int4-sym") for family in ("llama3", "mistral3")),
            *(case(runtime, "llama3", SCHEMES["int4-sym"], s) for s in ("int4", "fp8", "fp8:tensor", "nvfp4", "mxfp4")),
            case(runtime, "llama3", SCHEMES["gptq"] | {"tensor_parallel": 2}, "int4-sym"),
        ]
    ),
]
_IN_TRANSFORMERS = [*_IN_ALL, *_HEAD_IN_ALL, "mixtral", "qwen3_next", "gpt_oss"]


@pytest.fixture(scope="module")
def untied(tmp_path_factory, source):
    @functools.cache
    def folder(family):
        if family not in ("llama3", "qwen2_5"):
            return source(family)
        # Each of two ranks gets a multiple of 64 rows.
        return save_family(family, tmp_path_factory.mktemp(family), tie_word_embeddings=False, vocab_size=384)

    return folder


def convert(folder, keywords):
    report = qconvert.quantize(folder, "out", **keywords)
    assert sum(t.name.endswith(("lm_head.weight", "embed_tokens.weight")) for t in report.quantized) == len(
        keywords["set"]
    )
    return report.path


@pytest.mark.parametrize(("family", "keywords"), _SERVED)
def test_loads(family, keywords, runtime, untied):
    report = runtime(keywords["runtime"]).check(convert(untied(family), keywords), keywords.get("tensor_parallel", 1))
    assert not report["problems"], " | ".join(report["problems"][:4])


@pytest.mark.parametrize(
    ("family", "keywords"),
    [
        *(case("transformers", family, {"layout": "bnb"}, "nf4") for family in _IN_TRANSFORMERS),
        *(
            case("transformers", family, SCHEMES["int4-sym"], "int8-row", None if family == "nemotron_h" else "fp8")
            for family in _IN_TRANSFORMERS
        ),
    ],
)
def test_runs_in_transformers(family, keywords, untied):
    """The median, because a token whose router changes its mind moves far."""
    path = convert(untied(family), keywords)
    found = logits(family, load_family(family, path, torch.bfloat16, device_map="cpu"))
    expected = logits(family, dequantize(path, "floats", device="cpu").path)
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.04
