"""A Scheme describes a quantization format, and a QuantSpec describes one quantized matrix."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from msgspec import Struct

from qconvert.fields import Json, validate
from qconvert.schemes.grids import TRELLIS_RUN, Grid, GridJson, TrellisGrid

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
    With `offset`, which is stored in one of the same ways, it is `weight = grid[codes] * scale + offset` instead.
    """

    grid: Grid
    block: Shape2
    scale: str | Scheme
    zero: bool = False
    name: str = dataclasses.field(default="", compare=False)
    offset: str | Scheme | None = None

    def __post_init__(self) -> None:
        if len(self.block) != 2 or not all(side == WHOLE or 0 < side < 2**31 for side in self.block):
            raise ValueError("a block has two dimensions, each a positive number or -1")
        if self.grid.signed + self.zero + bool(self.offset) > 1:
            raise ValueError("only an unsigned grid can have a zero point or an offset, and it cannot have both")
        if self.is_trellis and (self.block, self.scale) != ((1, WHOLE), "BF16"):
            raise ValueError("a trellis has one BF16 scale for each row, and takes no block size")
        for storage in (self.scale, self.offset or self.scale):
            if isinstance(storage, Scheme):
                if storage.is_trellis:
                    raise ValueError("scales cannot be stored as trellis codes")
                if storage.zero or storage.offset or isinstance(storage.scale, Scheme):
                    raise ValueError("the scheme of the scales cannot have a zero point or quantized scales")
            elif storage not in SCALE_BITS:
                raise ValueError(f"scales are stored as one of {', '.join(SCALE_BITS)}")

    @property
    def grouped(self) -> bool:
        """Whether this is group-wise quantization: a block is a fixed number of consecutive weights in a row."""
        return self.block[0] == 1 and self.block[1] != WHOLE

    @property
    def is_trellis(self) -> bool:
        return isinstance(self.grid, TrellisGrid)

    @property
    def has_zero(self) -> bool:
        """Whether every block has a code for 0. The native layout and qconvert's layers need that."""
        return self.zero or (self.grid.signed and 0 in self.grid.values)

    @property
    def band_rows(self) -> int:
        """The number of rows whose codes are chosen and packed together."""
        return TRELLIS_RUN if self.is_trellis else 1

    @property
    def super_block(self) -> int:
        """The number of weights in a row that share the scale of their groups' scales, or 0 if there is none."""
        return self.block[1] * self.scale.block[1] if isinstance(self.scale, Scheme) and self.scale.grouped else 0

    def block_for(self, shape: Shape2) -> Shape2:
        """The block's actual size in a matrix of this shape."""
        rows, columns = (n if side == WHOLE else min(side, n) for side, n in zip(self.block, shape, strict=True))
        return rows, columns

    def scale_shape(self, shape: Shape2) -> Shape2:
        """The number of blocks along each axis, including partial blocks at the edges."""
        rows, columns = self.block_for(shape)
        return ceil_div(shape[0], rows), ceil_div(shape[1], columns)

    def codes_shape(self, shape: Shape2) -> Shape2:
        """The shape of a matrix's packed codes: the number of bands, and the bytes in each."""
        if isinstance(self.grid, TrellisGrid):
            return ceil_div(shape[0], TRELLIS_RUN), self.grid.band_bytes(shape[1])
        return shape[0], packed_width(shape[1], self.grid.bits)

    def stored_bytes(self, shape: Shape2) -> int:
        rows, columns = blocks = self.scale_shape(shape)
        scales = sum(
            storage.stored_bytes(blocks) if isinstance(storage, Scheme) else rows * columns * SCALE_BITS[storage] // 8
            for storage in (self.scale, self.offset)
            if storage
        )
        zeros = rows * packed_width(columns, self.grid.bits) if self.zero else 0
        return math.prod(self.codes_shape(shape)) + scales + zeros

    def to_json(self) -> Json:
        scale, offset = (each.to_json() if isinstance(each, Scheme) else each for each in (self.scale, self.offset))
        document = {"grid": self.grid.to_json(), "block": list(self.block), "scale": scale, "zero": self.zero}
        return document | ({"offset": offset} if offset else {})

    @classmethod
    def from_json(cls, document: Json, name: str = "") -> Scheme:
        return validate(document, _SchemeJson, name).build(name)


class _SchemeJson(Struct, forbid_unknown_fields=True):
    grid: GridJson
    block: Shape2
    scale: str | _SchemeJson
    zero: bool
    offset: str | _SchemeJson | None = None

    def build(self, name: str = "") -> Scheme:
        scale = self.scale if isinstance(self.scale, str) else self.scale.build()
        offset = self.offset.build() if isinstance(self.offset, _SchemeJson) else self.offset
        return Scheme(self.grid.build(), self.block, scale, self.zero, name, offset)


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
    column_order: tuple[int, ...] = ()
    """If given, (a, b): the input channels, viewed as [a, b, rest], are quantized in the order [b, a, rest]."""

    def __post_init__(self) -> None:
        if min(self.shape) < 1 or not 0 <= self.rank <= min(self.shape):
            raise ValueError("a quantized matrix must not be empty, and its rank is at most its smaller dimension")
        if not 0 <= self.hadamard <= 4096 or self.hadamard & (self.hadamard - 1):
            raise ValueError("a Hadamard block is a power of two, up to 4096")
        if self.activations not in (None, *ACTIVATIONS):
            raise ValueError(f"activations are one of {', '.join(ACTIVATIONS)}")

    def with_rows(self, rows: int) -> QuantSpec:
        return dataclasses.replace(self, shape=(rows, self.shape[1]))

    def stacked(self, count: int) -> QuantSpec:
        """For `count` such matrices, stacked along the rows. A block that spans all rows then spans one matrix."""

        def per_matrix(scheme: Scheme, shape: Shape2) -> Scheme:
            scale = scheme.scale
            scale = per_matrix(scale, scheme.scale_shape(shape)) if isinstance(scale, Scheme) else scale
            return dataclasses.replace(scheme, block=(scheme.block_for(shape)[0], scheme.block[1]), scale=scale)

        if count == 1:
            return self
        return dataclasses.replace(self.with_rows(count * self.shape[0]), scheme=per_matrix(self.scheme, self.shape))

    def to_json(self) -> Json:
        values = {key: value for key, value in vars(self).items() if key != "column_order" or value}
        return values | {"scheme": self.scheme.to_json(), "shape": list(self.shape)}

    @classmethod
    def from_json(cls, document: Json) -> QuantSpec:
        return cls(**{**document, "scheme": Scheme.from_json(document["scheme"]), "shape": tuple(document["shape"])})


Form = QuantSpec  # the name in models that version 0.1.0 pickled
