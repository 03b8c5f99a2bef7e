"""Checked access to the values of a config.json or a GGUF header, either of which may hold anything."""

import reprlib
import struct
from collections.abc import Mapping
from typing import Any

_FLOAT32_RANGE = (1e-37, 1e38)


class Unsupported(Exception):
    """A model has no equivalent in the other format. The message is a clause, from which the caller makes an error."""


class Settings:
    """A mapping in which null counts as absent. A value is required unless it has a default."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self.used: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        self.used.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
            raise self.unsupported(key, f"it must be an integer from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_positive(value):
            raise self.unsupported(key, "it must be a positive number")
        return float(value)

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self.get(key)
        if not isinstance(values, list | tuple) or len(values) != length or not all(map(_is_positive, values)):
            raise self.unsupported(key, f"it must be {length} positive numbers")
        return tuple(shortest_decimal(float(value)) for value in values)

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.unsupported(key, "it must be an object")
        return value

    def require(self, key: str, *allowed: object) -> None:
        """Raise if the key is set to another value."""
        if key in self and self.get(key) not in allowed:
            raise self.unsupported(key, f"only {' or '.join(map(repr, allowed))} is supported")

    def unsupported(self, key: str, reason: str) -> Unsupported:
        return Unsupported(f"{key} is {reprlib.repr(self.get(key)) if key in self else 'not set'}, but {reason}")


def shortest_decimal(value: float) -> float:
    """The shortest decimal that is the same float32, such as 1e-05 for 9.999999747378752e-06."""
    if not _is_positive(value):
        return value
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((short for short in candidates if struct.pack("f", short) == struct.pack("f", value)), value)


def _is_positive(value: Any) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and _FLOAT32_RANGE[0] <= value <= _FLOAT32_RANGE[1]
