"""`--max-kl`, on a tiny random model. Its search is also tested alone, with made-up measurements."""

from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import qconvert
from qconvert.calibration.dataset import TextDataset
from qconvert.checkpoint.source import open_checkpoint
from qconvert.convert import model as converting
from qconvert.convert.budget.allocation import Option, smallest_within
from qconvert.convert.budget.max_kl import MAX_CONVERSIONS, search, smallest_passing
from qconvert.targets.native import NativeTarget
from qconvert.verification.held_out import HeldOut
from qconvert_cli.main import app
from tests.support.checkpoints import contents, gguf_source
from tests.support.text_models import source, text

OPTIONS = {
    str(unit): [Option(100 * bits, (1 + unit) * 4.0**-bits, str(bits)) for bits in range(2, 9)] for unit in range(40)
}
SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 32, "initializer_range": 0.1}


@pytest.fixture(autouse=True)
def few_schemes(monkeypatch):
    monkeypatch.setattr(NativeTarget, "budget_schemes", ("int3", "nf4", "int5", "int6", "int8-sym"))


@pytest.mark.parametrize(("factor", "power"), [(1, 1), (7, 1), (0.1, 1), (3, 1.4), (0.5, 0.8)])
def test_the_search_corrects_a_wrong_estimate_in_a_few_conversions(factor, power):
    attempts = search(OPTIONS, 0.5, lambda mix: factor * mix.loss**power)
    ideal = smallest_within(OPTIONS, (0.5 / factor) ** (1 / power))
    assert len(attempts) <= (1 if factor == 1 else MAX_CONVERSIONS)
    assert smallest_passing(attempts, 0.5).mix.nbytes <= 1.03 * ideal.nbytes


@pytest.mark.parametrize("kl", [0.6, float("inf")])
def test_a_search_that_fails_has_tried_the_most_accurate_mix(kl):
    attempts = search(OPTIONS, 0.5, lambda mix: kl)
    assert len(attempts) <= MAX_CONVERSIONS + 1 and set(attempts[-1].mix.schemes.values()) == {"8"}


def test_the_reported_kl_is_that_of_the_published_model():
    _, folder = source(**SMALL)
    report = qconvert.quantize(folder, "out", max_kl=0.01)
    checked = qconvert.verify("out", folder, text="self")
    assert checked.ok and checked.divergence.kl == pytest.approx(report.to_dict()["text"]["kl"], rel=1e-3)
    assert 0.005 < report.divergence.kl <= 0.01 and report.path == Path("out")
    assert "model.embed_tokens.weight" in {tensor.name for tensor in report.quantized}
    assert not list(Path().glob(".*partial")) and not any(path.is_dir() for path in Path("out").iterdir())


@pytest.mark.parametrize("initializer_range", [0.02, 1.0])
def test_a_warning_about_quality_follows_the_measured_kl(initializer_range):
    _, folder = source(**SMALL | {"initializer_range": initializer_range})
    report = qconvert.quantize(folder, "out", max_kl=100.0)
    warnings = [note for note in report.notes if note.startswith("WARNING")]
    assert len(warnings) == (report.divergence.kl > 0.5) == (initializer_range == 1)
    assert not any("Measure it" in note for note in warnings)


def test_a_single_file_is_published_with_its_manifest():
    folder = gguf_source(Path("model"), max_position_embeddings=16)
    report = qconvert.quantize(folder, "out.gguf", max_kl=100.0, method="rtn")
    assert report.file_bytes == Path("out.gguf").stat().st_size and qconvert.verify("out.gguf", folder).ok


def test_a_limit_that_cannot_be_met_exits_with_1_and_writes_nothing():
    _, folder = source(**SMALL)
    before = set(Path().iterdir())
    result = CliRunner().invoke(app, ["quantize", str(folder), "-o", "out", "--max-kl", "1e-9"])
    assert result.exit_code == 1 and "most accurate mix of schemes has a KL divergence of" in result.output
    assert set(Path().iterdir()) == before


def test_a_dry_run_estimates_and_writes_a_recipe_without_the_limit():
    _, folder = source(**SMALL)
    report = qconvert.quantize(folder, max_kl=0.01, embeddings="keep", dry_run=True, write_recipe="plan.toml")
    assert report.divergence is None and any("was not measured" in note for note in report.notes)
    assert {tensor.role for tensor in report.quantized} == {"linear"} and "max_kl" not in Path("plan.toml").read_text()
    assert qconvert.quantize(folder, recipe="plan.toml", dry_run=True).stored_bytes == report.stored_bytes


@pytest.mark.parametrize(("max_memory", "fits"), [("2MB", False), ("50MB", True)])
def test_layers_are_scored_on_text_only_if_their_inputs_fit_in_memory(max_memory, fits):
    _, folder = source(**SMALL)
    report = qconvert.quantize(folder, max_kl=0.01, max_memory=max_memory, dry_run=True)
    assert any("does not fit in --max-memory" in note for note in report.notes) != fits


def test_a_resumed_run_does_not_repeat_measured_conversions(monkeypatch):
    _, folder = source(**SMALL)
    options = {"max_kl": 0.01, "calibration": "text.txt", "calibration_windows": 8}
    real, plans, stop_at = converting.write_output, [], None

    def write_output(plan, *arguments):
        if len(plans) == stop_at:
            raise KeyboardInterrupt
        plans.append(plan.recipe)
        return real(plan, *arguments)

    monkeypatch.setattr(converting, "write_output", write_output)
    monkeypatch.setattr("qconvert.convert.budget.max_kl.first_estimate", lambda options, _: smallest_within(options, 9))
    whole = qconvert.quantize(folder, "whole", **options)
    assert any("held-out calibration text" in note for note in whole.notes)
    expected, plans[:], stop_at = list(plans), [], 1
    with pytest.raises(KeyboardInterrupt):
        qconvert.quantize(folder, "out", **options)
    stop_at = None
    qconvert.quantize(folder, "out", resume=True, **options)
    assert plans == expected and contents(Path("out")) == contents(Path("whole"))


def test_text_that_calibration_saw_is_not_measured():
    _, folder = source(**SMALL)
    Path("text.txt").write_text(text(32 * 12))
    held_out = HeldOut(open_checkpoint(folder), TextDataset.read("text.txt", None), None)
    every = torch.stack(held_out._unseen([]))
    assert torch.equal(torch.stack(held_out._unseen([every[:4].view(2, -1)])), every[4:])
    assert held_out._unseen([every[:10]]) == []


def test_a_model_that_predicts_no_text_is_refused(source_file):
    with pytest.raises(qconvert.QConvertError, match="needs a language model"):
        qconvert.quantize(source_file, max_kl=0.02)
