"""Formatting of sizes, counts, lists, paths and users' text for messages."""

import os
from collections.abc import Sequence


def format_at_least(size: int) -> str:
    """A size in bytes, rounded up to two digits, so that the size shown is enough."""
    unit = 10 ** max(0, len(str(size)) - 2)
    return format_bytes((size // unit + 1) * unit)


def format_bytes(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.{2 if scale >= 1e9 else 1}f} {unit}"
    return f"{count:.0f} B"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def short_list(names: Sequence[str], limit: int) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if names[limit:] else "")


def printable(text: str) -> str:
    """Text with control and right-to-left characters escaped, since they could disguise it."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shell_path(path: str | os.PathLike[str]) -> str:
    """A path that a program does not take for an option."""
    text = os.fspath(path)
    return f"./{text}" if text.startswith("-") else text
