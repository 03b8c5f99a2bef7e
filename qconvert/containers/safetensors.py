"""The safetensors container. We parse it ourselves to know every byte offset, and to write the same bytes each time."""

import json
import math
import os
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import Struct

from qconvert.containers.dtypes import DTYPE_BITS as DTYPE_BITS
from qconvert.containers.dtypes import DTYPE_NAMES as DTYPE_NAMES
from qconvert.containers.dtypes import FLOAT_DTYPES as FLOAT_DTYPES
from qconvert.containers.limits import MAX_AXES, MAX_HEADER_BYTES, check_json
from qconvert.errors import QConvertError
from qconvert.fields import validate

ZIP_MARK = b"PK\x03\x04"
_PICKLE_MARKS = (ZIP_MARK, *(bytes([0x80, protocol]) for protocol in range(2, 6)))

LFS_MARK = b"version https://git-lfs"
_FAILED_DOWNLOADS = (
    (LFS_MARK, "is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."),
    (b"<", "is an HTML page, probably a login or error page saved by a download. Download it again."),
)
_IMPOSTORS = (
    (b"GGUF", "is a GGUF file. qconvert does not read those: use the model's original checkpoint."),
    (_PICKLE_MARKS, "is a zip archive or a torch.save file, not safetensors. If torch saved it, name it NAME.pt."),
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
        return self.size * DTYPE_BITS[self.dtype] // 8


@dataclass(frozen=True)
class TensorLocation(TensorSpec):
    """A tensor and where its bytes are: `offset` counts from the start of the file."""

    file: Path
    offset: int


FileStamp = tuple[int, int, int]


def file_stamp(file: Path) -> FileStamp | None:
    """A value that changes whenever a file is written or replaced, even if its modification time is restored."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class Header:
    file: Path
    tensors: dict[str, TensorLocation]
    """In the order of their bytes."""
    metadata: dict[str, str]
    left_out: tuple[str, ...] = ()
    """What a file of `torch.save` holds beside its weights, such as an optimizer's state."""
    stamp: FileStamp | None = None
    """Taken before the header was read. The offsets are valid only while the file still has this stamp."""


def is_pickle(file: Path) -> bool:
    """Whether a file starts as those of `torch.save` do. One that is named as safetensors is never taken for one."""
    if file.suffix == ".safetensors" or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(9)
    return start.startswith(_PICKLE_MARKS) and start[5:] != b"\0\0\0{"


def read_header(file: Path) -> Header:
    if file.exists() and not file.is_file():
        raise QConvertError(f"{file} is not a regular file.")
    stamp = file_stamp(file)
    with file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        start = stream.read(64)
        length = int.from_bytes(start[:8], "little")
        if start[8:9] != b"{" or length > 2**40:
            raise QConvertError(f"{file} {_what_it_is(start)}")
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


def failed_download(start: bytes) -> str | None:
    """What a file really is, if its first bytes show that a download left something else in its place."""
    if not start:
        return "is empty. Download or copy it again."
    text = start.removeprefix(BOM_UTF8).lstrip()
    return next((verdict for mark, verdict in _FAILED_DOWNLOADS if text.startswith(mark)), None)


def _what_it_is(start: bytes) -> str:
    text = start.removeprefix(BOM_UTF8).lstrip()
    unknown = failed_download(start) or "is not a safetensors file, nor one of torch.save."
    return next((verdict for mark, verdict in _IMPOSTORS if text.startswith(mark)), unknown)


class _TensorJson(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        raise ValueError("a name occurs twice")
    return document


def _parse(file: Path, text: bytes) -> tuple[Header, int]:
    check_json(text, is_header=True)
    document = json.loads(text.decode(), object_pairs_hook=_unique)
    given = document.pop("__metadata__", None)
    metadata = {} if given is None else validate(given, dict[str, str], "__metadata__")
    "".join([*document, *metadata, *metadata.values()]).encode()  # lone surrogates are no text either

    data, spans = 8 + len(text), []
    for name, value in document.items():
        entry = validate(value, _TensorJson, name)
        dtype, shape, (begin, end) = entry.dtype, entry.shape, entry.data_offsets
        if dtype not in DTYPE_BITS:
            raise ValueError(f"{name} has the unknown dtype '{dtype}'")
        if len(shape) > MAX_AXES:
            raise ValueError(f"{name} has more than {MAX_AXES} axes, which is the limit")
        # An empty tensor's other sides must still be ones that torch can multiply.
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
    """The bytes that open a file of these tensors, and the place of each. Wide types go first, so all are aligned."""
    ordered = sorted(specs, key=lambda spec: -DTYPE_BITS[spec.dtype])
    document: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))}
    position = 0
    for spec in ordered:
        offsets = [position, position := position + spec.nbytes]
        document[spec.name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": offsets}
    text = json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise QConvertError(
            f"{file} would need a larger header than safetensors allows. Use a source with more shards."
        )
    data = 8 + len(text)
    placed = {
        s.name: TensorLocation(s.name, s.dtype, s.shape, file, data + document[s.name]["data_offsets"][0])
        for s in ordered
    }
    return len(text).to_bytes(8, "little") + text, placed
