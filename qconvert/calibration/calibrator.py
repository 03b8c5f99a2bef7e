"""Rounding and writing a block's tensors, for the inputs that they meet."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from qconvert.calibration.gathering import gather
from qconvert.calibration.tour import Tour
from qconvert.calibration.walking import Pair
from qconvert.calibration.weights import Loan
from qconvert.engine.converter import Converter, finite_matrix
from qconvert.engine.fold_survey import vectors_of
from qconvert.engine.measure import decoded_matrix, measure
from qconvert.engine.scale_survey import shared_scale
from qconvert.engine.views import Rescaling
from qconvert.passes.awq import Reader, Sharing
from qconvert.passes.calibrated import Approach, quantize_calibrated, scales_for
from qconvert.passes.feedback import Unsolvable
from qconvert.passes.inputs import Inputs, output_error
from qconvert.passes.pipeline import quantize_matrix
from qconvert.planning.folding import Link
from qconvert.planning.plan import Job, Outcome, Plan
from qconvert.schemes.quality import ceiling

_UNSEEN = "no usable calibration input reached it, so it was rounded without"
_PARTLY_SEEN = "no usable calibration input reached some of its rows, which were rounded without"
_SURVEYED_BATCHES = 4


def calibrate(plan: Plan, tour: Tour, converter: Converter, done: Callable[[int], None]) -> list[Outcome]:
    """Do the calibrated jobs. That changes the converter's fold vectors and shared scales, so others come after."""
    calibrator = _Calibrator(plan, converter, done)
    jobs = {job.record.name: job for job in plan.jobs if job.calibrated}
    for job in tour.walk(jobs, calibrator.visit, beside_original=bool(calibrator.drift)):
        calibrator.convert(job, [])
    return calibrator.outcomes


class _Calibrator:
    def __init__(self, plan: Plan, converter: Converter, done: Callable[[int], None]) -> None:
        assert plan.recipe.calibration
        self._plan, self._converter, self._device, self._done = plan, converter, converter.device, done
        self._jobs = {job.record.name: job for job in plan.jobs}
        self.drift = plan.recipe.calibration.drift if any(job.choice.method == "gptq" for job in plan.jobs) else 0
        self.outcomes: list[Outcome] = []
        self._written: set[str] = set()
        self._used: set[str] = set()
        """The vectors that have been folded into a written tensor."""

    def visit(self, loan: Loan, pairs: list[Pair], pending: dict[str, Job]) -> None:
        """With drift a block goes in stages, so that each layer sees those before it as they were rounded."""
        found = None
        if not self.drift or self._links(pending):
            surveyed = pairs[:: max(1, len(pairs) // _SURVEYED_BATCHES)] if self.drift else pairs
            found = gather(loan, surveyed, pending, staged=False)
            self._fold(found, pending)
            found = None if self.drift else found
        while pending and (found := found or gather(loan, pairs, pending, staged=bool(self.drift))):
            while found:
                name = next(iter(found))
                loan.replace({name: self.convert(pending.pop(name), found.pop(name))})

    def _links(self, pending: dict[str, Job]) -> list[Link]:
        return [
            link
            for link in self._plan.folding.links
            if pending.keys() >= set(link.readers) and self._used.isdisjoint((link.rows_vector, link.columns_vector))
        ]

    def _matrix(self, job: Job) -> tuple[Tensor, str]:
        tensor, checksum = self._device.load(job.source)
        return finite_matrix(tensor, job.source, job.record.view), checksum

    def _fold(self, found: dict[str, list[Inputs]], pending: dict[str, Job]) -> None:
        """Choose again, now with data, the column scales that are folded within this block."""
        device, vectors = self._device, self._converter.vectors
        links = [link for link in self._links(pending) if any(map(found.get, link.readers))]
        for link in links:
            jobs = [pending[name] for name in link.readers if found.get(name)]
            readers = [Reader(self._matrix(job)[0], job.form, found[job.record.name]) for job in jobs]
            balance = torch.frombuffer(bytearray(vectors[link.columns_vector]), dtype=torch.float32).to(device.torch)
            sharing = Sharing(link.repeats, link.head_size)
            scales = scales_for(readers, jobs[0].choice.method, balance, sharing, device.kernels)
            own = scales.view(-1, link.repeats, link.head_size)[:, 0].reshape(-1).cpu()
            vectors.update(vectors_of(link, own, self._plan, device))
        for names in self._plan.scale_sharers if links else ():
            if not pending.keys().isdisjoint(names) and self._written.isdisjoint(names):
                scale = shared_scale([self._jobs[name] for name in names], vectors, device)
                self._converter.outer_scales.update(dict.fromkeys(names, scale))

    def _approaches(self, method: str) -> Iterator[tuple[Approach, str | None]]:
        """From the best to the safest, each with what it gives up."""
        yield Approach(method, self.drift), None
        if method == "gptq":
            yield Approach(method, self.drift, 0.1), "it needed more damping"
            yield Approach(method, 0, 0.1), "it needed more damping, and no drift correction"
        if method != "search":
            yield Approach("search"), f"{method} took it too far from the original, so its scales were only searched"

    def convert(self, job: Job, inputs: list[Inputs]) -> Tensor:
        """Write a tensor, within the limits that `verify` will hold it to, and return it decoded."""
        record, form, converter = job.record, job.form, self._converter
        source, checksum = self._matrix(job)
        with self._device.computing(record.name) as kernels:
            fold = Rescaling.of(record.fold, converter.vectors, source.device) if record.fold else None
            matrix, outer = fold.apply(source) if fold else source, converter.outer_scale(record.name)
            folded = [one.through(fold.rows, fold.columns) for one in inputs] if fold else inputs
            for approach, fallback in self._approaches(job.choice.method) if inputs else ():  # noqa: B007
                try:
                    weight = quantize_calibrated(matrix, form, folded, approach, kernels, outer)
                except Unsolvable:
                    continue
                decoded = decoded_matrix(weight, fold, kernels)
                found = measure(source, decoded, weight, fold, record.rounding, kernels)
                limit = min(found.bound, ceiling(form.scheme, record.rounding))
                if found.error.relative <= limit and found.ruined_row is None:
                    break
            else:
                fallback = "calibration took it too far from the original, so it was not used" if inputs else _UNSEEN
                weight = quantize_matrix(matrix, form, "search", kernels, None, outer, detachable=True)
                decoded = decoded_matrix(weight, fold, kernels)
                found = measure(source, decoded, weight, fold, record.rounding, kernels)
                converter.require_within(found.bound, found.error, source, weight, record.name)
            if sum(one.rows.stop - one.rows.start for one in inputs) < len(source):
                fallback = fallback or _PARTLY_SEEN
            error = output_error(source, decoded, inputs) if inputs else None
            parts = converter.parts(weight, record.name, kernels)
        outcome = converter.write(job, parts, checksum, found.error)
        self.outcomes.append(replace(outcome, output_error=error, fallback=fallback))
        self._written.add(record.name)
        self._used.update(record.fold.vectors if record.fold else ())
        self._done(job.source.nbytes)
        return decoded
