"""A resumed run gives the same bytes as an uninterrupted one, or is refused."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import qconvert
from qconvert.convert import calibrated, converter
from qconvert.execution.device import Device
from tests.support.checkpoints import contents, flip_byte, flip_in_tensor
from tests.support.optional import require
from tests.support.paths import child_environment

WORK = Path(".out.partial")
CALIBRATED = {"calibration_windows": 8, "calibration_length": 16}


@pytest.fixture
def source_folder(source_folder):
    (source_folder / "tokenizer.json").rename(source_folder / "notes.json")  # calibration would read it
    return source_folder


def stop(source, share=0.7, **options):
    """Interrupt a conversion once this fraction of its last stage is done."""

    def interrupt(done, total):
        if done > total * share and WORK.exists() and b'"survey"' in (WORK / "journal").read_bytes():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="--resume"):
        qconvert.quantize(source, "out", progress=interrupt, **options)
    assert not Path("out").exists()


def resumes(source, **options):
    """Resume, check that the output equals `whole`, and return the number of tensors that were restored."""
    report = qconvert.quantize(source, "out", resume=True, **options)
    assert contents(Path("out")) == contents(Path("whole"))
    assert not list(Path().rglob(".*"))
    return next((int(note.split()[1]) for note in report.notes if note.startswith("Resumed")), 0)


def counted(monkeypatch, module, name):
    real, calls = getattr(module, name), []
    monkeypatch.setattr(module, name, lambda *arguments, **keywords: calls.append(1) or real(*arguments, **keywords))
    return calls


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layout": "bnb", "rank": 2},
        {"layout": "compressed-tensors", "scheme": "nvfp4"},
        {"target_bits": 4.5, "skip": "*.self_attn"},
    ],
    ids=str,
)
def test_finished_tensors_are_not_rounded_again(options, source_folder, monkeypatch):
    whole = qconvert.quantize(source_folder, "whole", **options)
    stop(source_folder, 0.8, **options)
    rounded = counted(monkeypatch, converter, "quantize_matrix")
    assert resumes(source_folder, **options) > 0
    assert len(rounded) < len(whole.quantized)


def test_a_source_that_is_already_quantized(source_folder):
    source = qconvert.quantize(source_folder, "first", scheme="int4", balance=False).path
    qconvert.quantize(source, "whole", layout="gptq")
    stop(source, layout="gptq")
    assert resumes(source, layout="gptq") > 7


@pytest.mark.parametrize(
    "options",
    [
        {"method": "gptq", "hadamard": True, "rank": 2},
        {"method": "gptq", "layout": "bnb", "scheme": "int8-row"},
        {"method": "gptq", "layout": "compressed-tensors", "scheme": "nvfp4"},
        {"method": "awq", "layout": "awq"},
    ],
    ids=str,
)
def test_finished_blocks_are_not_solved_again(options, source_folder, monkeypatch):
    require("transformers")
    options = options | CALIBRATED
    qconvert.quantize(source_folder, "whole", **options)
    stop(source_folder, 0.9, **options)
    solved = counted(monkeypatch, calibrated._Calibrator, "convert")
    assert resumes(source_folder, **options) >= 7
    assert len(solved) == 7  # the second block


# Forks, so that torch is imported once. A child is killed as it enters its Nth call of an os function.
KILLER = """
import json, os, signal, sys, torch, qconvert, qconvert.convert.converter
source, options, moments = json.loads(sys.argv[1])
if "method" in options:
    from transformers import LlamaForCausalLM
for index, (call, count) in enumerate(moments):
    if not (child := os.fork()):
        real, calls = getattr(os, call), iter(range(1, 10**6))
        setattr(os, call, lambda *a, **k: os.kill(os.getpid(), 9) if next(calls) == count else real(*a, **k))
        qconvert.quantize(source, f"{index}/out", **options)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, (call, count)
"""


@pytest.mark.parametrize("options", [{"layout": "awq"}, {"method": "gptq", **CALIBRATED}], ids=["data-free", "gptq"])
def test_kills_at_several_moments(options, source_folder, tmp_path, monkeypatch):
    if "method" in options:
        require("transformers")
    options = options | {"device": "cpu"}
    with monkeypatch.context() as patch:
        writes = counted(patch, os, "pwrite")
        whole = qconvert.quantize(source_folder, "whole", **options).path.absolute()
    moments = [*(("pwrite", n) for n in (1, 12, len(writes) * 3 // 4, len(writes))), ("rename", 1)]
    arguments = json.dumps([str(source_folder), options, moments])
    subprocess.run([sys.executable, "-c", KILLER, arguments], env=child_environment(), check=True)
    taken = []
    for index in range(len(moments)):
        monkeypatch.chdir(tmp_path / str(index))
        assert not Path("out").exists()
        shutil.copytree(whole, "whole")
        taken.append(resumes(source_folder, **options))
    assert taken[0] == 0 and 7 < taken[2] < 21 and taken[3:] == [21, 21]


def test_the_command_stopped_by_ctrl_c(source_folder):
    script = (
        "import os, signal, time; from qconvert_cli.main import run\n"
        "real, calls = os.pwrite, iter(range(999))\n"
        "def pwrite(*a):\n"
        "    if next(calls) == 40: os.kill(os.getpid(), signal.SIGINT), time.sleep(0.2)\n"
        "    return real(*a)\n"
        "os.pwrite = pwrite; signal.signal(signal.SIGINT, signal.default_int_handler); run()"
    )
    arguments = ["quantize", source_folder, "-o", "out"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], env=child_environment(), capture_output=True)
    assert done.returncode == 128 + signal.SIGINT, done.stderr.decode()
    assert b"--resume" in done.stderr
    qconvert.quantize(source_folder, "whole")
    assert resumes(source_folder) > 7


@pytest.mark.parametrize(
    ("call", "share"), [("pwrite", 0), ("pwrite", 0.5), ("pwrite", 1), ("fsync", 0), ("replace", 0)]
)
def test_a_disk_that_stays_full_until_space_is_made(call, share, source_file, monkeypatch):
    with monkeypatch.context() as patch:
        writes = counted(patch, os, "pwrite")
        qconvert.quantize(source_file, "whole")
    count = max(1, int(share * len(writes)))
    real, calls = getattr(os, call), itertools.count(1)

    def failing(*arguments):
        if (number := next(calls)) < count:
            return real(*arguments)
        if number == count and call == "pwrite":  # the last bytes that fit
            return real(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing)
        with pytest.raises(qconvert.QConvertError, match="No space left"):
            qconvert.quantize(source_file, "out")
    assert not list(Path("out").glob("[!.]*"))
    assert (resumes(source_file) > 0) == ((call, count) != ("pwrite", 1))


def test_staged_work_counts_towards_the_space_that_is_needed(source_folder, monkeypatch):
    free = qconvert.quantize(source_folder, "whole").stored_bytes * 0.8
    stop(source_folder, 0.9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage: usage(".")._replace(free=free))
    assert resumes(source_folder) > 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda shard, journal: shard.write_bytes(bytes(shard.stat().st_size)),
        lambda shard, journal: os.truncate(shard, shard.stat().st_size // 2),
        lambda shard, journal: shard.unlink(),
        lambda shard, journal: flip_byte(journal, journal.stat().st_size // 2),
        lambda shard, journal: os.truncate(journal, journal.stat().st_size - 9),
    ],
    ids=["zeroed", "cut", "gone", "journal flipped", "journal cut"],
)
def test_work_lost_in_a_power_failure_is_redone(damage, source_folder):
    qconvert.quantize(source_folder, "whole")
    stop(source_folder, 0.999)
    damage(next(WORK.rglob("*00002-of*")), WORK / "journal")
    assert 0 < resumes(source_folder) < 21


def refused(message, source, **options):
    with pytest.raises(qconvert.QConvertError, match=f"Cannot resume: {message}"):
        qconvert.quantize(source, "out", resume=True, **options)


def test_other_options_or_another_device_are_refused_and_the_work_stays(source_folder, monkeypatch):
    qconvert.quantize(source_folder, "whole", device="cpu")
    stop(source_folder, device="cpu")
    refused(r"the options .*\(scheme\)", source_folder, scheme="int4")
    refused(r"the options .*\(skip\)", source_folder, skip="*.q_proj")
    refused(r"the options .*\(max_memory\)", source_folder, max_memory="1GB")
    with monkeypatch.context() as patch:
        patch.setattr(Device, "kind", "another")
        refused("the device", source_folder, device="cpu")
    assert resumes(source_folder, device="cpu") > 7


def test_a_changed_source_is_refused(source_folder):
    stop(source_folder, 0.999)
    shard = next(source_folder.glob("*00001-of*"))
    before = shard.stat()
    flip_in_tensor(shard, "model.embed_tokens.weight")
    refused(f"the source .*{shard.name}", source_folder)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    refused("the source .*embed_tokens", source_folder)
    flip_in_tensor(shard, "model.embed_tokens.weight")
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    (source_folder / "config.json").write_text("{}")
    refused("the source .*config", source_folder)
    assert qconvert.verify(qconvert.quantize(source_folder, "out").path, source_folder).ok


def test_other_calibration_data_is_refused():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    Path("net").mkdir()
    save_model(model, "net/model.safetensors")
    options = {"method": "gptq", "model": model, "calibration": [torch.randn(64, 32)]}
    qconvert.quantize("net", "whole", **options)
    stop("net", **options)
    refused("the calibration .*its data", "net", **options | {"calibration": [torch.randn(64, 32)]})
    refused("the calibration .*its model", "net", **options | {"model": nn.Sequential(*model, nn.ReLU())})
    assert resumes("net", **options) > 4


def test_a_stop_between_the_renames_loses_neither_output(source_folder, monkeypatch):
    qconvert.quantize(source_folder, "whole")
    earlier = contents(qconvert.quantize(source_folder, "out", scheme="fp8").path)
    real = os.rename

    def rename(old, new):
        if Path(old).name == "new":
            raise KeyboardInterrupt
        real(old, new)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "rename", rename)
        qconvert.quantize(source_folder, "out", overwrite=True)
    assert contents(Path("out")) == earlier
    assert resumes(source_folder, overwrite=True) == 21


@pytest.mark.parametrize(("stopped_at", "left"), [("out.safetensors", "fp8"), ("out.manifest.json", "nf4")])
def test_a_stop_between_the_renames_leaves_a_single_file_with_its_manifest(stopped_at, left, source_file, monkeypatch):
    for scheme in ("fp8", "nf4"):
        qconvert.quantize(source_file, f"{scheme}/out.safetensors", scheme=scheme)
    output = shutil.copytree("fp8", Path("output"))
    real = os.replace

    def replace(old, new):
        if Path(new).name == stopped_at:
            monkeypatch.setattr(os, "replace", real)
            raise KeyboardInterrupt
        real(old, new)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        qconvert.quantize(source_file, output / "out.safetensors", overwrite=True)
    shutil.rmtree(output / ".out.safetensors.partial")
    assert contents(output) == contents(Path(left))
