"""The converted model as one that learns. Its weights stay quantized, and are decoded as it runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qconvert.calibration.blockwise_model import Weights, install
from qconvert.checkpoint.entry import KEPT_PART, Record
from qconvert.layouts import LAYOUTS
from qconvert.models.module_names import fused_into
from qconvert.nn.matching import Entry, Source
from qconvert.readers.tensors import Reader
from qconvert.reports.report import Report
from qconvert.runtime.device import total_memory
from qconvert.training.tuning.teacher import wrapped
from qconvert.training.tuning.trainable import Offset, TrainedWeight
from qconvert.weights.quantized import QuantizedWeight
from qconvert.weights.views import from_matrix, to_matrix

Snapshot = dict[str, QuantizedWeight | Tensor]
"""The trained tensors as they would be stored, by their source's names."""

_SMALL_SHARE = 1 / 64
"""Of the device's memory. A larger model decodes each block anew for the backward pass, and keeps only its input."""


class Student:
    """Takes over the model that `weights` filled with the original's."""

    def __init__(self, weights: Weights, reader: Reader, measured: Report, train_weights: bool) -> None:
        self.model, self._reader, self._weights = weights.model, reader, weights
        self._trained: dict[str, TrainedWeight | Offset] = {}
        errors = {tensor.name: tensor.error.relative for tensor in measured.quantized if tensor.error}
        overall = measured.error.relative if measured.error else 0.0
        self._entries = []
        for entry in weights.entries:
            for record in entry.source.records:
                if record.name in self._trained:
                    continue
                if record.form:
                    self._trained[record.name] = self._matrix(record, errors[record.name], train_weights)
                elif record.role == "norm" and not entry.slot.is_buffer and _is_trainable(kept := self._kept(record)):
                    self._trained[record.name] = Offset.of_norm(kept, overall)
            if any(record.name in self._trained for record in entry.source.records):
                self._entries.append(entry)
                _vacate(entry, reader.device.torch)
            else:
                install(entry, self._tensor(entry))
        self.matrices = [tensor for tensor in self._trained.values() if isinstance(tensor, TrainedWeight)]
        norms = [tensor for tensor in self._trained.values() if isinstance(tensor, Offset)]
        self.offsets = [*norms, *(offset for matrix in self.matrices for offset in matrix.offsets)]

    def _kept(self, record: Record) -> Tensor:
        return self._reader.sound_parts(record)[KEPT_PART]

    def _matrix(self, record: Record, error: float, train_weights: bool) -> TrainedWeight:
        device, source = self._reader.device, None
        if train_weights:
            source = to_matrix(device.load(self._weights.source.tensors[record.name])[0], record.view)
            source = fold.apply(source) if (fold := self._reader.fold(record)) else source
        weight, layout = self._reader.weight(record), LAYOUTS[self._reader.converted.layout.name]
        shared = layout.shares_tensor_scale(weight.scheme) and bool(fused_into(record.name))
        return TrainedWeight(weight, error, source, device.kernels, shared)

    def _tensor(self, entry: Entry) -> Tensor:
        def one(record: Record) -> Tensor:
            if (trained := self._trained.get(record.name)) is None:
                return self._kept(record).to(entry.slot.dtype)
            value = trained.value().to(entry.slot.dtype)
            return from_matrix(value, record) if record.form else value

        return entry.source.assemble([[one(record) for record in band] for band in entry.source.bands]).contiguous()

    @contextmanager
    def _decoded(self, entries: Iterable[Entry]) -> Iterator[None]:
        try:
            for entry in entries:
                install(entry, self._tensor(entry))
            yield
        finally:
            for entry in entries:
                _vacate(entry, self._reader.device.torch)

    def _run_block(self, entries: list[Entry], forward: Callable[[], Any]) -> Any:
        def decoding() -> Any:
            with self._decoded(entries):
                return forward()

        return checkpoint(decoding, use_reentrant=False, preserve_rng_state=False)

    @contextmanager
    def running(self) -> Iterator[nn.Module]:
        """The model under today's parameters, for one backward pass."""
        small = self._weights.nbytes < _SMALL_SHARE * total_memory(self._reader.device.torch)
        homes = {} if small else {inner: block for block in self._weights.blocks for inner in block.modules()}
        groups: dict[nn.Module | None, list[Entry]] = {}
        for entry in self._entries:
            blocks = {homes.get(slot.module) for slot in (entry.slot, *entry.tied)}
            groups.setdefault(blocks.pop() if len(blocks) == 1 else None, []).append(entry)
        with ExitStack() as stack:
            for block, entries in groups.items():
                around = partial(self._run_block, entries)
                stack.enter_context(self._decoded(entries) if block is None else wrapped(block, around))
            yield self.model

    def snapshot(self) -> Snapshot:
        with torch.no_grad():
            trained = {name: tensor.stored() for name, tensor in self._trained.items()}
        return trained | {copy: trained[name] for name, copy in self._copies()}

    def _copies(self) -> Iterator[tuple[str, str]]:
        """A tied matrix may be stored under both of its names. The model reads one, and they must stay equal."""
        tied = [record for entry in self._entries if entry.tied for record in entry.source.records if record.form]
        for other in self._reader.converted.records.values():
            if other.name not in self._trained:
                alike = (record for record in tied if Source.of(record).content == Source.of(other).content)
                yield from ((record.name, other.name) for record in alike)


def _is_trainable(norm: Tensor) -> bool:
    return norm.is_floating_point() and norm.element_size() > 1 and bool(norm.isfinite().all())


def _vacate(entry: Entry, device: torch.device) -> None:
    """Takes no memory. A model that reads the tensor from outside its block gets NaN, and not a wrong result."""
    install(entry, _nan(entry.slot.dtype, device).expand(entry.slot.shape))


@cache
def _nan(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), torch.nan, dtype=dtype, device=device)
