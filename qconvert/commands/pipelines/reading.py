"""`inspect`, `verify` and `dequantize` for a pipeline."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint import folder
from qconvert.checkpoint.destination import Destination
from qconvert.checkpoint.pipeline import PipelineManifest, is_pipeline, open_pipeline, require_intact_weights
from qconvert.checkpoint.publishing import Output
from qconvert.checkpoint.source import Checkpoint, PathLike, folder_name, open_checkpoint
from qconvert.commands.pipelines.components import (
    NOT_QUANTIZED,
    is_quantized,
    joined_layout,
    joined_notes,
    joined_tensors,
    kept_report,
    load_command,
    own_files,
)
from qconvert.containers.files import stream
from qconvert.errors import IntegrityError, QConvertError
from qconvert.readers.checkpoint import NotQuantizedError
from qconvert.reports.card import dequantized_card
from qconvert.reports.report import Problem, Report, VerifyReport
from qconvert.targets.runtimes import RUNTIMES
from qconvert.verification.config_differences import config_differences, problems_and_notes
from qconvert.verification.folder_differences import pipeline_differences


def inspect_pipeline(path: Path, inspect: Callable[[Path], Report]) -> Report:
    reports = {component: inspect(path / component) for component in open_pipeline(path).models}
    if not reports:
        raise QConvertError(f"No component of the pipeline {path} has weights.")
    if layout := joined_layout(reports.values()):
        for component, report in reports.items():
            if report.layout is None:
                reports[component] = replace(report, tensors=[replace(t, kept=NOT_QUANTIZED) for t in report.tensors])
    return Report(path=path, layout=layout, tensors=joined_tensors(reports), notes=list(joined_notes(reports)))


def verify_pipeline(
    path: Path, original: Path | None, verify: Callable[[Path, Path | None], VerifyReport]
) -> VerifyReport:
    if original and not is_pipeline(original):
        raise QConvertError(f"{path} is a pipeline, and {original} is not. Give two pipelines, or two components.")
    if original and original.resolve() == path.resolve():
        raise QConvertError(f"The original, {original}, is itself quantized. The order is: OUT ORIGINAL.")
    manifest, problems = None, []
    try:
        if manifest := PipelineManifest.read(path):
            problems += [Problem(*change) for change in manifest.changes(path)]
    except IntegrityError as error:
        problems.append(Problem("damaged", str(error)))

    reports: dict[str, Report] = {}
    differences = list(pipeline_differences(path, open_pipeline(original))) if original and not problems else []
    try:
        models = open_pipeline(path).models
    except (QConvertError, FileNotFoundError):
        if not problems:  # otherwise the damaged index has already been reported
            raise
        models = {}
    originals = open_pipeline(original).models if original else {}
    problems += [
        Problem("missing", f"{c} is in the original, but not in the output.") for c in originals if c not in models
    ]
    for component in models:
        directory, source = path / component, original / component if original and component in originals else None
        if original and not source:
            problems.append(Problem("extra", f"{component} is in the output, but not in the original."))
        try:
            copy = None if is_quantized(directory) else open_checkpoint(directory)
        except QConvertError as error:
            if not any(str(directory) in problem.message for problem in problems):
                raise
            problems.append(Problem("damaged", str(error)))
            continue
        if copy:
            reports[component] = kept_report(copy, NOT_QUANTIZED)
            found: list[Problem] = []
            if source:
                found += _differences(copy, unchanged_model := open_checkpoint(source), exact=bool(manifest))
                in_config = config_differences(directory, unchanged_model)
                differences += [each._replace(message=f"{component}: {each.message}") for each in in_config]
        else:
            prequantized = manifest and component not in manifest.components  # it was quantized in the source
            unchanged = prequantized or (source and source.resolve() == directory.resolve())
            reports[component] = report = verify(directory, None if unchanged else source)
            found = list(report.problems)
            if prequantized and source:
                found += _differences(open_checkpoint(directory), open_checkpoint(source), exact=True)
        problems += [replace(problem, tensor=problem.tensor and f"{component}.{problem.tensor}") for problem in found]

    layout, (changed, warnings) = joined_layout(reports.values()), problems_and_notes(differences)
    if not (layout or problems):
        raise NotQuantizedError(f"No component of {path} was quantized by qconvert, nor by another tool.")
    notes = [] if manifest else ["The pipeline has no manifest, so only its quantized components have checksums."]
    return VerifyReport(
        path=path,
        layout=layout,
        tensors=joined_tensors(reports),
        notes=[*joined_notes(reports), *notes, *warnings],
        problems=list(dict.fromkeys(problems + changed)),
        compared=original is not None,
        loading=[load_command(path, (name for files in models.values() for name in files))],
        runtimes=["diffusers"]
        if all(r.layout in (None, *RUNTIMES["diffusers"].layouts) for r in reports.values())
        else [],
    )


def _differences(copy: Checkpoint, source: Checkpoint, exact: bool) -> Iterator[Problem]:
    """Compare a copied component with its source. Unless `exact`, a change of dtype is allowed."""
    for name in sorted(source.tensors.keys() - copy.tensors.keys()):
        yield Problem("missing", f"{name} is in {source.path}, but not in the output.", name)
    for name, tensor in copy.tensors.items():
        if (other := source.tensors.get(name)) is None:
            yield Problem("extra", f"{name} is in {copy.path}, but not in the original.", name)
        elif tensor.shape != other.shape or (stream(tensor) != stream(other) if tensor.dtype == other.dtype else exact):
            yield Problem("kept", f"{name} in {copy.path} differs from the original.", name)


def dequantize_pipeline(
    path: Path, output: PathLike, overwrite: bool, dequantize: Callable[[Path, Path], Report]
) -> Report:
    require_intact_weights(path)
    pipeline = open_pipeline(path)
    inputs = pipeline.input_files()
    quantized = [component for component in pipeline.models if is_quantized(path / component)]
    if not quantized:
        raise NotQuantizedError(f"No component of {path} was quantized by qconvert, nor by another tool.")
    reports = {c: kept_report(open_checkpoint(path / c), NOT_QUANTIZED) for c in pipeline.models if c not in quantized}
    copied = [*pipeline.side_files, *(name for component in reports for name in own_files(pipeline, component)[0])]
    written = [f"{c}/{name}" for c in quantized for n in pipeline.models[c] for name in (n, folder.as_safetensors(n))]

    destination = Destination.choose(output, f"{folder_name(path)}.dequantized", is_folder=True)
    nbytes = sum((path / name).stat().st_size for name in copied)  # each component checks the free space for itself
    with Output(destination, inputs, [*written, *copied], nbytes, overwrite).staged() as staging:
        for name in copied:
            if name == folder.CARD and (card := dequantized_card(path / name)):
                staging.write(Path(name), card)
            else:
                staging.copy_file(path / name, Path(name))
        reports |= {c: dequantize(path / c, staging.path(Path(c))) for c in quantized}
    return Report(path=destination.path, layout=None, tensors=joined_tensors(reports), notes=[*joined_notes(reports)])
