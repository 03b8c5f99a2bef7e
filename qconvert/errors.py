"""The errors that qconvert raises on purpose. Any other exception is a bug."""

import difflib
import errno
import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_EXTRA_DEPENDENCIES = {"transformers": ["accelerate"], "diffusers": ["accelerate"]}


class QConvertError(Exception):
    """Bad input or usage. The message names the cause and, where there is one, the remedy."""


class IntegrityError(QConvertError):
    """A quantized checkpoint is damaged, or has changed since qconvert wrote it."""


class QualityError(QConvertError):
    """No mix of schemes is within `max_kl` of the original. The message says what can be reached."""


class OutOfMemory(QConvertError):
    """The device is out of memory. The same work may succeed in smaller chunks, or later."""


def require_extra(extra: str, purpose: str, packages: Iterable[str] = ()) -> None:
    """Raise unless an optional dependency is installed. Without `packages`, the pip extra is named after its own."""
    for package in packages or (extra, *_EXTRA_DEPENDENCIES.get(extra, ())):
        if importlib.util.find_spec(package) is None:
            raise QConvertError(f'{purpose} needs {package}: pip install "qconvert[{extra}]"')


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known names most similar to `word`."""
    close = difflib.get_close_matches(word, list(known), n=3, cutoff=0.0)
    return f"Nearest: {', '.join(close)}." if close else ""


def first_line(error: Exception) -> str:
    """The first line of an error's message, or its type if it has no message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


@contextmanager
def explained_os_errors() -> Iterator[None]:
    """Turn a failure of the file system into a message that names the file."""
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = " Free some space, or choose another disk with -o." if full else ""
        raise QConvertError(f"{where}{error.strerror or error}.{hint}") from error


@contextmanager
def transformers_errors(failure: str) -> Iterator[None]:
    """Silence transformers' logging, and turn any error into a QConvertError that starts with `failure`."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # transformers has no exception type of its own
        raise QConvertError(f"{failure}: {first_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
