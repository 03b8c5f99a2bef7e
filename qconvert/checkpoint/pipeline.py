"""Diffusers pipelines: folders in which each model is a separate checkpoint."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from qconvert.checkpoint import folder
from qconvert.checkpoint.inputs import InputFiles
from qconvert.checkpoint.manifest import FOLDER_MANIFEST, KEY, read_manifest_json
from qconvert.containers.files import json_bytes, read_json, safe_relative_path, stream, whole_file
from qconvert.errors import IntegrityError, QConvertError
from qconvert.fields import validate
from qconvert.version import __version__


@dataclass(frozen=True)
class Pipeline:
    path: Path
    models: Mapping[str, Sequence[str]]
    """The components that have weights, each with the files of its folder."""
    side_files: Sequence[str]
    """The files outside the models' folders, such as the index, tokenizers and the scheduler."""
    redundant_weights: Sequence[str]
    absent: Sequence[str]
    """Components that the index lists but that have no folder."""

    @property
    def files(self) -> list[Path]:
        names = [*self.side_files, *(f"{c}/{name}" for c, files in self.models.items() for name in files)]
        return [self.path / name for name in names]

    def input_files(self) -> InputFiles:
        return InputFiles.of([self.path, *(self.path / component for component in self.models)], (), self.files)


def is_pipeline(path: Path) -> bool:
    return (path / folder.PIPELINE_INDEX).is_file()


def was_pipeline(path: Path) -> bool:
    """Like `is_pipeline`, but also recognizes a quantized pipeline that has lost its index, by its nested manifests."""
    nested = (path / FOLDER_MANIFEST).is_file() and any(path.glob(f"*/{FOLDER_MANIFEST}"))
    return is_pipeline(path) or (nested and not any(path.glob(f"*{folder.SUFFIX}")))


def open_pipeline(path: Path) -> Pipeline:
    components = component_names(path / folder.PIPELINE_INDEX)
    names = [name for name in folder.list_files(path) if name.partition("/")[0] not in components]
    for component in (name for name in components if (path / name).is_dir()):  # including folders that qconvert wrote
        names += [f"{component}/{name}" for name in folder.list_files(path / component)]
    absent = [name for name in components if not (path / name).is_dir()]
    return Pipeline(path, *classify_files(names, components), absent)


def component_names(index: Path) -> list[str]:
    """The components in a model_index.json, which lists each as [library, class], or as [null, null] if unused."""
    entries = read_json(index).items()
    names = [name for name, entry in entries if isinstance(entry, list) and [*map(type, entry)] == [str, str]]
    for name in names:
        if "/" in safe_relative_path(name, index):
            raise QConvertError(f"{index} names '{name}', which is not a folder of the pipeline.")
    return [name for name in names if not name.startswith("_")]


def classify_files(
    names: Collection[str], components: Collection[str]
) -> tuple[dict[str, list[str]], list[str], list[str]]:
    """Return each model's files, the side files, and redundant weights, such as a single-file copy of the pipeline."""
    inside = {c: [name.partition("/")[2] for name in names if name.startswith(f"{c}/")] for c in components}
    models = {c: files for c, files in inside.items() if "config.json" in files or folder.entry_candidates(files)}
    # A tokenizer's folder may hold a copy of its model's config.
    models = {c: files for c, files in models.items() if "tokenizer" not in c and "processor" not in c}
    outputs = {name.partition("/")[0] for name in names if name.endswith(f"/{folder.PIPELINE_INDEX}")}
    others = [name for name in names if name.partition("/")[0] not in {*models, *outputs}]
    carried, redundant = folder.split_others(others, ())
    loose_weights = [
        name for name in carried if folder.holds_tensors(name) and name.partition("/")[0] not in components
    ]
    return models, [name for name in carried if name not in loose_weights], sorted([*redundant, *loose_weights])


@dataclass(frozen=True)
class PipelineManifest:
    """The top-level manifest of a quantized pipeline. Each quantized component also has its own."""

    components: Sequence[str]
    """The quantized components."""
    shards: Sequence[str]
    """Their weights files, which contain their own checksums."""
    side_files: Mapping[str, str]
    """The checksum of every other file."""

    def to_bytes(self) -> bytes:
        about = {"format": KEY, "producer": f"qconvert {__version__}", "format_version": 1}
        files = {"shards": sorted(self.shards), "side_files": dict(sorted(self.side_files.items()))}
        return json_bytes(about | {"components": sorted(self.components)} | files)

    @classmethod
    def read(cls, path: Path) -> "PipelineManifest | None":
        if not (file := path / FOLDER_MANIFEST).exists():
            return None
        try:
            manifest = validate(read_manifest_json(file), cls)
            for name in (*manifest.components, *manifest.shards, *manifest.side_files):
                safe_relative_path(name, file)
            return manifest
        except ValueError as error:
            raise IntegrityError(
                f"The manifest {file} is damaged: {error}. Remove it to load the pipeline without it."
            ) from None

    def changes(self, path: Path, weights_only: bool = False) -> Iterator[tuple[str, str]]:
        """Yield the problem kind and a message for each file that has changed since the conversion."""
        for name in self.shards:
            if not (path / name).is_file():
                yield "missing", f"The weights file {path / name} is missing."
        for name, checksum in self.side_files.items():
            if name == folder.CARD or (weights_only and not folder.holds_tensors(name)):
                continue
            if not (file := path / name).is_file():
                yield "missing", f"{file} is missing."
            elif stream(whole_file(file)) != checksum:
                yield "checksum", f"{file} has changed since the conversion."
        listed = {*self.shards, *self.side_files}
        for directory in (
            () if weights_only else sorted({name.partition("/")[0] for name in listed} - {*self.components})
        ):
            for file in sorted((path / directory).glob("[!.]*")):
                if folder.holds_tensors(file.name) and f"{directory}/{file.name}" not in listed:
                    yield "extra", f"{file} was added after the conversion, and a loader might prefer it."


def require_intact_weights(path: Path) -> None:
    """Check the components that were copied unquantized, whose only checksums are in the pipeline's manifest."""
    if manifest := PipelineManifest.read(path):
        for _, message in manifest.changes(path, weights_only=True):
            raise IntegrityError(f"{message} If you changed it on purpose, remove {path / FOLDER_MANIFEST}.")
