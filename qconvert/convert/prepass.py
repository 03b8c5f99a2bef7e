"""Finding the vectors of a plan's folds.

A vector is shared by several tensors. Finding all vectors in a pass of their own costs a second read,
and in return no job needs more than one tensor in memory, however many experts read a norm.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qconvert.containers.safetensors import TensorLocation
from qconvert.convert.matrices import scan_matrix
from qconvert.methods.balance import column_scales_of, group_vectors, pooled
from qconvert.models.smoothing import SmoothingGroup
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan
from qconvert.runtime.context import Stage
from qconvert.runtime.device import Device
from qconvert.runtime.executor import TaskBatch
from qconvert.weights.views import FoldScales


def fold_vectors(plan: Plan, stage: Stage) -> dict[str, bytes]:
    jobs, groups = {job.entry.name: job for job in plan.jobs}, plan.smoothing.groups
    names = [name for group in groups for name in group.consumers]
    tasks: TaskBatch[TensorJob, Tensor] = TaskBatch([jobs[name] for name in names], lambda job: job.source.nbytes)
    found = dict(zip(names, stage.compute(_column_scales, tasks)(), strict=True))

    def agreed(group: SmoothingGroup) -> tuple[SmoothingGroup, Tensor, TensorLocation]:
        # Each reader's scales as [repeats, length]: heads that share a head of v vote on one vector.
        votes = [
            found[name].view(-1, group.repeats, group.head_size).transpose(0, 1).flatten(1) for name in group.consumers
        ]
        sizes = [jobs[name].source.size for name in group.consumers for _ in range(group.repeats)]
        return group, pooled(torch.cat(votes), sizes), plan.source.tensors[group.producer.name]

    each: Sequence[dict[str, bytes]] = stage.compute(_vectors, TaskBatch(list(map(agreed, groups)), lambda _: 0))()
    return {name: vector for vectors in each for name, vector in vectors.items()}


def _column_scales(device: Device, job: TensorJob) -> Tensor:
    return scan_matrix(job, device, lambda chunks, kernels: column_scales_of(chunks, kernels).cpu())


def vectors_of(group: SmoothingGroup, scales: Tensor, plan: Plan, device: Device) -> dict[str, bytes]:
    return _vectors(device, (group, scales, plan.source.tensors[group.producer.name]))


def _vectors(device: Device, fold: tuple[SmoothingGroup, Tensor, TensorLocation]) -> dict[str, bytes]:
    group, scales, producer = fold
    if group.norm_offset is not None:
        scales = _exact_for(device.load(producer)[0].cpu(), scales, group)
    return {name: vector.numpy().tobytes() for name, vector in group_vectors(group, scales).items()}


def _exact_for(norm: Tensor, scales: Tensor, group: SmoothingGroup) -> Tensor:
    """The nearest scales that the norm's dtype can take without rounding, so that the fold changes nothing."""
    offset = group.norm_offset or 0
    folded = FoldScales(rows=scales, offset=offset).apply(norm).to(norm.dtype)
    exact = ((folded.double() + offset) / (norm.double() + offset)).float()
    usable = (exact > scales / 2) & (exact < scales * 2)
    return torch.where(usable, exact, torch.where(norm.double() + offset == 0, scales, 1.0))
