"""A Form as the compile-time constants of the Triton programs."""

from __future__ import annotations

from dataclasses import dataclass

from qconvert.schemes.grids import E4M3, FloatGrid, IntGrid
from qconvert.schemes.scheme import WHOLE, QuantSpec, Scheme, Shape2, packed_width

_ALL = 2**30
"""A block side that no matrix exceeds."""


@dataclass(frozen=True)
class Level:
    """One matrix of codes: the weights, or their scales where those are quantized too."""

    kind: str
    bits: int
    lowest: int
    """An integer grid's first number."""
    mantissa: int
    height: int
    width: int
    across: int
    """The blocks in a row."""
    zero_bytes: int
    """The bytes in a row of zero points."""

    @classmethod
    def of(cls, scheme: Scheme, shape: Shape2) -> Level:
        grid, across = scheme.grid, scheme.scale_shape(shape)[1]
        kind = "int" if isinstance(grid, IntGrid) else "float" if isinstance(grid, FloatGrid) else "table"
        height, width = (_ALL if side == WHOLE else min(side, _ALL) for side in scheme.block)
        lowest, mantissa = getattr(grid, "lowest", 0), getattr(grid, "mantissa", 0)
        return cls(kind, grid.bits, lowest, mantissa, height, width, across, packed_width(across, grid.bits))


@dataclass(frozen=True)
class Stack:
    """The elements from one expert's part to the next one's."""

    codes: int = 0
    scale: int = 0
    scale_scale: int = 0
    zero: int = 0
    column_scale: int = 0
    up: int = 0
    down: int = 0


@dataclass(frozen=True)
class MatmulConstants:
    """The number of rows is left out, so that layers of one width share their compiled programs."""

    columns: int
    weights: Level
    scales: Level | None
    stages: int
    """The butterflies of the Hadamard rotation."""
    rank: int
    stack: Stack

    @classmethod
    def of(cls, qspec: QuantSpec, stack: Stack) -> MatmulConstants:
        scheme, nested = qspec.scheme, qspec.scheme.scale
        scales = Level.of(nested, scheme.scale_shape(qspec.shape)) if isinstance(nested, Scheme) else None
        stages = max(min(qspec.hadamard, qspec.shape[1]).bit_length() - 1, 0)
        return cls(qspec.shape[1], Level.of(scheme, qspec.shape), scales, stages, qspec.rank, stack)


def decodes_in_registers(qspec: QuantSpec) -> bool:
    """Whether the programs can read this weight: codes of 4 or 8 bits, whose scale holds for whole runs of 16."""
    scheme, width = qspec.scheme, qspec.scheme.block[1]
    return (
        scheme.grid.bits in (4, 8)
        and qspec.shape[1] % 32 == 0
        and (width == WHOLE or width % 16 == 0)
        and (not scheme.zero or isinstance(scheme.grid, IntGrid))
        and (not isinstance(scheme.scale, Scheme) or scheme.scale.grid.bits == 8)
    )


def is_eight_bit_operand(qspec: QuantSpec) -> bool:
    """Whether the codes go into an 8-bit product as they are: of the input's type, under one scale a row at least."""
    scheme = qspec.scheme
    return (
        scheme.grid == {"int8": IntGrid(8, signed=True), "fp8": E4M3}.get(qspec.activations or "")
        and scheme.block in ((1, WHOLE), (WHOLE, WHOLE))
        and scheme.scale in ("F32", "F16", "BF16")
    )
