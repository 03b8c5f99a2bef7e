"""GPTQ on 8B-wide blocks, beside llm-compressor.

A block's time is the difference between a deeper model's and a shallower one's, which leaves out all set-up.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.table import print_table, verdict

WINDOWS, LENGTH, WORDS = 128, 2048, 50_000
DEPTHS = 2, 4
PEER = "llm-compressor GPTQ"
# The recipe, and the bar on the speed.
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
    (scratch / "text.txt").write_text(" ".join(random.Random(0).choices(words, k=WINDOWS * LENGTH)))
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for depth in DEPTHS:
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=words[0]).save_pretrained(scratch / str(depth))


def _convert(name: str, scratch: Path, depth: int, windows: int) -> None:
    folder, text = scratch / str(depth), scratch / "text.txt"
    if name == PEER:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from benchmarks.calibration_peers import llmcompressor

        tokens = torch.tensor(AutoTokenizer.from_pretrained(folder)(text.read_text()).input_ids).view(-1, LENGTH)
        llmcompressor(AutoModelForCausalLM.from_pretrained(folder), folder, tokens[:windows], "gptq")
    else:
        import qconvert

        settings, drift, _ = RUNS[name]
        table = f"[calibration]\nwindows = {windows}\nlength = {LENGTH}\nsampled = 0\ndrift = {drift}"
        (recipe := scratch / "recipe.toml").write_text(f"{settings}\n{table}")
        report = qconvert.quantize(
            folder, scratch / "out", method="gptq", calibration=text, recipe=recipe, overwrite=True
        )
        print(*report.notes, sep="\n", file=sys.stderr)


def _contestant(name: str, scratch: Path) -> None:
    """A short run first takes the imports and the compiling."""
    import gc

    import torch

    _convert(name, scratch, DEPTHS[0], 8)
    figures = []
    for depth in DEPTHS:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        _convert(name, scratch, depth, WINDOWS)
        torch.cuda.synchronize()
        figures.append((time.perf_counter() - start, torch.cuda.max_memory_allocated() / 1e9))
    (scratch / "figures.json").write_text(json.dumps(figures))


def _rows(scratch: Path) -> Iterator[tuple[str, ...]]:
    theirs = 0.0
    for name in (PEER, *RUNS):
        subprocess.run([sys.executable, "-m", __name__, name, scratch], check=True, stdout=sys.stderr)
        (short, less), (long, more) = json.loads((scratch / "figures.json").read_text())
        each = (long - short) / (DEPTHS[1] - DEPTHS[0])
        theirs, bar = theirs or each, RUNS[name][2] if name in RUNS else 0
        judged = (f"{theirs / each:.2f}x", f"{bar}x", verdict(theirs / each >= bar)) if bar else ("", "", "")
        yield name, f"{each:.2f}", f"{short:.1f} / {long:.1f}", f"{less:.2f} / {more:.2f}", *judged


def run(scratch: Path) -> None:
    for depth in DEPTHS:
        subprocess.run([sys.executable, "-m", "benchmarks.synthetic", scratch / str(depth), str(depth)], check=True)
    _write_text(scratch)
    both = " / ".join(map(str, DEPTHS))
    print_table(
        f"Calibration on {WINDOWS} windows of {LENGTH} tokens",
        ("Run", "A block, s", f"{both} blocks, s", f"Peak GPU, {both} blocks, GB", "Speed", "Bar", ""),
        _rows(scratch),
    )


if __name__ == "__main__":
    _contestant(sys.argv[1], Path(sys.argv[2]))
