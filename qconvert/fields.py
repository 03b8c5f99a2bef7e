"""Validation of parsed JSON and TOML. Types are strict: `true` and `1.0` are not integers."""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
Json = dict[str, Any]


def validate(value: object, kind: type[T], name: str = "") -> T:
    """Convert a value to `kind`, any type that msgspec supports, or raise a ValueError that names the cause."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name}: {error}" if name else str(error)) from None


def get_field(document: object, key: str, kind: type[T], default: T | None = None) -> T:
    """Validate and return `document[key]`. The key is required unless there is a default."""
    if isinstance(document, dict) and (key in document or default is not None):
        return validate(document.get(key, default), kind, f"'{key}'")
    raise ValueError(f"'{key}' is missing")
