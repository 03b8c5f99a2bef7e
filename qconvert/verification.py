"""`verify`: recompute everything from the bytes on disk, and list what is wrong."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.checkpoint.files import stream, whole_file
from qconvert.checkpoint.header import Placed
from qconvert.checkpoint.manifest import KEY
from qconvert.checkpoint.record import KEPT_PART, Record
from qconvert.checkpoint.source import Checkpoint, PathLike, open_checkpoint
from qconvert.converted import Converted, open_converted
from qconvert.crew import Crew, Progress
from qconvert.errors import QConvertError, explained_os_errors
from qconvert.finding import Finding
from qconvert.report import Problem, VerifyReport
from qconvert.startup import start_device

if TYPE_CHECKING:
    import torch


def verify(
    path: PathLike,
    original: PathLike | None = None,
    *,
    max_error: float | None = None,
    device: str | torch.device = "auto",
    progress: Progress | None = None,
) -> VerifyReport:
    """Check a converted checkpoint, and with `original` measure every tensor against its source.

    What is wrong with the checkpoint is in the result's `problems`, and makes `ok` false. `max_error`
    replaces the schemes' own limits on a tensor's relative error. Raises QConvertError on bad input.
    """
    if max_error is not None and not max_error >= 0:
        raise QConvertError(f"--max-error must be 0 or more, not {max_error}.")
    if max_error is not None and original is None:
        raise QConvertError("--max-error needs the original to measure against: qconvert verify OUT ORIGINAL.")
    with explained_os_errors():
        converted = open_converted(path)
        source = None if original is None else open_checkpoint(original)
        if source and KEY in source.shards[0].metadata:
            raise QConvertError(f"The original, {source.path}, is itself quantized. The order is: OUT ORIGINAL.")
        problems = [*converted.problems, *_side_file_problems(converted)]
        pairs: dict[str, Placed] = {}
        if source:
            problems += _pair_up(converted, source, pairs)
        findings = _examine(converted, pairs, max_error, device, progress)

    notes = [] if source else ["Only integrity was checked. Give the original too, to measure accuracy."]
    if converted.manifest is None and not converted.problems:
        notes.append("There is no manifest. The weights were checked by their own headers, and other files not at all.")
    return VerifyReport(
        path=converted.path,
        layout=converted.layout.name,
        tensors=[
            converted.tensor_report(r, findings[n].error, findings[n].limit) for n, r in converted.records.items()
        ],
        notes=notes,
        problems=[*problems, *(problem for name in converted.records for problem in findings[name].problems)],
        compared=source is not None,
    )


def _side_file_problems(converted: Converted) -> Iterator[Problem]:
    for name, checksum in converted.side_files.items():
        file = converted.path / Path(name)
        if not file.is_file():
            yield Problem("missing", f"{file} is missing.")
        elif stream(whole_file(file)) != checksum:
            yield Problem("checksum", f"{file} has changed since the conversion.")


def _pair_up(converted: Converted, source: Checkpoint, pairs: dict[str, Placed]) -> Iterator[Problem]:
    """Find each record's tensor in the original."""
    for name, record in converted.records.items():
        if (tensor := source.tensors.get(name)) is None:
            yield Problem("extra", f"{name} is in the output, but not in the original.", name)
        elif (tensor.dtype, tensor.shape) != (record.source.dtype, record.source.shape):
            have, want = (f"{spec.dtype} {list(spec.shape)}" for spec in (tensor, record.source))
            yield Problem("original", f"{name} is {have} in the original, but was converted from {want}.", name)
        else:
            pairs[name] = tensor
    if not converted.problems:  # else what is absent has been named already
        for name in source.tensors:
            if name not in converted.records:
                yield Problem("missing", f"{name} is in the original, but not in the output.", name)


def _examine(
    converted: Converted, pairs: dict[str, Placed], max_error: float | None, device: str | torch.device,
    progress: Progress | None,
) -> dict[str, Finding]:  # fmt: skip
    def size(record: Record) -> int:
        stored = sum(part.nbytes for part in converted.parts[record.name].values())
        return stored + (record.source.nbytes if record.name in pairs else 0)

    def by_checksums(record: Record) -> Finding:
        checksums = {key: stream(part) for key, part in converted.parts[record.name].items()}
        found = (converted.checksum_problem(record, key, checksum) for key, checksum in checksums.items())
        finding = Finding([problem for problem in found if problem])
        if source := pairs.get(record.name):
            finding.check_original(record, source, checksum := stream(source))
            finding.check_kept(record, checksums[KEPT_PART] == checksum)
        return finding

    records = converted.records.values()
    decoded = [record for record in records if record.name in pairs and not record.copied]
    hashed = [record for record in records if record.name not in pairs or record.copied]
    with Crew(sum(map(size, records)), progress) as crew:
        hashing, findings = crew.start(by_checksums, hashed, size), []
        if decoded:
            opened = start_device(device)
            from qconvert.examiner import Examiner
            from qconvert.reader import Reader

            examiner = Examiner(Reader(converted, opened), pairs, max_error)
            findings = crew.start(examiner, decoded, size, opened.threads)()
        return dict(zip((record.name for record in (*decoded, *hashed)), (*findings, *hashing()), strict=True))
