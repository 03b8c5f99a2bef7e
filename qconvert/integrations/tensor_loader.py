"""Reads a model's tensors from a quantized checkpoint, verifying their checksums.

Folded scales are not undone: the stored tensors together compute what the original does, and unfolding would add
rounding error.
"""

from dataclasses import replace

import torch
from torch import Tensor

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.errors import explained_os_errors
from qconvert.execution.device import open_device
from qconvert.kernels.matmul.parts import Parts
from qconvert.layouts.native import NATIVE
from qconvert.nn.matching import Binding
from qconvert.nn.matmul import select_parts
from qconvert.nn.packed import StackedExperts, chunk_parts
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.readers.tensors import TensorReader


class TensorLoader:
    """Loads tensors onto any device. Thread-safe."""

    def __init__(self, checkpoint: QuantizedCheckpoint) -> None:
        self._checkpoint = checkpoint
        self._readers: dict[torch.device, TensorReader] = {}

    def read(self, binding: Binding, device: torch.device) -> dict[str, Tensor]:
        """The tensors to set on the binding's module, by attribute name."""
        read_device = device if device.type == "cuda" else torch.device("cpu")
        if read_device not in self._readers:
            self._readers.setdefault(read_device, TensorReader(self._checkpoint, open_device(read_device)))
        reader = self._readers[read_device]
        with explained_os_errors():
            tensors = (
                _quantized(reader, binding)
                if binding.packed
                else {binding.slot.attribute: _unquantized(reader, binding)}
            )
        return {name: tensor.to(device) for name, tensor in tensors.items()}

    def wait(self) -> None:
        for reader in self._readers.values():
            reader.device.wait()


def _unquantized(reader: TensorReader, binding: Binding) -> Tensor:
    dtype = binding.slot.dtype
    wanted = dtype if dtype.is_floating_point else None
    return binding.source.build(lambda entry: reader.tensor(replace(entry, fold=None), wanted)).to(dtype).contiguous()


def _parts(reader: TensorReader, entry: ManifestEntry) -> Parts:
    weight = reader.weight(entry)
    with reader.device.computing(entry.name) as kernels:
        return Parts(**{key: part.contiguous() for key, part in NATIVE.write(weight, kernels).items()})


def _quantized(reader: TensorReader, binding: Binding) -> dict[str, Tensor]:
    packed, source = binding.packed, binding.source
    assert packed is not None
    if isinstance(packed, StackedExperts):
        tensors = packed.positions(reader.device.torch)
        for entries, projection in zip(source.projections, packed.bands, strict=True):
            for piece in (packed.pieces[index] for index in projection):
                stacks = {
                    name: torch.empty_like(t, device=reader.device.torch) for name, t in piece.meta_tensors().items()
                }
                for position, expert in enumerate(piece.experts):
                    for name, part in zip(piece.names, _parts(reader, entries[expert]), strict=True):
                        if part is not None:
                            stacks[name][position] = part
                tensors |= stacks
        return tensors

    (entry,) = source.entries
    parts, chunked = _parts(reader, entry), source.kind == "chunk"
    if chunked:
        parts = select_parts(chunk_parts(parts, entry.source.shape[0] // packed.shape[0]), source.chunk)
    named = zip(packed.pieces[0].names, parts, strict=True)
    return {name: part.clone() if chunked else part for name, part in named if part is not None}
