"""MLX's quantization modes, as schemes."""

from qconvert.schemes.grids import E2M1, E4M3, IntGrid
from qconvert.schemes.scheme import WHOLE, Scheme

AFFINE_BITS = (2, 3, 4, 5, 6, 8)
AFFINE_GROUP_SIZES = (128, 64, 32)
_DEFAULT_GROUP_SIZE = 64


def affine(bits: int, group_size: int = _DEFAULT_GROUP_SIZE, dtype: str = "BF16") -> Scheme:
    """`weight = code * scale + offset`, with the scale and the offset in `dtype`. MLX calls the offsets biases."""
    name = f"affine{bits}" if group_size == _DEFAULT_GROUP_SIZE else f"affine{bits}:{group_size}"
    return Scheme(IntGrid(bits, signed=False), (1, group_size), dtype, name=name, offset=dtype)


AFFINE_SCHEMES = {scheme.name: scheme for scheme in map(affine, AFFINE_BITS)}

FLOAT_MODES = {
    "mxfp4": Scheme(E2M1, (1, 32), "E8M0", name="mxfp4"),
    "mxfp8": Scheme(E4M3, (1, 32), "E8M0", name="mxfp8"),
    "nvfp4": Scheme(E2M1, (1, 16), Scheme(E4M3, (WHOLE, WHOLE), "F32"), name="nvfp4"),
}
"""MLX's linear layers have no place for the global scale of nvfp4, which must therefore be 1."""


def mlx_mode(scheme: Scheme) -> str | None:
    """The mode that stores this scheme, if there is one. An affine scheme's group size is not checked."""
    if scheme.scale in ("F32", "F16", "BF16") and scheme.grid.bits in AFFINE_BITS and scheme.grouped:
        return "affine" if scheme == affine(scheme.grid.bits, scheme.block[1], str(scheme.scale)) else None
    return next((mode for mode, other in FLOAT_MODES.items() if other == scheme), None)
