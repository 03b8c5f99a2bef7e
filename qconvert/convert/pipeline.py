"""Running a plan's jobs into a staged output."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import KEPT_PART
from qconvert.checkpoint.manifest import FOLDER_MANIFEST, conversion_id
from qconvert.checkpoint.staging import StagedFiles, Staging
from qconvert.convert.resume import PREPASS, JournalStep, ResumeState
from qconvert.fields import Json
from qconvert.layouts import Layout
from qconvert.planning.plan import Plan, TensorJob, TensorResult
from qconvert.runtime.executor import Executor, TaskBatch
from qconvert.runtime.scheduler import Progress, Scheduler

if TYPE_CHECKING:
    from qconvert.calibration.runner import SequentialRunner
    from qconvert.runtime.device import Device


def _copy(staging: StagedFiles, job: TensorJob) -> TensorResult:
    checksum = staging.copy(job.source, job.targets[KEPT_PART])
    return job.finished(checksum, {KEPT_PART: checksum})


def _convert(
    layout: Layout, vectors: dict[str, bytes], scales: dict[str, float], staging: StagedFiles,
    device: Device, job: TensorJob,
) -> TensorResult:  # fmt: skip
    from qconvert.convert.converter import Converter

    return Converter(device, layout, vectors, scales, staging)(job)


def copy_files(
    root: Path, names: Sequence[str], staging: Staging, executor: Executor, scheduler: Scheduler
) -> Callable[[], list[str]]:
    """Start to copy files of a folder. The results are their checksums."""
    tasks: TaskBatch[str, str] = TaskBatch(names, lambda _: 0, writes=lambda name: [staging.path(Path(name))])
    return executor.stream(scheduler, lambda name: staging.copy_file(root / name, Path(name)), tasks)


def write_output(
    plan: Plan,
    staging: Staging,
    resume_state: ResumeState,
    runner: SequentialRunner | None,
    executor: Executor,
    progress: Progress | None,
) -> list[TensorResult]:
    """Do every job, and write the side files, the headers and the manifest."""
    surveys = [*(group.consumers for group in plan.smoothing.groups), *plan.scale_sharers]
    surveyed = sum(plan.source.tensors[name].nbytes for names in surveys for name in names)
    for shard in () if executor.remote else plan.shards:
        staging.reserve(shard.file, shard.size)
    with Scheduler(sum(job.source.nbytes for job in plan.jobs) + surveyed, progress, plan.in_flight) as scheduler:
        # Copies need no torch, so they go on during the seconds that it takes to import.
        tasks, done = resume_state.tasks([job for job in plan.jobs if job.copied], scheduler)
        copies = executor.stream(scheduler, partial(_copy, staging), tasks)
        files = copy_files(plan.source.path, plan.copied_files, staging, executor, scheduler)
        resume_state.journal.agree(executor.facts)
        from qconvert.convert.converter import Converter
        from qconvert.convert.prepass import fold_vectors
        from qconvert.convert.shared_scales import shared_scales

        if survey := resume_state.finished.get(PREPASS):
            scheduler.advance(surveyed)
        else:
            vectors = fold_vectors(plan, executor, scheduler)
            resume_state.note(
                PREPASS, survey := JournalStep([], vectors, shared_scales(plan, vectors, executor, scheduler))
            )
        vectors, scales = dict(survey.vectors), dict(survey.outer_scales)
        if runner:
            from qconvert.convert.calibrated import calibrate

            if executor.remote:
                copies()  # a file has one writing machine at a time
                resume_state.journal.agree({"the calibrating device": runner.device.kind})
            converter = Converter(runner.device, plan.layout, vectors, scales, staging)
            done += calibrate(plan, runner, converter, resume_state, scheduler.advance)
        written = {result.entry.name for result in done}
        left = [job for job in plan.jobs if not job.copied and job.entry.name not in written]
        tasks, earlier = resume_state.tasks(left, scheduler)
        converted = executor.compute(scheduler, partial(_convert, plan.layout, vectors, scales, staging), tasks)
        done += [*earlier, *converted(), *copies()]
        side_files = dict(zip(plan.copied_files, files(), strict=True))

    by_name = {result.entry.name: result for result in done}
    results = [by_name[job.entry.name] for job in plan.jobs]
    side_files |= {name: staging.write(Path(name), data) for name, data in plan.written_files.items()}
    _describe(plan, results, vectors, side_files, runner.batches.about if runner else None, staging)
    return results


def _describe(
    plan: Plan,
    results: Sequence[TensorResult],
    vectors: Mapping[str, bytes],
    side_files: Mapping[str, str],
    calibration: Json | None,
    staging: Staging,
) -> None:
    """Write the headers, now that the checksums are known, and the manifest."""
    entries = [result.entry for result in results]
    manifest = replace(plan.manifest, id=conversion_id(entries), entries=entries, folds=vectors)
    for file, header in plan.headers(manifest).items():
        staging.write(file, header)
    facts = {
        "recipe": plan.resolved_recipe().to_json(),
        **({"calibration": calibration} if calibration else {}),
        "quantization_config": plan.layout.config(entries),
    }
    measurements = {result.entry.name: result.measurements() for result in results}
    staging.write(Path(FOLDER_MANIFEST), manifest.to_bytes(facts, side_files, measurements))
