"""A diffusers pipeline: a folder of models, each a checkpoint of its own."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from qconvert.checkpoint import folder
from qconvert.checkpoint.inputs import InputFiles
from qconvert.checkpoint.manifest import FOLDER_MANIFEST, FORMAT_VERSION, KEY, require_known_version
from qconvert.containers.files import contained, json_bytes, read_json, stream, whole_file
from qconvert.errors import IntegrityError, QConvertError
from qconvert.fields import validate
from qconvert.version import __version__


@dataclass(frozen=True)
class Pipeline:
    path: Path
    models: Mapping[str, Sequence[str]]
    """The components that have weights, each with the files of its folder."""
    side_files: Sequence[str]
    """Outside those folders: the index, tokenizers, the scheduler and the like."""
    old_weights: Sequence[str]
    absent: Sequence[str]
    """Components that the index names, and that have no folder."""

    @property
    def files(self) -> list[Path]:
        names = [*self.side_files, *(f"{c}/{name}" for c, files in self.models.items() for name in files)]
        return [self.path / name for name in names]

    def input_files(self) -> InputFiles:
        return InputFiles.of([self.path, *(self.path / component for component in self.models)], (), self.files)


def is_pipeline(path: Path) -> bool:
    return (path / folder.PIPELINE_INDEX).is_file()


def was_pipeline(path: Path) -> bool:
    """Also true of a converted one that has lost its index: it has manifests on two levels, and no weights on top."""
    nested = (path / FOLDER_MANIFEST).is_file() and any(path.glob(f"*/{FOLDER_MANIFEST}"))
    return is_pipeline(path) or (nested and not any(path.glob(f"*{folder.SUFFIX}")))


def open_pipeline(path: Path) -> Pipeline:
    components = component_names(path / folder.PIPELINE_INDEX)
    names = [name for name in folder.list_files(path) if name.partition("/")[0] not in components]
    for component in (name for name in components if (path / name).is_dir()):  # also those that qconvert wrote
        names += [f"{component}/{name}" for name in folder.list_files(path / component)]
    return Pipeline(
        path, *classify_files(names, components), [name for name in components if not (path / name).is_dir()]
    )


def component_names(index: Path) -> list[str]:
    """An index gives each component as [library, class], and one that is absent as [null, null]."""
    entries = read_json(index).items()
    names = [name for name, entry in entries if isinstance(entry, list) and [*map(type, entry)] == [str, str]]
    for name in names:
        if "/" in contained(name, index):
            raise QConvertError(f"{index} names '{name}', which is no folder of the pipeline.")
    return [name for name in names if not name.startswith("_")]


def classify_files(
    names: Collection[str], components: Collection[str]
) -> tuple[dict[str, list[str]], list[str], list[str]]:
    """Models, side files and old weights, among which are any outside the components, such as a single-file copy."""
    inside = {c: [name.partition("/")[2] for name in names if name.startswith(f"{c}/")] for c in components}
    models = {c: files for c, files in inside.items() if "config.json" in files or folder.entry_candidates(files)}
    # A tokenizer's folder may hold a copy of its model's config.
    models = {c: files for c, files in models.items() if "tokenizer" not in c and "processor" not in c}
    outputs = {name.partition("/")[0] for name in names if name.endswith(f"/{folder.PIPELINE_INDEX}")}
    others = [name for name in names if name.partition("/")[0] not in {*models, *outputs}]
    carried, old = folder.split_others(others, ())
    stray = [name for name in carried if folder.holds_tensors(name) and name.partition("/")[0] not in components]
    return models, [name for name in carried if name not in stray], sorted([*old, *stray])


@dataclass(frozen=True)
class PipelineManifest:
    """Ties a converted pipeline together. Each quantized component has a manifest of its own."""

    components: Sequence[str]
    """Those that were quantized."""
    shards: Sequence[str]
    """Their weights files, which check themselves."""
    side_files: Mapping[str, str]
    """The checksum of every other file."""

    def to_bytes(self) -> bytes:
        about = {"format": KEY, "producer": f"qconvert {__version__}", "format_version": FORMAT_VERSION}
        files = {"shards": sorted(self.shards), "side_files": dict(sorted(self.side_files.items()))}
        return json_bytes(about | {"components": sorted(self.components)} | files)

    @classmethod
    def read(cls, path: Path) -> "PipelineManifest | None":
        if not (file := path / FOLDER_MANIFEST).exists():
            return None
        try:
            try:
                document = read_json(file)
            except QConvertError as error:
                raise ValueError("it is not a JSON object") from error
            require_known_version(document, file)
            manifest = validate(document, cls)
            for name in (*manifest.components, *manifest.shards, *manifest.side_files):
                contained(name, file)
            return manifest
        except ValueError as error:
            raise IntegrityError(
                f"The manifest {file} is damaged: {error}. The pipeline loads without it, once it is removed."
            ) from None

    def changes(self, path: Path, weights_only: bool = False) -> Iterator[tuple[str, str]]:
        """What has become of the files since the conversion: the kind of each problem, and its message."""
        for name in self.shards:
            if not (path / name).is_file():
                yield "missing", f"The weights file {path / name} is missing."
        for name, checksum in self.side_files.items():
            if weights_only and not folder.holds_tensors(name):
                continue
            if not (file := path / name).is_file():
                yield "missing", f"{file} is missing."
            elif stream(whole_file(file)) != checksum:
                yield "checksum", f"{file} has changed since the conversion."
        listed = {*self.shards, *self.side_files}
        for place in () if weights_only else sorted({name.partition("/")[0] for name in listed} - {*self.components}):
            for file in sorted((path / place).glob("[!.]*")):
                if folder.holds_tensors(file.name) and f"{place}/{file.name}" not in listed:
                    yield "extra", f"{file} was added after the conversion, and a loader might prefer it."


def require_intact_weights(path: Path) -> None:
    """Copied components have no checksums but those in the pipeline's manifest."""
    if manifest := PipelineManifest.read(path):
        for _, message in manifest.changes(path, weights_only=True):
            raise IntegrityError(f"{message} If you changed it on purpose, remove {path / FOLDER_MANIFEST}.")
