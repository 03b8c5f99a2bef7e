"""The `verify` command."""

from pathlib import Path
from typing import Annotated

import typer

import qconvert
from qconvert.targets.runtimes import RUNTIMES
from qconvert_cli.options import (
    CHECKS,
    RUNTIME,
    AsJson,
    Devices,
    Ray,
    TensorParallel,
    argument,
    examples,
    library_keywords,
    option,
)
from qconvert_cli.terminal import VERIFICATION_FAILED, handle_errors, print_json, progress_bar
from qconvert_cli.verify_summary import verified

EXAMPLES = examples("verify ./model.nf4 ./model --text sample.txt --report report.html")


def verify(
    context: typer.Context,
    path: Annotated[str, argument("OUT", "A quantized checkpoint, from qconvert or another tool.")],
    original: Annotated[
        str | None, argument("ORIGINAL", "The unquantized model. Without it, only integrity is checked.")
    ] = None,
    max_error: Annotated[
        float | None, option(CHECKS, "Maximum relative error per tensor. Default: set by its scheme.", metavar="X")
    ] = None,
    text: Annotated[
        Path | None, option(CHECKS, "Measure KL divergence, perplexity and top-1 agreement on a text.", metavar="FILE")
    ] = None,
    max_kl: Annotated[float | None, option(CHECKS, "Maximum KL divergence on --text.", metavar="X")] = None,
    report: Annotated[Path | None, option(CHECKS, "Write an HTML report.", metavar="FILE.html")] = None,
    runtime: Annotated[
        str | None,
        option(
            RUNTIME,
            "Fail if this runtime cannot load it. Default: the one it was made for.",
            metavar="NAME",
            completions=RUNTIMES,
        ),
    ] = None,
    tensor_parallel: TensorParallel = None,
    device: Devices = "auto",
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Check a quantized checkpoint and compare it with the original. Exits with 1 if a check fails."""
    with handle_errors(as_json), progress_bar("Verifying") as progress:
        result = qconvert.verify(**library_keywords(context), progress=progress)
    if as_json:
        print_json(result.to_dict())
    else:
        verified(result)
    if not result.ok:
        raise typer.Exit(VERIFICATION_FAILED)
