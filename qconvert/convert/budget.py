"""Fitting a budget: the scheme for each tensor that gives the least total error within a size."""

import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from qconvert.convert.matrices import numbered, scan_matrix
from qconvert.errors import QConvertError
from qconvert.formatting import format_bytes
from qconvert.kernels.quantize import Kernels
from qconvert.methods import METHODS
from qconvert.methods.activation_stats import ActivationStats, output_error
from qconvert.methods.balance import column_scales_of
from qconvert.methods.options import DEFAULT_OPTIONS
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan, make_plan
from qconvert.planning.recipe import Override, Recipe, TensorSettings
from qconvert.runtime.context import RunContext, Stage
from qconvert.runtime.device import Device
from qconvert.runtime.executor import TaskBatch
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import QuantSpec, ceil_div
from qconvert.weights.measure import error_between
from qconvert.weights.transform import InputTransform

# By rising size, and densest from 3 to 5 bits, where budgets mostly lie.
LADDER = (
    "int2-sym", "int2", "int2:32", "int3-sym:128", "int3-sym", "int3", "int3-sym:32", "int3:32", "nf4:128", "nf4",
    "nf4:32", "nf4:16", "int5-sym:128", "int5-sym", "int5", "int6-sym", "int6", "int7-sym", "int8-sym",
)  # fmt: skip
_SAMPLED_WEIGHTS = 2**17
_TOLERANCE = 0.02

Losses = dict[str, float]
"""What each scheme would cost the model, for one tensor."""


@dataclass(frozen=True, order=True)
class Option:
    nbytes: int
    loss: float
    scheme: str


def fit_budget(plan: Plan, losses: Callable[[list[TensorJob]], list[Losses]]) -> Plan:
    """The plan with a scheme for each tensor that no override pinned, spelled out in its recipe."""
    free = [job for job in plan.jobs if job.entry.qspec and not job.choice.pinned]
    sizes = {job.entry.name: {name: _bytes(plan, job, name) for name in LADDER} for job in free}
    smallest = _with_schemes(plan, {name: min(own, key=own.__getitem__) for name, own in sizes.items()})
    limit = plan.recipe.target_size or math.floor((plan.recipe.target_bits or 0) * _weights(plan) / 8)
    if (least := _use(smallest, plan.recipe)) > limit:
        raise QConvertError(f"The budget cannot be met: the smallest mix takes {_shown(least, plan)}.{_hint(plan)}")

    options = {
        job.entry.name: [Option(sizes[job.entry.name][scheme], loss, scheme) for scheme, loss in own.items()]
        for job, own in zip(free, losses(free), strict=True)
    }
    # Headers grow a little with the mix, so for a size the first try may overshoot. The room is then bisected.
    fitted, used = smallest, least
    low = sum(min(own.values()) for own in sizes.values())
    high = room = low + limit - least
    while low < high:
        tried = _with_schemes(plan, allocate(options, room))
        if (needs := _use(tried, plan.recipe)) > limit:
            high = room - 1
        else:
            fitted, used, low = tried, needs, room
            if used >= limit * (1 - _TOLERANCE / 4):
                break
        room = (low + high + 1) // 2
    if used < limit * (1 - _TOLERANCE):
        note = f"The result takes only {_shown(used, plan)}: no larger mix of schemes fits the budget."
        return replace(fitted, notes=[*fitted.notes, note])
    return fitted


def _qspec(job: TensorJob, scheme: str) -> QuantSpec:
    assert job.entry.qspec is not None
    return replace(job.entry.qspec, scheme=parse_scheme(scheme))


def _bytes(plan: Plan, job: TensorJob, scheme: str) -> int:
    return sum(spec.nbytes for spec in plan.target.codec.parts(job.entry.name, _qspec(job, scheme)).values())


def _weights(plan: Plan) -> int:
    return sum(job.source.size for job in plan.jobs if job.entry.qspec)


def _use(plan: Plan, asked: Recipe) -> int:
    """The bytes that count: those of the weights files for a size, and those of the quantized tensors for bits."""
    if asked.target_size:
        return plan.weights_bytes
    return sum(part.nbytes for job in plan.jobs if job.entry.qspec for part in job.outputs.values())


def _shown(nbytes: int, plan: Plan) -> str:
    return format_bytes(nbytes) if plan.recipe.target_size else f"{8 * nbytes / _weights(plan):.3f} bits a weight"


def _hint(plan: Plan) -> str:
    kept = sum(job.source.nbytes for job in plan.jobs if job.entry.kept)
    return (
        f" Kept tensors take {format_bytes(kept)} of that; --set can quantize them." if plan.recipe.target_size else ""
    )


def _with_schemes(plan: Plan, schemes: Mapping[str, str]) -> Plan:
    ordered = sorted(schemes, key=lambda name: LADDER.index(schemes[name]))
    overrides = tuple(Override(tuple(names), TensorSettings(s)) for s, names in groupby(ordered, schemes.__getitem__))
    recipe = replace(plan.recipe, overrides=plan.recipe.overrides + overrides, target_bits=None, target_size=None)
    return make_plan(plan.source, recipe, plan.max_memory)


def weight_losses(run: RunContext, in_flight: int | None, jobs: list[TensorJob]) -> list[Losses]:
    tasks: TaskBatch[TensorJob, Losses] = TaskBatch(jobs, lambda job: job.source.nbytes)
    with Stage(run, sum(map(tasks.size, jobs)), in_flight) as stage:
        return stage.compute(lambda device, job: losses_of(job, device), tasks)()


def losses_of(job: TensorJob, device: Device, inputs: Sequence[ActivationStats] = ()) -> Losses:
    """From rounding a sample of the tensor's rows. With `inputs`, the error is that of their outputs."""
    height, width = job.qspec.shape
    count = min(height, max(16, _SAMPLED_WEIGHTS // width))

    def sampled(chunks: Iterable[Tensor], kernels: Kernels) -> Losses:
        scales = column_scales_of(chunks, kernels) if job.qspec.column_scale else None
        transform, quantize = InputTransform(scales, job.qspec.hadamard), METHODS[job.choice.method].quantize
        samples, energies = [], []
        for rows, chunk in numbered(chunks):
            matrix = transform.apply(chunk)
            first, last = (ceil_div(row * count, height) for row in (rows.start, rows.stop))
            samples.append(matrix[torch.arange(first, last, device=matrix.device) * height // count - rows.start])
            energies.append(kernels.compare(matrix, matrix)[:, 0])
        sample, sensitivity = torch.cat(samples), _sensitivity(job, torch.cat(energies))
        busiest = max(inputs, key=lambda one: one.tokens, default=None)
        met = [replace(busiest, rows=slice(None)).transformed(transform)] if busiest else []
        losses = {}
        for scheme in LADDER:
            decoded = quantize(sample, _qspec(job, scheme), kernels, DEFAULT_OPTIONS).decode(kernels)
            error = output_error(sample, decoded, met) if met else error_between(sample, decoded, kernels).relative
            losses[scheme] = error**2 * sensitivity
        return losses

    return scan_matrix(job, device, sampled)


def _sensitivity(job: TensorJob, row_energies: Tensor) -> float:
    """How much a tensor's squared relative error is taken to matter. With no data, this is a rule of thumb.

    In a large layer each weight matters a little less. A layer with a few outsized rows makes the model's
    outsized activations, and matters more. An expert sees only a share of the tokens.
    """
    shares = row_energies / row_energies.sum().clamp(min=1e-300)
    unevenness = min(100.0, max(1.0, len(shares) * shares.square().sum().item()))
    expert = job.entry.role == "expert"
    layers = job.source.shape[0] if expert and len(job.source.shape) == 3 else 1
    return layers * math.pow(job.source.size / layers, 0.75) * math.sqrt(unevenness) / (8 if expert else 1)


def allocate(options: Mapping[str, Sequence[Option]], room: int) -> dict[str, str]:
    """Start each tensor at its smallest option, and keep taking the step that removes most loss a byte."""
    chosen = {name: min(own) for name, own in options.items()}
    room -= sum(option.nbytes for option in chosen.values())
    steps: list[tuple[float, str, Option]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        better = [
            ((option.loss - now.loss) / max(1, option.nbytes - now.nbytes), name, option)
            for option in options[name]
            if option.loss < now.loss and option.nbytes - now.nbytes <= room
        ]
        if better:
            heapq.heappush(steps, min(better))

    for name in options:
        offer(name)
    while steps:
        _, name, option = heapq.heappop(steps)
        if (cost := option.nbytes - chosen[name].nbytes) <= room:
            chosen[name], room = option, room - cost
        offer(name)
    return {name: option.scheme for name, option in chosen.items()}
