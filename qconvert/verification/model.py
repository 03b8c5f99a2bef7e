"""Verifying one model: its structure, its checksums, its settings, each tensor's error and its outputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import KEPT_PART, ManifestEntry
from qconvert.checkpoint.folder import list_files
from qconvert.checkpoint.source import Checkpoint, PathLike, read_config
from qconvert.containers.files import read_floats, stream
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import QConvertError
from qconvert.execution.context import RunContext, Stage
from qconvert.execution.executor import TaskBatch
from qconvert.formatting import plural
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.planning.stacks import ALONE, plan_stacking, stacked
from qconvert.readers.checkpoint import open_quantized
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.readers.source import open_source
from qconvert.reports.report import Problem, VerifyReport
from qconvert.targets import Target
from qconvert.verification.config_differences import problems_and_notes
from qconvert.verification.folder_differences import folder_differences
from qconvert.verification.gguf import align_with_original, own_file_differences
from qconvert.verification.kinds import output_check_command
from qconvert.verification.options import VerifyOptions
from qconvert.verification.outputs.verdict import with_outputs
from qconvert.verification.pairing import match_tensors
from qconvert.verification.result import TensorCheck
from qconvert.verification.runtime_limits import RuntimeCheck, check_runtime_limits

if TYPE_CHECKING:
    from qconvert.execution.device import Device


def verify_model(path: Path, original: PathLike | None, options: VerifyOptions, run: RunContext) -> VerifyReport:
    executor, checkpoint = run.executor, open_quantized(path)
    source = None if original is None else open_source(original, options.base)
    if source and source.path.resolve() == checkpoint.path.resolve():
        raise QConvertError(f"The original, {source.path}, is itself quantized. The order is: OUT ORIGINAL.")
    in_folder = [*folder_differences(checkpoint, source)]
    is_own = not (checkpoint.third_party or checkpoint.problems)
    differences, warnings = problems_and_notes(
        [*in_folder, *(own_file_differences(checkpoint, source) if source and is_own else ())]
    )
    if source and checkpoint.third_party and checkpoint.gguf:
        checkpoint, differences = align_with_original(checkpoint, source)
    compare_outputs = None
    if source and options.outputs:
        device = executor.device  # first, so that the GPU starts while torch is imported
        from qconvert.verification.outputs.choosing import prepare_check

        compare_outputs = prepare_check(checkpoint, source, options.outputs, device)

    stored = {part.file for parts in checkpoint.parts.values() for part in parts.values()}
    executor.require(stored | (source.files if source else set()))
    pairs, unpaired = match_tensors(checkpoint, source) if source else ({}, [])
    problems = [*checkpoint.problems, *checkpoint.side_file_problems()]
    problems += [*differences, *unpaired] if not problems else unpaired  # a changed file is reported once
    if checkpoint.third_party:
        checkpoint = _with_folds(checkpoint, pairs, run)
    checks = _check_tensors(checkpoint, pairs, replace(options, outputs=None), run)  # Ray would send the samples too
    problems += [problem for name in checkpoint.entries for problem in checks[name].problems]

    runtime = RuntimeCheck() if checkpoint.problems else check_runtime_limits(checkpoint, options)
    tensors = [
        replace(checkpoint.tensor_report(entry, found.error), limit=found.limit, histogram=found.histogram)
        for entry, found in ((entry, checks[name]) for name, entry in checkpoint.entries.items())
    ]
    report = VerifyReport(
        path=checkpoint.path,
        layout=checkpoint.layout.name,
        tensors=tensors,
        notes=[*_notes(checkpoint, source is not None, problems), *checkpoint.notes, *warnings, *runtime.notes],
        problems=[*problems, *runtime.problems],
        compared=source is not None,
        runtimes=runtime.runtimes,
        loading=runtime.loading,
    )
    if compare_outputs and options.outputs:
        report = with_outputs(report, compare_outputs, options.outputs)
        return replace(report, notes=[*report.notes, *executor.single_device_note("Running the models")])
    if not report.ok:
        return report
    model = source or _settings_of(checkpoint)
    return replace(report, output_check=output_check_command(checkpoint.path, original, model, options.base))


def _settings_of(checkpoint: QuantizedCheckpoint) -> Checkpoint | None:
    """Enough of a checkpoint to tell its kind of model. None for a GGUF file, most of which are language models."""
    if not (path := checkpoint.path).is_dir():
        return None if checkpoint.gguf else Checkpoint(path, path.stem, (), None)
    return Checkpoint(path, path.name, (), read_config(path), is_folder=True, side_files=tuple(list_files(path)))


def _notes(checkpoint: QuantizedCheckpoint, compared: bool, problems: Sequence[Problem]) -> Iterator[str]:
    if not compared:
        yield "Only integrity was checked. Give the original too, to measure accuracy."
    if not checkpoint.third_party:
        if checkpoint.manifest_json is None and not checkpoint.problems:
            yield "There is no manifest: the weights were checked by their headers, and other files not at all."
        return
    yield "Another tool wrote it: there are no checksums, and only errors that are gross or above --max-error fail."
    if folded := sum(entry.fold is not None for entry in checkpoint.entries.values()):
        yield f"Column scales were found folded into {plural(folded, 'tensor')}, and undone for the comparison."
    if any(problem.kind == "kept" and checkpoint.entries[problem.tensor or ""].role == "norm" for problem in problems):
        yield "Norms differ. If the tool used an unknown scaling or rotation, only --text can compare the models."


def _with_folds(
    checkpoint: QuantizedCheckpoint, pairs: dict[str, TensorLocation], run: RunContext
) -> QuantizedCheckpoint:
    """A third-party checkpoint, with the column scales that its tool has folded into it."""
    run.executor.open()
    from qconvert.verification.fold_recovery import with_recovered_folds

    def recover(device: Device, _: None) -> tuple[dict[str, ManifestEntry], dict[str, bytes]]:
        found = with_recovered_folds(checkpoint, pairs, device)
        return found.entries, found.vectors

    with Stage(RunContext(run.executor), 0) as stage:
        [(entries, vectors)] = stage.compute(recover, TaskBatch([None], lambda _: 0))()
    return replace(checkpoint, entries=entries, vectors=vectors)


def _is_usable_scale(scale: TensorLocation) -> bool:
    return bool(values := read_floats(scale)) and all(0 < value < math.inf for value in values)


def _check_tensors(
    checkpoint: QuantizedCheckpoint, pairs: dict[str, TensorLocation], options: VerifyOptions, run: RunContext
) -> dict[str, TensorCheck]:
    """Tensors are only hashed where a checksum is enough, and decoded otherwise."""

    def needs_decoding(entry: ManifestEntry) -> bool:
        source = pairs.get(entry.name)
        return bool(checkpoint.third_party or (source and (not entry.copied or isinstance(source, QuantizedTensor))))

    decoded = [entry for entry in checkpoint.entries.values() if needs_decoding(entry)]
    hashed = [entry for entry in checkpoint.entries.values() if not needs_decoding(entry)]
    stackings = {}
    if isinstance(checkpoint.layout, Target):
        stackings = plan_stacking(((entry, pairs[entry.name], None) for entry in decoded), checkpoint.layout)
    stacks = stacked(decoded, lambda entry: stackings.get(entry.name, ALONE))
    decoded = [entry for stack in stacks for entry in stack]
    checkpoint = replace(checkpoint, manifest_json=None, headers=[], entries={})  # Ray sends the rest to each worker

    def size(entry: ManifestEntry) -> int:
        stored = sum(part.nbytes for part in checkpoint.parts[entry.name].values())
        return stored + (entry.source.nbytes if entry.name in pairs else 0)

    def by_checksums(entry: ManifestEntry) -> TensorCheck:
        checksums = {key: stream(part) for key, part in checkpoint.parts[entry.name].items()}
        problems = (checkpoint.checksum_problem(entry, key, checksum) for key, checksum in checksums.items())
        check = TensorCheck([problem for problem in problems if problem])
        if entry.is_runtime_scale and not _is_usable_scale(checkpoint.parts[entry.name][KEPT_PART]):
            check.problems.append(Problem("damaged", f"The scale {entry.name} is not finite and positive.", entry.name))
        if source := pairs.get(entry.name):
            check.check_original(entry, source, checksum := stream(source))
            check.check_kept(entry, checksums[KEPT_PART] == checksum)
        return check

    with Stage(run, sum(map(size, [*decoded, *hashed]))) as stage:
        wait_for_hashes, checks = stage.stream(by_checksums, TaskBatch(hashed, size)), []
        if decoded:
            run.executor.open()
            from qconvert.readers.tensors import TensorReader
            from qconvert.verification.tensors import TensorChecker

            def by_values(device: Device, stack: list[ManifestEntry]) -> list[TensorCheck]:
                checker = TensorChecker(TensorReader(checkpoint, device), pairs, options)
                return checker.check_all(stack, stackings.get(stack[0].name, ALONE))

            by_stack = stage.compute(by_values, TaskBatch(stacks, lambda stack: sum(map(size, stack))))()
            checks = [check for found in by_stack for check in found]
        return dict(zip((entry.name for entry in (*decoded, *hashed)), (*checks, *wait_for_hashes()), strict=True))
