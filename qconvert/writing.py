"""Running a plan's jobs into a staged output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.checkpoint.files import json_bytes
from qconvert.checkpoint.manifest import FOLDER_MANIFEST, KEY, conversion_id
from qconvert.checkpoint.record import KEPT_PART
from qconvert.checkpoint.staging import Staging
from qconvert.engine.crew import Crew, Progress
from qconvert.engine.resuming import SURVEY, Ledger, Step
from qconvert.engine.startup import start_device
from qconvert.fields import Json
from qconvert.planning.plan import Job, Outcome, Plan
from qconvert.version import __version__

if TYPE_CHECKING:
    import torch

    from qconvert.calibration.tour import Tour
    from qconvert.engine.device import Device


def _source_bytes(job: Job) -> int:
    return job.source.nbytes


def write_output(
    plan: Plan,
    staging: Staging,
    ledger: Ledger,
    tour: Tour | None,
    device_name: str | torch.device,
    progress: Progress | None,
) -> tuple[list[Outcome], Device]:
    """Do every job, and write the side files, the headers and the manifest."""

    def copy(job: Job) -> Outcome:
        checksum = staging.copy(job.source, job.targets[KEPT_PART])
        return job.finished(checksum, {KEPT_PART: checksum})

    def copy_file(name: str) -> tuple[str, str]:
        return name, staging.copy_file(plan.source.path / name, Path(name))

    surveys = [*(link.readers for link in plan.folding.links), *plan.scale_sharers]
    surveyed = sum(plan.source.tensors[name].nbytes for names in surveys for name in names)
    with Crew(sum(map(_source_bytes, plan.jobs)) + surveyed, progress, plan.in_flight) as crew:
        # Copies need no torch, so they go on during the seconds that it takes to import.
        copies = crew.start(ledger.once(copy), [job for job in plan.jobs if job.copied], _source_bytes)
        files = crew.start(copy_file, plan.copied_files, lambda _: 0)
        device = tour.device if tour else start_device(device_name)
        from qconvert.engine.converter import Converter
        from qconvert.engine.fold_survey import fold_vectors
        from qconvert.engine.scale_survey import shared_scales

        ledger.agree({"the device": device.described, "torch's version": device.torch_version})
        if survey := ledger.finished.get(SURVEY):
            crew.advance(surveyed)
        else:
            vectors = fold_vectors(plan, device, crew)
            ledger.note(SURVEY, survey := Step([], vectors, shared_scales(plan, vectors, device, crew)))
        vectors = dict(survey.vectors)
        converter = Converter(device, plan.layout, vectors, dict(survey.outer_scales), staging)
        done = []
        if tour:
            from qconvert.calibration.calibrator import calibrate

            done = calibrate(plan, tour, converter, ledger, crew.advance)
        written = {outcome.record.name for outcome in done}
        work = [job for job in plan.jobs if not job.copied and job.record.name not in written]
        done += [*crew.start(ledger.once(converter), work, _source_bytes, device.threads)(), *copies()]
        side_files = dict(files())

    by_name = {outcome.record.name: outcome for outcome in done}
    outcomes = [by_name[job.record.name] for job in plan.jobs]
    side_files |= {name: staging.write(Path(name), data) for name, data in plan.written_files.items()}
    _describe(plan, outcomes, vectors, side_files, tour.batches.about if tour else None, staging)
    return outcomes, device


def _describe(
    plan: Plan,
    outcomes: Sequence[Outcome],
    vectors: Mapping[str, bytes],
    side_files: Mapping[str, str],
    calibration: Json | None,
    staging: Staging,
) -> None:
    """Write the headers, now that the checksums are known, and the manifest."""
    records = [outcome.record for outcome in outcomes]
    description = replace(plan.description, id=conversion_id(records), records=records, folds=vectors)
    for file, header in plan.headers(description).items():
        staging.write(file, header)
    manifest = {"format": KEY, "producer": f"qconvert {__version__}", **description.to_json()}
    tensors = manifest.pop("tensors")
    for outcome in outcomes:
        tensors[outcome.record.name] |= outcome.measurements()
    manifest |= {
        "recipe": plan.resolved_recipe().to_json(),
        **({"calibration": calibration} if calibration else {}),
        "quantization_config": plan.layout.config(records),
        "side_files": dict(sorted(side_files.items())),
        "tensors": tensors,
    }
    staging.write(Path(FOLDER_MANIFEST), json_bytes(manifest))
