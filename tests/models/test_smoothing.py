"""Folding column scales into the preceding layer, tested on transformers' model for each architecture."""

import json

import pytest
import torch
from safetensors.torch import load_file

import qconvert
from qconvert.checkpoint.source import open_checkpoint
from qconvert.kernels.quantize import reference
from qconvert.models.architectures import ARCHITECTURES
from qconvert.readers.checkpoint import open_quantized
from qconvert.weights.views import FoldScales
from tests.support.checkpoints import llama_config, relative_error, resave
from tests.support.optional import require

transformers = require("transformers")

from tests.support.families import FAMILIES  # noqa: E402

_IN_FAMILIES = {getattr(transformers, family.model_class).config_class.model_type for family in FAMILIES.values()}
# test_families.py covers the others. Llama is here too for its biases, and Gemma 3 for its text-only form.
MODEL_TYPES = [
    "llama", "gemma3_text",
    *(name for name, row in ARCHITECTURES.items() if row.smoothing and name.removesuffix("_text") not in _IN_FAMILIES),
]  # fmt: skip

SIZES = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXTRAS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mixtral": {"num_local_experts": 3},
    "phimoe": {"num_local_experts": 3},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": EXPERTS,
}


def saved_model(family, dtype=torch.float32, **saving):
    config = transformers.AutoConfig.for_model(family, **SIZES, **EXTRAS.get(family, {}))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            uneven = (0.5 * torch.randn(parameter.shape[-1])).exp()
            parameter.normal_(std=0.1 if parameter.dim() > 1 else 0.3).mul_(uneven)
    model.to(dtype).save_pretrained("source", **saving)
    return type(model), config


def logits(kind, config, weights):
    model = kind.from_pretrained(None, config=config, state_dict=dict(weights), dtype=torch.float32)
    with torch.no_grad():
        return model(torch.arange(40)[None]).logits


def folded_only(output, weights):
    converted = open_quantized(output)
    return {
        name: FoldScales.of(entry.fold, converted.vectors, "cpu").apply(weights[name]) if entry.fold else weights[name]
        for name, entry in converted.entries.items()
    }


@pytest.mark.parametrize(
    ("family", "saving"),
    [
        *((family, {}) for family in MODEL_TYPES),
        ("qwen3_moe", {"save_original_format": False}),
    ],
    ids=str,
)
def test_folding_alone_leaves_the_logits_unchanged(family, saving):
    kind, config = saved_model(family, **saving)
    weights = load_file("source/model.safetensors")
    report = qconvert.quantize("source", layout="awq")
    folded = folded_only(report.path, weights)
    assert relative_error(logits(kind, config, folded), logits(kind, config, weights)) < 1e-5

    unbalanced = {t.name.removesuffix(".weight").split(".")[-1] for t in report.quantized if "balance" not in t.scheme}
    assert unbalanced == ({"fc2"} if family == "phi" else {"down_proj"} if saving else set())
    assert all(relative_error(folded[t.name], weights[t.name]) > 0.1 for t in report.quantized if "balance" in t.scheme)
    assert qconvert.verify(report.path, "source").ok


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_folding_into_a_bfloat16_norm_adds_no_rounding_error(family):
    saved_model(family, torch.bfloat16)
    weights, output = load_file("source/model.safetensors"), qconvert.quantize("source", layout="awq").path
    name = "model.layers.0.input_layernorm.weight"
    stored = load_file(output / "model.safetensors")[name]
    assert not torch.equal(stored, weights[name])
    torch.testing.assert_close(stored.float(), folded_only(output, weights)[name], rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(qconvert.load_state_dict(output)[name], weights[name], rtol=0, atol=1e-6)


def test_the_stored_tensors_give_the_same_logits_as_load_state_dict():
    """Like a runtime, dequantize the stored tensors without undoing the folds."""
    kind, config = saved_model("llama")
    converted = open_quantized(qconvert.quantize("source", layout="awq").path)
    stored, weights = load_file(converted.path / "model.safetensors"), {}
    for name, entry in converted.entries.items():
        parts = {key: stored[part.name] for key, part in entry.parts.items()}
        weights[name] = (
            converted.layout.codec.read(entry.qspec, parts, reference).decode(reference)
            if entry.qspec
            else parts["data"]
        )
    assert (
        relative_error(logits(kind, config, weights), logits(kind, config, qconvert.load_state_dict(converted.path)))
        < 1e-5
    )


def folded_names(source, **options):
    report = qconvert.quantize(source, layout="awq", **options)
    return {name for name, entry in open_quantized(report.path).entries.items() if entry.fold}, " ".join(report.notes)


def test_an_unknown_architecture_is_not_folded(source_folder):
    (source_folder / "config.json").write_text(json.dumps(llama_config() | {"model_type": "novel"}))
    names, notes = folded_names(source_folder)
    assert not names and "fold scales into novel" in notes


def test_a_single_file_is_not_folded_since_it_may_be_one_shard(source_folder):
    names, notes = folded_names(source_folder / "model-00002-of-00003.safetensors")
    assert not names and "whole folder" in notes


def test_a_layer_with_an_unknown_tensor_is_not_folded(source_file):
    (source_file.parent / "config.json").write_text(json.dumps(llama_config()))
    resave(source_file, lambda tensors: tensors.update({"model.layers.1.side.weight": torch.randn(64, 64)}))
    assert {name.split(".")[2] for name in folded_names(source_file.parent)[0]} == {"0"}


def test_a_skipped_tensor_is_not_rescaled(source_folder):
    names, _ = folded_names(source_folder, skip="*.[qkv]_proj")
    assert names and not any("self_attn" in name or "input_layernorm" in name for name in names)


def test_kept_fused_experts_are_in_the_config():
    saved_model("qwen3_moe", save_original_format=False)
    output = qconvert.quantize("source", layout="awq", runtime="transformers").path
    config = open_checkpoint(output).config["quantization_config"]
    assert {"model.layers.0.mlp.experts", "model.layers.0.mlp.gate"} <= set(config["modules_to_not_convert"])
