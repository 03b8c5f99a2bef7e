"""Reading tensor bytes, text and JSON from files, and computing checksums."""

import json
import re
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path, PurePosixPath

import msgspec
import xxhash

from qconvert.containers.limits import MAX_TEXT_BYTES, check_json
from qconvert.containers.safetensors import LFS_MAGIC, TensorLocation, describe_failed_download
from qconvert.errors import IntegrityError, QConvertError
from qconvert.fields import Json

CHUNK_BYTES = 4 * 2**20
"""Small enough to be hashed while it is still in the CPU cache."""
_SMALL_WRITE_BYTES = 2**15
"""Copying this much takes less time than a system call."""

_INVALID_PATH_CHARS = re.compile(r"[\\\0\ud800-\udfff]")
"""Surrogates are how Python represents bytes of a file name that are not valid UTF-8."""

Sink = Callable[[int, memoryview], None]
"""Receives a byte offset within a tensor, and the chunk of the tensor that starts there."""


@dataclass(frozen=True)
class ChecksummedLocation(TensorLocation):
    """A tensor whose checksum is known. Reading it fails if its bytes have changed."""

    checksum: str


def failed_crc(file: Path, name: str) -> QConvertError:
    return QConvertError(f"{file} is damaged: {name} fails its CRC check. Download or copy it again.")


_scratch = threading.local()


def new_checksum() -> xxhash.xxh3_64:
    return xxhash.xxh3_64()


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def _scratch_buffer(_position: int) -> memoryview:
    if not hasattr(_scratch, "buffer"):
        _scratch.buffer = memoryview(bytearray(CHUNK_BYTES))
    buffer: memoryview = _scratch.buffer
    return buffer


def stream(
    tensor: TensorLocation, sink: Sink | None = None, buffer: Callable[[int], memoryview] = _scratch_buffer
) -> str:
    """Read a tensor in chunks, each into `buffer(offset)`, pass them to `sink`, and return the checksum."""
    return stream_all([tensor], sink, buffer)[0]


def stream_all(
    tensors: Sequence[TensorLocation], sink: Sink | None = None, buffer: Callable[[int], memoryview] = _scratch_buffer
) -> list[str]:
    """`stream` for the bytes of several tensors, one after the other. Returns each one's checksum."""
    total, position, checksums = sum(tensor.nbytes for tensor in tensors), 0, []
    chunk = unfilled = memoryview(b"")
    for path, in_file in groupby(tensors, lambda tensor: tensor.file):
        with path.open("rb") as file:
            for tensor in in_file:
                digest, crc, unread = new_checksum(), 0, tensor.nbytes
                file.seek(tensor.offset)
                while unread:
                    if not unfilled:
                        chunk = unfilled = buffer(position)[: total - position]
                    piece, unfilled = unfilled[:unread], unfilled[unread:]
                    if file.readinto(piece) < len(piece):
                        raise QConvertError(f"{path} got shorter while {tensor.name} was being read.")
                    digest.update(piece)
                    crc = zlib.crc32(piece, crc) if tensor.crc else 0
                    unread -= len(piece)
                    if not unfilled:
                        if sink:
                            sink(position, chunk)
                        position += len(chunk)
                checksums.append(digest.hexdigest())
                if isinstance(tensor, ChecksummedLocation) and tensor.checksum != checksums[-1]:
                    raise IntegrityError(f"{tensor.name} in {path} fails its checksum: the file is damaged.")
                if crc != tensor.crc:
                    raise failed_crc(path, tensor.name)
    return checksums


@contextmanager
def joining_small_writes(sink: Sink) -> Iterator[Sink]:
    """Hold back small writes, in any order, and pass on each run of adjacent ones as a single write."""
    held: dict[int, bytes] = {}
    held_bytes = 0

    def flush() -> None:
        runs: list[tuple[int, bytearray]] = []
        end = None
        for position in sorted(held):
            if position != end:
                runs.append((position, run := bytearray()))
            run += (data := held.pop(position))
            end = position + len(data)
        for start, run in runs:
            sink(start, memoryview(run))

    def write(position: int, data: memoryview) -> None:
        nonlocal held_bytes
        if data.nbytes > _SMALL_WRITE_BYTES:
            sink(position, data)
        elif data.nbytes:
            held[position] = bytes(data)
            held_bytes += data.nbytes
            if held_bytes > CHUNK_BYTES:
                flush()
                held_bytes = 0

    yield write
    flush()


def read_floats(tensor: TensorLocation) -> list[float]:
    """The values of a small tensor, without torch. Empty unless it is a float of 16 bits or more."""
    data, code = read_bytes(tensor), {"F64": "d", "F32": "f", "F16": "e", "BF16": "f"}.get(tensor.dtype)
    if tensor.dtype == "BF16":  # the upper half of a float32
        data = b"".join(bytes(2) + data[start : start + 2] for start in range(0, len(data), 2))
    return list(struct.unpack(f"<{tensor.size}{code}", data)) if code else []


def read_bytes(tensor: TensorLocation) -> bytes:
    data = bytearray()
    stream(tensor, lambda _, chunk: data.extend(chunk))
    return bytes(data)


def whole_file(file: Path) -> TensorLocation:
    """A whole file as a uint8 tensor, so that `stream` can read it."""
    return TensorLocation(file.name, "U8", (file.stat().st_size,), file, 0)


def read_text(file: Path) -> str:
    """Read UTF-8, with or without a byte-order mark, or UTF-16, and normalize the line endings."""
    if (size := file.stat().st_size) > MAX_TEXT_BYTES:
        raise QConvertError(f"{file} has {size:,} bytes; the limit for text is {MAX_TEXT_BYTES:,}.")
    data = file.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise QConvertError(f"{file} is not text in UTF-8 or UTF-16.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_lfs_pointer(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(len(LFS_MAGIC)) == LFS_MAGIC


def read_json(file: Path) -> Json:
    text = read_text(file)
    if description := describe_failed_download(text[:64].encode(errors="replace")):
        raise QConvertError(f"{file} {description}")
    try:
        check_json(text.encode())
        document = json.loads(text)
    except ValueError as error:
        raise QConvertError(f"{file} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise QConvertError(f"{file} does not hold a JSON object.")
    return document


def json_bytes(document: Json) -> bytes:
    try:
        return msgspec.json.format(json.dumps(document).encode()) + b"\n"  # several times faster
    except msgspec.DecodeError:  # it refuses NaN and unpaired surrogates
        return json.dumps(document, indent=2).encode() + b"\n"


def safe_relative_path(name: str, named_by: Path) -> str:
    """Return a relative path from an index or a manifest, or raise if it leads out of the folder."""
    path = PurePosixPath(name)
    rooted = Path(name).anchor  # on Windows, this includes a drive such as "C:"
    if not path.parts or rooted or ".." in path.parts or _INVALID_PATH_CHARS.search(name):
        raise QConvertError(f"{named_by} names '{name}', which is outside the checkpoint's folder.")
    return name


def require_valid_names(root: Path, names: Iterable[str]) -> None:
    """Refuse to copy a file whose name is not valid in a manifest."""
    for name in filter(_INVALID_PATH_CHARS.search, names):
        raise QConvertError(f"{name!r} in {root} has a backslash or invalid UTF-8 in its name. Rename it.")
