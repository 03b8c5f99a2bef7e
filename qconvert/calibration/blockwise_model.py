"""Loads a checkpoint's tensors into a model on the meta device, one block at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qconvert.checkpoint.entry import ROWS_FIRST, TRANSPOSED, ManifestEntry
from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import QConvertError
from qconvert.execution.device import Device
from qconvert.integrations.library import format_names
from qconvert.integrations.load_into import library_of, rebuild_meta_buffers
from qconvert.nn.matching import Binding, match
from qconvert.weights.views import from_matrix

_LISTS = nn.ModuleList | nn.Sequential


class RowRange(NamedTuple):
    """A range of rows of a source tensor, in the [out, in] view in which it is quantized."""

    name: str
    start: int
    stop: int


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The model's blocks: the members of its innermost layer lists. A list of experts is part of its block."""
    for child in module.children():
        if isinstance(module, _LISTS) and not isinstance(child, _LISTS) and not _has_layer_list(child):
            yield child
        else:
            yield from blocks_of(child)


def _has_layer_list(module: nn.Module) -> bool:
    """Whether the module contains a list with several non-leaf modules of the same class, other than experts."""
    for path, inner in module.named_modules():
        if isinstance(inner, _LISTS) and "expert" not in path:
            kinds = [type(member) for member in inner.children() if next(member.children(), None) is not None]
            if len(set(kinds)) < len(kinds):
                return True
    return False


class BlockwiseModel:
    """A model whose blocks are loaded on demand.

    Tensors outside the blocks stay on the device, because the model's own code may read them at any time. If the model
    is no larger than `resident_bytes`, all of its tensors stay there.
    """

    def __init__(
        self,
        model: nn.Module,
        source: Checkpoint,
        entries: Iterable[ManifestEntry],
        device: Device,
        resident_bytes: int,
    ) -> None:
        self.model, self.source, self._device = model, source, device
        library = library_of(model)
        sources = library.sources({entry.name: entry for entry in entries})
        found = match(model, sources, library.ties())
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
        self._copies = {
            binding.source.entries[0].name: [
                entry.name for slot in binding.tied if slot.name in sources for entry in sources[slot.name].entries
            ]
            for binding in found.bindings
            if binding.tied and binding.source.entries[0].role in ("embedding", "head")
        }
        for binding in found.bindings:
            for slot in (binding.slot, *binding.tied):
                self._by_module.setdefault(slot.module, []).append(binding)
            head = all(entry.role == "head" for entry in binding.source.entries)
            outside = any(slot.module not in inside for slot in (binding.slot, *binding.tied))
            if (outside and not head) or self.nbytes <= resident_bytes:
                self._resident.add(binding.slot.name)
                install(binding, self._read(binding))

    def _read(self, binding: Binding) -> Tensor:
        tensor = binding.source.build(lambda entry: self._device.load(self.source.tensors[entry.name])[0])
        return tensor.to(binding.slot.dtype).contiguous()

    def embeddings(self) -> list[Tensor]:
        """The embedding tables that stay loaded."""
        tables = [binding.slot for binding in self.bindings if binding.source.entries[0].role == "embedding"]
        return [getattr(slot.module, slot.attribute) for slot in tables if slot.name in self._resident]

    def switch_to(self, source: Checkpoint) -> None:
        """From now on, read another checkpoint, whose tensors have the same names and shapes."""
        self.source = source
        for binding in self.bindings:
            if binding.slot.name in self._resident:
                install(binding, self._read(binding))

    @contextmanager
    def materialized(self, module: nn.Module) -> Iterator["MaterializedBlock"]:
        """Load the module's tensors for the duration of the context."""
        bindings = {
            binding.slot.name: binding for inner in module.modules() for binding in self._by_module.get(inner, ())
        }
        temporary = [binding for name, binding in bindings.items() if name not in self._resident]
        try:
            for binding in temporary:
                install(binding, self._read(binding))
            block = MaterializedBlock(bindings.values(), self._copies)
            yield block
            block.use(quantized=False)
        finally:
            for binding in temporary:
                install(binding, torch.empty(binding.slot.shape, dtype=binding.slot.dtype, device="meta"))


def install(binding: Binding, tensor: Tensor) -> None:
    """Put a tensor in the model. One that requires grad is not wrapped in a Parameter, which would detach it."""
    parameter: Any = tensor if tensor.requires_grad else nn.Parameter(tensor, False)
    for slot in (binding.slot, *binding.tied):
        if slot.is_buffer:
            slot.module._buffers[slot.attribute] = tensor
        else:
            slot.module._parameters[slot.attribute] = parameter


class MaterializedBlock:
    """A loaded block, which can switch between its original weights and those quantized so far (held as floats)."""

    def __init__(self, bindings: Iterable[Binding], copies: Mapping[str, Sequence[str]]) -> None:
        self.copies = copies
        """For a tied embedding, the other names under which the checkpoint stores it. The model loads only one."""
        self._bindings = {binding.slot.name: binding for binding in bindings}
        self._original = {name: getattr(e.slot.module, e.slot.attribute).data for name, e in self._bindings.items()}
        self._quantized: dict[str, Tensor] = {}
        self._by_address = {storage_address(self._original[name]): binding for name, binding in self._bindings.items()}
        self.names = {entry.name for binding in self._bindings.values() for entry in binding.source.entries}
        self.names |= {copy for name in self.names for copy in copies.get(name, ())}

    def use(self, quantized: bool) -> None:
        for name, tensor in self._quantized.items():
            install(self._bindings[name], tensor if quantized else self._original[name])

    def replace(self, matrices: Mapping[str, Tensor]) -> None:
        """Set the quantized version of some weights, given as dequantized [out, in] matrices by source tensor name."""
        for name, binding in self._bindings.items():
            source, first = binding.source, 0
            for projection in source.projections:
                for expert, entry in enumerate(projection):
                    if entry.name not in matrices:
                        continue
                    if name not in self._quantized:
                        self._quantized[name] = self._original[name].clone()
                        self._by_address[storage_address(self._quantized[name])] = binding
                    tensor = from_matrix(matrices[entry.name], entry)
                    if source.kind == "stacked":
                        self._quantized[name][expert, first : first + len(tensor)] = tensor
                    else:
                        self._quantized[name].copy_(source.assemble([[tensor]]))
                first += projection[0].source.shape[0] if source.kind == "stacked" else 0

    def row_ranges(self, weight: Tensor) -> tuple[RowRange, ...]:
        """The source rows that a matmul operand [out, in] or a convolution weight refers to. Empty if unknown."""
        binding = self._by_address.get(storage_address(weight))
        if binding is None or binding.source.kind == "other" or len(shape := binding.slot.shape) < 2:
            return ()
        source, entry = binding.source, binding.source.entries[0]
        if weight.dim() > 2:
            whole = source.kind == "same" and entry.view == ROWS_FIRST and weight.shape == shape
            return (RowRange(entry.name, 0, shape[0]),) if whole and weight.is_contiguous() else ()
        if len(shape) > 2 and entry.view == ROWS_FIRST and source.kind != "stacked":
            return ()
        expert, offset = divmod(int(weight.storage_offset()), shape[-2] * shape[-1])
        if (entry.view == TRANSPOSED) == (source.kind == "transposed"):
            (height, width), strides, first = shape[-2:], (shape[-1], 1), offset / shape[-1]
        else:
            (width, height), strides, first = shape[-2:], (1, shape[-1]), offset
        if weight.stride() != strides or weight.shape[1] != width or first % 1:
            return ()
        start, stop = int(first), int(first) + len(weight)
        if source.kind != "stacked":
            before = (expert + source.chunk) * height
            return (RowRange(entry.name, before + start, before + stop),)
        row_ranges = []
        for projection in source.projections:
            rows = projection[expert].source.shape[0]
            if max(start, 0) < min(stop, rows):
                row_ranges.append(RowRange(projection[expert].name, max(start, 0), min(stop, rows)))
            start, stop = start - rows, stop - rows
        return tuple(row_ranges)


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
