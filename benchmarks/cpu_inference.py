"""Matmul latency on one CPU thread, and the tutorial's generation speed, compared with bf16."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import qconvert
from benchmarks.inference import Layer, quantized_layer
from benchmarks.table import print_table

SIZE = 4096
BATCH_SIZES = 1, 16, 128
WEIGHTS = 4
ROUNDS = 5
NEW_TOKENS = 32


def _torch_int4(matrix: Tensor) -> Layer:
    groups = matrix.view(SIZE, -1, 64)
    scale = groups.abs().amax(dim=2) / 7
    packed = torch._convert_weight_to_int4pack_for_cpu(((groups / scale[..., None]).round() + 8).int().flatten(1), 1)
    scales_and_shifts = torch.stack([scale.T, torch.zeros_like(scale.T)], dim=2).contiguous()
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, 64, scales_and_shifts)


def _torch_int8(matrix: Tensor) -> Layer:
    scale = matrix.abs().amax(dim=1) / 126
    codes = (matrix / scale[:, None]).round().to(torch.int8)
    return lambda x: torch._weight_int8pack_mm(x, codes, scale)


IMPLEMENTATIONS: dict[str, Callable[[Tensor], Layer]] = {
    "bf16": lambda matrix: partial(torch.nn.functional.linear, weight=matrix),
    "torch's int4 kernel": _torch_int4,
    "torch's int8 kernel": _torch_int8,
    "nf4, column scales": partial(quantized_layer, "nf4", column_scale=True),
    **{name: partial(quantized_layer, name) for name in ("int4", "int8-row", "int3", "int6", "mxfp4", "fp8")},
}


def _median_seconds(calls: Mapping[str, Callable[[], object]], clock: Callable[[], float]) -> dict[str, float]:
    """The calls take turns, so that all of them see the same load. The first round is a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS + 1):
        for name, call in calls.items():
            started = clock()
            call()
            times[name].append(clock() - started)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def _run_all(layers: list[Layer], x: Tensor) -> list[Tensor]:
    return [layer(x) for layer in layers]


def _matmul_rows() -> Iterator[tuple[str, ...]]:
    matrices = [(torch.randn(SIZE, SIZE) * 0.02).bfloat16() for _ in range(WEIGHTS)]
    layers = {name: list(map(build, matrices)) for name, build in IMPLEMENTATIONS.items()}
    columns = []
    for tokens in BATCH_SIZES:
        x = torch.randn(tokens, SIZE).bfloat16()
        exact = x @ matrices[0].T
        for name, (layer, *_) in layers.items():
            if not (layer(x) - exact).norm() < 0.3 * exact.norm():
                raise RuntimeError(f"{name} gives a wrong result at batch size {tokens}")
        columns.append(_median_seconds({name: partial(_run_all, layers[name], x) for name in layers}, time.thread_time))
    for name in layers:
        yield name, *(f"{1000 * each[name] / WEIGHTS:.1f} ({each['bf16'] / each[name]:.1f}x)" for each in columns)


def _generation_rows(model: str, clock: Callable[[], float]) -> Iterator[tuple[str, ...]]:
    import transformers

    with tempfile.TemporaryDirectory() as scratch:
        qconvert.quantize(model, output := Path(scratch, "quantized"), device="cpu")
        original: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        prompt = transformers.AutoTokenizer.from_pretrained(model)("Monday, Tuesday, Wednesday,", return_tensors="pt")
        options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
        models = {"bf16": original, "qconvert's defaults": qconvert.from_pretrained(output)}
        seconds = _median_seconds({name: partial(m.generate, **prompt, **options) for name, m in models.items()}, clock)
    for name, each in seconds.items():
        yield name, f"{NEW_TOKENS / each:.1f}", f"{seconds['bf16'] / each:.2f}x"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu_inference", description=__doc__)
    parser.add_argument("--only", choices=["matmul", "generation"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.only != "matmul":
        threads = torch.get_num_threads()
        rows = _generation_rows(options.model, time.thread_time if threads == 1 else time.perf_counter)
        print_table(f"Generation with {options.model}, threads: {threads}", ("", "Tokens/s", "Speed"), rows)
    if options.only != "generation":
        torch.set_num_threads(1)
        title = f"Matmul latency in ms, and speed against bf16: {SIZE} x {SIZE} weight, one thread"
        print_table(title, ("Batch size", *map(str, BATCH_SIZES)), _matmul_rows())


if __name__ == "__main__":
    main()
