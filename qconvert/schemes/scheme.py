"""A Scheme describes a quantization format, and a QuantSpec describes one quantized matrix."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from msgspec import Struct

from qconvert.fields import Json, validate
from qconvert.schemes.grids import Grid, GridJson

Shape2 = tuple[int, int]
WHOLE = -1
"""A block dimension that spans the whole axis. For example, (1, WHOLE) is per-channel."""

ACTIVATIONS = ("int8", "fp8")
SCALE_BITS = {"F32": 32, "F16": 16, "BF16": 16, "E8M0": 8}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def packed_width(columns: int, bits: int) -> int:
    """The number of bytes in one row of packed codes."""
    return ceil_div(columns * bits, 8)


@dataclass(frozen=True)
class Scheme:
    """A quantization format: `weight = (grid[codes] - grid[zero]) * scale`, with one scale and zero point per block.

    `scale` is a key of SCALE_BITS, or the Scheme with which the scales are themselves quantized (double quantization).
    """

    grid: Grid
    block: Shape2
    scale: str | Scheme
    zero: bool = False
    name: str = dataclasses.field(default="", compare=False)

    def __post_init__(self) -> None:
        if len(self.block) != 2 or not all(side == WHOLE or 0 < side < 2**31 for side in self.block):
            raise ValueError("a block has two dimensions, each a positive number or -1")
        if self.zero == self.grid.signed:
            raise ValueError("an unsigned grid needs a zero point, and a signed grid cannot have one")
        if isinstance(self.scale, Scheme):
            if self.scale.zero or isinstance(self.scale.scale, Scheme):
                raise ValueError("the scheme of the scales cannot have a zero point or quantized scales")
        elif self.scale not in SCALE_BITS:
            raise ValueError(f"scales are stored as one of {', '.join(SCALE_BITS)}")

    @property
    def grouped(self) -> bool:
        """Whether this is group-wise quantization: a block is a fixed number of consecutive weights in a row."""
        return self.block[0] == 1 and self.block[1] != WHOLE

    def block_for(self, shape: Shape2) -> Shape2:
        """The block's actual size in a matrix of this shape."""
        rows, columns = (n if side == WHOLE else min(side, n) for side, n in zip(self.block, shape, strict=True))
        return rows, columns

    def scale_shape(self, shape: Shape2) -> Shape2:
        """The number of blocks along each axis, including partial blocks at the edges."""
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
    """Everything about a quantized matrix except its values. `shape` is [out_features, in_features]."""

    scheme: Scheme
    shape: Shape2
    rank: int = 0
    column_scale: bool = False
    hadamard: int = 0
    """The maximum block size of the Hadamard rotation of the input channels, or 0 for no rotation."""
    activations: str | None = None
    """The 8-bit type to which activations are quantized per token at run time. Dequantization ignores it."""

    def __post_init__(self) -> None:
        if min(self.shape) < 1 or not 0 <= self.rank <= min(self.shape):
            raise ValueError("a quantized matrix must not be empty, and its rank is at most its smaller dimension")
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
