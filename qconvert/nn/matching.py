"""Which records fill which of a model's tensors, and which stay quantized. Only headers are read."""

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
from qconvert.nn.packed import FusedExperts, Packed, Piece, StackedExperts, cut_qspec
from qconvert.schemes.scheme import QuantSpec

Kind = Literal["same", "stacked", "transposed", "chunk", "other"]
"""stacked: each band is a stack of experts. transposed: the last two axes. chunk: one of equal runs of rows."""


@dataclass(frozen=True)
class Source:
    """How a checkpoint gives one tensor of a model. A library may rearrange tensors as it loads them."""

    bands: tuple[tuple[ManifestEntry, ...], ...]
    shape: tuple[int, ...]
    kind: Kind = "same"
    assemble: Callable[[list[list[Tensor]]], Tensor] = lambda bands: bands[0][0]
    """The tensor, from the decoded records."""
    chunk: int = 0

    @classmethod
    def of(cls, entry: ManifestEntry) -> Source:
        return cls(((entry,),), entry.source.shape)

    @property
    def entries(self) -> list[ManifestEntry]:
        return [entry for band in self.bands for entry in band]

    @property
    def content(self) -> object:
        """Equal for sources that give equal tensors."""
        return self.kind, self.chunk, [(r.qspec, [part.checksum for part in r.parts.values()]) for r in self.entries]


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
    """Shared by tied tensors."""

    @property
    def is_buffer(self) -> bool:
        return self.attribute in self.module._buffers

    def beside(self, attribute: str) -> str:
        """The full name of another of the module's tensors."""
        return self.name.removesuffix(self.attribute) + attribute


@dataclass(frozen=True)
class Binding:
    """One tensor to read."""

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
        return [e.slot.name for e in self.bindings if not e.packed and any(r.qspec for r in e.source.entries)]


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
    """`ties` names tensors that are to be one, though they may not be yet. Raises if a shape differs."""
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
            # Tied tensors that the checkpoint holds in two versions, such as one quantized and one kept, come apart.
            source = sources.get(slot.name, sources[group[0].name])
            if any((e.slot.module, e.slot.attribute) == (slot.module, slot.attribute) for e in own):
                continue
            if same := next((binding for binding in own if binding.source.content == source.content), None):
                same.tied.append(slot)
            else:
                own.append(Binding(slot, source, None, []))
        bindings += [replace(e, packed=_packed(e)) if all(map(_can_hold, [e.slot, *e.tied])) else e for e in own]
    return Match(bindings, missing, [name for name in sources if name not in slots])


def _can_hold(slot: Slot) -> bool:
    """Recurrent layers hand their weights' addresses to cuDNN, and `max_norm` rewrites rows as they are looked up."""
    writes = isinstance(slot.module, nn.RNNBase) or getattr(slot.module, "max_norm", None) is not None
    return slot.dtype.is_floating_point and not (slot.is_buffer or writes)


def _packed(binding: Binding) -> Packed | None:
    slot, source = binding.slot, binding.source
    if source.kind == "other" or not all(entry.qspec for entry in source.entries):
        return None
    if source.kind == "stacked":
        return _stacked(slot, source.bands)
    (entry,) = source.entries
    qspec, view = entry.qspec, entry.view
    assert qspec is not None
    if source.kind == "chunk":
        qspec = cut_qspec(qspec, entry.source.shape[0] // slot.shape[0])
        if view != ROWS_FIRST or not qspec:
            return None
    if source.kind == "transposed":
        if view == ROWS_FIRST:
            return None
        view = COLUMNS_LAST if view == TRANSPOSED else TRANSPOSED
    pieces = (Piece(slot.attribute, qspec),)
    if len(slot.shape) == 3 and view != ROWS_FIRST and (one := cut_qspec(qspec, slot.shape[0])):
        return FusedExperts(slot.shape, slot.dtype, view, pieces, Piece(slot.attribute, one))
    return Packed(slot.shape, slot.dtype, view, pieces)


def _stacked(slot: Slot, bands: Sequence[Sequence[ManifestEntry]]) -> Packed | None:
    pieces: list[Piece] = []
    numbers = []
    for band in bands:
        by_qspec: dict[QuantSpec, list[int]] = defaultdict(list)
        for expert, entry in enumerate(band):
            if entry.qspec is None or entry.view != ROWS_FIRST or len(entry.source.shape) != 2:
                return None
            by_qspec[entry.qspec].append(expert)
        numbers.append(tuple(range(len(pieces), len(pieces) + len(by_qspec))))
        for qspec, experts in by_qspec.items():
            pieces.append(Piece(f"{slot.attribute}_{len(pieces)}", qspec, tuple(experts)))
    return StackedExperts(slot.shape, slot.dtype, COLUMNS_LAST, tuple(pieces), tuple(numbers))
