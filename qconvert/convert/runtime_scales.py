"""Writing the scales that only a runtime uses. This comes after all weights are written."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import KEPT_PART, ManifestEntry, Part
from qconvert.checkpoint.source import Checkpoint
from qconvert.checkpoint.staging import StagedFiles
from qconvert.containers.files import checksum, read_bytes
from qconvert.containers.safetensors import TensorLocation
from qconvert.layouts.quantized_tensor import KnownFormat, QuantizedTensor
from qconvert.models.kv_cache import cached_attentions
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan

if TYPE_CHECKING:
    from qconvert.calibration.runner import SequentialRunner


def write_runtime_scales(plan: Plan, runner: SequentialRunner | None, staging: StagedFiles) -> list[ManifestEntry]:
    """Returns their entries, with checksums. They are not journaled, so a resumed run measures them again."""
    measured: dict[str, float] = {}
    if plan.recipe.kv_cache:
        from qconvert.calibration.kv_cache import kv_cache_scales

        assert runner
        measured = kv_cache_scales(runner, _staged_model(plan, staging), cached_attentions(plan.deployment.model))
    entries = []
    for job in plan.scale_jobs:
        data = read_bytes(job.source) if job.source else _encoded(measured[job.entry.name], job.output.dtype)
        with staging.writing(job.output.file, job.output.offset) as sink:
            sink(0, memoryview(data))
        parts = {KEPT_PART: Part(job.entry.name, checksum(data))}
        entries.append(replace(job.entry, parts=parts, source_checksum=checksum(data)))
    return entries


def _encoded(scale: float, dtype: str) -> bytes:
    import torch

    from qconvert.weights.quantized import TORCH_DTYPES

    kind = TORCH_DTYPES[dtype]
    return bytes(torch.tensor([max(scale, torch.finfo(kind).tiny)], dtype=kind).view(torch.uint8).tolist())


def _staged_model(plan: Plan, staging: StagedFiles) -> Checkpoint:
    """The source with the tensors that a runtime will load: quantized, and with their folds."""

    def staged(job: TensorJob) -> TensorLocation:
        entry, parts = job.entry, {key: staging.location(output) for key, output in job.outputs.items()}
        if entry.qspec is None:
            return parts[KEPT_PART]
        stored_as = KnownFormat(entry.qspec, plan.target.codec_for(entry).read_with_low_rank)
        file = next(iter(parts.values())).file
        return QuantizedTensor(
            entry.name, entry.source.dtype, entry.source.shape, file, -1, parts, stored_as, entry.view
        )

    header = replace(plan.source.shards[0], tensors={job.entry.name: staged(job) for job in plan.jobs})
    return replace(plan.source, shards=(header,))
