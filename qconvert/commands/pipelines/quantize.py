"""`quantize` for a pipeline. All components are planned before any work, and published together."""

from __future__ import annotations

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
from qconvert.commands.pipelines.components import joined_notes, joined_tensors, kept_report, load_command, own_files
from qconvert.containers.files import require_valid_names, stream, whole_file
from qconvert.convert.card import model_card
from qconvert.convert.model import default_name, quantize_model
from qconvert.convert.options import QuantizeOptions
from qconvert.convert.writer import copy_files
from qconvert.errors import QConvertError
from qconvert.execution.context import RunContext, Stage
from qconvert.planning.components import component_recipes
from qconvert.planning.memory import check_memory
from qconvert.planning.plan import Plan, make_plan
from qconvert.planning.recipe import Recipe
from qconvert.planning.selection import NothingQuantizedError
from qconvert.readers.checkpoint import open_quantized
from qconvert.readers.source import open_source
from qconvert.reports.card import REPOSITORY
from qconvert.reports.report import QuantizeReport, Report
from qconvert.version import __version__


def quantize_pipeline(path: Path, output: PathLike | None, options: QuantizeOptions, run: RunContext) -> QuantizeReport:
    recipe, executor = options.recipe.for_model(None), run.executor
    if recipe.layout == "gguf":
        raise QConvertError(
            f"{path} is a pipeline, and a GGUF file holds one model. Give the diffusion model's single-file "
            "checkpoint, as ComfyUI uses it."
        )
    require_intact_weights(path)
    pipeline = open_pipeline(path)
    inputs = pipeline.input_files()
    plans, reports = _plans(pipeline, recipe, options.max_memory, run)
    copied, redundant = [name for name in pipeline.side_files if name != folder.CARD], list(pipeline.redundant_weights)
    for component in reports:
        files, others = own_files(pipeline, component)
        copied, redundant = copied + files, redundant + others
    require_valid_names(path, copied)
    destination = Destination.choose(output, default_name(folder_name(path), recipe), is_folder=True)

    device = None
    if options.dry_run:
        for component, plan in plans.items():
            component_options = replace(options, recipe=plan.recipe, write_recipe=None)
            reports[component] = quantize_model(plan.source.path, None, component_options, run)
        if options.write_recipe:
            write_side_output(options.write_recipe, recipe.to_toml(), options.overwrite)
    else:
        shards = [f"{component}/{name}" for component, plan in plans.items() for name in plan.manifest.shards]
        # With a budget the planned size is only an estimate, so each component checks the free space itself.
        planned = 0 if recipe.has_budget else sum(plan.weights_bytes for plan in plans.values())
        nbytes = planned + sum((path / name).stat().st_size for name in copied)
        publisher = Output(destination, inputs, [*shards, *copied, folder.CARD], nbytes, options.overwrite)
        with publisher.staged(options.resume) as staging:
            device = executor.description
            facts = {
                "qconvert's version": __version__,
                "the source": stamps(path, pipeline.files),
                "the options": recipe.to_json() | {"max_memory": options.max_memory},
            }
            staging.journal.check_inputs(facts | executor.facts)
            checksums: dict[str, str] = {}
            for component, plan in plans.items():
                reports[component], written = _convert_component(component, plan, staging, options, run)
                checksums |= written
            executor.require([path, staging.path(Path())])
            with Stage(RunContext(executor), 0) as stage:
                checksums |= dict(zip(copied, copy_files(path, copied, staging, stage)(), strict=True))
            side_files = {name: checksum for name, checksum in checksums.items() if name not in shards}
            whole = Report(path=path, layout=recipe.layout, tensors=joined_tensors(reports))
            card = model_card(
                path, None, plans.values(), options, whole, [_load_command(Path(REPOSITORY), plans, copied)]
            )
            side_files[folder.CARD] = staging.write(Path(folder.CARD), card)
            staging.write(Path(FOLDER_MANIFEST), PipelineManifest(list(plans), shards, side_files).to_bytes())

    missing = (f"WARNING: {folder.PIPELINE_INDEX} names {c}, which has no folder in {path}." for c in pipeline.absent)
    notes = [*folder.skipped_weights_notes(redundant), *pointer_warnings(path, copied), *missing]
    reports = {component: reports[component] for component in pipeline.models}
    return QuantizeReport(
        path=destination.path,
        layout=recipe.layout,
        loading=[_load_command(destination.path, plans, copied)],
        tensors=joined_tensors(reports),
        notes=[*joined_notes(reports), *notes],
        dry_run=options.dry_run,
        device=device,
    )


def _plans(
    pipeline: Pipeline, recipe: Recipe, max_memory: int | None, run: RunContext
) -> tuple[dict[str, Plan], dict[str, Report]]:
    """A plan for each component that is quantized, and a report for each that is copied."""
    sources = {component: open_source(pipeline.path / component) for component in pipeline.models}
    plans, kept = {}, {}
    for component, choice in component_recipes(recipe, sources).items():
        try:
            if isinstance(choice, str):
                kept[component] = kept_report(sources[component], choice)
            else:
                plans[component] = make_plan(sources[component], choice, max_memory)
                check_memory(plans[component], uses_text=False, device_type=lambda: run.executor.device.torch.type)
        except NothingQuantizedError:
            kept[component] = kept_report(sources[component], "component with nothing to quantize")
        except QConvertError as error:
            raise QConvertError(f"In {component}: {error}") from None
    if not plans:
        reasons = "; ".join(f"{c}: {next(iter(report.kept()), 'no tensors')}" for c, report in kept.items())
        raise QConvertError(
            f"Nothing would be quantized ({reasons or 'no component has weights'}). "
            "--set COMPONENT=SCHEME picks a component by name."
        )
    return plans, kept


def _load_command(path: Path, plans: Mapping[str, Plan], copied: Sequence[str]) -> str:
    return load_command(path, [*(name for plan in plans.values() for name in plan.manifest.shards), *copied])


def _convert_component(
    component: str, plan: Plan, staging: Staging, options: QuantizeOptions, run: RunContext
) -> tuple[Report, dict[str, str]]:
    """Convert a component, unless an interrupted run already did. Returns its report and its files' checksums."""
    directory = staging.path(Path(component))

    def checksums() -> dict[str, str]:
        return {f"{component}/{name}": stream(whole_file(directory / name)) for name in folder.list_files(directory)}

    if directory.exists():
        if {"component": component, "files": (found := checksums())} in staging.journal.earlier:
            checkpoint = open_quantized(directory)
            tensors = [checkpoint.tensor_report(r, checkpoint.recorded_error(n)) for n, r in checkpoint.entries.items()]
            notes = ["Resumed: already converted."]
            return Report(path=directory, layout=plan.target.name, tensors=tensors, notes=notes), found
        shutil.rmtree(directory)
    staging.resumable = True
    try:
        own = replace(options, recipe=plan.recipe, resume=True, writes_card=False)
        report = quantize_model(plan.source.path, directory, own, run)
    except BaseException as error:
        vars(error).pop("__notes__", None)  # they name the component's staging folder, not the pipeline's
        raise
    staging.journal.append({"component": component, "files": (found := checksums())})
    return report, found
