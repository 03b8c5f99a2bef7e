"""macOS and Windows cannot be run here, so these tests take away what they lack."""

import errno
import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import qconvert
from qconvert import _os
from qconvert.execution.scheduler import Scheduler
from tests.support import adapters, text_models
from tests.support.checkpoints import contents, gguf_source
from tests.support.optional import require
from tests.support.paths import child_environment

EVERY_COMMAND = """
import shlex, sys, torch, qconvert
from qconvert_cli.main import run

def command(line, exit_code=0):
    sys.argv = ["qconvert", *shlex.split(line)]
    try:
        run()
    except SystemExit as stop:
        if stop.code != exit_code:
            sys.exit(f"qconvert {line} exited with {stop.code}")

def interrupt(done, total):
    if done > total / 2:
        raise KeyboardInterrupt

command("schemes")
command("inspect text")
command("quantize text -o 'empty 模型' --method rtn")
command("quantize text -o 'empty 模型' --method rtn", exit_code=2)
command("quantize text -o 'empty 模型' --method rtn -s int4 --overwrite")
command("quantize text -s int3:5x7 --method rtn --write-recipe recipe.toml --dry-run")
command("quantize text -s int3:5x7 --recipe recipe.toml")
command("quantize text -o calibrated --method gptq --calibration text.txt "
        "--calibration-windows 2 --calibration-length 16")
for _ in range(2):
    command("verify calibrated text --text text.txt --report report.html")
    command("quantize wide.bin -o wide.safetensors -s int8-row --method rtn --overwrite")
command("verify wide.safetensors wide.bin")
command("dequantize calibrated -o plain")
command("tune 'empty 模型' text -o tuned --calibration text.txt --sampled 0 --calibration-windows 40 "
        "--calibration-length 16 --steps 8 --learning-rate 0.1")
command("quantize tiny -o tiny.gguf -s Q8_0 --runtime ollama")
command("verify tiny.gguf tiny")
command("quantize adapter -o merged --method rtn")
command("verify merged adapter")
command("quantize unet -o small-unet --method rtn")
try:
    qconvert.quantize("text", "resumed", method="rtn", progress=interrupt)
except KeyboardInterrupt:
    command("quantize text -o resumed --method rtn --resume")

qconvert.from_pretrained("tuned")(torch.tensor([[5, 6]]))
qconvert.from_pretrained("small-unet")(torch.zeros(1, 3, 8, 8), 1)
assert not [name for name, module in sys.modules.items() if module and name.startswith("triton")]
assert "qconvert.kernels.numba_launch" in sys.modules
"""


def test_every_command_without_posix_and_triton():
    diffusers = require("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    diffusers.UNet2DModel(8, layers_per_block=1, **blocks).save_pretrained("unet", max_shard_size="200KB")
    shutil.move(text_models.source()[1], "text")
    adapters.fine_tune(adapters.transformers.AutoModelForCausalLM.from_pretrained("text"))
    gguf_source(Path("tiny"))
    torch.save({"fc.weight": torch.randn(512, 512).T}, "wide.bin")  # it is unpacked, and is large enough for Numba
    for folder in ("empty 模型", "scratch", "linux"):
        Path(folder).mkdir()
    Path("script.py").write_text(EVERY_COMMAND, encoding="utf-8")

    environment = child_environment() | {"TMPDIR": str(Path("scratch").absolute()), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-X", "warn_default_encoding", "-m", "tests.support.like_windows", "script.py"]
    done = subprocess.run(command, env=environment | {"HF_HUB_OFFLINE": "1"}, capture_output=True, encoding="cp1252")
    assert done.returncode == 0, done.stderr[-4000:]

    assert 'qconvert verify "empty \\u6a21\\u578b" text' in done.stdout and "Resumed" in done.stdout
    assert not [*Path().glob(".*.partial"), *Path("scratch").glob("qconvert*")]
    same = {"method": "rtn", "device": "cpu"}
    assert contents(qconvert.quantize("text", "linux/resumed", **same).path) == contents(Path("resumed"))
    wide = qconvert.quantize("wide.bin", "linux/wide.safetensors", scheme="int8-row", **same).path
    assert wide.read_bytes() == Path("wide.safetensors").read_bytes()


def test_threads_write_at_their_own_offsets_without_pwrite(monkeypatch):
    monkeypatch.delattr(os, "pwrite")
    monkeypatch.setattr(os, "write", lambda descriptor, data, real=os.write: real(descriptor, data[:7]))
    data, descriptor = random.Random(0).randbytes(20_000), _os.open_for_writing(Path("file"))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: _os.write_at(descriptor, data[at : at + 100], at), range(19_900, -1, -100)))
    os.close(descriptor)
    assert Path("file").read_bytes() == data


@pytest.mark.parametrize("refusals", [2, 99])
def test_windows_waits_a_little_for_a_file_that_is_in_use(refusals, source_file, monkeypatch):
    def replace(old, new, real=os.replace):
        if Path(new).name == "out.safetensors" and next(remaining, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied", old, None, new)
        real(old, new)

    remaining = iter(range(refusals))
    monkeypatch.setattr(_os, "WINDOWS", True)
    monkeypatch.setattr(_os, "_RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setattr(os, "replace", replace)
    if refusals == 99:
        with pytest.raises(qconvert.QConvertError, match=r"out\.safetensors: Access is denied\. Close any program"):
            qconvert.quantize(source_file, "out.safetensors", method="rtn")
        remaining = iter(())
    report = qconvert.quantize(source_file, "out.safetensors", method="rtn", resume=True)
    assert any("Resumed" in note for note in report.notes) == (refusals == 99)
    assert qconvert.verify(report.path).ok


def test_waiting_in_short_steps_still_ends_at_the_first_failure(monkeypatch):
    def work(item):
        if item == "slow":
            return released.wait()
        released.wait(0.02)
        raise ZeroDivisionError

    released = threading.Event()
    monkeypatch.setattr(_os, "MAX_WAIT_SECONDS", 0.001)
    with Scheduler(0, None) as scheduler:
        with pytest.raises(ZeroDivisionError):
            scheduler.start(work, ["slow", "failing"], len, threads=2)()
        released.set()


def test_macos_flushes_the_drive_where_the_file_system_can(monkeypatch):
    def control(_descriptor, request):
        requests.append(request)
        raise OSError(errno.ENOTSUP, "Operation not supported")

    requests = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=control, F_FULLFSYNC=51))
        _os.fsync(Path())
    assert requests == [51]


def test_disk_usage_without_a_count_of_blocks():
    assert _os.disk_usage(SimpleNamespace(stat=lambda: SimpleNamespace(st_size=700))) == 700


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\models\a-b.nf4", r"C:\models\a-b.nf4"),
        ("my model", '"my model"'),
        ("a&b(1);c", '"a&b(1);c"'),
        ("owner/name@v2", '"owner/name@v2"'),
        ("my models\\", '"my models\\\\"'),
        ("it's", '"it\'s"'),
        ("$HOME's", "'$HOME''s'"),
        ("50%", "'50%'"),
        ("$a\u00a0b", '"`u{24}a`u{a0}b"'),
        ("", '""'),
    ],
)
def test_quoting_for_cmd_and_powershell(word, quoted, monkeypatch):
    monkeypatch.setattr(_os, "WINDOWS", True)
    assert _os.shell_command(["qconvert", word]) == f"qconvert {quoted}"
