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
from qconvert.convert.resume import SURVEY, Ledger, Step
from qconvert.fields import Json
from qconvert.layouts import Layout
from qconvert.planning.plan import Job, Outcome, Plan
from qconvert.runtime.executor import Order, Workers
from qconvert.runtime.scheduler import Crew, Progress

if TYPE_CHECKING:
    from qconvert.calibration.runner import Tour
    from qconvert.runtime.device import Device


def _copy(staging: StagedFiles, job: Job) -> Outcome:
    checksum = staging.copy(job.source, job.targets[KEPT_PART])
    return job.finished(checksum, {KEPT_PART: checksum})


def _convert(
    layout: Layout, vectors: dict[str, bytes], scales: dict[str, float], staging: StagedFiles,
    device: Device, job: Job,
) -> Outcome:  # fmt: skip
    from qconvert.convert.converter import Converter

    return Converter(device, layout, vectors, scales, staging)(job)


def copy_files(
    root: Path, names: Sequence[str], staging: Staging, workers: Workers, crew: Crew
) -> Callable[[], list[str]]:
    """Start to copy files of a folder. The results are their checksums."""
    order: Order[str, str] = Order(names, lambda _: 0, writes=lambda name: [staging.path(Path(name))])
    return workers.stream(crew, lambda name: staging.copy_file(root / name, Path(name)), order)


def write_output(
    plan: Plan, staging: Staging, ledger: Ledger, tour: Tour | None, workers: Workers, progress: Progress | None
) -> list[Outcome]:
    """Do every job, and write the side files, the headers and the manifest."""
    surveys = [*(link.readers for link in plan.folding.links), *plan.scale_sharers]
    surveyed = sum(plan.source.tensors[name].nbytes for names in surveys for name in names)
    for shard in () if workers.remote else plan.shards:
        staging.reserve(shard.file, shard.size)
    with Crew(sum(job.source.nbytes for job in plan.jobs) + surveyed, progress, plan.in_flight) as crew:
        # Copies need no torch, so they go on during the seconds that it takes to import.
        order, done = ledger.order([job for job in plan.jobs if job.copied], crew)
        copies = workers.stream(crew, partial(_copy, staging), order)
        files = copy_files(plan.source.path, plan.copied_files, staging, workers, crew)
        ledger.journal.agree(workers.facts)
        from qconvert.convert.converter import Converter
        from qconvert.convert.prepass import fold_vectors
        from qconvert.convert.shared_scales import shared_scales

        if survey := ledger.finished.get(SURVEY):
            crew.advance(surveyed)
        else:
            vectors = fold_vectors(plan, workers, crew)
            ledger.note(SURVEY, survey := Step([], vectors, shared_scales(plan, vectors, workers, crew)))
        vectors, scales = dict(survey.vectors), dict(survey.outer_scales)
        if tour:
            from qconvert.convert.calibrated import calibrate

            if workers.remote:
                copies()  # a file has one writing machine at a time
                ledger.journal.agree({"the calibrating device": tour.device.kind})
            converter = Converter(tour.device, plan.layout, vectors, scales, staging)
            done += calibrate(plan, tour, converter, ledger, crew.advance)
        written = {outcome.entry.name for outcome in done}
        left = [job for job in plan.jobs if not job.copied and job.entry.name not in written]
        order, earlier = ledger.order(left, crew)
        converted = workers.compute(crew, partial(_convert, plan.layout, vectors, scales, staging), order)
        done += [*earlier, *converted(), *copies()]
        side_files = dict(zip(plan.copied_files, files(), strict=True))

    by_name = {outcome.entry.name: outcome for outcome in done}
    outcomes = [by_name[job.entry.name] for job in plan.jobs]
    side_files |= {name: staging.write(Path(name), data) for name, data in plan.written_files.items()}
    _describe(plan, outcomes, vectors, side_files, tour.batches.about if tour else None, staging)
    return outcomes


def _describe(
    plan: Plan,
    outcomes: Sequence[Outcome],
    vectors: Mapping[str, bytes],
    side_files: Mapping[str, str],
    calibration: Json | None,
    staging: Staging,
) -> None:
    """Write the headers, now that the checksums are known, and the manifest."""
    entries = [outcome.entry for outcome in outcomes]
    manifest = replace(plan.manifest, id=conversion_id(entries), entries=entries, folds=vectors)
    for file, header in plan.headers(manifest).items():
        staging.write(file, header)
    facts = {
        "recipe": plan.resolved_recipe().to_json(),
        **({"calibration": calibration} if calibration else {}),
        "quantization_config": plan.layout.config(entries),
    }
    measurements = {outcome.entry.name: outcome.measurements() for outcome in outcomes}
    staging.write(Path(FOLDER_MANIFEST), manifest.to_bytes(facts, side_files, measurements))
