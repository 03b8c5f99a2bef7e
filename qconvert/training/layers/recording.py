"""Recording what rounding does to the tensors of block-quantized layers."""

from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from qconvert.checkpoint.source import PathLike, local_path
from qconvert.errors import QConvertError, explained_os_errors
from qconvert.reports import page
from qconvert.reports.distributions import Distribution, render
from qconvert.schemes.error_bounds import HISTOGRAM_BINS, HISTOGRAM_REACH, Histogram
from qconvert.training.layers.blockwise import BlockQuantized
from qconvert.training.layers.wrappers import bare

_SAMPLE = 2**18
"""Of a larger matrix, evenly spaced rows are taken."""


def _sums(before: Tensor, after: Tensor) -> Tensor:
    """Counts of calls, values and those that vanished; their energy and the error's; and the two histograms."""
    step = max(1, before.numel() // _SAMPLE)
    pair = torch.stack([before[::step], after[::step]]).flatten(1).double()
    finite = pair[0].isfinite()
    pair = torch.where(finite, pair, 0.0)
    count, energy = finite.sum(), pair[0].square().sum()
    rms = (energy / count.clamp(min=1)).sqrt().clamp(min=1e-300)
    bins = ((pair / rms / HISTOGRAM_REACH + 1) * (HISTOGRAM_BINS / 2)).clamp_(0, HISTOGRAM_BINS - 1).long()
    histograms = pair.new_zeros(2, HISTOGRAM_BINS).scatter_add_(1, bins, finite.double().expand(2, -1))
    vanished, error = ((pair[0] != 0) & (pair[1] == 0)).sum(), (pair[0] - pair[1]).square().sum()
    return torch.cat([torch.stack([torch.ones_like(count), count, vanished, energy, error]), histograms.view(-1)])


class Recorder:
    """While it is entered, adds up the distributions of what a model's block-quantized layers round.

    It may be entered again, to record only some steps. It holds 2 kB for each rounded tensor, however long it runs.
    """

    def __init__(self, model: nn.Module) -> None:
        with bare(model, "Recorder") as inner:
            self._model = inner
        self._sums: dict[tuple[str, str, str], Tensor] = {}
        self._watched: list[BlockQuantized] = []

    def __enter__(self) -> Self:
        with bare(self._model, "Recorder") as inner:
            layers = {name: layer for name, layer in inner.named_modules() if isinstance(layer, BlockQuantized)}
        if not layers:
            raise QConvertError("The model has no block-quantized layer to record. Call use_block_quantized first.")
        if any(layer.observer for layer in layers.values()):
            raise QConvertError("The model is being recorded already.")
        for name, layer in layers.items():
            layer.observer = partial(self._add, name or "the layer")
        self._watched = list(layers.values())
        return self

    def __exit__(self, *_: object) -> None:
        while self._watched:
            vars(self._watched.pop()).pop("observer", None)

    def _add(self, layer: str, tensor: str, scheme: str, before: Tensor, after: Tensor) -> None:
        sums, key = _sums(before.detach(), after.detach()), (layer, tensor, scheme)
        self._sums[key] = sums + self._sums[key].to(sums.device) if key in self._sums else sums

    def distributions(self) -> list[Distribution]:
        """One for each tensor of each layer, in the order in which they were first rounded."""
        found = []
        for key, sums in self._sums.items():
            calls, count, vanished, energy, error, *bins = sums.tolist()
            shares = [values / max(count, 1) for values in bins]
            histogram = Histogram(shares[:HISTOGRAM_BINS], shares[HISTOGRAM_BINS:])
            relative = (error / energy) ** 0.5 if energy else 0.0
            found.append(Distribution(*key, int(calls), relative, vanished / max(count, 1), histogram))
        return found

    def write_report(self, path: PathLike) -> None:
        """Write one HTML page. Only an earlier report is replaced."""
        if not self._sums:
            raise QConvertError("Nothing has been recorded. Run the model inside `with recorder:`.")
        with explained_os_errors():
            page.write(local_path(path), render(type(self._model).__name__, self.distributions()))
