"""Adding up, over the batches that wait at a block, what its weights meet."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.calibration.blockwise_model import MaterializedBlock, RowRange
from qconvert.calibration.forward_threads import BatchPair
from qconvert.calibration.observer import Activation, Observer
from qconvert.methods.activation_stats import ActivationStats
from qconvert.planning.jobs import TensorJob

_MOST_BYTES = 2**31
"""Of Hessians at a time. The experts beyond that wait for another pass over the batches."""
_FEWEST_TOKENS = 16

Site = tuple[RowRange, ...]


@dataclass
class _Sums:
    hessian: Tensor
    magnitude: Tensor
    tokens: int = 0


def _gram(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b` in float32. The products of 16-bit floats are exact on a GPU's tensor cores."""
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
        """Whether its tokens depend on a router, and so differ between batches and between the two models."""
        return any(span.name in self._pending and self._pending[span.name].entry.role == "expert" for span in site)

    def add(self, rounded: Sequence[Activation], original: Sequence[Activation]) -> None:
        by_input: dict[int, _Sums] = {}
        counted: set[tuple[int, int]] = set()
        earlier: dict[Site, list[Tensor | None]] = defaultdict(list)
        for activation in original:
            earlier[activation.spans].append(activation.y)
        for activation in rounded:
            site, x = activation.spans, activation.x
            before = earlier[site].pop(0) if earlier[site] else None
            if site not in self._sums and not self._admit(site, x, by_input.get(id(x))):
                continue
            by_input[id(x)] = sums = self._sums[site]
            if (id(x), id(sums)) not in counted:
                counted.add((id(x), id(sums)))
                sums.hessian += _gram(x, x)
                sums.magnitude += x.abs().sum(dim=0, dtype=torch.float32)
                sums.tokens += len(x)
            after = activation.y
            if before is not None and after is not None and before.shape == after.shape and not self.routed(site):
                drift = _gram(before - after, x)
                self._drifts[site] = self._drifts[site].add_(drift) if site in self._drifts else drift

    def _admit(self, site: Site, x: Tensor, shared: _Sums | None) -> bool:
        names, columns = {span.name for span in site}, x.shape[1]
        if shared is None:
            if self._bytes >= _MOST_BYTES and names.isdisjoint(self._admitted):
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
            usable[id(sums)] = sums.tokens >= _FEWEST_TOKENS and 1e-30 < float(sums.hessian.trace()) < 1e30
        found: dict[str, list[ActivationStats]] = {name: [] for name in self._pending if name in self._admitted}
        for site, sums in self._sums.items():
            drift, first = self._drifts.get(site), 0
            drift = drift.div_(sums.tokens) if drift is not None and drift.isfinite().all() else None
            for name, start, stop in site:
                own = None if drift is None else drift[first : first + stop - start]
                first += stop - start
                apart = all(stop <= one.rows.start or one.rows.stop <= start for one in found.get(name, ()))
                if name in found and usable[id(sums)] and apart:
                    found[name].append(
                        ActivationStats(slice(start, stop), sums.tokens, sums.hessian, sums.magnitude, own)
                    )
        return found


def _without_padding(activations: list[Activation], real: Tensor | None) -> list[Activation]:
    if real is None:
        return activations
    inputs = {id(one.x): one.x[real] for one in activations if len(one.x) == len(real)}
    return [
        Activation(one.spans, inputs[id(one.x)], None if one.y is None else one.y[real]) if id(one.x) in inputs else one
        for one in activations
    ]


def collect_hessians(
    block: MaterializedBlock, pairs: Sequence[BatchPair], pending: Mapping[str, TensorJob], staged: bool
) -> dict[str, list[ActivationStats]]:
    """The inputs of the pending tensors that were used. The list is empty for one whose inputs tell nothing.

    With `staged`, it is only the first of them in the block's order, each with its drift from the original.
    """
    gathering, enough = _HessianAccumulator(pending), None
    names: Collection[str] = pending.keys()
    for pair in pairs:
        original = []
        if staged and pair.original and pair.original.call:
            block.use(rounded=False)
            original = Observer(block, names, staged, enough).activations(pair.original.call)
        assert pair.rounded.call
        block.use(rounded=True)
        rounded = Observer(block, names, staged, enough).activations(pair.rounded.call)
        gathering.add(*(_without_padding(each, pair.unpadded) for each in (rounded, original)))
        if pair is pairs[0] and rounded and not any(gathering.routed(activation.spans) for activation in rounded):
            enough = len(rounded)
    return gathering.result()
