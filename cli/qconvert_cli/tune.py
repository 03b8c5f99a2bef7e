"""The `tune` command."""

from typing import Annotated

import typer

from qconvert.planning.recipe import CalibrationConfig
from qconvert.planning.tuning import TUNING_SEQUENCES, Schedule
from qconvert_cli import summaries
from qconvert_cli.options import (
    CALIBRATION,
    TRAINING,
    AsJson,
    CalibrationText,
    Column,
    Device,
    Overwrite,
    TrustRemoteCode,
    argument,
    examples,
    library_keywords,
    option,
)
from qconvert_cli.terminal import VERIFICATION_FAILED, handle_errors, print_json, progress_bar

EXAMPLES = examples("tune ./model.int3 ./model -o ./model.tuned")


def tune(
    context: typer.Context,
    path: Annotated[str, argument("OUT", "A language model that qconvert quantized.")],
    original: Annotated[str, argument("ORIGINAL", "The unquantized model.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="NEW", help="Output path.", show_default=False)],
    train_weights: Annotated[
        bool,
        option(
            TRAINING, "Train the quantized weights too, not only scales, norms and low-rank factors.", "--train-weights"
        ),
    ] = False,
    steps: Annotated[
        int, option(TRAINING, f"Optimizer steps. Default: {Schedule.steps}.", metavar="N")
    ] = Schedule.steps,
    batch_size: Annotated[
        int, option(TRAINING, f"Sequences per step. Default: {Schedule.batch_size}.", metavar="N")
    ] = Schedule.batch_size,
    learning_rate: Annotated[
        float,
        option(
            TRAINING, f"Relative to each tensor's quantization error. Default: {Schedule.learning_rate}.", metavar="X"
        ),
    ] = Schedule.learning_rate,
    seed: Annotated[int, option(TRAINING, "Seed for sampling and shuffling. Default: 0.", metavar="N")] = 0,
    calibration: CalibrationText = None,
    column: Column = None,
    calibration_windows: Annotated[
        int, option(CALIBRATION, f"Number of sequences. Default: {TUNING_SEQUENCES}.", metavar="N")
    ] = TUNING_SEQUENCES,
    calibration_length: Annotated[
        int, option(CALIBRATION, f"Tokens per sequence. Default: {CalibrationConfig.length}.", metavar="N")
    ] = CalibrationConfig.length,
    sampled: Annotated[
        float | None,
        option(
            CALIBRATION,
            "With a dataset, the fraction of sequences that the model generates. Default: 0.5.",
            metavar="X",
        ),
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    device: Device = "auto",
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Recover accuracy by distilling from the original. Exits with 1 and writes nothing if that does not help."""
    from qconvert import training

    with handle_errors(as_json), progress_bar("Tuning", in_bytes=False) as progress:
        report = training.tune(**library_keywords(context), progress=progress)
    if as_json:
        print_json(report.to_dict())
    else:
        summaries.tuned(report, original)
    if not report.ok:
        raise typer.Exit(VERIFICATION_FAILED)
