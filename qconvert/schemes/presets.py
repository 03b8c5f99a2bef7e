"""The named schemes, and the parser for names such as `int4:128`."""

import re
from collections.abc import Mapping
from dataclasses import replace

from qconvert.errors import QConvertError, suggest
from qconvert.schemes.gguf import is_gguf_name
from qconvert.schemes.grids import DYNAMIC, E2M1, E4M3, E5M2, FP4, INT8, NF4, FloatGrid, IntGrid, TrellisGrid
from qconvert.schemes.mlx import AFFINE_SCHEMES
from qconvert.schemes.scheme import WHOLE, Scheme

TENSOR, ROW, COLUMN, GROUP = (WHOLE, WHOLE), (1, WHOLE), (WHOLE, 1), (1, 64)
_BLOCKS = {"tensor": TENSOR, "row": ROW, "column": COLUMN}

# Scales are double-quantized per row, so that an outlier cannot coarsen another row's scales.
_DOUBLE_QUANT = Scheme(DYNAMIC, ROW, "BF16")

# Scales are BF16, whose range covers any weight, unlike that of F16. Codes are chosen against the stored scale,
# so the shorter mantissa adds almost no error.
_UNNAMED_PRESETS = {
    "nf4": Scheme(NF4, GROUP, _DOUBLE_QUANT),
    "fp4": Scheme(FP4, GROUP, _DOUBLE_QUANT),
    "nf4-f32": Scheme(NF4, GROUP, "F32"),
    "fp4-f32": Scheme(FP4, GROUP, "F32"),
    **{f"int{bits}": Scheme(IntGrid(bits, signed=False), GROUP, "BF16", zero=True) for bits in range(2, 9)},
    **{f"int{bits}-sym": Scheme(IntGrid(bits, signed=True), GROUP, "BF16") for bits in range(2, 9)},
    "int8-row": Scheme(INT8, ROW, "F32"),
    "int8-global": Scheme(INT8, TENSOR, "F32"),
    "dynamic8": Scheme(DYNAMIC, (1, 256), "F32"),
    "fp8": Scheme(E4M3, ROW, "F32"),
    "fp8-e5m2": Scheme(E5M2, ROW, "F32"),
    "fp8-block": Scheme(E4M3, (128, 128), "F32"),
    "mxfp8": Scheme(E4M3, (1, 32), "E8M0"),
    "mxfp4": Scheme(E2M1, (1, 32), "E8M0"),
    "nvfp4": Scheme(E2M1, (1, 16), Scheme(E4M3, TENSOR, "F32")),
    **{f"trellis{bits}": Scheme(TrellisGrid(bits), ROW, "BF16") for bits in (2, 3, 4)},
}
PRESETS = {name: replace(scheme, name=name) for name, scheme in _UNNAMED_PRESETS.items()}


def parse_scheme(text: str, group_size: int | None = None, custom: Mapping[str, Scheme] = {}) -> Scheme:
    """Parse `NAME` or `NAME:BLOCK`. `group_size` applies to a grouped scheme that is given without a block."""
    name, colon, block = text.strip().lower().partition(":")
    try:
        scheme = custom.get(name) or PRESETS.get(name) or AFFINE_SCHEMES.get(name) or _minifloat(name)
        if scheme is None and is_gguf_name(name):
            raise QConvertError(f"'{text}' names a GGUF type. It needs --layout gguf, and takes no block size.")
        if scheme is None:
            hint = suggest(name, [*PRESETS, *custom])
            raise QConvertError(f"There is no scheme '{text}'. {hint} `qconvert schemes` lists them all.")
        if colon:
            return with_block(scheme, block)
        return with_block(scheme, str(group_size)) if group_size and scheme.grouped else scheme
    except ValueError as error:
        raise QConvertError(f"Cannot use the scheme '{text}': {error}.") from None


def with_block(scheme: Scheme, text: str) -> Scheme:
    if text in _BLOCKS:
        block = _BLOCKS[text]
    elif match := re.fullmatch(r"(?:(\d+)x)?(\d+)", text):
        block = (int(match[1] or 1), int(match[2]))
    else:
        raise ValueError("a block is tensor, row, column, a group size such as 128, or rows x columns: 32x32")
    if block == scheme.block:
        return scheme
    return replace(scheme, block=block, name=f"{scheme.name.partition(':')[0]}:{text}")


def with_preset_name(scheme: Scheme) -> Scheme:
    """The scheme, named after the most similar preset."""

    def storage(of: Scheme) -> tuple[bool, bool]:
        return isinstance(of.scale, Scheme), of.scale == "E8M0"

    def similarity(preset: Scheme) -> tuple[bool, bool]:
        return storage(preset) == storage(scheme), preset.block == scheme.block

    grid, (rows, columns) = scheme.grid, scheme.block
    plain_e2m1 = grid == E2M1 and not any(storage(scheme))  # neither NVFP4 nor MXFP4
    if candidates := [preset for preset in PRESETS.values() if preset.grid == grid and not plain_e2m1]:
        name, block = (best := max(candidates, key=similarity)).name, best.block
    elif isinstance(grid, FloatGrid):
        name, block = f"fp{grid.bits}-e{grid.exponent}m{grid.mantissa}", GROUP
    else:
        name, block = "table", GROUP
    words = {shape: word for word, shape in _BLOCKS.items()}
    text = words.get(scheme.block, str(columns) if rows == 1 else f"{rows}x{columns}")
    return replace(scheme, name=name if block == scheme.block else f"{name}:{text}")


def _minifloat(name: str) -> Scheme | None:
    """`fpB-eXmY`: signed if one of the B bits is left for the sign, else unsigned with a zero point."""
    match = re.fullmatch(r"fp(\d)-e(\d)m(\d)", name)
    if not match:
        return None
    bits, exponent, mantissa = map(int, match.groups())
    if not 3 <= bits <= 7:
        raise ValueError("packed minifloats have 3 to 7 bits; for 8 there are fp8 (e4m3) and fp8-e5m2")
    spare = bits - exponent - mantissa
    if spare not in (0, 1):
        raise ValueError(f"exponent and mantissa must add up to {bits - 1} bits, or {bits} without a sign")
    return Scheme(FloatGrid(exponent, mantissa, signed=spare == 1), GROUP, "BF16", zero=spare == 0, name=name)
