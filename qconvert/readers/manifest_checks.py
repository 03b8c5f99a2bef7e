"""Reading the files that qconvert wrote, and checking them against their manifest. Damage becomes a `Problem`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from qconvert.checkpoint.manifest import (
    Manifest,
    read_manifest_json,
)
from qconvert.checkpoint.placement import locate_part, stored_tensor
from qconvert.containers.files import safe_relative_path
from qconvert.containers.safetensors import Header, read_header
from qconvert.errors import IntegrityError, QConvertError
from qconvert.fields import Json, get_field
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.reports.report import Problem
from qconvert.targets import TARGETS

_METRICS = "error", "output_error", "fallback"
"""The keys that the manifest file adds to an entry in a safetensors header."""


def read_manifest(file: Path, checkpoint: QuantizedCheckpoint) -> Json | None:
    try:
        manifest_json = read_manifest_json(file)
        for name in (*get_field(manifest_json, "shards", list[str]), *get_field(manifest_json, "side_files", dict)):
            safe_relative_path(name, file)
        for key, kind in (("id", str), ("tensors", dict), ("schemes", dict)):
            get_field(manifest_json, key, kind)
    except ValueError as error:
        message = f"The manifest {file} is damaged: {error}. The weights load without it, once it is removed."
        checkpoint.problems.append(Problem("damaged", message))
        return None
    return manifest_json


def _read_header(file: Path, kind: str, problems: list[Problem]) -> Header | None:
    if not file.is_file():
        problems.append(Problem("missing", f"The {kind} {file} is missing."))
        return None
    try:
        return read_header(file)
    except QConvertError as error:
        problems.append(Problem("damaged", str(error)))
        return None


def open_shard(file: Path, checkpoint: QuantizedCheckpoint) -> tuple[Header, Manifest] | None:
    if not (header := _read_header(file, "weights file", checkpoint.problems)):
        return None
    try:
        manifest = Manifest.from_header(header)
    except IntegrityError as error:
        checkpoint.problems.append(Problem("damaged", str(error)))
        return None
    if manifest.layout not in TARGETS:
        raise QConvertError(f"{file} has the layout '{manifest.layout}', which is unknown here. Upgrade qconvert.")
    checkpoint.layout = TARGETS[manifest.layout]
    return header, manifest


def add_low_rank_file(file: Path, manifest: Manifest, checkpoint: QuantizedCheckpoint) -> None:
    """Add the header of the LoRA adapter that holds the low-rank factors to `checkpoint`."""
    if not (header := _read_header(file, "adapter", checkpoint.problems)):
        return
    if header.metadata != manifest.adapter_metadata():
        checkpoint.problems.append(Problem("damaged", f"{file} does not belong with the weights."))
    else:
        checkpoint.adapter = header


def add_entries(header: Header, manifest: Manifest, checkpoint: QuantizedCheckpoint) -> Iterator[Problem]:
    """Match a shard's tensors to its manifest entries, and add the complete entries to `checkpoint`."""
    unclaimed, layout = dict(header.tensors), TARGETS[manifest.layout]
    for entry in manifest.entries:
        specs, found = layout.stored_specs(entry) if layout.accepts(entry) else {}, {}
        named = {key: part.name for key, part in entry.parts.items()}
        if not specs or named != {key: spec.name for key, spec in specs.items()}:
            yield Problem("damaged", f"{header.file} has an invalid entry for {entry.name}.", entry.name)
            continue
        in_adapter = layout.adapter_specs(entry)
        for key, spec in specs.items():
            if (holder := checkpoint.adapter if key in in_adapter else header) is None:
                continue  # the missing adapter has already been reported
            unclaimed.pop(spec.name, None)
            if (part := holder.tensors.get(spec.name)) is None:
                yield Problem("missing", f"{spec.name} is missing from {holder.file}.", entry.name)
            elif (part.dtype, part.shape) != ((whole := stored_tensor(spec)).dtype, whole.shape):
                have, want = (f"{s.dtype} {list(s.shape)}" for s in (part, whole))
                yield Problem("damaged", f"{spec.name} in {holder.file} is {have}, and should be {want}.", entry.name)
            else:
                found[key] = locate_part(spec, holder.tensors)
        if len(found) == len(specs):
            checkpoint.entries[entry.name], checkpoint.parts[entry.name] = entry, found
    for name in unclaimed:
        yield Problem("extra", f"{header.file} holds {name}, which the conversion did not write.", name)


def manifest_mismatches(manifest_json: Json, checkpoint: QuantizedCheckpoint) -> Iterator[Problem]:
    listed = manifest_json["tensors"]
    for name in sorted(listed.keys() - checkpoint.entries.keys()):
        yield Problem("missing", f"{name} is in the manifest, but not in the weights.", name)
    for name, entry in checkpoint.entries.items():
        item = listed.get(name)
        if item is None:
            yield Problem("extra", f"{name} is in the weights, but not in the manifest.", name)
        elif not isinstance(item, dict) or {k: v for k, v in item.items() if k not in _METRICS} != entry.to_json():
            yield Problem("damaged", f"The manifest and the weights file disagree about {name}.", name)
    schemes = {e.qspec.scheme.name: e.qspec.scheme for e in checkpoint.entries.values() if e.qspec}
    expected = {name: scheme.to_json() for name, scheme in schemes.items()}
    if (manifest_json["schemes"], manifest_json.get("layout")) != (expected, checkpoint.layout.name):
        yield Problem("damaged", "The manifest and the weights files disagree about schemes or layout.")
