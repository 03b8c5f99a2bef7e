"""Where a source tensor is stored in a layout that renames, reorders, splits or stacks tensors, as GGUF and MLX do."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Literal

from qconvert.containers.dtypes import FLOAT_DTYPES
from qconvert.containers.safetensors import TensorLocation, TensorSpec
from qconvert.fields import Json


@dataclass(frozen=True)
class Piece:
    """Some rows of a source tensor, which are consecutive in one stored tensor.

    For each index into an array of shape `sizes`, in order, it holds the source row `first + sum(index * strides)`.
    """

    name: str
    """The stored tensor."""
    shape: tuple[int, ...]
    """The whole stored tensor's shape in weights, in torch's order."""
    sizes: tuple[int, ...]
    strides: tuple[int, ...] = (1,)
    first: int = 0
    start: int = 0
    """The number of rows that come before the piece in the stored tensor, such as those of earlier experts."""
    transposed: bool = False
    """Whether the last axis of `sizes` is swapped with the columns. Such a piece cannot be quantized."""

    @property
    def rows(self) -> int:
        return math.prod(self.sizes)

    @property
    def last(self) -> int:
        """The highest source row that it holds."""
        return self.first + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))

    @property
    def consecutive(self) -> bool:
        """Whether it is a plain range of the source's rows."""
        steps = (size == 1 or self.strides[i] == math.prod(self.sizes[i + 1 :]) for i, size in enumerate(self.sizes))
        return all(steps) and not self.transposed


@dataclass(frozen=True)
class Placement:
    """The steps from a source tensor to its stored pieces, in the order of the fields. Each can be undone."""

    pieces: tuple[Piece, ...]
    """Together they hold every row once."""
    width: int
    """The tensor is viewed as rows of this many values: a weight's inputs, or 1 to reorder a vector."""
    transposed: bool = False
    """Whether the last two axes are swapped before that, as for a Conv1D weight [in, out]."""
    column_order: tuple[int, ...] = ()
    """If given, (a, b): each row is viewed as [a, b, rest], and becomes [b, a, rest]."""
    values: Literal["same", "plus-one", "negative-exp"] = "same"
    """A function that is applied to every value, in float32. Only a tensor that is not quantized can have one."""
    dtype: str | None = None
    """The stored dtype of a tensor that is not quantized, if the layout sets one."""

    @property
    def keeps_order(self) -> bool:
        """Whether the only piece has the source's values in the source's order."""
        changed = self.transposed or self.column_order or self.values != "same"
        return not changed and len(self.pieces) == 1 and self.pieces[0].consecutive

    def can_quantize(self, shape: tuple[int, ...]) -> bool:
        """Whether each stored row is one output channel of a weight of this shape."""
        rows_kept = all(piece.shape[-1] == self.width and not piece.transposed for piece in self.pieces)
        inputs = shape[-2:-1] if self.transposed else (*shape[-1:], math.prod(shape[1:]))
        return rows_kept and self.values == "same" and len(shape) > 1 and self.width in inputs

    @property
    def row_step(self) -> int:
        """A chunk of a multiple of this many source rows gives consecutive rows of every piece. 0 if none does."""
        rows = sum(piece.rows for piece in self.pieces)
        periodic = all(piece.sizes[0] * piece.strides[0] == rows for piece in self.pieces)
        return 1 if self.keeps_order else math.lcm(*(piece.strides[0] for piece in self.pieces)) * periodic

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether it is valid for a source tensor of this shape. A placement that is read from a file may not be."""
        rows = sum(piece.rows for piece in self.pieces)
        return (
            rows * self.width == math.prod(shape) > 0
            and len(shape) >= 2 * self.transposed
            and self.dtype in (None, *FLOAT_DTYPES)
            and len(self.column_order) in (0, 2)
            and min(self.width, *self.column_order, 1) > 0
            and self.width % math.prod(self.column_order) == 0
            and all(
                0 < len(piece.sizes) == len(piece.strides)
                and min(*piece.sizes, *piece.strides, piece.first + 1, piece.start + 1) > 0
                and piece.last < rows
                and (piece.start + piece.rows) * self.width <= math.prod(piece.shape)
                for piece in self.pieces
            )
        )

    def to_json(self) -> Json:
        return _without_defaults(self) | {"pieces": list(map(_without_defaults, self.pieces))}


def _without_defaults(record: Piece | Placement) -> Json:
    values = ((field.name, getattr(record, field.name), field.default) for field in fields(record))
    return {
        key: list(value) if isinstance(value, tuple) else value for key, value, default in values if value != default
    }


def renamed(name: str, shape: tuple[int, ...]) -> Placement:
    """The placement of a tensor that is stored whole and in order, with this name and shape."""
    width = shape[-1] if len(shape) > 1 else 1
    return Placement((Piece(name, shape, (math.prod(shape) // width,)),), width)


@dataclass(frozen=True)
class TensorSlice(TensorSpec):
    """A part of an entry that is a range of the bytes of a stored tensor, such as one expert's rows of a stack."""

    whole: TensorSpec
    start: int
    """In bytes from the start of `whole`."""


def stored_tensor(part: TensorSpec) -> TensorSpec:
    """The tensor in a file's header that holds a part."""
    return part.whole if isinstance(part, TensorSlice) else part


def stored_tensors(parts: Iterable[TensorSpec]) -> list[TensorSpec]:
    return list({part.name: stored_tensor(part) for part in parts}.values())


def locate_part(part: TensorSpec, stored: Mapping[str, TensorLocation]) -> TensorLocation:
    """Where a part's bytes are, given the locations of a file's tensors."""
    whole = stored[part.name]
    if not isinstance(part, TensorSlice):
        return whole
    return TensorLocation(part.name, part.dtype, part.shape, whole.file, whole.offset + part.start)
