"""Reading the tensors that a match calls for, checksums checked.

Folds stay in: the stored tensors together compute what the source does, and undoing a fold would round again.
"""

from dataclasses import replace

import torch
from torch import Tensor

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.errors import explained_os_errors
from qconvert.kernels.matmul.parts import Parts
from qconvert.layouts.native import NATIVE
from qconvert.nn.matching import Binding
from qconvert.nn.packed import StackedExperts, cut, pick
from qconvert.readers.checkpoint import QuantizedCheckpoint
from qconvert.readers.tensors import TensorReader
from qconvert.runtime.device import open_device


class TensorLoader:
    """A checkpoint's tensors, on whichever devices they are wanted. Many threads may read at once."""

    def __init__(self, converted: QuantizedCheckpoint) -> None:
        self._converted = converted
        self._readers: dict[torch.device, TensorReader] = {}

    def read(self, binding: Binding, device: torch.device) -> dict[str, Tensor]:
        """What the entry's module is to hold, by attribute."""
        through = device if device.type == "cuda" else torch.device("cpu")
        if through not in self._readers:
            self._readers.setdefault(through, TensorReader(self._converted, open_device(through)))
        reader = self._readers[through]
        with explained_os_errors():
            tensors = (
                _quantized(reader, binding) if binding.packed else {binding.slot.attribute: _ordinary(reader, binding)}
            )
        return {name: tensor.to(device) for name, tensor in tensors.items()}

    def wait(self) -> None:
        for reader in self._readers.values():
            reader.device.wait()


def _ordinary(reader: TensorReader, binding: Binding) -> Tensor:
    dtype = binding.slot.dtype
    wanted = dtype if dtype.is_floating_point else None
    bands = [[reader.tensor(replace(entry, fold=None), wanted) for entry in band] for band in binding.source.bands]
    return binding.source.assemble(bands).to(dtype).contiguous()


def _parts(reader: TensorReader, entry: ManifestEntry) -> Parts:
    weight = reader.weight(entry)
    with reader.device.computing(entry.name) as kernels:
        return Parts(**{key: part.contiguous() for key, part in NATIVE.write(weight, kernels).items()})


def _quantized(reader: TensorReader, binding: Binding) -> dict[str, Tensor]:
    packed, source = binding.packed, binding.source
    assert packed is not None
    if isinstance(packed, StackedExperts):
        tensors = packed.positions(reader.device.torch)
        for entries, band in zip(source.bands, packed.bands, strict=True):
            for piece in (packed.pieces[number] for number in band):
                stacks = {name: torch.empty_like(t, device=reader.device.torch) for name, t in piece.blanks().items()}
                for position, expert in enumerate(piece.experts):
                    for name, part in zip(piece.names, _parts(reader, entries[expert]), strict=True):
                        if part is not None:
                            stacks[name][position] = part
                tensors |= stacks
        return tensors

    (entry,) = source.entries
    parts, chunked = _parts(reader, entry), source.kind == "chunk"
    if chunked:
        parts = pick(cut(parts, entry.source.shape[0] // packed.shape[0]), source.chunk)
    named = zip(packed.pieces[0].names, parts, strict=True)
    return {name: part.clone() if chunked else part for name, part in named if part is not None}
