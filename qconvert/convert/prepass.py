"""The prepass, which computes the column scales that are folded into preceding layers.

Several tensors share each scale vector. A separate pass costs a second read, but then no job needs more than one
tensor in memory, however many experts consume a norm's output.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from qconvert.containers.safetensors import TensorLocation
from qconvert.convert.matrices import scan_matrices
from qconvert.execution.context import Stage
from qconvert.execution.device import Device
from qconvert.execution.executor import TaskBatch
from qconvert.kernels.quantize import Kernels
from qconvert.methods.awq import blend
from qconvert.methods.balance import chunked_column_scales, group_vectors, pooled
from qconvert.models.smoothing import SmoothingGroup
from qconvert.planning.jobs import JobGroup, TensorJob, group_jobs
from qconvert.planning.plan import Plan
from qconvert.weights.views import FoldScales


def fold_vectors(plan: Plan, stage: Stage) -> dict[str, bytes]:
    """The row and column vectors of every smoothing group, as float32 bytes by name."""
    jobs, groups = {job.entry.name: job for job in plan.jobs}, plan.smoothing.groups
    consumers = group_jobs((jobs[name] for group in groups for name in group.consumers), {})
    tasks: TaskBatch[JobGroup, dict[str, Tensor]] = TaskBatch(consumers, lambda group: group.nbytes)
    found = {name: scales for each in stage.compute(_column_scales, tasks)() for name, scales in each.items()}

    def pooled_scales(group: SmoothingGroup) -> tuple[SmoothingGroup, Tensor, TensorLocation]:
        # Each consumer's scales as [repeats, length]. Query heads that share a value head must share one vector.
        per_consumer = [
            found[name].view(-1, group.repeats, group.head_size).transpose(0, 1).flatten(1) for name in group.consumers
        ]
        sizes = [jobs[name].source.size for name in group.consumers for _ in range(group.repeats)]
        return group, pooled(torch.cat(per_consumer), sizes), plan.source.tensors[group.producer.name]

    def vectors(device: Device, folds: Sequence[tuple[SmoothingGroup, Tensor, TensorLocation]]) -> dict[str, bytes]:
        return {name: vector for fold in folds for name, vector in _vectors(device, fold).items()}

    # One task, because these are many small calls into torch, which several threads would only slow down.
    return stage.compute(vectors, TaskBatch([list(map(pooled_scales, groups))], lambda _: 0))()[0] if groups else {}


def _column_scales(device: Device, group: JobGroup) -> dict[str, Tensor]:
    def balance(stack: Sequence[TensorJob], chunks: Iterable[Tensor], kernels: Kernels) -> Sequence[Tensor]:
        return chunked_column_scales(chunks, kernels, len(stack)).view(len(stack), -1).cpu().unbind()

    found = zip(group.jobs, scan_matrices(group.jobs, device, balance), strict=True)
    return {job.entry.name: _with_importance(scales, job) for job, scales in found}


def _with_importance(balance: Tensor, job: TensorJob) -> Tensor:
    return balance if job.importance is None else blend(balance, torch.from_numpy(job.importance.mean(axis=0)))


def smoothing_vectors(group: SmoothingGroup, scales: Tensor, plan: Plan, device: Device) -> dict[str, bytes]:
    return _vectors(device, (group, scales, plan.source.tensors[group.producer.name]))


def _vectors(device: Device, fold: tuple[SmoothingGroup, Tensor, TensorLocation]) -> dict[str, bytes]:
    group, scales, producer = fold
    if group.norm_offset is not None:
        scales = _exactly_foldable(device.load(producer)[0].cpu(), scales, group)
    return {name: vector.numpy().tobytes() for name, vector in group_vectors(group, scales).items()}


def _exactly_foldable(norm: Tensor, scales: Tensor, group: SmoothingGroup) -> Tensor:
    """The nearest scales for which the scaled norm weight is exact in its dtype, so that folding adds no error."""
    offset = group.norm_offset or 0
    folded = FoldScales(rows=scales, offset=offset).apply(norm).to(norm.dtype)
    exact = ((folded.double() + offset) / (norm.double() + offset)).float()
    usable = (exact > scales / 2) & (exact < scales * 2)
    return torch.where(usable, exact, torch.where(norm.double() + offset == 0, scales, 1.0))
