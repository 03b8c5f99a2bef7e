"""End-to-end conversions compared with other libraries. Each runs in its own process, and includes startup time.

This process never imports torch, because a child's peak RSS starts from its parent's.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.table import print_table, verdict
from qconvert.checkpoint.source import locate

QCONVERT = ("-m", "qconvert_cli")
PEERS = {"bitsandbytes": "transformers + bitsandbytes NF4", "llmcompressor": "llm-compressor model_free_ptq W4A16"}
HEADINGS = ("Run", "Wall, s", "Peak RSS, GB", "Peak GPU, GB")
CPU_HEADINGS = ("Run", "Wall, s", "CPU time, s", "Peak RSS, GB", "Speed, by wall time", "Speed, by CPU time")


@dataclass(frozen=True, order=True)
class Usage:
    seconds: float
    ram: float
    gpu: float
    cpu_seconds: float

    def row(self, name: str) -> tuple[str, ...]:
        return name, f"{self.seconds:.1f}", f"{self.ram:.2f}", f"{self.gpu:.2f}"


@contextmanager
def _gpu_memory() -> Iterator[list[float]]:
    """Sample the total memory in use on GPU 0, in GB, including the CUDA context."""
    samples = [0.0]
    if not shutil.which("nvidia-smi"):
        yield samples
        return
    query = ["nvidia-smi", "-i", "0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-lms", "100"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as monitor:
        try:
            yield samples
        finally:
            monitor.terminate()
            samples += [int(line) * 2**20 / 1e9 for line in monitor.communicate()[0].split() if line.isdigit()]


def measure(*arguments: object, **environment: str) -> Usage:
    return measure_program(sys.executable, *arguments, **environment)


def measure_program(*arguments: object, **environment: str) -> Usage:
    os.sync()  # so that this run does not wait for an earlier run's writes
    command = list(map(str, arguments))
    with tempfile.TemporaryFile("w+") as log, _gpu_memory() as samples:
        started = time.perf_counter()
        child = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        _, status, resources = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()[-3000:]}")
    return Usage(seconds, resources.ru_maxrss * 1024 / 1e9, max(samples), resources.ru_utime + resources.ru_stime)


class _Bench:
    def __init__(self, scratch: Path, device: str) -> None:
        self.output, self._device = scratch / "output", device

    def ours(self, source: Path, *flags: str, runs: int = 1, **environment: str) -> Usage:
        """Run `qconvert quantize` `runs` times, and return the median."""
        usages = []
        for _ in range(runs):
            shutil.rmtree(self.output, ignore_errors=True)
            command = ("quantize", source, "-o", self.output, "--device", self._device, *flags)
            usages.append(measure(*QCONVERT, *command, **environment))
        return sorted(usages)[runs // 2]

    def peer(self, name: str, source: Path, **environment: str) -> Usage:
        shutil.rmtree(self.output, ignore_errors=True)
        return measure("-m", "benchmarks.peers", name, source, self.output, self._device, **environment)


def _torch_has_bytecode() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and Path(spec.origin).with_name("__pycache__").is_dir())


def run_on_gpu(scratch: Path) -> None:
    bench, large, small = _Bench(scratch, "cuda:0"), scratch / "8b", scratch / "3-layers"
    bytecode = os.environ.get("PYTHONPYCACHEPREFIX") or str(scratch / "bytecode")
    compiled = {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    cached = compiled | {"TRITON_CACHE_DIR": str(scratch / "triton")}
    for folder, layers in ((large, 32), (small, 3)):
        measure("-m", "benchmarks.synthetic", folder, layers)
    # A warm-up run of each library fills the page cache and compiles its imports to bytecode.
    bench.ours(small, runs=1, **compiled)
    for name in PEERS:
        bench.peer(name, small, **compiled)

    results = {"qconvert, cold kernel cache": bench.ours(large, runs=1, **cached)}
    ours = results["qconvert"] = bench.ours(large, runs=3, **cached)
    verify_runs = sorted(measure(*QCONVERT, "verify", bench.output, large, **cached) for _ in range(3))
    verify = results["qconvert verify"] = verify_runs[1]
    three_layers = results["qconvert, 3 of 32 layers"] = bench.ours(small, runs=1, **cached)
    bench.ours(small, "-s", "Q4_K_M", **cached)  # compiles the kernels
    gguf = results["qconvert -s Q4_K_M"] = bench.ours(large, "-s", "Q4_K_M", runs=3, **cached)
    peers = {title: bench.peer(name, large, **compiled) for name, title in PEERS.items()}
    print_table(
        "End-to-end conversion: Llama-3.1-8B's shapes, 16.06 GB, default options",
        HEADINGS,
        (usage.row(name) for name, usage in (peers | results).items()),
    )

    speed = min(peers.values()).seconds / ours.seconds
    growth = max(ours.ram / three_layers.ram, ours.gpu / three_layers.gpu)
    gguf_ratio = gguf.seconds / ours.seconds
    targets = [
        ("Speedup over the faster peer", f"{speed:.2f}x", "2.5x", verdict(speed >= 2.5)),
        ("Peak RSS", f"{ours.ram:.2f} GB", "2.5 GB", verdict(ours.ram <= 2.5)),
        ("Peak GPU", f"{ours.gpu:.2f} GB", "3 GB", verdict(ours.gpu <= 3)),
        ("Verify time / conversion time", f"{verify.seconds / ours.seconds:.2f}x", "1x", verdict(verify <= ours)),
        ("Peak memory, 32 layers / 3 layers", f"{growth:.2f}x", "1.2x", verdict(growth <= 1.2)),
        ("GGUF time / default time", f"{gguf_ratio:.2f}x", "2x", verdict(gguf_ratio <= 2)),
    ]
    print_table("Targets", ("", "Measured", "Target", ""), targets)

    if not _torch_has_bytecode():
        no_bytecode = cached | {"PYTHONPYCACHEPREFIX": "", "PYTHONDONTWRITEBYTECODE": "1"}
        runs = {title: bench.peer(name, large, **no_bytecode) for name, title in PEERS.items()}
        runs["qconvert"] = bench.ours(large, runs=1, **no_bytecode)
        rows = (usage.row(name) for name, usage in runs.items())
        print_table("Without cached bytecode, as installed on this machine", HEADINGS, rows)


def cpu_row(name: str, usage: Usage, peer: Usage) -> tuple[str, ...]:
    speeds = peer.seconds / usage.seconds, peer.cpu_seconds / usage.cpu_seconds
    return name, f"{usage.seconds:.1f}", f"{usage.cpu_seconds:.1f}", f"{usage.ram:.2f}", *(f"{s:.2f}x" for s in speeds)


def run_on_cpu(scratch: Path, model: str) -> None:
    bench, source, cache = _Bench(scratch, "cpu"), locate(model), {"NUMBA_CACHE_DIR": str(scratch / "numba")}
    peer = sorted(bench.peer("bitsandbytes", source) for _ in range(3))[1]
    results = {
        PEERS["bitsandbytes"]: peer,
        "qconvert, first run": bench.ours(source, runs=1, **cache),
        "qconvert": bench.ours(source, runs=3, **cache),
        "qconvert --method rtn": bench.ours(source, "--method", "rtn", runs=3, **cache),
    }
    rows = (cpu_row(name, usage, peer) for name, usage in results.items())
    print_table(f"On {os.cpu_count()} CPU cores: {model}", CPU_HEADINGS, rows)
