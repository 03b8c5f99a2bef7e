"""Recording the quantization error and histograms of the tensors in block-quantized layers."""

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
from qconvert.training.layers.wrappers import without_wrappers

_MAX_SAMPLED_VALUES = 2**18
"""Larger matrices are sampled at evenly spaced rows."""


def _statistics(before: Tensor, after: Tensor) -> Tensor:
    """One vector: 1 (for the call), values, values rounded to zero, sum of squares, squared error, two histograms."""
    step = max(1, before.numel() // _MAX_SAMPLED_VALUES)
    pair = torch.stack([before[::step], after[::step]]).flatten(1).double()
    finite = pair[0].isfinite()
    pair = torch.where(finite, pair, 0.0)
    count, sum_squares = finite.sum(), pair[0].square().sum()
    rms = (sum_squares / count.clamp(min=1)).sqrt().clamp(min=1e-300)
    bins = ((pair / rms / HISTOGRAM_REACH + 1) * (HISTOGRAM_BINS / 2)).clamp_(0, HISTOGRAM_BINS - 1).long()
    histograms = pair.new_zeros(2, HISTOGRAM_BINS).scatter_add_(1, bins, finite.double().expand(2, -1))
    underflows, squared_error = ((pair[0] != 0) & (pair[1] == 0)).sum(), (pair[0] - pair[1]).square().sum()
    scalars = torch.stack([torch.ones_like(count), count, underflows, sum_squares, squared_error])
    return torch.cat([scalars, histograms.view(-1)])


class Recorder:
    """A context manager that accumulates the distribution of each tensor that a model's block-quantized layers round.

    It can be entered repeatedly, to record only some steps. It uses 2 kB per tensor, however long it runs.
    """

    def __init__(self, model: nn.Module) -> None:
        with without_wrappers(model, "Recorder") as inner:
            self._model = inner
        self._totals: dict[tuple[str, str, str], Tensor] = {}
        self._layers: list[BlockQuantized] = []

    def __enter__(self) -> Self:
        with without_wrappers(self._model, "Recorder") as inner:
            layers = {name: layer for name, layer in inner.named_modules() if isinstance(layer, BlockQuantized)}
        if not layers:
            raise QConvertError("The model has no block-quantized layer to record. Call use_block_quantized first.")
        if any(layer.observer for layer in layers.values()):
            raise QConvertError("The model is already being recorded.")
        for name, layer in layers.items():
            layer.observer = partial(self._add, name or "the layer")
        self._layers = list(layers.values())
        return self

    def __exit__(self, *_: object) -> None:
        while self._layers:
            vars(self._layers.pop()).pop("observer", None)

    def _add(self, layer: str, tensor: str, scheme: str, before: Tensor, after: Tensor) -> None:
        sums, key = _statistics(before.detach(), after.detach()), (layer, tensor, scheme)
        self._totals[key] = sums + self._totals[key].to(sums.device) if key in self._totals else sums

    def distributions(self) -> list[Distribution]:
        """One distribution per tensor of each layer, in the order in which they were first rounded."""
        found = []
        for key, sums in self._totals.items():
            calls, count, underflows, sum_squares, squared_error, *bins = sums.tolist()
            fractions = [values / max(count, 1) for values in bins]
            histogram = Histogram(fractions[:HISTOGRAM_BINS], fractions[HISTOGRAM_BINS:])
            relative = (squared_error / sum_squares) ** 0.5 if sum_squares else 0.0
            found.append(Distribution(*key, int(calls), relative, underflows / max(count, 1), histogram))
        return found

    def write_report(self, path: PathLike) -> None:
        """Write an HTML report. An existing file is replaced only if it is an earlier report."""
        if not self._totals:
            raise QConvertError("Nothing has been recorded. Run the model inside `with recorder:`.")
        with explained_os_errors():
            page.write(local_path(path), render(type(self._model).__name__, self.distributions()))
