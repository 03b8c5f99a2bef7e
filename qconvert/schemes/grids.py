"""Grids: the sets of values that a code of 2 to 8 bits can represent."""

import math
import struct
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from msgspec import Struct

from qconvert.fields import Json

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""The table of llama.cpp's IQ4 types, which is the only one without a zero."""


def _float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


@dataclass(frozen=True)
class IntGrid:
    """Consecutive integers. Code 0 is the lowest of them."""

    bits: int
    signed: bool

    def __post_init__(self) -> None:
        if not 2 <= self.bits <= 8:
            raise ValueError("an integer grid has 2 to 8 bits")

    @property
    def lowest(self) -> int:
        return -(2 ** (self.bits - 1)) if self.signed else 0

    @property
    def max_value(self) -> float:
        """The value to which absmax scaling maps a block's largest weight."""
        return self.values[-1]

    @cached_property
    def values(self) -> tuple[float, ...]:
        return tuple(float(self.lowest + code) for code in range(2**self.bits))

    def to_json(self) -> Json:
        return {"kind": "int", "bits": self.bits, "signed": self.signed}


@dataclass(frozen=True)
class FloatGrid:
    """A minifloat with subnormals. The `reserved` largest magnitudes encode NaN or infinity, and are never used."""

    exponent: int
    mantissa: int
    signed: bool = True
    reserved: int = 0

    def __post_init__(self) -> None:
        if not (1 <= self.exponent <= 5 and self.mantissa >= 0 and 3 <= self.bits <= 8):
            raise ValueError("a minifloat has 3 to 8 bits, of which 1 to 5 are exponent")
        if not 0 <= self.reserved <= 2**self.mantissa:
            raise ValueError("a minifloat reserves at most the codes of its largest exponent")

    @property
    def bits(self) -> int:
        return self.signed + self.exponent + self.mantissa

    @property
    def max_value(self) -> float:
        return self.values[(1 << self.exponent + self.mantissa) - 1 - self.reserved]

    @cached_property
    def values(self) -> tuple[float, ...]:
        bias, steps = 2 ** (self.exponent - 1) - 1, 2**self.mantissa
        magnitudes = [
            math.ldexp((e > 0) + m / steps, max(e, 1) - bias) for e in range(2**self.exponent) for m in range(steps)
        ]
        magnitudes[len(magnitudes) - self.reserved :] = [math.nan] * self.reserved
        return (*magnitudes, *(-value for value in magnitudes if self.signed))

    def to_json(self) -> Json:
        return {
            "kind": "float",
            "exponent": self.exponent,
            "mantissa": self.mantissa,
            "signed": self.signed,
            "reserved": self.reserved,
        }


@dataclass(frozen=True)
class TableGrid:
    """A lookup table (codebook) of float32 values, indexed by code."""

    table: tuple[float, ...]
    signed = True

    def __post_init__(self) -> None:
        if not 3 <= len(self.table) <= 256:
            raise ValueError("a table has 3 to 256 values")
        if not all(type(v) in (int, float) and (v == 0 or 1e-9 <= abs(v) <= 1e6) for v in self.table):
            raise ValueError("a table's values are numbers: zero, or between 1e-9 and 1e6 in magnitude")
        object.__setattr__(self, "table", tuple(map(_float32, self.table)))
        if self.table != _IQ4_VALUES and (0 not in self.table or not min(self.table) < 0 < max(self.table)):
            raise ValueError("a table needs zero, a negative value and a positive value")
        # The rounding kernel distinguishes adjacent values by a float's leading bits.
        if any(b - a < 0.002 * max(abs(a), abs(b)) for a, b in pairwise(sorted(set(self.table)))):
            raise ValueError("a table's values must differ by at least 0.2%")

    @property
    def bits(self) -> int:
        return (len(self.table) - 1).bit_length()

    @cached_property
    def max_value(self) -> float:
        return max(map(abs, self.table))

    @cached_property
    def values(self) -> tuple[float, ...]:
        return self.table + (math.nan,) * ((1 << self.bits) - len(self.table))

    def to_json(self) -> Json:
        return {"kind": "table", "values": list(self.table)}


TRELLIS_RUN = 64
TRELLIS_WINDOW = 14
TRELLIS_MULTIPLIER = 0x65A24E8B
TRELLIS_MAX = 510
TRELLIS_RMS = 147.8
"""The largest value of a `TrellisGrid`, and the RMS of its values."""
TRELLIS_GAINS = tuple(n / 32 for n in (8, 13, 18, 22, 25, 28, 31, 34, 37, 41, 46, 53, 64, 88, 128, 192))


@dataclass(frozen=True)
class TrellisGrid:
    """A trellis code, after QTIP (arXiv 2406.11235). A weight's value depends on its own code and on the next few.

    The codes of TRELLIS_RUN consecutive rows of one column form a circular stream of bits, called a run. A weight is
    `values[window] * gain`. Its window is the TRELLIS_WINDOW bits from its code on, and each run has a 4-bit gain code.
    """

    bits: int
    signed = True
    max_value = TRELLIS_MAX

    def __post_init__(self) -> None:
        if not 2 <= self.bits <= 4:
            raise ValueError("a trellis has 2 to 4 bits")

    @cached_property
    def values(self) -> tuple[float, ...]:
        """By window: the sum of a hash's four bytes, which is nearly Gaussian and takes a GPU two instructions."""
        hashes = (window * TRELLIS_MULTIPLIER % 2**32 for window in range(1 << TRELLIS_WINDOW))
        return tuple(sum(each.to_bytes(4)) - TRELLIS_MAX for each in hashes)

    @property
    def run_words(self) -> int:
        """The 16-bit words in a run."""
        return TRELLIS_RUN * self.bits // 16

    def band_bytes(self, columns: int) -> int:
        """The size of the runs and the gain codes of TRELLIS_RUN rows."""
        return 2 * (self.run_words * columns + -(-columns // 4))

    def to_json(self) -> Json:
        return {"kind": "trellis", "bits": self.bits}


Grid = IntGrid | FloatGrid | TableGrid | TrellisGrid


def levels(grid: Grid) -> list[float]:
    """The grid's distinct values in ascending order."""
    return sorted({value for value in grid.values if not math.isnan(value)})


class _GridJson(Struct, tag_field="kind", forbid_unknown_fields=True):
    """An unknown key is an error, because it might change what the codes mean."""


class _IntJson(_GridJson, tag="int"):
    bits: int
    signed: bool

    def build(self) -> Grid:
        return IntGrid(self.bits, self.signed)


class _FloatJson(_GridJson, tag="float"):
    exponent: int
    mantissa: int
    signed: bool
    reserved: int

    def build(self) -> Grid:
        return FloatGrid(self.exponent, self.mantissa, self.signed, self.reserved)


class _TableJson(_GridJson, tag="table"):
    values: tuple[Any, ...]

    def build(self) -> Grid:
        return TableGrid(self.values)


class _TrellisJson(_GridJson, tag="trellis"):
    bits: int

    def build(self) -> Grid:
        return TrellisGrid(self.bits)


GridJson = _IntJson | _FloatJson | _TableJson | _TrellisJson


def _dynamic_values(signed: bool = True) -> tuple[float, ...]:
    """Dynamic 8-bit values (Dettmers, arXiv 1511.04561): seven powers of ten, each with twice the steps of the last."""
    counts = [2**decade * (1 if signed else 2) for decade in range(7)]
    positive = [
        (0.1 + 0.9 * (step + 0.5) / count) * 10.0 ** (decade - 6)
        for decade, count in enumerate(counts)
        for step in range(count)
    ]
    return tuple(sorted([0.0, 1.0, *positive, *(-value for value in positive if signed)]))


# NF4, FP4 and DYNAMIC hold bitsandbytes' values in bitsandbytes' order. Its FP4 is not E2M1.
NF4 = TableGrid((
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
))  # fmt: skip
FP4 = TableGrid(tuple(sign * v / 12 for sign in (1.0, -1.0) for v in (0, 0.0625, 8, 12, 4, 6, 2, 3)))
DYNAMIC = TableGrid(_dynamic_values())
UNSIGNED_DYNAMIC = _dynamic_values(signed=False)  # only for optimizer states
IQ4 = TableGrid(_IQ4_VALUES)
INT8 = IntGrid(8, signed=True)
E2M1 = FloatGrid(2, 1)
E4M3 = FloatGrid(4, 3, reserved=1)
E5M2 = FloatGrid(5, 2, reserved=4)
