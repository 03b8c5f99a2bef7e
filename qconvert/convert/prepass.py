"""Finding the vectors of a plan's folds.

A vector is shared by several tensors. Finding all vectors in a pass of their own costs a second read,
and in return no job needs more than one tensor in memory, however many experts read a norm.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qconvert.containers.safetensors import TensorLocation
from qconvert.convert.matrices import survey
from qconvert.methods.balance import column_scales_of, link_vectors, pooled
from qconvert.models.smoothing import Link
from qconvert.planning.plan import Job, Plan
from qconvert.runtime.device import Device
from qconvert.runtime.executor import Order, Workers
from qconvert.runtime.scheduler import Crew
from qconvert.weights.views import Rescaling


def fold_vectors(plan: Plan, workers: Workers, crew: Crew) -> dict[str, bytes]:
    jobs, links = {job.entry.name: job for job in plan.jobs}, plan.folding.links
    names = [name for link in links for name in link.readers]
    order: Order[Job, Tensor] = Order([jobs[name] for name in names], lambda job: job.source.nbytes)
    found = dict(zip(names, workers.compute(crew, _column_scales, order)(), strict=True))

    def agreed(link: Link) -> tuple[Link, Tensor, TensorLocation]:
        # Each reader's scales as [repeats, length]: heads that share a head of v vote on one vector.
        votes = [found[name].view(-1, link.repeats, link.head_size).transpose(0, 1).flatten(1) for name in link.readers]
        sizes = [jobs[name].source.size for name in link.readers for _ in range(link.repeats)]
        return link, pooled(torch.cat(votes), sizes), plan.source.tensors[link.feeder.name]

    each: Sequence[dict[str, bytes]] = workers.compute(crew, _vectors, Order(list(map(agreed, links)), lambda _: 0))()
    return {name: vector for vectors in each for name, vector in vectors.items()}


def _column_scales(device: Device, job: Job) -> Tensor:
    return survey(job, device, lambda chunks, kernels: column_scales_of(chunks, kernels).cpu())


def vectors_of(link: Link, scales: Tensor, plan: Plan, device: Device) -> dict[str, bytes]:
    return _vectors(device, (link, scales, plan.source.tensors[link.feeder.name]))


def _vectors(device: Device, fold: tuple[Link, Tensor, TensorLocation]) -> dict[str, bytes]:
    link, scales, feeder = fold
    if link.norm_offset is not None:
        scales = _exact_for(device.load(feeder)[0].cpu(), scales, link)
    return {name: vector.numpy().tobytes() for name, vector in link_vectors(link, scales).items()}


def _exact_for(norm: Tensor, scales: Tensor, link: Link) -> Tensor:
    """The nearest scales that the norm's dtype can take without rounding, so that the fold changes nothing."""
    offset = link.norm_offset or 0
    folded = Rescaling(rows=scales, offset=offset).apply(norm).to(norm.dtype)
    exact = ((folded.double() + offset) / (norm.double() + offset)).float()
    usable = (exact > scales / 2) & (exact < scales * 2)
    return torch.where(usable, exact, torch.where(norm.double() + offset == 0, scales, 1.0))
