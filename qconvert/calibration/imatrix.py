"""Reads the importance matrices that llama-imatrix writes, as GGUF or in the older .dat format. It needs no torch."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qconvert.containers.files import read_bytes, stream, whole_file
from qconvert.containers.gguf import MAGIC, read_gguf
from qconvert.containers.limits import MAX_GGUF_ENTRIES
from qconvert.containers.safetensors import describe_failed_download
from qconvert.errors import QConvertError, explained_os_errors

Array = NDArray[np.float32]
_Entry = tuple[str, Array, Array]
"""A weight's name, its summed squared inputs [rows, columns], and the number of terms in each row's sums [rows, 1]."""

_MAX_NAME_BYTES = 1024
_REMEDY = "Give a file that llama-imatrix wrote for this model."


@dataclass(frozen=True, eq=False)
class ImportanceMatrix:
    file: Path
    values: dict[str, Array]
    """The mean squared inputs [experts or 1, in], by GGUF weight name. An expert that saw no token has ones.

    A .dat file does not record the number of experts, so all of a weight's are in one row. `for_weight` splits them.
    """
    checksum: str

    def for_weight(self, name: str, shape: tuple[int, ...]) -> Array | None:
        """The values [experts or 1, in] for a GGUF weight [..., out, in], or None if the file has none for it."""
        if (values := self.values.get(name)) is None:
            return None
        matrices, width = math.prod(shape[:-2]), shape[-1]
        if values.shape not in ((matrices, width), (1, matrices * width)):
            raise QConvertError(
                f"{self.file} has {values.size:,} values for {name}, whose shape is {list(shape)}. {_REMEDY}"
            )
        return values.reshape(matrices, width)


def read_imatrix(file: Path) -> ImportanceMatrix:
    if not file.is_file():
        raise QConvertError(f"{file} {'is not a regular file' if file.exists() else 'does not exist'}. {_REMEDY}")
    with explained_os_errors():
        with file.open("rb") as opened:
            entries = _read_gguf if opened.read(len(MAGIC)) == MAGIC else _read_dat
        values = {}
        for name, sums, counts in entries(file):
            if name in values:
                raise QConvertError(f"{file} has two entries for {name}. {_REMEDY}")
            values[name] = _means(file, name, sums, counts)
        if not values:
            raise QConvertError(f"{file} is not an importance matrix. {_REMEDY}")
        return ImportanceMatrix(file, values, stream(whole_file(file)))


def _means(file: Path, name: str, sums: Array, counts: Array) -> Array:
    if not all(np.isfinite(array).all() and (array >= 0).all() for array in (sums, counts)):
        raise QConvertError(f"{file} has a negative, infinite or NaN value for {name}. Run llama-imatrix again.")
    unseen = (counts < 1) | ~sums.any(axis=1, keepdims=True)
    return np.where(unseen, 1, sums / np.maximum(counts, 1)).astype(np.float32)


def _read_gguf(file: Path) -> Iterator[_Entry]:
    tensors = read_gguf(file).tensors
    for name in sorted({key.rpartition(".")[0] for key in tensors if key.endswith((".in_sum2", ".counts"))}):
        sums, counts = tensors.get(f"{name}.in_sum2"), tensors.get(f"{name}.counts")
        if not sums or not counts or not sums.size or not counts.size or sums.size % counts.size:
            raise QConvertError(f"{file} is damaged: the sums and the counts for {name} do not match. {_REMEDY}")
        if not sums.dtype == counts.dtype == "F32":
            raise QConvertError(f"{file} is damaged: the sums and the counts for {name} must be F32. {_REMEDY}")
        first, second = (np.frombuffer(read_bytes(t), "<f4").reshape(counts.size, -1) for t in (sums, counts))
        yield name, first, second


def _read_dat(file: Path) -> Iterator[_Entry]:
    """The file has a count of entries. Each is a name, a number of calls and an array of floats. All ints are i32."""
    size = file.stat().st_size
    with file.open("rb") as opened:
        start = opened.read(64)
        opened.seek(4)
        count = int.from_bytes(start[:4], "little")
        if len(start) < 4 or count > MAX_GGUF_ENTRIES:
            raise QConvertError(
                f"{file} {describe_failed_download(start) or f'is not an importance matrix. {_REMEDY}'}"
            )

        def read(length: int, limit: int = size) -> bytes:
            if not 0 < length <= min(limit, size - opened.tell()):
                raise QConvertError(f"{file} is cut off, or is not an importance matrix. {_REMEDY}")
            return opened.read(length)

        for _ in range(count):
            name = read(int.from_bytes(read(4), "little"), _MAX_NAME_BYTES).decode(errors="surrogateescape")
            if not name.isprintable():
                raise QConvertError(f"{file} is not an importance matrix. {_REMEDY}")
            calls, length = struct.unpack("<ii", read(8))
            # With no calls recorded, the values are means already.
            yield name, np.frombuffer(read(4 * length), "<f4")[None], np.array([[calls or 1]], np.float32)
