"""An AdamW step on 100M parameters, compared with bitsandbytes' 8-bit AdamW and torch's fused AdamW."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from benchmarks.table import print_table, verdict
from qconvert.training import AdamW

Shapes = list[tuple[int, ...]]
OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


def _transformer(width: int) -> Shapes:
    """An embedding and 12 blocks, each with attention, a gated MLP and two norms."""
    hidden = width * 8 // 3
    block: Shapes = [*[(width, width)] * 4, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return [(26 * width, width), *block * 12, (width,)]


def _milliseconds(factory: OptimizerFactory, parameters: list[nn.Parameter]) -> float:
    """The median wall-clock time of a step, including Python overhead, measured over runs of five steps."""
    optimizer, times = factory(parameters), []
    synchronize = torch.cuda.synchronize if parameters[0].is_cuda else torch.cpu.synchronize
    for _ in range(6):
        synchronize()
        start = time.perf_counter()
        for _ in range(5):
            optimizer.step()
        synchronize()
        times.append((time.perf_counter() - start) * 1000 / 5)
    return statistics.median(times[1:])


def _rows(device: str, width: int) -> Iterator[tuple[str, ...]]:
    from bitsandbytes.optim import AdamW8bit

    factories: list[OptimizerFactory] = [
        partial(torch.optim.AdamW, fused=True),
        partial(AdamW, state_bits=32),
        AdamW8bit,
        AdamW,
    ]
    model_shapes = _transformer(width)
    for dtype in (torch.float32, torch.bfloat16):
        for shapes in ([(sum(map(math.prod, model_shapes)),)], model_shapes):
            parameters = [nn.Parameter(torch.randn(shape, device=device, dtype=dtype) * 0.02) for shape in shapes]
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter) * 1e-3
            *_, theirs, ours = times = [_milliseconds(factory, parameters) for factory in factories]
            label = str(dtype).removeprefix("torch."), str(len(shapes))
            yield *label, *(f"{time:.2f}" for time in times), f"{theirs / ours:.2f}x", "1x", verdict(ours <= theirs)


def run(device: str = "cuda", width: int = 768) -> None:
    torch.manual_seed(0)
    size = sum(map(math.prod, _transformer(width)))
    print_table(
        f"Optimizers: ms for an AdamW step on {size / 1e6:.1f}M parameters, "
        f"on {torch.cuda.get_device_name() if device == 'cuda' else device}",
        (
            "dtype",
            "Tensors",
            "torch, fused",
            "qconvert, 32-bit",
            "bitsandbytes, 8-bit",
            "qconvert, 8-bit",
            "Speedup",
            "Target",
            "",
        ),
        _rows(device, width),
    )
