"""Several devices give the same bytes as one. Without two GPUs, one device is opened twice."""

import threading
import time
from pathlib import Path

import pytest
import torch

import qconvert
from qconvert.execution import executor, scheduler
from qconvert.execution.device import Device
from qconvert.execution.device_names import device_names
from tests.support.checkpoints import contents, flip_in_tensor
from tests.support.optional import require


@pytest.fixture(params=["one twice", "two GPUs"])
def pair(request, device, monkeypatch):
    """What to give as `device`."""
    if request.param == "one twice":
        real = executor.start_devices
        monkeypatch.setattr(executor, "start_devices", lambda names: real([device] * len(names)))
    elif torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return "cuda:1,cuda:0"


@pytest.fixture
def computed_on(monkeypatch):
    """The devices that have computed. The first to start waits for the second, so they must run side by side."""
    real, seen, both = Device.computing, set(), threading.Event()

    def computing(device, name):
        seen.add(device)
        if len(seen) > 1:
            both.set()
        assert both.wait(30)
        return real(device, name)

    def watch():
        seen.clear(), both.clear()
        monkeypatch.setattr(Device, "computing", computing)
        return seen

    return watch


@pytest.mark.parametrize(
    "options",
    [
        {"hadamard": True, "rank": 2},
        {"layout": "compressed-tensors", "scheme": "nvfp4"},
        {"target_bits": 4.5, "skip": "*.mlp"},
    ],
    ids=str,
)
def test_two_devices_share_the_work_and_give_the_bytes_of_one(options, source_folder, device, pair, computed_on):
    qconvert.quantize(source_folder, "one", device=device, **options)
    alone = qconvert.verify("one", source_folder, device=device)
    seen, steps = computed_on(), []
    qconvert.quantize(source_folder, "two", device=pair, progress=lambda *step: steps.append(step), **options)
    assert contents(Path("two")) == contents(Path("one"))
    assert len(seen) == 2 and steps[-1][0] == steps[-1][1]

    seen = computed_on()
    assert qconvert.verify("two", source_folder, device=pair).tensors == alone.tensors
    assert len(seen) == 2


def test_damage_is_found(source_folder, pair):
    qconvert.quantize(source_folder, "out", device=pair)
    flip_in_tensor(next(source_folder.glob("*00003-of*")), name := "model.layers.0.self_attn.q_proj.weight")
    assert {problem.tensor for problem in qconvert.verify("out", source_folder, device=pair).problems} == {name}


def test_a_run_on_two_is_resumed_on_one(source_folder, device, pair):
    def interrupt(done, total):
        if done > 0.7 * total:
            raise KeyboardInterrupt

    qconvert.quantize(source_folder, "whole", device=device)
    with pytest.raises(KeyboardInterrupt):
        qconvert.quantize(source_folder, "out", device=pair, progress=interrupt)
    assert "Resumed" in qconvert.quantize(source_folder, "out", device=device, resume=True).notes[-1]
    assert contents(Path("out")) == contents(Path("whole"))


def test_calibration_stays_on_the_first_and_says_so(source_folder, device, pair):
    require("transformers")
    (source_folder / "tokenizer.json").unlink()
    options = {"method": "awq", "layout": "awq", "calibration_windows": 2, "calibration_length": 16}
    qconvert.quantize(source_folder, "one", device=device, **options)
    notes = qconvert.quantize(source_folder, "two", device=pair, **options).notes
    assert any("Calibration cannot be distributed" in note for note in notes)
    assert contents(Path("two")) == contents(Path("one"))


def test_each_device_has_its_own_memory_budget():
    started, busy = [threading.Event(), threading.Event()], set()

    def on(index):
        def work(item):
            assert index not in busy
            busy.add(index), started[index].set()
            assert started[1 - index].wait(30)
            time.sleep(0.02)  # so that a second job would be let in
            busy.remove(index)
            return item

        return work

    with scheduler.Scheduler(0, None, in_flight=10) as threads:
        assert threads.start_on_devices([on(0), on(1)], range(4), lambda _: 6, threads=2)() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("cuda:0,cuda:00", "names cuda:0 twice"),
        ("cpu,cpu", "not a list of GPUs"),
        ("cpu,cuda:0", "not a list of GPUs"),
        ("cuda:0,", "not a list of GPUs"),
        ("cuda:98, cuda:99", "no device 'cuda:98'"),
    ],
)
def test_bad_device_lists(names, message, source_file):
    with pytest.raises(qconvert.QConvertError, match=message):
        qconvert.quantize(source_file, "out", device=names)
    assert not Path("out").exists()


def test_a_misspelt_device_is_refused_even_where_none_is_needed(source_file):
    with pytest.raises(qconvert.QConvertError, match="no device 'gpu'"):
        qconvert.quantize(source_file, "out", device="gpu", dry_run=True)


def test_devices_of_different_models_are_refused(source_file, pair, monkeypatch):
    monkeypatch.setattr(Device, "kind", property(id))
    with pytest.raises(qconvert.QConvertError, match="devices differ"):
        qconvert.quantize(source_file, "out", device=pair)


def test_device_names_in_any_letter_case(source_file):
    assert device_names("CUDA:0, Cuda:1") == ["cuda:0", "cuda:1"]
    assert qconvert.quantize(source_file, method="rtn", device="CPU").device.startswith("cpu")
