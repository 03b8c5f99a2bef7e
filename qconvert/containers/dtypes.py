"""The dtypes of safetensors, with their sizes and their names in torch."""

_DTYPES: dict[str, tuple[int, str | None]] = {
    "F64": (64, "float64"), "F32": (32, "float32"), "F16": (16, "float16"), "BF16": (16, "bfloat16"),
    "I64": (64, "int64"), "I32": (32, "int32"), "I16": (16, "int16"), "I8": (8, "int8"),
    "U64": (64, "uint64"), "U32": (32, "uint32"), "U16": (16, "uint16"), "U8": (8, "uint8"),
    "F8_E4M3": (8, "float8_e4m3fn"), "F8_E5M2": (8, "float8_e5m2"), "F8_E8M0": (8, "float8_e8m0fnu"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"), "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "BOOL": (8, "bool"), "C64": (64, "complex64"), "F6_E2M3": (6, None), "F6_E3M2": (6, None), "F4": (4, None),
}  # fmt: skip

DTYPE_BITS = {dtype: bits for dtype, (bits, _) in _DTYPES.items()}
TORCH_NAMES = {dtype: name for dtype, (_, name) in _DTYPES.items() if name}
"""For example "BF16": "bfloat16". The dtypes of less than 8 bits are left out."""
FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
"""The dtypes that can be quantized."""
DTYPE_NAMES = {TORCH_NAMES[dtype]: dtype for dtype in FLOAT_DTYPES}
"""The float dtypes by the names that options and configs use, for example "bfloat16": "BF16"."""

_FROM_TORCH = {f"torch.{name}": dtype for dtype, name in TORCH_NAMES.items()}


def from_torch(dtype: object) -> str:
    """The safetensors name of a `torch.dtype`, or "" if it has none."""
    return _FROM_TORCH.get(str(dtype), "")
