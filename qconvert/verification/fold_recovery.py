"""Finding the column scales that another tool folded into the layer before, as AWQ and SmoothQuant do.

Without them such a checkpoint would seem far from its original. A vector is read off the layer that it was folded
into, and is believed only if it also brings the layers that read that one closer to their originals.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import QConvertError
from qconvert.methods.balance import group_vectors
from qconvert.models.roles import ModelInfo
from qconvert.models.smoothing import SmoothingGroup
from qconvert.planning.selection import TensorChoice
from qconvert.planning.smoothing import SmoothingPlan, plan_smoothing
from qconvert.readers.checkpoint import QuantizedCheckpoint
from qconvert.runtime.device import Device
from qconvert.weights.measure import nearly_equal

_CLEARLY_CLOSER = 0.95
"""An estimate from quantized rows is never exactly 1, so it must do better than chance."""


def with_recovered_folds(
    converted: QuantizedCheckpoint, sources: Mapping[str, TensorLocation], device: Device
) -> QuantizedCheckpoint:
    assert converted.third_party is not None
    theirs, entries = converted.third_party.tensors, converted.entries
    choices = {name: TensorChoice(r.source, r.role, r.kept, balance=not r.kept) for name, r in entries.items()}
    smoothing = plan_smoothing(
        ModelInfo(theirs, converted.third_party.config), choices, converted.third_party.is_folder
    )
    found: dict[str, Tensor] = {}

    def both(name: str) -> tuple[Tensor, Tensor]:
        return device.load(theirs[name])[0].float(), device.load(sources[name])[0].float()

    def recover(group: SmoothingGroup) -> None:
        if (scales := _scales(group, *both(group.producer.name), _columns(smoothing, group, found))) is None:
            return
        vectors, (stored, original) = group_vectors(group, scales), both(group.consumers[0])
        before, after = (_off_course(t, original) for t in (stored, stored * vectors[group.columns_vector]))
        if after < before * (_CLEARLY_CLOSER if group.norm_offset is None else 1):
            found.update(vectors)

    # Norms come first: a layer's rows are compared once its own columns are put right.
    for group in sorted(smoothing.groups, key=lambda group: group.norm_offset is None):
        if all(name in sources for name in (group.producer.name, *group.consumers)):
            with suppress(QConvertError):  # a tensor that cannot be read is met again, and reported, later
                recover(group)

    folded = {}
    for name, fold in smoothing.folds.items():
        rows, columns = (vector if vector in found else None for vector in (fold.rows, fold.columns))
        if rows or columns:
            folded[name] = replace(entries[name], fold=replace(fold, rows=rows, columns=columns))
    as_bytes = {name: vector.cpu().numpy().tobytes() for name, vector in found.items()}
    return replace(converted, entries=entries | folded, vectors=as_bytes)


def _columns(smoothing: SmoothingPlan, group: SmoothingGroup, found: Mapping[str, Tensor]) -> Tensor | float:
    return found.get(smoothing.folds[group.producer.name].columns or "", 1.0)


def _scales(group: SmoothingGroup, stored: Tensor, original: Tensor, columns: Tensor | float) -> Tensor | None:
    """What the feeder's outputs were multiplied by; None for a norm that is unchanged."""
    if group.norm_offset is None:
        stored, original = (stored * columns)[-group.length :], original[-group.length :]
        scales = (stored * original).sum(dim=1) / original.square().sum(dim=1)
    elif nearly_equal(stored, original):
        return None
    else:
        scales = (stored + group.norm_offset) / (original + group.norm_offset)
    return torch.where(scales.isfinite() & (scales > 0), scales, 1.0)


def _off_course(stored: Tensor, original: Tensor) -> Tensor:
    """How far the rows point away from the original's, whatever their lengths, which another fold may have changed."""
    return (1 - torch.cosine_similarity(stored, original, dim=-1, eps=1e-30)).sum()
