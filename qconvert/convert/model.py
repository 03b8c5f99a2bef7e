"""Converting one model: make the plan, fit it to a budget, write the output, publish it and report."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.calibration.dataset import TextDataset
from qconvert.checkpoint.destination import Destination, check_companion, write_side_output
from qconvert.checkpoint.merged import input_files
from qconvert.checkpoint.publishing import Output
from qconvert.checkpoint.source import Checkpoint, PathLike
from qconvert.checkpoint.staging import Staging
from qconvert.convert.budget.max_kl import first_estimate
from qconvert.convert.options import QuantizeOptions
from qconvert.convert.resume import ResumeState, input_facts
from qconvert.convert.within_kl import HeldOutText, convert_within_kl
from qconvert.convert.writer import tensor_reports, write_output
from qconvert.errors import QConvertError
from qconvert.execution.context import RunContext
from qconvert.formatting import plural
from qconvert.planning.collector import collector_paused
from qconvert.planning.gguf import mix_named
from qconvert.planning.jobs import TensorResult
from qconvert.planning.memory import check_memory
from qconvert.planning.plan import Plan, make_plan
from qconvert.planning.recipe import CalibrationConfig, Recipe
from qconvert.planning.repacking import REPACK
from qconvert.planning.selection import scheme_name_for
from qconvert.readers.source import open_source
from qconvert.reports.quality import expected_loss_warning
from qconvert.reports.report import QuantizeReport, TensorReport
from qconvert.schemes.error_bounds import error_limit
from qconvert.targets import TARGETS

if TYPE_CHECKING:
    from qconvert.calibration.runner import SequentialRunner
    from qconvert.convert.budget.fitting import Mixer
    from qconvert.convert.budget.losses import Scores, Trial

_SCORING_CALIBRATION = CalibrationConfig(windows=16, length=256)
"""The text that `--max-kl` generates to score the layers, if the conversion itself needs none."""


def quantize_model(
    src: Path, output: PathLike | None, options: QuantizeOptions, run: RunContext, base: PathLike | None = None,
    held_out: Callable[[Checkpoint], HeldOutText] | None = None,
) -> QuantizeReport:  # fmt: skip
    """`--max-kl` needs `held_out`."""
    with collector_paused():
        source = open_source(src, base)
    plan = make_plan(source, options.recipe, options.max_memory, options.imatrix)
    conversion = _Conversion(plan, options, run)
    conversion.check_memory(plan)
    name = default_name(plan.source.name, plan.recipe, plan.repacks)
    destination = Destination.choose(output, name, plan.is_folder, plan.deployment.arrangement.container.suffix)
    if options.recipe.has_budget:
        if not options.dry_run:  # fitting a budget is slow, so a bad destination is refused first
            conversion.output(plan, destination, options.overwrite).check()
        run.executor.require(plan.source.files)
        run.executor.open()
        from qconvert.convert.budget.fitting import Mixer, fit_size

        mixer = Mixer(plan, options.imatrix, conversion.scores)
        text = held_out(source) if held_out and options.recipe.max_kl else None
        if text and not options.dry_run:
            return conversion.publish(plan, destination, partial(conversion.within_kl, mixer, text))
        with conversion.inputs.unchanged():
            plan = _estimated_plan(mixer) if text else fit_size(mixer)
        conversion.check_memory(plan)
    if options.write_recipe:
        write_side_output(options.write_recipe, plan.resolved_recipe().to_toml(), options.overwrite)
    if options.dry_run:
        results = [TensorResult(job.entry) for job in plan.jobs]
        return _report(plan, destination, results, tensor_reports(plan, results))
    return conversion.publish(plan, destination, partial(conversion.write, plan))


class _Conversion:
    """What the stages of one command share. `plan` is the one before any budget."""

    def __init__(self, plan: Plan, options: QuantizeOptions, run: RunContext) -> None:
        self._plan, self._options, self._run, self.inputs = plan, options, run, input_files(plan.source)

    def check_memory(self, plan: Plan) -> None:
        uses_text = isinstance(self._options.calibration.data, TextDataset | None)
        check_memory(plan, uses_text, lambda: self._run.executor.device.torch.type)

    @cached_property
    def _runner(self) -> SequentialRunner:
        return self._open_runner(self._plan)

    def _open_runner(self, plan: Plan) -> SequentialRunner:
        device = self._run.executor.device  # first, so that the GPU starts while torch is imported
        from qconvert.calibration.runner import SequentialRunner

        return SequentialRunner(plan, device, self._options.calibration, self._run.progress)

    def scores(self, trials: list[Trial]) -> Scores:
        from qconvert.convert.budget.calibrated import output_losses
        from qconvert.convert.budget.losses import Scores, weight_losses

        plan, notes = self._plan, []
        if plan.recipe.calibration and trials:
            return output_losses(trials, plan, self._runner)
        if plan.recipe.max_kl and trials:
            plan = replace(plan, recipe=replace(plan.recipe, calibration=_SCORING_CALIBRATION))
            why = "running the model block by block does not fit in --max-memory"
            try:
                self.check_memory(plan)
                why = "the model could not generate a text block by block"
                runner = self._open_runner(plan)
            except QConvertError:
                notes = [f"The layers were scored by their weights alone: {why}."]
            else:
                return output_losses(trials, plan, runner)
        return Scores(weight_losses(trials, self._run, plan.in_flight), measured=False, notes=notes)

    def output(self, plan: Plan, destination: Destination, overwrite: bool) -> Output:
        names = [*plan.manifest.shards, plan.manifest.adapter, *plan.written_files, *plan.copied_files]
        with self.inputs.unchanged():
            side_bytes = sum((plan.source.path / name).stat().st_size for name in plan.copied_files)
        return Output(destination, self.inputs, names, plan.weights_bytes + side_bytes, overwrite)

    def publish(
        self, plan: Plan, destination: Destination, write: Callable[[Destination, Staging], QuantizeReport]
    ) -> QuantizeReport:
        overwrite, companions = self._options.overwrite, plan.deployment.companion_files(destination.path)
        publisher = self.output(plan, destination, overwrite)
        for file, text in companions.items():
            publisher.check()  # its own refusal comes first
            check_companion(file, text, overwrite)
        with publisher.staged(self._options.resume) as staging:
            report = write(destination, staging)
        for file, text in companions.items():
            check_companion(file, text, overwrite)
            write_side_output(file, text, overwrite)
        return report

    def write(self, plan: Plan, destination: Destination, staging: Staging) -> QuantizeReport:
        options, executor, notes = self._options, self._run.executor, []
        executor.require([*plan.source.files, staging.path(Path())])
        state = ResumeState(plan, options.recipe, staging, self._run)
        runner = self._runner if plan.recipe.kv_cache or any(job.calibrated for job in plan.jobs) else None
        results, tensors = write_output(plan, options, staging, state, runner, self._run)
        if runner:
            notes += [*runner.batches.notes, *_fallbacks(results), *executor.single_device_note("Calibration")]
        notes += [*state.notes, *_out_of_memory_note(executor.out_of_memory & plan.source.tensors.keys())]
        return _report(plan, destination, results, tensors, notes, executor.description)

    def within_kl(self, mixer: Mixer, text: HeldOutText, destination: Destination, staging: Staging) -> QuantizeReport:
        from qconvert.convert.calibrated import fingerprint

        def convert(plan: Plan, inner: Destination) -> QuantizeReport:
            self.check_memory(plan)
            with self.output(plan, inner, overwrite=True).staged(resume=True) as staged:
                return self.write(plan, destination, staged)

        executor, journal, seen = self._run.executor, staging.journal, []
        journal.check_inputs(input_facts(self._plan, self._options.recipe) | executor.facts)
        if self._plan.recipe.calibration:
            batches = self._runner.batches
            journal.check_inputs({"the calibration": fingerprint(batches.calls)})
            if batches.is_text:
                seen = [ids for call in batches.calls for ids in call.tensors()]
        with text.measuring(seen, executor.device) as meter:
            return convert_within_kl(mixer, convert, meter, staging)


def _estimated_plan(mixer: Mixer) -> Plan:
    """The first plan that `--max-kl` would try."""
    mix = first_estimate(mixer.options, mixer.plan.recipe.max_kl or 0)
    plan = mixer.plan_with(mix.schemes)
    note = (
        f"The KL divergence of this mix is estimated at {mix.loss:.2g}, and was not measured. "
        "A real run measures it, and may then choose a larger or a smaller mix."
    )
    return replace(plan, notes=[*plan.notes, *mixer.notes, note])


def _report(
    plan: Plan, destination: Destination, results: Sequence[TensorResult], tensors: list[TensorReport],
    notes: Sequence[str] = (), device: str | None = None,
) -> QuantizeReport:  # fmt: skip
    """Without a `device`, it is that of a dry run."""
    tensors += [TensorReport.of(job.entry, [job.output], None) for job in plan.scale_jobs]
    warnings = [*_repacking_note(plan, results), *_too_coarse_warning(results), *expected_loss_warning(tensors)]
    return QuantizeReport(
        path=destination.path,
        layout=plan.target.name,
        loading=plan.deployment.load_commands(str(destination.path), plan.manifest.entries),
        tensors=tensors,
        notes=[*plan.source.notes, *plan.notes, *notes, *warnings],
        dry_run=device is None,
        device=device,
        file_bytes=None if plan.is_folder else plan.weights_bytes,
    )


def default_name(source: str, recipe: Recipe, repacks: bool = False) -> str:
    """The output's name if the user gives none. The scheme is named as the user typed it."""
    scheme = "mixed" if recipe.has_budget else recipe.settings.scheme
    scheme = scheme or ("repacked" if repacks else scheme_name_for(recipe.settings, TARGETS[recipe.layout]))
    if recipe.layout == "gguf":
        mix = mix_named(scheme_name_for(recipe.settings, TARGETS["gguf"]))
        return re.sub(r"(?i)[.-](b?f16|f32)$", "", source) + f".{scheme if recipe.has_budget else mix.name}"
    suffix = "" if recipe.layout == "native" else f"-{recipe.layout}"
    return f"{source}.{scheme.strip().lower().replace(':', '-')}{suffix}"


def _repacking_note(plan: Plan, results: Sequence[TensorResult]) -> list[str]:
    repacked = [result for job, result in zip(plan.jobs, results, strict=True) if job.choice.method == REPACK]
    if not repacked:
        return []
    worst = max(result.error.relative if result.error else 0 for result in repacked)
    loss = f" Rounding their scales to the layout's type cost a relative error of up to {worst:.1e}." if worst else ""
    return [f"{plural(len(repacked), 'tensor')} repacked, with the source's own codes.{loss}"]


def _out_of_memory_note(names: Collection[str]) -> Iterator[str]:
    if names:
        yield (
            f"Memory ran out at {plural(len(names), 'tensor')}, which were retried in smaller chunks. "
            "For the same bytes in every run, set a --max-memory that fits."
        )


def _fallbacks(results: Sequence[TensorResult]) -> Iterator[str]:
    names = defaultdict(list)
    for result in results:
        names[result.fallback].append(result.entry.name)
    for why, affected in names.items():
        if why:
            others = f" and {len(affected) - 1} more like it" if affected[1:] else ""
            yield f"{affected[0]}{others}: {why}."


def _too_coarse_warning(results: Sequence[TensorResult]) -> list[str]:
    """A warning about tensors that were rounded correctly, but to a scheme that is too coarse for them."""
    too_coarse = [
        (result.error.relative, result.entry.name)
        for result in results
        if (qspec := result.entry.qspec)
        and result.error
        and result.error.relative > error_limit(qspec.scheme, result.entry.rounding)
    ]
    if not too_coarse:
        return []
    error, name = max(too_coarse)
    return [
        f"WARNING: the scheme is too coarse for {len(too_coarse)} of the tensors, and `verify` will fail them. The "
        f"worst is {name}, with a relative error of {error:.2f}. Use smaller blocks or more bits, with -s or --set."
    ]
