"""The `quantize` command."""

from pathlib import Path
from typing import Annotated

import typer

import qconvert
from qconvert.methods import DEFAULT_METHOD, METHODS
from qconvert.models.gguf.mixes import MIXES
from qconvert.planning.recipe import AUTO, KEEP, KV_CACHE_FORMATS, CalibrationConfig
from qconvert.schemes.presets import PRESETS
from qconvert.targets import TARGETS
from qconvert.targets.runtimes import RUNTIMES
from qconvert_cli import summaries
from qconvert_cli.options import (
    ALGORITHM,
    CALIBRATION,
    EXECUTION,
    FORMAT,
    MODEL,
    RUNTIME,
    SELECTION,
    AsJson,
    CalibrationText,
    Column,
    Devices,
    Overwrite,
    Ray,
    TensorParallel,
    TrustRemoteCode,
    argument,
    examples,
    library_keywords,
    option,
)
from qconvert_cli.terminal import handle_errors, print_json, progress_bar

_METHOD_HELP = "; ".join(f"{m.name} {m.summary}" for m in METHODS.values()) + f". Default: {DEFAULT_METHOD}."
EXAMPLES = examples(
    "quantize HuggingFaceTB/SmolLM2-135M --runtime vllm",
    "quantize ./model --runtime ollama",
    "quantize ./model -s Q4_K_M --method gptq -o model.gguf",
    "quantize ./model --target-size 6GB --embeddings auto --dry-run",
    "quantize ./model --max-kl 0.02",
)


def quantize(
    context: typer.Context,
    src: Annotated[str, argument("SRC", f"{MODEL} A LoRA adapter is merged into its base model.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT", help="Output path. Default: ./NAME.SCHEME"),
    ] = None,
    base: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="For a LoRA adapter: its base model, in place of the one that it records."),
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
            "Scheme for the token embedding and the output head; auto lets a budget choose. "
            "Default: keep, but GGUF, MLX and --max-kl quantize them.",
            metavar="SCHEME|auto|keep",
            completions=(AUTO, KEEP, *PRESETS),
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
    samples: Annotated[
        str | None,
        option(CALIBRATION, "Images, audio or short texts to calibrate on: a folder or a file.", metavar="PATH"),
    ] = None,
    column: Column = None,
    calibration_windows: Annotated[
        int | None,
        option(CALIBRATION, f"Number of sequences or samples. Default: {CalibrationConfig.windows}.", metavar="N"),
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
    max_kl: Annotated[
        float | None,
        option(
            SELECTION, "Find the smallest mix within this KL divergence of the original, such as 0.02.", metavar="X"
        ),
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
    keywords = library_keywords(context)
    keywords["hadamard"] = hadamard or None  # without the flag, the recipe decides
    with handle_errors(as_json), progress_bar("Quantizing") as progress:
        report = qconvert.quantize(**keywords, progress=progress)
    if as_json:
        print_json(report.to_dict())
    else:
        summaries.quantized(report, src, base)
