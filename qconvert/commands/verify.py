"""`verify`: recompute everything from the bytes on disk, and list what is wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import KEPT_PART, ManifestEntry
from qconvert.checkpoint.pipeline import was_pipeline
from qconvert.checkpoint.source import Checkpoint, PathLike, locate
from qconvert.commands.load import load_state_dict
from qconvert.commands.pipelines.reading import verify_pipeline
from qconvert.containers.files import read_text, stream
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import QConvertError, explained_os_errors
from qconvert.formatting import plural
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.readers.checkpoint import QuantizedCheckpoint, open_quantized
from qconvert.readers.source import open_source
from qconvert.reports import page
from qconvert.reports.report import Divergence, Problem, VerifyReport
from qconvert.runtime.cluster import executor_for
from qconvert.runtime.executor import Executor, TaskBatch
from qconvert.runtime.scheduler import Progress, Scheduler
from qconvert.verification.pairing import pair_up
from qconvert.verification.result import TensorCheck

if TYPE_CHECKING:
    import torch

    from qconvert.runtime.device import Device


def verify(
    path: PathLike,
    original: PathLike | None = None,
    *,
    max_error: float | None = None,
    text: PathLike | None = None,
    max_kl: float | None = None,
    report: PathLike | None = None,
    device: str | torch.device = "auto",
    ray: str | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Check a checkpoint that any tool quantized, and with `original` measure every tensor against its source.

    What is wrong with the checkpoint is in the result's `problems`, and makes `ok` false. `max_error`
    replaces the schemes' own limits on a tensor's relative error. With the file `text` both models are
    run, and `max_kl` limits their divergence. `report` names an HTML page to write. Raises QConvertError
    on bad input.
    """
    _check_options(original, max_error, text, max_kl)
    with explained_os_errors(), executor_for(device, ray) as executor:
        if report is not None:
            page.check_file(Path(report))
        each = partial(
            _verify_model, max_error=max_error, text=text, max_kl=max_kl, histograms=report is not None,
            executor=executor, progress=progress,
        )  # fmt: skip
        if not was_pipeline(path := locate(path)):
            result = each(path, original)
        elif text is not None:
            raise QConvertError(f"--text runs language models, and {path} is a pipeline.")
        else:
            result = verify_pipeline(path, None if original is None else locate(original), each)
        if report is not None:
            page.write(Path(report), page.render(result))
    return result


def _verify_model(
    path: Path, original: PathLike | None, *, max_error: float | None, text: PathLike | None, max_kl: float | None,
    histograms: bool, executor: Executor, progress: Progress | None,
) -> VerifyReport:  # fmt: skip
    converted = open_quantized(path)
    source = None if original is None else open_source(original)
    if source and source.path.resolve() == converted.path.resolve():
        raise QConvertError(f"The original, {source.path}, is itself quantized. The order is: OUT ORIGINAL.")
    run_both = _text_run(converted, source, Path(text), executor) if source and text is not None else None

    stored = {part.file for parts in converted.parts.values() for part in parts.values()}
    executor.require(stored | (source.files if source else set()))
    pairs, unpaired = pair_up(converted, source) if source else ({}, [])
    problems = [*converted.problems, *converted.side_file_problems(), *unpaired]
    if converted.third_party:
        converted, findings = _audit(converted, pairs, max_error, histograms, executor, progress)
    else:
        findings = _examine(converted, pairs, max_error, histograms, executor, progress)
    problems += [problem for name in converted.entries for problem in findings[name].problems]

    notes = list(_notes(converted, source is not None, problems))
    divergence = None
    harmless = ("error", "kept") if converted.third_party else ("error",)
    if run_both and any(problem.kind not in harmless for problem in problems):
        notes.append("The models were not run on the text, since the files are not sound.")
    elif run_both:
        divergence = run_both()
        notes += executor.single_device_note("Running the models on the text")
        if max_kl is not None and not divergence.kl <= max_kl:
            problems.append(Problem("kl", f"The KL divergence is {divergence.kl:.4g}; --max-kl is {max_kl:.4g}."))

    tensors = [
        replace(converted.tensor_report(entry, found.error), limit=found.limit, histogram=found.histogram)
        for entry, found in ((entry, findings[name]) for name, entry in converted.entries.items())
    ]
    return VerifyReport(
        path=converted.path,
        layout=converted.layout.name,
        tensors=tensors,
        notes=notes,
        problems=problems,
        compared=source is not None,
        divergence=divergence,
    )


def _notes(converted: QuantizedCheckpoint, compared: bool, problems: Sequence[Problem]) -> Iterator[str]:
    if not compared:
        yield "Only integrity was checked. Give the original too, to measure accuracy."
    if not converted.third_party:
        if converted.manifest_json is None and not converted.problems:
            yield "There is no manifest: the weights were checked by their headers, and other files not at all."
        return
    yield "Another tool wrote it: there are no checksums, and a tensor fails only if ruined or above --max-error."
    if folded := sum(entry.fold is not None for entry in converted.entries.values()):
        yield f"Column scales were found folded into {plural(folded, 'tensor')}, and taken out for the comparison."
    if any(problem.kind == "kept" and converted.entries[problem.tensor or ""].role == "norm" for problem in problems):
        yield "Norms differ. If the tool folded or rotated in a way unknown here, only --text can compare the models."


def _check_options(original: object, max_error: float | None, text: object, max_kl: float | None) -> None:
    for flag, limit in (("--max-error", max_error), ("--max-kl", max_kl)):
        if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
            raise QConvertError(f"{flag} must be a number, 0 or more, not {limit!r}.")
    if max_kl is not None and text is None:
        raise QConvertError("--max-kl needs --text FILE, to run the models on.")
    for flag, value in (("--max-error", max_error), ("--text", text)):
        if value is not None and original is None:
            raise QConvertError(f"{flag} needs the original to measure against: qconvert verify OUT ORIGINAL.")


def _text_run(
    converted: QuantizedCheckpoint, source: Checkpoint, text: Path, executor: Executor
) -> Callable[[], Divergence]:
    """Get ready to run both models, so that a bad text or architecture is refused before any work."""
    words, opened = read_text(text), executor.device
    from qconvert.verification.divergence import Evaluator, compare_models

    evaluator = Evaluator(source, opened.torch)
    windows = evaluator.windows(words)

    def quantized() -> object:
        if any(entry.qspec and entry.qspec.activations for entry in converted.entries.values()):
            from qconvert.integrations.transformers_load import load_model

            return evaluator.loaded(partial(load_model, converted))  # only quantized layers round their inputs
        return evaluator.model(load_state_dict(converted.path, dtype=evaluator.dtype, device=evaluator.device))

    return lambda: compare_models(evaluator, windows, quantized)


def _audit(
    converted: QuantizedCheckpoint, pairs: dict[str, TensorLocation], max_error: float | None, histograms: bool,
    executor: Executor, progress: Progress | None,
) -> tuple[QuantizedCheckpoint, dict[str, TensorCheck]]:  # fmt: skip
    """`_examine` for another tool's checkpoint, which comes back with the folds that were found in it."""
    executor.open()
    from qconvert.readers.tensors import TensorReader
    from qconvert.verification.fold_recovery import with_recovered_folds
    from qconvert.verification.third_party import Auditor

    def recover(device: Device, _: None) -> tuple[dict[str, ManifestEntry], dict[str, bytes]]:
        found = with_recovered_folds(converted, pairs, device)
        return found.entries, found.vectors

    def audit(device: Device, entry: ManifestEntry) -> TensorCheck:
        return Auditor(TensorReader(folded, device), pairs, max_error, histograms)(entry)

    with Scheduler(sum(entry.source.nbytes for entry in converted.entries.values()), progress) as scheduler:
        [(entries, vectors)] = executor.compute(scheduler, recover, TaskBatch([None], lambda _: 0))()
        folded = replace(converted, entries=entries, vectors=vectors)
        findings = executor.compute(
            scheduler, audit, TaskBatch(list(entries.values()), lambda entry: entry.source.nbytes)
        )()
    return folded, dict(zip(entries, findings, strict=True))


def _examine(
    converted: QuantizedCheckpoint, pairs: dict[str, TensorLocation], max_error: float | None, histograms: bool,
    executor: Executor, progress: Progress | None,
) -> dict[str, TensorCheck]:  # fmt: skip
    entries = converted.entries.values()
    by_value = {
        n for n, source in pairs.items() if not converted.entries[n].copied or isinstance(source, QuantizedTensor)
    }
    converted = replace(
        converted, manifest_json=None, headers=[], entries={}
    )  # what is left may be sent to each worker

    def size(entry: ManifestEntry) -> int:
        stored = sum(part.nbytes for part in converted.parts[entry.name].values())
        return stored + (entry.source.nbytes if entry.name in pairs else 0)

    def by_checksums(entry: ManifestEntry) -> TensorCheck:
        checksums = {key: stream(part) for key, part in converted.parts[entry.name].items()}
        found = (converted.checksum_problem(entry, key, checksum) for key, checksum in checksums.items())
        finding = TensorCheck([problem for problem in found if problem])
        if source := pairs.get(entry.name):
            finding.check_original(entry, source, checksum := stream(source))
            finding.check_kept(entry, checksums[KEPT_PART] == checksum)
        return finding

    decoded = [entry for entry in entries if entry.name in by_value]
    hashed = [entry for entry in entries if entry.name not in by_value]
    with Scheduler(sum(map(size, entries)), progress) as scheduler:
        hashing, findings = executor.stream(scheduler, by_checksums, TaskBatch(hashed, size)), []
        if decoded:
            executor.open()
            from qconvert.readers.tensors import TensorReader
            from qconvert.verification.tensors import Examiner

            def examine(device: Device, entry: ManifestEntry) -> TensorCheck:
                return Examiner(TensorReader(converted, device), pairs, max_error, histograms)(entry)

            findings = executor.compute(scheduler, examine, TaskBatch(decoded, size))()
        return dict(zip((entry.name for entry in (*decoded, *hashed)), (*findings, *hashing()), strict=True))
