"""Helpers to declare options and arguments, and the options that several commands share."""

from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any

import typer

# The panels of --help.
RUNTIME, FORMAT, ALGORITHM, CALIBRATION = "Runtime", "Output format", "Algorithm", "Calibration"
SELECTION, CHECKS, TRAINING, EXECUTION = "Per-tensor options", "Checks", "Training", "Execution"


def option(panel: str, help: str, *names: str, metavar: str | None = None, completions: Iterable[str] = ()) -> Any:
    """`completions` are for tab completion only. The library validates the value."""
    complete = (lambda: list(completions)) if completions else None
    return typer.Option(
        *names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False, autocompletion=complete
    )


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def library_keywords(context: typer.Context) -> dict[str, Any]:
    """A command's arguments as keywords for the library function, whose parameters have the same names."""
    return {name: value for name, value in context.params.items() if value is not None and name != "as_json"}


def examples(*commands: str) -> str:
    return "\n\n".join(["[bold]Examples[/bold]", *(f"qconvert {command}" for command in commands)])


MODEL = "A weights file, a model or pipeline folder, or a Hugging Face Hub id."
_device = partial(option, EXECUTION, metavar="DEVICE", completions=("auto", "cpu", "cuda"))
Device = Annotated[str, _device("auto, cpu, cuda or cuda:N. Default: auto.", "--device")]
Devices = Annotated[str, _device("auto, cpu, cuda, cuda:N, or a list like cuda:0,cuda:1. Default: auto.", "--device")]
Ray = Annotated[
    str | None,
    option(EXECUTION, "Run on a Ray cluster: HOST:PORT, auto, or local to start one.", metavar="ADDRESS"),
]
TensorParallel = Annotated[
    int | None, option(RUNTIME, "Number of GPUs across which vLLM or SGLang will slice each layer.", metavar="N")
]
Overwrite = Annotated[bool, option(EXECUTION, "Replace an earlier output once the new one is complete.", "--overwrite")]
AsJson = Annotated[bool, option(EXECUTION, "Print one JSON object instead of the summary.", "--json")]
CalibrationText = Annotated[
    str | None,
    option(
        CALIBRATION, "A dataset: a file, a folder or a Hub id. With self, the model generates one.", metavar="DATA|self"
    ),
]
Column = Annotated[
    str | None, option(CALIBRATION, "The dataset's column that holds the text, if several could.", metavar="NAME")
]
TrustRemoteCode = Annotated[
    bool, option(CALIBRATION, "Allow running Python code that ships with the model.", "--trust-remote-code")
]
