"""Running a plan's jobs into a staged output."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import KEPT_PART
from qconvert.checkpoint.folder import CARD
from qconvert.checkpoint.manifest import FOLDER_MANIFEST, conversion_id
from qconvert.checkpoint.staging import StagedFiles, Staging
from qconvert.convert.card import card_of_plan
from qconvert.convert.options import QuantizeOptions
from qconvert.convert.resume import PREPASS, JournalStep, ResumeState
from qconvert.convert.runtime_scales import write_runtime_scales
from qconvert.execution.context import RunContext, Stage
from qconvert.execution.executor import TaskBatch
from qconvert.fields import Json
from qconvert.planning.collector import OBJECTS_PER_JOB, collecting_only_new, collector_paused
from qconvert.planning.jobs import JobGroup, TensorResult
from qconvert.planning.plan import Plan
from qconvert.reports.report import TensorReport
from qconvert.targets import Target

if TYPE_CHECKING:
    from qconvert.calibration.runner import SequentialRunner
    from qconvert.execution.device import Device


def write_output(
    plan: Plan, options: QuantizeOptions, staging: Staging, state: ResumeState, runner: SequentialRunner | None,
    run: RunContext,
) -> tuple[list[TensorResult], list[TensorReport]]:  # fmt: skip
    """Run every job that is not finished, and write the other files. Returns each job's result and its report."""
    prepass_bytes = sum(plan.source.tensors[n].nbytes for group in plan.smoothing.groups for n in group.consumers)
    for shard in () if run.executor.remote else plan.shards:
        staging.reserve(shard.file, shard.size)
    with Stage(run, sum(job.source.nbytes for job in plan.jobs) + prepass_bytes, plan.in_flight) as stage:
        if state.results:
            stage.advance(sum(result.entry.source.nbytes for result in state.results.values()))
        # Copying needs no torch, so it starts now, and overlaps the seconds that the imports below take.
        wait_for_copies = stage.stream(partial(_copy, staging), state.remaining(job for job in plan.jobs if job.copied))
        has_card = plan.is_folder and options.writes_card
        copied = [name for name in plan.copied_files if not (has_card and name == CARD)]
        wait_for_files = copy_files(plan.source.path, copied, staging, stage)
        state.journal.check_inputs(run.executor.facts)
        from qconvert.convert.converter import TensorConverter
        from qconvert.convert.precompile import precompile
        from qconvert.convert.prepass import fold_vectors
        from qconvert.convert.trellis_time import announce_trellis_time

        if not run.executor.remote:
            precompile(plan.jobs, plan.target, run.executor.device)
            announce_trellis_time(
                [job for job in plan.jobs if job.entry.name not in state.results], run.executor.device
            )
        if prepass := state.restored.get(PREPASS):
            stage.advance(prepass_bytes)
        else:
            state.record(prepass := JournalStep(vectors=fold_vectors(plan, stage)), PREPASS)
        vectors, scales = dict(prepass.vectors), dict[str, float]()
        if runner and any(job.calibrated for job in plan.jobs):
            from qconvert.convert.calibrated import calibrate

            if run.executor.remote:
                wait_for_copies()  # only one machine may write to a file at a time
                state.journal.check_inputs({"the calibrating device": runner.device.kind})
            converter = TensorConverter(runner.device, plan.target, vectors, scales, staging)
            calibrate(plan, runner, converter, state, stage.advance)
        convert = partial(_convert, plan.target, vectors, scales, staging)
        with collecting_only_new(OBJECTS_PER_JOB * len(plan.jobs)):
            stage.compute(convert, state.remaining(job for job in plan.jobs if not job.copied))()
        wait_for_copies()
        side_files = dict(zip(copied, wait_for_files(), strict=True))

    results = [state.results[job.entry.name] for job in plan.jobs]
    tensors = tensor_reports(plan, results)
    scales_written = [TensorResult(entry) for entry in write_runtime_scales(plan, runner, staging)]
    side_files |= {name: staging.write(Path(name), data) for name, data in plan.written_files.items()}
    if has_card:
        side_files[CARD] = staging.write(Path(CARD), card_of_plan(plan, options, tensors))
    about = runner.batches.about if runner else None
    _write_headers_and_manifest(plan, results + scales_written, vectors, side_files, about, staging)
    return results, tensors


@collector_paused()
def tensor_reports(plan: Plan, results: Sequence[TensorResult]) -> list[TensorReport]:
    return [
        TensorReport.of(result.entry, list(job.outputs.values()), result.error, output_error=result.output_error)
        for job, result in zip(plan.jobs, results, strict=True)
    ]


def copy_files(root: Path, names: Sequence[str], staging: Staging, stage: Stage) -> Callable[[], list[str]]:
    """Start to copy files of a folder into the output. The results are their checksums."""
    tasks: TaskBatch[str, str] = TaskBatch(names, lambda _: 0, writes=lambda name: [staging.path(Path(name))])
    return stage.stream(lambda name: staging.copy_file(root / name, Path(name)), tasks)


def _copy(staging: StagedFiles, group: JobGroup) -> list[TensorResult]:
    checksums = ((job, staging.copy(job.source, job.outputs[KEPT_PART])) for job in group.jobs)
    return [job.finished(checksum, {KEPT_PART: checksum}) for job, checksum in checksums]


def _convert(
    target: Target, vectors: dict[str, bytes], scales: dict[str, float], staging: StagedFiles,
    device: Device, group: JobGroup,
) -> list[TensorResult]:  # fmt: skip
    from qconvert.convert.converter import TensorConverter

    converter = TensorConverter(device, target, vectors, scales, staging)
    converter.fix_shared_scale(*group.scale_sets)
    return converter.convert(group.jobs)


@collector_paused()
def _write_headers_and_manifest(
    plan: Plan, results: Sequence[TensorResult], vectors: Mapping[str, bytes], side_files: Mapping[str, str],
    calibration: Json | None, staging: Staging,
) -> None:  # fmt: skip
    """These come last, since they hold the checksums."""
    entries = [result.entry for result in results]
    manifest = replace(plan.manifest, id=conversion_id(entries), entries=entries, folds=vectors)
    for file, header in plan.headers(manifest).items():
        staging.write(file, header)
    for shard in plan.shards:
        os.truncate(staging.path(shard.file), shard.size)  # GGUF pads its last tensor
    facts = {
        "recipe": plan.resolved_recipe().to_json(),
        **({"calibration": calibration} if calibration else {}),
        **({"imatrix": plan.imatrix_checksum} if plan.imatrix_checksum else {}),
        "quantization_config": plan.target.config(entries),
    }
    pieces = manifest.file_pieces(facts, side_files, map(TensorResult.measurements, results))
    staging.write_pieces(Path(FOLDER_MANIFEST), pieces)
