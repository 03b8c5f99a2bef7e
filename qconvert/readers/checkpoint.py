"""Opening a quantized checkpoint from its headers, whichever tool wrote it."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint import folder
from qconvert.checkpoint.entry import KEPT_PART, ManifestEntry, Part
from qconvert.checkpoint.gguf import as_header, settings_changed
from qconvert.checkpoint.manifest import (
    CHECKSUM_KEY,
    FOLDER_MANIFEST,
    KEY,
    Manifest,
    manifest_beside,
)
from qconvert.checkpoint.pipeline import is_pipeline, open_pipeline
from qconvert.checkpoint.source import Checkpoint, PathLike, locate, open_checkpoint
from qconvert.containers.gguf import is_gguf, read_gguf
from qconvert.containers.safetensors import TensorSpec, is_pickle, read_header
from qconvert.errors import IntegrityError, QConvertError
from qconvert.layouts.placement import RearrangedTensor
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.layouts.third_party.gguf import GGUF
from qconvert.models.roles import ModelInfo, rule_for
from qconvert.planning.collector import collector_paused
from qconvert.readers.detection import detect_third_party
from qconvert.readers.gguf import GgufContents, read_contents, shard_headers
from qconvert.readers.manifest_checks import (
    add_entries,
    add_low_rank_file,
    manifest_mismatches,
    open_shard,
    read_manifest,
)
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.reports.report import Problem
from qconvert.targets import TARGETS


class NotQuantizedError(QConvertError):
    """The checkpoint is readable, but it is not quantized."""


@collector_paused()
def open_quantized(where: PathLike) -> QuantizedCheckpoint:
    """Open a file or folder. Damage is collected in the result's `problems` instead of being raised."""
    path = locate(where)
    if is_gguf(path):
        return _open_gguf(path)
    if path.name == FOLDER_MANIFEST:
        path = path.parent
    if is_pipeline(path):
        parts = ", ".join(open_pipeline(path).models)
        raise QConvertError(f"{path} is a pipeline of several models. Give one of its folders: {parts}.")
    checkpoint = QuantizedCheckpoint(path)
    if path.is_dir() and (path / FOLDER_MANIFEST).exists():
        manifest_json = read_manifest(path / FOLDER_MANIFEST, checkpoint)
        files = [path / name for name in manifest_json["shards"]] if manifest_json and manifest_json["shards"] else []
    else:
        manifest_json, files = None, []
    has_manifest = bool(manifest_json or checkpoint.problems)

    if not files:
        files = [_first_weights_file(path) if path.is_dir() else path]
        if not has_manifest and is_pickle(files[0]):
            return _open_third_party(open_checkpoint(path))
        if not has_manifest and manifest_beside(files[0]).exists():
            manifest_json = read_manifest(manifest_beside(files[0]), checkpoint)
            has_manifest = True
        if not has_manifest and {KEY, CHECKSUM_KEY}.isdisjoint(read_header(files[0]).metadata):
            return _open_third_party(open_checkpoint(path))
        with suppress(QConvertError):  # `open_shard` reports the error below
            shards = (manifest := Manifest.from_header(read_header(files[0]))).shards
            if len(shards) > 1 or manifest.adapter:
                checkpoint.path = files[0].parent
                files = [checkpoint.path / name for name in shards]
                if not manifest_json and not checkpoint.problems and (checkpoint.path / FOLDER_MANIFEST).exists():
                    return open_quantized(checkpoint.path)

    if manifest_json and not manifest_json["shards"]:  # a single file, possibly inside the given folder
        checkpoint.path = files[0]
    checkpoint.manifest_json = manifest_json
    conversion_id = manifest_json["id"] if manifest_json else None
    for index, file in enumerate(files):
        if opened := open_shard(file, checkpoint):
            header, manifest = opened
            conversion_id = conversion_id or manifest.id
            if manifest.id != conversion_id or any(entry.shard != index for entry in manifest.entries):
                other = "the manifest" if manifest_json else "the other shards"
                checkpoint.problems.append(Problem("damaged", f"{file} does not belong with {other}."))
                continue
            checkpoint.headers.append(header)
            checkpoint.vectors.update(manifest.folds)
            checkpoint.dropped = manifest.dropped
            if manifest.adapter and not checkpoint.headers[1:]:
                add_low_rank_file(file.parent / manifest.adapter, manifest, checkpoint)
            checkpoint.problems += add_entries(header, manifest, checkpoint)
    if checkpoint.adapter and not checkpoint.problems:
        claimed = {part.name for parts in checkpoint.parts.values() for part in parts.values()}
        for name in sorted(checkpoint.adapter.tensors.keys() - claimed):
            message = f"{checkpoint.adapter.file} holds {name}, which the conversion did not write."
            checkpoint.problems.append(Problem("extra", message, name))
    if manifest_json and not checkpoint.problems:
        checkpoint.problems += manifest_mismatches(manifest_json, checkpoint)
    return checkpoint


def _open_gguf(path: Path) -> QuantizedCheckpoint:
    checkpoint = QuantizedCheckpoint(path, TARGETS["gguf"])
    has_manifest = manifest_beside(path).exists()
    try:
        checkpoint.gguf = file = read_gguf(path)
    except QConvertError as error:
        if not has_manifest:
            raise
        return replace(checkpoint, problems=[Problem("damaged", str(error))])
    header = as_header(file)
    if not header.metadata and not has_manifest:
        return from_gguf_contents(read_contents(file))
    checkpoint.manifest_json = read_manifest(manifest_beside(path), checkpoint) if has_manifest else None
    try:
        manifest = Manifest.from_header(header)
    except IntegrityError as error:
        return replace(checkpoint, problems=[*checkpoint.problems, Problem("damaged", str(error))])
    checkpoint.headers, checkpoint.dropped = shard_headers(file, header), manifest.dropped
    checkpoint.vectors.update(manifest.folds)
    if manifest.layout != "gguf" or manifest.id != (checkpoint.manifest_json or {}).get("id", manifest.id):
        checkpoint.problems.append(Problem("damaged", f"{path} does not belong with the manifest."))
    else:
        checkpoint.problems += add_entries(header, manifest, checkpoint)
    if not has_manifest and checkpoint.problems and settings_changed(file):
        # llama-quantize copies qconvert's keys along with the others. Damage would hardly change both keys and tensors.
        return from_gguf_contents(read_contents(file))
    if checkpoint.manifest_json and not checkpoint.problems:
        checkpoint.problems += manifest_mismatches(checkpoint.manifest_json, checkpoint)
    return checkpoint


def from_gguf_contents(contents: GgufContents) -> QuantizedCheckpoint:
    """A GGUF file from another tool."""
    source = contents.checkpoint
    tensors = (source.tensors[name] for name, entry in contents.entries.items() if entry.kept is None)
    encoded = {tensor.name: tensor for tensor in tensors if isinstance(tensor, QuantizedTensor)}
    return QuantizedCheckpoint(
        source.path, GGUF, source, encoded, None, list(source.shards), None, contents.entries, contents.parts,
        gguf=source.gguf, notes=contents.notes,
    )  # fmt: skip


def _open_third_party(stored: Checkpoint) -> QuantizedCheckpoint:
    if (found := detect_third_party(stored)) is None:
        raise NotQuantizedError(f"{stored.path} was not quantized by qconvert, nor by another tool.")
    importer, unpacked = found
    checkpoint = QuantizedCheckpoint(stored.path, importer, unpacked, headers=list(stored.shards))
    model = ModelInfo(unpacked.tensors, unpacked.config)
    for index, header in enumerate(unpacked.shards):
        for name, tensor in header.tensors.items():
            parts = dict(tensor.parts) if isinstance(tensor, QuantizedTensor) else {KEPT_PART: tensor}
            spec = TensorSpec(name, tensor.dtype, tensor.shape)
            named = {key: Part(part.name) for key, part in parts.items()}
            rule = rule_for(tensor, model)
            entry = ManifestEntry(spec, index, rule.role, named, kept=rule.kept or "not quantized")
            if isinstance(tensor, RearrangedTensor):
                entry = replace(entry, placement=tensor.placement)
            elif isinstance(tensor, QuantizedTensor):
                entry = replace(entry, qspec=tensor.qspec, kept=None, view=tensor.view)
                checkpoint.encoded[name] = tensor
            checkpoint.entries[name], checkpoint.parts[name] = entry, parts
    return checkpoint


def _first_weights_file(path: Path) -> Path:
    names = folder.list_files(path)
    if first := next((name for name in names if re.search(r"^[^/]*-0*1-of-\d+\.safetensors$", name)), None):
        return path / first
    item = folder.entry_file(names, path)
    if not folder.is_index(item):
        return path / item
    shards = sorted(set(folder.weight_map(path / item).values()))
    return path / next((name for name in shards if name in names), shards[0])
