"""Forward and backward time of the SwitchBack layer on one GPU, compared with a bf16 `nn.Linear`, and per step."""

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

TARGET = 1.1
BASELINE = "bf16 nn.Linear"
Workload = Callable[[], object]


def milliseconds(workloads: Mapping[str, Workload], device: torch.device, rounds: int) -> dict[str, float]:
    """Median times. Workloads alternate, so that all see the same clock speeds and none has its data in the cache."""
    samples: dict[str, list[float]] = {name: [] for name in workloads}
    events = []
    for _ in range(rounds + 1):
        for name, workload in workloads.items():
            if device.type == "cuda":
                start, end = (torch.Event(enable_timing=True) for _ in range(2))
                start.record()
                workload()
                end.record()
                events.append((name, start, end))
            else:
                started = time.perf_counter()
                workload()
                samples[name].append(1000 * (time.perf_counter() - started))
    for name, start, end in events:
        end.synchronize()
        samples[name].append(start.elapsed_time(end))
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def _forward_backward(layer: nn.Linear, x: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight, layer.bias), gradient)


def _layer_workloads(plain: nn.Linear, x: Tensor, gradient: Tensor) -> Iterator[tuple[str, Workload]]:
    exact = _forward_backward(plain, x, gradient)
    yield BASELINE, partial(_forward_backward, plain, x, gradient)
    for form in FORMS:
        layer = SwitchBackLinear(plain.in_features, plain.out_features, device="meta", form=form)
        layer.weight, layer.bias = plain.weight, plain.bias
        results = zip(
            ("output", "input gradient", "weight gradient"), _forward_backward(layer, x, gradient), exact, strict=False
        )
        for name, actual, expected in results:
            if not (error := (actual - expected).norm() / expected.norm()) < 0.03:
                raise RuntimeError(f"The form {form} gives a wrong {name}: its relative error is {error:.3f}")
        yield form, partial(_forward_backward, layer, x, gradient)


def _step_workloads(weight: Tensor, bias: Tensor, x: Tensor, gradient: Tensor) -> dict[str, Workload]:
    scale = operators.weight_scales(weight, False)
    row_scales, column_scales = operators.weight_scales(weight, True).split(weight.shape)
    codes, transposed = (operators.round_weight(weight, scale, transpose) for transpose in (False, True))
    x_int8, grad_int8 = operators.quantize_per_token(x), operators.quantize_per_token(gradient)
    return {
        "bf16 output": partial(nn.functional.linear, x, weight, bias),
        "bf16 input gradient": partial(torch.mm, gradient, weight),
        "bf16 weight gradient": partial(torch.mm, gradient.T, x),
        "bias gradient": partial(gradient.sum, dim=0),
        "int8 output": partial(operators.multiply, *x_int8, codes, scale, bias, x.dtype),
        "int8 input gradient": partial(operators.multiply, *grad_int8, transposed, scale, None, x.dtype),
        "quantize the input": partial(operators.quantize_per_token, x),
        "quantize the gradient": partial(operators.quantize_per_token, gradient),
        "global: compute the scale": partial(operators.weight_scales, weight, False),
        "global: quantize the weight": partial(operators.round_weight, weight, scale, False),
        "global: quantize and transpose": partial(operators.round_weight, weight, scale, True),
        "rowwise: compute the scales": partial(operators.weight_scales, weight, True),
        "rowwise: quantize the weight": partial(operators.round_weight, weight, row_scales, False),
        "rowwise: quantize and transpose": partial(operators.round_weight, weight, column_scales, True),
        "memory-saving: dequantize the input": partial(operators.dequantize_per_token, *x_int8, x.dtype),
    }


def run(tokens: int = 16384, widths: tuple[int, int] = (4096, 16384), device_name: str = "cuda") -> None:
    torch.manual_seed(0)
    device, steps = torch.device(device_name), {}
    machine = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    for inputs, outputs in (widths, widths[::-1]):
        plain = nn.Linear(inputs, outputs, device=device, dtype=torch.bfloat16)
        x, gradient = (torch.randn(tokens, n, device=device, dtype=torch.bfloat16) for n in (inputs, outputs))
        times = milliseconds(dict(_layer_workloads(plain, x.requires_grad_(), gradient)), device, 12)
        base = times.pop(BASELINE)
        rows = [(form, f"{t:.2f}", f"{base / t:.2f}x", verdict(base / t >= TARGET)) for form, t in times.items()]
        title = f"Forward and backward: {tokens} tokens, {inputs} inputs, {outputs} outputs, on {machine}"
        print_table(title, ("Layer", "ms", "Speedup", f"Target: {TARGET}x"), [(BASELINE, f"{base:.2f}", "", ""), *rows])
        workloads = _step_workloads(plain.weight.detach(), plain.bias.detach(), x.detach(), gradient)
        steps[f"{inputs} to {outputs}"] = milliseconds(workloads, device, 5)
    step_rows = [(name, *(f"{times[name]:.3f}" for times in steps.values())) for name in workloads]
    print_table("Each step, in ms", ("Step", *steps), step_rows)
