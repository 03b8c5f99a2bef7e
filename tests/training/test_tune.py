"""`tune` on small random language models. The written checkpoints are evaluated on held-out text."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import qconvert
from qconvert.kernels.quantize import kernels_for
from qconvert.methods.quantize_matrix import quantize_matrix
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import QuantSpec
from qconvert.training import tune
from qconvert.training.tuning import command, student, teacher
from qconvert.training.tuning.trainable import TrainedWeight
from qconvert_cli.main import app
from tests.support.checkpoints import contents, flip_in_tensor
from tests.support.text_models import HELD_OUT, source, text

SHORT = {"calibration": "text.txt", "sampled": 0, "calibration_windows": 60, "calibration_length": 32, "steps": 16}


def convert(folder, **options):
    return qconvert.quantize(folder, "untuned", **{"method": "rtn"} | options)


def kl(model, path):
    with torch.no_grad():
        expected, found = (m(HELD_OUT).logits.log_softmax(-1) for m in (model, qconvert.from_pretrained(path)))
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


def entries(path):
    return json.loads((path / "qconvert.json").read_text())["tensors"]


def changed_parts(before, after):
    old, new = entries(before), entries(after)
    return {key for name in old for key, part in old[name]["parts"].items() if part != new[name]["parts"][key]}


@pytest.mark.parametrize(
    ("kind", "options", "parts"),
    [
        ("llama", {"balance": True, "hadamard": True, "rank": 2}, "scale column_scale up down"),
        ("gpt2", {"layout": "bnb"}, "absmax"),
        ("gemma3_text", {"layout": "awq", "balance": True}, "scales"),
        ("llama", {"layout": "compressed-tensors", "scheme": "nvfp4", "rank": 2}, "weight_scale up down"),
        ("mixtral", {"scheme": "int3:5x7"}, "scale"),
    ],
)
def test_the_result_is_closer_and_keeps_its_layout_size_and_codes(kind, options, parts):
    model, folder = source(kind)
    untuned = convert(folder, **options)
    before = contents(untuned.path)
    report = tune(untuned.path, folder, "new", **SHORT, learning_rate=0.1)
    assert report.ok and kl(model, report.path) < 0.9 * kl(model, untuned.path)
    assert (report.layout, report.stored_bytes) == (untuned.layout, untuned.stored_bytes)
    assert changed_parts(untuned.path, report.path) == {"data", *parts.split()}
    checked = qconvert.verify(report.path, folder)
    assert checked.ok and checked.error.relative == pytest.approx(report.error.relative, rel=1e-4)
    assert {t.role for t in report.tensors if t.kept and "tuned" in t.kept} == {"norm"}
    assert contents(untuned.path) == before and contents(report.path).keys() == before.keys()


def test_training_the_weights_changes_codes_and_gains_more():
    model, folder = source()
    untuned = convert(folder, scheme="int3").path
    scales, weights = (tune(untuned, folder, f"{w}", **SHORT, train_weights=w).path for w in (False, True))
    assert "codes" in changed_parts(untuned, weights) and qconvert.verify(weights, folder).ok
    assert kl(model, weights) < 0.95 * kl(model, scales)


@pytest.mark.parametrize("scheme", ["nf4", "int3:5x7", "nvfp4", "mxfp4", "fp8:tensor", "fp5-e2m3"])
@pytest.mark.parametrize("codes", [False, True])
def test_the_trained_value_matches_the_stored_weight(scheme, codes, device):
    matrix, kernels = torch.randn(24, 75, device=device), kernels_for(device)
    matrix[3] = 0
    weight = quantize_matrix(matrix, QuantSpec(parse_scheme(scheme), (24, 75), 2, True, 16), "search", kernels)
    trained = TrainedWeight(weight, 0.1, matrix if codes else None, kernels)
    torch.testing.assert_close(trained.value(), weight.decode(kernels))
    with torch.no_grad():
        for tensor in [offset.parameter for offset in trained.offsets] + [trained.latent] * codes:
            tensor += torch.randn_like(tensor)
    moved, stored = trained.value().detach(), trained.stored().decode(kernels)
    assert (stored - moved).norm() < 0.005 * moved.norm() < 0.1 * (moved - weight.decode(kernels)).norm()


def test_sparse_predictions_average_to_the_full_distribution():
    probs = (1 / torch.arange(1, 201.0) ** 1.2).flip(0)
    probs /= probs.sum()
    tokens, sparse_probs = teacher.sparsify(probs.log().expand(20000, -1), 64, torch.Generator().manual_seed(0))
    torch.testing.assert_close(sparse_probs.sum(1), torch.ones(20000))
    mean = torch.zeros(200).index_add_(0, tokens.flatten(), sparse_probs.flatten()) / 20000
    assert (mean - probs).abs().sum() < 0.005 < 0.1 * probs[:-64].sum()


def test_a_model_too_large_to_hold_whole_gives_the_same_bytes(monkeypatch):
    _, folder = source("gpt2")
    untuned, options = convert(folder).path, SHORT | {"steps": 4}
    whole = tune(untuned, folder, "whole", **options)
    for module in (teacher, student):
        monkeypatch.setattr(module, "total_memory", lambda _: 1)
    assert contents(tune(untuned, folder, "blocks", **options).path) == contents(whole.path)


def test_sampled_text_a_single_file_and_a_second_round():
    _, folder = source()
    untuned = qconvert.quantize(folder / "model.safetensors", "untuned.safetensors", scheme="int3").path
    options = {"calibration_windows": 40, "calibration_length": 16, "steps": 8}
    first = tune(untuned, folder / "model.safetensors", "first.safetensors", **options)
    second = tune(first.path, folder, "second.safetensors", **options, seed=1)
    assert "0 sequences of the given text and 40 sampled" in first.notes[0]
    assert second.ok and qconvert.verify(second.path, folder).ok
    assert [entry["seed"] for entry in json.loads(Path("second.manifest.json").read_text())["tuning"]] == [0, 1]


@pytest.mark.parametrize(
    ("kind", "auto", "config"),
    [
        ("bert", "AutoModelForMaskedLM", {"hidden_size": 48, "intermediate_size": 64, "initializer_range": 0.2}),
        ("t5", "AutoModelForSeq2SeqLM", {"d_model": 64, "d_ff": 64, "num_heads": 2, "decoder_start_token_id": 0}),
    ],
)
def test_masked_and_encoder_decoder_models(kind, auto, config):
    _, folder = source(kind, auto=auto, vocab_size=128, num_hidden_layers=1, **config)
    untuned = convert(folder, scheme="int3").path
    (untuned / "qconvert.json").unlink()
    report = tune(untuned, folder, "new", **SHORT)
    assert report.kl_after < 0.9 * report.kl_before and qconvert.verify("new", folder).ok


def test_fused_layers_still_share_their_scale():
    _, folder = source()
    untuned = convert(folder, layout="compressed-tensors", scheme="fp8:tensor").path
    assert tune(untuned, folder, "new", **SHORT | {"steps": 64}).ok
    before, after = (load_file(f"{name}/model.safetensors") for name in ("untuned", "new"))
    changed = {name.split(".")[-2] for name in after if "_scale" in name and not torch.equal(before[name], after[name])}
    assert changed == {"o_proj", "down_proj"}


def test_a_tied_matrix_that_is_stored_twice_stays_tied():
    _, folder = source(tie_word_embeddings=True)
    tensors = load_file(file := folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, file, {"format": "pt"})
    untuned = convert(folder, set={"*embed_tokens": "int4", "lm_head": "int4"}).path
    before, after = map(qconvert.load_state_dict, (untuned, tune(untuned, folder, "new", **SHORT).path))
    assert not torch.equal(after["lm_head.weight"], before["lm_head.weight"])
    assert torch.equal(after["lm_head.weight"], after["model.embed_tokens.weight"])
    assert qconvert.verify("new", folder).ok


@pytest.mark.parametrize("manifest", [True, False])
def test_every_other_file_is_carried_over(manifest):
    _, folder = source()
    untuned = convert(folder, layout="gptq", rank=2).path
    (untuned / "README.md").write_text("Added later")
    names = contents(untuned).keys()
    if not manifest:
        (untuned / "qconvert.json").unlink()
    assert contents(tune(untuned, folder, "new", **SHORT).path).keys() == names
    assert qconvert.verify("new", folder).ok


def test_a_result_that_is_no_better_is_not_written():
    _, folder = source()
    flags = ["--calibration", "text.txt", "--calibration-windows", "20", "--calibration-length", "16", "--steps", "4"]
    command = ["tune", str(convert(folder).path), str(folder), "-o", "new", *flags]
    assert "Held out  KL" in CliRunner().invoke(app, command).stdout
    assert "**Tuning.**" in (card := Path("new/README.md").read_text()) and "**Weights.**" not in card
    earlier = contents(Path("new"))
    result = CliRunner().invoke(app, [*command, "--overwrite", "--learning-rate", "50", "--json"])
    assert (result.exit_code, json.loads(result.stdout)["ok"], contents(Path("new"))) == (1, False, earlier)
    assert not list(Path().glob(".*"))


def test_the_final_evaluation_uses_the_written_files(monkeypatch):
    def corrupted(*arguments, real=command.acceptable_changes):
        changes = real(*arguments)
        changes["model.norm.weight"][0]["data"].mul_(3)
        return changes

    monkeypatch.setattr(command, "acceptable_changes", corrupted)
    _, folder = source()
    report = tune(convert(folder).path, folder, "new", **SHORT)
    assert report.steps and not report.ok and report.path == Path("untuned") and not Path("new").exists()


def test_a_norm_that_was_tuned_still_has_a_limit(monkeypatch):
    _, folder = source()
    tune(untuned := convert(folder).path, folder, "new", **SHORT)
    monkeypatch.setattr("qconvert.verification.tensors.MAX_TUNED_ERROR", 1e-4)
    assert {problem.kind for problem in qconvert.verify("new", folder).problems} == {"kept"}
    monkeypatch.setattr("qconvert.training.tuning.rewriting.MAX_TUNED_ERROR", 1e-4)
    assert "too far from the original" in tune(untuned, folder, "other", **SHORT).notes[-1]
    assert qconvert.verify("other", folder).ok


def test_bad_input():
    _, folder = source()
    untuned = convert(folder).path
    Path("short.txt").write_text(text(70))
    flip_in_tensor(shutil.copytree(folder, "other") / Path("model.safetensors"), "model.norm.weight")
    for arguments, options, message in [
        ((folder, untuned, "new"), {}, "The order is"),
        ((untuned, "other", "new"), {}, "not the tensor that was converted"),
        ((untuned, folder, untuned), {"overwrite": True}, "is the source"),
        ((untuned, folder, "other"), {"overwrite": True}, "not qconvert's own output"),
        ((untuned, folder, "new"), {"steps": 0}, "'steps' must be at least 1"),
        ((untuned, folder, "new"), {"learning_rate": float("nan")}, "learning rate"),
        ((untuned, folder, "new"), {"calibration": [HELD_OUT]}, "not batches"),
        ((untuned, folder, "new"), {"calibration": "short.txt", "calibration_length": 64}, "too little text"),
    ]:
        with pytest.raises(qconvert.QConvertError, match=message):
            tune(*arguments, **SHORT | options)
    assert not Path("new").exists() and not list(Path().glob(".*"))
