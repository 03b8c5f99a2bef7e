"""Recovering the column scales that another tool, such as AWQ or SmoothQuant, folded into the preceding layer.

Without them such a checkpoint would appear far from its original. Each vector is estimated from the producer, and is
accepted only if it also brings a consumer closer to its original.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import QConvertError
from qconvert.execution.device import Device
from qconvert.methods.balance import group_vectors
from qconvert.models.roles import ModelInfo
from qconvert.models.smoothing import SmoothingGroup
from qconvert.planning.selection import TensorChoice
from qconvert.planning.smoothing import SmoothingPlan, plan_smoothing
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.weights.measure import nearly_equal
from qconvert.weights.views import to_matrix

_REQUIRED_IMPROVEMENT = 0.95
"""Scales estimated from quantized rows are noisy, so they must cut the distance to this fraction to be accepted."""


def with_recovered_folds(
    checkpoint: QuantizedCheckpoint, sources: Mapping[str, TensorLocation], device: Device
) -> QuantizedCheckpoint:
    assert checkpoint.third_party is not None
    tensors, entries = checkpoint.third_party.tensors, checkpoint.entries
    choices = {
        name: TensorChoice(r.source, r.role, r.kept, view=r.view, balance=not r.kept) for name, r in entries.items()
    }
    smoothing = plan_smoothing(
        ModelInfo(tensors, checkpoint.third_party.config), choices, checkpoint.third_party.is_whole
    )
    found: dict[str, Tensor] = {}

    def load_pair(name: str) -> tuple[Tensor, Tensor]:
        return device.load(tensors[name])[0].float(), device.load(sources[name])[0].float()

    def recover(group: SmoothingGroup) -> None:
        if (scales := _scales(group, *load_pair(group.producer.name), _columns(smoothing, group, found))) is None:
            return
        vectors, consumer = group_vectors(group, scales), group.consumers[0]
        stored, original = (to_matrix(tensor, entries[consumer].view) for tensor in load_pair(consumer))
        before, after = (_cosine_distance(t, original) for t in (stored, stored * vectors[group.columns_vector]))
        if after < before * (_REQUIRED_IMPROVEMENT if group.norm_offset is None else 1):
            found.update(vectors)

    # Norms come first, because a layer's rows can be compared only after its column scales are undone.
    for group in sorted(smoothing.groups, key=lambda group: group.norm_offset is None):
        if all(name in sources for name in (group.producer.name, *group.consumers)):
            with suppress(QConvertError):  # an unreadable tensor is reported later, when it is checked
                recover(group)

    folded = {}
    for name, fold in smoothing.folds.items():
        rows, columns = (vector if vector in found else None for vector in (fold.rows, fold.columns))
        if rows or columns:
            folded[name] = replace(entries[name], fold=replace(fold, rows=rows, columns=columns))
    as_bytes = {name: vector.cpu().numpy().tobytes() for name, vector in found.items()}
    return replace(checkpoint, entries=entries | folded, vectors=as_bytes)


def _columns(smoothing: SmoothingPlan, group: SmoothingGroup, found: Mapping[str, Tensor]) -> Tensor | float:
    return found.get(smoothing.folds[group.producer.name].columns or "", 1.0)


def _scales(group: SmoothingGroup, stored: Tensor, original: Tensor, columns: Tensor | float) -> Tensor | None:
    """The factors that the consumers' inputs were multiplied by, or None for an unchanged norm."""
    if group.norm_offset is None:
        ratios = (stored * columns * original).sum(dim=1) / original.square().sum(dim=1)
        scales = ratios.view(group.sections, -1)[:, -(group.length // group.sections) :].flatten() ** group.degree
    elif nearly_equal(stored, original):
        return None
    else:
        scales = (stored + group.norm_offset) / (original + group.norm_offset)
    return torch.where(scales.isfinite() & (scales > 0), scales, 1.0)


def _cosine_distance(stored: Tensor, original: Tensor) -> Tensor:
    """The sum of the rows' cosine distances. It ignores row norms, which another fold may have changed."""
    return (1 - torch.cosine_similarity(stored, original, dim=-1, eps=1e-30)).sum()
