"""`quantize`: parse the options, and convert one model or each model of a diffusers pipeline."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.inputs import CalibrationInputs
from qconvert.checkpoint.destination import check_side_output
from qconvert.checkpoint.manifest import GGUF_SUFFIX
from qconvert.checkpoint.pipeline import is_pipeline
from qconvert.checkpoint.source import Checkpoint, PathLike, local_path, locate
from qconvert.commands.hub_notes import with_hub_notes
from qconvert.commands.pipelines.quantize import quantize_pipeline
from qconvert.convert.model import quantize_model
from qconvert.convert.options import QuantizeOptions
from qconvert.errors import QConvertError, explained_os_errors
from qconvert.execution.context import open_run
from qconvert.execution.scheduler import Progress
from qconvert.planning.importance import ImportanceSource, require_imatrix_applies
from qconvert.planning.recipe import Recipe, TensorSettings, parse_size
from qconvert.readers.source import require_no_base
from qconvert.reports.report import QuantizeReport

if TYPE_CHECKING:
    import torch

    from qconvert.verification.held_out import HeldOut


@with_hub_notes
def quantize(
    src: PathLike,
    output: PathLike | None = None,
    *,
    base: PathLike | None = None,
    scheme: str | None = None,
    group_size: int | None = None,
    activations: str | None = None,
    embeddings: str | None = None,
    method: str | None = None,
    balance: bool | None = None,
    hadamard: bool | None = None,
    rank: int | None = None,
    calibration: PathLike | Iterable[object] | None = None,
    samples: PathLike | None = None,
    column: str | None = None,
    calibration_windows: int | None = None,
    calibration_length: int | None = None,
    imatrix: PathLike | None = None,
    model: torch.nn.Module | None = None,
    trust_remote_code: bool = False,
    skip: str | Iterable[str] = (),
    set: str | Iterable[str] | Mapping[str, str] = (),
    target_bits: float | None = None,
    target_size: int | str | None = None,
    max_kl: float | None = None,
    recipe: PathLike | None = None,
    layout: str | None = None,
    runtime: str | None = None,
    tensor_parallel: int | None = None,
    kv_cache: str | None = None,
    device: str | torch.device = "auto",
    ray: str | None = None,
    max_memory: int | str | None = None,
    dry_run: bool = False,
    write_recipe: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> QuantizeReport:
    """Quantize a weights file, the folder of a model or a pipeline, or a Hub id, and return a report.

    A source that is already quantized keeps its codes where the layout can hold them. A LoRA adapter is merged
    into the base model that it records, or into `base`.

    The keywords are the flags of `qconvert quantize`. A keyword that is None takes its value from the recipe
    file, or else its default: the layout's default scheme (nf4), the method "search", the layout "native".
    `calibration` may also be batches of inputs, and `model` the module that takes them, which is left unchanged.
    `progress` is called with the bytes done and the total bytes. Raises QConvertError on bad input, and its subclass
    QualityError if `max_kl` cannot be met.
    """
    started = time.perf_counter()
    with explained_os_errors():
        recipe_file = None if write_recipe is None else local_path(write_recipe)
        if recipe_file is not None:
            if not dry_run:
                raise QConvertError("--write-recipe goes with --dry-run. A real run keeps its recipe in the manifest.")
            check_side_output(recipe_file, ".toml", overwrite)
        settings = TensorSettings(scheme, group_size, method, balance, hadamard, rank, activations=activations)
        if layout is None and _names_gguf(output, src):
            layout = "gguf"
        merged = Recipe() if recipe is None else Recipe.read(local_path(recipe))
        merged = merged.with_flags(
            settings,
            skip,
            set,
            layout=layout,
            runtime=runtime,
            tensor_parallel=tensor_parallel,
            kv_cache=kv_cache,
            embeddings=embeddings,
            target_bits=target_bits,
            target_size=target_size,
            max_kl=max_kl,
        )
        merged.check_runtime()
        if merged.layout != "gguf" and _names_gguf(output):
            raise QConvertError(f"{output} names a GGUF file, but the layout is {merged.layout}. Choose another name.")
        has_data = calibration is not None or samples is not None
        merged = merged.with_calibration(has_data, calibration_windows, calibration_length)
        if model is not None and not merged.calibration:
            raise QConvertError("`model` is only run for calibration. Give its inputs as `calibration`.")
        inputs = CalibrationInputs.of(calibration, model, trust_remote_code, column, samples)
        limit = None if max_memory is None else parse_size(max_memory)
        options = QuantizeOptions(
            merged, inputs, limit, dry_run, recipe_file, resume, overwrite, _importance(imatrix, merged)
        )
        with open_run(device, ray, progress) as run:
            if is_pipeline(src := locate(src)):
                require_no_base(src, base)
                report = quantize_pipeline(src, output, options, run)
            else:
                report = quantize_model(src, output, options, run, base, partial(_held_out, options))
    return replace(report, seconds=time.perf_counter() - started)


def _held_out(options: QuantizeOptions, source: Checkpoint) -> HeldOut:
    from qconvert.verification.held_out import HeldOut

    data = options.calibration.data
    return HeldOut(source, data if isinstance(data, TextDataset) else None, options.max_memory)


def _names_gguf(*paths: PathLike | None) -> bool:
    return any(
        path.suffix.lower() == GGUF_SUFFIX and not path.is_dir() for path in map(local_path, filter(None, paths))
    )


def _importance(file: PathLike | None, recipe: Recipe) -> ImportanceSource | None:
    if file is None:
        return None
    require_imatrix_applies(recipe)
    from qconvert.calibration.imatrix import read_imatrix  # it imports NumPy

    return read_imatrix(local_path(file))
