"""Scheme: a grid, a block shape, how scales are stored, and whether there is a zero point. Free of torch."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from msgspec import Struct

from qconvert.fields import Json, validate
from qconvert.schemes.grids import Grid, GridJson

Shape2 = tuple[int, int]
WHOLE = -1
"""A block side that spans the whole axis."""

ACTIVATIONS = ("int8", "fp8")
SCALE_BITS = {"F32": 32, "F16": 16, "BF16": 16, "E8M0": 8}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def packed_width(columns: int, bits: int) -> int:
    """The bytes that one row of codes takes."""
    return ceil_div(columns * bits, 8)


@dataclass(frozen=True)
class Scheme:
    """How a matrix becomes codes: `(grid[codes] - grid[zero]) * scale`, with one scale and zero a block.

    `scale` is a key of SCALE_BITS, or a Scheme under which the matrix of scales is itself quantized.
    """

    grid: Grid
    block: Shape2
    scale: str | Scheme
    zero: bool = False
    name: str = dataclasses.field(default="", compare=False)

    def __post_init__(self) -> None:
        if len(self.block) != 2 or not all(side == WHOLE or 0 < side < 2**31 for side in self.block):
            raise ValueError("a block has two sides, each a positive number or -1")
        if self.zero == self.grid.signed:
            raise ValueError("a zero point goes with an unsigned grid, and only with one")
        if isinstance(self.scale, Scheme):
            if self.scale.zero or isinstance(self.scale.scale, Scheme):
                raise ValueError("the scales' own scheme has no zero point, and plain scales")
        elif self.scale not in SCALE_BITS:
            raise ValueError(f"scales are stored as one of {', '.join(SCALE_BITS)}")

    @property
    def grouped(self) -> bool:
        """Whether a block is a fixed number of neighbours in a row."""
        return self.block[0] == 1 and self.block[1] != WHOLE

    def block_for(self, shape: Shape2) -> Shape2:
        """The block's real size in a matrix of this shape."""
        rows, columns = (n if side == WHOLE else min(side, n) for side, n in zip(self.block, shape, strict=True))
        return rows, columns

    def scale_shape(self, shape: Shape2) -> Shape2:
        """The number of blocks down and across. Those at the edges may be short."""
        rows, columns = self.block_for(shape)
        return ceil_div(shape[0], rows), ceil_div(shape[1], columns)

    def stored_bytes(self, shape: Shape2) -> int:
        rows, columns = blocks = self.scale_shape(shape)
        if isinstance(self.scale, Scheme):
            scales = self.scale.stored_bytes(blocks)
        else:
            scales = rows * columns * SCALE_BITS[self.scale] // 8
        zeros = rows * packed_width(columns, self.grid.bits) if self.zero else 0
        return shape[0] * packed_width(shape[1], self.grid.bits) + scales + zeros

    def to_json(self) -> Json:
        scale = self.scale.to_json() if isinstance(self.scale, Scheme) else self.scale
        return {"grid": self.grid.to_json(), "block": list(self.block), "scale": scale, "zero": self.zero}

    @classmethod
    def from_json(cls, document: Json, name: str = "") -> Scheme:
        return validate(document, _SchemeJson, name).build(name)


class _SchemeJson(Struct, forbid_unknown_fields=True):
    grid: GridJson
    block: Shape2
    scale: str | _SchemeJson
    zero: bool

    def build(self, name: str = "") -> Scheme:
        scale = self.scale if isinstance(self.scale, str) else self.scale.build()
        return Scheme(self.grid.build(), self.block, scale, self.zero, name)


@dataclass(frozen=True)
class QuantSpec:
    """All that there is to know about a quantized matrix, short of its values."""

    scheme: Scheme
    shape: Shape2
    rank: int = 0
    column_scale: bool = False
    hadamard: int = 0
    """The widest run of columns that is rotated together, or 0."""
    activations: str | None = None
    """The 8-bit type that a layer's input is rounded to, row by row, as it runs. Decoding ignores it."""

    def __post_init__(self) -> None:
        if min(self.shape) < 1 or not 0 <= self.rank <= min(self.shape):
            raise ValueError("a quantized matrix is not empty, and its rank is at most its shorter side")
        if not 0 <= self.hadamard <= 4096 or self.hadamard & (self.hadamard - 1):
            raise ValueError("a Hadamard block is a power of two, up to 4096")
        if self.activations not in (None, *ACTIVATIONS):
            raise ValueError(f"activations are one of {', '.join(ACTIVATIONS)}")

    def to_json(self) -> Json:
        return {**vars(self), "scheme": self.scheme.to_json(), "shape": list(self.shape)}

    @classmethod
    def from_json(cls, document: Json) -> QuantSpec:
        return cls(**{**document, "scheme": Scheme.from_json(document["scheme"]), "shape": tuple(document["shape"])})


Form = QuantSpec  # the name in models that version 0.1.0 pickled
