"""The names that other tools give to schemes."""

import re

from qconvert.errors import QConvertError

_WITH_ACTIVATIONS = {"int8": "int8-row", "fp8": "fp8"}
_RESPELLINGS = (
    (r"(?:(?:fp|float)8-?)?e4m3(?:fn)?", "fp8"),
    (r"(?:(?:fp|float)8-?)?e5m2", "fp8-e5m2"),
    (r"w([2-8])a16", r"int\1-sym"),
    (r"w([2-8])a16-asym", r"int\1"),
)
_BY_BITS = {
    "4": "nf4, int4, int4-sym, nvfp4 or, for GGUF, Q4_K_M",
    "8": "int8, int8-row, fp8 or, for GGUF, Q8_0",
    "2": "int2 or, for GGUF, Q2_K",
    "3": "int3 or, for GGUF, Q3_K_M",
    "5": "int5 or, for GGUF, Q5_K_M",
    "6": "int6 or, for GGUF, Q6_K",
}


def respell(text: str, activations: str | None) -> tuple[str, str | None]:
    """qconvert's name for a scheme in lower case, and the format of the activations, which a name like W8A8 sets."""
    name, colon, block = text.replace("_", "-").partition(":")
    if (bits := re.fullmatch(r"(\d)-?bits?", name)) and bits[1] in _BY_BITS:
        raise QConvertError(
            f"'{text}' could mean several schemes: {_BY_BITS[bits[1]]}. Or leave -s out, and let --runtime choose."
        )
    if name in ("w8a8", "fp8-dynamic"):
        kind = "fp8" if name == "fp8-dynamic" else activations or "int8"
        if kind not in _WITH_ACTIVATIONS or activations not in (None, kind):
            raise QConvertError(f"'{text}' sets the format of the activations. Drop --activations {activations}.")
        return _WITH_ACTIVATIONS[kind] + colon + block, kind
    for pattern, spelling in _RESPELLINGS:
        if match := re.fullmatch(pattern, name):
            name = match.expand(spelling)
    return name + colon + block, activations
