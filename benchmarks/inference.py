"""Matmul latency on one GPU, compared with cuBLAS, bitsandbytes, tinygemm, GemLite, and vLLM's Marlin and Machete."""

import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import vllm_kernels
from benchmarks.table import print_table, verdict
from benchmarks.vllm_kernels import GROUP, quantize_int4
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.quantize import kernels_for
from qconvert.layouts.native import NATIVE
from qconvert.methods.quantize_matrix import quantize_matrix
from qconvert.nn.operators import Operators
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import QuantSpec, Shape2

SHAPES = (14336, 4096), (4096, 4096)
BATCH_SIZES = 1, 16, 128, 512, 4096
ROUNDS = 45
TRELLIS_SCHEMES = "trellis2", "trellis3", "trellis4"
Layer = Callable[[Tensor], Tensor]


def graph_timer(layers: Sequence[Layer], x: Tensor) -> Callable[[], float]:
    """Return a function that times one call in a CUDA graph, in us. Layers alternate to keep weights out of L2."""
    calls = list(layers) * (1 if len(x) > 1000 else 4)
    for layer in layers:
        layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in calls:
            layer(x)

    def replay() -> float:
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / len(calls)

    return replay


def microseconds(implementations: Mapping[str, Sequence[Layer]], x: Tensor) -> dict[str, float]:
    """Median latencies. The order is shuffled each round, because a GPU throttles for a while after heavy work."""
    timers = {name: graph_timer(layers, x) for name, layers in implementations.items()}
    times: dict[str, list[float]] = {name: [] for name in timers}
    for seed in range(ROUNDS):
        for name in random.Random(seed).sample(list(timers), len(timers)):
            times[name].append(timers[name]())
    return {name: statistics.median(samples) for name, samples in times.items()}


def quantized_parts(scheme: str, matrix: Tensor, **options: Any) -> tuple[Operators, Parts]:
    qspec = QuantSpec(parse_scheme(scheme), (len(matrix), matrix.shape[1]), **options)
    kernels = kernels_for(matrix.device)
    return Operators(qspec), Parts(**NATIVE.write(quantize_matrix(matrix, qspec, "rtn", kernels), kernels))


def quantized_layer(scheme: str, matrix: Tensor, **options: Any) -> Layer:
    operators, parts = quantized_parts(scheme, matrix, **options)
    return partial(operators.linear, parts=parts, bias=None)


def _bitsandbytes(matrix: Tensor) -> Layer:
    """Without double quantization, which is faster."""
    import bitsandbytes as bnb

    packed, state = bnb.functional.quantize_4bit(matrix, blocksize=64, quant_type="nf4")
    return lambda x: bnb.matmul_4bit(x, packed.t(), quant_state=state)


def _tinygemm(matrix: Tensor) -> Layer:
    codes, scale = quantize_int4(matrix)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    scales_and_shifts = torch.stack([scale.T, torch.zeros_like(scale.T)], dim=2).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, scales_and_shifts)


def _gemlite(matrix: Tensor) -> Layer:
    from gemlite import DType, GemLiteLinear

    codes, scale = quantize_int4(matrix)
    layer: Any = GemLiteLinear(4, GROUP, matrix.shape[1], len(matrix), input_dtype=DType.BF16, output_dtype=DType.BF16)
    layer.pack(codes, scale, torch.full_like(scale, 8))
    return lambda x: layer(x)


IMPLEMENTATIONS: dict[str, Callable[[Tensor], Layer]] = {
    "bf16 cuBLAS": lambda matrix: partial(torch.nn.functional.linear, weight=matrix),
    "bitsandbytes NF4": _bitsandbytes,
    "tinygemm int4": _tinygemm,
    "GemLite int4": _gemlite,
    **({"Marlin int4": vllm_kernels.marlin, "Machete int4": vllm_kernels.machete} if vllm_kernels.INSTALLED else {}),
    "int4:128": partial(quantized_layer, f"int4:{GROUP}"),
    "nf4": partial(quantized_layer, "nf4"),
    "nf4, column scales": partial(quantized_layer, "nf4", column_scale=True),
    "nf4, column scales, Hadamard": partial(quantized_layer, "nf4", column_scale=True, hadamard=64),
    "nf4, column scales, rank 32": partial(quantized_layer, "nf4", column_scale=True, rank=32),
    "nf4, fp8 activations": partial(quantized_layer, "nf4", activations="fp8"),
    **{name: partial(quantized_layer, name) for name in ("int2", "int3", "int5", "int6", "int7")},
    **{name: partial(quantized_layer, name, column_scale=True, hadamard=64) for name in TRELLIS_SCHEMES},
    "int8-row": partial(quantized_layer, "int8-row"),
    "int8-row, int8 activations": partial(quantized_layer, "int8-row", activations="int8"),
    "fp8, fp8 activations": partial(quantized_layer, "fp8", activations="fp8"),
}
FOUR_BIT_PEERS = ["bitsandbytes NF4", "tinygemm int4", "GemLite int4"]
SPEED_TARGETS = [
    ("int4:128", FOUR_BIT_PEERS, {1: 1.0, 16: 1.4, 128: 1.4, 4096: 1.05}),
    ("int4:128", ["Marlin int4", "Machete int4"], {1: 1.15, 16: 1.0, 128: 0.85, 512: 0.75, 4096: 0.95}),
    *((f"int{bits}", ["bf16 cuBLAS"], {1: 2.5, 16: 2.0, 128: 1.0, 512: 0.6, 4096: 0.9}) for bits in (2, 3)),
    *((f"int{bits}", ["bf16 cuBLAS"], {1: 1.6, 16: 1.4, 128: 0.9, 512: 0.6, 4096: 0.9}) for bits in (5, 6, 7)),
    *((name, ["bf16 cuBLAS"], {1: 1.5, 16: 1.2, 128: 0.6, 512: 0.5, 4096: 0.85}) for name in TRELLIS_SCHEMES),
    ("nf4", ["bitsandbytes NF4"], {1: 1.3, 16: 2.0, 128: 1.6, 4096: 1.05}),
    ("nf4, column scales", ["bitsandbytes NF4"], {1: 1.3, 16: 2.0, 128: 1.6, 4096: 1.05}),
    ("int8-row, int8 activations", ["bf16 cuBLAS"], {4096: 1.25}),
    ("fp8, fp8 activations", ["bf16 cuBLAS"], {4096: 1.45}),
]


def _measure(shape: Shape2) -> dict[str, dict[int, float]]:
    matrices = [(torch.randn(shape, device="cuda") * 0.02).bfloat16() for _ in range(8)]
    implementations = {name: [build(matrix) for matrix in matrices] for name, build in IMPLEMENTATIONS.items()}
    latencies: dict[str, dict[int, float]] = {name: {} for name in implementations}
    for tokens in BATCH_SIZES:
        x = torch.randn(tokens, shape[1], device="cuda", dtype=torch.bfloat16)
        exact = x @ matrices[0].T
        for name, layers in implementations.items():
            if not (layers[0](x) - exact).norm() < (0.6 if name in ("int2", "trellis2") else 0.25) * exact.norm():
                raise RuntimeError(f"{name} gives a wrong result at batch size {tokens}")
        for name, time in microseconds(implementations, x).items():
            latencies[name][tokens] = time
    return latencies


def _verdicts(latencies: dict[str, dict[int, float]]) -> Iterator[tuple[object, ...]]:
    for name, peers, targets in SPEED_TARGETS:
        for tokens, target in targets.items() if latencies.keys() >= set(peers) else ():
            time, peer = min((latencies[peer][tokens], peer) for peer in peers)
            ratio = time / latencies[name][tokens]
            yield name, tokens, peer, f"{ratio:.3f}x", f"{target}x", verdict(ratio >= target)


@torch.no_grad()
def run() -> None:
    torch.manual_seed(0)
    for shape in SHAPES:
        latencies = _measure(shape)
        rows = (
            (name, *(f"{time:.{int(time < 100)}f}" for time in by_batch_size.values()))
            for name, by_batch_size in latencies.items()
        )
        title = f"Matmul latency in us: {shape[0]} x {shape[1]} weight, bf16 inputs, on {torch.cuda.get_device_name()}"
        print_table(title, ("Batch size", *map(str, BATCH_SIZES)), rows)
        if shape == SHAPES[0]:
            print_table(
                "Targets", ("qconvert", "Batch size", "Best peer", "Speedup", "Target", ""), _verdicts(latencies)
            )
