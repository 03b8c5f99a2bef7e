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


def field(document: object, key: str, kind: type[T]) -> T:
    """`document[key]`, which must be exactly a `kind`: `true` is not a number."""
    if not isinstance(document, dict) or key not in document:
        raise ValueError(f"'{key}' is missing")
    value = document[key]
    if type(value) is not kind:
        raise ValueError(f"'{key}' must be of type {kind.__name__}")
    return value


def optional(document: Json, key: str, kind: type[T], default: T) -> T:
    return field(document, key, kind) if key in document else default


def items(document: object, key: str, kind: type[T]) -> tuple[T, ...]:
    """`document[key]`, which must be a list of `kind`."""
    values = field(document, key, list)
    if any(type(value) is not kind for value in values):
        raise ValueError(f"'{key}' must be a list of {kind.__name__}")
    return tuple(values)


def only(document: Json, *known: str) -> None:
    """Refuse unknown keys, which may carry a meaning that we would silently drop."""
    if unknown := sorted(document.keys() - set(known)):
        raise ValueError(f"'{unknown[0]}' is not a known key (known: {', '.join(known)})")
