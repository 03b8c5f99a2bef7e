"""Mixed-precision search: choosing the scheme of each tensor to minimize the total error within a size budget."""

import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from qconvert.convert.matrices import scan_matrix, with_row_slices
from qconvert.errors import QConvertError
from qconvert.execution.context import RunContext, Stage
from qconvert.execution.device import Device
from qconvert.execution.executor import TaskBatch
from qconvert.formatting import format_bytes
from qconvert.kernels.quantize import Kernels
from qconvert.methods import METHODS
from qconvert.methods.activation_stats import ActivationStats, output_error
from qconvert.methods.balance import chunked_column_scales
from qconvert.methods.options import DEFAULT_OPTIONS
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan, make_plan
from qconvert.planning.recipe import Override, Recipe, TensorSettings
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import QuantSpec, ceil_div
from qconvert.weights.measure import error_between
from qconvert.weights.transform import InputTransform

# Sorted by size. Most lie between 3 and 5 bits, like most budgets.
CANDIDATE_SCHEMES = (
    "int2-sym", "int2", "int2:32", "int3-sym:128", "int3-sym", "int3", "int3-sym:32", "int3:32", "nf4:128", "nf4",
    "nf4:32", "nf4:16", "int5-sym:128", "int5-sym", "int5", "int6-sym", "int6", "int7-sym", "int8-sym",
)  # fmt: skip
_SAMPLED_WEIGHTS = 2**17
_TOLERANCE = 0.02

Losses = dict[str, float]
"""One tensor's estimated loss under each scheme."""


@dataclass(frozen=True, order=True)
class Option:
    nbytes: int
    loss: float
    scheme: str


def fit_budget(plan: Plan, losses: Callable[[list[TensorJob]], list[Losses]]) -> Plan:
    """The plan with a scheme chosen for each tensor that no override pins. Its recipe lists the choices."""
    unpinned = [job for job in plan.jobs if job.entry.qspec and not job.choice.pinned]
    sizes = {job.entry.name: {name: _stored_bytes(plan, job, name) for name in CANDIDATE_SCHEMES} for job in unpinned}
    smallest = _with_schemes(plan, {name: min(row, key=row.__getitem__) for name, row in sizes.items()})
    limit = plan.recipe.target_size or math.floor((plan.recipe.target_bits or 0) * _weight_count(plan) / 8)
    if (least := _budgeted_bytes(smallest, plan.recipe)) > limit:
        raise QConvertError(
            f"The budget cannot be met: the smallest mix takes {_describe(least, plan)}.{_kept_hint(plan)}"
        )

    options = {
        job.entry.name: [Option(sizes[job.entry.name][scheme], loss, scheme) for scheme, loss in by_scheme.items()]
        for job, by_scheme in zip(unpinned, losses(unpinned), strict=True)
    }
    # Header sizes depend on the mix, so the first attempt may exceed a size limit. If so, bisect the budget.
    fitted, used = smallest, least
    low = sum(min(by_scheme.values()) for by_scheme in sizes.values())
    high = budget = low + limit - least
    while low < high:
        tried = _with_schemes(plan, allocate(options, budget))
        if (needed := _budgeted_bytes(tried, plan.recipe)) > limit:
            high = budget - 1
        else:
            fitted, used, low = tried, needed, budget
            if used >= limit * (1 - _TOLERANCE / 4):
                break
        budget = (low + high + 1) // 2
    if used < limit * (1 - _TOLERANCE):
        note = f"The result takes only {_describe(used, plan)}: no larger mix of schemes fits the budget."
        return replace(fitted, notes=[*fitted.notes, note])
    return fitted


def _qspec(job: TensorJob, scheme: str) -> QuantSpec:
    assert job.entry.qspec is not None
    return replace(job.entry.qspec, scheme=parse_scheme(scheme))


def _stored_bytes(plan: Plan, job: TensorJob, scheme: str) -> int:
    return sum(spec.nbytes for spec in plan.target.codec.parts(job.entry.name, _qspec(job, scheme)).values())


def _weight_count(plan: Plan) -> int:
    return sum(job.source.size for job in plan.jobs if job.entry.qspec)


def _budgeted_bytes(plan: Plan, requested: Recipe) -> int:
    """The bytes that count against the budget: the weights files for a size, or the quantized tensors for bits."""
    if requested.target_size:
        return plan.weights_bytes
    return sum(part.nbytes for job in plan.jobs if job.entry.qspec for part in job.outputs.values())


def _describe(nbytes: int, plan: Plan) -> str:
    return (
        format_bytes(nbytes) if plan.recipe.target_size else f"{8 * nbytes / _weight_count(plan):.3f} bits per weight"
    )


def _kept_hint(plan: Plan) -> str:
    kept = sum(job.source.nbytes for job in plan.jobs if job.entry.kept)
    return (
        f" Kept tensors take {format_bytes(kept)} of that; --set can quantize them." if plan.recipe.target_size else ""
    )


def _with_schemes(plan: Plan, schemes: Mapping[str, str]) -> Plan:
    ordered = sorted(schemes, key=lambda name: CANDIDATE_SCHEMES.index(schemes[name]))
    overrides = tuple(Override(tuple(names), TensorSettings(s)) for s, names in groupby(ordered, schemes.__getitem__))
    recipe = replace(plan.recipe, overrides=plan.recipe.overrides + overrides, target_bits=None, target_size=None)
    return make_plan(plan.source, recipe, plan.max_memory)


def weight_losses(run: RunContext, in_flight: int | None, jobs: list[TensorJob]) -> list[Losses]:
    tasks: TaskBatch[TensorJob, Losses] = TaskBatch(jobs, lambda job: job.source.nbytes)
    with Stage(run, sum(map(tasks.size, jobs)), in_flight) as stage:
        return stage.compute(lambda device, job: estimate_losses(job, device), tasks)()


def estimate_losses(job: TensorJob, device: Device, inputs: Sequence[ActivationStats] = ()) -> Losses:
    """Estimate the losses by quantizing a sample of rows. With `inputs`, the output error is measured."""
    height, width = job.qspec.shape
    count = min(height, max(16, _SAMPLED_WEIGHTS // width))

    def sampled(chunks: Iterable[Tensor], kernels: Kernels) -> Losses:
        scales = chunked_column_scales(chunks, kernels) if job.qspec.column_scale else None
        transform, quantize = InputTransform(scales, job.qspec.hadamard), METHODS[job.choice.method].quantize
        samples, squared_norms = [], []
        for rows, chunk in with_row_slices(chunks):
            matrix = transform.apply(chunk)
            first, last = (ceil_div(row * count, height) for row in (rows.start, rows.stop))
            samples.append(matrix[torch.arange(first, last, device=matrix.device) * height // count - rows.start])
            squared_norms.append(kernels.row_error_stats(matrix, matrix)[:, 0])
        sample, sensitivity = torch.cat(samples), _sensitivity(job, torch.cat(squared_norms))
        busiest = max(inputs, key=lambda s: s.tokens, default=None)
        stats = [replace(busiest, rows=slice(None)).transformed(transform)] if busiest else []
        losses = {}
        for scheme in CANDIDATE_SCHEMES:
            decoded = quantize(sample, _qspec(job, scheme), kernels, DEFAULT_OPTIONS).decode(kernels)
            error = output_error(sample, decoded, stats) if stats else error_between(sample, decoded, kernels).relative
            losses[scheme] = error**2 * sensitivity
        return losses

    return scan_matrix(job, device, sampled)


def _sensitivity(job: TensorJob, squared_row_norms: Tensor) -> float:
    """A heuristic weight for a tensor's squared relative error.

    Each weight matters slightly less in a large layer. A layer with a few outlier rows produces the model's
    activation outliers, and matters more. An expert sees only a fraction of the tokens.
    """
    shares = squared_row_norms / squared_row_norms.sum().clamp(min=1e-300)
    unevenness = min(100.0, max(1.0, len(shares) * shares.square().sum().item()))
    expert = job.entry.role == "expert"
    layers = job.source.shape[0] if expert and len(job.source.shape) == 3 else 1
    return layers * math.pow(job.source.size / layers, 0.75) * math.sqrt(unevenness) / (8 if expert else 1)


def allocate(options: Mapping[str, Sequence[Option]], budget: int) -> dict[str, str]:
    """Start each tensor at its smallest option, then greedily take the upgrade that removes most loss per byte."""
    chosen = {name: min(by_scheme) for name, by_scheme in options.items()}
    budget -= sum(option.nbytes for option in chosen.values())
    steps: list[tuple[float, str, Option]] = []

    def push_best_upgrade(name: str) -> None:
        current = chosen[name]
        better = [
            ((option.loss - current.loss) / max(1, option.nbytes - current.nbytes), name, option)
            for option in options[name]
            if option.loss < current.loss and option.nbytes - current.nbytes <= budget
        ]
        if better:
            heapq.heappush(steps, min(better))

    for name in options:
        push_best_upgrade(name)
    while steps:
        _, name, option = heapq.heappop(steps)
        if (cost := option.nbytes - chosen[name].nbytes) <= budget:
            chosen[name], budget = option, budget - cost
        push_best_upgrade(name)
    return {name: option.scheme for name, option in chosen.items()}
