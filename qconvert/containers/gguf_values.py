"""GGUF's metadata values as Python values, and their encoding in a header."""

import struct
from collections.abc import Sequence
from typing import Any, BinaryIO

from qconvert.containers.limits import MAX_GGUF_VALUES, MAX_HEADER_BYTES

Metadata = dict[str, Any]
"""An int is written as u32 if it fits, a float as f32, and a list of ints as i32. `typed` chooses another type.

Bytes of a string that are not valid UTF-8 appear as lone surrogates, as with Python's "surrogateescape".
"""

_STRUCT_CODES = {
    "u8": "B", "i8": "b", "u16": "H", "i16": "h", "u32": "I", "i32": "i", "f32": "f", "bool": "?",
    "string": "", "array": "", "u64": "Q", "i64": "q", "f64": "d",
}  # fmt: skip
VALUE_TYPES = tuple(_STRUCT_CODES)
"""A type's index is its number in a file."""

_INT_RANGES = {"u32": (0, 2**32), "i32": (-(2**31), 2**31), "u64": (0, 2**64), "i64": (-(2**63), 2**63)}
_LENGTH = struct.Struct("<Q")


class _Int(int):
    pass


class _Float(float):
    pass


class _List(list[Any]):
    pass


def typed(value: int | float | Sequence[Any], type: str) -> Any:
    """An equal value that is written as this type, or as an array of it. For example, `typed([1, 2], "u16")`."""
    if type not in VALUE_TYPES:
        raise ValueError(f"GGUF has no value type '{type}'")
    result: Any = _List(value) if isinstance(value, Sequence) else _Float(value) if type[0] == "f" else _Int(value)
    result.gguf_type = type
    return result


def value_type(value: Any) -> str:
    """The type that a value is written as, or for a list the type of its items."""
    return getattr(value, "gguf_type", None) or _default_type(value)


def _default_type(value: Any) -> str:
    is_array = isinstance(value, list | tuple)
    items = value if is_array else [value]
    classes = set(map(type, items))
    for base, name in (str, "string"), (bool, "bool"):
        if all(issubclass(cls, base) for cls in classes):
            return name
    if all(issubclass(cls, int) for cls in classes):
        low, high = min(items), max(items)
        choices = ("i32", "u32", "i64", "u64") if is_array else _INT_RANGES
        return next((name for name in choices if _INT_RANGES[name][0] <= low and high < _INT_RANGES[name][1]), "i64")
    if all(issubclass(cls, int | float) for cls in classes):
        return "f32"
    raise ValueError(f"GGUF has no type for {' mixed with '.join(sorted(cls.__name__ for cls in classes))}")


def pack_items(items: Sequence[Any], type: str) -> bytes:
    """Encode consecutive values of one type."""
    if type != "string":
        return struct.pack(f"<{len(items)}{_STRUCT_CODES[type]}", *items)
    encoded = [item.encode("utf-8", "surrogateescape") for item in items]
    parts = [b""] * (2 * len(encoded))
    parts[::2], parts[1::2] = map(_LENGTH.pack, map(len, encoded)), encoded
    return b"".join(parts)


class ValueReader:
    """Decodes a header's values in order. Every length is checked before anything is allocated for it.

    It raises EOFError at the end of the file, and ValueError for a header that is damaged or exceeds a limit.
    """

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._size = stream, size
        self._values_left = MAX_GGUF_VALUES

    def _require(self, length: int) -> None:
        end = self._stream.tell() + length
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"it declares more than {MAX_HEADER_BYTES:,} bytes, which is the limit")
        if end > self._size:
            raise EOFError

    def _read(self, length: int) -> bytes:
        self._require(length)
        if len(data := self._stream.read(length)) < length:
            raise EOFError
        return data

    def numbers(self, type: str, count: int) -> tuple[Any, ...]:
        code = _STRUCT_CODES[type]
        return struct.unpack(f"<{count}{code}", self._read(count * struct.calcsize("<" + code)))

    def integer(self, type: str) -> int:
        return int(self.numbers(type, 1)[0])

    def name(self, max_bytes: int) -> str:
        """A key or a tensor's name. Messages and reports print these, so they must be printable text."""
        if (length := self.integer("u64")) > max_bytes:
            raise ValueError(f"a name has more than {max_bytes:,} bytes, which is the limit")
        name = self._read(length).decode("utf-8", "surrogateescape")
        if not name or not name.isprintable():
            raise ValueError(f"the name {name[:80]!r} is not printable text")
        return name

    def _strings(self, count: int) -> list[str]:
        # A vocabulary has up to a million strings, so this loop keeps its own count of the bytes that are left.
        read, from_bytes, strings = self._stream.read, int.from_bytes, []
        self._require(8 * count)
        left = min(self._size, MAX_HEADER_BYTES) - self._stream.tell()
        for _ in range(count):
            length = from_bytes(read(8), "little")
            left -= 8 + length
            if left < 0:
                self._require(length)
                raise EOFError
            strings.append(read(length).decode("utf-8", "surrogateescape"))
        return strings

    def _type(self, key: str) -> str:
        if (number := self.integer("u32")) >= len(VALUE_TYPES):
            raise ValueError(f"{key} has the unknown value type {number}")
        return VALUE_TYPES[number]

    def value(self, key: str) -> Any:
        """A type and a value of it. The result is `typed` if it would otherwise be written as another type."""
        type, count = self._type(key), 1
        if is_array := type == "array":
            type, count = self._type(key), self.integer("u64")
        if type == "array":
            raise ValueError(f"{key} is an array of arrays, which llama.cpp does not read either")
        self._values_left -= count
        if self._values_left < 0:
            raise ValueError(f"it has more than {MAX_GGUF_VALUES:,} values, which is the limit")
        items = self._strings(count) if type == "string" else list(self.numbers(type, count))
        value = items if is_array else items[0]
        return value if _default_type(value) == type else typed(value, type)
