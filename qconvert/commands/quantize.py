"""`quantize`: plan, stream the jobs into a staged output, and publish it."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.inputs import CalibrationInputs
from qconvert.checkpoint.destination import Destination, check_side_output, write_side_output
from qconvert.checkpoint.inputs import InputFiles
from qconvert.checkpoint.pipeline import is_pipeline
from qconvert.checkpoint.publishing import Output
from qconvert.checkpoint.source import CONFIG, PathLike, local_path, locate
from qconvert.commands.pipelines.quantize import quantize_pipeline
from qconvert.convert.pipeline import write_output
from qconvert.convert.resume import ResumeState
from qconvert.errors import QConvertError, explained_os_errors
from qconvert.formatting import plural
from qconvert.layouts import LAYOUTS
from qconvert.planning.memory import check_memory
from qconvert.planning.plan import Plan, TensorResult, make_plan
from qconvert.planning.recipe import Recipe, Settings, parse_size
from qconvert.planning.repacking import REPACK
from qconvert.planning.selection import scheme_text
from qconvert.readers.source import open_source
from qconvert.reports.report import QuantizeReport, TensorReport
from qconvert.runtime.cluster import executor_for
from qconvert.runtime.executor import Executor
from qconvert.runtime.scheduler import Progress
from qconvert.schemes.error_bounds import ceiling

if TYPE_CHECKING:
    import torch

    from qconvert.calibration.runner import SequentialRunner


def quantize(
    src: PathLike,
    output: PathLike | None = None,
    *,
    scheme: str | None = None,
    group_size: int | None = None,
    activations: str | None = None,
    method: str | None = None,
    balance: bool | None = None,
    hadamard: bool | None = None,
    rank: int | None = None,
    calibration: PathLike | Iterable[object] | None = None,
    calibration_windows: int | None = None,
    calibration_length: int | None = None,
    model: torch.nn.Module | None = None,
    trust_remote_code: bool = False,
    skip: str | Iterable[str] = (),
    set: str | Iterable[str] | Mapping[str, str] = (),
    target_bits: float | None = None,
    target_size: int | str | None = None,
    recipe: PathLike | None = None,
    layout: str | None = None,
    device: str | torch.device = "auto",
    ray: str | None = None,
    max_memory: int | str | None = None,
    dry_run: bool = False,
    write_recipe: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> QuantizeReport:
    """Quantize a weights file, the folder of a model or a pipeline, or a Hub id, and return a report.

    A source that is already quantized keeps its codes where the layout can hold them.

    The keywords are the flags of `qconvert quantize`. One that is None takes its value from the recipe
    file, or else its default: the layout's usual scheme (nf4), the method "search", the layout "native".
    `calibration` may also be batches of inputs, and `model` the module that takes them, which is left unchanged.
    `progress` is called with the bytes done and the bytes in all. Raises QConvertError on bad input.
    """
    started = time.perf_counter()
    with explained_os_errors():
        if write_recipe is not None:
            if not dry_run:
                raise QConvertError("--write-recipe goes with --dry-run. A real run keeps its recipe in the manifest.")
            check_side_output(Path(write_recipe), ".toml", overwrite)
        settings = Settings(scheme, group_size, method, balance, hadamard, rank, activations=activations)
        options = Recipe() if recipe is None else Recipe.read(local_path(recipe))
        options = options.with_flags(
            settings, skip, set, layout=layout, target_bits=target_bits, target_size=target_size
        )
        options = options.with_calibration(calibration is not None, calibration_windows, calibration_length)
        if model is not None and not options.calibration:
            raise QConvertError("`model` is only run for calibration. Give its inputs as `calibration`.")
        request = CalibrationInputs.of(calibration, model, trust_remote_code)
        limit = None if max_memory is None else parse_size(max_memory)
        with executor_for(device, ray) as executor:
            each = partial(_quantize_model, request=request, limit=limit, executor=executor, progress=progress)
            whole = partial(quantize_pipeline, quantize=each, executor=executor, max_memory=limit)
            report = (whole if is_pipeline(src := locate(src)) else each)(
                src, output, options, dry_run=dry_run, write_recipe=write_recipe, resume=resume, overwrite=overwrite
            )
    return replace(report, seconds=time.perf_counter() - started)


def _quantize_model(
    src: Path, output: PathLike | None, options: Recipe,
    *, request: CalibrationInputs, limit: int | None, executor: Executor, progress: Progress | None,
    dry_run: bool = False, write_recipe: PathLike | None = None, resume: bool = False, overwrite: bool = False,
) -> QuantizeReport:  # fmt: skip
    plan = make_plan(open_source(src), options, limit)
    on_text = request.data is None or isinstance(request.data, TextDataset)
    check_memory(plan, on_text)
    destination = Destination.choose(output, _default_name(plan), plan.is_folder)
    inputs = InputFiles.of([plan.source.path], plan.source.shards, plan.source.side_paths)
    if not dry_run:
        _output(destination, inputs, plan, overwrite).check()  # before a budget takes its time
    runner = cache(partial(_runner, plan, request, executor, progress))
    if options.has_budget:
        executor.require(plan.source.files)
        with inputs.unchanged():
            plan = _fitted(plan, runner, executor, progress)
        check_memory(plan, on_text)

    if write_recipe is not None:
        write_side_output(Path(write_recipe), plan.resolved_recipe().to_toml(), overwrite)

    results, ran_on, remarks = [TensorResult(job.entry) for job in plan.jobs], None, []
    if not dry_run:
        with _output(destination, inputs, plan, overwrite).staged(resume) as staging:
            executor.require([*plan.source.files, staging.path(Path())])
            resume_state = ResumeState(plan, options, staging)
            resume_state.restore(executor, progress)
            calibrating = runner() if any(job.calibrated for job in plan.jobs) else None
            results = write_output(plan, staging, resume_state, calibrating, executor, progress)
            if calibrating:
                remarks = [
                    *calibrating.batches.notes,
                    *_fallbacks(results),
                    *executor.single_device_note("Calibration"),
                ]
            out_of_memory = executor.out_of_memory & plan.source.tensors.keys()
            ran_on, remarks = executor.described, [*remarks, *resume_state.remarks(), *_crowding(out_of_memory)]

    tensors = [
        TensorReport.of(result.entry, list(job.targets.values()), result.error, output_error=result.output_error)
        for job, result in zip(plan.jobs, results, strict=True)
    ]
    return QuantizeReport(
        path=destination.path,
        layout=plan.layout.name,
        loading=_loading(plan, destination.path),
        tensors=tensors,
        notes=[*plan.source.notes, *plan.notes, *remarks, *_repacking(plan, results), *_ruined(results)],
        dry_run=dry_run,
        device=ran_on,
    )


def _runner(plan: Plan, request: CalibrationInputs, executor: Executor, progress: Progress | None) -> SequentialRunner:
    opened = executor.device
    from qconvert.calibration.runner import SequentialRunner

    return SequentialRunner(plan, opened, request, progress)


def _fitted(plan: Plan, runner: Callable[[], SequentialRunner], executor: Executor, progress: Progress | None) -> Plan:
    executor.open()
    from qconvert.convert.budget import fit_budget, weight_losses

    if not plan.recipe.calibration:
        return fit_budget(plan, partial(weight_losses, executor, progress, plan.in_flight))
    from qconvert.convert.budget_calibrated import output_losses

    return fit_budget(plan, lambda jobs: output_losses(runner(), jobs))


def _default_name(plan: Plan) -> str:
    scheme = "mixed" if plan.recipe.has_budget else plan.recipe.settings.scheme
    scheme = scheme or ("repacked" if plan.repacks else scheme_text(plan.recipe.settings, plan.layout))
    suffix = "" if plan.layout.name == "native" else f"-{plan.layout.name}"
    return f"{plan.source.name}.{scheme.strip().lower().replace(':', '-')}{suffix}"


def _loading(plan: Plan, path: Path) -> list[str]:
    """Without its config, a checkpoint in a runtime's layout opens only here."""
    model, layout = (plan.source.config or {}) if CONFIG in plan.written_files else {}, plan.layout
    if not (layout.one_file or (CONFIG in plan.written_files and layout.serves(model))):
        layout = LAYOUTS["native"]
    return layout.loading(str(path), plan.manifest.entries, model)


def _output(destination: Destination, inputs: InputFiles, plan: Plan, overwrite: bool) -> Output:
    names = [*plan.manifest.shards, plan.manifest.adapter, *plan.written_files, *plan.copied_files]
    side_bytes = sum((plan.source.path / name).stat().st_size for name in plan.copied_files)
    return Output(destination, inputs, names, plan.weights_bytes + side_bytes, overwrite)


def _repacking(plan: Plan, results: Sequence[TensorResult]) -> list[str]:
    repacked = [result for job, result in zip(plan.jobs, results, strict=True) if job.choice.method == REPACK]
    if not repacked:
        return []
    worst = max(result.error.relative if result.error else 0 for result in repacked)
    loss = f" Rounding their scales to the layout's type cost a relative error of up to {worst:.1e}." if worst else ""
    return [f"{plural(len(repacked), 'tensor')} repacked, with the source's own codes.{loss}"]


def _crowding(names: Collection[str]) -> Iterator[str]:
    if names:
        yield (
            f"Memory ran out at {plural(len(names), 'tensor')}, which then went in smaller chunks. "
            "For the same bytes in every run, set a --max-memory that fits."
        )


def _fallbacks(results: Sequence[TensorResult]) -> Iterator[str]:
    names = defaultdict(list)
    for result in results:
        names[result.fallback].append(result.entry.name)
    for why, those in names.items():
        if why:
            others = f" and {len(those) - 1} more like it" if those[1:] else ""
            yield f"{those[0]}{others}: {why}."


def _ruined(results: Sequence[TensorResult]) -> list[str]:
    """A warning about tensors that were rounded correctly, but to a scheme that is too coarse for them."""
    ruined = [
        (result.error.relative, result.entry.name)
        for result in results
        if (qspec := result.entry.qspec)
        and result.error
        and result.error.relative > ceiling(qspec.scheme, result.entry.rounding)
    ]
    if not ruined:
        return []
    error, name = max(ruined)
    return [
        f"WARNING: the scheme is too coarse for {len(ruined)} of the tensors, and `verify` will fail them. The worst "
        f"is {name}, with a relative error of {error:.2f}. Use smaller blocks or more bits, with -s or --set."
    ]
