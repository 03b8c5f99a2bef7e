"""Matches manifest entries to a model's tensors, and decides which stay quantized. Reads only headers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from qconvert.checkpoint.entry import COLUMNS_LAST, ROWS_FIRST, TRANSPOSED, ManifestEntry
from qconvert.errors import QConvertError
from qconvert.nn.modules import packed_of
from qconvert.nn.packed import FusedExperts, Packed, Piece, StackedExperts, chunk_qspec
from qconvert.schemes.scheme import QuantSpec

Kind = Literal["same", "stacked", "transposed", "chunk", "other"]
"""How entries become a model's tensor. stacked: per-expert matrices are stacked to [experts, out, in].

transposed: the last two axes are swapped. chunk: the entry is split into equal row chunks, and one is taken.
"""


@dataclass(frozen=True)
class Source:
    """The checkpoint entries behind one tensor of a model, which a library may rearrange as it loads them."""

    projections: tuple[tuple[ManifestEntry, ...], ...]
    """Entries by projection (such as gate and up) and then by expert. Usually there is just one."""
    shape: tuple[int, ...]
    kind: Kind = "same"
    assemble: Callable[[list[list[Tensor]]], Tensor] = lambda projections: projections[0][0]
    """Builds the model's tensor from the dequantized entries."""
    chunk: int = 0

    @classmethod
    def of(cls, entry: ManifestEntry) -> Source:
        return cls(((entry,),), entry.source.shape)

    @property
    def entries(self) -> list[ManifestEntry]:
        return [entry for projection in self.projections for entry in projection]

    def build(self, read: Callable[[ManifestEntry], Tensor]) -> Tensor:
        """The model's tensor, given a function that reads one entry."""
        return self.assemble([[read(entry) for entry in projection] for projection in self.projections])

    @property
    def content(self) -> object:
        """A comparison key that is equal for sources that give equal tensors."""
        return self.kind, self.chunk, [(e.qspec, [part.checksum for part in e.parts.values()]) for e in self.entries]


@dataclass(frozen=True)
class Slot:
    """A parameter or a persistent buffer."""

    name: str
    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    identity: int
    """The tensor's `id`, which tied tensors share."""

    @property
    def is_buffer(self) -> bool:
        return self.attribute in self.module._buffers

    def beside(self, attribute: str) -> str:
        """The full name of another of the module's tensors."""
        return self.name.removesuffix(self.attribute) + attribute


@dataclass(frozen=True)
class Binding:
    """A model's tensor, its source, and the slots tied to it. `packed` is None if it is loaded unquantized."""

    slot: Slot
    source: Source
    packed: Packed | None
    tied: list[Slot]


@dataclass(frozen=True)
class Match:
    bindings: list[Binding]
    missing: list[Slot]
    extra: list[str]

    @property
    def decoded(self) -> list[str]:
        """Tensors that are quantized in the checkpoint, and that the model has to hold as floats."""
        return [b.slot.name for b in self.bindings if not b.packed and any(entry.qspec for entry in b.source.entries)]


def slots_of(model: nn.Module) -> dict[str, Slot]:
    return {slot.name: slot for slot in _slots(model)}


def _slots(model: nn.Module) -> Iterator[Slot]:
    for path, module in model.named_modules(remove_duplicate=False):
        prefix, hidden = f"{path}." if path else "", set(module._non_persistent_buffers_set)
        for name, packed in packed_of(module).items():
            hidden.update(packed.names)
            codes = packed.codes(module)
            yield Slot(prefix + name, module, name, packed.shape, packed.dtype, codes.device, id(codes))
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or name in hidden:
                continue
            if nn.parameter.is_lazy(tensor):
                raise QConvertError(f"{prefix}{name} is lazy, and has no shape yet. Run the model once, then load it.")
            yield Slot(prefix + name, module, name, tuple(tensor.shape), tensor.dtype, tensor.device, id(tensor))


def match(model: nn.Module, sources: Mapping[str, Source], ties: Mapping[str, str]) -> Match:
    """`ties` maps a tensor's name to the one that it should be tied to. Raises QConvertError if a shape differs."""
    slots = slots_of(model)
    groups: dict[int, list[Slot]] = defaultdict(list)
    for name, slot in slots.items():
        if name in sources and sources[name].shape != slot.shape:
            raise QConvertError(
                f"{name} is {list(sources[name].shape)} in the checkpoint, and {list(slot.shape)} in the model."
            )
        groups[slots.get(ties.get(name, name), slot).identity].append(slot)

    bindings, missing = [], []
    for group in groups.values():
        group.sort(key=lambda slot: (slot.name not in sources, slot.name in ties))
        if group[0].name not in sources:
            missing += group
            continue
        own: list[Binding] = []
        for slot in group:
            # Tied tensors are untied if the checkpoint stores them differently, such as one quantized and one not.
            source = sources.get(slot.name, sources[group[0].name])
            if any((b.slot.module, b.slot.attribute) == (slot.module, slot.attribute) for b in own):
                continue
            if same := next((binding for binding in own if binding.source.content == source.content), None):
                same.tied.append(slot)
            else:
                own.append(Binding(slot, source, None, []))
        bindings += [replace(binding, packed=_packed(binding)) for binding in own]
    return Match(bindings, missing, [name for name in sources if name not in slots])


def _can_stay_quantized(slot: Slot) -> bool:
    """Whether the slot can stay quantized. RNNs pass raw pointers to cuDNN, and `max_norm` writes to the weight."""
    writes = isinstance(slot.module, nn.RNNBase) or getattr(slot.module, "max_norm", None) is not None
    return slot.dtype.is_floating_point and not (slot.is_buffer or writes)


def _packed(binding: Binding) -> Packed | None:
    slot, source = binding.slot, binding.source
    quantized = source.kind != "other" and all(entry.qspec for entry in source.entries)
    if not quantized or not all(map(_can_stay_quantized, [slot, *binding.tied])):
        return None
    if source.kind == "stacked":
        return _stacked(slot, source.projections)
    (entry,) = source.entries
    qspec, view = entry.qspec, entry.view
    assert qspec is not None
    if source.kind == "chunk":
        qspec = chunk_qspec(qspec, entry.source.shape[0] // slot.shape[0])
        if view != ROWS_FIRST or not qspec:
            return None
    if source.kind == "transposed":
        if view == ROWS_FIRST:
            return None
        view = COLUMNS_LAST if view == TRANSPOSED else TRANSPOSED
    pieces = (Piece(slot.attribute, qspec),)
    if len(slot.shape) == 3 and view != ROWS_FIRST and (one := chunk_qspec(qspec, slot.shape[0])):
        return FusedExperts(slot.shape, slot.dtype, view, pieces, Piece(slot.attribute, one))
    return Packed(slot.shape, slot.dtype, view, pieces)


def _stacked(slot: Slot, projections: Sequence[Sequence[ManifestEntry]]) -> Packed | None:
    pieces: list[Piece] = []
    indices = []
    for projection in projections:
        by_qspec: dict[QuantSpec, list[int]] = defaultdict(list)
        for expert, entry in enumerate(projection):
            if entry.qspec is None or entry.view != ROWS_FIRST or len(entry.source.shape) != 2:
                return None
            by_qspec[entry.qspec].append(expert)
        indices.append(tuple(range(len(pieces), len(pieces) + len(by_qspec))))
        for qspec, experts in by_qspec.items():
            pieces.append(Piece(f"{slot.attribute}_{len(pieces)}", qspec, tuple(experts)))
    return StackedExperts(slot.shape, slot.dtype, COLUMNS_LAST, tuple(pieces), tuple(indices))
