"""The trainable quantized model. Its weights stay quantized, and are dequantized in the forward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qconvert.calibration.blockwise_model import BlockwiseModel, install
from qconvert.checkpoint.entry import KEPT_PART, ManifestEntry
from qconvert.execution.device import total_memory
from qconvert.models.fused import fused_sets
from qconvert.nn.matching import Binding, Source
from qconvert.readers.tensors import TensorReader
from qconvert.reports.report import Report
from qconvert.targets import TARGETS
from qconvert.training.tuning.teacher import wrap_forward
from qconvert.training.tuning.trainable import Offset, TrainedWeight
from qconvert.weights.quantized import QuantizedWeight
from qconvert.weights.views import from_matrix, to_matrix

Snapshot = dict[str, QuantizedWeight | Tensor]
"""The trained tensors as they would be stored, by source tensor name."""

_CHECKPOINTING_FRACTION = 1 / 64
"""A model larger than this fraction of device memory uses gradient checkpointing on each block."""


class Student:
    """Reuses the teacher's model, replacing its tensors with those of the quantized checkpoint."""

    def __init__(self, weights: BlockwiseModel, reader: TensorReader, measured: Report, train_weights: bool) -> None:
        self.model, self._reader, self._weights = weights.model, reader, weights
        self._trained: dict[str, TrainedWeight | Offset] = {}
        self._fused = {name for fused in fused_sets(reader.converted.entries) for name in fused.members}
        errors = {tensor.name: tensor.error.relative for tensor in measured.quantized if tensor.error}
        overall = measured.error.relative if measured.error else 0.0
        self._bindings = []
        for binding in weights.bindings:
            for entry in binding.source.entries:
                if entry.name in self._trained:
                    continue
                if entry.qspec:
                    self._trained[entry.name] = self._matrix(entry, errors[entry.name], train_weights)
                elif entry.role == "norm" and not binding.slot.is_buffer and _is_trainable(kept := self._kept(entry)):
                    self._trained[entry.name] = Offset.of_norm(kept, overall)
            if any(entry.name in self._trained for entry in binding.source.entries):
                self._bindings.append(binding)
                _unload(binding, reader.device.torch)
            else:
                install(binding, self._tensor(binding))
        self.matrices = [tensor for tensor in self._trained.values() if isinstance(tensor, TrainedWeight)]
        norms = [tensor for tensor in self._trained.values() if isinstance(tensor, Offset)]
        self.offsets = [*norms, *(offset for matrix in self.matrices for offset in matrix.offsets)]

    def _kept(self, entry: ManifestEntry) -> Tensor:
        return self._reader.verified_parts(entry)[KEPT_PART]

    def _matrix(self, entry: ManifestEntry, error: float, train_weights: bool) -> TrainedWeight:
        device, source = self._reader.device, None
        if train_weights:
            source = to_matrix(device.load(self._weights.source.tensors[entry.name])[0], entry.view)
            source = fold.apply(source) if (fold := self._reader.fold(entry)) else source
        weight, layout = self._reader.weight(entry), TARGETS[self._reader.converted.layout.name]
        shared = layout.shares_tensor_scale(weight.scheme) and entry.name in self._fused
        return TrainedWeight(weight, error, source, device.kernels, shared)

    def _tensor(self, binding: Binding) -> Tensor:
        def read(entry: ManifestEntry) -> Tensor:
            if (trained := self._trained.get(entry.name)) is None:
                return self._kept(entry).to(binding.slot.dtype)
            value = trained.value().to(binding.slot.dtype)
            return from_matrix(value, entry) if entry.qspec else value

        return binding.source.build(read).contiguous()

    @contextmanager
    def _decoded(self, bindings: Iterable[Binding]) -> Iterator[None]:
        try:
            for binding in bindings:
                install(binding, self._tensor(binding))
            yield
        finally:
            for binding in bindings:
                _unload(binding, self._reader.device.torch)

    def _run_block(self, bindings: list[Binding], forward: Callable[[], Any]) -> Any:
        def decoding() -> Any:
            with self._decoded(bindings):
                return forward()

        return checkpoint(decoding, use_reentrant=False, preserve_rng_state=False)

    @contextmanager
    def running(self) -> Iterator[nn.Module]:
        """The model with the current parameter values, valid for one forward and backward pass."""
        small = self._weights.nbytes < _CHECKPOINTING_FRACTION * total_memory(self._reader.device.torch)
        block_of = {} if small else {inner: block for block in self._weights.blocks for inner in block.modules()}
        groups: dict[nn.Module | None, list[Binding]] = {}
        for binding in self._bindings:
            blocks = {block_of.get(slot.module) for slot in (binding.slot, *binding.tied)}
            groups.setdefault(blocks.pop() if len(blocks) == 1 else None, []).append(binding)
        with ExitStack() as stack:
            for block, bindings in groups.items():
                wrapper = partial(self._run_block, bindings)
                stack.enter_context(self._decoded(bindings) if block is None else wrap_forward(block, wrapper))
            yield self.model

    def snapshot(self) -> Snapshot:
        with torch.no_grad():
            trained = {name: tensor.stored() for name, tensor in self._trained.items()}
        return trained | {copy: trained[name] for name, copy in self._copies()}

    def _copies(self) -> Iterator[tuple[str, str]]:
        """(trained name, other name) for each tied matrix that is stored twice. The two copies must stay equal."""
        tied = [entry for binding in self._bindings if binding.tied for entry in binding.source.entries if entry.qspec]
        for other in self._reader.converted.entries.values():
            if other.name not in self._trained:
                alike = (entry for entry in tied if Source.of(entry).content == Source.of(other).content)
                yield from ((entry.name, other.name) for entry in alike)


def _is_trainable(norm: Tensor) -> bool:
    return norm.is_floating_point() and norm.element_size() > 1 and bool(norm.isfinite().all())


def _unload(binding: Binding, device: torch.device) -> None:
    """Free the tensor. A model that reads it from outside its block gets NaN, not a silently wrong result."""
    install(binding, _nan(binding.slot.dtype, device).expand(binding.slot.shape))


@cache
def _nan(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), torch.nan, dtype=dtype, device=device)
