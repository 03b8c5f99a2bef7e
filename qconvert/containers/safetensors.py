"""Reading and writing safetensors headers. Unlike the library, this gives byte offsets and deterministic output."""

import json
import math
import os
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from qconvert.containers.dtypes import DTYPE_BITS
from qconvert.containers.limits import MAX_AXES, MAX_HEADER_BYTES, check_json
from qconvert.errors import QConvertError
from qconvert.fields import validate

ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_MAGICS = (ZIP_MAGIC, *(bytes([0x80, protocol]) for protocol in range(2, 6)))

LFS_MAGIC = b"version https://git-lfs"
_FAILED_DOWNLOADS = (
    (LFS_MAGIC, "is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."),
    (b"<", "is an HTML page, probably a login or error page saved by a download. Download it again."),
)
_OTHER_FORMATS = (
    (b"GGUF", "is a GGUF file under another name. Give that file itself, and not its folder."),
    (_PICKLE_MAGICS, "is a zip archive or a torch.save file, not safetensors. If torch saved it, name it NAME.pt."),
    (b"{", "is JSON, not safetensors. Give the weights file, or the folder that holds it."),
)


@dataclass(frozen=True)
class TensorSpec:
    """A tensor without its values."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BITS[self.dtype] // 8


@dataclass(frozen=True)
class ZipMember:
    """The bytes of a file that one CRC-32 covers."""

    offset: int
    nbytes: int
    crc: int


@dataclass(frozen=True)
class TensorLocation(TensorSpec):
    """A tensor and the location of its bytes. `offset` is in bytes from the start of the file."""

    file: Path
    offset: int
    member: ZipMember | None = field(default=None, kw_only=True)
    """In a file of `torch.save`, the member that holds it."""

    @property
    def crc(self) -> int:
        """The CRC-32 that its bytes must have, or 0 if none covers exactly them."""
        member = self.member
        return member.crc if member and (member.offset, member.nbytes) == (self.offset, self.nbytes) else 0


FileStamp = tuple[int, int, int]


def file_stamp(file: Path) -> FileStamp | None:
    """A value that changes whenever a file is written or replaced.

    Except on Windows, it does so even if the modification time is restored.
    """
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class Header:
    file: Path
    tensors: dict[str, TensorLocation]
    """Sorted by offset."""
    metadata: dict[str, str]
    left_out: tuple[str, ...] = ()
    """The keys of a `torch.save` file that are not weights, such as the optimizer state."""
    stamp: FileStamp | None = None
    """Taken before the header was read. The offsets are valid only while the file still has this stamp."""


def is_pickle(file: Path) -> bool:
    """Whether a file has the magic bytes of `torch.save`. Always false for a name that ends in .safetensors."""
    if file.suffix == ".safetensors" or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(9)
    return start.startswith(_PICKLE_MAGICS) and start[5:] != b"\0\0\0{"


def read_header(file: Path) -> Header:
    if file.exists() and not file.is_file():
        raise QConvertError(f"{file} is not a regular file.")
    stamp = file_stamp(file)
    with file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        start = stream.read(64)
        length = int.from_bytes(start[:8], "little")
        if start[8:9] != b"{" or length > 2**40:
            raise QConvertError(f"{file} {_describe_file(start)}")
        if length > MAX_HEADER_BYTES:
            raise QConvertError(f"{file} declares a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}.")
        if 8 + length > size:
            raise QConvertError(f"{file} is cut off inside its header. Download or copy it again.")
        stream.seek(8)
        text = stream.read(length)
    try:
        header, end = _parse(file, text)
    except ValueError as error:
        raise QConvertError(f"{file} has a damaged header: {error}.") from None
    if end > size:
        raise QConvertError(f"{file} is cut off: it has {size:,} of {end:,} bytes. Download or copy it again.")
    if end < size:
        raise QConvertError(f"{file} is damaged: {size - end:,} bytes at its end belong to no tensor.")
    return replace(header, stamp=stamp)


def describe_failed_download(start: bytes) -> str | None:
    """The rest of an error message, if a file's first bytes show that its download failed."""
    if not start:
        return "is empty. Download or copy it again."
    text = start.removeprefix(BOM_UTF8).lstrip()
    return next((description for magic, description in _FAILED_DOWNLOADS if text.startswith(magic)), None)


def _describe_file(start: bytes) -> str:
    text = start.removeprefix(BOM_UTF8).lstrip()
    unknown = describe_failed_download(start) or "is not a safetensors file or a torch.save file."
    return next((description for magic, description in _OTHER_FORMATS if text.startswith(magic)), unknown)


class _TensorJson(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        raise ValueError("a key occurs twice")
    return document


def _parse(file: Path, text: bytes) -> tuple[Header, int]:
    check_json(text, is_header=True)
    document = json.loads(text.decode(), object_pairs_hook=_reject_duplicate_keys)
    given = document.pop("__metadata__", None)
    metadata = {} if given is None else validate(given, dict[str, str], "__metadata__")
    "".join([*document, *metadata, *metadata.values()]).encode()  # raises for unpaired surrogates

    data, spans = 8 + len(text), []
    for name, value in document.items():
        entry = validate(value, _TensorJson, name)
        dtype, shape, (begin, end) = entry.dtype, entry.shape, entry.data_offsets
        if dtype not in DTYPE_BITS:
            raise ValueError(f"{name} has the unknown dtype '{dtype}'")
        if len(shape) > MAX_AXES:
            raise ValueError(f"{name} has more than {MAX_AXES} dimensions, which is the limit")
        # torch multiplies the other dimensions of an empty tensor, and that must not overflow.
        if min(shape, default=0) < 0 or (0 in shape and math.prod(filter(None, shape)) >= 2**60):
            raise ValueError(f"{name} has an impossible shape")
        tensor = TensorLocation(name, dtype, shape, file, data + begin)
        if tensor.nbytes != end - begin:
            raise ValueError(f"the offsets of {name} do not fit its shape")
        spans.append((begin, end, name, tensor))

    spans.sort()
    position = 0
    for begin, end, name, _ in spans:
        if begin != position:
            raise ValueError(f"{name} overlaps the tensor before it, or leaves a gap")
        position = end
    return Header(file, {name: tensor for _, _, name, tensor in spans}, metadata), data + position


def build_header(
    file: Path, specs: Iterable[TensorSpec], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, TensorLocation]]:
    """Return a file's header bytes and each tensor's location. Wide dtypes go first, so all tensors are aligned."""
    ordered = sorted(specs, key=lambda spec: -DTYPE_BITS[spec.dtype])
    document: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))}
    position = 0
    for spec in ordered:
        document[spec.name] = _TensorJson(spec.dtype, spec.shape, (position, position := position + spec.nbytes))
    text = msgspec.json.encode(document)
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise QConvertError(
            f"{file} would need a larger header than safetensors allows. Use a source with more shards."
        )
    data = 8 + len(text)
    locations = {
        s.name: TensorLocation(s.name, s.dtype, s.shape, file, data + document[s.name].data_offsets[0]) for s in ordered
    }
    return len(text).to_bytes(8, "little") + text, locations
