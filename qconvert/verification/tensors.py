"""The part of `verify` that needs torch: decoding one tensor and measuring it against its source."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from qconvert.checkpoint.entry import KEPT_PART, ManifestEntry
from qconvert.containers.safetensors import TensorLocation
from qconvert.kernels.quantize import reference
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.readers.tensors import TensorReader
from qconvert.reports.report import Problem
from qconvert.schemes.error_bounds import TUNED_CEILING
from qconvert.verification.result import TensorCheck
from qconvert.weights.measure import decoded_matrix, histogram, measure, nearly_equal
from qconvert.weights.views import to_matrix


@dataclass(frozen=True)
class Examiner:
    reader: TensorReader
    sources: Mapping[str, TensorLocation]
    max_error: float | None
    histograms: bool

    def __call__(self, entry: ManifestEntry) -> TensorCheck:
        device, source = self.reader.device, self.sources[entry.name]
        parts, problems = self.reader.parts(entry)
        finding = TensorCheck(problems)
        tensor, checksum = device.load(source)
        finding.check_original(entry, source, checksum)

        with device.computing(entry.name) as kernels:
            fold = self.reader.fold(entry)
            if entry.qspec is None:
                stored = parts[KEPT_PART]
                expected = (fold.apply(tensor) if fold else tensor).to(stored.dtype)
                same = torch.allclose(stored, expected, 0, 0, equal_nan=True)
                same = same or (entry.tuned and nearly_equal(stored, expected, TUNED_CEILING))
                # Decoding may sum in another order on another device.
                finding.check_kept(
                    entry, same or (isinstance(source, QuantizedTensor) and nearly_equal(stored, expected))
                )
                return finding
            # Decoded by the torch twin on any device, so that a fault in a Triton kernel cannot vouch for itself.
            weight = self.reader.converted.weight(entry, parts, reference)
            decoded = decoded_matrix(weight, fold, reference)
            matrix = to_matrix(tensor, entry.view)
            found = measure(matrix, decoded, weight, fold, entry.rounding, kernels)
            if self.histograms:
                finding.histogram = histogram(matrix, decoded, found.error)

        scheme = entry.qspec.scheme
        finding.error = found.error
        finding.check_error(entry, scheme.name, found.limit, self.max_error)
        within = found.error.relative <= (finding.limit or 0)
        if within and found.ruined_row is not None and self.max_error is None:
            message = f"Row {found.ruined_row} of {entry.name} is further off than {scheme.name} can explain."
            finding.problems.append(Problem("error", message, entry.name))
        return finding
