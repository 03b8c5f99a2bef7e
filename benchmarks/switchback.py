"""Forward plus backward of the SwitchBack layer on one GPU, beside a bf16 `nn.Linear`, and the time of each step."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.table import print_table, verdict
from qconvert.training import SwitchBackLinear
from qconvert.training.layers import operators
from qconvert.training.layers.switchback import FORMS

BAR = 1.1
FLOAT = "bf16 nn.Linear"
Work = Callable[[], object]


def milliseconds(works: Mapping[str, Work], device: torch.device, rounds: int) -> dict[str, float]:
    """Medians. The works take turns, so that all meet the same clocks and none finds its data in the cache."""
    laps: dict[str, list[float]] = {name: [] for name in works}
    events = []
    for _ in range(rounds + 1):
        for name, work in works.items():
            if device.type == "cuda":
                start, end = (torch.Event(enable_timing=True) for _ in range(2))
                start.record()
                work()
                end.record()
                events.append((name, start, end))
            else:
                started = time.perf_counter()
                work()
                laps[name].append(1000 * (time.perf_counter() - started))
    for name, start, end in events:
        end.synchronize()
        laps[name].append(start.elapsed_time(end))
    return {name: statistics.median(times[1:]) for name, times in laps.items()}


def _pass(layer: nn.Linear, x: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight, layer.bias), gradient)


def _passes(plain: nn.Linear, x: Tensor, gradient: Tensor) -> Iterator[tuple[str, Work]]:
    exact = _pass(plain, x, gradient)
    yield FLOAT, partial(_pass, plain, x, gradient)
    for form in FORMS:
        layer = SwitchBackLinear(plain.in_features, plain.out_features, device="meta", form=form)
        layer.weight, layer.bias = plain.weight, plain.bias
        results = zip(("output", "input gradient", "weight gradient"), _pass(layer, x, gradient), exact, strict=False)
        for name, found, expected in results:
            if not (error := (found - expected).norm() / expected.norm()) < 0.03:
                raise RuntimeError(f"The form {form} gives a wrong {name}: its relative error is {error:.3f}")
        yield form, partial(_pass, layer, x, gradient)


def _steps(weight: Tensor, bias: Tensor, x: Tensor, gradient: Tensor) -> dict[str, Work]:
    one = operators.weight_scales(weight, False)
    of_rows, of_columns = operators.weight_scales(weight, True).split(weight.shape)
    codes, transposed = (operators.round_weight(weight, one, turned) for turned in (False, True))
    line, back = operators.round_tokens(x), operators.round_tokens(gradient)
    return {
        "bf16 output": partial(nn.functional.linear, x, weight, bias),
        "bf16 input gradient": partial(torch.mm, gradient, weight),
        "bf16 weight gradient": partial(torch.mm, gradient.T, x),
        "bias gradient": partial(gradient.sum, dim=0),
        "int8 output": partial(operators.multiply, *line, codes, one, bias, x.dtype),
        "int8 input gradient": partial(operators.multiply, *back, transposed, one, None, x.dtype),
        "round the input": partial(operators.round_tokens, x),
        "round the gradient": partial(operators.round_tokens, gradient),
        "global: find the scale": partial(operators.weight_scales, weight, False),
        "global: round the weight": partial(operators.round_weight, weight, one, False),
        "global: round and transpose": partial(operators.round_weight, weight, one, True),
        "rowwise: find the scales": partial(operators.weight_scales, weight, True),
        "rowwise: round the weight": partial(operators.round_weight, weight, of_rows, False),
        "rowwise: round and transpose": partial(operators.round_weight, weight, of_columns, True),
        "memory-saving: restore the input": partial(operators.restore_tokens, *line, x.dtype),
    }


def run(tokens: int = 16384, widths: tuple[int, int] = (4096, 16384), place: str = "cuda") -> None:
    torch.manual_seed(0)
    device, steps = torch.device(place), {}
    machine = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    for inputs, outputs in (widths, widths[::-1]):
        plain = nn.Linear(inputs, outputs, device=device, dtype=torch.bfloat16)
        x, gradient = (torch.randn(tokens, n, device=device, dtype=torch.bfloat16) for n in (inputs, outputs))
        times = milliseconds(dict(_passes(plain, x.requires_grad_(), gradient)), device, 12)
        base = times.pop(FLOAT)
        rows = [(form, f"{t:.2f}", f"{base / t:.2f}x", verdict(base / t >= BAR)) for form, t in times.items()]
        title = f"Forward and backward: {tokens} tokens, {inputs} inputs, {outputs} outputs, on {machine}"
        print_table(title, ("Layer", "ms", "Speed", f"Bar: {BAR}x"), [(FLOAT, f"{base:.2f}", "", ""), *rows])
        works = _steps(plain.weight.detach(), plain.bias.detach(), x.detach(), gradient)
        steps[f"{inputs} to {outputs}"] = milliseconds(works, device, 5)
    lines = [(name, *(f"{times[name]:.3f}" for times in steps.values())) for name in works]
    print_table("Each step, in ms", ("Step", *steps), lines)
