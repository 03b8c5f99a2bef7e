"""A GGUF conversion on the CPU, compared with llama.cpp's convert script followed by llama-quantize.

tests/runtimes/programs.py says where llama.cpp is found. Use a build whose ggml is compiled for this CPU, because a
generic build's quantizers are slower.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.conversion import CPU_HEADINGS, QCONVERT, Usage, cpu_row, measure, measure_program
from benchmarks.table import print_table
from qconvert.checkpoint.source import locate
from tests.runtimes.programs import llama_cpp, llama_cpp_source

SMALL, WIDE = "HuggingFaceTB/SmolLM2-135M", "wide"


def write_wide_model(folder: str) -> None:
    """Four random layers as wide as Llama-3.2-1B's. K-quants do not fit most of the small model's widths."""
    import torch
    import transformers

    torch.manual_seed(0)
    widths = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.AutoConfig.from_pretrained(SMALL, num_hidden_layers=4, **widths)
    model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    for file in locate(SMALL).glob("*token*.json"):
        shutil.copy(file, folder)


def _llama_cpp(source: Path, scheme: str, threads: int, scratch: Path) -> tuple[Usage, Usage, Usage]:
    """The usage of both steps together, and of each."""
    floats, output = scratch / "floats.gguf", scratch / "peer.gguf"
    script = measure(llama_cpp_source() / "convert_hf_to_gguf.py", source, "--outfile", floats)
    quantize = measure_program(llama_cpp("llama-quantize"), floats, output, scheme, threads)
    floats.unlink()
    output.unlink()
    seconds, cpu_seconds = script.seconds + quantize.seconds, script.cpu_seconds + quantize.cpu_seconds
    return Usage(seconds, max(script.ram, quantize.ram), 0, cpu_seconds), script, quantize


def _ours(source: Path, scheme: str, scratch: Path) -> Usage:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        command = "quantize", source, "-s", scheme, "-o", Path(folder, "ours.gguf"), "--device", "cpu"
        return measure(*QCONVERT, *command, NUMBA_CACHE_DIR=str(scratch / "numba"))


def _rows(model: str, scheme: str, threads: int, runs: int) -> Iterator[tuple[str, ...]]:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        source = scratch / WIDE if model == WIDE else locate(model)
        if model == WIDE:
            measure("-c", "import sys, benchmarks.gguf_speed as this; this.write_wide_model(sys.argv[1])", source)
        peer, script, quantize = sorted(_llama_cpp(source, scheme, threads, scratch) for _ in range(runs))[runs // 2]
        yield cpu_row("llama.cpp, both steps", peer, peer)
        for name, step in (("convert_hf_to_gguf.py", script), ("llama-quantize", quantize)):
            yield *cpu_row(name, step, peer)[:4], "", ""
        yield cpu_row("qconvert, first run", _ours(source, scheme, scratch), peer)
        yield cpu_row("qconvert", sorted(_ours(source, scheme, scratch) for _ in range(runs))[runs // 2], peer)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gguf_speed", description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMALL, WIDE], help=f"'{WIDE}' is a synthetic model")
    parser.add_argument("--scheme", default="Q4_K_M")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many runs")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    for model in options.models:
        rows = _rows(model, options.scheme, options.threads, options.runs)
        print_table(f"{model} as {options.scheme}, on {options.threads} threads", CPU_HEADINGS, rows)


if __name__ == "__main__":
    main()
