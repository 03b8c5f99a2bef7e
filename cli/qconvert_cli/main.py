"""The commands. Each is one library call and one summary."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

import qconvert
from qconvert.commands.dequantize import dequantize as dequantize_checkpoint
from qconvert.commands.inspect import inspect_checkpoint
from qconvert.containers.dtypes import DTYPE_NAMES
from qconvert.methods import METHODS
from qconvert.planning.recipe import CalibrationConfig
from qconvert.planning.tuning import TUNING_WINDOWS, Schedule
from qconvert.reports.catalogue import catalogue
from qconvert.schemes.presets import PRESETS
from qconvert.targets import TARGETS
from qconvert_cli import summaries
from qconvert_cli.options import (
    CALIBRATION,
    FOR_WHOM,
    HOW,
    MODEL,
    RUNNING,
    WHAT,
    WHICH,
    AsJson,
    CalibrationText,
    Device,
    Devices,
    Overwrite,
    Ray,
    TrustRemoteCode,
    argument,
    option,
)
from qconvert_cli.terminal import VERIFICATION_FAILED, clear_errors, print_json, progress_bar

app = typer.Typer(
    help="Make model checkpoints small, and check the result.",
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


@app.command()
def quantize(
    src: Annotated[str, argument("SRC", MODEL)],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT", help="Where to write. By default NAME.SCHEME, in this folder."),
    ] = None,
    scheme: Annotated[
        str | None,
        option(
            WHAT,
            "The number format: nf4, or the layout's own. See `qconvert schemes`.",
            "--scheme",
            "-s",
            metavar="NAME",
            offers=PRESETS,
        ),
    ] = None,
    group_size: Annotated[int | None, option(WHAT, "Weights that share a scale: 64 by default.", metavar="N")] = None,
    activations: Annotated[
        str | None,
        option(
            WHAT,
            "Round each layer's input to 8 bits too, for faster batches.",
            metavar="int8|fp8",
            offers=("int8", "fp8"),
        ),
    ] = None,
    method: Annotated[
        str | None,
        option(
            HOW,
            "search (the default) tries many scales; rtn rounds plainly; awq and gptq run the model, and lose least.",
            metavar="search|rtn|awq|gptq",
            offers=METHODS,
        ),
    ] = None,
    balance: Annotated[
        bool | None, option(HOW, "Even out the columns first. On by default with search.", "--balance/--no-balance")
    ] = None,
    hadamard: Annotated[bool, option(HOW, "Rotate the inputs, which spreads outliers.", "--hadamard")] = False,
    rank: Annotated[int | None, option(HOW, "Add an SVD correction of this rank.", metavar="N")] = None,
    calibration: CalibrationText = None,
    calibration_windows: Annotated[
        int | None, option(CALIBRATION, "The number of windows of text: 128 by default.", metavar="N")
    ] = None,
    calibration_length: Annotated[
        int | None, option(CALIBRATION, "The tokens in a window: 512 by default.", metavar="N")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    skip: Annotated[
        list[str] | None, option(WHICH, "Keep matching tensors or modules as they are. Repeatable.", metavar="GLOB")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        option(WHICH, "Give matching tensors a scheme of their own. Repeatable.", "--set", metavar="GLOB=SCHEME"),
    ] = None,
    target_bits: Annotated[
        float | None, option(WHICH, "Mix schemes to reach this many bits a quantized weight.", metavar="B")
    ] = None,
    target_size: Annotated[
        str | None, option(WHICH, "Mix schemes so that the weights files fit a size, such as 6GB.", metavar="SIZE")
    ] = None,
    recipe: Annotated[
        Path | None, option(WHICH, "Read options and overrides from a file. Flags win.", metavar="FILE.toml")
    ] = None,
    layout: Annotated[
        str | None,
        option(
            FOR_WHOM, f"The runtime's format: {', '.join(TARGETS)}. By default native.", metavar="NAME", offers=TARGETS
        ),
    ] = None,
    device: Devices = "auto",
    ray: Ray = None,
    max_memory: Annotated[
        str | None,
        option(RUNNING, "Hold tensors to this much memory, such as 4GB. Large ones go in chunks.", metavar="SIZE"),
    ] = None,
    dry_run: Annotated[bool, option(RUNNING, "Show the plan and the size, and convert nothing.", "--dry-run")] = False,
    write_recipe: Annotated[
        Path | None, option(RUNNING, "With --dry-run, save the plan as a recipe.", metavar="FILE.toml")
    ] = None,
    resume: Annotated[bool, option(RUNNING, "Go on from where the same command was stopped.", "--resume")] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Quantize a checkpoint."""
    with clear_errors(as_json), progress_bar("Quantizing") as progress:
        report = qconvert.quantize(
            src,
            output,
            scheme=scheme,
            group_size=group_size,
            activations=activations,
            method=method,
            balance=balance,
            hadamard=hadamard or None,
            rank=rank,
            calibration=calibration,
            calibration_windows=calibration_windows,
            calibration_length=calibration_length,
            trust_remote_code=trust_remote_code,
            skip=skip or (),
            set=assignments or (),
            target_bits=target_bits,
            target_size=target_size,
            recipe=recipe,
            layout=layout,
            device=device,
            ray=ray,
            max_memory=max_memory,
            dry_run=dry_run,
            write_recipe=write_recipe,
            resume=resume,
            overwrite=overwrite,
            progress=progress,
        )
    if as_json:
        print_json(report.to_dict())
    else:
        summaries.quantized(report, src)


@app.command()
def verify(
    path: Annotated[str, argument("OUT", "A quantized checkpoint, from qconvert or another tool.")],
    original: Annotated[
        str | None, argument("ORIGINAL", "What it was made from. Without it, only integrity is checked.")
    ] = None,
    max_error: Annotated[
        float | None, option(WHAT, "Fail a tensor above this relative error, not its scheme's limit.", metavar="X")
    ] = None,
    text: Annotated[
        Path | None, option(WHAT, "Run both models on a text: KL divergence, perplexity, agreement.", metavar="FILE")
    ] = None,
    max_kl: Annotated[float | None, option(WHAT, "Fail above this KL divergence on --text.", metavar="X")] = None,
    report: Annotated[Path | None, option(WHAT, "Write a page of tables and charts.", metavar="FILE.html")] = None,
    device: Devices = "auto",
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Check a converted checkpoint against its original. Exits 1 if it fails."""
    with clear_errors(as_json), progress_bar("Verifying") as progress:
        result = qconvert.verify(
            path,
            original,
            max_error=max_error,
            text=text,
            max_kl=max_kl,
            report=report,
            device=device,
            ray=ray,
            progress=progress,
        )
    if as_json:
        print_json(result.to_dict())
    else:
        summaries.verified(result)
    if not result.ok:
        raise typer.Exit(VERIFICATION_FAILED)


@app.command()
def inspect(path: Annotated[str, argument("PATH", MODEL)], as_json: AsJson = False) -> None:
    """Show what a checkpoint holds, quantized or not."""
    with clear_errors(as_json):
        report = inspect_checkpoint(path)
    if as_json:
        print_json(report.to_dict())
    else:
        summaries.inspected(report)


@app.command()
def dequantize(
    src: Annotated[str, argument("SRC", "A quantized checkpoint, from qconvert or another tool.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="OUT", help="Where to write.", show_default=False)],
    dtype: Annotated[
        str | None,
        option(
            WHAT, f"{', '.join(DTYPE_NAMES)}. By default the source's.", "--dtype", metavar="DTYPE", offers=DTYPE_NAMES
        ),
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Turn a converted checkpoint back into an ordinary one."""
    with clear_errors(as_json), progress_bar("Dequantizing") as progress:
        report = dequantize_checkpoint(src, output, dtype=dtype, device=device, overwrite=overwrite, progress=progress)
    if as_json:
        print_json(report.to_dict())
    else:
        summaries.dequantized(report)


@app.command()
def tune(
    path: Annotated[str, argument("OUT", "A language model that qconvert converted.")],
    original: Annotated[str, argument("ORIGINAL", "What it was made from.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="NEW", help="Where to write.", show_default=False)],
    train_weights: Annotated[
        bool, option(WHAT, "Train the codes too, and not only scales, norms and low-rank factors.", "--train-weights")
    ] = False,
    steps: Annotated[int, option(HOW, f"By default {Schedule.steps}.", metavar="N")] = Schedule.steps,
    batch_size: Annotated[
        int, option(HOW, f"The windows in a step: {Schedule.batch_size} by default.", metavar="N")
    ] = Schedule.batch_size,
    learning_rate: Annotated[
        float, option(HOW, f"In units of each tensor's error: {Schedule.learning_rate} by default.", metavar="X")
    ] = Schedule.learning_rate,
    seed: Annotated[int, option(HOW, "For sampling and shuffling: 0 by default.", metavar="N")] = 0,
    calibration: CalibrationText = None,
    calibration_windows: Annotated[
        int, option(CALIBRATION, f"The number of windows of text: {TUNING_WINDOWS} by default.", metavar="N")
    ] = TUNING_WINDOWS,
    calibration_length: Annotated[
        int, option(CALIBRATION, f"The tokens in a window: {CalibrationConfig.length} by default.", metavar="N")
    ] = CalibrationConfig.length,
    sampled: Annotated[
        float | None, option(CALIBRATION, "Beside a file, the share of sampled windows: 0.5 by default.", metavar="X")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    device: Device = "auto",
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Win accuracy back by training. Exits 1, and writes nothing, if the result is no better."""
    from qconvert import training

    with clear_errors(as_json), progress_bar("Tuning", in_bytes=False) as progress:
        report = training.tune(
            path,
            original,
            output,
            calibration=calibration,
            calibration_windows=calibration_windows,
            calibration_length=calibration_length,
            sampled=sampled,
            steps=steps,
            batch_size=batch_size,
            learning_rate=learning_rate,
            train_weights=train_weights,
            seed=seed,
            trust_remote_code=trust_remote_code,
            device=device,
            overwrite=overwrite,
            progress=progress,
        )
    if as_json:
        print_json(report.to_dict())
    else:
        summaries.tuned(report, original)
    if not report.ok:
        raise typer.Exit(VERIFICATION_FAILED)


@app.command()
def schemes(as_json: AsJson = False) -> None:
    """List the schemes, with their size and typical error."""
    if as_json:
        print_json({"schemes": [vars(entry) for entry in catalogue()]})
    else:
        summaries.schemes(catalogue())


def run() -> None:
    """The entry point of the process."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `kill` stops a run as Ctrl-C does
    # Kept tensors are copied while torch is imported. By default each of their reads would then wait 5 ms for its turn.
    sys.setswitchinterval(0.0003)
    try:
        app(prog_name="qconvert")
    except SystemExit as stop:
        if "torch" not in sys.modules or stop.code:  # an error's traceback may hold temporary files
            raise
        # Everything is on disk. Unloading torch and CUDA in good order would take most of a second more.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
