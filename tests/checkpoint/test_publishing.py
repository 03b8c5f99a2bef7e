"""An output is published atomically, and never destroys existing files."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import qconvert
from qconvert.commands.dequantize import dequantize
from tests.support.checkpoints import contents
from tests.support.paths import child_environment


@pytest.fixture(params=["source_file", "source_folder"])
def source(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def earlier(source):
    return qconvert.quantize(source, "out" if source.is_dir() else "out.safetensors", scheme="int4").path


@pytest.fixture
def fails_without_changes(tmp_path):
    def state(hidden):
        paths = [path for path in tmp_path.rglob("*") if hidden or ".partial" not in str(path)]
        return {path: path.is_file() and path.read_bytes() for path in paths}

    def check(message, *arguments, error=qconvert.QConvertError, keeps_work=False, **options):
        before = state(hidden=True)
        with pytest.raises(error, match=message):
            qconvert.quantize(*arguments, **options)
        assert state(hidden=not keeps_work) == before

    return check


def test_an_earlier_output_is_replaced_only_on_request(source, earlier, fails_without_changes):
    fails_without_changes("--overwrite", source, earlier)
    qconvert.quantize(source, earlier, scheme="fp8", overwrite=True)
    report = qconvert.verify(earlier, source)
    assert report.ok and report.quantized[0].scheme == "fp8"
    assert not list(Path().glob(".*"))


def test_a_damaged_earlier_output_can_be_replaced(source, earlier):
    (next(earlier.glob("*.safetensors")) if earlier.is_dir() else earlier).write_bytes(b"torn")
    assert qconvert.verify(qconvert.quantize(source, earlier, overwrite=True).path).ok


def test_the_source_is_never_replaced(source, fails_without_changes):
    fails_without_changes("is the source", source, source, overwrite=True)
    (link := Path("link" + source.suffix)).symlink_to(source)
    fails_without_changes("is the source", source, link, overwrite=True)


def test_what_qconvert_did_not_write_is_never_replaced(source, fails_without_changes):
    copy = shutil.copytree(source, "mine") if source.is_dir() else shutil.copy(source, "mine.safetensors")
    fails_without_changes("not qconvert's own output", source, copy, overwrite=True)


def test_a_users_file_in_an_earlier_output_is_not_lost(source_folder, fails_without_changes):
    output = qconvert.quantize(source_folder).path
    (output / "notes.txt").write_text("mine")
    fails_without_changes("notes.txt exists", source_folder, overwrite=True)


def test_a_folder_that_merely_holds_outputs_is_not_replaced(source_folder, source_file, fails_without_changes):
    dequantize(qconvert.quantize(source_file).path, "results")
    fails_without_changes("not qconvert's own output", source_folder, "results", overwrite=True)


def test_an_empty_folder_may_be_the_output(source_folder):
    Path("empty").mkdir()
    assert qconvert.verify(qconvert.quantize(source_folder, "empty").path).ok


def test_dequantize_guards_its_output_too(source, earlier):
    plain = dequantize(earlier, "plain" + earlier.suffix).path
    for target, overwrite, message in (
        (plain, False, "--overwrite"),
        (earlier, True, "source"),
        (source, True, "not qconvert"),
    ):
        with pytest.raises(qconvert.QConvertError, match=message):
            dequantize(earlier, target, overwrite=overwrite)
    assert dequantize(earlier, plain, overwrite=True, dtype="float32").stored_bytes > 400_000


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_a_disk_that_fills_up(call, source, earlier, fails_without_changes, monkeypatch):
    real, calls = getattr(os, call), []

    def failing(*arguments):
        calls.append(1)
        if len(calls) == (20 if call == "pwrite" else 1):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, call, failing)
    fails_without_changes("No space left", source, earlier, keeps_work=True, overwrite=True)


def test_space_is_checked_first(source, fails_without_changes, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage: usage(".")._replace(free=1000))
    fails_without_changes("has 1.0 kB free", source)


def test_an_interrupt(source, earlier, fails_without_changes):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    fails_without_changes(
        None, source, earlier, error=KeyboardInterrupt, keeps_work=True, overwrite=True, progress=interrupt
    )


def test_a_concurrent_run_is_refused(source):
    def second_run(done, total):
        if done == total:
            with pytest.raises(qconvert.QConvertError, match="Another run"):
                qconvert.quantize(source)
            refusals.append(done)

    refusals = []
    assert qconvert.verify(qconvert.quantize(source, progress=second_run).path, source).ok
    assert refusals


def test_a_killed_run_changes_nothing_and_leaves_no_lock(source, earlier, tmp_path):
    before = contents(tmp_path)
    script = (
        "import os, sys, qconvert\n"
        "def progress(done, total): done > 5000 and os.kill(os.getpid(), 9)\n"
        "qconvert.quantize(*sys.argv[1:], overwrite=True, progress=progress)"
    )
    done = subprocess.run([sys.executable, "-c", script, source, earlier], env=child_environment())
    assert done.returncode == -signal.SIGKILL
    assert {name: data for name, data in contents(tmp_path).items() if not name.startswith(".")} == before
    assert qconvert.verify(qconvert.quantize(source, earlier, overwrite=True).path, source).ok
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("output", ["loop", "loop/x.safetensors", "a\0b"])
def test_an_invalid_output_path(output, source_file):
    Path("loop").symlink_to("loop")
    with pytest.raises(qconvert.QConvertError):
        qconvert.quantize(source_file, output)


@pytest.mark.parametrize("name", [".DS_Store", "Thumbs.db", "desktop.ini"])
def test_a_folder_that_a_file_manager_has_shown(name, source_folder):
    Path("out").mkdir()
    for overwrite in (False, True):
        Path("out", name).touch()
        assert qconvert.verify(qconvert.quantize(source_folder, "out", method="rtn", overwrite=overwrite).path).ok


def test_an_unknown_file_in_the_work_folder_is_left_there(source_folder):
    Path(".out.partial").mkdir()
    (theirs := Path(".out.partial/.DS_Store")).touch()
    assert qconvert.verify(qconvert.quantize(source_folder, "out").path).ok and theirs.exists()
