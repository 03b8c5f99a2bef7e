"""The manifest of a quantized checkpoint, which is stored both in its safetensors headers and in a JSON file."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import msgspec
from msgspec import UNSET, Struct, UnsetType

from qconvert.checkpoint.entry import TRANSPOSED, ManifestEntry
from qconvert.containers.files import checksum, json_bytes, read_json, safe_relative_path
from qconvert.containers.gguf import is_gguf, read_gguf
from qconvert.containers.safetensors import Header, read_header
from qconvert.errors import IntegrityError, QConvertError
from qconvert.fields import Json, get_field, validate
from qconvert.schemes.scheme import Scheme
from qconvert.version import __version__

FORMAT_VERSION = 4
"""The newest version. A checkpoint gets the oldest one that can describe it, so that more releases can read it."""
FOLDER_MANIFEST = "qconvert.json"
MANIFEST_SUFFIX = ".manifest.json"
GGUF_SUFFIX = ".gguf"
KEY = "qconvert"
"""The header metadata key that holds a shard's manifest. All of qconvert's keys start with it."""
CHECKSUM_KEY = "qconvert.checksum"
DEQUANTIZED_KEY = "qconvert.dequantized"
ADAPTER_KEY = "qconvert.adapter"


def manifest_beside(weights: Path) -> Path:
    """A GGUF file keeps its suffix, since a safetensors file of the same name may be beside it."""
    return weights.with_suffix(weights.suffix * (weights.suffix.lower() == GGUF_SUFFIX) + MANIFEST_SUFFIX)


def written_by_qconvert(file: Path) -> bool | None:
    """Whether qconvert wrote a weights file, or None if its header cannot be read."""
    with suppress(QConvertError, OSError):
        header = read_gguf(file) if is_gguf(file) else read_header(file)
        return not {KEY, DEQUANTIZED_KEY, ADAPTER_KEY}.isdisjoint(header.metadata)
    return None


def copied_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """The source's header metadata to copy to the output. Loaders require `format`, so it is always included."""
    kept = {k: v for k, v in metadata.items() if k.partition(".")[0] != KEY and (k, v) != ("format", "mlx")}
    return {"format": "pt"} | kept  # "mlx" would claim that the tensors are arranged for MLX


def _metadata_checksum(metadata: Mapping[str, str]) -> str:
    return checksum("".join(f"{k}\0{v}\0" for k, v in sorted(metadata.items()) if k != CHECKSUM_KEY).encode())


def _compact_json(document: Json) -> str:
    """As `json` writes it. msgspec is much faster, but spells the schemes' floats, DEL and non-ASCII text otherwise."""
    dumps = partial(json.dumps, separators=(",", ":"))
    with suppress(UnicodeError):
        text = msgspec.json.encode(document | {"schemes": msgspec.Raw(dumps(document["schemes"]))}).decode("ascii")
        if "\x7f" not in text:
            return text
    return dumps(document)


def format_version(entries: Sequence[ManifestEntry]) -> int:
    return max((entry.format_version for entry in entries), default=1)


def _require_known_version(document: Json, where: Path) -> None:
    version = get_field(document, "format_version", int)
    if version > FORMAT_VERSION:
        raise QConvertError(
            f"{where} has format version {version}, and qconvert {__version__} reads up to version "
            f"{FORMAT_VERSION}. Upgrade qconvert."
        )
    if version < 1:
        raise ValueError("'format_version' is below 1")


def read_manifest_json(file: Path) -> Json:
    """The manifest file of a model or a pipeline. Raises ValueError if it is damaged."""
    try:
        document = read_json(file)
    except QConvertError as error:
        raise ValueError("it is not a JSON object") from error
    _require_known_version(document, file)
    return document


@dataclass(frozen=True)
class Manifest:
    """The entries of a whole checkpoint or, when read from a header, of one shard."""

    layout: str
    shards: tuple[str, ...]
    """The weights files of a folder. Empty for a single file, which users may rename."""
    id: str
    """The same in all files of one conversion, so that a shard from another conversion is detected."""
    entries: Sequence[ManifestEntry]
    folds: Mapping[str, bytes]
    """The scale vectors that the entries' folds refer to, as float32 bytes."""
    adapter: str = ""
    """The file that holds the low-rank factors, if the layout cannot store them in the weights files."""
    dropped: tuple[str, ...] = ()
    """The source tensors that the layout leaves out, such as a vision tower."""

    @cached_property
    def format_version(self) -> int:
        # Before version 3, only the native layout could have a quantized embedding or head.
        vocabulary = self.layout != "native" and any(e.qspec and e.role in ("embedding", "head") for e in self.entries)
        return 3 if vocabulary or self.dropped or self.layout in ("gguf", "mlx") else format_version(self.entries)

    def _head(self, entries: Sequence[ManifestEntry]) -> Json:
        schemes = {entry.qspec.scheme.name: entry.qspec.scheme for entry in entries if entry.qspec}
        return {
            "format_version": self.format_version,
            "layout": self.layout,
            "id": self.id,
            "shards": list(self.shards),
            **({"adapter": self.adapter} if self.adapter else {}),
            **({"dropped": list(self.dropped)} if self.dropped else {}),
            "schemes": {name: scheme.to_json() for name, scheme in sorted(schemes.items())},
        }

    def _document(self, entries: Sequence[ManifestEntry]) -> Json:
        return self._head(entries) | {"tensors": {entry.name: entry.to_json() for entry in entries}}

    def to_json(self) -> Json:
        return self._document(self.entries)

    def file_pieces(self, facts: Json, side_files: Mapping[str, str], measurements: Iterable[Json]) -> Iterator[bytes]:
        """The JSON file, entry by entry. `facts` describe the conversion, and each entry has its `measurements`."""
        document = {"format": KEY, "producer": f"qconvert {__version__}", **self._head(self.entries), **facts}
        head = json_bytes(document | {"side_files": dict(sorted(side_files.items()))})
        start = head.removesuffix(b"\n}\n") + b',\n  "tensors": {'
        for entry, measured in zip(self.entries, measurements, strict=True):
            member = json_bytes({entry.name: entry.to_json() | measured}).removeprefix(b"{").removesuffix(b"\n}\n")
            yield start + member.replace(b"\n", b"\n  ")
            start = b","
        yield b"\n  }\n}\n"

    def metadata(self, entries: Sequence[ManifestEntry], carried: Mapping[str, str]) -> dict[str, str]:
        """The header metadata of the shard that holds `entries`. `carried` is that of the source's shard."""
        return self.added_to(copied_metadata(carried), entries)

    def added_to(self, others: Mapping[str, str], entries: Sequence[ManifestEntry]) -> dict[str, str]:
        """Other header metadata, with the manifest of `entries` and a checksum of it all."""
        document = self._document(entries)
        if used := sorted({name for entry in entries if entry.fold for name in entry.fold.vectors}):
            document["folds"] = {name: base64.b64encode(self.folds[name]).decode() for name in used}
        metadata = {**others, KEY: _compact_json(document)}
        return metadata | {CHECKSUM_KEY: _metadata_checksum(metadata)}

    def adapter_metadata(self) -> dict[str, str]:
        return {"format": "pt", ADAPTER_KEY: self.id}

    @classmethod
    def from_header(cls, header: Header) -> Manifest:
        if KEY not in header.metadata or header.metadata.get(CHECKSUM_KEY) != _metadata_checksum(header.metadata):
            raise IntegrityError(f"{header.file} has a damaged header: its metadata fails its checksum.")
        try:
            document = json.loads(header.metadata[KEY])
            _require_known_version(document, header.file)
            raw = validate(document, _ManifestJson)
            schemes = {name: Scheme.from_json(scheme, name) for name, scheme in raw.schemes.items()}
            entries = [ManifestEntry.from_json(name, entry, schemes) for name, entry in raw.tensors.items()]
            folds = {name: base64.b64decode(text, validate=True) for name, text in raw.folds.items()}
            for entry in entries:
                _check_fold(entry, folds)
            shards = tuple(safe_relative_path(name, header.file) for name in raw.shards)
            adapter = "" if raw.adapter is UNSET else safe_relative_path(raw.adapter, header.file)
            return cls(raw.layout, shards, raw.id, entries, folds, adapter, raw.dropped)
        except (ValueError, RecursionError) as error:
            raise IntegrityError(f"{header.file} has an invalid manifest in its header: {error}.") from None


class _ManifestJson(Struct):
    layout: str
    id: str
    shards: list[str]
    schemes: dict[str, Json]
    tensors: dict[str, Json]
    folds: dict[str, str] = {}
    adapter: str | UnsetType = UNSET
    dropped: tuple[str, ...] = ()


def _check_fold(entry: ManifestEntry, folds: Mapping[str, bytes]) -> None:
    if entry.fold:
        shape = entry.source.shape
        inputs = shape[-2:-1] if entry.view == TRANSPOSED else shape[-1:]
        for name, axis in ((entry.fold.rows, shape[:1]), (entry.fold.columns, inputs)):
            if name is not None and (len(folds.get(name, b"")) / 4,) != axis:
                raise ValueError(f"the fold vector {name} does not fit {entry.name}")


def conversion_id(entries: Sequence[ManifestEntry]) -> str:
    ordered = sorted(entries, key=lambda entry: entry.name)
    return checksum("".join(part.checksum for entry in ordered for _, part in sorted(entry.parts.items())).encode())
