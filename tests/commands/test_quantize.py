"""End-to-end conversions through the public functions."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.checkpoint.source import open_checkpoint
from qconvert.commands.dequantize import dequantize
from qconvert.planning.plan import make_plan
from qconvert.planning.recipe import Recipe
from tests.support.checkpoints import contents, flip_in_tensor, relative_error, resave
from tests.support.optional import require
from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("options", "max_error"),
    [
        ({}, 0.1),
        ({"scheme": "fp4"}, 0.14),
        ({"scheme": "int4"}, 0.11),
        ({"scheme": "int8-row"}, 0.008),
        ({"scheme": "int8-global"}, 0.015),
        ({"scheme": "int4", "rank": 8}, 0.08),
        ({"scheme": "int3", "hadamard": True}, 0.2),
        ({"layout": "awq"}, 0.11),
        ({"method": "rtn", "group_size": 128}, 0.11),
    ],
    ids=str,
)
def test_round_trip(options, max_error, source_folder, tensors):
    report = qconvert.quantize(source_folder, **options)
    loaded = qconvert.load_state_dict(report.path)
    assert {n: (t.shape, t.dtype) for n, t in loaded.items()} == {n: (t.shape, t.dtype) for n, t in tensors.items()}
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            assert 0 < relative_error(loaded[name], tensor) < max_error
        else:
            assert torch.equal(loaded[name], tensor)
    assert qconvert.verify(report.path, source_folder).ok
    schema = json.loads((ROOT / "formats/manifest.schema.json").read_text())
    require("jsonschema").validate(json.loads((report.path / "qconvert.json").read_text()), schema)


def test_the_report_counts_what_is_on_disk(source_file, tensors):
    report = qconvert.quantize(source_file, rank=4)
    stored = load_file(report.path)
    weights = sum(tensor.numel() for name, tensor in tensors.items() if "_proj" in name)
    assert report.stored_bytes == sum(tensor.nbytes for tensor in stored.values())
    assert report.bits_per_weight == 8 * sum(t.nbytes for name, t in stored.items() if "_proj" in name) / weights
    assert report.quantized_share == 2 * weights / sum(tensor.nbytes for tensor in tensors.values())
    assert {reason: len(group) for reason, group in report.kept().items()} == {
        "embedding": 1,
        "output head": 1,
        "norm": 5,
    }


def test_a_file_gives_a_file_and_a_manifest_in_the_current_folder(source_file):
    assert qconvert.quantize(source_file).path == Path("model.nf4.safetensors")
    assert sorted(path.name for path in Path().iterdir()) == [
        "model.nf4.manifest.json",
        "model.nf4.safetensors",
        "source",
    ]
    with safe_open("model.nf4.safetensors", "pt") as opened:
        assert opened.metadata()["note"] == "café"


def test_an_output_without_a_safetensors_suffix_is_a_folder(source_file):
    assert qconvert.quantize(source_file, "new/place").path == Path("new/place/model.nf4.safetensors")
    assert qconvert.verify("new/place", source_file).ok


def test_a_folder_keeps_its_side_files_but_not_its_old_weights(source_folder):
    copied = [
        "chat_template.jinja",
        "2_Dense/pytorch_model.bin",
        "sparse_linear.pt",
        "mtp.safetensors",
        "faiss.index.json",
    ]
    old = ["pytorch_model.bin", "pytorch_model.bin.index.json", "model-00001-of-00009.safetensors", "onnx/config.json"]
    for name in (*copied, *old, ".git/HEAD"):
        (source_folder / name).parent.mkdir(exist_ok=True)
        (source_folder / name).write_text("text")
    before = contents(source_folder)
    report = qconvert.quantize(source_folder)
    after = contents(report.path)
    assert before.keys() - after.keys() == {*old, ".git/HEAD"}
    assert all(name in report.notes[0] for name in old)
    assert qconvert.verify(report.path).ok
    assert after.keys() - before.keys() == {"qconvert.json", "README.md"}
    assert after["tokenizer.json"] == before["tokenizer.json"]
    assert json.loads(after["config.json"])["quantization_config"]["quant_method"] == "qconvert"
    weight_map = json.loads(after["model.safetensors.index.json"])["weight_map"]
    assert weight_map == {
        name: file for file in set(weight_map.values()) for name in load_file(f"tiny-llama.nf4/{file}")
    }
    assert contents(source_folder) == before


@pytest.mark.parametrize("options", [{"rank": 4, "hadamard": True}, {"layout": "awq"}], ids=str)
def test_the_output_does_not_depend_on_the_source_path(options, source_folder):
    moved = shutil.copytree(source_folder, "another place/modèle")
    first, second = (qconvert.quantize(src, out, **options).path for src, out in ((source_folder, "a"), (moved, "b")))
    assert contents(first) == contents(second)


def test_a_dry_run_gives_the_true_size_and_writes_nothing(source_folder, tmp_path):
    before = contents(tmp_path)
    planned = qconvert.quantize(source_folder, dry_run=True, rank=3)
    assert contents(tmp_path) == before
    assert planned.stored_bytes == qconvert.quantize(source_folder, rank=3).stored_bytes


def test_non_weight_tensors_are_copied_bit_for_bit():
    others = {
        "attn.mask": torch.full((1, 1, 32, 32), -torch.inf),
        "ids": torch.arange(640).view(20, 32),
        "flags": torch.rand(7) > 0.5,
        "step": torch.tensor(3.5),
        "empty.weight": torch.zeros(0, 64),
        "narrow.weight": torch.randn(32, 32).to(torch.float8_e4m3fn),
    }
    save_file(others | {"wide.weight": (wide := torch.randn(129, 131).double())}, "m.safetensors")
    loaded = qconvert.load_state_dict(qconvert.quantize("m.safetensors").path)
    for name, tensor in others.items():
        assert loaded[name].dtype == tensor.dtype
        assert torch.equal(loaded[name].double(), tensor.double())
    assert loaded["wide.weight"].dtype == torch.float64
    assert 0 < relative_error(loaded["wide.weight"], wide) < 0.1
    assert qconvert.verify("m.nf4.safetensors", "m.safetensors").ok


def test_tensors_longer_than_the_copy_buffers(device):
    tensors = {"embed.weight": torch.randn(3001, 1001), "big.weight": torch.randn(4500, 4100).half()}
    save_file(tensors, "m.safetensors")
    report = qconvert.quantize("m.safetensors", scheme="int8-row", method="rtn")
    loaded = qconvert.load_state_dict(report.path, device=device)
    assert torch.equal(loaded["embed.weight"].cpu(), tensors["embed.weight"])
    assert (loaded["big.weight"].cpu() - tensors["big.weight"]).abs().max() < 0.03


def test_loading_casts_floats_only(source_file):
    resave(source_file, lambda tensors: tensors.update(ids=torch.arange(4)))
    loaded = qconvert.load_state_dict(qconvert.quantize(source_file).path, dtype=torch.float32)
    assert loaded.pop("ids").dtype == torch.int64
    assert {tensor.dtype for tensor in loaded.values()} == {torch.float32}


@pytest.mark.parametrize("layout", ["native", "awq"])
def test_dequantize_gives_an_ordinary_checkpoint(layout, source_folder):
    converted = qconvert.quantize(source_folder, layout=layout).path
    plain = dequantize(converted, "plain").path
    assert contents(plain).keys() == contents(source_folder).keys() | {"README.md"}
    assert json.loads((plain / "config.json").read_text()) == json.loads((source_folder / "config.json").read_text())
    written = {name: tensor for file in plain.glob("*.safetensors") for name, tensor in load_file(file).items()}
    torch.testing.assert_close(written, qconvert.load_state_dict(converted), rtol=0, atol=0)
    assert qconvert.quantize(plain).quantized_share > 0.8


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.0.mlp.up_proj.weight_scale"])
def test_dequantize_refuses_damage_and_leaves_nothing(name, source_file, tmp_path):
    flip_in_tensor(converted := qconvert.quantize(source_file).path, name)
    before = contents(tmp_path)
    with pytest.raises(qconvert.IntegrityError, match=name):
        dequantize(converted, "plain.safetensors", device="cpu")
    assert contents(tmp_path) == before


def test_progress_reaches_every_byte(source_folder, tensors):
    calls = []
    qconvert.quantize(source_folder, progress=lambda *call: calls.append(call))
    total = sum(tensor.nbytes for tensor in tensors.values())
    assert calls == sorted(calls)
    assert (calls[0], calls[-1]) == ((0, total), (total, total))


def test_file_modes_follow_the_umask(source_folder):
    earlier = os.umask(0o027)
    try:
        output = qconvert.quantize(source_folder).path
    finally:
        os.umask(earlier)
    assert output.stat().st_mode & 0o777 == 0o750
    assert {file.stat().st_mode & 0o777 for file in output.iterdir()} == {0o640}


def test_jobs_can_be_pickled(source_folder):
    jobs = make_plan(open_checkpoint(source_folder), Recipe()).jobs
    assert pickle.loads(pickle.dumps(jobs)) == jobs


@pytest.mark.parametrize("options", [{}, {"layout": "awq", "method": "rtn"}], ids=str)
def test_a_conversion_on_the_triton_kernels(options, source_file, triton_kernels, monkeypatch):
    expected = qconvert.quantize(source_file, "reference.safetensors", device="cpu", skip=["*.1.*", "*.mlp"], **options)
    monkeypatch.setattr("qconvert.execution.device.kernels_for", lambda _: triton_kernels)
    report = qconvert.quantize(source_file, skip=["*.1.*", "*.mlp"], **options)
    assert "triton" in report.device
    assert report.error.relative == pytest.approx(expected.error.relative, rel=2e-3)
    assert qconvert.verify(report.path, source_file).ok
    if options:
        assert report.path.read_bytes() == expected.path.read_bytes()


@pytest.mark.parametrize("case", sorted(ROOT.glob("formats/v*/*/")), ids=lambda case: f"{case.parent.name}-{case.name}")
def test_golden_files_still_open(case, device):
    converted, source = (
        next(p for p in case.glob(f"{stem}*") if p.suffix != ".json") for stem in ("converted", "source")
    )
    loaded = qconvert.load_state_dict(converted, dtype=torch.float32, device=device)
    torch.testing.assert_close(loaded, load_file(case / "decoded.safetensors"), check_device=False)
    assert qconvert.verify(converted, source).ok


def test_earlier_outputs_inside_the_source_are_not_copied(source_folder):
    expected = contents(qconvert.quantize(source_folder, source_folder / "small").path)
    dequantize(source_folder / "small", source_folder / "plain")
    qconvert.quantize(source_folder / "model-00002-of-00003.safetensors", source_folder / "part.safetensors")
    assert contents(qconvert.quantize(source_folder, "again").path) == expected


def test_dequantize_needs_only_the_headers_and_reports_changed_side_files(source_folder, source_file):
    converted = qconvert.quantize(source_folder).path
    (converted / "tokenizer.json").write_text("{")
    assert "tokenizer.json has changed" in dequantize(converted, "first").notes[0]
    for name in ("qconvert.json", "model.safetensors.index.json"):
        (converted / name).unlink()
    assert contents(dequantize(converted, "second").path) == contents(Path("first"))

    qconvert.quantize(source_file, "holder")
    assert list(contents(dequantize("holder", "third").path.parent)) == ["model.nf4.dequantized.safetensors"]


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.mlp.up_proj.weight"])
def test_values_beyond_float16_are_not_cast_silently(name, source_file):
    resave(source_file, lambda tensors: tensors[name].mul_(1e7))
    with pytest.raises(qconvert.QConvertError, match=f"{name} has values beyond"):
        qconvert.load_state_dict(qconvert.quantize(source_file).path, dtype=torch.float16)
