"""Any GGUF file as a checkpoint, whose tensors have transformers' names and shapes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from qconvert.checkpoint.entry import ManifestEntry, Part
from qconvert.checkpoint.gguf import as_header
from qconvert.checkpoint.placement import Placement, locate_part
from qconvert.checkpoint.source import CONFIG, Checkpoint
from qconvert.containers.files import json_bytes
from qconvert.containers.gguf import GgufFile
from qconvert.containers.safetensors import Header, TensorLocation, TensorSpec
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.layouts.placement import kept_source_tensor, kept_specs
from qconvert.layouts.third_party.gguf import encoded_tensor, float_type, holds, restore_file
from qconvert.models.gguf import plain_name
from qconvert.models.gguf.tokenizer_restore import tokenizer_files
from qconvert.models.roles import ModelInfo, rule_for

Placed = Mapping[str, tuple[tuple[int, ...], Placement]]
"""The shape and the placement of each tensor, by transformers' name for it."""


@dataclass(frozen=True)
class GgufContents:
    checkpoint: Checkpoint
    entries: dict[str, ManifestEntry]
    parts: dict[str, dict[str, TensorLocation]]
    notes: tuple[str, ...]


def shard_headers(file: GgufFile, first: Header) -> list[Header]:
    """`first` has all the tensors. The other shards are listed so that a change to them is noticed."""
    return [first, *(Header(path, {}, {}, stamp=stamp) for path, stamp in list(file.stamps.items())[1:])]


def read_contents(file: GgufFile, original: Placed | None = None) -> GgufContents:
    """Where the file holds a tensor of the `original` model, that gets its name, and is fused or separate as it is."""
    restored, original = restore_file(file), original or {}
    placed = {name: (shape, placement) for name, (shape, placement) in original.items() if holds(file, placement)}
    covered = {piece.name for _, placement in placed.values() for piece in placement.pieces}
    # The rest is stored with another shape than the original implies, or joined with other tensors.
    others = {name: placement for name, (_, placement) in original.items() if name not in placed}
    names = {placement.pieces[0].name: name for name, placement in others.items()} | {plain_name(n): n for n in others}
    for name, placement in restored.placements.items():
        if not covered.issuperset(piece.name for piece in placement.pieces):
            placed[names.get(plain_name(name), names.get(name, name))] = restored.shapes[name], placement
    return _contents(file, placed, restored.config, restored.notes)


def _contents(file: GgufFile, placed: Placed, config: Json | None, notes: tuple[str, ...]) -> GgufContents:
    # Quantized values have F16 scales, so F16 holds them, unless the model is known to be BF16.
    half = "BF16" if any(tensor.dtype == "BF16" for tensor in file.tensors.values()) else "F16"
    floats = {name: float_type(file, placement) for name, (_, placement) in placed.items()}
    specs = {name: TensorSpec(name, floats[name] or half, shape) for name, (shape, _) in placed.items()}
    model, tensors, entries, parts = ModelInfo(specs, config), dict[str, TensorLocation](), {}, {}
    for name, (_, placement) in placed.items():
        rule = rule_for(specs[name], model)
        entry = ManifestEntry(specs[name], 0, rule.role, {}, placement=replace(placement, dtype=floats[name]))
        if floats[name]:
            entry = replace(entry, kept=rule.kept or "not quantized")
            parts[name] = {key: locate_part(part, file.tensors) for key, part in kept_specs(entry).items()}
            tensors[name] = kept_source_tensor(entry, parts[name])
        else:
            tensors[name] = encoded = encoded_tensor(file, specs[name], placement)
            entry, parts[name] = replace(entry, view=encoded.view), dict(encoded.parts)
        entries[name] = replace(entry, parts={key: Part(part.name) for key, part in parts[name].items()})
    headers = shard_headers(file, replace(as_header(file), tensors=tensors, metadata={}))
    checkpoint = Checkpoint(headers[0].file, _model_name(headers[0].file), tuple(headers), config, gguf=file)
    return GgufContents(checkpoint, entries, parts, notes)


def transformers_files(model: Checkpoint) -> tuple[dict[str, bytes], list[str]]:
    """The config and tokenizer files that a GGUF's keys imply, and a note if the tokenizer is not among them."""
    if model.gguf is None or model.config is None:
        return {}, []
    files, notes = {CONFIG: model.config}, []
    try:
        files |= tokenizer_files(model.gguf.metadata)
    except QConvertError as error:
        notes.append(f"WARNING: {error} Use the original model's tokenizer.")
    return {name: json_bytes(content) for name, content in files.items()}, notes


def _model_name(file: Path) -> str:
    return re.sub(r"-\d{5}-of-\d{5}$", "", file.stem)
