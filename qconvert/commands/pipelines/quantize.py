"""`quantize` for a pipeline. All components are planned before any work, and published together."""

from __future__ import annotations

import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint import folder
from qconvert.checkpoint.destination import Destination, write_side_output
from qconvert.checkpoint.journal import stamps
from qconvert.checkpoint.manifest import FOLDER_MANIFEST
from qconvert.checkpoint.pipeline import Pipeline, PipelineManifest, open_pipeline, require_intact_weights
from qconvert.checkpoint.publishing import Output
from qconvert.checkpoint.source import PathLike, folder_name, pointer_warnings
from qconvert.checkpoint.staging import Staging
from qconvert.commands.pipelines.components import as_kept, joined_notes, joined_tensors, own_files
from qconvert.containers.files import require_valid_names, stream, whole_file
from qconvert.convert.model import default_name, quantize_model
from qconvert.convert.options import QuantizeOptions
from qconvert.convert.writer import copy_files
from qconvert.errors import QConvertError
from qconvert.planning.components import component_recipes
from qconvert.planning.memory import check_memory
from qconvert.planning.plan import Plan, make_plan
from qconvert.planning.recipe import Recipe
from qconvert.planning.selection import NothingQuantizedError
from qconvert.readers.checkpoint import open_quantized
from qconvert.readers.source import open_source
from qconvert.reports.report import QuantizeReport, Report
from qconvert.runtime.context import RunContext, Stage
from qconvert.version import __version__


def quantize_pipeline(path: Path, output: PathLike | None, options: QuantizeOptions, run: RunContext) -> QuantizeReport:
    recipe, executor = options.recipe, run.executor
    require_intact_weights(path)
    pipeline = open_pipeline(path)
    inputs = pipeline.input_files()
    plans, reports = _plans(pipeline, recipe, options.max_memory)
    copied, old = list(pipeline.side_files), list(pipeline.redundant_weights)
    for component in reports:
        files, others = own_files(pipeline, component)
        copied, old = copied + files, old + others
    require_valid_names(path, copied)
    destination = Destination.choose(output, default_name(folder_name(path), recipe), is_folder=True)

    ran_on = None
    if options.dry_run:
        for component, plan in plans.items():
            own = replace(options, recipe=plan.recipe, write_recipe=None)
            reports[component] = quantize_model(plan.source.path, None, own, run)
        if options.write_recipe:
            write_side_output(options.write_recipe, recipe.to_toml(), options.overwrite)
    else:
        shards = [f"{component}/{name}" for component, plan in plans.items() for name in plan.manifest.shards]
        # Under a budget the plans are only a guess at the size. Each component checks its own again.
        planned = 0 if recipe.has_budget else sum(plan.weights_bytes for plan in plans.values())
        nbytes = planned + sum((path / name).stat().st_size for name in copied)
        with Output(destination, inputs, [*shards, *copied], nbytes, options.overwrite).staged(
            options.resume
        ) as staging:
            ran_on = executor.described
            facts = {
                "qconvert's version": __version__,
                "the source": stamps(path, pipeline.files),
                "the options": recipe.to_json() | {"max_memory": options.max_memory},
            }
            staging.journal.check_inputs(facts | executor.facts)
            checksums: dict[str, str] = {}
            for component, plan in plans.items():
                reports[component], written = _component(component, plan, staging, options, run)
                checksums |= written
            executor.require([path, staging.path(Path())])
            with Stage(RunContext(executor), 0) as stage:
                checksums |= dict(zip(copied, copy_files(path, copied, staging, stage)(), strict=True))
            side_files = {name: checksum for name, checksum in checksums.items() if name not in shards}
            staging.write(Path(FOLDER_MANIFEST), PipelineManifest(list(plans), shards, side_files).to_bytes())

    absences = (f"WARNING: {folder.PIPELINE_INDEX} names {c}, which has no folder in {path}." for c in pipeline.absent)
    reports = {component: reports[component] for component in pipeline.models}
    return QuantizeReport(
        path=destination.path,
        layout=recipe.layout,
        loading=[_loading(destination.path, plans, copied)],
        tensors=joined_tensors(reports),
        notes=[*joined_notes(reports), *folder.skipped_weights_notes(old), *pointer_warnings(path, copied), *absences],
        dry_run=options.dry_run,
        device=ran_on,
    )


def _plans(pipeline: Pipeline, recipe: Recipe, max_memory: int | None) -> tuple[dict[str, Plan], dict[str, Report]]:
    """A plan for each component that is quantized, and a report for each that is copied."""
    sources = {component: open_source(pipeline.path / component) for component in pipeline.models}
    plans, kept = {}, {}
    for component, fate in component_recipes(recipe, sources).items():
        try:
            if isinstance(fate, str):
                kept[component] = as_kept(sources[component], fate)
            else:
                plans[component] = make_plan(sources[component], fate, max_memory)
                check_memory(plans[component], on_text=False)
        except NothingQuantizedError:
            kept[component] = as_kept(sources[component], "component with nothing to quantize")
        except QConvertError as error:
            raise QConvertError(f"In {component}: {error}") from None
    if not plans:
        reasons = "; ".join(f"{c}: {next(iter(report.kept()), 'no tensors')}" for c, report in kept.items())
        raise QConvertError(
            f"Nothing would be quantized ({reasons or 'no component has weights'}). "
            "--set COMPONENT=SCHEME picks a component by name."
        )
    return plans, kept


def _loading(path: Path, plans: Mapping[str, Plan], copied: Sequence[str]) -> str:
    """Weights named as a variant, such as `model.fp16.safetensors`, are found only on request."""
    names = [*(name for plan in plans.values() for name in plan.manifest.shards), *copied]
    variants = (re.search(r"model\.(\w+)(-\d+-of-\d+)?\.(safetensors|bin)$", name) for name in names)
    variant = next((f", variant={match[1]!r}" for match in variants if match), "")
    return f"qconvert.from_pretrained({str(path)!r}{variant})"


def _component(
    component: str, plan: Plan, staging: Staging, options: QuantizeOptions, run: RunContext
) -> tuple[Report, dict[str, str]]:
    """Convert a component, unless a stopped run did. Gives its report, and the checksum of each of its files."""
    place = staging.path(Path(component))

    def checksums() -> dict[str, str]:
        return {f"{component}/{name}": stream(whole_file(place / name)) for name in folder.list_files(place)}

    if place.exists():
        if {"component": component, "files": (found := checksums())} in staging.journal.earlier:
            converted = open_quantized(place)
            tensors = [converted.tensor_report(r, converted.recorded_error(n)) for n, r in converted.entries.items()]
            return Report(path=place, layout=plan.target.name, tensors=tensors, notes=["Resumed: it was done."]), found
        shutil.rmtree(place)
    staging.resumable = True
    try:
        report = quantize_model(plan.source.path, place, replace(options, recipe=plan.recipe, resume=True), run)
    except BaseException as error:
        vars(error).pop("__notes__", None)  # they speak of the component's work folder, which lies in the pipeline's
        raise
    staging.journal.append({"component": component, "files": (found := checksums())})
    return report, found
