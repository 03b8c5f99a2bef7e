"""The part of `verify` that needs torch: decoding one tensor and measuring it against its source."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from qconvert.checkpoint.entry import KEPT_PART, Record
from qconvert.containers.safetensors import Placed
from qconvert.kernels.quantize import reference
from qconvert.layouts.quantized_tensor import Encoded
from qconvert.readers.tensors import Reader
from qconvert.reports.report import Problem
from qconvert.schemes.error_bounds import TUNED_CEILING, ceiling
from qconvert.verification.result import Finding
from qconvert.weights.measure import decoded_matrix, histogram, measure, nearly_equal
from qconvert.weights.views import to_matrix


@dataclass(frozen=True)
class Examiner:
    reader: Reader
    sources: Mapping[str, Placed]
    max_error: float | None
    histograms: bool

    def __call__(self, record: Record) -> Finding:
        device, source = self.reader.device, self.sources[record.name]
        parts, problems = self.reader.parts(record)
        finding = Finding(problems)
        tensor, checksum = device.load(source)
        finding.check_original(record, source, checksum)

        with device.computing(record.name) as kernels:
            fold = self.reader.fold(record)
            if record.form is None:
                stored = parts[KEPT_PART]
                expected = (fold.apply(tensor) if fold else tensor).to(stored.dtype)
                same = torch.allclose(stored, expected, 0, 0, equal_nan=True)
                same = same or (record.tuned and nearly_equal(stored, expected, TUNED_CEILING))
                # Decoding may sum in another order on another device.
                finding.check_kept(record, same or (isinstance(source, Encoded) and nearly_equal(stored, expected)))
                return finding
            # Decoded by the torch twin on any device, so that a fault in a Triton kernel cannot vouch for itself.
            weight = self.reader.converted.weight(record, parts, reference)
            decoded = decoded_matrix(weight, fold, reference)
            matrix = to_matrix(tensor, record.view)
            found = measure(matrix, decoded, weight, fold, record.rounding, kernels)
            if self.histograms:
                finding.histogram = histogram(matrix, decoded, found.error)

        scheme = record.form.scheme
        finding.error = found.error
        finding.check_error(record, scheme.name, min(ceiling(scheme, record.rounding), found.bound), self.max_error)
        within = found.error.relative <= (finding.limit or 0)
        if within and found.ruined_row is not None and self.max_error is None:
            message = f"Row {found.ruined_row} of {record.name} is further off than {scheme.name} can explain."
            finding.problems.append(Problem("error", message, record.name))
        return finding
