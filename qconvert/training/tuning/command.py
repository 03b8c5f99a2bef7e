"""`tune`: check the inputs, train, write the result, and publish it only if it is better."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qconvert.calibration.blockwise_model import BlockwiseModel
from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.empty_model import build, disable_kv_cache
from qconvert.calibration.inputs import CalibrationInputs
from qconvert.calibration.runner import compute_dtype
from qconvert.calibration.sequences import TokenSequences, text_sequences
from qconvert.checkpoint.destination import Destination
from qconvert.checkpoint.inputs import InputFiles
from qconvert.checkpoint.merged import input_files
from qconvert.checkpoint.pipeline import was_pipeline
from qconvert.checkpoint.publishing import Output
from qconvert.checkpoint.source import CONFIG, Checkpoint, PathLike, locate
from qconvert.checkpoint.staging import SINGLE_FILE
from qconvert.commands.hub_notes import with_hub_notes
from qconvert.commands.verify import verify
from qconvert.errors import OutOfMemory, QConvertError, explained_os_errors, transformers_errors
from qconvert.execution.device import Device, open_device
from qconvert.execution.scheduler import Progress
from qconvert.integrations.library import format_names
from qconvert.planning.recipe import CalibrationConfig
from qconvert.planning.tuning import TUNING_SEQUENCES, Schedule
from qconvert.readers.checkpoint import NotQuantizedError, open_quantized
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.readers.source import open_source
from qconvert.readers.tensors import TensorReader
from qconvert.reports.report import TuneReport, VerifyReport
from qconvert.training.tuning.loop import train
from qconvert.training.tuning.rewriting import acceptable_changes, rewrite, side_files
from qconvert.training.tuning.student import Student
from qconvert.training.tuning.teacher import Teacher, TeacherLogits, count_positions, mean_kl

_TRAINING_COST = 3
"""The cost of a training step relative to a forward pass, for progress reporting."""


class _NoImprovement(Exception):
    """Discards the staged output."""


@with_hub_notes
def tune(
    path: PathLike,
    original: PathLike,
    output: PathLike,
    *,
    calibration: PathLike | None = None,
    column: str | None = None,
    calibration_windows: int = TUNING_SEQUENCES,
    calibration_length: int = CalibrationConfig.length,
    sampled: float | None = None,
    steps: int = Schedule.steps,
    batch_size: int = Schedule.batch_size,
    learning_rate: float = Schedule.learning_rate,
    train_weights: bool = False,
    seed: int = 0,
    trust_remote_code: bool = False,
    device: str | torch.device = "auto",
    overwrite: bool = False,
    progress: Progress | None = None,
) -> TuneReport:
    """Distill the original language model into its quantized checkpoint, keeping the layout and size.

    The keywords are the flags of `qconvert tune`. Some of the text is held out. If the KL divergence on it does not
    improve, nothing is written, and the report's `ok` is false. `progress` is called with (done, total). Raises
    QConvertError on bad input.
    """
    started = time.perf_counter()
    schedule = Schedule(steps, batch_size, learning_rate, train_weights, seed)
    options = CalibrationConfig(calibration_windows, calibration_length, sampled)
    with explained_os_errors():
        dataset = CalibrationInputs.of(calibration, None, trust_remote_code, column).data
        if not isinstance(dataset, TextDataset | None):
            raise QConvertError("tune takes a text file or 'self' as `calibration`, not batches.")
        converted, source = _open_inputs(path, original)
        planned = _output(converted, source, output, overwrite)
        destination, opened = planned.destination, open_device(device)
        reader = TensorReader(converted, opened)

        with suppress(_NoImprovement), _running(opened), planned.staged() as staging:
            measured = _verify_input(converted, original, opened)
            weights = _load_original(converted, source, opened, trust_remote_code)
            sequences = text_sequences(weights, dataset, options, seed, None, opened.torch, trust_remote_code, progress)
            total_work = len(sequences.given) + len(sequences.sampled) + _TRAINING_COST * steps * batch_size
            advance = _counter(progress, total_work)
            training, held_out = Teacher(weights, sequences, opened.torch, seed).targets(advance)
            evaluate = partial(_kl_as_loaded, weights.model, sequences, held_out, batch_size, opened.torch)
            before = after = evaluate(converted)

            student = Student(weights, reader, measured, train_weights)
            best_step, snapshot = train(
                student, sequences, training, held_out, schedule, opened.torch, lambda n: advance(_TRAINING_COST * n)
            )
            del student
            changes = acceptable_changes(reader, source, snapshot)
            notes = list(_notes(sequences, len(held_out), snapshot.keys() - changes.keys()))
            if changes:
                about = vars(schedule) | sequences.about() | {"steps_kept": best_step}
                results = rewrite(reader, changes, {t.name: t.error for t in measured.tensors}, about, staging)
                written = open_quantized(staging.path(Path() if destination.is_folder else SINGLE_FILE))
                after = evaluate(written)
            if not after < before:
                raise _NoImprovement

    better = after < before
    return TuneReport(
        path=destination.path if better else converted.path,
        layout=converted.layout.name,
        tensors=[written.tensor_report(o.entry, o.error) for o in results] if better else measured.tensors,
        notes=notes,
        kl_before=before,
        kl_after=after,
        held_back_tokens=count_positions(held_out),
        steps=best_step,
        device=opened.description,
        seconds=time.perf_counter() - started,
    )


def _open_inputs(path: PathLike, original: PathLike) -> tuple[QuantizedCheckpoint, Checkpoint]:
    if was_pipeline(path := locate(path)):
        raise QConvertError(f"tune trains language models, and {path} is a pipeline.")
    try:
        converted = open_quantized(path)
    except NotQuantizedError as error:
        raise QConvertError(f"{error} The order is: OUT ORIGINAL.") from None
    if converted.third_party:
        raise QConvertError(f"tune only takes qconvert's own output, but {path} is from {converted.layout.name}.")
    if converted.layout.name in ("gguf", "mlx"):
        raise QConvertError(f"tune cannot train the {converted.layout.name} layout. Use --method gptq for it instead.")
    converted.require_intact()
    return converted, open_source(original)


def _output(converted: QuantizedCheckpoint, source: Checkpoint, output: PathLike, overwrite: bool) -> Output:
    is_folder = converted.path.is_dir()
    destination = Destination.choose(output, f"{converted.path.stem}.tuned", is_folder)
    names = [*converted.shard_names, *converted.own_files, *side_files(converted)]
    own, original = converted.input_files(names), input_files(source)
    inputs = InputFiles(own.roots + original.roots, {**own.stamps, **original.stamps})
    files = [converted.path / name for name in {*names}] if is_folder else [converted.path]
    return Output(destination, inputs, names, sum(file.stat().st_size for file in files if file.exists()), overwrite)


def _verify_input(converted: QuantizedCheckpoint, original: PathLike, device: Device) -> VerifyReport:
    """Verify the checkpoint, to get each tensor's error. A large error is allowed, but any other problem raises."""
    report = verify(converted.path, original, device=device.torch)
    for problem in report.problems:
        if problem.kind != "error":
            raise QConvertError(f"{problem.message} `qconvert verify` lists every problem.")
    return report


def _load_original(
    converted: QuantizedCheckpoint, source: Checkpoint, device: Device, trust_remote_code: bool
) -> BlockwiseModel:
    if "model_type" not in (source.config or {}):
        raise QConvertError(f"tune needs a transformers model, but {source.path} has no {CONFIG} for one.")
    dtype = compute_dtype(converted.entries.values(), device.torch)
    dtype = torch.bfloat16 if dtype == torch.float16 else dtype  # gradients underflow in float16
    model = build(source, dtype, trust_remote_code)
    if getattr(model, "main_input_name", None) != "input_ids":
        raise QConvertError(f"tune trains on text, which {type(model).__name__} does not take.")
    disable_kv_cache(model)
    return BlockwiseModel(model, source, converted.model_entries.values(), device, 0)


def _kl_as_loaded(
    template: Any, sequences: TokenSequences, targets: Sequence[TeacherLogits], batch_size: int, device: torch.device,
    converted: QuantizedCheckpoint,
) -> float:  # fmt: skip
    """The mean KL divergence of a checkpoint as a user would run it: loaded from its files, with quantized layers."""
    from qconvert.integrations.transformers_load import load_model

    with transformers_errors(f"transformers cannot run {type(template).__name__} quantized on {device}"):
        model = load_model(converted, type(template), template.config, dtype=template.dtype, device_map=device).eval()
    return mean_kl(model, sequences, targets, batch_size, device)


def _counter(progress: Progress | None, total: int) -> Callable[[int], None]:
    done = 0

    def advance(more: int) -> None:
        nonlocal done
        done += more
        if progress:
            progress(done, total)

    advance(0)
    return advance


def _notes(sequences: TokenSequences, held_out: int, unchanged: Collection[str]) -> Iterator[str]:
    yield f"Used {sequences.description()}, of which {held_out} were held out."
    yield from sequences.notes
    if unchanged:
        yield f"Training moved {format_names(unchanged)} too far from the original to verify, so they were left as is."


@contextmanager
def _running(device: Device) -> Iterator[None]:
    try:
        with torch.inference_mode(False), torch.no_grad(), device.current():
            yield
    except torch.OutOfMemoryError:
        raise OutOfMemory("The GPU ran out of memory. Lower --batch-size or --calibration-length.") from None
