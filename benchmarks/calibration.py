"""GPTQ on transformer blocks of an 8B model, compared with llm-compressor, and on a block of Qwen3-30B-A3B.

The time per block comes from the difference between a deeper and a shallower model, which excludes setup time.
`python -m benchmarks.calibration FOLDER` measures only the memory limit, trellis codes and the experts.
"""

import gc
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks.table import print_table, verdict

SEQUENCES, LENGTH, WORDS = 128, 2048, 50_000
DEPTHS = 2, 4
PEER = "llm-compressor GPTQ"
# Label -> (recipe, drift, target speedup).
RUNS = {
    "qconvert, plain GPTQ": ('scheme = "int4"\nlayout = "compressed-tensors"\nbalance = false', 0, 1.5),
    "qconvert, with balance, Hadamard and drift": ("hadamard = true", 0.5, 1.0),
}
LIMIT, MAX_SLOWDOWN = 7 * 10**9, 1.5
MAX_TRELLIS_SECONDS = 30
MOE_LENGTH = 512
"""The experts are measured with qconvert's default length, because routing the tokens takes most of the time."""


def _write_text(scratch: Path, folders: list[Path]) -> None:
    """Random words, and a tokenizer that has a token for each."""
    import random

    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [f"w{number}" for number in range(WORDS)]
    (scratch / "text.txt").write_text(" ".join(random.Random(0).choices(words, k=SEQUENCES * LENGTH)))
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for folder in folders:
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=words[0]).save_pretrained(folder)


def _quantize(
    folder: Path, settings: str, drift: float, sequences: int, length: int, limit: int | None = None
) -> list[str]:
    """Run GPTQ, and return the checksums of the output's tensors."""
    import qconvert

    table = f"[calibration]\nwindows = {sequences}\nlength = {length}\nsampled = 0\ndrift = {drift}"
    (recipe := folder.parent / "recipe.toml").write_text(f"{settings}\n{table}")
    report = qconvert.quantize(
        folder, folder.parent / "out", method="gptq", calibration=folder.parent / "text.txt", recipe=recipe,
        max_memory=limit, overwrite=True,
    )  # fmt: skip
    print(*report.notes, sep="\n", file=sys.stderr)
    return re.findall(r'"checksum": *"(.*?)"', (report.path / "qconvert.json").read_text())


class _Measured(NamedTuple):
    seconds: float
    allocated_gb: float
    reserved_gb: float
    result: object


def _measure(work: Callable[[], object]) -> _Measured:
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start, result = time.perf_counter(), work()
    torch.cuda.synchronize()
    peaks = torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9
    return _Measured(time.perf_counter() - start, *peaks, result)


def _convert(name: str, scratch: Path, depth: int, sequences: int) -> None:
    folder, text = scratch / str(depth), scratch / "text.txt"
    if name == PEER:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from benchmarks.calibration_peers import llmcompressor

        tokens = torch.tensor(AutoTokenizer.from_pretrained(folder)(text.read_text()).input_ids).view(-1, LENGTH)
        llmcompressor(AutoModelForCausalLM.from_pretrained(folder), folder, tokens[:sequences], "gptq")
    else:
        _quantize(folder, *RUNS[name][:2], sequences, LENGTH)


def _worker(name: str, scratch: Path) -> None:
    """Measure one library in this process, after a short warm-up run for imports and compilation."""
    _convert(name, scratch, DEPTHS[0], 8)
    measurements = [_measure(partial(_convert, name, scratch, depth, SEQUENCES))[:2] for depth in DEPTHS]
    (scratch / "measurements.json").write_text(json.dumps(measurements))


def _rows(scratch: Path) -> Iterator[tuple[str, ...]]:
    peer_per_block = 0.0
    for name in (PEER, *RUNS):
        subprocess.run([sys.executable, "-m", __name__, name, scratch], check=True, stdout=sys.stderr)
        (shallow_time, shallow_gb), (deep_time, deep_gb) = json.loads((scratch / "measurements.json").read_text())
        per_block = (deep_time - shallow_time) / (DEPTHS[1] - DEPTHS[0])
        peer_per_block, target = peer_per_block or per_block, RUNS[name][2] if name in RUNS else 0
        comparison = (
            (f"{peer_per_block / per_block:.2f}x", f"{target}x", verdict(peer_per_block / per_block >= target))
            if target
            else ("", "", "")
        )
        yield (
            name,
            f"{per_block:.2f}",
            f"{shallow_time:.1f} / {deep_time:.1f}",
            f"{shallow_gb:.2f} / {deep_gb:.2f}",
            *comparison,
        )


def _limit_rows(folder: Path) -> Iterator[tuple[str, ...]]:
    """The first run under the limit also pins the host memory, which later blocks and runs reuse."""
    quantize = partial(_quantize, folder, "hadamard = true", 0.5)
    quantize(8, LENGTH)
    unlimited = None
    for name, limit in (("None", None), (f"{LIMIT / 1e9:g} GB, first run", LIMIT), (f"{LIMIT / 1e9:g} GB", LIMIT)):
        found = _measure(partial(quantize, SEQUENCES, LENGTH, limit))
        unlimited = unlimited or found
        slowdown, same = found.seconds / unlimited.seconds, found.result == unlimited.result
        met = verdict(same and slowdown <= MAX_SLOWDOWN and found.reserved_gb * 1e9 <= limit) if limit else ""
        yield name, *(f"{value:.2f}" for value in found[:3]), f"{slowdown:.2f}x", "yes" if same else "NO", met


def _trellis_rows(folder: Path) -> Iterator[tuple[str, ...]]:
    """The time includes the setup, which does not grow with the number of blocks."""
    for scheme in ("trellis2", "trellis3", "trellis4"):
        found = _measure(partial(_quantize, folder, f'scheme = "{scheme}"', 0.5, SEQUENCES, LENGTH))
        per_block = found.seconds / DEPTHS[0]
        yield scheme, f"{per_block:.1f}", f"{found.allocated_gb:.2f}", verdict(per_block <= MAX_TRELLIS_SECONDS)


def _expert_rows(folder: Path) -> Iterator[tuple[str, ...]]:
    import torch

    from qconvert.convert.calibrated import _Calibrator
    from qconvert.methods import batching

    convert, solving = _Calibrator.convert, []

    def timed(*arguments: Any) -> object:
        torch.cuda.synchronize()
        start, results = time.perf_counter(), convert(*arguments)
        solving.append(time.perf_counter() - start)
        return results

    quantize, batched = partial(_quantize, folder, "hadamard = true", 0.5), None
    _quantize(folder, 'hadamard = true\nskip = ["*.experts.??.*", "*.experts.???.*"]', 0.5, 4, MOE_LENGTH)
    for name, experts in (("Batched", batching._MAX_EXPERTS), ("One by one", 1)):
        solving.clear()
        with patch.object(batching, "_MAX_EXPERTS", experts), patch.object(_Calibrator, "convert", timed):
            found = _measure(partial(quantize, SEQUENCES, MOE_LENGTH))
        batched = batched or found
        same = "yes" if found.result == batched.result else "no"
        yield name, f"{found.seconds:.2f}", f"{sum(solving):.2f}", f"{found.allocated_gb:.2f}", same


def _memory_and_experts(scratch: Path) -> None:
    from benchmarks import synthetic

    synthetic.write(dense := scratch / "dense", DEPTHS[0])
    _write_text(scratch, [dense])
    print_table(
        f"GPTQ with drift correction on {DEPTHS[0]} blocks, {SEQUENCES} sequences of {LENGTH} tokens",
        ("--max-memory", "Time, s", "Peak allocated, GB", "Peak reserved, GB", "Slowdown", "Same bytes", ""),
        _limit_rows(dense),
    )
    print_table("Trellis codes with GPTQ", ("Scheme", "Per block, s", "Peak allocated, GB", ""), _trellis_rows(dense))
    synthetic.write(moe := scratch / "moe", 1, moe=True)
    _write_text(scratch, [moe])
    print_table(
        f"GPTQ on one block of Qwen3-30B-A3B, {SEQUENCES} sequences of {MOE_LENGTH} tokens",
        ("Experts", "Time, s", "Quantizing and writing, s", "Peak allocated, GB", "Same bytes"),
        _expert_rows(moe),
    )


def run(scratch: Path) -> None:
    for depth in DEPTHS:
        subprocess.run([sys.executable, "-m", "benchmarks.synthetic", scratch / str(depth), str(depth)], check=True)
    _write_text(scratch, [scratch / str(depth) for depth in DEPTHS])
    both = " / ".join(map(str, DEPTHS))
    print_table(
        f"Calibration on {SEQUENCES} sequences of {LENGTH} tokens",
        ("Run", "Per block, s", f"{both} blocks, s", f"Peak GPU, {both} blocks, GB", "Speedup", "Target", ""),
        _rows(scratch),
    )
    subprocess.run([sys.executable, "-m", __name__, scratch], check=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        _memory_and_experts(Path(sys.argv[1]))
    else:
        _worker(sys.argv[1], Path(sys.argv[2]))
