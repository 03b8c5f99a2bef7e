"""Estimating what each candidate scheme adds to the model's KL divergence, from a sample of a tensor's rows.

The estimate is `Σ rows[r] * columns[j] * error[r, j]²`. A column's cost comes from the layer's inputs, and a row's from
the gradient at the layer's output. Where these were not measured, heuristics take their place.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qconvert.convert.matrices import scan_matrix, with_row_slices
from qconvert.execution.context import RunContext, Stage
from qconvert.execution.device import Device
from qconvert.execution.executor import TaskBatch
from qconvert.kernels.quantize import Kernels
from qconvert.methods import DEFAULT_METHOD, METHODS
from qconvert.methods.activation_stats import ActivationStats
from qconvert.methods.awq import blend
from qconvert.methods.balance import chunked_column_scales
from qconvert.methods.gptq import Decomposition, SingularHessianError
from qconvert.methods.options import MethodOptions
from qconvert.models.roles import is_tied_embedding
from qconvert.planning.candidates import Candidate, Unit
from qconvert.planning.head_importance import head_input_squares
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan
from qconvert.planning.repacking import REPACK
from qconvert.schemes.error_bounds import trellis_error
from qconvert.schemes.scheme import QuantSpec
from qconvert.weights.transform import InputTransform

if TYPE_CHECKING:
    from qconvert.planning.importance import Importance

_SAMPLED_WEIGHTS, _MIN_SAMPLED_ROWS = 2**16, 16
_ROW_MEAN_SHARE = 0.25
"""The part of a weight's squared error that is replaced by its row's mean. One weight can dominate a layer's loss, and
a coarse scheme that rounds it well by chance in the sample need not do so in the conversion."""
_LAYERS_SENSITIVITY = 10.0
"""A typical model's KL divergence, divided by the squared relative error of all its layers."""
_LOOKUP_SENSITIVITY = 1.0
"""The same for an embedding that is only looked up."""
_LOGIT_SENSITIVITY = 1.0
"""The loss for a unit of variance in the logits. It is at most 1/2, but the final norm's weights understate the head's
inputs: by a factor of 2 to 9 in the models that were measured."""
_LAYER_FACTORS = (
    (re.compile(r"\.(v_proj|to_v|value|wv|v)\.weight$"), 3.0),
    (re.compile(r"\.(\w*qkv\w*|query_key_value|c_attn)\.weight$"), 1.5),
    (re.compile(r"\.([qo]_proj|to_q|query|w[qo]|attn\.c_proj)\.weight$"), 0.7),
)
"""Attention's layers, relative to others of their size. These are milder than the ratios that gradients give."""

Losses = dict[str, float]
"""One tensor's estimated loss under each scheme."""


@dataclass(frozen=True)
class Scores:
    losses: Sequence[Losses]
    """For each trial."""
    measured: bool
    """Whether they come from the model's gradients."""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Trial:
    """A tensor and its candidates, with what is known about it before any data. It can be pickled."""

    job: TensorJob
    candidates: Mapping[str, Candidate]
    sensitivity: float
    """The assumed loss at a relative error of 1."""
    is_head: bool
    input_squares: Importance | None = field(compare=False)
    """The mean squared inputs [in], from an importance matrix or from the norm before a head."""


@dataclass(frozen=True)
class Measured:
    """What calibration found for a tensor."""

    inputs: ActivationStats | None = None
    output_gradients: Tensor | None = None
    lookup_gradients: Tensor | None = None
    """See `Gradients`."""


def trials_of(plan: Plan, units: Sequence[Unit]) -> list[Trial]:
    model, trials = plan.deployment.model, []
    total = sum(_prior(job) for job in plan.jobs if job.entry.qspec and job.entry.role not in ("embedding", "head"))
    for unit in units:
        for index, job in enumerate(unit.jobs):
            is_head = unit.is_vocabulary and (job.entry.role == "head" or is_tied_embedding(job.source, model))
            squares = None if job.importance is None else job.importance.mean(axis=0)
            if is_head and squares is None:
                squares = head_input_squares(model, plan.source.tensors, job.qspec.shape[1])
            sensitivity = _LAYERS_SENSITIVITY * _prior(job) / max(total, _prior(job))
            if unit.is_vocabulary:
                sensitivity = _LAYERS_SENSITIVITY if is_head else _LOOKUP_SENSITIVITY
            candidates = {scheme: each[index] for scheme, each in unit.candidates.items()}
            trials.append(Trial(job, candidates, sensitivity, is_head, squares))
    return trials


def _prior(job: TensorJob) -> float:
    """Each weight matters slightly less in a large layer. An expert sees only a fraction of the tokens."""
    expert = job.entry.role == "expert"
    layers = job.source.shape[0] if expert and len(job.source.shape) == 3 else 1
    factor = next((factor for pattern, factor in _LAYER_FACTORS if pattern.search(job.entry.name)), 1.0)
    return factor * layers * math.pow(job.source.size / layers, 0.75) / (8 if expert else 1)


def _outlier_factor(row_powers: Tensor) -> float:
    """A layer with a few outlier rows produces the model's activation outliers, and matters more."""
    shares = row_powers / row_powers.sum()
    return math.sqrt(min(100.0, max(1.0, len(shares) * float(shares.square().sum()))))


def weight_losses(trials: list[Trial], run: RunContext, in_flight: int | None) -> list[Losses]:
    tasks: TaskBatch[Trial, Losses] = TaskBatch(trials, lambda trial: trial.job.source.nbytes)
    with Stage(run, sum(map(tasks.size, trials)), in_flight) as stage:
        return stage.compute(lambda device, trial: estimate_losses(trial, Measured(), device), tasks)()


def estimate_losses(trial: Trial, measured: Measured, device: Device) -> Losses:
    job = trial.job

    def estimate(chunks: Iterable[Tensor], kernels: Kernels) -> Losses:
        losses, sample, balance = dict.fromkeys(trial.candidates, 0.0), _sample(trial, measured, chunks, kernels), None
        problems: dict[tuple[bool, int], _Problem] = {}
        for scheme, (qspec, method, _) in trial.candidates.items():
            if sample is None or qspec is None or method == REPACK:
                continue
            balanced = qspec.column_scale or bool(job.entry.fold and job.entry.fold.columns and qspec.scheme.grouped)
            if balanced and balance is None:
                balance = _column_scales(trial, measured, chunks, kernels)
            if (key := (balanced, qspec.hadamard)) not in problems:
                transform = InputTransform(balance if balanced else None, qspec.hadamard)
                problems[key] = _problem(trial, measured, sample, transform)
            losses[scheme] = problems[key].loss(qspec, method, kernels)
        return losses

    return scan_matrix(job, device, estimate)


def _input_squares(trial: Trial, measured: Measured, device: torch.device) -> Tensor | None:
    if measured.inputs:
        return measured.inputs.hessian.diagonal()
    return None if trial.input_squares is None else torch.tensor(trial.input_squares, device=device)


def _uses_inputs(job: TensorJob) -> bool:
    """Whether the conversion will know the layer's inputs too."""
    return job.calibrated or job.importance is not None


def _column_scales(trial: Trial, measured: Measured, chunks: Iterable[Tensor], kernels: Kernels) -> Tensor:
    scales = chunked_column_scales(chunks, kernels)
    squares = _input_squares(trial, measured, scales.device)
    return blend(scales, squares) if squares is not None and squares.any() and _uses_inputs(trial.job) else scales


@dataclass(frozen=True)
class _Sample:
    rows: Tensor
    """Float32 [sampled rows, in]."""
    matmul_costs: Tensor
    lookup_costs: Tensor
    """[sampled rows]. Each row's cost in its two uses, times the number of rows that it stands for."""


def _sample(trial: Trial, measured: Measured, chunks: Iterable[Tensor], kernels: Kernels) -> _Sample | None:
    """Rows are drawn in proportion to their share of the loss, since a few can dominate it. None if it is zero."""
    height, width = trial.job.qspec.shape
    plain, weighted = [], []
    for chunk in chunks:
        squares = _input_squares(trial, measured, chunk.device)
        scaled = chunk if squares is None else chunk * squares.sqrt()
        plain.append(kernels.row_error_stats(chunk, chunk)[:, 0].double().cpu())
        weighted.append(plain[-1] if squares is None else kernels.row_error_stats(scaled, scaled)[:, 0].double().cpu())
    norms, powers = torch.cat(plain), torch.cat(weighted)
    if not powers.any():
        return None

    lookup = torch.zeros_like(norms) if measured.lookup_gradients is None else measured.lookup_gradients / 2
    if measured.inputs and measured.output_gradients is not None:
        matmul = measured.output_gradients / 2
    elif trial.is_head and squares is not None:
        matmul = torch.full_like(norms, _LOGIT_SENSITIVITY / height)
    else:
        assumed = 0 if lookup.any() and not trial.is_head else trial.sensitivity * _outlier_factor(norms)
        matmul = torch.full_like(norms, assumed / float(powers.sum()))
    shares, count = matmul * powers + lookup * norms, max(_MIN_SAMPLED_ROWS, _SAMPLED_WEIGHTS // width)
    if not shares.any():
        return None
    drawn, counts = torch.arange(height), torch.ones_like(norms)
    if count < height:
        shares = shares + shares.mean()  # half of the draws are uniform, so that the ordinary rows are seen too
        cumulative = shares.cumsum(0)
        drawn = torch.searchsorted(cumulative, (torch.arange(count) + 0.5) * cumulative[-1] / count)
        counts = cumulative[-1] / count / shares[drawn]
    rows = torch.cat(
        [chunk[drawn[(drawn >= s.start) & (drawn < s.stop)] - s.start].float() for s, chunk in with_row_slices(chunks)]
    )
    return _Sample(rows, *((costs[drawn] * counts).to(rows.device) for costs in (matmul, lookup)))


@dataclass(frozen=True)
class _Problem:
    """A sample after an input transform."""

    matrix: Tensor
    costs: Tensor
    """Float64 [sampled rows, in]: the loss for each squared error."""
    importance: Tensor | None
    """What the scale search is told about the columns."""

    def loss(self, qspec: QuantSpec, method: str, kernels: Kernels) -> float:
        """A method that needs calibration rounds about as the search does. Its error feedback is in the costs."""
        if qspec.scheme.is_trellis:  # its error is predictable, and a sample has too few adjacent rows to measure it
            return trellis_error(qspec.scheme) ** 2 * float((self.matrix.double().square_() * self.costs).sum())
        quantize = METHODS[DEFAULT_METHOD if METHODS[method].calibration == "required" else method].quantize
        qspec = replace(qspec, shape=(len(self.matrix), qspec.shape[1]), rank=0)
        decoded = quantize(self.matrix, qspec, kernels, MethodOptions(importance=self.importance)).decode(kernels)
        errors = (decoded - self.matrix).double().square_()
        errors.lerp_(errors.mean(dim=1, keepdim=True), _ROW_MEAN_SHARE)
        return float((errors * self.costs).sum().nan_to_num(math.inf))


def _problem(trial: Trial, measured: Measured, sample: _Sample, transform: InputTransform) -> _Problem:
    job, ones = trial.job, torch.ones_like(sample.rows[0], dtype=torch.float64)
    if measured.inputs:
        stats = measured.inputs.transformed(transform)
        columns = squares = stats.hessian.diagonal()
        if job.calibrated and METHODS[job.choice.method].error_feedback:
            columns = _costs_with_feedback(stats, MethodOptions(embedding=trial.is_head))
    elif (given := _input_squares(trial, measured, ones.device)) is not None:
        columns = squares = transform.error_gains(given.double().sqrt())
    else:  # columns are balanced because the inputs of large columns tend to be small
        is_lookup = job.entry.role == "embedding"
        columns, squares = transform.error_gains(ones) if is_lookup else _balanced_costs(sample, transform), None
    costs = sample.matmul_costs[:, None] * columns + sample.lookup_costs[:, None] * transform.error_gains(ones)
    importance = squares.float() if squares is not None and _uses_inputs(job) else None
    return _Problem(transform.apply(sample.rows), costs, importance)


def _balanced_costs(sample: _Sample, transform: InputTransform) -> Tensor:
    """Equal costs for the transformed columns, at which the rows have the same power as before."""
    before, after = (
        rows.double().square().sum(1) @ sample.matmul_costs for rows in (sample.rows, transform.apply(sample.rows))
    )
    return (before / after).expand(sample.rows.shape[1])


def _costs_with_feedback(stats: ActivationStats, options: MethodOptions) -> Tensor:
    """What a column's rounding error costs once GPTQ's later columns have compensated for it."""
    try:
        decomposition = Decomposition.of(stats, options.damping_term(stats))
    except SingularHessianError:
        return stats.hessian.diagonal()
    return decomposition.roots.square()[decomposition.order.argsort()]
