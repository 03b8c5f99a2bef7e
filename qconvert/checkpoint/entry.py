"""The manifest entry of each source tensor. formats/SPEC.md defines the JSON."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from qconvert.checkpoint.placement import Placement
from qconvert.containers.dtypes import DTYPE_BITS, FLOAT_DTYPES
from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json, validate
from qconvert.schemes.error_bounds import CALIBRATED
from qconvert.schemes.scheme import QuantSpec, Scheme, Shape2

ROWS_FIRST, COLUMNS_LAST, TRANSPOSED = VIEWS = ("rows-first", "columns-last", "transposed")
ROUNDINGS = ("nearest", "stochastic")
KEPT_PART = "data"
KV_SCALE, INPUT_SCALE = SCALE_ROLES = ("kv-scale", "input-scale")
"""The roles of the scales with which a runtime quantizes its KV cache or a layer's input."""
PLACEHOLDER_CHECKSUM = "0" * 16
"""Has the length of a checksum, so that a header's size can be computed before its tensors are written."""


def matrix_shape(shape: tuple[int, ...], view: str) -> Shape2:
    """The shape, [out_features, in_features], of the matrix that a tensor is quantized as."""
    if view == ROWS_FIRST:
        return shape[0], math.prod(shape[1:])
    if view == COLUMNS_LAST:
        return math.prod(shape[:-1]), shape[-1]
    return math.prod(shape[:-2]) * shape[-1], shape[-2]


def placed_view(placement: Placement, shape: tuple[int, ...]) -> str | None:
    """The view whose rows a placement refers to, or None if a tensor with that placement cannot be quantized."""
    if not placement.can_quantize(shape):
        return None
    return (
        TRANSPOSED if placement.transposed else ROWS_FIRST if placement.width == math.prod(shape[1:]) else COLUMNS_LAST
    )


class Part(Struct, frozen=True, gc=False):
    """One of the stored tensors that make up a weight, such as its codes or its scales."""

    name: str
    checksum: str = PLACEHOLDER_CHECKSUM


@dataclass(frozen=True)
class Fold:
    """The names of the scale vectors that were folded into a tensor: `(source + offset) * rows / columns - offset`."""

    rows: str | None = None
    columns: str | None = None
    offset: int = 0

    @property
    def vectors(self) -> list[str]:
        return [name for name in (self.rows, self.columns) if name is not None]


@dataclass(frozen=True)
class ManifestEntry:
    source: TensorSpec
    shard: int
    role: str
    parts: Mapping[str, Part]
    qspec: QuantSpec | None = None
    """None if the tensor is not quantized (`kept` gives the reason), or if its format can only be dequantized."""
    kept: str | None = None
    view: str = ROWS_FIRST
    rounding: str = "nearest"
    fold: Fold | None = None
    source_checksum: str = PLACEHOLDER_CHECKSUM
    tuned: bool = False
    """Whether `qconvert tune` has changed its values."""
    split: tuple[str, ...] = ()
    """If it is a stack of experts that is stored expert by expert, the name prefix of each of an expert's layers."""
    placement: Placement | None = None
    """How it is renamed and rearranged, in the layouts that do so."""

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def copied(self) -> bool:
        """Whether the stored bytes are the source's."""
        moved = self.placement and not (self.placement.keeps_order and self.kept_dtype == self.source.dtype)
        return self.kept is not None and self.fold is None and not self.tuned and not moved

    @property
    def kept_dtype(self) -> str:
        """The dtype in which it is stored if it is not quantized."""
        return (self.placement and self.placement.dtype) or self.source.dtype

    @property
    def is_runtime_scale(self) -> bool:
        """Whether only a runtime uses it. Such a tensor is not part of the model, nor of its original."""
        return self.role in SCALE_ROLES

    @property
    def layer_shape(self) -> Shape2:
        """The [out, in] shape of each layer that a runtime sees: the whole matrix, or one expert's share of it."""
        rows, columns = matrix_shape(self.source.shape, self.view)
        return rows // (self.source.shape[0] * len(self.split) if self.split else 1), columns

    @property
    def format_version(self) -> int:
        """The oldest version of the format that can describe it."""
        if self.qspec and self.qspec.scheme.is_trellis:
            return 4
        if self.placement or (self.qspec and self.qspec.scheme.offset):
            return 3
        return 2 if self.split or (self.fold and self.fold.columns and self.view == TRANSPOSED) else 1

    def to_json(self) -> Json:
        document: Json = {
            "dtype": self.source.dtype,
            "shape": list(self.source.shape),
            "role": self.role,
            "scheme": self.qspec.scheme.name if self.qspec else None,
        }
        if self.qspec:
            extras = {key: getattr(self.qspec, key) for key in ("rank", "column_scale", "hadamard", "activations")}
            document |= {"view": self.view, "rounding": self.rounding, **{k: v for k, v in extras.items() if v}}
        else:
            document["kept"] = self.kept
        if self.fold:
            document["fold"] = {key: value for key, value in vars(self.fold).items() if value}
        if self.tuned:
            document["tuned"] = True
        if self.split:
            document["split"] = list(self.split)
        if self.placement:
            document["placement"] = self.placement.to_json()
        parts = {key: {"name": part.name, "checksum": part.checksum} for key, part in self.parts.items()}
        return document | {"shard": self.shard, "source_checksum": self.source_checksum, "parts": parts}

    @classmethod
    def from_json(cls, name: str, document: Json, schemes: Mapping[str, Scheme]) -> ManifestEntry:
        raw = validate(document, _KeptJson if document.get("scheme") is None else _QuantizedJson, name)
        if raw.dtype not in DTYPE_BITS:
            raise ValueError(f"{name} has an unknown dtype")
        qspec, kept, view, rounding = None, raw.kept, ROWS_FIRST, "nearest"
        if raw.scheme is not None:
            kept, view, rounding = None, raw.view, raw.rounding
            if raw.scheme not in schemes or view not in VIEWS or rounding not in (*ROUNDINGS, CALIBRATED):
                raise ValueError(f"{name} has an unknown scheme, view or rounding")
            if len(raw.shape) < 2 or raw.dtype not in FLOAT_DTYPES:
                raise ValueError(f"{name} is quantized, but is not a float matrix")
            extras = raw.rank, raw.column_scale, raw.hadamard, raw.activations or None
            order = raw.placement.column_order if raw.placement else ()
            qspec = QuantSpec(schemes[raw.scheme], matrix_shape(raw.shape, view), *extras, order)
        if raw.placement and not (
            raw.placement.fits(raw.shape) and (not qspec or view == placed_view(raw.placement, raw.shape))
        ):
            raise ValueError(f"the placement of {name} does not fit its shape")
        if raw.split and not (
            qspec and len(raw.shape) == 3 and _divides(raw.shape[0] * len(raw.split), qspec.shape[0])
        ):
            raise ValueError(f"{name} cannot be split into experts")
        fold = Fold(raw.fold.rows or None, raw.fold.columns or None, raw.fold.offset) if document.get("fold") else None
        parts = {key: Part(part.name, part.checksum) for key, part in raw.parts.items()}
        source, checksum = TensorSpec(name, raw.dtype, raw.shape), raw.source_checksum
        return cls(
            source, raw.shard, raw.role, parts, qspec, kept, view, rounding, fold, checksum, raw.tuned, raw.split,
            raw.placement,
        )  # fmt: skip


def _divides(count: int, rows: int) -> bool:
    return 0 < count <= rows and rows % count == 0


class _PartJson(Struct):
    name: str
    checksum: str


class _FoldJson(Struct, frozen=True, forbid_unknown_fields=True):
    rows: str = ""
    columns: str = ""
    offset: int = 0


class _EntryJson(Struct, kw_only=True, forbid_unknown_fields=True):
    """Each subclass gives types to the `Any` fields that it uses, and ignores the others."""

    dtype: str
    shape: tuple[int, ...]
    role: str
    shard: int
    source_checksum: str
    parts: dict[str, _PartJson]
    scheme: str | None = None
    fold: _FoldJson = _FoldJson()
    tuned: bool = False
    split: tuple[str, ...] = ()
    placement: Placement | None = None
    kept: Any = None
    view: Any = None
    rounding: Any = None
    rank: Any = None
    column_scale: Any = None
    hadamard: Any = None
    activations: Any = None


class _KeptJson(_EntryJson, kw_only=True):
    kept: str


class _QuantizedJson(_EntryJson, kw_only=True):
    view: str
    rounding: str
    rank: int = 0
    column_scale: bool = False
    hadamard: int = 0
    activations: str = ""
