"""Accumulates the Hessian (X^T X / tokens) and other input statistics of a block's weights over all batches."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.calibration.blockwise_model import MaterializedBlock, RowRange
from qconvert.calibration.forward_threads import BatchPair, Call
from qconvert.calibration.observer import Activation, HeadObserver, Observer
from qconvert.calibration.offloading import Offloader
from qconvert.methods.activation_stats import ActivationStats, panels
from qconvert.planning.calibration_memory import MAX_HESSIAN_BYTES
from qconvert.planning.head_calibration import is_head
from qconvert.planning.jobs import TensorJob

_MIN_TOKENS = 16

Site = tuple[RowRange, ...]
"""The source rows that make up the weight of one matmul."""
_Outputs = dict[Site, list[Tensor | None]]
"""The original model's outputs, for each time that it uses a weight."""


@dataclass(frozen=True)
class BlockInputs:
    """The batches that are paused at a block."""

    pairs: Sequence[BatchPair]
    offloader: Offloader

    def sample(self, count: int) -> "BlockInputs":
        return BlockInputs(self.pairs[:: max(1, len(self.pairs) // count)], self.offloader)

    def calls(self, with_original: bool) -> Iterator[Call]:
        """For each pair, the original model's call, if it is wanted and exists, and then the quantized model's."""
        threads = [(pair.original if with_original else None, pair.quantized) for pair in self.pairs]
        return self.offloader.calls([thread for both in threads for thread in both if thread])


@dataclass
class _Sums:
    hessian: Tensor
    magnitude: Tensor
    tokens: int = 0


def _add_gram(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `a.T @ b` in float32. Tensor cores multiply 16-bit floats exactly, so those need no upcast on a GPU."""
    for rows in panels(len(total)):
        total[rows].add_(_gram(a[:, rows], b))


def _gram(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype == b.dtype and a.element_size() == 2:
        return torch.mm(a.T, b, out_dtype=torch.float32)
    return a.float().T @ b.float()


class _HessianAccumulator:
    def __init__(self, pending: Mapping[str, TensorJob]) -> None:
        self._pending = pending
        self._sums: dict[Site, _Sums] = {}
        self._drifts: dict[Site, Tensor] = {}
        self._admitted: set[str] = set()
        self._bytes = 0

    def routed(self, site: Site) -> bool:
        """Whether the weight is an expert's, whose tokens differ between batches and between the two models."""
        return any(name in self._pending and self._pending[name].entry.role == "expert" for name, _, _ in site)

    def add(self, quantized: Sequence[Activation], original_outputs: _Outputs) -> None:
        by_input: dict[int, _Sums] = {}
        counted: set[tuple[int, int]] = set()
        for activation in quantized:
            site, x = activation.row_ranges, activation.x
            before = original_outputs[site].pop(0) if original_outputs.get(site) else None
            if site not in self._sums and not self._admit(site, x, by_input.get(id(x))):
                continue
            by_input[id(x)] = sums = self._sums[site]
            if (id(x), id(sums)) not in counted:
                counted.add((id(x), id(sums)))
                _add_gram(sums.hessian, x, x)
                sums.magnitude += x.abs().sum(dim=0, dtype=torch.float32)
                sums.tokens += len(x)
            after = activation.y
            if before is not None and after is not None and before.shape == after.shape and not self.routed(site):
                if site not in self._drifts:
                    self._drifts[site] = sums.hessian.new_zeros(after.shape[1], x.shape[1])
                _add_gram(self._drifts[site], before.sub_(after), x)

    def _admit(self, site: Site, x: Tensor, shared: _Sums | None) -> bool:
        """Start accumulating for a site, unless that needs a new Hessian and the memory limit is reached."""
        names, columns = {row_range.name for row_range in site}, x.shape[1]
        if shared is None:
            if self._bytes >= MAX_HESSIAN_BYTES and names.isdisjoint(self._admitted):
                return False
            hessian = x.new_zeros(columns, columns, dtype=torch.float32)
            shared, self._bytes = _Sums(hessian, hessian.new_zeros(columns)), self._bytes + hessian.nbytes
        self._sums[site] = shared
        self._admitted |= names
        return True

    def result(self) -> dict[str, list[ActivationStats]]:
        usable = {}
        for sums in {id(sums): sums for sums in self._sums.values()}.values():
            sums.hessian /= max(sums.tokens, 1)
            sums.magnitude /= max(sums.tokens, 1)
            usable[id(sums)] = sums.tokens >= _MIN_TOKENS and 1e-30 < float(sums.hessian.trace()) < 1e30
        found: dict[str, list[ActivationStats]] = {name: [] for name in self._pending if name in self._admitted}
        for site, sums in self._sums.items():
            drift, first = self._drifts.get(site), 0
            drift = drift.div_(sums.tokens) if drift is not None and drift.isfinite().all() else None
            for name, start, stop in site:
                own = None if drift is None else drift[first : first + stop - start]
                first += stop - start
                disjoint = all(stop <= one.rows.start or one.rows.stop <= start for one in found.get(name, ()))
                if name in found and usable[id(sums)] and disjoint:
                    found[name].append(
                        ActivationStats(slice(start, stop), sums.tokens, sums.hessian, sums.magnitude, own)
                    )
        return found


def _without_padding(activations: list[Activation], mask: Tensor | None) -> list[Activation]:
    if mask is None:
        return activations
    inputs = {id(one.x): one.x[mask] for one in activations if len(one.x) == len(mask)}
    return [
        Activation(one.row_ranges, inputs[id(one.x)], None if one.y is None else one.y[mask])
        if id(one.x) in inputs
        else one
        for one in activations
    ]


def collect_hessians(
    block: MaterializedBlock, inputs: BlockInputs, pending: Mapping[str, TensorJob], staged: bool
) -> dict[str, list[ActivationStats]]:
    """Statistics for each pending tensor that the block used. The list is empty if its inputs were unusable.

    With `staged`, only tensors whose input depends on no other pending tensor are returned, each with the drift of its
    output from the original model's. An output head comes after all others, and has no drift.
    """
    heads = {name: job for name, job in pending.items() if is_head(job.entry)}
    layers = {name: job for name, job in pending.items() if name not in heads}
    inputs.offloader.release_cache()
    found = _layer_hessians(block, inputs, layers, staged) if layers else {}
    found = _head_hessians(block, inputs, heads) if heads and not found else found
    inputs.offloader.release_cache()
    return found


def _head_hessians(
    block: MaterializedBlock, inputs: BlockInputs, pending: Mapping[str, TensorJob]
) -> dict[str, list[ActivationStats]]:
    accumulator = _HessianAccumulator(pending)
    block.use(quantized=True)
    for pair, call in zip(inputs.pairs, inputs.calls(with_original=False), strict=True):
        accumulator.add(_without_padding(HeadObserver(block, pending).activations(call), pair.token_mask), {})
    return accumulator.result()


def _layer_hessians(
    block: MaterializedBlock, inputs: BlockInputs, pending: Mapping[str, TensorJob], staged: bool
) -> dict[str, list[ActivationStats]]:
    accumulator, stop_after = _HessianAccumulator(pending), None
    drift = staged and any(job.entry.role != "expert" for job in pending.values())
    calls = inputs.calls(with_original=drift)

    def observe(pair: BatchPair, quantized: bool) -> list[Activation]:
        block.use(quantized)
        activations = Observer(block, pending, staged, stop_after, outputs=drift).activations(next(calls))
        return _without_padding(activations, pair.token_mask)

    for pair in inputs.pairs:
        original = _outputs(observe(pair, quantized=False)) if drift and pair.original else {}
        quantized = observe(pair, quantized=True)
        accumulator.add(quantized, original)
        if pair is inputs.pairs[0] and quantized and not any(accumulator.routed(one.row_ranges) for one in quantized):
            stop_after = len(quantized)
        del original, quantized  # before the next batch's are recorded
    return accumulator.result()


def _outputs(activations: Sequence[Activation]) -> _Outputs:
    found: _Outputs = defaultdict(list)
    for activation in activations:
        found[activation.row_ranges].append(activation.y)
    return found
