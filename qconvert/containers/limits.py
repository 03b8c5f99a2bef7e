"""How large and how deep a checkpoint's descriptions may be. Each limit is far above any real model."""

from itertools import accumulate

MAX_HEADER_BYTES = 100_000_000
"""The safetensors library's own limit."""
MAX_TEXT_BYTES = 1_000_000_000
"""Of a config, an index, a manifest or any other text that is read whole."""
MAX_TENSORS = 1_000_000
MAX_AXES = 32
MAX_NESTING = 64

TOO_MANY_TENSORS = f"it has more than {MAX_TENSORS:,} tensors, which is the limit"
TOO_DEEP = f"it is nested more than {MAX_NESTING} deep, which is the limit"

_PIECE = 2**18
_NO_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEP = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1)}


def check_json(text: bytes, *, is_header: bool = False) -> None:
    """Raise ValueError for JSON past the limits, without parsing it: that can take 30 times its size in memory."""
    # A header spends an object, two lists and some seven commas on a tensor. A manifest spends four times that.
    most_values = MAX_TENSORS * (12 if is_header else 48)
    depth = objects = values = 0
    in_string, escape = False, b""
    for start in range(0, len(text), _PIECE):
        piece = (escape + text[start : start + _PIECE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * piece.endswith(b"\\")
        runs = piece.split(b'"')
        structure = b"".join(runs[in_string::2])
        in_string ^= len(runs) % 2 == 0

        brackets = structure.translate(None, _NO_BRACKETS)
        depths = list(accumulate(map(_STEP.__getitem__, brackets), initial=depth))
        depth = depths[-1]
        objects += brackets.count(b"{")
        values += structure.count(b",") + len(brackets) // 2
        if max(depths) > MAX_NESTING:
            raise ValueError(TOO_DEEP)
        if is_header and objects > MAX_TENSORS + 2:  # the header itself, and its metadata
            raise ValueError(TOO_MANY_TENSORS)
        if values > most_values:
            raise ValueError(f"it has more than {most_values:,} values, which is the limit")
