"""The quantization kernels on one GPU, compared with bitsandbytes and torch."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.table import print_table, verdict
from qconvert.kernels.quantize import kernels_for
from qconvert.methods.low_rank import low_rank_factors
from qconvert.methods.rounding import round_to_nearest, round_with_search
from qconvert.schemes.presets import PRESETS

SHAPE = (14336, 4096)
RANK = 32
Row = tuple[str, ...]


def microseconds(function: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    """The median GPU time of one call. Inputs alternate, so that none stays in the L2 cache.

    The GPU is kept busy while calls are queued, which hides Python's launch overhead for every library.
    """
    busy = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    times = []
    for _ in range(12):
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        for _ in range(4):
            busy @ busy
        start.record()
        for item in inputs:
            function(item)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / len(inputs))
    return statistics.median(times[2:])


def _row(name: str, peer: str, theirs: float, ours: float, target: float, accurate: bool = True) -> Row:
    ratio = theirs / ours
    return (
        name,
        f"{peer} {theirs:.0f}",
        f"{ours:.0f}",
        f"{ratio:.2f}x",
        f"{target}x",
        verdict(ratio >= target and accurate),
    )


def _rounding_rows(weights: list[Tensor]) -> Iterator[Row]:
    import bitsandbytes.functional as bnb

    kernels = kernels_for(weights[0].device)

    def ours(method: Callable[..., object], scheme: str) -> float:
        return microseconds(lambda weight: method(weight, PRESETS[scheme], kernels), weights)

    # qconvert's times include double quantization. bitsandbytes is timed without it, which is faster.
    four_bit = {kind: partial(bnb.quantize_4bit, blocksize=64, quant_type=kind) for kind in ("nf4", "fp4")}
    theirs = {kind: microseconds(function, weights) for kind, function in four_bit.items()}
    for kind in four_bit:
        yield _row(f"{kind} quantize, round to nearest", "bitsandbytes", theirs[kind], ours(round_to_nearest, kind), 5)
    yield _row("nf4 quantize, scale search", "bitsandbytes", theirs["nf4"], ours(round_with_search, "nf4"), 0.5)

    their_dequantize = microseconds(
        lambda pair: bnb.dequantize_4bit(*pair), [four_bit["nf4"](weight) for weight in weights]
    )
    packed = [round_to_nearest(weight, PRESETS["nf4"], kernels) for weight in weights]
    our_dequantize = microseconds(lambda weight: weight.decode(kernels, torch.bfloat16), packed)
    yield _row("nf4 dequantize", "bitsandbytes", their_dequantize, our_dequantize, 1.1)

    rowwise = microseconds(bnb.int8_vectorwise_quant, [weight.half() for weight in weights])  # it takes only float16
    yield _row("int8-row quantize", "bitsandbytes", rowwise, ours(round_to_nearest, "int8-row"), 2)
    _, state = bnb.quantize_blockwise(weights[0], blocksize=256)
    blockwise = microseconds(partial(bnb.quantize_blockwise, code=state.code, blocksize=256), weights)
    yield _row("dynamic8 quantize", "bitsandbytes", blockwise, ours(round_to_nearest, "dynamic8"), 2)


def _low_rank_rows(noise: Tensor) -> Iterator[Row]:
    """Measure on noise, like a quantization residual, and on a decaying spectrum, like a trained weight's."""
    decay = torch.arange(1, SHAPE[1] + 1, device=noise.device) ** -0.5
    mixing = torch.linalg.qr(torch.randn(SHAPE[1], SHAPE[1], device=noise.device)).Q
    for name, matrix in (("flat", noise), ("decaying", (noise * decay) @ mixing)):
        peer = partial(torch.svd_lowrank, q=RANK, niter=8)
        (u, s, v), (up, down) = peer(matrix), low_rank_factors(matrix, RANK)
        excess = ((matrix - up.float() @ down.float()).norm() / (matrix - (u * s) @ v.T).norm()).item() - 1
        times = (microseconds(function, [matrix] * 2) for function in (peer, partial(low_rank_factors, rank=RANK)))
        label = f"rank {RANK}, {name} spectrum (residual {excess:+.2%})"
        yield _row(label, "svd_lowrank", next(times), next(times), 2, excess <= 0.01)


def run() -> None:
    torch.manual_seed(0)
    weights = [(torch.randn(SHAPE, device="cuda") * 0.02).bfloat16() for _ in range(4)]
    copy = microseconds(torch.clone, weights)
    print_table(
        f"Kernels: {SHAPE[0]} x {SHAPE[1]} bf16 on {torch.cuda.get_device_name()}, where a copy takes {copy:.0f} us",
        ("Kernel", "Peer, us", "qconvert, us", "Speedup", "Target", ""),
        (*_rounding_rows(weights), *_low_rank_rows(weights[0].float())),
    )
