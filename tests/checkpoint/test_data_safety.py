"""Files that appear at the output path, and inputs that change, while a command runs."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import qconvert
from qconvert.commands.dequantize import dequantize
from qconvert.training import tune
from qconvert_cli.main import app
from tests.support.checkpoints import contents
from tests.support.text_models import source as language_model

TUNING = {"calibration": "text.txt", "sampled": 0, "calibration_windows": 60, "calibration_length": 32, "steps": 8}


def once(action):
    """A progress callback that acts at its first call, which is after the headers are read and the output checked."""
    calls = iter([action])
    return lambda done, total: next(calls, lambda: None)()


def add_notes():
    Path("out").mkdir(exist_ok=True)
    Path("out/notes.txt").write_text("mine")


def save_again(file):
    """As a trainer does, with other values. The longer header moves every offset."""
    tensors = {name: -tensor for name, tensor in load_file(file).items()}
    save_file(tensors, file, {"format": "pt", "step": "2" * 100})


@pytest.fixture(params=["quantize", "dequantize", "tune", "quantize a pipeline", "dequantize a pipeline"])
def command(request):
    """A function that runs the command into `out`, and a weights file that it reads."""
    folder = language_model()[1]
    if "pipeline" in request.param:
        shutil.copytree(folder, "pipeline/text_encoder")
        (folder := Path("pipeline")).joinpath("model_index.json").write_text('{"text_encoder": ["a", "b"]}')
    if request.param.startswith("quantize"):
        return lambda **options: qconvert.quantize(folder, "out", **options), next(folder.rglob("*.safetensors"))
    rough = qconvert.quantize(folder, "rough", method="rtn", scheme="int3").path
    if request.param == "tune":
        return lambda **options: tune(rough, folder, "out", **TUNING, **options), folder / "model.safetensors"
    return lambda **options: dequantize(rough, "out", **options), next(rough.rglob("*.safetensors"))


@pytest.mark.parametrize("at_first", ["nothing", "an empty folder", "an earlier output"])
def test_a_file_that_appears_at_the_output_survives(command, at_first):
    run, _ = command
    if at_first == "an empty folder":
        Path("out").mkdir()
    elif at_first == "an earlier output":
        run()
    before = contents(Path("out"))
    with pytest.raises(qconvert.QConvertError, match=r"not qconvert's own output(.|\n)* kept in .*out\.partial"):
        run(overwrite=at_first != "nothing", progress=once(add_notes))
    assert contents(Path("out")) == before | {"notes.txt": b"mine"}
    assert list(Path(".out.partial/new").rglob("*.safetensors"))


def test_the_finished_work_is_resumed_once_the_file_is_moved(source_folder):
    with pytest.raises(qconvert.QConvertError, match="--resume"):
        qconvert.quantize(source_folder, "out", progress=once(add_notes))
    Path("out/notes.txt").rename("notes.txt")
    report = qconvert.quantize(source_folder, "out", resume=True)
    assert "Resumed: 21 of 21 tensors were already done." in report.notes
    assert contents(Path("out")) == contents(qconvert.quantize(source_folder, "whole").path)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["out.safetensors", "out.manifest.json"])
def test_a_file_that_appears_in_place_of_a_single_file_output_survives(name, overwrite, source_file):
    with pytest.raises(qconvert.QConvertError, match=name):
        appears = once(lambda: Path(name).write_text("mine"))
        qconvert.quantize(source_file, "out.safetensors", overwrite=overwrite, progress=appears)
    assert [file.read_text() for file in Path().glob("out.*")] == ["mine"]


def test_a_file_that_appears_just_before_the_final_rename_survives(source_folder, monkeypatch):
    earlier, rename = contents(qconvert.quantize(source_folder, "out", scheme="fp8").path), os.rename
    monkeypatch.setattr(os, "rename", lambda old, new: (Path(new).name == "old" and add_notes(), rename(old, new)))
    with pytest.raises(qconvert.QConvertError, match=r"notes\.txt"):
        qconvert.quantize(source_folder, "out", overwrite=True)
    assert contents(Path("out")) == earlier | {"notes.txt": b"mine"}


def test_a_link_to_a_folder_in_an_earlier_output_survives(source_folder):
    (qconvert.quantize(source_folder, "out").path / "data").symlink_to(source_folder)
    with pytest.raises(qconvert.QConvertError, match="data exists"):
        qconvert.quantize(source_folder, "out", overwrite=True)


def test_a_recipe_or_report_that_appears_survives(source_file):
    with pytest.raises(qconvert.QConvertError, match=r"r\.toml"):
        appears = once(lambda: Path("r.toml").write_text("mine"))
        qconvert.quantize(source_file, target_bits=4, dry_run=True, write_recipe="r.toml", progress=appears)
    with pytest.raises(qconvert.QConvertError, match=r"r\.html"):
        appears = once(lambda: Path("r.html").write_text("mine"))
        qconvert.verify(qconvert.quantize(source_file).path, report="r.html", progress=appears)
    assert Path("r.toml").read_text() == Path("r.html").read_text() == "mine"


def test_an_input_that_is_saved_again_stops_every_command(command):
    run, file = command
    with pytest.raises(qconvert.QConvertError, match=f"{file} changed while"):
        run(progress=once(lambda: save_again(file)))
    assert not list(Path().glob("*out*")) + list(Path().glob(".out*"))


def overwrite_in_place_and_restore_the_time(file):
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(-2, os.SEEK_END)
        opened.write(b"\1\1")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_by_rename(file):
    Path(shutil.copy2(file, "copy")).replace(file)


@pytest.mark.parametrize("options", [{}, {"target_bits": 4}], ids=["plain", "budget"])
@pytest.mark.parametrize(
    "change", [overwrite_in_place_and_restore_the_time, replace_by_rename, Path.unlink, lambda f: os.truncate(f, 99)]
)
@pytest.mark.parametrize("name", ["model-00002-of-00003.safetensors", "config.json", "model.safetensors.index.json"])
def test_any_change_to_a_source_is_named(name, change, options, source_folder):
    with pytest.raises(qconvert.QConvertError, match=f"{name} changed while"):
        qconvert.quantize(source_folder, "out", progress=once(lambda: change(source_folder / name)), **options)
    assert not Path("out").exists()


def test_a_torch_save_file_that_is_saved_again(tensors):
    torch.save(tensors, "model.pt")
    with pytest.raises(qconvert.QConvertError, match=r"model\.pt changed while"):
        qconvert.quantize("model.pt", progress=once(lambda: torch.save({"step": torch.ones(9)} | tensors, "model.pt")))


def test_a_log_in_the_source_folder_may_grow(source_folder):
    (log := source_folder / "train.log").write_text("step 1")
    output = qconvert.quantize(source_folder, progress=once(lambda: log.write_text("step 2"))).path
    assert qconvert.verify(output, source_folder).ok


def test_the_command_exits_2(source_file, monkeypatch):
    pwrite, change = os.pwrite, once(lambda: save_again(source_file))
    monkeypatch.setattr(os, "pwrite", lambda *arguments: (change(0, 0), pwrite(*arguments))[1])
    result = CliRunner().invoke(app, ["quantize", str(source_file)])
    assert result.exit_code == 2 and f"{source_file} changed" in result.stderr
