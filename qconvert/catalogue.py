"""What `qconvert schemes` lists. Free of torch."""

from dataclasses import dataclass

from qconvert.grids import DYNAMIC, FP4, NF4, FloatGrid, Grid, IntGrid
from qconvert.layouts import LAYOUTS
from qconvert.presets import parse_scheme
from qconvert.scheme import WHOLE, Scheme

WIDTH = 4096

# Relative error on a Gaussian matrix of that width, with scale search. A test measures each again.
TYPICAL_ERRORS = {
    "nf4": 0.083,
}  # fmt: skip

_TABLES: dict[Grid, str] = {NF4: "NormalFloat table", FP4: "bitsandbytes' FP4 table", DYNAMIC: "dynamic 8-bit table"}


@dataclass(frozen=True)
class Entry:
    name: str
    bits_per_weight: float
    typical_error: float
    layouts: list[str]
    about: str


def _about(scheme: Scheme) -> str:
    grid, (rows, columns) = scheme.grid, scheme.block
    if isinstance(grid, IntGrid):
        numbers = "symmetric integers" if grid.signed else "integers with a zero point"
    else:
        numbers = f"E{grid.exponent}M{grid.mantissa} floats" if isinstance(grid, FloatGrid) else _TABLES[grid]
    block = {(WHOLE, WHOLE): "the tensor", (1, WHOLE): "each row"}.get(scheme.block)
    block = block or (f"{columns} weights" if rows == 1 else f"{rows} x {columns} weights")
    scale = "double-quantized" if isinstance(scheme.scale, Scheme) else scheme.scale
    return f"{numbers}; one {scale} scale for {block}"


def catalogue() -> list[Entry]:
    entries = []
    for name, error in TYPICAL_ERRORS.items():
        scheme = parse_scheme(name)
        bits = 8 * scheme.stored_bytes((WIDTH, WIDTH)) / WIDTH**2
        layouts = [layout.name for layout in LAYOUTS.values() if not layout.refusal(scheme)]
        entries.append(Entry(name, bits, error, layouts, _about(scheme)))
    return entries
