"""The file format around the tensors of an output: its header, and the offset of each tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.checkpoint.folder import SUFFIX
from qconvert.checkpoint.manifest import Manifest, copied_metadata
from qconvert.containers.safetensors import TensorLocation, TensorSpec, build_header


@dataclass(frozen=True)
class FileLayout:
    header: bytes
    """Everything before the first of `locations`. Checksums have a fixed width, so its length is known in advance."""
    locations: Mapping[str, TensorLocation]
    size: int


@dataclass(frozen=True)
class Container:
    """Safetensors. `GgufContainer` is the other one."""

    suffix: ClassVar = SUFFIX
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Header metadata that replaces the source's."""

    def lay_out(
        self, file: Path, specs: Sequence[TensorSpec], manifest: Manifest, entries: Sequence[ManifestEntry],
        source_metadata: Mapping[str, str],
    ) -> FileLayout:  # fmt: skip
        """A file that holds the tensors `specs`, which store these entries of the manifest."""
        metadata = manifest.added_to({**copied_metadata(source_metadata), **self.metadata}, entries)
        header, locations = build_header(file, specs, metadata)
        return FileLayout(header, locations, len(header) + sum(spec.nbytes for spec in specs))
