"""What a converted checkpoint says about each of the source's tensors. formats/SPEC.md defines the JSON."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from qconvert.containers.dtypes import DTYPE_BITS, FLOAT_DTYPES
from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json, field, items, only, optional
from qconvert.schemes.error_bounds import CALIBRATED
from qconvert.schemes.scheme import QuantSpec, Scheme, Shape2

ROWS_FIRST, COLUMNS_LAST, TRANSPOSED = VIEWS = ("rows-first", "columns-last", "transposed")
ROUNDINGS = ("nearest", "stochastic")
KEPT_PART = "data"
PLACEHOLDER_CHECKSUM = "0" * 16
"""Stands in for a checksum while a header's length is worked out."""


def matrix_shape(shape: tuple[int, ...], view: str) -> Shape2:
    """The [out, in] matrix that a tensor is quantized as."""
    if view == ROWS_FIRST:
        return shape[0], math.prod(shape[1:])
    if view == COLUMNS_LAST:
        return math.prod(shape[:-1]), shape[-1]
    return math.prod(shape[:-2]) * shape[-1], shape[-2]


@dataclass(frozen=True)
class Part:
    """One stored tensor."""

    name: str
    checksum: str = PLACEHOLDER_CHECKSUM


@dataclass(frozen=True)
class Fold:
    """Named vectors that rescaled a tensor: `(source + offset) * rows / columns - offset`."""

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
    """None for a tensor that is kept, and `kept` then says why; and for one in a format that can only be decoded."""
    kept: str | None = None
    view: str = ROWS_FIRST
    rounding: str = "nearest"
    fold: Fold | None = None
    source_checksum: str = PLACEHOLDER_CHECKSUM
    tuned: bool = False
    """Whether training has moved its values."""

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def copied(self) -> bool:
        """Whether the stored bytes are the source's."""
        return self.kept is not None and self.fold is None and not self.tuned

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
        parts = {key: {"name": part.name, "checksum": part.checksum} for key, part in self.parts.items()}
        return document | {"shard": self.shard, "source_checksum": self.source_checksum, "parts": parts}

    @classmethod
    def from_json(cls, name: str, document: Json, schemes: Mapping[str, Scheme]) -> ManifestEntry:
        source = TensorSpec(name, field(document, "dtype", str), items(document, "shape", int))
        only(
            document, "dtype", "shape", "role", "scheme", "view", "rounding", "rank", "column_scale", "hadamard",
            "activations", "kept", "fold", "tuned", "shard", "source_checksum", "parts",
        )  # fmt: skip
        if source.dtype not in DTYPE_BITS:
            raise ValueError(f"{name} has an unknown dtype")
        qspec, kept, view, rounding = None, None, ROWS_FIRST, "nearest"
        if document.get("scheme") is None:
            kept = field(document, "kept", str)
        else:
            scheme, view, rounding = (field(document, key, str) for key in ("scheme", "view", "rounding"))
            if scheme not in schemes or view not in VIEWS or rounding not in (*ROUNDINGS, CALIBRATED):
                raise ValueError(f"{name} has an unknown scheme, view or rounding")
            if len(source.shape) < 2 or source.dtype not in FLOAT_DTYPES:
                raise ValueError(f"{name} is quantized, but is no float matrix")
            qspec = QuantSpec(
                schemes[scheme],
                matrix_shape(source.shape, view),
                optional(document, "rank", int, 0),
                optional(document, "column_scale", bool, False),
                optional(document, "hadamard", int, 0),
                optional(document, "activations", str, "") or None,
            )
        fold = None
        if folded := optional(document, "fold", dict, {}):
            only(folded, "rows", "columns", "offset")
            rows, columns = (optional(folded, key, str, "") or None for key in ("rows", "columns"))
            fold = Fold(rows, columns, optional(folded, "offset", int, 0))
        parts = {
            key: Part(field(part, "name", str), field(part, "checksum", str))
            for key, part in field(document, "parts", dict).items()
        }
        shard, role = field(document, "shard", int), field(document, "role", str)
        checksum, tuned = field(document, "source_checksum", str), optional(document, "tuned", bool, False)
        return cls(source, shard, role, parts, qspec, kept, view, rounding, fold, checksum, tuned)
