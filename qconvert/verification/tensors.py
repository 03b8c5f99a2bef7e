"""Decoding a tensor, or a stack of small ones, and measuring it against the original.

Tensors are decoded by the reference implementation on any device, so that a faulty Triton kernel cannot confirm its
own result. A third-party checkpoint has no checksums and its method is unknown (GPTQ adds weight error on purpose),
so its tensors are checked only against a loose limit that depends on their bit width.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import QConvertError
from qconvert.kernels.quantize import Kernels, reference
from qconvert.layouts.placement import kept_tensor
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.planning.stacks import Stacking, stacked
from qconvert.readers.tensors import TensorReader
from qconvert.reports.report import Problem
from qconvert.schemes.error_bounds import MAX_TUNED_ERROR, error_limit_for_bits
from qconvert.verification.options import VerifyOptions
from qconvert.verification.result import TensorCheck
from qconvert.weights.measure import (
    decoded_matrix,
    decoded_row_stats,
    error_between,
    histogram,
    nearly_equal,
    summarize_stack,
)
from qconvert.weights.quantized import TORCH_DTYPES
from qconvert.weights.views import FoldScales, joined, to_matrix

_ESTIMATED_FOLD_TOLERANCE = 0.1
"""The relative error allowed in a kept tensor whose fold was estimated from quantized tensors."""


@dataclass(frozen=True)
class TensorChecker:
    reader: TensorReader
    sources: Mapping[str, TensorLocation]
    options: VerifyOptions

    def check_all(self, entries: Sequence[ManifestEntry], stacking: Stacking) -> list[TensorCheck]:
        """The entries must have the same `stacking`."""
        stacks = stacked(entries, lambda _: stacking, self.reader.device.stack_weights)
        return [check for stack in stacks for check in self._check_stack(stack)]

    def _check_stack(self, entries: Sequence[ManifestEntry]) -> list[TensorCheck]:
        if entries[0].qspec is None or self.reader.converted.third_party:
            return list(map(self._check, entries))
        if entries[1:]:
            with suppress(QConvertError):  # one by one, they may fit in memory, or the error is that of one tensor
                return self._check_quantized(entries)
        return [self._check_quantized([entry])[0] for entry in entries]

    def _check_quantized(self, entries: Sequence[ManifestEntry]) -> list[TensorCheck]:
        """Check a stack of matrices that qconvert quantized."""
        device, converted, entry, count = self.reader.device, self.reader.converted, entries[0], len(entries)
        assert entry.qspec
        parts, problems = self.reader.stacked_parts(entries)
        checks, sources = list(map(TensorCheck, problems)), [self.sources[each.name] for each in entries]
        originals, checksums = device.load_stack(sources)

        with device.computing(entry.name) as kernels:
            matrix = to_matrix(joined(originals, entry.view), entry.view)
            fold = FoldScales.of_stack(entries, converted.vectors, device.torch)
            weight = self.reader.stacked_weight(entries, parts, reference)
            decoded = decoded_matrix(weight, fold, reference)
            stats = decoded_row_stats(matrix, decoded, weight, fold, kernels)
            measurements = summarize_stack(stats, count, entry.qspec.scheme, entry.rounding)
            if self.options.histograms:
                pairs = zip(matrix.chunk(count), decoded.chunk(count), strict=True)
                for check, pair, found in zip(checks, pairs, measurements, strict=True):
                    check.histogram = histogram(*pair, found.error)

        scheme, max_error = entry.qspec.scheme.name, self.options.max_error
        for check, each, source, checksum, found in zip(checks, entries, sources, checksums, measurements, strict=True):
            check.check_original(each, source, checksum)
            check.check_error(each, found.error, scheme, found.limit, max_error)
            if max_error is None and found.error.relative <= found.limit and not found.acceptable:
                message = f"Row {found.outlier_row} of {each.name} has more error than {scheme} can explain."
                check.problems.append(Problem("error", message, each.name))
        return checks

    def _check(self, entry: ManifestEntry) -> TensorCheck:
        """Check a tensor that is not quantized, or that another tool quantized."""
        device, converted, source = self.reader.device, self.reader.converted, self.sources.get(entry.name)
        parts, problems = self.reader.parts(entry)
        check, original = TensorCheck(problems), None
        if source:
            original, checksum = device.load(source)
            if not converted.third_party:
                check.check_original(entry, source, checksum)

        with device.computing(entry.name) as kernels:
            fold = self.reader.fold(entry)
            if entry.kept is not None:
                if original is not None:
                    check.check_kept(entry, self._is_unchanged(entry, kept_tensor(entry, parts), original, fold))
                return check
            matrix = None if original is None else to_matrix(original, entry.view)
            decoded = self._compare_third_party(check, entry, parts, matrix, fold, kernels)
            if self.options.histograms and check.error and matrix is not None and decoded is not None:
                check.histogram = histogram(matrix, decoded, check.error)
        return check

    def _is_unchanged(self, entry: ManifestEntry, stored: Tensor, original: Tensor, fold: FoldScales | None) -> bool:
        expected = fold.apply(original) if fold else original
        if entry.placement and entry.placement.values == "plus-one":  # the sum is rounded to the stored dtype
            estimated = fold and self.reader.converted.third_party
            return nearly_equal(
                (stored + 1).to(TORCH_DTYPES[entry.kept_dtype]),
                expected.float() + 1,
                _ESTIMATED_FOLD_TOLERANCE if estimated else None,
            )
        if entry.placement and entry.placement.values != "same":  # adding 1, or an exponential, rounds in float32
            tolerance = _ESTIMATED_FOLD_TOLERANCE if fold and self.reader.converted.third_party else 2**-7
            return torch.allclose(
                stored, expected.float(), tolerance, 2**-7 if self.reader.converted.third_party else 1e-6
            )
        if self.reader.converted.third_party:
            return nearly_equal(stored, expected, _ESTIMATED_FOLD_TOLERANCE if fold else None)
        expected = expected.to(stored.dtype)
        return (
            torch.allclose(stored, expected, 0, 0, equal_nan=True)
            or (entry.tuned and nearly_equal(stored, expected, MAX_TUNED_ERROR))
            # Decoding a quantized original may sum in a different order on a different device.
            or (isinstance(self.sources[entry.name], QuantizedTensor) and nearly_equal(stored, expected))
        )

    def _compare_third_party(
        self, check: TensorCheck, entry: ManifestEntry, parts: Mapping[str, Tensor], matrix: Tensor | None,
        fold: FoldScales | None, kernels: Kernels,
    ) -> Tensor | None:  # fmt: skip
        """Add the tensor's error to `check`, and return it decoded. It is checked for NaN and Inf in any case."""
        tensor = self.reader.converted.encoded[entry.name]
        try:
            decoded = tensor.matrix(parts, reference)
            if not (decoded.abs().max() < torch.finfo(torch.float32).max):  # decoding clamps Inf to that value
                raise QConvertError(f"{entry.name} decodes to NaN or Inf.")
        except QConvertError as error:
            check.problems.append(Problem("damaged", str(error), entry.name))
            return None
        if matrix is not None:
            as_rounded = error_between(fold.apply(matrix), decoded, kernels).relative if fold else 0.0
            decoded = fold.undo(decoded) if fold else decoded
            metrics, limit = error_between(matrix, decoded, kernels), error_limit_for_bits(tensor.bits)
            if as_rounded:  # a fold moves error into the columns that matter least, which does no harm
                limit *= max(1.0, metrics.relative / as_rounded)
            check.check_error(entry, metrics, tensor.scheme_name, limit, self.options.max_error)
        return decoded
