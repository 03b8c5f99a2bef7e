"""A real Ray cluster of two nodes, on the loopback address, gives the bytes of a local run."""

import ipaddress
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import qconvert
from qconvert.convert import writer
from qconvert.execution.device import Device
from qconvert.execution.executor import TaskBatch
from qconvert.readers.source import open_source
from tests.support import make_third_party
from tests.support.checkpoints import (
    contents,
    flip_in_tensor,
    gguf_source,
    llama_config,
    llama_tensors,
    resave,
    write_folder,
)
from tests.support.optional import require
from tests.support.paths import child_environment

ray = require("ray")
from ray.cluster_utils import Cluster  # noqa: E402

from qconvert.execution.cluster import connection, driver, task  # noqa: E402

pytestmark = pytest.mark.xdist_group("ray")
ON_RAY = {"ray": "auto", "device": "cpu"}
WEIGHT = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def cluster():
    """Connected once for all tests, so that the workers import torch once."""
    on_terminate = signal.getsignal(signal.SIGTERM)
    with connection.loopback_only(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
        patch.delenv("TRITON_INTERPRET", raising=False)
        started = Cluster(enable_token_auth=False)
        try:
            for _ in range(2):
                started.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
            ray.init(started.address, log_to_driver=False)
            yield started
        finally:
            ray.shutdown()
            started.shutdown()
            signal.signal(signal.SIGTERM, on_terminate)


@pytest.fixture
def in_workers(cluster, monkeypatch):
    """Takes a function that workers then call after each job. The driver itself may not touch a tensor."""
    real = writer._convert

    def install(after):
        def convert(*arguments):
            results = real(*arguments)
            for result in results:
                after(result.entry.name)
            return results

        monkeypatch.setattr(writer, "_convert", convert)
        monkeypatch.setattr(Device, "__init__", None)
        return lambda: monkeypatch.setattr(writer, "_convert", real)

    return install


def local(source, output="local", **options):
    qconvert.quantize(source, output, device="cpu", **options)
    return contents(Path(output))


def same_as(expected, source, **options):
    report = qconvert.quantize(source, "out", **ON_RAY, **options)
    assert contents(Path("out")) == expected
    assert not list(Path().glob(".*"))
    return report


def test_both_nodes_write_shards_of_their_own(source_folder, in_workers):
    expected = local(source_folder)

    def sign(name):
        Path(f"{ray.get_runtime_context().get_node_id()} {name}").touch()
        deadline = time.monotonic() + 60
        while len({file.name.split()[0] for file in Path().glob("* *")}) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)

    in_workers(sign)
    steps = []
    report = same_as(expected, Path(source_folder.name), progress=lambda *step: steps.append(step))
    assert report.device == "Ray, 2 CPUs: cpu, numba kernels" and steps[-1][0] == steps[-1][1]
    homes = {name: place.file for name, place in open_source(source_folder).tensors.items()}
    writers = {(node, homes[name]) for node, name in (file.name.split() for file in Path().glob("* *"))}
    assert len({node for node, _ in writers}) == 2 and len(writers) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"hadamard": True, "rank": 2, "max_memory": "100MB"},
        {"layout": "compressed-tensors", "scheme": "nvfp4"},
        {"layout": "bnb", "rank": 2},
        {"target_bits": 4.5, "skip": "*.mlp"},
    ],
    ids=str,
)
def test_prepass_adapters_and_verify(options, source_folder, cluster, monkeypatch):
    expected = local(source_folder, **options)
    alone = qconvert.verify("local", source_folder, device="cpu")
    monkeypatch.setattr(Device, "__init__", None)
    same_as(expected, source_folder, **options)
    spread = qconvert.verify("out", source_folder, **ON_RAY)
    assert spread.ok and spread.tensors == alone.tensors


def test_gguf_is_one_file_with_a_modelfile(cluster, monkeypatch):
    expected = local(source := gguf_source(Path("llama")), runtime="ollama")
    monkeypatch.setattr(Device, "__init__", None)
    assert qconvert.verify(same_as(expected, source, runtime="ollama").path, source, **ON_RAY).ok


def test_damage_is_found(source_folder, cluster):
    local(source_folder)
    flip_in_tensor(next(source_folder.glob("*00003-of*")), WEIGHT)
    assert {problem.tensor for problem in qconvert.verify("local", source_folder, **ON_RAY).problems} == {WEIGHT}


def test_a_third_party_checkpoint_is_verified_and_repacked(cluster):
    require("bitsandbytes")
    list(make_third_party.bnb(Path(), load_in_4bit=True))
    alone = qconvert.verify("checkpoint", "original", device="cpu")
    assert qconvert.verify("checkpoint", "original", **ON_RAY).tensors == alone.tensors
    same_as(local("checkpoint"), "checkpoint")


def test_a_pipeline(cluster):
    write_folder(Path("pipeline/text_encoder"), llama_tensors(llama_config()), llama_config(), shards=2)
    write_folder(Path("pipeline/vae"), {"conv.weight": torch.randn(4, 4, 3, 3)}, {})
    Path("pipeline/model_index.json").write_text('{"text_encoder": ["a", "B"], "vae": ["a", "C"]}')
    same_as(local("pipeline"), "pipeline")
    assert qconvert.verify("out", "pipeline", **ON_RAY).ok


def test_calibration_stays_in_the_driver_and_says_so(source_folder, cluster):
    require("transformers")
    (source_folder / "tokenizer.json").unlink()
    options = {"method": "awq", "layout": "awq", "calibration_windows": 2, "calibration_length": 16}
    report = same_as(local(source_folder, **options), source_folder, **options)
    assert any("Calibration cannot be distributed" in note for note in report.notes)


def test_a_ray_run_resumes_locally_and_the_reverse(source_folder, cluster):
    expected = local(source_folder)

    def interrupt(done, total):
        if done > 0.3 * total:
            raise KeyboardInterrupt

    for first, second in ((ON_RAY, {"device": "cpu"}), ({"device": "cpu"}, ON_RAY)):
        with pytest.raises(KeyboardInterrupt, match="--resume"):
            qconvert.quantize(source_folder, "out", overwrite=True, progress=interrupt, **first)
        report = qconvert.quantize(source_folder, "out", overwrite=True, resume=True, **second)
        assert "Resumed" in report.notes[-1] and contents(Path("out")) == expected


def test_a_worker_that_is_killed_midway(source_folder, in_workers):
    expected = local(source_folder)

    def die_once(name):
        if name == WEIGHT and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    in_workers(die_once)
    same_as(expected, source_folder)
    assert Path("died").exists()


def test_a_task_that_always_dies_keeps_the_work(source_folder, in_workers, monkeypatch):
    expected = local(source_folder)
    monkeypatch.setattr(driver, "_RETRIES", 0)
    recover = in_workers(lambda name: name == WEIGHT and os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(qconvert.QConvertError, match=r"(?s)A Ray task failed.*--resume"):
        qconvert.quantize(source_folder, "out", **ON_RAY)
    recover()
    same_as(expected, source_folder, resume=True)


def test_a_workers_error_is_raised_unwrapped(source_folder, cluster):
    resave(next(source_folder.glob("*00003-of*")), lambda tensors: tensors[WEIGHT][0].fill_(torch.nan))
    with pytest.raises(qconvert.QConvertError, match=WEIGHT) as refusal:
        qconvert.quantize(source_folder, "out", **ON_RAY)
    assert type(refusal.value) is qconvert.QConvertError and not list(Path().glob("*out*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": "0"}, "has qconvert .*, and this is 0"),
        ({"stamps": {Path("/nowhere"): ()}}, "does not see /nowhere"),
        ({"stamps": {Path(__file__): (1, 1)}}, "sees a different"),
        ({"facts": {"the device": "another GPU"}}, "differs from the others in the device"),
    ],
)
def test_a_worker_that_differs_from_the_driver_does_nothing(change, message):
    with pytest.raises(qconvert.QConvertError, match=message):
        task.run(
            replace(task.WorkerRequirements("cpu"), **change), Path.touch, task.Batch([Path("x")], [1], [], False, 1)
        )
    assert not Path("x").exists()


def test_workers_must_see_the_source_and_the_output(source_folder, cluster, monkeypatch):
    real = task.stamp
    for name in ("model-00002-of-00003.safetensors", "new"):
        monkeypatch.setattr(task, "stamp", lambda path, name=name: (0,) if path.name == name else real(path))
        with pytest.raises(qconvert.QConvertError, match=f"sees a different .*{name}"):
            qconvert.quantize(source_folder, "out", **ON_RAY)


def test_batches_hold_whole_files_and_are_about_even():
    tasks = TaskBatch(range(120), lambda _: 10**8, writes=lambda item: [Path(str(item % 12))])
    assert [len(batch) for batch in driver.batches(tasks, 4, 2**40)] == [30] * 4
    assert [{item % 12 for item in batch} for batch in driver.batches(tasks, 4, 1)] == [{n} for n in range(12)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ray": "ray://127.0.0.1:10001"}, "local, auto, or the head's HOST:PORT"),
        ({"ray": "127.0.0.1:99999"}, "HOST:PORT"),
        ({"ray": "auto", "device": "cuda:1"}, "Ray assigns the GPUs"),
        ({"ray": "auto", "device": "cuda"}, "has no GPU"),
        ({"ray": "local"}, "already connected"),
    ],
)
def test_bad_options(options, message, source_file, cluster):
    with pytest.raises(qconvert.QConvertError, match=message):
        qconvert.quantize(source_file, "out", **options)
    assert not list(Path().glob("*out*"))


def command(*arguments):
    return [sys.executable, "-P", "-m", "qconvert_cli", *map(str, arguments), "--device", "cpu"]


def test_the_command_joins_a_cluster_or_says_that_none_answers(source_file, cluster):
    run = {"env": child_environment(), "capture_output": True, "text": True}
    local(source_file)
    done = subprocess.run(command("verify", "local/model.nf4.safetensors", "--ray", cluster.address), **run)
    assert (done.returncode, done.stderr) == (0, "")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        done = subprocess.run(
            command("quantize", source_file, "--ray", f"127.0.0.1:{not_listening.getsockname()[1]}"), **run
        )
    assert done.returncode == 2 and "Cannot use Ray at" in done.stderr and "Traceback" not in done.stderr


def test_a_workers_death_leaves_the_json_output_valid(source_file, cluster):
    script = (
        "import os, pathlib; from qconvert.convert import writer; from qconvert_cli.main import run\n"
        "def copy(*a, real=writer._copy):\n"
        "    if not os.path.exists('died'): pathlib.Path('died').touch(), os.kill(os.getpid(), 9)\n"
        "    return real(*a)\n"
        "writer._copy = copy; run()"
    )
    arguments = [sys.executable, "-c", script, "quantize", source_file, "--ray", cluster.address, "--json"]
    done = subprocess.run(arguments, env=child_environment(), capture_output=True, preexec_fn=lambda: os.umask(0o077))
    assert Path("died").exists()
    assert Path(json.loads(done.stdout)["path"]).stat().st_mode & 0o777 == 0o600


def test_a_cluster_that_has_lost_its_nodes_is_not_waited_for(source_folder, in_workers, monkeypatch):
    real = ray.cluster_resources
    monkeypatch.setattr(ray, "cluster_resources", lambda: {} if Path("gone").exists() else real())
    monkeypatch.setattr(driver, "_LOST_NODE_TIMEOUT", 0.1)
    in_workers(lambda _: (Path("gone").touch(), time.sleep(60)))
    with pytest.raises(qconvert.QConvertError, match=r"(?s)lost its last CPU.*--resume"):
        qconvert.quantize(source_folder, "out", **ON_RAY)


def marked_processes(mark):
    """The processes that inherited an environment variable."""
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if mark.encode() in (process / "environ").read_bytes():
                yield (process / "cmdline").read_text(), {str(fd.readlink()) for fd in (process / "fd").iterdir()}
        except OSError:
            continue


def listeners(descriptors):
    for table in Path("/proc/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in descriptors:
                words = re.findall(".{8}", fields[1].split(":")[0])
                address = ipaddress.ip_address(b"".join(bytes.fromhex(word)[::-1] for word in words))
                yield getattr(address, "ipv4_mapped", None) or address


def private_run(source, mark, home):
    environment = {name: value for name, value in child_environment().items() if not name.startswith("RAY_")}
    arguments = command("quantize", source, "-o", "out", "--ray", "local")
    return subprocess.Popen(arguments, env=environment | {"MARK": mark, "HOME": str(home)})


def test_a_private_instance_is_private_and_ends_with_the_command(source_folder, tmp_path):
    expected, seen, addresses = local(source_folder), set(), set()
    Path("torch.py").write_text("raise SystemExit")  # a model's folder may hold anything
    mark = f"marked:{tmp_path}"
    with private_run(source_folder, mark, tmp_path) as process:
        while process.poll() is None:
            for line, descriptors in marked_processes(mark):
                seen.add(line), addresses.update(listeners(descriptors))
            time.sleep(0.3)
    assert process.returncode == 0 and contents(Path("out")) == expected
    assert any("gcs_server" in line for line in seen) and not any("dashboard/dashboard.py" in line for line in seen)
    assert addresses and all(address.is_loopback for address in addresses)
    assert not any("gcs_server" in line or "raylet/raylet" in line for line, _ in marked_processes(mark))


def test_a_private_instance_that_is_told_to_stop_as_it_starts_leaves_nothing_running(source_folder, tmp_path):
    mark = f"marked:{tmp_path}"
    with private_run(source_folder, mark, tmp_path) as process:
        while process.poll() is None and not any("gcs_server" in line for line, _ in marked_processes(mark)):
            time.sleep(0.02)
        process.terminate()
    assert process.returncode == 130 and not Path("out").exists()
    assert not any("gcs_server" in line or "raylet/raylet" in line for line, _ in marked_processes(mark))
