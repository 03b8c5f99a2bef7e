"""A GGUF file as a checkpoint: the manifest is in its metadata, and tensors that the config implies come first."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from qconvert.checkpoint.container import Container, FileLayout
from qconvert.checkpoint.entry import ManifestEntry
from qconvert.checkpoint.manifest import GGUF_SUFFIX, KEY, Manifest
from qconvert.containers.files import new_checksum, read_floats
from qconvert.containers.gguf import GgufFile, Metadata, build_gguf_header
from qconvert.containers.gguf_values import pack_items, value_type
from qconvert.containers.safetensors import Header, TensorSpec

Constants = Mapping[str, Sequence[float]]
"""F32 vectors that follow from the model's config, such as its rotary frequencies."""

_SETTINGS_KEY = f"{KEY}.settings_checksum"
_CONSTANTS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_MAX_CONSTANT_SIZE = 2**16


def model_keys(metadata: Metadata) -> Metadata:
    """A file's metadata without qconvert's own keys."""
    return {key: value for key, value in metadata.items() if key.partition(".")[0] != KEY}


def read_constants(file: GgufFile) -> dict[str, list[float]]:
    tensors = (file.tensors[name] for name in _CONSTANTS if name in file.tensors)
    return {tensor.name: read_floats(tensor) for tensor in tensors if tensor.size <= _MAX_CONSTANT_SIZE}


def settings_checksum(metadata: Metadata, constants: Constants) -> str:
    """A checksum of what config.json and the tokenizer's files hold in other layouts."""
    digest = new_checksum()
    for key, value in sorted({**model_keys(metadata), **constants}.items()):
        digest.update(f"{key}\0".encode())
        digest.update(pack_items(value if isinstance(value, list | tuple) else [value], value_type(value)))
    return digest.hexdigest()


def settings_changed(file: GgufFile) -> bool:
    """Whether qconvert wrote the file, and with other settings than it has now."""
    recorded = file.metadata.get(_SETTINGS_KEY)
    return recorded is not None and recorded != settings_checksum(file.metadata, read_constants(file))


def as_header(file: GgufFile) -> Header:
    """The tensors of all shards but the constants, with qconvert's own keys as the metadata."""
    first, others = next(iter(file.stamps)), model_keys(file.metadata)
    own = {key: value for key, value in file.metadata.items() if key not in others}
    metadata = {key: str(value).encode(errors="replace").decode() for key, value in own.items()}
    tensors = {name: tensor for name, tensor in file.tensors.items() if name not in _CONSTANTS}
    return Header(first, dict(tensors), metadata, stamp=file.stamps[first])


@dataclass(frozen=True)
class GgufContainer(Container):
    suffix: ClassVar = GGUF_SUFFIX
    keys: Metadata = field(default_factory=dict)
    """The model's and the tokenizer's metadata."""
    constants: Constants = field(default_factory=dict)
    order: Sequence[str] = ()
    """The names of the other tensors, in the order of the file."""

    def lay_out(
        self, file: Path, specs: Sequence[TensorSpec], manifest: Manifest, entries: Sequence[ManifestEntry],
        source_metadata: Mapping[str, str],
    ) -> FileLayout:  # fmt: skip
        own = manifest.added_to({_SETTINGS_KEY: settings_checksum(self.keys, self.constants)}, entries)
        by_name = {spec.name: spec for spec in specs}
        constants = [TensorSpec(name, "F32", (len(values),)) for name, values in self.constants.items()]
        header, locations, size = build_gguf_header(
            file, [*constants, *map(by_name.__getitem__, self.order)], self.keys | own
        )
        for name, values in self.constants.items():
            header = header.ljust(locations.pop(name).offset, b"\0") + struct.pack(f"<{len(values)}f", *values)
        return FileLayout(header, locations, size)
