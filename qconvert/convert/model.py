"""Converting one model: make the plan, fit it to a budget, write the output, publish it and report."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.calibration.dataset import TextDataset
from qconvert.checkpoint.destination import Destination, check_companion, write_side_output
from qconvert.checkpoint.inputs import InputFiles
from qconvert.checkpoint.merged import input_files
from qconvert.checkpoint.publishing import Output
from qconvert.checkpoint.source import PathLike
from qconvert.convert.options import QuantizeOptions
from qconvert.convert.resume import ResumeState
from qconvert.convert.writer import tensor_reports, write_output
from qconvert.execution.context import RunContext
from qconvert.formatting import plural
from qconvert.planning.collector import collector_paused
from qconvert.planning.gguf import mix_named
from qconvert.planning.jobs import TensorResult
from qconvert.planning.memory import check_memory
from qconvert.planning.plan import Plan, make_plan
from qconvert.planning.recipe import Recipe
from qconvert.planning.repacking import REPACK
from qconvert.planning.selection import scheme_name_for
from qconvert.readers.source import open_source
from qconvert.reports.quality import expected_loss_warning
from qconvert.reports.report import QuantizeReport, TensorReport
from qconvert.schemes.error_bounds import error_limit
from qconvert.targets import TARGETS

if TYPE_CHECKING:
    from qconvert.calibration.runner import SequentialRunner


def quantize_model(
    src: Path, output: PathLike | None, options: QuantizeOptions, run: RunContext, base: PathLike | None = None
) -> QuantizeReport:
    with collector_paused():
        source, executor = open_source(src, base), run.executor
    plan, inputs = make_plan(source, options.recipe, options.max_memory, options.imatrix), input_files(source)
    uses_text = isinstance(options.calibration.data, TextDataset | None)
    check_memory(plan, uses_text, lambda: executor.device.torch.type)
    name = default_name(plan.source.name, plan.recipe, plan.repacks)
    destination = Destination.choose(output, name, plan.is_folder, plan.deployment.arrangement.container.suffix)
    companions = plan.deployment.companion_files(destination.path)
    runner = cache(partial(_open_runner, plan, options, run))
    if options.recipe.has_budget:
        if not options.dry_run:  # fitting a budget is slow, so a bad destination is refused first
            _output(destination, inputs, plan, options.overwrite).check()
        with inputs.unchanged():
            plan = _fit_budget(plan, runner, run)
        check_memory(plan, uses_text, lambda: executor.device.torch.type)
    if options.write_recipe:
        write_side_output(options.write_recipe, plan.resolved_recipe().to_toml(), options.overwrite)

    results, device, notes = [TensorResult(job.entry) for job in plan.jobs], None, [*plan.source.notes, *plan.notes]
    if not options.dry_run:
        publisher = _output(destination, inputs, plan, options.overwrite)
        for file, text in companions.items():
            publisher.check()  # its own refusal comes first
            check_companion(file, text, options.overwrite)
        with publisher.staged(options.resume) as staging:
            executor.require([*plan.source.files, staging.path(Path())])
            state = ResumeState(plan, options.recipe, staging, run)
            calibrated = plan.recipe.kv_cache or any(job.calibrated for job in plan.jobs)
            results, tensors = write_output(plan, options, staging, state, runner() if calibrated else None, run)
            if calibrated:
                notes += [*runner().batches.notes, *_fallbacks(results), *executor.single_device_note("Calibration")]
            notes += [*state.notes, *_out_of_memory_note(executor.out_of_memory & plan.source.tensors.keys())]
            device = executor.description
        for file, text in companions.items():
            check_companion(file, text, options.overwrite)
            write_side_output(file, text, options.overwrite)

    if options.dry_run:
        tensors = tensor_reports(plan, results)
    tensors += [TensorReport.of(job.entry, [job.output], None) for job in plan.scale_jobs]
    return QuantizeReport(
        path=destination.path,
        layout=plan.target.name,
        loading=plan.deployment.load_commands(str(destination.path), plan.manifest.entries),
        tensors=tensors,
        notes=[*notes, *_repacking_note(plan, results), *_too_coarse_warning(results), *expected_loss_warning(tensors)],
        dry_run=options.dry_run,
        device=device,
        file_bytes=None if plan.is_folder else plan.weights_bytes,
    )


def default_name(source: str, recipe: Recipe, repacks: bool = False) -> str:
    """The output's name if the user gives none. The scheme is named as the user typed it."""
    scheme = "mixed" if recipe.has_budget else recipe.settings.scheme
    scheme = scheme or ("repacked" if repacks else scheme_name_for(recipe.settings, TARGETS[recipe.layout]))
    if recipe.layout == "gguf":
        mix = mix_named(scheme_name_for(recipe.settings, TARGETS["gguf"]))
        return re.sub(r"(?i)[.-](b?f16|f32)$", "", source) + f".{mix.name}"
    suffix = "" if recipe.layout == "native" else f"-{recipe.layout}"
    return f"{source}.{scheme.strip().lower().replace(':', '-')}{suffix}"


def _output(destination: Destination, inputs: InputFiles, plan: Plan, overwrite: bool) -> Output:
    names = [*plan.manifest.shards, plan.manifest.adapter, *plan.written_files, *plan.copied_files]
    with inputs.unchanged():
        side_bytes = sum((plan.source.path / name).stat().st_size for name in plan.copied_files)
    return Output(destination, inputs, names, plan.weights_bytes + side_bytes, overwrite)


def _open_runner(plan: Plan, options: QuantizeOptions, run: RunContext) -> SequentialRunner:
    device = run.executor.device  # first, so that the GPU starts while torch is imported
    from qconvert.calibration.runner import SequentialRunner

    return SequentialRunner(plan, device, options.calibration, run.progress)


def _fit_budget(plan: Plan, runner: Callable[[], SequentialRunner], run: RunContext) -> Plan:
    run.executor.require(plan.source.files)
    run.executor.open()
    from qconvert.convert.budget import fit_budget, weight_losses

    if not plan.recipe.calibration:
        return fit_budget(plan, partial(weight_losses, run, plan.in_flight))
    from qconvert.convert.budget_calibrated import output_losses

    return fit_budget(plan, lambda jobs: output_losses(runner(), jobs))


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
