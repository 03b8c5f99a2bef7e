"""Where a source tensor is stored in a layout that renames, reorders, splits or stacks tensors, as GGUF and MLX do."""

import math
from dataclasses import dataclass
from typing import Literal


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


def renamed(name: str, shape: tuple[int, ...]) -> Placement:
    """The placement of a tensor that is stored whole and in order, with this name and shape."""
    width = shape[-1] if len(shape) > 1 else 1
    return Placement((Piece(name, shape, (math.prod(shape) // width,)),), width)
