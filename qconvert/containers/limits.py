"""Size and nesting limits for headers and JSON files. Each is far above what any real model needs."""

from itertools import accumulate

MAX_HEADER_BYTES = 100_000_000
"""The safetensors library's own limit."""
MAX_TEXT_BYTES = 1_000_000_000
"""For a config, an index, a manifest or any other text that is read into memory."""
MAX_TENSORS = 1_000_000
MAX_AXES = 32
MAX_NESTING = 64
MAX_GGUF_ENTRIES = 100_000
"""For a GGUF file's tensors, and for its keys. GGUF stacks experts, so the largest models have a few thousand."""
MAX_GGUF_VALUES = 5_000_000
"""For all the arrays in a GGUF header. A vocabulary of 260,000 tokens with its merges has about 1,300,000."""

TOO_MANY_TENSORS = f"it has more than {MAX_TENSORS:,} tensors, which is the limit"
TOO_DEEP = f"it is nested more than {MAX_NESTING} deep, which is the limit"

_CHUNK_BYTES = 2**18
_NON_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_CHANGE = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1)}


def check_json(text: bytes, *, is_header: bool = False) -> None:
    """Raise ValueError if JSON exceeds the limits. This avoids parsing, which can take 30 times its size in memory."""
    # For each tensor, a header has one object, two lists and about seven commas. A manifest has four times as many.
    max_values = MAX_TENSORS * (12 if is_header else 48)
    depth = objects = values = 0
    in_string, escape = False, b""
    for start in range(0, len(text), _CHUNK_BYTES):
        chunk = (escape + text[start : start + _CHUNK_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * chunk.endswith(b"\\")
        segments = chunk.split(b'"')
        structure = b"".join(segments[in_string::2])
        in_string ^= len(segments) % 2 == 0

        brackets = structure.translate(None, _NON_BRACKETS)
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        depth = depths[-1]
        objects += brackets.count(b"{")
        values += structure.count(b",") + len(brackets) // 2
        if max(depths) > MAX_NESTING:
            raise ValueError(TOO_DEEP)
        if is_header and objects > MAX_TENSORS + 2:  # the header itself, and its metadata
            raise ValueError(TOO_MANY_TENSORS)
        if values > max_values:
            raise ValueError(f"it has more than {max_values:,} values, which is the limit")
