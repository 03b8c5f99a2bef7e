"""A quantized checkpoint, opened from its headers and, if it is ours, checked against its manifest. Free of torch."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert import fields
from qconvert.checkpoint import folder
from qconvert.checkpoint.entry import KEPT_PART, Part, Record
from qconvert.checkpoint.inputs import InputFiles
from qconvert.checkpoint.manifest import (
    CHECKSUM_KEY,
    FOLDER_MANIFEST,
    KEY,
    Description,
    manifest_beside,
    require_known_version,
)
from qconvert.checkpoint.pipeline import is_pipeline, open_pipeline
from qconvert.checkpoint.source import CONFIG, Checkpoint, PathLike, locate, open_checkpoint
from qconvert.containers.files import contained, read_json, stream, whole_file
from qconvert.containers.safetensors import Header, Placed, Spec, is_pickle, read_header
from qconvert.errors import IntegrityError, QConvertError
from qconvert.fields import Json
from qconvert.layouts import LAYOUTS, Layout, adapter
from qconvert.layouts.quantized_tensor import Encoded
from qconvert.layouts.third_party import Tool
from qconvert.models.roles import Model, rule_for
from qconvert.planning.plan import adapter_specs, stored_specs
from qconvert.readers.detection import TOOLS_FILES, adopted
from qconvert.reports.report import Problem, TensorReport
from qconvert.schemes.error_bounds import Error

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

_MEASURED = "error", "output_error", "fallback"
"""What a manifest adds to the record in a header."""


class NotConvertedError(QConvertError):
    """The checkpoint may be sound, but it is not quantized."""


@dataclass
class Converted:
    path: Path
    layout: Layout | Tool = LAYOUTS["native"]
    foreign: Checkpoint | None = None
    """If another tool wrote it: the ordinary checkpoint that it stands for."""
    encoded: dict[str, Encoded] = field(default_factory=dict)
    """The quantized tensors of `foreign`."""
    manifest: Json | None = None
    headers: list[Header] = field(default_factory=list)
    adapter: Header | None = None
    """The LoRA adapter that holds the low-rank pairs, where the layout does not."""
    records: dict[str, Record] = field(default_factory=dict)
    """Those whose parts are all there."""
    parts: dict[str, dict[str, Placed]] = field(default_factory=dict)
    vectors: dict[str, bytes] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    """What is wrong with the structure. Checksums are checked as the data is read."""

    @property
    def shard_names(self) -> list[str]:
        """Within the folder; nothing for a lone file."""
        if self.foreign:
            return list(self.foreign.shard_names())
        return [header.file.relative_to(self.path).as_posix() for header in self.headers if self.path.is_dir()]

    @property
    def own_files(self) -> list[str]:
        """The folder's other files that make sense only beside the quantized weights."""
        if isinstance(self.layout, Tool):
            return list(TOOLS_FILES)
        return [adapter.place(self.layout, name) for name in (adapter.WEIGHTS, adapter.CONFIG) if self.adapter]

    def input_files(self, side_files: Iterable[str]) -> InputFiles:
        """Its weights files, its config, and these other files of its folder."""
        names = [*side_files, CONFIG] if self.path.is_dir() else []
        return InputFiles.of([self.path], filter(None, [*self.headers, self.adapter]), (self.path / n for n in names))

    def weight(self, record: Record, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        if isinstance(self.layout, Tool):
            return self.encoded[record.name].weight(parts, kernels)
        assert record.form is not None
        return self.layout.read_corrected(record.form, parts, kernels)

    def side_file_problems(self) -> Iterator[Problem]:
        """What has become of the folder's other files since the conversion. Loading does not depend on them."""
        if not self.manifest or not self.manifest["shards"]:
            return
        for name, checksum in self.manifest["side_files"].items():
            if not (file := self.path / name).is_file():
                yield Problem("missing", f"{file} is missing.")
            elif stream(whole_file(file)) != checksum:
                yield Problem("checksum", f"{file} has changed since the conversion.")
        _, old = folder.split_others(
            folder.list_files(self.path), [*self.manifest["shards"], *self.manifest["side_files"]]
        )
        for name in old:
            if name.endswith((folder.SUFFIX, folder.INDEX_SUFFIX)) and "/" not in name:
                yield Problem("extra", f"{self.path / name} is not of this conversion, and a loader may prefer it.")

    def require_sound(self) -> None:
        if self.problems:
            more = f" `qconvert verify` lists {len(self.problems) - 1} more." if self.problems[1:] else ""
            raise IntegrityError(self.problems[0].message + more)

    def checksum_problem(self, record: Record, key: str, found: str) -> Problem | None:
        if self.foreign or found == record.parts[key].checksum:
            return None
        part = self.parts[record.name][key]
        return Problem("checksum", f"{part.name} in {part.file} fails its checksum: the file is damaged.", record.name)

    def tensor_report(self, record: Record, error: Error | None) -> TensorReport:
        scheme = self.encoded[record.name].scheme_name if record.name in self.encoded else None
        output_error = None
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            output_error = float(self.manifest["tensors"][record.name]["output_error"]) if self.manifest else None
        return TensorReport.of(record, list(self.parts[record.name].values()), error, scheme, output_error)

    def recorded_error(self, name: str) -> Error | None:
        """What the manifest says was measured. For display only."""
        with suppress(KeyError, TypeError, ValueError, ArithmeticError):
            error = Error.from_json(self.manifest["tensors"][name]["error"]) if self.manifest else None
            if error and all(0 <= value < math.inf for value in vars(error).values()) and error.to_json():
                return error  # `to_json` has shown that the figures which follow from these can be worked out
        return None


def open_converted(where: PathLike) -> Converted:
    path = locate(where)
    if path.name == FOLDER_MANIFEST:
        path = path.parent
    if is_pipeline(path):
        parts = ", ".join(open_pipeline(path).models)
        raise QConvertError(f"{path} is a pipeline of several models. Give one of its folders: {parts}.")
    converted = Converted(path)
    if path.is_dir() and (path / FOLDER_MANIFEST).exists():
        manifest = _read_manifest(path / FOLDER_MANIFEST, converted)
        files = [path / name for name in manifest["shards"]] if manifest and manifest["shards"] else []
    else:
        manifest, files = None, []
    known_to_be_ours = bool(manifest or converted.problems)

    if not files:
        files = [_first_weights_file(path) if path.is_dir() else path]
        if not known_to_be_ours and is_pickle(files[0]):
            return _foreign(open_checkpoint(path))
        if not known_to_be_ours and manifest_beside(files[0]).exists():
            manifest = _read_manifest(manifest_beside(files[0]), converted)
            known_to_be_ours = True
        if not known_to_be_ours and {KEY, CHECKSUM_KEY}.isdisjoint(read_header(files[0]).metadata):
            return _foreign(open_checkpoint(path))
        with suppress(QConvertError):  # met again, and reported, below
            shards = (description := Description.from_header(read_header(files[0]))).shards
            if len(shards) > 1 or description.adapter:
                converted.path = files[0].parent
                files = [converted.path / name for name in shards]
                if not manifest and not converted.problems and (converted.path / FOLDER_MANIFEST).exists():
                    return open_converted(converted.path)

    if manifest and not manifest["shards"]:  # a lone file, perhaps found in the folder that was given
        converted.path = files[0]
    converted.manifest = manifest
    conversion = manifest["id"] if manifest else None
    for index, file in enumerate(files):
        if opened := _open_shard(file, converted):
            header, description = opened
            conversion = conversion or description.id
            if description.id != conversion or any(record.shard != index for record in description.records):
                other = "the manifest" if manifest else "the other shards"
                converted.problems.append(Problem("damaged", f"{file} does not belong with {other}."))
                continue
            converted.headers.append(header)
            converted.vectors.update(description.folds)
            if description.adapter and not converted.headers[1:]:
                converted.problems += _open_adapter(file.parent / description.adapter, description, converted)
            converted.problems += _take_records(header, description, converted)
    if converted.adapter and not converted.problems:
        claimed = {part.name for parts in converted.parts.values() for part in parts.values()}
        for name in sorted(converted.adapter.tensors.keys() - claimed):
            message = f"{converted.adapter.file} holds {name}, which the conversion did not write."
            converted.problems.append(Problem("extra", message, name))
    if manifest and not converted.problems:
        converted.problems += _disagreements(manifest, converted)
    return converted


def _foreign(stored: Checkpoint) -> Converted:
    if (found := adopted(stored)) is None:
        raise NotConvertedError(f"{stored.path} was not quantized by qconvert, nor by another tool.")
    tool, ordinary = found
    converted = Converted(stored.path, tool, ordinary, headers=list(stored.shards))
    model = Model(ordinary.tensors, ordinary.config)
    for index, header in enumerate(ordinary.shards):
        for name, tensor in header.tensors.items():
            parts = dict(tensor.parts) if isinstance(tensor, Encoded) else {KEPT_PART: tensor}
            spec, named = Spec(name, tensor.dtype, tensor.shape), {key: Part(part.name) for key, part in parts.items()}
            rule = rule_for(tensor, model)
            record = Record(spec, index, rule.role, named, kept=rule.kept or "not quantized")
            if isinstance(tensor, Encoded):
                record = replace(record, form=tensor.form, kept=None, view=tensor.view)
                converted.encoded[name] = tensor
            converted.records[name], converted.parts[name] = record, parts
    return converted


def _first_weights_file(path: Path) -> Path:
    names = folder.list_files(path)
    if first := next((name for name in names if re.search(r"^[^/]*-0*1-of-\d+\.safetensors$", name)), None):
        return path / first
    entry = folder.entry_file(names, path)
    if not folder.is_index(entry):
        return path / entry
    shards = sorted(set(folder.weight_map(path / entry).values()))
    return path / next((name for name in shards if name in names), shards[0])


def _read_manifest(file: Path, converted: Converted) -> Json | None:
    try:
        try:
            manifest = read_json(file)
        except QConvertError as error:
            raise ValueError("it is not a JSON object") from error
        require_known_version(manifest, file)
        for name in (*fields.items(manifest, "shards", str), *fields.field(manifest, "side_files", dict)):
            contained(name, file)
        for key, kind in (("id", str), ("tensors", dict), ("schemes", dict)):
            fields.field(manifest, key, kind)
    except ValueError as error:
        message = f"The manifest {file} is damaged: {error}. The weights load without it, once it is removed."
        converted.problems.append(Problem("damaged", message))
        return None
    return manifest


def _open_shard(file: Path, converted: Converted) -> tuple[Header, Description] | None:
    if not file.is_file():
        converted.problems.append(Problem("missing", f"The weights file {file} is missing."))
        return None
    try:
        header = read_header(file)
    except QConvertError as error:
        converted.problems.append(Problem("damaged", str(error)))
        return None
    try:
        description = Description.from_header(header)
    except IntegrityError as error:
        converted.problems.append(Problem("damaged", str(error)))
        return None
    if description.layout not in LAYOUTS:
        raise QConvertError(f"{file} has the layout '{description.layout}', which is unknown here. Upgrade qconvert.")
    converted.layout = LAYOUTS[description.layout]
    return header, description


def _open_adapter(file: Path, description: Description, converted: Converted) -> Iterator[Problem]:
    if not file.is_file():
        yield Problem("missing", f"The adapter {file} is missing.")
        return
    try:
        header = read_header(file)
    except QConvertError as error:
        yield Problem("damaged", str(error))
        return
    if header.metadata != description.adapter_metadata():
        yield Problem("damaged", f"{file} does not belong with the weights.")
    else:
        converted.adapter = header


def _take_records(header: Header, description: Description, converted: Converted) -> Iterator[Problem]:
    """Match the file's tensors to its records, and keep the records that are whole."""
    unclaimed, layout = dict(header.tensors), LAYOUTS[description.layout]
    for record in description.records:
        specs, found = stored_specs(record, layout) if layout.holds(record) else {}, {}
        named = {key: part.name for key, part in record.parts.items()}
        if not specs or named != {key: spec.name for key, spec in specs.items()}:
            yield Problem("damaged", f"{header.file} describes {record.name} wrongly.", record.name)
            continue
        in_adapter = adapter_specs(record, layout)
        for key, spec in specs.items():
            if (home := converted.adapter if key in in_adapter else header) is None:
                continue  # named already
            unclaimed.pop(spec.name, None)
            if (part := home.tensors.get(spec.name)) is None:
                yield Problem("missing", f"{spec.name} is missing from {home.file}.", record.name)
            elif (part.dtype, part.shape) != (spec.dtype, spec.shape):
                have, want = (f"{s.dtype} {list(s.shape)}" for s in (part, spec))
                yield Problem("damaged", f"{spec.name} in {home.file} is {have}, and should be {want}.", record.name)
            else:
                found[key] = part
        if len(found) == len(specs):
            converted.records[record.name], converted.parts[record.name] = record, found
    for name in unclaimed:
        yield Problem("extra", f"{header.file} holds {name}, which the conversion did not write.", name)


def _disagreements(manifest: Json, converted: Converted) -> Iterator[Problem]:
    listed = manifest["tensors"]
    for name in sorted(listed.keys() - converted.records.keys()):
        yield Problem("missing", f"{name} is in the manifest, but not in the weights.", name)
    for name, record in converted.records.items():
        entry = listed.get(name)
        if entry is None:
            yield Problem("extra", f"{name} is in the weights, but not in the manifest.", name)
        elif not isinstance(entry, dict) or {k: v for k, v in entry.items() if k not in _MEASURED} != record.to_json():
            yield Problem("damaged", f"The manifest and the weights file disagree about {name}.", name)
    schemes = {r.form.scheme.name: r.form.scheme for r in converted.records.values() if r.form}
    expected = {name: scheme.to_json() for name, scheme in schemes.items()}
    if (manifest["schemes"], manifest.get("layout")) != (expected, converted.layout.name):
        yield Problem("damaged", "The manifest and the weights files disagree about schemes or layout.")
