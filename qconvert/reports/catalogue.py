"""The table that `qconvert schemes` prints."""

from dataclasses import dataclass

from qconvert.models.gguf.mixes import MIXES
from qconvert.schemes.gguf import GGUF_TYPES
from qconvert.schemes.grids import DYNAMIC, FP4, IQ4, NF4, FloatGrid, Grid, IntGrid
from qconvert.schemes.mlx import AFFINE_SCHEMES
from qconvert.schemes.presets import PRESETS, parse_scheme
from qconvert.schemes.scheme import WHOLE, Scheme
from qconvert.targets import TARGETS, Target

WIDTH = 4096

# Relative error on a Gaussian matrix with WIDTH columns, using scale search. A test checks these figures.
TYPICAL_ERRORS = {
    "nf4": 0.0836, "fp4": 0.114, "nf4-f32": 0.0835, "fp4-f32": 0.114,
    "int2": 0.373, "int3": 0.183, "int4": 0.0885,
    "int5": 0.0429, "int6": 0.0211, "int7": 0.0105, "int8": 0.00528, "int2-sym": 0.373,
    "int3-sym": 0.184, "int4-sym": 0.0917, "int5-sym": 0.0457, "int6-sym": 0.0227, "int7-sym": 0.0115,
    "int8-sym": 0.00577, "int8-row": 0.0087, "int8-global": 0.0105, "dynamic8": 0.0107, "fp8": 0.026,
    "fp8-e5m2": 0.0515, "fp8-block": 0.0262, "mxfp8": 0.0265, "mxfp4": 0.112, "nvfp4": 0.0827,
    "trellis2": 0.271, "trellis3": 0.136, "trellis4": 0.0685,
    "affine2": 0.342, "affine3": 0.17, "affine4": 0.0824, "affine5": 0.0403, "affine6": 0.0201, "affine8": 0.00531,
    "Q2_K": 0.273, "Q3_K": 0.147, "Q4_K": 0.0715, "Q5_K": 0.0354, "Q6_K": 0.0172, "IQ4_XS": 0.0753, "IQ4_NL": 0.0747,
    "Q4_0": 0.0824, "Q4_1": 0.0707, "Q5_0": 0.0405, "Q5_1": 0.0344, "Q8_0": 0.005, "MXFP4": 0.112,
}  # fmt: skip

_TABLES: dict[Grid, str] = {
    NF4: "NormalFloat table",
    FP4: "bitsandbytes' FP4 table",
    DYNAMIC: "dynamic 8-bit table",
    IQ4: "non-uniform table",
}


@dataclass(frozen=True)
class SchemeInfo:
    name: str
    bits_per_weight: float
    typical_error: float | None
    """None for a scheme that has not been measured."""
    layouts: list[str]
    about: str


def _describe(scheme: Scheme) -> str:
    grid, (rows, columns) = scheme.grid, scheme.block
    if scheme.is_trellis:
        numbers = "trellis codes, which are slow to find"
    elif isinstance(grid, IntGrid):
        numbers = "symmetric integers" if grid.signed else "integers with a zero point" if scheme.zero else "integers"
    else:
        numbers = (
            f"E{grid.exponent}M{grid.mantissa} floats"
            if isinstance(grid, FloatGrid)
            else _TABLES.get(grid, "lookup table")
        )
    block = {(WHOLE, WHOLE): "the tensor", (1, WHOLE): "each row"}.get(scheme.block)
    block = block or (f"{columns} weights" if rows == 1 else f"{rows} x {columns} weights")
    scale = "double-quantized" if isinstance(scheme.scale, Scheme) else scheme.scale
    return f"{numbers}; one {scale} scale{' and offset' if scheme.offset else ''} for {block}"


def _supports(target: Target, name: str) -> bool:
    """An alias counts if it changes only the block."""
    requested, resolved = parse_scheme(name), parse_scheme(target.aliases.get(name, name))
    return requested.grid == resolved.grid and not target.check_scheme(resolved)


def catalogue() -> list[SchemeInfo]:
    entries = []
    for name, scheme in (PRESETS | AFFINE_SCHEMES | GGUF_TYPES).items():
        bits = 8 * scheme.stored_bytes((WIDTH, WIDTH)) / WIDTH**2
        layouts = ["gguf"] if name in GGUF_TYPES else [t.name for t in TARGETS.values() if _supports(t, name)]
        entries.append(SchemeInfo(name, bits, TYPICAL_ERRORS.get(name), layouts, _describe(scheme)))
    return entries


def gguf_mixes() -> dict[str, str]:
    """A description of each value that `-s` takes in the gguf layout, without the aliases."""
    return {mix.name: mix.summary for mix in MIXES.values()}
