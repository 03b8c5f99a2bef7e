"""End-to-end conversions compared with other libraries. Each runs in its own process, and includes startup time.

This process never imports torch, because a child's peak RSS starts from its parent's.
"""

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
CONVERT, VERIFY, FOR_VLLM = "qconvert", "qconvert verify", "qconvert --layout compressed-tensors"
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


def _our_runs(bench: _Bench, source: Path, environment: dict[str, str]) -> dict[str, Usage]:
    """Medians of three runs, so the one that compiles new kernels does not count."""
    results = {CONVERT: bench.ours(source, runs=3, **environment)}
    results[VERIFY] = sorted(measure(*QCONVERT, "verify", bench.output, source, **environment) for _ in range(3))[1]
    return results | {FOR_VLLM: bench.ours(source, "--layout", "compressed-tensors", runs=3, **environment)}


def _target(name: str, value: float, limit: float, unit: str = "x", at_least: bool = False) -> tuple[str, ...]:
    return name, f"{value:.2f}{unit}", f"{limit}{unit}", verdict(value >= limit if at_least else value <= limit)


def run_on_gpu(scratch: Path) -> None:
    bench, large, small, moe = _Bench(scratch, "cuda:0"), scratch / "8b", scratch / "3-layers", scratch / "moe"
    bytecode = os.environ.get("PYTHONPYCACHEPREFIX") or str(scratch / "bytecode")
    compiled = {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    cached = compiled | {"TRITON_CACHE_DIR": str(scratch / "triton")}
    for arguments in ((large, 32), (small, 3), (moe, 12, "moe")):
        measure("-m", "benchmarks.synthetic", *arguments, **compiled)
    # A warm-up run of each library compiles its imports to bytecode.
    bench.ours(small, runs=1, **compiled)
    for name in PEERS:
        bench.peer(name, small, **compiled)

    dense = {title: bench.peer(name, large, **compiled) for name, title in PEERS.items()}
    fastest_peer = min(dense.values())
    empty_caches = [compiled | {"TRITON_CACHE_DIR": str(scratch / name)} for name in ("empty-1", "empty-2")]
    first = sorted(bench.ours(large, runs=1, **environment) for environment in (*empty_caches, cached))[1]
    dense |= {"qconvert, first run": first, **_our_runs(bench, large, cached)}
    three_layers = dense["qconvert, 3 of 32 layers"] = bench.ours(small, runs=1, **cached)
    gguf = dense["qconvert -s Q4_K_M"] = bench.ours(large, "-s", "Q4_K_M", runs=3, **cached)
    print_table("Llama-3.1-8B's shapes, 16.06 GB", HEADINGS, (usage.row(name) for name, usage in dense.items()))
    experts = {PEERS["llmcompressor"]: bench.peer("llmcompressor", moe, **compiled), **_our_runs(bench, moe, cached)}
    print_table("12 layers of Qwen3-30B-A3B, 16.2 GB", HEADINGS, (usage.row(name) for name, usage in experts.items()))

    ours = dense[CONVERT]
    targets = [
        _target("Speedup over the faster peer", fastest_peer.seconds / ours.seconds, 2.5, at_least=True),
        _target("Peak RSS", ours.ram, 2.5, " GB"),
        _target("Peak GPU", ours.gpu, 3, " GB"),
        _target("Verify time / conversion time", dense[VERIFY].seconds / ours.seconds, 1),
        _target(
            "Peak memory, 32 layers / 3 layers", max(ours.ram / three_layers.ram, ours.gpu / three_layers.gpu), 1.2
        ),
        _target("First run / later run", first.seconds / ours.seconds, 1.5),
        _target("GGUF time / default time", gguf.seconds / ours.seconds, 2),
        *(
            _target(f"MoE / dense: {run}", experts[run].seconds / dense[run].seconds, 1.5)
            for run in (CONVERT, VERIFY, FOR_VLLM)
        ),
    ]
    print_table("Targets", ("", "Measured", "Target", ""), targets)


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
