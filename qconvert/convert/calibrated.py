"""Calibrated quantization: quantizing and writing the model block by block, using activation statistics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path

from qconvert.calibration.blockwise_model import MaterializedBlock
from qconvert.calibration.forward_threads import Call
from qconvert.calibration.hessians import BlockInputs, collect_hessians
from qconvert.calibration.runner import SequentialRunner
from qconvert.containers.files import new_checksum
from qconvert.convert.calibrated_head import Attempt, convert_head
from qconvert.convert.converter import TensorConverter
from qconvert.convert.matrices import Chunks, finite_matrix
from qconvert.convert.prepass import smoothing_vectors
from qconvert.convert.resume import JournalStep, ResumeState
from qconvert.methods import DEFAULT_METHOD, METHODS
from qconvert.methods.activation_stats import ActivationStats, output_error
from qconvert.methods.awq import Consumer, GqaScaleSharing
from qconvert.methods.batching import experts_per_batch
from qconvert.methods.gptq import SingularHessianError
from qconvert.methods.options import MethodOptions
from qconvert.methods.quantize_matrix import calibrated_scales, quantize_matrices, quantize_matrix
from qconvert.models.smoothing import SmoothingGroup
from qconvert.planning.head_calibration import head_chunk_rows, is_head
from qconvert.planning.jobs import TensorJob, TensorResult
from qconvert.planning.plan import Plan
from qconvert.planning.repacking import REPACK
from qconvert.weights.measure import decoded_matrix, measure
from qconvert.weights.quantized import QuantizedWeight
from qconvert.weights.transform import InputTransform
from qconvert.weights.views import FoldScales

_NO_INPUTS_NOTE = "no usable calibration input reached it, so it was rounded without calibration"
_REJECTED_NOTE = "calibration moved it too far from the original, so it was rounded without calibration"
_PARTIAL_INPUTS_NOTE = "no usable calibration input reached some of its rows, which were rounded without calibration"
_BATCHES_FOR_SCALES = 4

Value = TypeVar("Value")


def calibrate(
    plan: Plan, runner: SequentialRunner, converter: TensorConverter, state: ResumeState, advance: Callable[[int], None]
) -> None:
    """Run the calibrated jobs. This changes the converter's fold vectors, so all other jobs must come afterwards."""
    state.journal.check_inputs({"the calibration": fingerprint(runner.batches.calls)})
    calibrator = _Calibrator(plan, converter, state, advance)
    jobs = {job.entry.name: job for job in plan.jobs if job.calibrated}
    for unreached in runner.for_each_block(jobs, calibrator.visit, with_original=bool(calibrator.drift)):
        if unreached.entry.name not in state.results:
            state.record(JournalStep(calibrator.convert([(unreached, [])])))


def fingerprint(calls: Sequence[Call]) -> dict[str, str]:
    """Checksums of the model's inputs and module classes. The weights are checked with the source."""
    data, model = new_checksum(), new_checksum()
    for path, leaf in tree_flatten_with_path([(call.arguments, call.keywords) for call in calls])[0]:
        if isinstance(leaf, Tensor):
            data.update(f"{path} {leaf.dtype} {leaf.shape}".encode())
            dense = leaf.to_dense().cpu().contiguous()
            data.update(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data)
        else:
            data.update(f"{path} {leaf if isinstance(leaf, int | float | str) else type(leaf).__name__}".encode())
    if isinstance(module := calls[0].function, torch.nn.Module):
        model.update(str([(name, type(inner).__name__) for name, inner in module.named_modules()]).encode())
    return {"its data": data.hexdigest(), "its model": model.hexdigest()}


def _changes(before: Mapping[str, Value], after: Mapping[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in after.items() if before.get(name) != value}


def _next_batch(jobs: Sequence[TensorJob], found: Mapping[str, list[ActivationStats]]) -> list[TensorJob]:
    """The first job. If it is one expert, then also as many like it as the method can solve together."""

    def kind(job: TensorJob) -> object:
        separate = job.entry.role == "expert" and len(job.source.shape) == 2
        batched = separate and found[job.entry.name] and METHODS[job.choice.method].batched_function
        return (job.qspec, job.choice.method) if batched else job.entry.name

    first = kind(jobs[0])
    return list(islice((job for job in jobs if kind(job) == first), experts_per_batch(*jobs[0].qspec.shape)))


@dataclass(frozen=True)
class _Loaded:
    job: TensorJob
    inputs: list[ActivationStats]
    source: Tensor
    checksum: str
    fold: FoldScales | None

    def folded(self, options: MethodOptions) -> tuple[Tensor, MethodOptions]:
        """The matrix and its statistics, with the folded scales applied."""
        if not (fold := self.fold):
            return self.source, options
        stats = [each.transformed(InputTransform(fold.columns), fold.rows) for each in options.stats]
        return fold.apply(self.source), replace(options, stats=stats)


class _Calibrator:
    def __init__(
        self, plan: Plan, converter: TensorConverter, state: ResumeState, advance: Callable[[int], None]
    ) -> None:
        assert plan.recipe.calibration
        self._plan, self._converter, self._device, self._advance = plan, converter, converter.device, advance
        methods = {job.choice.method for job in plan.jobs if not is_head(job.entry)} - {REPACK}
        feedback = any(METHODS[method].error_feedback for method in methods)
        self.drift = plan.recipe.calibration.drift if feedback else 0
        self._state, self._visits = state, 0
        self._used: set[str] = set()
        """The fold vectors of written tensors, which can no longer change."""

    def visit(self, block: MaterializedBlock, batches: BlockInputs, pending: dict[str, TensorJob]) -> None:
        """Quantize a block's pending tensors, or read them back if an interrupted run has finished them."""
        converter, self._visits = self._converter, self._visits + 1
        if step := self._state.restored.get(key := f"block {self._visits}"):
            converter.vectors.update(step.vectors)
            converter.outer_scales.update(step.outer_scales)
            for result in step.results:
                self._install(block, pending.pop(result.entry.name))
            return
        vectors, scales = dict(converter.vectors), dict(converter.outer_scales)
        results = list(self._solve(block, batches, pending))
        changed = _changes(vectors, converter.vectors), _changes(scales, converter.outer_scales)
        self._state.record(JournalStep(results, *changed), key)

    def _solve(
        self, block: MaterializedBlock, batches: BlockInputs, pending: dict[str, TensorJob]
    ) -> Iterator[TensorResult]:
        """With drift correction, layers are quantized in order, and each sees the quantized layers before it."""
        found = None
        if not self.drift or self._groups(pending):
            sample = batches.sample(_BATCHES_FOR_SCALES) if self.drift else batches
            found = collect_hessians(block, sample, pending, staged=False)
            self._refit_folded_scales(found, pending)
            found = None if self.drift else found
        while pending and (found := found or collect_hessians(block, batches, pending, staged=bool(self.drift))):
            while found:
                jobs = _next_batch([pending[name] for name in found], found)
                yield from self.convert([(job, found.pop(job.entry.name)) for job in jobs])
                for job in jobs:
                    self._install(block, pending.pop(job.entry.name))

    def _install(self, block: MaterializedBlock, job: TensorJob) -> None:
        if not is_head(job.entry):  # no layer reads a head's output
            block.replace({job.entry.name: self._as_stored(job)})
        self._used.update(job.entry.fold.vectors if job.entry.fold else ())

    def _as_stored(self, job: TensorJob) -> Tensor:
        """Read a written tensor back and decode it. Fresh and resumed runs both continue from this, bit for bit."""
        device, converter = self._device, self._converter
        parts = {key: device.load(converter.staging.location(target))[0] for key, target in job.outputs.items()}
        with device.computing(job.entry.name) as kernels:
            weight = converter.target.codec_for(job.entry).read_with_low_rank(job.qspec, parts, kernels)
            return decoded_matrix(weight, converter.fold(job), kernels)

    def _groups(self, pending: dict[str, TensorJob]) -> list[SmoothingGroup]:
        """The smoothing groups whose consumers are all pending, and whose vectors can still change."""
        return [
            group
            for group in self._plan.smoothing.groups
            if pending.keys() >= set(group.consumers)
            and self._used.isdisjoint((group.rows_vector, group.columns_vector))
        ]

    def _matrix(self, job: TensorJob) -> tuple[Tensor, str]:
        tensor, checksum = self._device.load(job.source)
        return finite_matrix(tensor, job.source, job.entry.view), checksum

    def _refit_folded_scales(self, found: dict[str, list[ActivationStats]], pending: dict[str, TensorJob]) -> None:
        """Recompute this block's folded column scales from the activation statistics."""
        device, vectors = self._device, self._converter.vectors
        groups = [group for group in self._groups(pending) if any(map(found.get, group.consumers))]
        for group in groups:
            jobs = [pending[name] for name in group.consumers if found.get(name)]
            consumers = [Consumer(self._matrix(job)[0], job.qspec, found[job.entry.name]) for job in jobs]
            balance = torch.frombuffer(bytearray(vectors[group.columns_vector]), dtype=torch.float32).to(device.torch)
            sharing = GqaScaleSharing(group.repeats, group.head_size)
            scales = calibrated_scales(jobs[0].choice.method, consumers, balance, sharing, device.kernels)
            producer_scales = scales.view(-1, group.repeats, group.head_size)[:, 0].reshape(-1).cpu()
            vectors.update(smoothing_vectors(group, producer_scales, self._plan, device))

    def _attempts(self, job: TensorJob, stats: Sequence[ActivationStats]) -> Iterator[Attempt]:
        """Methods and options to try in turn, from the most accurate to the safest, each with a note for the user."""
        method, data_free = job.choice.method, self._converter.method_options(job)
        options = replace(data_free, stats=stats, embedding=is_head(job.entry))
        excess = f"{method} moved it too far from the original, so"
        if stats:
            yield method, replace(options, drift=self.drift), None
            if METHODS[method].error_feedback:
                yield method, replace(options, drift=self.drift, damping=0.1), f"{excess} more damping was used"
                if not options.embedding:
                    yield method, replace(options, damping=0.1), f"{excess} drift correction was left out"
            if method != DEFAULT_METHOD:
                yield DEFAULT_METHOD, options, f"{excess} its scales were only searched"
        yield DEFAULT_METHOD, replace(data_free, optional_low_rank=True), _REJECTED_NOTE if stats else _NO_INPUTS_NOTE

    def convert(self, batch: Sequence[tuple[TensorJob, list[ActivationStats]]]) -> list[TensorResult]:
        """Quantize and write some tensors, each with the first attempt that `verify` will accept."""
        for job, _ in batch:
            self._converter.fix_shared_scale(self._plan.scale_sets.get(job.entry.name, ()))
        job, inputs = batch[0]
        if rows := head_chunk_rows(job):
            shared = [replace(stats, rows=slice(None)) for stats in inputs[:1]]
            chunks = Chunks(job, self._device, rows)
            results = [convert_head(self._converter, chunks, shared, self._attempts(job, shared))]
        else:
            loaded = [_Loaded(job, inputs, *self._matrix(job), self._converter.fold(job)) for job, inputs in batch]
            results = list(map(self._convert_whole, loaded, self._first_attempts(loaded)))
        self._advance(sum(job.source.nbytes for job, _ in batch))
        return results

    def _first_attempts(self, batch: Sequence[_Loaded]) -> Sequence[QuantizedWeight | None]:
        """The results of a batch that is solved together. If a Hessian is singular, each is left to be solved alone."""
        if len(batch) > 1:
            job = batch[0].job
            with self._device.computing(job.entry.name) as kernels, suppress(SingularHessianError):
                matrices = (each.folded(next(self._attempts(each.job, each.inputs))[1]) for each in batch)
                return quantize_matrices(matrices, job.qspec, job.choice.method, kernels)
        return [None] * len(batch)

    def _convert_whole(self, loaded: _Loaded, first_attempt: QuantizedWeight | None) -> TensorResult:
        job, inputs, source, fold = loaded.job, loaded.inputs, loaded.source, loaded.fold
        entry, converter = job.entry, self._converter
        with self._device.computing(entry.name) as kernels:

            def quantize(method: str, options: MethodOptions) -> QuantizedWeight:
                matrix, options = loaded.folded(options)
                return quantize_matrix(matrix, job.qspec, method, kernels, options)

            for index, (method, options, fallback) in enumerate(self._attempts(job, inputs)):  # noqa: B007
                with suppress(SingularHessianError):
                    weight = first_attempt if first_attempt and not index else quantize(method, options)
                    decoded = decoded_matrix(weight, fold, kernels)
                    if (found := measure(source, decoded, weight, fold, entry.rounding, kernels)).acceptable:
                        break
            converter.require_correct(found, [source], job)
            if sum(s.rows.stop - s.rows.start for s in inputs) < len(source):
                fallback = fallback or _PARTIAL_INPUTS_NOTE
            error = output_error(source, decoded, inputs) if inputs else None
            parts = converter.parts(weight, entry, kernels)
        result = converter.write(job, parts, loaded.checksum, found.error)
        return replace(result, output_error=error, fallback=fallback)
