"""Decoding one tensor and measuring it against the original.

Tensors are decoded by the reference implementation on any device, so that a faulty Triton kernel cannot confirm its
own result. A third-party checkpoint has no checksums and its method is unknown (GPTQ adds weight error on purpose),
so its tensors are checked only against a loose limit that depends on their bit width.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import QConvertError
from qconvert.kernels.quantize import Kernels, reference
from qconvert.layouts.placement import kept_tensor
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.readers.tensors import TensorReader
from qconvert.reports.report import Problem
from qconvert.schemes.error_bounds import MAX_TUNED_ERROR, error_limit_for_bits
from qconvert.verification.options import VerifyOptions
from qconvert.verification.result import TensorCheck
from qconvert.weights.measure import decoded_matrix, error_between, histogram, measure, nearly_equal
from qconvert.weights.quantized import TORCH_DTYPES
from qconvert.weights.views import FoldScales, to_matrix

_ESTIMATED_FOLD_TOLERANCE = 0.1
"""The relative error allowed in a kept tensor whose fold was estimated from quantized tensors."""


@dataclass(frozen=True)
class TensorChecker:
    reader: TensorReader
    sources: Mapping[str, TensorLocation]
    options: VerifyOptions

    def check(self, entry: ManifestEntry) -> TensorCheck:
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
            compare = self._compare_third_party if converted.third_party else self._compare
            decoded = compare(check, entry, parts, matrix, fold, kernels)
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

    def _compare(
        self, check: TensorCheck, entry: ManifestEntry, parts: Mapping[str, Tensor], matrix: Tensor | None,
        fold: FoldScales | None, kernels: Kernels,
    ) -> Tensor | None:  # fmt: skip
        """Add the error of a tensor that qconvert quantized to `check`, and return the decoded matrix."""
        assert matrix is not None
        weight = self.reader.converted.weight(entry, parts, reference)
        decoded, scheme = decoded_matrix(weight, fold, reference), weight.scheme.name
        found = measure(matrix, decoded, weight, fold, entry.rounding, kernels)
        check.check_error(entry, found.error, scheme, found.limit, self.options.max_error)
        if self.options.max_error is None and found.error.relative <= found.limit and not found.acceptable:
            message = f"Row {found.outlier_row} of {entry.name} has more error than {scheme} can explain."
            check.problems.append(Problem("error", message, entry.name))
        return decoded

    def _compare_third_party(
        self, check: TensorCheck, entry: ManifestEntry, parts: Mapping[str, Tensor], matrix: Tensor | None,
        fold: FoldScales | None, kernels: Kernels,
    ) -> Tensor | None:  # fmt: skip
        """The same for another tool's tensor, which is also checked for NaN and Inf if there is no original."""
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
