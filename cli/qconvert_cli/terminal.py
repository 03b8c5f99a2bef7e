"""Printing safely, showing progress, and turning errors into exit codes."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich import progress as bars
from rich.console import Console
from rich.text import Text

from qconvert import QConvertError, QualityError
from qconvert.execution.scheduler import Progress
from qconvert.formatting import printable

VERIFICATION_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def console(stderr: bool = False) -> Console:
    """Markup is off, because tensor names are untrusted. Piped output is wide, so that tables do not wrap."""
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=240 if piped else None)


def escaped(text: object, style: str = "") -> Text:
    """Text with control characters escaped, so that the terminal does not interpret them."""
    return Text(printable(str(text)), style)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


@contextmanager
def handle_errors(as_json: bool) -> Iterator[None]:
    """Turn a QConvertError or Ctrl-C into a one-line message and an exit code."""
    try:
        yield
    except (QConvertError, KeyboardInterrupt) as error:
        interrupted = isinstance(error, KeyboardInterrupt)
        message = " ".join(["Interrupted." if interrupted else str(error), *getattr(error, "__notes__", ())])
        console(stderr=True).print(Text.assemble(("Error: ", "bold red"), escaped(message)), soft_wrap=True)
        if as_json:
            print_json({"ok": False, "message": message})
        code = VERIFICATION_FAILED if isinstance(error, QualityError) else BAD_INPUT
        raise typer.Exit(INTERRUPTED if interrupted else code) from None


@contextmanager
def progress_bar(label: str, in_bytes: bool = True) -> Iterator[Progress | None]:
    """A progress bar on stderr, if that is a terminal. It starts at the first update, after any download's bar."""
    terminal = console(stderr=True)
    if not terminal.is_terminal:
        yield None
        return
    amounts = [bars.DownloadColumn(), bars.TransferSpeedColumn()] if in_bytes else [bars.TaskProgressColumn()]
    columns = bars.BarColumn(), *amounts, bars.TimeRemainingColumn()
    bar = bars.Progress(label, *columns, console=terminal, transient=True, redirect_stdout=False)
    task = bar.add_task(label, start=False)

    def update(done: int, total: int) -> None:
        if done == 0:
            bar.start()
            bar.reset(task, total=total)
        bar.update(task, completed=done)

    try:
        yield update
    finally:
        bar.stop()
