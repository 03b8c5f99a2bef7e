"""Lending a weightless model the tensors of a checkpoint, a block at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qconvert.checkpoint.entry import ROWS_FIRST, TRANSPOSED, ManifestEntry
from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import QConvertError
from qconvert.integrations.library import format_names
from qconvert.integrations.load_into import library_of, rebuild_meta_buffers
from qconvert.nn.matching import Binding, match
from qconvert.runtime.device import Device
from qconvert.weights.views import from_matrix

_LISTS = nn.ModuleList | nn.Sequential


class RowRange(NamedTuple):
    """Rows of the matrix that a source tensor is quantized as."""

    name: str
    start: int
    stop: int


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the innermost lists of layers. A list of experts belongs to the block around it."""
    for child in module.children():
        if isinstance(module, _LISTS) and not isinstance(child, _LISTS) and not _repeats(child):
            yield child
        else:
            yield from blocks_of(child)


def _repeats(module: nn.Module) -> bool:
    """Whether it has a list with several alike members that are themselves made of layers."""
    for path, inner in module.named_modules():
        if isinstance(inner, _LISTS) and "expert" not in path:
            kinds = [type(member) for member in inner.children() if next(member.children(), None) is not None]
            if len(set(kinds)) < len(kinds):
                return True
    return False


class BlockwiseModel:
    """What lies outside the blocks stays on the device, since the model's own code may read it at any time.

    So does everything, in a model of up to `whole_up_to` bytes.
    """

    def __init__(
        self, model: nn.Module, source: Checkpoint, entries: Iterable[ManifestEntry], device: Device, whole_up_to: int
    ) -> None:
        self.model, self.source, self._device = model, source, device
        library = library_of(model)
        found = match(model, library.sources({entry.name: entry for entry in entries}), library.ties())
        missing, _ = library.filter_ignored_keys([slot.name for slot in found.missing if not slot.is_buffer], ())
        if missing:
            raise QConvertError(f"{source.path} does not fit {type(model).__name__}: it lacks {format_names(missing)}.")
        for module, name, buffer in list(rebuild_meta_buffers(model, found)):
            module._buffers[name] = buffer
        for module in model.modules():
            real = {name: b for name, b in module._buffers.items() if b is not None and not b.is_meta}
            module._buffers.update({name: buffer.to(device.torch) for name, buffer in real.items()})

        self.blocks, self.bindings = list(blocks_of(model)), found.bindings
        self.nbytes = sum(math.prod(binding.slot.shape) * binding.slot.dtype.itemsize for binding in found.bindings)
        self._by_module: dict[nn.Module, list[Binding]] = {}
        inside = {module for block in self.blocks for module in block.modules()}
        self._resident: set[str] = set()
        for binding in found.bindings:
            for slot in (binding.slot, *binding.tied):
                self._by_module.setdefault(slot.module, []).append(binding)
            head = all(entry.role == "head" for entry in binding.source.entries)
            outside = any(slot.module not in inside for slot in (binding.slot, *binding.tied))
            if (outside and not head) or self.nbytes <= whole_up_to:
                self._resident.add(binding.slot.name)
                install(binding, self._read(binding))

    def _read(self, binding: Binding) -> Tensor:
        bands = [[self._device.load(self.source.tensors[r.name])[0] for r in band] for band in binding.source.bands]
        return binding.source.assemble(bands).to(binding.slot.dtype).contiguous()

    @contextmanager
    def materialized(self, module: nn.Module) -> Iterator["MaterializedBlock"]:
        bindings = {
            binding.slot.name: binding for inner in module.modules() for binding in self._by_module.get(inner, ())
        }
        borrowed = [binding for name, binding in bindings.items() if name not in self._resident]
        try:
            for binding in borrowed:
                install(binding, self._read(binding))
            block = MaterializedBlock(bindings.values())
            yield block
            block.use(rounded=False)
        finally:
            for binding in borrowed:
                install(binding, torch.empty(binding.slot.shape, dtype=binding.slot.dtype, device="meta"))


def install(binding: Binding, tensor: Tensor) -> None:
    """A tensor that was computed from trained ones goes in as it is, so that gradients reach those."""
    parameter: Any = tensor if tensor.requires_grad else nn.Parameter(tensor, False)
    for slot in (binding.slot, *binding.tied):
        if slot.is_buffer:
            slot.module._buffers[slot.attribute] = tensor
        else:
            slot.module._parameters[slot.attribute] = parameter


class MaterializedBlock:
    """A block's tensors in two versions: as the source has them, and with what has been rounded so far."""

    def __init__(self, bindings: Iterable[Binding]) -> None:
        self._bindings = {binding.slot.name: binding for binding in bindings}
        self._original = {name: getattr(e.slot.module, e.slot.attribute).data for name, e in self._bindings.items()}
        self._rounded: dict[str, Tensor] = {}
        self._by_address = {_address(self._original[name]): binding for name, binding in self._bindings.items()}
        self.names = {entry.name for binding in self._bindings.values() for entry in binding.source.entries}

    def use(self, rounded: bool) -> None:
        for name, tensor in self._rounded.items():
            install(self._bindings[name], tensor if rounded else self._original[name])

    def replace(self, matrices: Mapping[str, Tensor]) -> None:
        """Take decoded matrices, by their source tensors' names."""
        for name, binding in self._bindings.items():
            source, first = binding.source, 0
            for band in source.bands:
                for expert, entry in enumerate(band):
                    if entry.name not in matrices:
                        continue
                    if name not in self._rounded:
                        self._rounded[name] = self._original[name].clone()
                        self._by_address[_address(self._rounded[name])] = binding
                    tensor = from_matrix(matrices[entry.name], entry)
                    if source.kind == "stacked":
                        self._rounded[name][expert, first : first + len(tensor)] = tensor
                    else:
                        self._rounded[name].copy_(source.assemble([[tensor]]))
                first += band[0].source.shape[0] if source.kind == "stacked" else 0

    def spans(self, weight: Tensor) -> tuple[RowRange, ...]:
        """What a view [out, in] of a lent tensor, or a convolution's whole weight, is in the source, if anything."""
        binding = self._by_address.get(_address(weight))
        if binding is None or binding.source.kind == "other" or len(shape := binding.slot.shape) < 2:
            return ()
        source, entry = binding.source, binding.source.entries[0]
        if weight.dim() > 2:
            whole = source.kind == "same" and entry.view == ROWS_FIRST and weight.shape == shape
            return (RowRange(entry.name, 0, shape[0]),) if whole and weight.is_contiguous() else ()
        if len(shape) > 2 and entry.view == ROWS_FIRST and source.kind != "stacked":
            return ()
        expert, place = divmod(int(weight.storage_offset()), shape[-2] * shape[-1])
        if (entry.view == TRANSPOSED) == (source.kind == "transposed"):
            (height, width), strides, first = shape[-2:], (shape[-1], 1), place / shape[-1]
        else:
            (width, height), strides, first = shape[-2:], (1, shape[-1]), place
        if weight.stride() != strides or weight.shape[1] != width or first % 1:
            return ()
        start, stop = int(first), int(first) + len(weight)
        if source.kind != "stacked":
            before = (expert + source.chunk) * height
            return (RowRange(entry.name, before + start, before + stop),)
        spans = []
        for band in source.bands:
            rows = band[expert].source.shape[0]
            if max(start, 0) < min(stop, rows):
                spans.append(RowRange(band[expert].name, max(start, 0), min(stop, rows)))
            start, stop = start - rows, stop - rows
        return tuple(spans)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
