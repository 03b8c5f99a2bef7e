"""The units of work in a plan: one `TensorJob` for each tensor, and the `JobGroup`s in which workers receive them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import ManifestEntry, Part
from qconvert.containers.safetensors import TensorLocation
from qconvert.fields import Json
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.planning.chunking import Chunking
from qconvert.planning.repacking import REPACK
from qconvert.planning.selection import TensorChoice
from qconvert.planning.stacks import ALONE, Stacking, joint_stacking, stacked
from qconvert.schemes.error_bounds import CALIBRATED, ErrorMetrics, json_number
from qconvert.schemes.scheme import QuantSpec, Scheme
from qconvert.targets.runtimes import Deployment

if TYPE_CHECKING:
    from qconvert.planning.importance import Importance

_SMALL_COPIES_BYTES = 2**20
"""Tensors that are only copied, such as norms and biases, are grouped up to this size."""


@dataclass(frozen=True)
class TensorResult:
    entry: ManifestEntry
    error: ErrorMetrics | None = None
    output_error: float | None = None
    fallback: str | None = None
    """Why a calibrated tensor was quantized with a weaker method than the one requested."""

    def measurements(self) -> Json:
        """What the manifest file adds to the entry."""
        found = {"error": self.error and self.error.to_json(), "fallback": self.fallback}
        output = {} if self.output_error is None else {"output_error": json_number(self.output_error)}
        return {key: value for key, value in found.items() if value} | output


@dataclass(frozen=True)
class TensorJob:
    """One source tensor, how to quantize it, and where its parts go. It can be pickled."""

    source: TensorLocation
    entry: ManifestEntry
    """Its checksums are placeholders."""
    outputs: Mapping[str, TensorLocation]
    """By part name."""
    choice: TensorChoice
    seed: int
    chunking: Chunking
    importance: Importance | None = field(default=None, compare=False)
    """From `--imatrix`, or for a head from the final norm."""
    stacking: Stacking = ALONE

    @property
    def copied(self) -> bool:
        """Whether the output is the source's bytes, unchanged."""
        return self.entry.copied and not isinstance(self.source, QuantizedTensor)

    @property
    def qspec(self) -> QuantSpec:
        assert self.entry.qspec
        return self.entry.qspec

    @property
    def calibrated(self) -> bool:
        """Whether it needs the model to be run."""
        return self.entry.rounding == CALIBRATED and self.importance is None

    def finished(
        self, source_checksum: str, checksums: Mapping[str, str], error: ErrorMetrics | None = None
    ) -> TensorResult:
        parts = {key: Part(part.name, checksums[key]) for key, part in self.entry.parts.items()}
        return TensorResult(replace(self.entry, parts=parts, source_checksum=source_checksum), error)


@dataclass(frozen=True)
class ScaleJob:
    """A scale that only a runtime uses, and where it goes."""

    entry: ManifestEntry
    output: TensorLocation
    source: TensorLocation | None
    """None if it is calibrated."""


@dataclass(frozen=True)
class JobGroup:
    """Jobs that one worker does, and that the journal records together."""

    jobs: list[TensorJob]
    scale_sets: Sequence[tuple[TensorJob, ...]] = ()
    """Each set of tensors that share their outermost scale, and that some of these jobs are in."""

    @property
    def nbytes(self) -> int:
        return sum(job.source.nbytes for job in self.jobs)


def group_jobs(jobs: Iterable[TensorJob], scale_sets: Mapping[str, tuple[TensorJob, ...]]) -> list[JobGroup]:
    """Group fused layers that share a scale, small copies from one shard, and matrices that can be stacked."""
    units: dict[object, list[TensorJob]] = defaultdict(list)
    copied: dict[int, int] = defaultdict(int)
    for job in jobs:
        key: object = scale_sets.get(job.entry.name, (job,))[0].entry.name
        if job.copied and job.source.nbytes < _SMALL_COPIES_BYTES:
            copied[job.entry.shard] += job.source.nbytes
            key = job.entry.shard, copied[job.entry.shard] // _SMALL_COPIES_BYTES
        units[key].append(job)
    return [
        JobGroup(
            [job for unit in stack for job in unit],
            [scale_sets[unit[0].entry.name] for unit in stack if unit[0].entry.name in scale_sets],
        )
        for stack in stacked(units.values(), lambda unit: joint_stacking([job.stacking for job in unit]))
    ]


def shared_scale_sets(jobs: Iterable[TensorJob], deployment: Deployment) -> dict[str, tuple[TensorJob, ...]]:
    """A runtime that fuses q, k and v into one layer keeps only one per-tensor scale for them."""
    fused, target = defaultdict(list), deployment.target
    for job in jobs:
        if job.entry.qspec and job.choice.method != REPACK and target.shares_tensor_scale(job.qspec.scheme):
            fused[deployment.fused.get(job.entry.name) or job.entry.name].append(job)
    # A tensor's only scale, if no other tensor shares it, is left to the method.
    sets = (tuple(jobs) for jobs in fused.values() if jobs[1:] or isinstance(jobs[0].qspec.scheme.scale, Scheme))
    return {job.entry.name: members for members in sets for job in members}
