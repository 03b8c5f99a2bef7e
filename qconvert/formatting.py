"""Formatting of sizes, counts, lists and shell commands for messages."""

import os
import shlex
from collections.abc import Iterable, Sequence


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


def shell_path(path: str | os.PathLike[str]) -> str:
    """A path that a program does not take for an option."""
    text = os.fspath(path)
    return f"./{text}" if text.startswith("-") else text


def shell_command(words: Iterable[str]) -> str:
    """A command to paste. A word with an invisible character, such as a no-break space, is written as $'...'."""
    return " ".join(shlex.quote(word) if word.isprintable() else _quote_invisible(word) for word in words)


def _quote_invisible(word: str) -> str:
    def escape(character: str) -> str:
        plain = character.isprintable() and character not in "'\\"
        return character if plain else "".join(f"\\{byte:03o}" for byte in os.fsencode(character))

    return f"$'{''.join(map(escape, word))}'"
