"""GPTQ on transformer blocks of an 8B model, compared with llm-compressor.

The time per block comes from the difference between a deeper and a shallower model, which excludes setup time.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.table import print_table, verdict

SEQUENCES, LENGTH, WORDS = 128, 2048, 50_000
DEPTHS = 2, 4
PEER = "llm-compressor GPTQ"
# Label -> (recipe, drift, target speedup).
RUNS = {
    "qconvert, plain GPTQ": ('scheme = "int4"\nlayout = "compressed-tensors"\nbalance = false', 0, 1.5),
    "qconvert, with balance, Hadamard and drift": ("hadamard = true", 0.5, 1.0),
}


def _write_text(scratch: Path) -> None:
    """Random words, and a tokenizer that has a token for each."""
    import random

    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [f"w{number}" for number in range(WORDS)]
    (scratch / "text.txt").write_text(" ".join(random.Random(0).choices(words, k=SEQUENCES * LENGTH)))
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for depth in DEPTHS:
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=words[0]).save_pretrained(scratch / str(depth))


def _convert(name: str, scratch: Path, depth: int, sequences: int) -> None:
    folder, text = scratch / str(depth), scratch / "text.txt"
    if name == PEER:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from benchmarks.calibration_peers import llmcompressor

        tokens = torch.tensor(AutoTokenizer.from_pretrained(folder)(text.read_text()).input_ids).view(-1, LENGTH)
        llmcompressor(AutoModelForCausalLM.from_pretrained(folder), folder, tokens[:sequences], "gptq")
    else:
        import qconvert

        settings, drift, _ = RUNS[name]
        table = f"[calibration]\nwindows = {sequences}\nlength = {LENGTH}\nsampled = 0\ndrift = {drift}"
        (recipe := scratch / "recipe.toml").write_text(f"{settings}\n{table}")
        report = qconvert.quantize(
            folder, scratch / "out", method="gptq", calibration=text, recipe=recipe, overwrite=True
        )
        print(*report.notes, sep="\n", file=sys.stderr)


def _worker(name: str, scratch: Path) -> None:
    """Measure one library in this process, after a short warm-up run for imports and compilation."""
    import gc

    import torch

    _convert(name, scratch, DEPTHS[0], 8)
    measurements = []
    for depth in DEPTHS:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        _convert(name, scratch, depth, SEQUENCES)
        torch.cuda.synchronize()
        measurements.append((time.perf_counter() - start, torch.cuda.max_memory_allocated() / 1e9))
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


def run(scratch: Path) -> None:
    for depth in DEPTHS:
        subprocess.run([sys.executable, "-m", "benchmarks.synthetic", scratch / str(depth), str(depth)], check=True)
    _write_text(scratch)
    both = " / ".join(map(str, DEPTHS))
    print_table(
        f"Calibration on {SEQUENCES} sequences of {LENGTH} tokens",
        ("Run", "Per block, s", f"{both} blocks, s", f"Peak GPU, {both} blocks, GB", "Speedup", "Target", ""),
        _rows(scratch),
    )


if __name__ == "__main__":
    _worker(sys.argv[1], Path(sys.argv[2]))
