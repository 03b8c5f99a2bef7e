"""A torch.save file gives the same result as a safetensors file, and no code in it is run."""

import argparse
import gc
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import types
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, save_file
from torch.utils.serialization import config as serialization_config

import qconvert
from qconvert.checkpoint.source import open_checkpoint
from qconvert.commands.dequantize import dequantize
from qconvert.commands.inspect import inspect_checkpoint
from qconvert.containers import files
from tests.support.checkpoints import llama_config, write_folder
from tests.support.optional import require
from tests.support.paths import child_environment

WEIGHT = "model.layers.1.mlp.up_proj.weight"


def decoded(source, **options):
    report = qconvert.quantize(source, "out", overwrite=True, method="rtn", **options)
    assert qconvert.verify(report.path, source).ok
    return qconvert.load_state_dict(report.path)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def legacy(saved, file):
    torch.save(saved, file, _use_new_zipfile_serialization=False)


def without_checksums(saved, file):
    with serialization_config.patch({"save.compute_crc32": False}):
        torch.save(saved, file)


def rezipped(saved, file):
    """The members are deflated at level 0, which leaves their bytes recognizable."""
    torch.save(saved, "plain.pt")
    with zipfile.ZipFile("plain.pt") as plain, zipfile.ZipFile(file, "w") as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED, compresslevel=0)


@pytest.mark.parametrize(
    ("save", "file"), [(torch.save, "a.bin"), (legacy, "a.pth"), (rezipped, "a.pt"), (without_checksums, "a.pt")]
)
def test_any_view_of_any_storage_gives_what_safetensors_gives(save, file, tensors, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    flat = torch.randn(10_000)
    tensors |= {
        WEIGHT: tensors[WEIGHT].T.contiguous().T,
        "lm_head.weight": tensors["model.embed_tokens.weight"],
        "slice.weight": flat[100 : 100 + 64 * 32].view(64, 32),
        "strided.weight": flat.view(100, 100)[::2, 3:67],
        "parameter.weight": torch.nn.Parameter(torch.randn(16, 64).half()),
        "position_ids": torch.arange(5).expand(3, 5),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        **{"step": torch.tensor(7), "empty": torch.empty(0, 3), "flags": torch.tensor([True, False])},
    }
    save(tensors, file)
    save_file({name: t.detach().resolve_conj().contiguous().clone() for name, t in tensors.items()}, "b.safetensors")
    assert_same(decoded(file), decoded("b.safetensors"))
    assert qconvert.verify("out/b.nf4.safetensors", file).ok
    gc.collect()
    assert not list(scratch.glob("qconvert-*"))


def test_contiguous_tensors_are_read_in_place(tensors):
    torch.save(tensors, "a.pt")
    assert {tensor.file for tensor in open_checkpoint("a.pt").tensors.values()} == {Path("a.pt")}


@pytest.mark.parametrize(("key", "save"), [("state_dict", torch.save), ("model", legacy)])
def test_a_training_checkpoint(key, save, tensors, source_file, monkeypatch):
    trainer = types.ModuleType("pytorch_lightning.callbacks.model_checkpoint")
    trainer.ModelCheckpoint = type("ModelCheckpoint", (), {"__module__": trainer.__name__})
    others = {
        "optimizer_states": {0: {"exp_avg": torch.randn(64, 64)}},
        "args": argparse.Namespace(folder=Path("runs"), best=numpy.float64(0.5), losses=numpy.ones(3)),
        "callbacks": {trainer.ModelCheckpoint: {"best_model_score": torch.tensor(1.0)}},
    }
    with monkeypatch.context() as patch:
        for name in ("pytorch_lightning", "pytorch_lightning.callbacks", trainer.__name__):
            patch.setitem(sys.modules, name, trainer)
        save({"epoch": 3, key: tensors, **others}, "last.ckpt")
    assert_same(decoded("last.ckpt"), decoded(source_file))
    for report in (inspect_checkpoint("last.ckpt"), qconvert.quantize("last.ckpt", dry_run=True)):
        assert report.notes[:1] == [
            "Skipped entries that are not part of the state dict: epoch, optimizer_states, args, callbacks."
        ]


def test_several_models_in_one_file_are_named_by_their_keys():
    torch.save({"generator": {"fc.weight": torch.randn(8, 64)}, "critic": {"fc.weight": torch.randn(8, 64)}}, "a.pt")
    assert decoded("a.pt").keys() == {"generator.fc.weight", "critic.fc.weight"}


@pytest.mark.parametrize(("shard_size", "layout"), [("60KB", "native"), ("1GB", "compressed-tensors")])
def test_a_folder_of_bin_files_becomes_one_that_transformers_opens(shard_size, layout, tensors):
    transformers = require("transformers")
    reference = write_folder(Path("reference"), tensors, llama_config())
    (old := Path("old")).mkdir()
    save_torch_state_dict(tensors, old, safe_serialization=False, max_shard_size=shard_size)
    (old / "config.json").write_text(json.dumps(llama_config()))
    torch.save(argparse.Namespace(), old / "training_args.bin")
    assert_same(decoded(reference, layout=layout), expected := decoded(old, layout=layout))
    assert not list(Path("out").glob("pytorch_model*"))
    model = transformers.AutoModelForCausalLM.from_pretrained(dequantize("out", "plain").path, dtype=torch.bfloat16)
    assert_same(dict(model.state_dict()), expected)


def test_a_bin_file_that_another_tool_quantized(source_folder):
    output = qconvert.quantize(source_folder, layout="gptq", method="rtn").path
    (old := Path("old")).mkdir()
    stored = {name: tensor for file in output.glob("*.safetensors") for name, tensor in load_file(file).items()}
    legacy(stored, old / "pytorch_model.bin")
    (old / "config.json").write_bytes((output / "config.json").read_bytes())
    plain = dequantize(old, "plain").path
    assert {file.name for file in plain.iterdir()} == {"config.json", "model.safetensors"}
    assert_same(load_file(plain / "model.safetensors"), qconvert.load_state_dict(output))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("it-ran",)


@pytest.mark.parametrize("save", [torch.save, legacy])
def test_code_never_runs(save, tensors, source_file, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    save({"state_dict": tensors, "hook": argparse.Namespace(inner=MakesAFolder())}, "a.ckpt")
    output = qconvert.quantize(source_file, method="rtn").path
    for command in (qconvert.quantize, inspect_checkpoint, lambda file: qconvert.verify(output, file)):
        with pytest.raises(qconvert.QConvertError, match=r"a\.ckpt holds more than tensors: it needs \w+\.mkdir"):
            command("a.ckpt")
    assert not Path("it-ran").exists()


def self_referential():
    saved = {}
    saved["model"] = saved
    return saved


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(8, 8), r"needs torch\.nn\.modules\.linear\.Linear, .* save its state_dict"),
        (lambda: torch.ones(8, 64), "no state dict"),
        (lambda: [torch.ones(8, 64)], "no state dict"),
        (lambda: {"w": torch.eye(8).to_sparse()}, "w is a tensor of torch.sparse_coo"),
        (lambda: {"w": torch.ones(8, dtype=torch.complex128)}, "w is a tensor of torch.complex128"),
        (lambda: {"w": torch.ones(8, 64, device="meta")}, "no values for w"),
        (lambda: {"w": torch.ones(1).expand(2**20, 2**20)}, "w is an expanded view"),
        (lambda: {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "a.b is taken"),
        (self_referential, "nested more than 64 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_object_that_is_not_a_state_dict_is_refused(make, message):
    torch.save(make(), "a.pt")
    with pytest.raises(qconvert.QConvertError, match=message):
        qconvert.quantize("a.pt")


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "is empty"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"), (b"<html>", "HTML page")],
)
def test_a_bin_file_that_is_something_else(data, message):
    Path("pytorch_model.bin").write_bytes(data)
    with pytest.raises(qconvert.QConvertError, match=f"pytorch_model.bin .*{message}"):
        qconvert.quantize(".", "out")


@pytest.mark.parametrize("save", [torch.save, legacy])
def test_a_file_cut_off_anywhere(save):
    save({"fc.weight": torch.randn(8, 64)}, "a.pt")
    data = Path("a.pt").read_bytes()
    for length in random.Random(0).sample(range(len(data)), 40):
        Path("a.pt").write_bytes(data[:length])
        with pytest.raises(qconvert.QConvertError, match=r"a\.pt "):
            qconvert.quantize("a.pt")


def damage(file, tensor):
    """Flip the lowest bit of a tensor's first value, which leaves it a plausible weight."""
    data = bytearray(Path(file).read_bytes())
    data[data.index(bytes(tensor.untyped_storage()))] ^= 1
    Path(file).write_bytes(data)


@pytest.mark.parametrize(
    ("save", "view", "options"),
    [
        (torch.save, lambda weight: weight, {}),
        (torch.save, lambda weight: weight, {"skip": "fc.weight"}),
        (torch.save, lambda weight: weight[:16], {}),
        (torch.save, lambda weight: weight.T, {}),
        (rezipped, lambda weight: weight, {}),
    ],
    ids=["quantized", "copied", "slice", "transposed", "deflated"],
)
def test_a_damaged_member_is_refused(save, view, options):
    weight = torch.randn(64, 64).bfloat16()
    save({"fc.weight": view(weight), "other.weight": torch.randn(64, 64)}, "a.bin")
    output = qconvert.quantize("a.bin", "good", method="rtn", **options).path
    damage("a.bin", weight)
    for command in (lambda: qconvert.quantize("a.bin", "out", **options), lambda: qconvert.verify(output, "a.bin")):
        with pytest.raises(qconvert.QConvertError, match=r"a\.bin is damaged: .* fails its CRC"):
            command()
    assert not Path("out").exists()


def test_damage_is_found_in_a_tensor_that_is_read_in_chunks(monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(files, "_scratch", threading.local())
    torch.save({"fc.weight": (weight := torch.randn(64, 64))}, "a.bin")
    location = open_checkpoint("a.bin").tensors["fc.weight"]
    assert files.read_bytes(location) == weight.numpy().tobytes()
    damage("a.bin", weight)
    with pytest.raises(qconvert.QConvertError, match="fails its CRC"):
        files.stream(location)


@pytest.mark.parametrize("save", [torch.save, legacy])
@pytest.mark.parametrize("named", ["lm_head", "*.embed_tokens"])
def test_tied_tensors_get_the_same_scheme(named, save, tensors):
    pair = ["model.embed_tokens.weight", "lm_head.weight"]
    save(tensors | {pair[1]: tensors[pair[0]]}, "tied.bin")
    embedding, head = map(decoded("tied.bin", set={named: "int8-row"}).get, pair)
    assert torch.equal(embedding, head) and not torch.equal(head, tensors[pair[0]])


def test_temporary_files_are_removed_after_an_error_or_a_killed_run(tensors, tmp_path, monkeypatch):
    legacy(tensors, "old.bin")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    in_use = open_checkpoint("old.bin")
    (scratch / "qconvert-unpacked-of-a-killed-run").write_text("weights")
    command = [sys.executable, "-m", "qconvert_cli", "quantize", "old.bin", "--skip", "nothing"]
    done = subprocess.run(command, env=child_environment() | {"TMPDIR": str(scratch)}, capture_output=True)
    assert done.returncode == 2 and {file.name.removesuffix(".lock") for file in scratch.glob("qconvert-*")} == {
        file.name for file in in_use.files
    }
