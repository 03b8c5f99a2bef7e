"""Converting between the parts of a stack of matrices, and the parts of each of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from qconvert.layouts.base import Codec
from qconvert.schemes.scheme import QuantSpec

if TYPE_CHECKING:
    from torch import Tensor

_NAME = "layer.weight"


def row_axes(codec: Codec, qspec: QuantSpec) -> dict[str, int | None]:
    """The axis of each part that grows with the number of rows, if any."""
    one, two = (codec.parts(_NAME, each) for each in (qspec, qspec.with_rows(2 * qspec.shape[0])))
    return {
        key: next((axis for axis, size in enumerate(spec.shape) if size != two[key].shape[axis]), None)
        for key, spec in one.items()
    }


def split_parts(parts: Mapping[str, Tensor], codec: Codec, qspec: QuantSpec, count: int) -> dict[str, Tensor]:
    """The parts of a stack of `count` matrices of `qspec`, each as a contiguous [count, *one matrix's part]."""
    axes, split = row_axes(codec, qspec), {}
    for key, spec in codec.parts(_NAME, qspec).items():
        part = parts[key].view(spec.shape[0], count, -1).transpose(0, 1) if axes[key] == 1 else parts[key]
        split[key] = part.contiguous().view(count, *spec.shape)
    return split


def join_parts(parts: Mapping[str, Tensor], codec: Codec, qspec: QuantSpec) -> dict[str, Tensor]:
    """The inverse of `split_parts`. A vector or scalar that all rows of a matrix share keeps the leading axis."""
    joined = {}
    for key, axis in row_axes(codec, qspec).items():
        part = parts[key]
        if axis == 1:
            joined[key] = part.transpose(0, 1).flatten(1).contiguous()
        else:
            joined[key] = part.flatten(0, 1) if axis == 0 or part.dim() == 3 else part
    return joined
