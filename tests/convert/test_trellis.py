"""Trellis schemes from conversion to inference. tests/kernels/test_trellis.py has their kernels."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from qconvert.checkpoint import manifest
from qconvert.convert import trellis_time
from qconvert.kernels.quantize import kernels_for
from qconvert.methods.activation_stats import ActivationStats, output_error
from qconvert.methods.options import MethodOptions
from qconvert.methods.quantize_matrix import quantize_matrices, quantize_matrix
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import QuantSpec
from qconvert.targets import TARGETS
from qconvert.training import tune
from qconvert.weights.measure import measure
from tests.commands.test_properties import DISTRIBUTIONS
from tests.convert.test_resume import resumes, stop
from tests.support.checkpoints import contents, relative_error
from tests.support.numpy_decoder import decode
from tests.support.optional import require
from tests.support.text_models import source
from tests.support.tiny_models import TOKENS, assert_near, float_reference, language_model, logits

ONE_LAYER = {"num_hidden_layers": 1}


@pytest.fixture
def file():
    tensors = {
        "0.a.weight": torch.randn(200, 75),
        "0.b.weight": torch.randn(9, 131),
        "0.c.weight": torch.randn(9, 7, 3, 3),
    }
    save_file(tensors, "a.safetensors")
    return Path("a.safetensors")


def stats_of(rows, columns, device):
    x = (
        torch.randn(1024, columns, device=device)
        @ (torch.randn(columns, columns, device=device) * torch.logspace(0, -2, columns, device=device)).T
    )
    return ActivationStats(rows, len(x), x.T @ x / len(x), x.abs().mean(dim=0))


@pytest.mark.parametrize("seed", range(3 * len(DISTRIBUTIONS)))
def test_any_matrix_stays_within_the_error_bound(seed, device):
    torch.manual_seed(seed)
    shape, kernels = (int(torch.randint(4, 80, ())), int(torch.randint(16, 100, ()))), kernels_for(device)
    matrix = DISTRIBUTIONS[seed // 3](*shape).to(device) * [1e-9, 0.02, 1e20, 1][seed % 4]
    matrix[3] = 0
    qspec = QuantSpec(
        parse_scheme(f"trellis{2 + seed % 3}"), shape, column_scale=seed % 2 == 0, hadamard=64 * (seed % 5 > 0)
    )
    weight = quantize_matrix(matrix, qspec, "search", kernels)
    decoded = weight.decode(kernels)
    assert measure(matrix, decoded, weight, None, "nearest", kernels).acceptable and not decoded[3].any()


def test_an_extreme_outlier_is_kept_and_leaves_other_rows_alone(device):
    matrix, kernels = torch.randn(64, 1024, device=device), kernels_for(device)
    matrix[0, 5] = 1e3
    qspec = QuantSpec(parse_scheme("trellis4"), (64, 1024), hadamard=64)
    decoded = quantize_matrix(matrix, qspec, "search", kernels).decode(kernels)
    assert decoded[0, 5].item() == pytest.approx(1e3, rel=0.05) and relative_error(decoded[1:], matrix[1:]) < 0.075


def test_gptq_lowers_the_output_error_of_each_expert_that_has_whole_bands(device):
    """The first expert's last band is shared with the second, so it gets no error feedback."""
    matrix, kernels = torch.randn(170, 140, device=device), kernels_for(device)
    qspec, stats = (
        QuantSpec(parse_scheme("trellis3"), (170, 140)),
        [stats_of(r, 140, device) for r in (slice(0, 85), slice(85, 170))],
    )
    plain, fitted = (
        quantize_matrix(matrix, qspec, method, kernels, MethodOptions(stats=stats)).decode(kernels)
        for method in ("search", "gptq")
    )
    assert torch.equal(plain[64:128], fitted[64:128])
    for rows, own in ((slice(0, 64), stats[0]), (slice(128, 170), stats[1])):
        before, after = (own.output_power((each - matrix)[rows]) for each in (plain, fitted))
        assert after < 0.5 * before


def test_experts_that_are_solved_together_gain_as_much_as_alone(device):
    qspec, kernels = QuantSpec(parse_scheme("trellis2"), (70, 40), hadamard=64), kernels_for(device)
    experts = [
        (torch.randn(70, 40, device=device), MethodOptions(stats=[stats_of(slice(0, 70), 40, device)]))
        for _ in range(2)
    ]
    for weight, (matrix, options) in zip(quantize_matrices(experts, qspec, "gptq", kernels), experts, strict=True):
        alone = quantize_matrix(matrix, qspec, "gptq", kernels, options)
        errors = [output_error(matrix, each.decode(kernels), options.stats) for each in (weight, alone)]
        assert errors[0] == pytest.approx(errors[1], rel=0.1)


def test_any_shape_verifies_and_decodes_by_the_specification(file):
    report = qconvert.quantize(file, "out.safetensors", scheme="trellis3")
    assert len(report.quantized) == 3 and qconvert.verify(report.path, file).ok
    independent = decode(report.path)
    for name, tensor in qconvert.load_state_dict(report.path).items():
        assert_near(tensor, torch.from_numpy(independent[name]), 1e-6)


def test_chunks_and_a_resumed_run_give_the_same_bytes(source_folder, monkeypatch):
    options = {"scheme": "trellis2", "skip": ["*.self_attn", "*.down_proj"]}
    qconvert.quantize(source_folder, "whole", **options)
    stop(source_folder, 0.8, **options)
    assert resumes(source_folder, **options) > 0
    monkeypatch.setattr("qconvert.planning.chunking._MAX_UNCHUNKED_WEIGHTS", 0)
    monkeypatch.setattr("qconvert.planning.chunking._MAX_CHUNK_WEIGHTS", 1)
    chunked, whole = contents(qconvert.quantize(source_folder, "chunked", **options).path), contents(Path("whole"))
    assert all(chunked[name] == data for name, data in whole.items() if name.endswith(".safetensors"))


@pytest.mark.parametrize(("options", "chosen"), [({"hadamard": True}, True), ({}, False)], ids=str)
def test_a_budget_chooses_trellis_codes_along_with_a_rotation_and_otherwise_mentions_them(options, chosen):
    save_file({f"{i}.a.weight": torch.randn(128, 512) for i in range(3)}, "a.safetensors")
    report = qconvert.quantize("a.safetensors", "out.safetensors", target_bits=3.25, dry_run=True, **options)
    assert [tensor.scheme.startswith("trellis3") for tensor in report.quantized] == [chosen] * 3
    assert any("trellis" in note for note in report.notes) != chosen


def test_a_recipes_own_table_may_have_the_name_of_a_trellis_scheme(file):
    Path("recipe.toml").write_text("[tables.trellis3]\nvalues = [-1.0, 0.0, 0.5, 1.0]")
    report = qconvert.quantize(file, "out.safetensors", scheme="trellis3", recipe="recipe.toml")
    assert json.loads(Path("out.manifest.json").read_text())["format_version"] == 1 and qconvert.verify(report.path).ok
    save_file({"0.a.weight": torch.randn(128, 512)}, file)
    fitted = qconvert.quantize(file, recipe="recipe.toml", target_bits=3.25, hadamard=True, dry_run=True)
    assert not fitted.quantized[0].scheme.startswith("trellis3")


def test_an_older_release_asks_for_an_upgrade(file, monkeypatch):
    path = qconvert.quantize(file, "out.safetensors", set="0.b=trellis2").path
    monkeypatch.setattr(manifest, "FORMAT_VERSION", 3)
    with pytest.raises(qconvert.QConvertError, match=r"format version 4.*Upgrade qconvert"):
        qconvert.load_state_dict(path)


def test_a_cpu_says_how_long_it_will_take_before_it_starts(file, monkeypatch, caplog):
    monkeypatch.setattr(trellis_time, "_MIN_WEIGHTS", 1)
    monkeypatch.setattr("qconvert.convert.converter.quantize_matrix", lambda *_: pytest.fail("stop here"))
    with pytest.raises(pytest.fail.Exception):
        qconvert.quantize(file, "out.safetensors", scheme="trellis2", device="cpu")
    assert re.search(r"will take about [\d.]+ minutes", caplog.text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "trellis3:64"}, "takes no block size"),
        *(({"scheme": "trellis4", "layout": name}, "trellis4") for name in TARGETS if name not in ("native", "gguf")),
    ],
    ids=str,
)
def test_what_cannot_hold_a_trellis_refuses_it(options, message, source_folder):
    with pytest.raises(qconvert.QConvertError, match=message):
        qconvert.quantize(source_folder, "out", dry_run=True, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"embeddings": "trellis4", "rank": 2}),
        ("gpt2", {"config": {"n_layer": 1}, "activations": "int8"}),
        ("mixtral", {"config": ONE_LAYER | {"num_local_experts": 2}}),
        ("qwen3_moe", {"config": ONE_LAYER | {"num_experts": 2}, "fused": True}),
        ("qwen3_moe", {"config": ONE_LAYER | {"num_experts": 2, "hidden_size": 48}, "fused": True}),
    ],
    ids=["embeddings", "transposed", "experts", "fused experts", "experts that share bands"],
)
def test_a_loaded_model_computes_with_the_decoded_weights(kind, options):
    path = language_model(kind, scheme="trellis3", **{"config": ONE_LAYER} | options)
    model = qconvert.from_pretrained(path)
    assert_near(logits(model), logits(float_reference(path, model)))


def test_lora_trains_on_top():
    peft, path = require("peft"), language_model("llama", config=ONE_LAYER, scheme="trellis3")
    quantized, gradients = qconvert.from_pretrained(path), []
    for base in (float_reference(path, quantized), quantized):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert_near(*gradients)


def test_tuning_after_gptq_changes_the_scales_and_keeps_the_codes():
    _, folder = source("llama", **ONE_LAYER)
    data = {"calibration": "text.txt", "calibration_windows": 60, "calibration_length": 32}
    untuned = qconvert.quantize(folder, "untuned", scheme="trellis2", method="gptq", **data)
    assert not any("too far" in note for note in untuned.notes)
    tuned = tune(untuned.path, folder, "new", **data, sampled=0, steps=16, learning_rate=0.1, train_weights=True)
    old, new = (json.loads((each.path / "qconvert.json").read_text())["tensors"] for each in (untuned, tuned))
    changed = {key for name in old for key, part in old[name]["parts"].items() if part != new[name]["parts"][key]}
    assert changed == {"scale", "column_scale", "data"} and qconvert.verify(tuned.path, folder).ok
