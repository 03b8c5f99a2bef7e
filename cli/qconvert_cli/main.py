"""The entry point, and the commands that have few options. Each command is one library call and one summary."""

import io
import os
import signal
import sys
from typing import Annotated

import typer

import qconvert
from qconvert import _os
from qconvert.commands.dequantize import dequantize as dequantize_checkpoint
from qconvert.commands.inspect import inspect_checkpoint
from qconvert.containers.dtypes import DTYPE_NAMES
from qconvert.reports.catalogue import catalogue, gguf_mixes
from qconvert_cli import quantize, summaries, tune, verify
from qconvert_cli.options import (
    FORMAT,
    MODEL,
    AsJson,
    Device,
    Overwrite,
    argument,
    option,
)
from qconvert_cli.terminal import handle_errors, print_json, progress_bar

app = typer.Typer(
    help="Quantize model checkpoints and verify the result.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"qconvert {qconvert.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


app.command(epilog=quantize.EXAMPLES)(quantize.quantize)
app.command(epilog=verify.EXAMPLES)(verify.verify)


@app.command()
def inspect(path: Annotated[str, argument("PATH", MODEL)], as_json: AsJson = False) -> None:
    """List the tensors in a checkpoint, quantized or not."""
    with handle_errors(as_json):
        report = inspect_checkpoint(path)
    if as_json:
        print_json(report.to_dict())
    else:
        summaries.inspected(report)


@app.command()
def dequantize(
    src: Annotated[str, argument("SRC", "A quantized checkpoint, from qconvert or another tool.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="OUT", help="Output path.", show_default=False)],
    dtype: Annotated[
        str | None,
        option(
            FORMAT,
            f"{', '.join(DTYPE_NAMES)}. Default: the original dtype.",
            "--dtype",
            metavar="DTYPE",
            completions=DTYPE_NAMES,
        ),
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Convert a quantized checkpoint back to floating point."""
    with handle_errors(as_json), progress_bar("Dequantizing") as progress:
        report = dequantize_checkpoint(src, output, dtype=dtype, device=device, overwrite=overwrite, progress=progress)
    if as_json:
        print_json(report.to_dict())
    else:
        summaries.dequantized(report)


app.command(epilog=tune.EXAMPLES)(tune.tune)


@app.command()
def schemes(as_json: AsJson = False) -> None:
    """List the quantization schemes with their bits per weight and typical error."""
    if as_json:
        print_json({"schemes": [vars(entry) for entry in catalogue()], "gguf_mixes": gguf_mixes()})
    else:
        summaries.schemes(catalogue(), gguf_mixes())


def run() -> None:
    """The entry point of the process."""
    for number in _os.STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)  # so that `kill` stops a run as Ctrl-C does
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, piped output has an encoding that lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    # Threads copy kept tensors while torch is imported. By default, each read would wait 5 ms for the GIL.
    sys.setswitchinterval(0.0003)
    try:
        app(prog_name="qconvert", windows_expand_args=False)  # globs name tensors, not files
    except SystemExit as stop:
        if "torch" not in sys.modules or stop.code:  # an error's traceback may hold temporary files
            raise
        # Everything is on disk, so skip the shutdown of torch and CUDA, which takes most of a second.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
