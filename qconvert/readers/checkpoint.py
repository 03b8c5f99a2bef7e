"""A quantized checkpoint, opened from its headers and, if it is ours, checked against its manifest. Free of torch."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.checkpoint import folder
from qconvert.checkpoint.entry import KEPT_PART, ManifestEntry, Part
from qconvert.checkpoint.inputs import InputFiles
from qconvert.checkpoint.manifest import (
    CHECKSUM_KEY,
    FOLDER_MANIFEST,
    KEY,
    Manifest,
    manifest_beside,
    require_known_version,
)
from qconvert.checkpoint.pipeline import is_pipeline, open_pipeline
from qconvert.checkpoint.source import CONFIG, Checkpoint, PathLike, locate, open_checkpoint
from qconvert.containers.files import read_json, safe_relative_path, stream, whole_file
from qconvert.containers.safetensors import Header, TensorLocation, TensorSpec, is_pickle, read_header
from qconvert.errors import IntegrityError, QConvertError
from qconvert.fields import Json, get_field
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.layouts.third_party import Importer
from qconvert.models.roles import ModelInfo, rule_for
from qconvert.readers.detection import THIRD_PARTY_CONFIG_FILES, detect_third_party
from qconvert.reports.report import Problem, TensorReport
from qconvert.schemes.error_bounds import ErrorMetrics
from qconvert.targets import TARGETS, Target, adapter

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

_MEASURED = "error", "output_error", "fallback"
"""What a manifest adds to the record in a header."""


class NotQuantizedError(QConvertError):
    """The checkpoint may be sound, but it is not quantized."""


@dataclass
class QuantizedCheckpoint:
    path: Path
    layout: Target | Importer = TARGETS["native"]
    third_party: Checkpoint | None = None
    """If another tool wrote it: the ordinary checkpoint that it stands for."""
    encoded: dict[str, QuantizedTensor] = field(default_factory=dict)
    """The quantized tensors of `third_party`."""
    manifest_json: Json | None = None
    headers: list[Header] = field(default_factory=list)
    adapter: Header | None = None
    """The LoRA adapter that holds the low-rank pairs, where the layout does not."""
    entries: dict[str, ManifestEntry] = field(default_factory=dict)
    """Those whose parts are all there."""
    parts: dict[str, dict[str, TensorLocation]] = field(default_factory=dict)
    vectors: dict[str, bytes] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    """What is wrong with the structure. Checksums are checked as the data is read."""

    @property
    def shard_names(self) -> list[str]:
        """Within the folder; nothing for a lone file."""
        if self.third_party:
            return list(self.third_party.shard_names())
        return [header.file.relative_to(self.path).as_posix() for header in self.headers if self.path.is_dir()]

    @property
    def own_files(self) -> list[str]:
        """The folder's other files that make sense only beside the quantized weights."""
        if isinstance(self.layout, Importer):
            return list(THIRD_PARTY_CONFIG_FILES)
        return [self.layout.adapter_path(name) for name in (adapter.WEIGHTS, adapter.CONFIG) if self.adapter]

    def input_files(self, side_files: Iterable[str]) -> InputFiles:
        """Its weights files, its config, and these other files of its folder."""
        names = [*side_files, CONFIG] if self.path.is_dir() else []
        return InputFiles.of([self.path], filter(None, [*self.headers, self.adapter]), (self.path / n for n in names))

    def weight(self, entry: ManifestEntry, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        if isinstance(self.layout, Importer):
            return self.encoded[entry.name].weight(parts, kernels)
        assert entry.qspec is not None
        return self.layout.codec.read_with_low_rank(entry.qspec, parts, kernels)

    def side_file_problems(self) -> Iterator[Problem]:
        """What has become of the folder's other files since the conversion. Loading does not depend on them."""
        if not self.manifest_json or not self.manifest_json["shards"]:
            return
        for name, checksum in self.manifest_json["side_files"].items():
            if not (file := self.path / name).is_file():
                yield Problem("missing", f"{file} is missing.")
            elif stream(whole_file(file)) != checksum:
                yield Problem("checksum", f"{file} has changed since the conversion.")
        _, old = folder.split_others(
            folder.list_files(self.path), [*self.manifest_json["shards"], *self.manifest_json["side_files"]]
        )
        for name in old:
            if name.endswith((folder.SUFFIX, folder.INDEX_SUFFIX)) and "/" not in name:
                yield Problem("extra", f"{self.path / name} is not of this conversion, and a loader may prefer it.")

    def require_intact(self) -> None:
        if self.problems:
            more = f" `qconvert verify` lists {len(self.problems) - 1} more." if self.problems[1:] else ""
            raise IntegrityError(self.problems[0].message + more)

    def checksum_problem(self, entry: ManifestEntry, key: str, found: str) -> Problem | None:
        if self.third_party or found == entry.parts[key].checksum:
            return None
        part = self.parts[entry.name][key]
        return Problem("checksum", f"{part.name} in {part.file} fails its checksum: the file is damaged.", entry.name)

    def tensor_report(self, entry: ManifestEntry, error: ErrorMetrics | None) -> TensorReport:
        scheme = self.encoded[entry.name].scheme_name if entry.name in self.encoded else None
        output_error = None
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            output_error = (
                float(self.manifest_json["tensors"][entry.name]["output_error"]) if self.manifest_json else None
            )
        return TensorReport.of(entry, list(self.parts[entry.name].values()), error, scheme, output_error)

    def recorded_error(self, name: str) -> ErrorMetrics | None:
        """What the manifest says was measured. For display only."""
        with suppress(KeyError, TypeError, ValueError, ArithmeticError):
            error = ErrorMetrics.from_json(self.manifest_json["tensors"][name]["error"]) if self.manifest_json else None
            if error and all(0 <= value < math.inf for value in vars(error).values()) and error.to_json():
                return error  # `to_json` has shown that the figures which follow from these can be worked out
        return None


def open_quantized(where: PathLike) -> QuantizedCheckpoint:
    path = locate(where)
    if path.name == FOLDER_MANIFEST:
        path = path.parent
    if is_pipeline(path):
        parts = ", ".join(open_pipeline(path).models)
        raise QConvertError(f"{path} is a pipeline of several models. Give one of its folders: {parts}.")
    converted = QuantizedCheckpoint(path)
    if path.is_dir() and (path / FOLDER_MANIFEST).exists():
        manifest_json = _read_manifest(path / FOLDER_MANIFEST, converted)
        files = [path / name for name in manifest_json["shards"]] if manifest_json and manifest_json["shards"] else []
    else:
        manifest_json, files = None, []
    known_to_be_ours = bool(manifest_json or converted.problems)

    if not files:
        files = [_first_weights_file(path) if path.is_dir() else path]
        if not known_to_be_ours and is_pickle(files[0]):
            return _third_party(open_checkpoint(path))
        if not known_to_be_ours and manifest_beside(files[0]).exists():
            manifest_json = _read_manifest(manifest_beside(files[0]), converted)
            known_to_be_ours = True
        if not known_to_be_ours and {KEY, CHECKSUM_KEY}.isdisjoint(read_header(files[0]).metadata):
            return _third_party(open_checkpoint(path))
        with suppress(QConvertError):  # met again, and reported, below
            shards = (manifest := Manifest.from_header(read_header(files[0]))).shards
            if len(shards) > 1 or manifest.adapter:
                converted.path = files[0].parent
                files = [converted.path / name for name in shards]
                if not manifest_json and not converted.problems and (converted.path / FOLDER_MANIFEST).exists():
                    return open_quantized(converted.path)

    if manifest_json and not manifest_json["shards"]:  # a lone file, perhaps found in the folder that was given
        converted.path = files[0]
    converted.manifest_json = manifest_json
    conversion = manifest_json["id"] if manifest_json else None
    for index, file in enumerate(files):
        if opened := _open_shard(file, converted):
            header, manifest = opened
            conversion = conversion or manifest.id
            if manifest.id != conversion or any(entry.shard != index for entry in manifest.entries):
                other = "the manifest" if manifest_json else "the other shards"
                converted.problems.append(Problem("damaged", f"{file} does not belong with {other}."))
                continue
            converted.headers.append(header)
            converted.vectors.update(manifest.folds)
            if manifest.adapter and not converted.headers[1:]:
                converted.problems += _open_adapter(file.parent / manifest.adapter, manifest, converted)
            converted.problems += _take_records(header, manifest, converted)
    if converted.adapter and not converted.problems:
        claimed = {part.name for parts in converted.parts.values() for part in parts.values()}
        for name in sorted(converted.adapter.tensors.keys() - claimed):
            message = f"{converted.adapter.file} holds {name}, which the conversion did not write."
            converted.problems.append(Problem("extra", message, name))
    if manifest_json and not converted.problems:
        converted.problems += _disagreements(manifest_json, converted)
    return converted


def _third_party(stored: Checkpoint) -> QuantizedCheckpoint:
    if (found := detect_third_party(stored)) is None:
        raise NotQuantizedError(f"{stored.path} was not quantized by qconvert, nor by another tool.")
    importer, ordinary = found
    converted = QuantizedCheckpoint(stored.path, importer, ordinary, headers=list(stored.shards))
    model = ModelInfo(ordinary.tensors, ordinary.config)
    for index, header in enumerate(ordinary.shards):
        for name, tensor in header.tensors.items():
            parts = dict(tensor.parts) if isinstance(tensor, QuantizedTensor) else {KEPT_PART: tensor}
            spec, named = (
                TensorSpec(name, tensor.dtype, tensor.shape),
                {key: Part(part.name) for key, part in parts.items()},
            )
            rule = rule_for(tensor, model)
            entry = ManifestEntry(spec, index, rule.role, named, kept=rule.kept or "not quantized")
            if isinstance(tensor, QuantizedTensor):
                entry = replace(entry, qspec=tensor.qspec, kept=None, view=tensor.view)
                converted.encoded[name] = tensor
            converted.entries[name], converted.parts[name] = entry, parts
    return converted


def _first_weights_file(path: Path) -> Path:
    names = folder.list_files(path)
    if first := next((name for name in names if re.search(r"^[^/]*-0*1-of-\d+\.safetensors$", name)), None):
        return path / first
    item = folder.entry_file(names, path)
    if not folder.is_index(item):
        return path / item
    shards = sorted(set(folder.weight_map(path / item).values()))
    return path / next((name for name in shards if name in names), shards[0])


def _read_manifest(file: Path, converted: QuantizedCheckpoint) -> Json | None:
    try:
        try:
            manifest_json = read_json(file)
        except QConvertError as error:
            raise ValueError("it is not a JSON object") from error
        require_known_version(manifest_json, file)
        for name in (*get_field(manifest_json, "shards", list[str]), *get_field(manifest_json, "side_files", dict)):
            safe_relative_path(name, file)
        for key, kind in (("id", str), ("tensors", dict), ("schemes", dict)):
            get_field(manifest_json, key, kind)
    except ValueError as error:
        message = f"The manifest {file} is damaged: {error}. The weights load without it, once it is removed."
        converted.problems.append(Problem("damaged", message))
        return None
    return manifest_json


def _open_shard(file: Path, converted: QuantizedCheckpoint) -> tuple[Header, Manifest] | None:
    if not file.is_file():
        converted.problems.append(Problem("missing", f"The weights file {file} is missing."))
        return None
    try:
        header = read_header(file)
    except QConvertError as error:
        converted.problems.append(Problem("damaged", str(error)))
        return None
    try:
        manifest = Manifest.from_header(header)
    except IntegrityError as error:
        converted.problems.append(Problem("damaged", str(error)))
        return None
    if manifest.layout not in TARGETS:
        raise QConvertError(f"{file} has the layout '{manifest.layout}', which is unknown here. Upgrade qconvert.")
    converted.layout = TARGETS[manifest.layout]
    return header, manifest


def _open_adapter(file: Path, manifest: Manifest, converted: QuantizedCheckpoint) -> Iterator[Problem]:
    if not file.is_file():
        yield Problem("missing", f"The adapter {file} is missing.")
        return
    try:
        header = read_header(file)
    except QConvertError as error:
        yield Problem("damaged", str(error))
        return
    if header.metadata != manifest.adapter_metadata():
        yield Problem("damaged", f"{file} does not belong with the weights.")
    else:
        converted.adapter = header


def _take_records(header: Header, manifest: Manifest, converted: QuantizedCheckpoint) -> Iterator[Problem]:
    """Match the file's tensors to its records, and keep the records that are whole."""
    unclaimed, layout = dict(header.tensors), TARGETS[manifest.layout]
    for entry in manifest.entries:
        specs, found = layout.stored_specs(entry) if layout.accepts(entry) else {}, {}
        named = {key: part.name for key, part in entry.parts.items()}
        if not specs or named != {key: spec.name for key, spec in specs.items()}:
            yield Problem("damaged", f"{header.file} describes {entry.name} wrongly.", entry.name)
            continue
        in_adapter = layout.adapter_specs(entry)
        for key, spec in specs.items():
            if (home := converted.adapter if key in in_adapter else header) is None:
                continue  # named already
            unclaimed.pop(spec.name, None)
            if (part := home.tensors.get(spec.name)) is None:
                yield Problem("missing", f"{spec.name} is missing from {home.file}.", entry.name)
            elif (part.dtype, part.shape) != (spec.dtype, spec.shape):
                have, want = (f"{s.dtype} {list(s.shape)}" for s in (part, spec))
                yield Problem("damaged", f"{spec.name} in {home.file} is {have}, and should be {want}.", entry.name)
            else:
                found[key] = part
        if len(found) == len(specs):
            converted.entries[entry.name], converted.parts[entry.name] = entry, found
    for name in unclaimed:
        yield Problem("extra", f"{header.file} holds {name}, which the conversion did not write.", name)


def _disagreements(manifest_json: Json, converted: QuantizedCheckpoint) -> Iterator[Problem]:
    listed = manifest_json["tensors"]
    for name in sorted(listed.keys() - converted.entries.keys()):
        yield Problem("missing", f"{name} is in the manifest, but not in the weights.", name)
    for name, entry in converted.entries.items():
        item = listed.get(name)
        if item is None:
            yield Problem("extra", f"{name} is in the weights, but not in the manifest.", name)
        elif not isinstance(item, dict) or {k: v for k, v in item.items() if k not in _MEASURED} != entry.to_json():
            yield Problem("damaged", f"The manifest and the weights file disagree about {name}.", name)
    schemes = {r.qspec.scheme.name: r.qspec.scheme for r in converted.entries.values() if r.qspec}
    expected = {name: scheme.to_json() for name, scheme in schemes.items()}
    if (manifest_json["schemes"], manifest_json.get("layout")) != (expected, converted.layout.name):
        yield Problem("damaged", "The manifest and the weights files disagree about schemes or layout.")
