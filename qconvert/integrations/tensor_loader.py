"""Reading the tensors that a match calls for, checksums checked.

Folds stay in: the stored tensors together compute what the source does, and undoing a fold would round again.
"""

from dataclasses import replace

import torch
from torch import Tensor

from qconvert.checkpoint.entry import Record
from qconvert.errors import explained_os_errors
from qconvert.kernels.matmul.parts import Parts
from qconvert.layouts import LAYOUTS
from qconvert.nn.matching import Entry
from qconvert.nn.packed import StackedExperts, cut, pick
from qconvert.readers.checkpoint import Converted
from qconvert.readers.tensors import Reader
from qconvert.runtime.device import open_device


class Supply:
    """A checkpoint's tensors, on whichever devices they are wanted. Many threads may read at once."""

    def __init__(self, converted: Converted) -> None:
        self._converted = converted
        self._readers: dict[torch.device, Reader] = {}

    def read(self, entry: Entry, device: torch.device) -> dict[str, Tensor]:
        """What the entry's module is to hold, by attribute."""
        through = device if device.type == "cuda" else torch.device("cpu")
        if through not in self._readers:
            self._readers.setdefault(through, Reader(self._converted, open_device(through)))
        reader = self._readers[through]
        with explained_os_errors():
            tensors = _quantized(reader, entry) if entry.packed else {entry.slot.attribute: _ordinary(reader, entry)}
        return {name: tensor.to(device) for name, tensor in tensors.items()}

    def wait(self) -> None:
        for reader in self._readers.values():
            reader.device.wait()


def _ordinary(reader: Reader, entry: Entry) -> Tensor:
    dtype = entry.slot.dtype
    wanted = dtype if dtype.is_floating_point else None
    bands = [[reader.tensor(replace(record, fold=None), wanted) for record in band] for band in entry.source.bands]
    return entry.source.assemble(bands).to(dtype).contiguous()


def _parts(reader: Reader, record: Record) -> Parts:
    weight = reader.weight(record)
    with reader.device.computing(record.name) as kernels:
        return Parts(**{key: part.contiguous() for key, part in LAYOUTS["native"].write(weight, kernels).items()})


def _quantized(reader: Reader, entry: Entry) -> dict[str, Tensor]:
    packed, source = entry.packed, entry.source
    assert packed is not None
    if isinstance(packed, StackedExperts):
        tensors = packed.positions(reader.device.torch)
        for records, band in zip(source.bands, packed.bands, strict=True):
            for piece in (packed.pieces[number] for number in band):
                stacks = {name: torch.empty_like(t, device=reader.device.torch) for name, t in piece.blanks().items()}
                for position, expert in enumerate(piece.experts):
                    for name, part in zip(piece.names, _parts(reader, records[expert]), strict=True):
                        if part is not None:
                            stacks[name][position] = part
                tensors |= stacks
        return tensors

    (record,) = source.records
    parts, chunked = _parts(reader, record), source.kind == "chunk"
    if chunked:
        parts = pick(cut(parts, record.source.shape[0] // packed.shape[0]), source.chunk)
    named = zip(packed.pieces[0].names, parts, strict=True)
    return {name: part.clone() if chunked else part for name, part in named if part is not None}
