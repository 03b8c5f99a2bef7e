"""Peak memory is bounded by the largest tensor or by `--max-memory`, and running out of memory is handled."""

import json
import os
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from qconvert.checkpoint.source import open_checkpoint
from qconvert.containers.safetensors import TensorSpec, build_header
from qconvert.convert.matrices import Chunks
from qconvert.errors import OutOfMemory
from qconvert.execution.device import Device, open_device
from qconvert.kernels.quantize import reference
from qconvert.planning.plan import make_plan
from qconvert.planning.recipe import Recipe
from tests.support.checkpoints import contents, llama_config, llama_tensors, write_folder
from tests.support.optional import require
from tests.support.paths import child_environment

SCRIPT = """
import sys, qconvert
report = qconvert.quantize(sys.argv[1], device="cpu")
assert qconvert.verify(report.path, sys.argv[1], device="cpu").ok
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_times_the_layers_take_no_more_memory():
    """The larger source is 260 MB, which would show if it were held: the whole process takes about 300 MB."""
    peaks = []
    for layers in (2, 20):
        config = llama_config(layers, hidden=768, inner=2048)
        source = write_folder(Path(f"layers-{layers}"), llama_tensors(config), config)
        peaks.append(int(subprocess.check_output([sys.executable, "-c", SCRIPT, source], env=child_environment())))
    assert peaks[1] <= 1.2 * peaks[0]


# The peak (VmHWM) is reset after a warm-up run, so that only the memory for tensors is measured.
GROWTH = """
import json, sys, qconvert
def status(key): return 1024 * int(open("/proc/self/status").read().split(key)[1].split()[0])
qconvert.quantize(sys.argv[1], "warm", scheme="int8-global", device="cpu")
for index, options in enumerate(json.loads(sys.argv[2])):
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS:")
    qconvert.quantize("large.safetensors", str(index), scheme="int8-global", device="cpu", **options)
    print(status("VmHWM:") - before)
"""


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="resets the peak through /proc")
def test_a_tensor_larger_than_the_limit_stays_within_it():
    save_file({"w.weight": torch.randn(256, 512)}, "small.safetensors")  # large enough to start Numba
    save_file({"w.weight": torch.randn(4096, 4096)}, "large.safetensors")
    limit = 50 * 10**6
    runs = [{"max_memory": limit}, {"method": "rtn"}]
    arguments = [sys.executable, "-c", GROWTH, "small.safetensors", json.dumps(runs)]
    environment = child_environment() | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that what is freed does not count
    limited, unlimited = map(int, subprocess.check_output(arguments, env=environment).split())
    assert limited < limit < unlimited


@pytest.fixture
def tall():
    config = llama_config(layers=1, hidden=128, inner=640)
    return write_folder(Path("tall"), llama_tensors(config), config)


@pytest.fixture
def chunk_rows(monkeypatch):
    """The rows in a chunk, for each pass over chunks."""
    real, seen = Chunks.__iter__, []
    monkeypatch.setattr(Chunks, "__iter__", lambda chunks: seen.append(chunks.rows) or real(chunks))
    return seen


UP = {"skip": ["*.self_attn", "*.down_proj"]}


@pytest.mark.parametrize(
    ("layout", "scheme", "method"),
    [
        *(("native", name, "search") for name in ("nf4", "int3", "int4:5x7", "mxfp4", "nvfp4", "fp8-block")),
        *(("native", name, "rtn") for name in ("int8-global", "int4:column", "nvfp4")),
        *(("bnb", name, "rtn") for name in ("nf4", "int8-global")),
        *(("compressed-tensors", name, "search") for name in ("int3", "nvfp4", "fp8", "fp8:tensor")),
        *(("comfyui", name, "rtn") for name in ("fp8", "nvfp4")),
        *((layout, "int4", "search") for layout in ("awq", "awq-v2", "gptq")),
    ],
)
def test_chunked_output_equals_unchunked_output(layout, scheme, method, tall, chunk_rows):
    options = {"layout": layout, "scheme": scheme, "method": method, "balance": False, **UP}
    qconvert.quantize(tall, "whole", **options)
    assert not chunk_rows
    qconvert.quantize(tall, "chunked", max_memory="1.4MB", **options)
    assert chunk_rows and max(chunk_rows) < 320
    assert contents(Path("chunked")) == contents(Path("whole"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hadamard": True},
        {"scheme": "int8-global"},
        {"scheme": "nf4:column"},
        {"layout": "awq"},
        {"layout": "compressed-tensors", "scheme": "nvfp4"},
        {"target_bits": 4.5},
    ],
    ids=str,
)
def test_scales_that_span_all_rows_are_fitted_across_chunks(options, tall, chunk_rows):
    skip = ["*.self_attn"] + ["*.down_proj"] * ("layout" in options)
    whole = qconvert.quantize(tall, "whole", skip=skip, **options)
    chunked = qconvert.quantize(tall, "chunked", max_memory=2_500_000, skip=skip, **options)
    assert chunk_rows
    assert chunked.error.relative == pytest.approx(whole.error.relative, rel=0.05 if "scheme" in options else 1e-3)
    checked = qconvert.verify(chunked.path, tall)
    assert checked.ok and checked.error.relative == pytest.approx(chunked.error.relative)


def test_transposed_stacked_and_stochastic_tensors_in_chunks(chunk_rows):
    tensors = {
        "h.0.mlp.c_fc.weight": torch.randn(70, 300).double(),
        "h.0.mlp.experts.gate_up_proj": torch.randn(5, 40, 90).half(),
        "conv.weight": torch.randn(100, 16, 3, 3).bfloat16(),
    }
    folder = write_folder(Path("mixed"), tensors, {"model_type": "gpt2"})
    Path("recipe.toml").write_text('rounding = "stochastic"\nbalance = false')
    for output, limit in (("whole", None), ("chunked", "100kB")):
        assert len(qconvert.quantize(folder, output, recipe="recipe.toml", max_memory=limit).quantized) == 3
    assert len(chunk_rows) == 3 and "transposed" in Path("whole/qconvert.json").read_text()
    assert contents(Path("chunked")) == contents(Path("whole"))


def test_bad_values_in_chunks_are_counted_over_the_whole_tensor():
    matrix = torch.randn(600, 128)
    save_file({"w.weight": matrix * 1e8}, "large.safetensors")
    with pytest.raises(qconvert.QConvertError, match="F16 scales cannot hold"):
        qconvert.quantize("large.safetensors", layout="awq", max_memory="1MB")
    matrix[200, 3] = matrix[599, 127] = torch.nan
    save_file({"w.weight": matrix}, "nan.safetensors")
    with pytest.raises(qconvert.QConvertError, match=r"w\.weight has 2 values that are NaN"):
        qconvert.quantize("nan.safetensors", max_memory="1MB")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 4}, "needed whole for its low-rank correction"),
        ({"method": "gptq"}, "Calibration holds a whole block"),
        ({"layout": "awq", "max_memory": "300kB", "balance": False, **UP}, "smallest chunk"),
    ],
    ids=str,
)
def test_what_cannot_fit_is_refused_from_the_headers_with_a_size(options, message, tall):
    with pytest.raises(qconvert.QConvertError, match=f"{message}.* takes about .*B, and --max-memory is") as refusal:
        qconvert.quantize(tall, dry_run=True, **{"max_memory": "1MB"} | options)
    enough = re.search(r"about (.*?B)", str(refusal.value))[1]
    assert qconvert.quantize(tall, dry_run=True, **options | {"max_memory": enough}).quantized


def test_text_is_not_sampled_from_a_model_that_exceeds_the_limit():
    require("transformers")
    config = llama_config(layers=24)
    folder = write_folder(Path("deep"), llama_tensors(config), config)
    options = {"calibration_windows": 2, "calibration_length": 16, "device": "cpu"}
    with pytest.raises(qconvert.QConvertError, match="too large to run whole on cpu within --max-memory"):
        qconvert.quantize(folder, method="gptq", max_memory="4MB", **options)


def test_more_than_two_to_the_31_weights_are_planned_and_read_in_chunks():
    """The file is sparse, and only its last rows are read."""
    file, rows, columns = Path("huge.safetensors"), 2**15 + 3, 2**16
    start, placed = build_header(file, [TensorSpec("up_proj.weight", "BF16", (rows, columns))], {})
    last = torch.randn(3, columns).bfloat16()
    with file.open("wb") as stream:
        stream.write(start)
        stream.seek(placed["up_proj.weight"].nbytes - last.nbytes, os.SEEK_CUR)
        stream.write(last.view(torch.uint8).numpy().tobytes())
    (job,) = make_plan(open_checkpoint(file), Recipe()).jobs
    assert job.chunking.rows * columns == 2**26
    assert torch.equal(Chunks(job, open_device("cpu"), job.chunking.rows).read(2**15), last)
    file.unlink()


def test_a_full_device_shrinks_the_chunk_and_tries_again(tall, chunk_rows, monkeypatch):
    qconvert.quantize(tall, "whole", balance=False, device="cpu")
    real, most, failed = reference.dequantize, 20_000, []

    def dequantize(codes, columns, *others):
        if len(codes) * columns > most:
            failed.append(weakref.ref(codes))
            raise torch.OutOfMemoryError
        return real(codes, columns, *others)

    monkeypatch.setattr(reference, "dequantize", dequantize)
    report = qconvert.quantize(tall, "chunked", balance=False, device="cpu")
    assert failed and all(tensor() is None for tensor in failed)
    assert sorted(set(chunk_rows)) == [16, 32, 64, 128, 256]
    assert "Memory ran out at 3 tensors" in report.notes[-1]
    assert contents(Path("chunked")) == contents(Path("whole"))

    with pytest.raises(qconvert.QConvertError, match=r"(?s)ran out of memory at .*mlp.*--resume"):
        qconvert.quantize(tall, "ranked", rank=2, device="cpu")
    assert not Path("ranked").exists()
    most = 10**6
    assert qconvert.verify(qconvert.quantize(tall, "ranked", rank=2, device="cpu", resume=True).path, tall).ok


def test_a_job_that_runs_out_of_memory_is_retried_alone(tall, monkeypatch):
    options = {"rank": 2, "method": "rtn", "device": "cpu"}
    qconvert.quantize(tall, "whole", **options)
    real, failed, active_jobs = Device.load_stack, set(), []

    def load(device, tensors):
        if tensors[0].name not in failed:
            failed.add(tensors[0].name)
            raise OutOfMemory
        active_jobs.append(device._active_jobs)
        return real(device, tensors)

    monkeypatch.setattr(Device, "load_stack", load)
    assert "Memory ran out" not in str(qconvert.quantize(tall, "retried", **options).notes)
    assert active_jobs == [0] * 7
    assert contents(Path("retried")) == contents(Path("whole"))


@pytest.mark.parametrize("step", ["current", "_read_into", "_host_chunks"])
def test_running_out_of_memory_at_startup_or_in_a_copy_gives_advice(step, tall, monkeypatch):
    def full(*_):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(Device, step, full)
    with pytest.raises(OutOfMemory, match="--device cpu"):
        qconvert.quantize(tall, "out", method="rtn", rank=2, device="cpu")


def test_chunks_on_the_triton_kernels(triton_kernels, monkeypatch, chunk_rows):
    monkeypatch.setattr("qconvert.execution.device.kernels_for", lambda _: triton_kernels)
    save_file({"w.weight": torch.randn(20, 64)}, "m.safetensors")
    for scheme in ("nf4", "int4:tensor"):
        report = qconvert.quantize("m.safetensors", scheme=scheme, max_memory="40kB")
        assert chunk_rows.pop() < 20 and qconvert.verify(report.path, "m.safetensors").ok


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_cuda
@pytest.mark.parametrize("options", [{}, {"scheme": "int8-global"}, {"layout": "awq"}], ids=str)
def test_on_a_gpu_the_limit_is_honoured(options):
    save_file({f"{name}.weight": torch.randn(8192, 4096).bfloat16() for name in "ab"}, "m.safetensors")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    report = qconvert.quantize("m.safetensors", max_memory="60MB", **options)
    assert torch.cuda.max_memory_allocated() - before < 60e6
    assert qconvert.verify(report.path, "m.safetensors").ok


@needs_cuda
def test_on_a_gpu_running_out_of_memory_is_survived():
    save_file({f"{name}.weight": torch.randn(16384, 4096).bfloat16() for name in "abc"}, "m.safetensors")
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 300e6
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        report = qconvert.quantize("m.safetensors")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert any("Memory ran out" in note for note in report.notes)
    assert qconvert.verify(report.path, "m.safetensors").ok
