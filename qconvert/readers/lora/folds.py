"""Folded scales change a layer's inputs, so an adapter fits only a base with the folds that it was trained with."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import ROWS_FIRST, Fold
from qconvert.checkpoint.source import Checkpoint, PathLike, local_path
from qconvert.containers.dtypes import DTYPE_BITS
from qconvert.errors import QConvertError
from qconvert.layouts.quantized_tensor import OpaqueFormat, QuantizedTensor
from qconvert.readers.checkpoint import open_quantized
from qconvert.readers.lora.adapter import Adapter
from qconvert.readers.quantized import QuantizedCheckpoint

if TYPE_CHECKING:
    from torch import Tensor


def foreign_folds(adapter: Adapter, given: PathLike | None, base: Path) -> QuantizedCheckpoint | None:
    """The base, if it has folded scales and the adapter was trained without any. Raises if it needs other ones.

    A recorded base that is not on this machine is taken to have none.
    """
    if given is None or str(given) == adapter.recorded_base:
        return None
    trained_on = _folded(local_path(adapter.recorded_base)) if adapter.recorded_base else None
    folded = _folded(base)
    if trained_on and trained_on.vectors != (folded and folded.vectors):
        raise QConvertError(
            f"{adapter.path} was trained on {trained_on.path}, which has column scales folded into its layers, so it "
            f"does not fit {given}. Use that base, or train on one that was quantized with --no-balance."
        )
    return None if trained_on else folded


def _folded(path: Path) -> QuantizedCheckpoint | None:
    with suppress(QConvertError):  # it is not quantized
        if path.exists() and (quantized := open_quantized(path)).vectors:
            return quantized
    return None


def without_folds(base: Checkpoint, stored: QuantizedCheckpoint) -> Checkpoint:
    """`base`, which was opened from `stored`, with tensors that are read with their folds undone."""
    unfolded = {}
    for name, entry in stored.model_entries.items():
        if entry.fold:
            tensor, view = base.tensors[name], entry.view if entry.qspec else ROWS_FIRST
            vectors = {key: stored.vectors[key] for key in (entry.fold.rows, entry.fold.columns) if key}
            decode = partial(_undo, entry.fold, vectors, view if entry.qspec else None)
            scheme = entry.qspec and entry.qspec.scheme
            kind = (scheme.name, scheme.grid.bits) if scheme else (tensor.dtype, DTYPE_BITS[tensor.dtype])
            unfolded[name] = QuantizedTensor(
                name, tensor.dtype, tensor.shape, tensor.file, -1, {"folded": tensor}, OpaqueFormat(*kind, decode), view
            )
    shards = (replace(h, tensors={n: unfolded.get(n, t) for n, t in h.tensors.items()}) for h in base.shards)
    return replace(base, shards=tuple(shards), runtime_scales={})


def _undo(fold: Fold, vectors: Mapping[str, bytes], view: str | None, parts: Mapping[str, Tensor], _: object) -> Tensor:
    from qconvert.weights.views import FoldScales, to_matrix

    tensor = parts["folded"]
    return FoldScales.of(fold, vectors, tensor.device).undo(to_matrix(tensor, view) if view else tensor)
