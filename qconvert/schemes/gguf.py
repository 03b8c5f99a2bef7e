"""The tensor types of GGUF that qconvert writes, as schemes."""

import re
from dataclasses import replace

from qconvert.schemes.grids import E2M1, IQ4, Grid, IntGrid
from qconvert.schemes.scheme import Scheme

SUPER_BLOCK = 256
FLOAT_TYPES = ("F32", "F16", "BF16")


def _blocks_of_32(grid: Grid) -> Scheme:
    return Scheme(grid, (1, 32), "F16", offset=None if grid.signed else "F16")


def _super_blocks(grid: Grid, group_size: int, scale_bits: int) -> Scheme:
    """Each group has an integer scale and, if the grid is unsigned, an integer offset. Their own scales are F16."""
    scales = Scheme(IntGrid(scale_bits, grid.signed), (1, SUPER_BLOCK // group_size), "F16")
    return Scheme(grid, (1, group_size), scales, offset=None if grid.signed else scales)


_UNNAMED_TYPES = {
    "Q2_K": _super_blocks(IntGrid(2, signed=False), 16, 4),
    "Q3_K": _super_blocks(IntGrid(3, signed=True), 16, 6),
    "Q4_K": _super_blocks(IntGrid(4, signed=False), 32, 6),
    "Q5_K": _super_blocks(IntGrid(5, signed=False), 32, 6),
    "Q6_K": _super_blocks(IntGrid(6, signed=True), 16, 8),
    "IQ4_XS": _super_blocks(IQ4, 32, 6),
    "IQ4_NL": _blocks_of_32(IQ4),
    "Q4_0": _blocks_of_32(IntGrid(4, signed=True)),
    "Q4_1": _blocks_of_32(IntGrid(4, signed=False)),
    "Q5_0": _blocks_of_32(IntGrid(5, signed=True)),
    "Q5_1": _blocks_of_32(IntGrid(5, signed=False)),
    "Q8_0": _blocks_of_32(IntGrid(8, signed=True)),
    "MXFP4": Scheme(E2M1, (1, 32), "E8M0"),
}
GGUF_TYPES = {name: replace(scheme, name=name) for name, scheme in _UNNAMED_TYPES.items()}
_NAMES = {scheme: name for name, scheme in GGUF_TYPES.items()}


def is_gguf_name(text: str | None) -> bool:
    """Whether a scheme's name has the form of one of llama.cpp's types or mixes. mxfp4 is also a preset."""
    return re.fullmatch(r"[it]?q\d_\w+|b?f16|f32|mxfp4_moe", (text or "").strip().lower()) is not None


def gguf_type(scheme: Scheme) -> str | None:
    """The name of the GGUF type that stores this scheme, if there is one."""
    return _NAMES.get(scheme)


def block_weights(scheme: Scheme) -> int:
    """The number of weights that are packed together. A row's length must be a multiple of it."""
    return scheme.super_block or scheme.block[1]
