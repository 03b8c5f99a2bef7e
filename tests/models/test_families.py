"""Folding, conversion and calibration on a tiny model of each current family."""

import functools
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.checkpoint.manifest import FOLDER_MANIFEST
from qconvert.checkpoint.source import open_checkpoint
from qconvert.containers.safetensors import TensorSpec
from qconvert.methods.balance import group_vectors
from qconvert.models.roles import ModelInfo
from qconvert.planning.plan import make_plan
from qconvert.planning.recipe import Recipe
from qconvert.planning.smoothing import plan_smoothing
from qconvert.training import tune
from qconvert.weights.views import FoldScales, to_matrix, to_source_shape
from tests.support.checkpoints import relative_error
from tests.support.optional import require

transformers = require("transformers")

from tests.support.families import FAMILIES, logits, save_family  # noqa: E402

VARIANTS = {
    "deepseek_v3 without a query rank": ("deepseek_v3", {"q_lora_rank": None}),
    "nemotron_h with latent experts": ("nemotron_h", {"moe_latent_size": 256}),
    "nemotron_h with GELU": ("nemotron_h", {"mlp_hidden_act": "gelu"}),
    "nemotron_h with biases": ("nemotron_h", {"mlp_bias": True, "use_bias": True, "hybrid_override_pattern": "M-"}),
    "ministral3": ("mistral3", {"model_type": "ministral3"}),
}
CASES = {name: (name, {}) for name in FAMILIES} | VARIANTS
# The quantized layers that nothing can absorb scales for, by the last part of their module's name.
UNBALANCED = {
    **{name: {"down_proj"} for name, family in FAMILIES.items() if family.experts in ("fused", "transposed")},
    "gemma4": {"o_proj", "per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"},
    "gemma4_moe": {"o_proj", "down_proj"},
    "nemotron_h with latent experts": {"up_proj", "fc2_latent_proj"},
    "nemotron_h with GELU": {"down_proj"},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda case: save_family(CASES[case][0], tmp_path_factory.mktemp("m"), **CASES[case][1]))


def planned(folder, extra_tensors=()):
    """The native layout's choices are used because it quantizes, and balances, every layer of every family."""
    source = open_checkpoint(folder)
    model = ModelInfo(source.tensors | {tensor.name: tensor for tensor in extra_tensors}, source.config)
    choices = {job.entry.name: job.choice for job in make_plan(source, Recipe()).jobs}
    return model, choices, plan_smoothing(model, choices, is_folder=True)


def logits_of(case, folder, weights):
    name, config = CASES[case][0], transformers.AutoConfig.from_pretrained(folder)
    model_class = getattr(transformers, FAMILIES[name].model_class)
    model, info = model_class.from_pretrained(
        None, config=config, state_dict=dict(weights), dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"]
    return logits(name, model)


@pytest.mark.parametrize("case", CASES)
def test_large_random_folds_leave_the_logits_unchanged_unless_a_consumer_is_missed(saved, case):
    folder = saved(case)
    (_, choices, plan), weights = planned(folder), load_file(folder / "model.safetensors")
    vectors = {}
    for group in plan.groups:
        vectors |= group_vectors(group, torch.randn(group.length).exp())
    assert {name: len(vector) for name, vector in vectors.items()} == plan.lengths

    folded = dict(weights)
    for name, fold in plan.folds.items():
        scales, tensor = FoldScales(vectors.get(fold.rows), vectors.get(fold.columns), fold.offset), weights[name]
        if choices[name].qspec:
            view = choices[name].view
            folded[name] = to_source_shape(scales.apply(to_matrix(tensor, view)), tensor.shape, view)
        else:
            folded[name] = scales.apply(tensor)
    expected = logits_of(case, folder, weights)
    assert relative_error(logits_of(case, folder, folded), expected) < 1e-4

    # The smallest consumer, such as a router, is the easiest to overlook.
    missed = min((name for name, fold in plan.folds.items() if fold.columns), key=lambda name: weights[name].numel())
    assert relative_error(logits_of(case, folder, folded | {missed: weights[missed]}), expected) > 1e-2


@pytest.mark.parametrize("case", CASES)
def test_every_layer_is_balanced_that_can_be(saved, case):
    _, choices, plan = planned(saved(case))
    balanced = {name for group in plan.groups for name in group.consumers}
    unbalanced = {name for name, choice in choices.items() if choice.qspec} - balanced
    assert {name.removesuffix(".weight").rpartition(".")[2] for name in unbalanced} == UNBALANCED.get(case, set())
    assert len(balanced) > len(unbalanced) and not plan.notes


@pytest.mark.parametrize("name", FAMILIES)
def test_a_block_with_a_new_layer_is_not_folded(saved, name):
    model, _, plan = planned(saved(name))
    block = plan.groups[0].producer.name.partition("layers.0.")[0] + "layers.0."
    assert model.known and any(tensor.startswith(block) for tensor in plan.folds)
    _, _, plan = planned(saved(name), [TensorSpec(f"{block}self_attn.gate_proj.weight", "BF16", (256, 256))])
    assert not any(tensor.startswith(block) for tensor in plan.folds)
    assert "unknown tensor" in plan.notes[0]


def test_kept_transposed_experts_stop_their_norm_from_being_folded(saved):
    """These experts are square, so their last axis has the right length and is still the wrong one."""
    model, choices, plan = planned(saved("llama4"))
    block = "language_model.model.layers.1."
    experts, norm = f"{block}feed_forward.experts.gate_up_proj", f"{block}post_attention_layernorm.weight"
    assert {experts, norm} <= plan.folds.keys()
    choices[experts] = replace(choices[experts], kept="kept", qspec=None, balance=False, view="rows-first")
    assert {experts, norm}.isdisjoint(plan_smoothing(model, choices, is_folder=True).folds)


def test_a_wrapper_is_folded_only_if_its_text_model_is_known(saved):
    model, choices, _ = planned(saved("mistral3"))
    model = ModelInfo(model.tensors, model.config | {"text_config": {"model_type": "novel"}})
    assert not model.known and not plan_smoothing(model, choices, is_folder=True).folds


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.bin", "speech/adapter_model.safetensors"])
def test_nothing_is_folded_beside_an_adapter(file):
    path = save_family("llama3", "model") / file
    path.parent.mkdir(exist_ok=True)
    save_file({"lora_A.weight": torch.ones(2, 2)}, path)
    report = qconvert.quantize("model", layout="awq", dry_run=True)
    assert not any("+balance" in tensor.scheme for tensor in report.quantized)
    assert any("adapter in the source folder" in note and file in note for note in report.notes)


@pytest.mark.parametrize("model_type", ["llama", "novel"])
def test_only_an_unknown_architecture_gets_a_note(model_type):
    config = save_family("llama3", "model") / "config.json"
    config.write_text(config.read_text().replace('"llama"', f'"{model_type}"'))
    notes = qconvert.quantize("model", runtime="vllm", dry_run=True).notes
    assert any("could not be checked" in note for note in notes) == (model_type == "novel")


CALIBRATION = {"calibration": "self", "calibration_windows": 16, "calibration_length": 16}


def test_awq_and_tune_run_on_a_model_whose_head_size_varies_by_layer(saved):
    folder = saved("gemma4_moe")
    options = {"calibration": "self", "calibration_windows": 4, "calibration_length": 16, "device": "cpu"}
    path = qconvert.quantize(folder, "out", scheme="int4", method="awq", **options).path
    tuned = tune(path, folder, "tuned", steps=2, **options).path
    assert qconvert.verify(tuned, folder, device="cpu").ok


@pytest.mark.parametrize("name", ["deepseek_v3", "nemotron_h", "qwen3_5"])
def test_verify_recovers_the_folds_of_a_checkpoint_that_does_not_record_them(saved, name):
    options = {"layout": "compressed-tensors", "scheme": "int8-row", "method": "rtn", "balance": True}
    path = qconvert.quantize(saved(name), "out", device="cpu", **options).path
    save_file(load_file(path / "model.safetensors"), "bare.safetensors")
    Path("bare.safetensors").replace(path / "model.safetensors")
    (path / FOLDER_MANIFEST).unlink()
    assert qconvert.verify(path, saved(name), device="cpu", max_error=0.05).ok


@pytest.mark.parametrize(
    ("layout", "method"), [("compressed-tensors", "gptq"), ("compressed-tensors", "awq"), ("native", "search")]
)
def test_calibration_smooths_outliers_out_of_int8_activations(layout, method):
    """A few channels are made 100 times larger and their columns as much smaller, which keeps the float logits."""
    folder = save_family("llama3", "model")
    weights, outliers = load_file(folder / "model.safetensors"), [3, 70, 200]
    for name, tensor in weights.items():
        if name.endswith("layernorm.weight"):
            tensor[outliers] *= 100
        elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
            tensor[:, outliers] /= 100
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    def error(**options):
        options |= {"scheme": "int8-row", "activations": "int8", "layout": layout, "method": method, **CALIBRATION}
        path = qconvert.quantize(folder, "out", device="cpu", overwrite=True, **options).path
        found = logits("llama3", qconvert.from_pretrained(path, dtype=torch.float32))
        return relative_error(found, logits("llama3", folder))

    assert error() < 0.04 and error(balance=False) > 0.15
