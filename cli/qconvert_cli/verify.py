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

EXAMPLES = examples(
    "verify ./model.nf4 ./model --text self --report report.html",
    "verify ./whisper.nf4 openai/whisper-tiny --samples ./recordings --min-agreement 0.95",
)


def verify(
    context: typer.Context,
    path: Annotated[str, argument("OUT", "A quantized checkpoint, from qconvert or another tool.")],
    original: Annotated[
        str | None, argument("ORIGINAL", "The unquantized model. Without it, only integrity is checked.")
    ] = None,
    base: Annotated[
        str | None, option(CHECKS, "If ORIGINAL is a LoRA adapter: a base model other than its own.", metavar="MODEL")
    ] = None,
    max_error: Annotated[
        float | None, option(CHECKS, "Maximum relative error per tensor. Default: set by its scheme.", metavar="X")
    ] = None,
    text: Annotated[
        str | None,
        option(CHECKS, "Run both models on a text or dataset. With self, no file is needed.", metavar="FILE|self"),
    ] = None,
    samples: Annotated[
        str | None, option(CHECKS, "Run both models on images, audio or texts: a file or a folder.", metavar="PATH")
    ] = None,
    column: Annotated[
        str | None, option(CHECKS, "The dataset's column that holds the text or the chat.", metavar="NAME")
    ] = None,
    max_samples: Annotated[
        int | None, option(CHECKS, "Number of sequences, samples or prompts to run.", metavar="N")
    ] = None,
    max_kl: Annotated[
        float | None, option(CHECKS, "Maximum KL divergence of the outputs. Default: 1.", metavar="X")
    ] = None,
    min_similarity: Annotated[
        float | None, option(CHECKS, "Minimum cosine similarity of embeddings. Default: 0.9.", metavar="X")
    ] = None,
    min_agreement: Annotated[
        float | None, option(CHECKS, "Minimum agreement of predictions, rankings or words, up to 1.", metavar="X")
    ] = None,
    max_output_error: Annotated[
        float | None, option(CHECKS, "Maximum relative error of a denoiser's output. Default: 0.5.", metavar="X")
    ] = None,
    report: Annotated[Path | None, option(CHECKS, "Write an HTML report.", metavar="FILE.html")] = None,
    update_card: Annotated[
        bool, option(CHECKS, "Add the measured outputs to the model card.", "--update-card")
    ] = False,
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
