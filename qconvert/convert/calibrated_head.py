"""Calibrated quantization of an output head, in chunks of rows that share one Hessian and one Cholesky factor."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from qconvert.convert.chunked import quantize_chunks
from qconvert.convert.converter import TensorConverter
from qconvert.convert.matrices import Chunks
from qconvert.kernels.quantize import Kernels
from qconvert.methods.activation_stats import ActivationStats
from qconvert.methods.gptq import SingularHessianError
from qconvert.methods.options import MethodOptions
from qconvert.planning.jobs import TensorResult
from qconvert.weights.measure import RowStats
from qconvert.weights.quantized import QuantizedWeight

Attempt = tuple[str, MethodOptions, str | None]
"""A method, its options, and the note for the user if it is the one that succeeds."""


def convert_head(
    converter: TensorConverter, chunks: Chunks, inputs: Sequence[ActivationStats], attempts: Iterable[Attempt]
) -> TensorResult:
    """Write the head with each attempt in turn, until `verify` would accept it. `inputs` apply to every row."""
    job = chunks.job
    assert job.entry.fold is None  # scales are folded only within blocks
    with converter.device.computing(job.entry.name) as kernels:
        for method, options, fallback in attempts:  # noqa: B007
            with suppress(SingularHessianError):
                with_method = replace(chunks, job=replace(job, choice=replace(job.choice, method=method)))
                weights = quantize_chunks(with_method, None, kernels, replace(options, factors=[]))
                meter = _OutputErrorMeter(chunks, inputs, kernels)
                result, found = converter.write_chunks(job, meter.measuring(weights), kernels)
                if found.acceptable:
                    break
        converter.require_correct(found, chunks, job)
    return replace(result, output_error=meter.error if inputs else None, fallback=fallback)


class _OutputErrorMeter:
    """Sums the terms of `output_error` over the chunks."""

    def __init__(self, chunks: Chunks, inputs: Sequence[ActivationStats], kernels: Kernels) -> None:
        self._chunks, self._inputs, self._kernels = chunks, inputs, kernels
        self._signal = self._noise = 0.0

    def measuring(
        self, weights: Iterable[tuple[QuantizedWeight, RowStats]]
    ) -> Iterator[tuple[QuantizedWeight, RowStats]]:
        for index, (weight, row_stats) in enumerate(weights):
            for stats in self._inputs:
                self._add(stats, index * self._chunks.rows, weight)
            yield weight, row_stats

    def _add(self, stats: ActivationStats, first_row: int, weight: QuantizedWeight) -> None:
        source = self._chunks.read(first_row).float()
        self._signal += float(stats.output_power(source))
        self._noise += float(stats.output_power(weight.decode(self._kernels).sub_(source)))

    @property
    def error(self) -> float:
        return math.sqrt(self._noise / self._signal) if self._signal else 0.0
