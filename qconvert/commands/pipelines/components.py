"""Helpers for a pipeline's components, and for merging their reports."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint import folder
from qconvert.checkpoint.pipeline import Pipeline
from qconvert.checkpoint.source import Checkpoint
from qconvert.models.roles import ModelInfo, rule_for
from qconvert.readers.checkpoint import NotQuantizedError, open_quantized
from qconvert.reports.report import Report, TensorReport

NOT_QUANTIZED = "component that is not quantized"


def is_quantized(component: Path) -> bool:
    try:
        open_quantized(component)
    except NotQuantizedError:
        return False
    return True


def own_files(pipeline: Pipeline, component: str) -> tuple[list[str], list[str]]:
    """The files that make up an unchanged copy of a component, and the redundant copies of its weights."""
    names = pipeline.models[component]
    entry = folder.entry_file(names, pipeline.path / component)
    shards = folder.weight_map(pipeline.path / component / entry).values() if folder.is_index(entry) else ()
    _, redundant = folder.split_others(names, [entry, *shards])
    kept = [name for name in names if name not in redundant and not folder.is_hidden(name)]
    return [f"{component}/{name}" for name in kept], [f"{component}/{name}" for name in redundant]


def kept_report(source: Checkpoint, why: str) -> Report:
    """A report that lists every tensor as kept."""
    model = ModelInfo(source.tensors, source.config)
    tensors = [TensorReport(t, rule_for(t, model).role, t.nbytes, kept=why) for t in source.tensors.values()]
    return Report(path=source.path, layout=None, tensors=tensors)


def load_command(path: Path, files: Iterable[str]) -> str:
    """The Python call that loads a pipeline. Files such as `model.fp16.safetensors` need the `variant` argument."""
    variants = (re.search(r"model\.(\w+)(-\d+-of-\d+)?\.(safetensors|bin)$", name) for name in files)
    variant = next((f", variant={match[1]!r}" for match in variants if match), "")
    return f"qconvert.from_pretrained({str(path)!r}{variant})"


def joined_tensors(reports: Mapping[str, Report]) -> list[TensorReport]:
    """All tensors, each prefixed with its component's name, as in `--skip` and `--set` patterns."""
    return [
        replace(tensor, source=replace(tensor.source, name=f"{component}.{tensor.name}"))
        for component, report in reports.items()
        for tensor in report.tensors
    ]


def joined_notes(reports: Mapping[str, Report]) -> Iterator[str]:
    by_note: dict[str, list[str]] = {}
    for component, report in reports.items():
        for note in report.notes:
            by_note.setdefault(note, []).append(component)
    return (f"{', '.join(components)}: {note}" for note, components in by_note.items())


def joined_layout(reports: Iterable[Report]) -> str | None:
    return " and ".join(dict.fromkeys(report.layout for report in reports if report.layout)) or None
