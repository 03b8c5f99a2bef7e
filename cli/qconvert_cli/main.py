"""The commands. Each is one library call and one summary."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import qconvert
from qconvert.commands.dequantize import dequantize as dequantize_checkpoint
from qconvert.commands.inspect import inspect_checkpoint
from qconvert.containers.dtypes import DTYPE_NAMES
from qconvert.methods import DEFAULT_METHOD, METHODS
from qconvert.models.gguf.mixes import MIXES
from qconvert.planning.recipe import KEEP, KV_CACHE_FORMATS, CalibrationConfig
from qconvert.planning.tuning import TUNING_SEQUENCES, Schedule
from qconvert.reports.catalogue import catalogue, gguf_mixes
from qconvert.schemes.presets import PRESETS
from qconvert.targets import TARGETS
from qconvert.targets.runtimes import RUNTIMES
from qconvert_cli import summaries
from qconvert_cli.options import (
    ALGORITHM,
    CALIBRATION,
    CHECKS,
    EXECUTION,
    FORMAT,
    MODEL,
    RUNTIME,
    SELECTION,
    TRAINING,
    AsJson,
    CalibrationText,
    Device,
    Devices,
    Overwrite,
    Ray,
    TensorParallel,
    TrustRemoteCode,
    argument,
    option,
)
from qconvert_cli.terminal import VERIFICATION_FAILED, handle_errors, print_json, progress_bar

_METHOD_HELP = "; ".join(f"{m.name} {m.summary}" for m in METHODS.values()) + f". Default: {DEFAULT_METHOD}."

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


def _keywords(context: typer.Context) -> dict[str, Any]:
    """A command's arguments as keywords for the library function, whose parameters have the same names."""
    return {name: value for name, value in context.params.items() if value is not None and name != "as_json"}


def _examples(*commands: str) -> str:
    return "\n\n".join(["[bold]Examples[/bold]", *(f"qconvert {command}" for command in commands)])


@app.command(
    epilog=_examples(
        "quantize HuggingFaceTB/SmolLM2-135M --runtime vllm",
        "quantize ./model --runtime ollama",
        "quantize ./model -s Q4_K_M --method gptq -o model.gguf",
        "quantize ./model --target-size 6GB --dry-run",
    )
)
def quantize(
    context: typer.Context,
    src: Annotated[str, argument("SRC", MODEL)],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT", help="Output path. Default: ./NAME.SCHEME"),
    ] = None,
    runtime: Annotated[
        str | None,
        option(
            RUNTIME,
            f"The program that will run the model: {', '.join(RUNTIMES)}. This is the only option that you need: "
            "it picks the layout and the scheme, and applies the runtime's limits.",
            metavar="NAME",
            completions=RUNTIMES,
        ),
    ] = None,
    tensor_parallel: TensorParallel = None,
    kv_cache: Annotated[
        str | None,
        option(
            RUNTIME,
            "Write scales for an FP8 KV cache in vLLM or SGLang. This turns on calibration.",
            metavar="fp8",
            completions=KV_CACHE_FORMATS,
        ),
    ] = None,
    scheme: Annotated[
        str | None,
        option(
            FORMAT,
            "Number format, from `qconvert schemes`. Default: nf4, or the layout's default.",
            "--scheme",
            "-s",
            metavar="NAME",
            completions=(*PRESETS, *MIXES),
        ),
    ] = None,
    group_size: Annotated[int | None, option(FORMAT, "Number of weights per scale. Default: 64.", metavar="N")] = None,
    activations: Annotated[
        str | None,
        option(
            FORMAT,
            "Also quantize activations at inference time (W8A8).",
            metavar="int8|fp8",
            completions=("int8", "fp8"),
        ),
    ] = None,
    embeddings: Annotated[
        str | None,
        option(
            FORMAT,
            "Scheme for the token embedding and the output head. Default: keep, but GGUF and MLX quantize them.",
            metavar="SCHEME|keep",
            completions=(KEEP, *PRESETS),
        ),
    ] = None,
    method: Annotated[
        str | None, option(ALGORITHM, _METHOD_HELP, metavar="|".join(METHODS), completions=METHODS)
    ] = None,
    balance: Annotated[
        bool | None,
        option(ALGORITHM, "Rescale input channels first. On by default with search.", "--balance/--no-balance"),
    ] = None,
    hadamard: Annotated[bool, option(ALGORITHM, "Apply a Hadamard rotation to spread outliers.", "--hadamard")] = False,
    rank: Annotated[int | None, option(ALGORITHM, "Add a low-rank (SVD) correction of this rank.", metavar="N")] = None,
    calibration: CalibrationText = None,
    calibration_windows: Annotated[
        int | None, option(CALIBRATION, f"Number of sequences. Default: {CalibrationConfig.windows}.", metavar="N")
    ] = None,
    calibration_length: Annotated[
        int | None, option(CALIBRATION, f"Tokens per sequence. Default: {CalibrationConfig.length}.", metavar="N")
    ] = None,
    imatrix: Annotated[
        Path | None,
        option(CALIBRATION, "For GGUF: llama.cpp's importance matrix, in place of a dataset.", metavar="FILE"),
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    skip: Annotated[
        list[str] | None,
        option(SELECTION, "Leave matching tensors or modules unquantized. Repeatable.", metavar="GLOB"),
    ] = None,
    set: Annotated[
        list[str] | None,
        option(SELECTION, "Use another scheme for matching tensors. Repeatable.", metavar="GLOB=SCHEME"),
    ] = None,
    target_bits: Annotated[
        float | None, option(SELECTION, "Mix schemes to average this many bits per weight.", metavar="B")
    ] = None,
    target_size: Annotated[
        str | None, option(SELECTION, "Mix schemes to fit a total size, such as 6GB.", metavar="SIZE")
    ] = None,
    recipe: Annotated[
        Path | None, option(SELECTION, "Read options from a recipe file. Flags override it.", metavar="FILE.toml")
    ] = None,
    layout: Annotated[
        str | None,
        option(
            FORMAT,
            f"On-disk format: {', '.join(TARGETS)}. Default: the runtime's, or native.",
            metavar="NAME",
            completions=TARGETS,
        ),
    ] = None,
    device: Devices = "auto",
    ray: Ray = None,
    max_memory: Annotated[
        str | None,
        option(EXECUTION, "Memory limit, such as 4GB. Large tensors are processed in chunks.", metavar="SIZE"),
    ] = None,
    dry_run: Annotated[
        bool, option(EXECUTION, "Show the plan and output size without converting.", "--dry-run")
    ] = False,
    write_recipe: Annotated[
        Path | None, option(EXECUTION, "With --dry-run, save the plan as a recipe.", metavar="FILE.toml")
    ] = None,
    resume: Annotated[bool, option(EXECUTION, "Continue an interrupted run of the same command.", "--resume")] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Quantize a checkpoint. To start, give only the model and --runtime."""
    keywords = _keywords(context)
    keywords["hadamard"] = hadamard or None  # without the flag, the recipe decides
    with handle_errors(as_json), progress_bar("Quantizing") as progress:
        report = qconvert.quantize(**keywords, progress=progress)
    if as_json:
        print_json(report.to_dict())
    else:
        summaries.quantized(report, src)


@app.command(epilog=_examples("verify ./model.nf4 ./model --text sample.txt --report report.html"))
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
        result = qconvert.verify(**_keywords(context), progress=progress)
    if as_json:
        print_json(result.to_dict())
    else:
        summaries.verified(result)
    if not result.ok:
        raise typer.Exit(VERIFICATION_FAILED)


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


@app.command(epilog=_examples("tune ./model.int3 ./model -o ./model.tuned"))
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
        report = training.tune(**_keywords(context), progress=progress)
    if as_json:
        print_json(report.to_dict())
    else:
        summaries.tuned(report, original)
    if not report.ok:
        raise typer.Exit(VERIFICATION_FAILED)


@app.command()
def schemes(as_json: AsJson = False) -> None:
    """List the quantization schemes with their bits per weight and typical error."""
    if as_json:
        print_json({"schemes": [vars(entry) for entry in catalogue()], "gguf_mixes": gguf_mixes()})
    else:
        summaries.schemes(catalogue(), gguf_mixes())


def run() -> None:
    """The entry point of the process."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `kill` stops a run as Ctrl-C does
    # Threads copy kept tensors while torch is imported. By default, each read would wait 5 ms for the GIL.
    sys.setswitchinterval(0.0003)
    try:
        app(prog_name="qconvert")
    except SystemExit as stop:
        if "torch" not in sys.modules or stop.code:  # an error's traceback may hold temporary files
            raise
        # Everything is on disk, so skip the shutdown of torch and CUDA, which takes most of a second.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
