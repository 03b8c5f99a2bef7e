"""Typed reads from JSON and TOML that someone else may have written."""

from typing import Any, TypeVar

T = TypeVar("T")
Json = dict[str, Any]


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
