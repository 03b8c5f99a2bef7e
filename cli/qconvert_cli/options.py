"""How options and arguments are declared, and those that several commands share."""

from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any

import typer

WHAT, HOW, WHICH, FOR_WHOM, RUNNING = "What", "How", "Which tensors", "For whom", "Running"
CALIBRATION = "Calibration"


def option(panel: str, help: str, *names: str, metavar: str | None = None, offers: Iterable[str] = ()) -> Any:
    """The shell completes the value from `offers`, which do not limit it."""
    complete = (lambda: list(offers)) if offers else None
    return typer.Option(
        *names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False, autocompletion=complete
    )


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


MODEL = "A weights file, a model's or a pipeline's folder, or a Hub id."
_device = partial(option, RUNNING, metavar="DEVICE", offers=("auto", "cpu", "cuda"))
Device = Annotated[str, _device("auto (the default), cpu, cuda or cuda:N.", "--device")]
Devices = Annotated[str, _device("auto (the default), cpu, cuda, cuda:N, or several: cuda:0,cuda:1.", "--device")]
Ray = Annotated[
    str | None,
    option(RUNNING, "Work on a Ray cluster: HOST:PORT, auto, or local for a private one.", metavar="ADDRESS"),
]
Overwrite = Annotated[bool, option(RUNNING, "Replace an earlier output, once the new one is whole.", "--overwrite")]
AsJson = Annotated[bool, option(RUNNING, "Print one JSON object in place of the summary.", "--json")]
CalibrationText = Annotated[
    str | None,
    option(CALIBRATION, "Text or JSON Lines to run the model on; self has it write its own.", metavar="FILE|self"),
]
TrustRemoteCode = Annotated[
    bool, option(CALIBRATION, "Run the Python files that come with the model.", "--trust-remote-code")
]
