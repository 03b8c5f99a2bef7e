"""Reading and writing the headers of GGUF files."""

import functools
import io
import math
import os
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from qconvert.containers.gguf_values import VALUE_TYPES, ValueReader, pack_items, value_type
from qconvert.containers.gguf_values import Metadata as Metadata
from qconvert.containers.gguf_values import typed as typed
from qconvert.containers.limits import MAX_AXES, MAX_GGUF_ENTRIES, MAX_HEADER_BYTES
from qconvert.containers.safetensors import FileStamp, TensorLocation, TensorSpec, describe_failed_download, file_stamp
from qconvert.errors import QConvertError

MAGIC = b"GGUF"
_MAX_NAME_BYTES = 65_535
"""The specification's limit for keys. It is also applied to tensors, although llama.cpp allows them only 63 bytes."""
_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf", re.DOTALL)
_AGAIN = "Download or copy it again."


class GgmlType(NamedTuple):
    number: int
    block_weights: int
    block_bytes: int


@functools.cache
def ggml_types() -> dict[str, GgmlType]:
    """Every tensor type that the `gguf` package knows, by name."""
    from gguf import GGML_QUANT_SIZES

    return {type.name: GgmlType(type.value, *sizes) for type, sizes in GGML_QUANT_SIZES.items()}


@dataclass(frozen=True)
class GgufSpec(TensorSpec):
    """`dtype` is the name of a ggml type, such as "BF16" or "Q4_K". `shape` counts weights, in torch's order."""

    @property
    def nbytes(self) -> int:
        type = ggml_types()[self.dtype]
        return self.size // type.block_weights * type.block_bytes


@dataclass(frozen=True)
class GgufLocation(TensorLocation, GgufSpec):
    """A tensor of a ggml type, and the location of its bytes."""


@dataclass(frozen=True)
class GgufFile:
    """The header of a file, or the joined headers of a split model."""

    metadata: Metadata
    tensors: dict[str, GgufLocation]
    stamps: dict[Path, FileStamp | None]
    """Every shard in order, with the stamp that it had before its header was read."""


def is_gguf(file: Path) -> bool:
    """Whether a file has GGUF's magic bytes. Also true for a name that ends in .gguf, which `read_gguf` diagnoses."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return file.suffix == ".gguf" or stream.read(len(MAGIC)) == MAGIC


def read_gguf(file: Path) -> GgufFile:
    """Read a header. Given any shard of a split model, read them all."""
    given = _read_shard(file)
    metadata: Metadata = {}
    tensors: dict[str, GgufLocation] = {}
    stamps: dict[Path, FileStamp | None] = {}
    files = _shard_files(file, given.metadata)
    for index, path in enumerate(files):
        if not path.exists():
            raise QConvertError(f"{path} is missing. The model is split into {len(files)} files; download them all.")
        shard = given if path == file else _read_shard(path)
        if len(files) > 1 and [shard.metadata.get(key) for key in ("split.no", "split.count")] != [index, len(files)]:
            raise QConvertError(f"{path} is not part {index + 1} of {len(files)}, as its name says. Download it again.")
        for name in shard.tensors:
            if name in tensors:
                raise QConvertError(f"{path} repeats {name} from another shard. Download the model again.")
        tensors.update(shard.tensors)
        if len(tensors) > MAX_GGUF_ENTRIES:
            raise QConvertError(f"{file} and its other shards have more than {MAX_GGUF_ENTRIES:,} tensors, the limit.")
        stamps.update(shard.stamps)
        if index == 0:
            metadata = shard.metadata

    if len(files) > 1 and metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise QConvertError(f"The shards of {files[0]} do not have the number of tensors that it declares. {_AGAIN}")
    return GgufFile({key: value for key, value in metadata.items() if not key.startswith("split.")}, tensors, stamps)


def _shard_files(file: Path, metadata: Metadata) -> list[Path]:
    count = metadata.get("split.count", 0)
    if not isinstance(count, int) or not 0 <= count < 2**16:
        raise QConvertError(f"{file} has a damaged header: split.count is not a 16-bit number.")
    if count <= 1:  # a file that llama-gguf-split has merged says 0
        return [file]
    match = _SHARD_NAME.fullmatch(file.name)
    files = [file.with_name(f"{match[1]}-{i + 1:05}-of-{count:05}.gguf") for i in range(count)] if match else []
    if file not in files:
        raise QConvertError(
            f"{file} is one of {count} shards. Name them like NAME-00001-of-{count:05}.gguf, so that all can be found."
        )
    return files


def _read_shard(file: Path) -> GgufFile:
    if file.exists() and not file.is_file():
        raise QConvertError(f"{file} is not a regular file.")
    stamp = file_stamp(file)
    with file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        _check_start(file, stream.read(64))
        stream.seek(8)
        try:
            metadata, table = _parse(ValueReader(stream, size))
            tensors = _locate(file, table, stream.tell(), _alignment(metadata))
        except EOFError:
            raise QConvertError(f"{file} is cut off inside its header. {_AGAIN}") from None
        except ValueError as error:
            raise QConvertError(f"{file} has a damaged header: {error}.") from None
    if (end := max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)) > size:
        raise QConvertError(f"{file} is cut off: it has {size:,} of {end:,} bytes. {_AGAIN}")
    return GgufFile(metadata, tensors, {file: stamp})


def _check_start(file: Path, start: bytes) -> None:
    if not start.startswith(MAGIC):
        raise QConvertError(f"{file} {describe_failed_download(start) or 'is not a GGUF file.'}")
    if len(start) < 8:
        raise QConvertError(f"{file} is cut off inside its header. {_AGAIN}")
    if int.from_bytes(start[4:8], "big") in (1, 2, 3):
        raise QConvertError(f"{file} is a big-endian GGUF file. Convert it with `gguf-convert-endian FILE little`.")
    if (version := int.from_bytes(start[4:8], "little")) not in (2, 3):
        raise QConvertError(
            f"{file} is in GGUF version {version}, and qconvert reads versions 2 and 3. "
            "Use another file of the model, or its original checkpoint."
        )


def _parse(reader: ValueReader) -> tuple[Metadata, list[tuple[GgufSpec, int]]]:
    """The metadata, and each tensor with its offset from the start of the data."""
    tensor_count, key_count = reader.numbers("u64", 2)
    if max(tensor_count, key_count) > MAX_GGUF_ENTRIES:
        raise ValueError(f"it declares more than {MAX_GGUF_ENTRIES:,} tensors or keys, which is the limit")
    metadata: Metadata = {}
    for _ in range(key_count):
        if (key := reader.name(_MAX_NAME_BYTES)) in metadata:
            raise ValueError(f"the key {key} occurs twice")
        metadata[key] = reader.value(key)

    table, type_names = [], {type.number: name for name, type in ggml_types().items()}
    for _ in range(tensor_count):
        name = reader.name(_MAX_NAME_BYTES)
        if (axes := reader.integer("u32")) > MAX_AXES:
            raise ValueError(f"{name} has more than {MAX_AXES} dimensions, which is the limit")
        shape = reader.numbers("u64", axes)[::-1]
        if (number := reader.integer("u32")) not in type_names:
            raise ValueError(
                f"{name} has the unknown type {number}. If that type is new, `pip install --upgrade gguf` may add it"
            )
        table.append((GgufSpec(name, type_names[number], shape), reader.integer("u64")))
    return metadata, table


def _alignment(metadata: Metadata) -> int:
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or not 0 < alignment <= MAX_HEADER_BYTES or alignment.bit_count() != 1:
        raise ValueError(f"general.alignment is not a power of two below {MAX_HEADER_BYTES:,}")
    return int(alignment)


def _padded(size: int, alignment: int) -> int:
    return size + -size % alignment


def _locate(file: Path, table: list[tuple[GgufSpec, int]], header_size: int, alignment: int) -> dict[str, GgufLocation]:
    """Check a table of tensors, and return their locations in the file."""
    tensors, start = {}, _padded(header_size, alignment)
    for spec, offset in table:
        name, block = spec.name, ggml_types()[spec.dtype].block_weights
        if name in tensors:
            raise ValueError(f"the tensor {name} occurs twice")
        # torch multiplies the other dimensions of an empty tensor, and that must not overflow.
        if math.prod(filter(None, spec.shape)) >= 2**60:
            raise ValueError(f"{name} has an impossible shape")
        if (spec.shape or (1,))[-1] % block:
            raise ValueError(f"the rows of {name} are not a multiple of {block} weights, as {spec.dtype} requires")
        if offset % alignment:
            raise ValueError(f"{name} is not aligned to {alignment} bytes")
        tensors[name] = GgufLocation(name, spec.dtype, spec.shape, file, start + offset)
    spans = sorted((tensor.offset, tensor.offset + tensor.nbytes, name) for name, tensor in tensors.items())
    for (_, end, before), (begin, _, name) in pairwise(spans):
        if begin < end:
            raise ValueError(f"{name} overlaps {before}")
    return tensors


def build_gguf_header(
    file: Path, specs: Iterable[TensorSpec], metadata: Metadata
) -> tuple[bytes, dict[str, GgufLocation], int]:
    """Return the header, padded to the start of the data, each tensor's location, and the size of the padded file.

    Keys and tensors are written in the order given.
    """
    try:
        alignment, table, end = _alignment(metadata), [], 0
        for given in specs:
            table.append((spec := GgufSpec(given.name, given.dtype, given.shape), end))
            end += _padded(spec.nbytes, alignment)
        header = _encode([spec for spec, _ in table], metadata, alignment)
        if len(header) > MAX_HEADER_BYTES:
            raise ValueError(f"its header would have more than {MAX_HEADER_BYTES:,} bytes, which is the limit")
        tensors = _locate(file, table, len(header), alignment)
    except ValueError as error:
        raise QConvertError(f"{file} cannot be written: {error}.") from None
    header = header.ljust(_padded(len(header), alignment), b"\0")
    return header, tensors, len(header) + end


def _encode(specs: list[GgufSpec], metadata: Metadata, alignment: int) -> bytes:
    import gguf

    class Writer(gguf.GGUFWriter):
        """Writes to memory, and takes values already encoded.

        The package encodes arrays item by item, which takes seconds for a vocabulary, and refuses empty ones.
        """

        def open_output_file(self, path: Path | None = None) -> None:
            self.fout, self.state = [buffer], gguf.WriterState.EMPTY

        def _pack_val(self, val: Any, vtype: gguf.GGUFValueType, add_vtype: bool, sub_type: Any = None) -> bytes:
            return struct.pack("<I", vtype) + val if add_vtype else super()._pack_val(val, vtype, add_vtype)

    buffer: Any = io.BytesIO()
    writer = Writer(None, arch="")
    writer.data_alignment = alignment
    for key, value in metadata.items():
        try:
            type = value_type(value)
            if isinstance(value, list | tuple):
                type, data = "array", struct.pack("<IQ", VALUE_TYPES.index(type), len(value)) + pack_items(value, type)
            else:
                data = pack_items([value], type)
        except (ValueError, OverflowError, struct.error) as error:
            raise ValueError(f"the value of {key} cannot be stored ({error})") from None
        writer.add_key_value(key, data, gguf.GGUFValueType(VALUE_TYPES.index(type)))
    for spec in specs:
        unused: Any = None  # the numpy dtype
        writer.add_tensor_info(spec.name, spec.shape, unused, spec.nbytes, gguf.GGMLQuantizationType[spec.dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return bytes(buffer.getvalue())
