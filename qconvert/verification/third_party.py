"""The part of `verify` that needs torch, for a checkpoint of another tool.

It has no checksums, and its method is not known: GPTQ, for one, adds weight error on purpose. So every tensor is
decoded, and held only to the limit past which it is ruined.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from qconvert.checkpoint.entry import KEPT_PART, ManifestEntry
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import QConvertError
from qconvert.kernels.quantize import reference
from qconvert.readers.tensors import TensorReader
from qconvert.reports.report import Problem
from qconvert.schemes.error_bounds import ceiling_at
from qconvert.verification.result import TensorCheck
from qconvert.weights.measure import error_between, histogram, nearly_equal
from qconvert.weights.views import to_matrix

_ESTIMATED_FOLD = 0.1
"""How far off a kept tensor may be whose fold was estimated from quantized ones."""


@dataclass(frozen=True)
class Auditor:
    reader: TensorReader
    sources: Mapping[str, TensorLocation]
    max_error: float | None
    histograms: bool

    def __call__(self, entry: ManifestEntry) -> TensorCheck:
        device, name, finding = self.reader.device, entry.name, TensorCheck()
        parts = self.reader.verified_parts(entry)
        source = device.load(self.sources[name])[0] if name in self.sources else None
        with device.computing(name) as kernels:
            fold = self.reader.fold(entry)
            if (encoded := self.reader.converted.encoded.get(name)) is None:
                if source is not None:
                    expected, stored = fold.apply(source) if fold else source, parts[KEPT_PART]
                    finding.check_kept(entry, nearly_equal(stored, expected, _ESTIMATED_FOLD if fold else None))
                return finding
            try:
                decoded = encoded.matrix(parts, reference)
            except QConvertError as error:
                return TensorCheck([Problem("damaged", str(error), name)])
            if not (decoded.abs().max() < torch.finfo(torch.float32).max):  # decoding holds Inf to that
                return TensorCheck([Problem("damaged", f"{name} decodes to NaN or Inf.", name)])
            if source is None:
                return finding
            matrix, limit = to_matrix(source, entry.view), ceiling_at(encoded.bits)
            as_rounded = error_between(fold.apply(matrix), decoded, kernels).relative if fold else 0.0
            decoded = fold.undo(decoded) if fold else decoded
            finding.error = error_between(matrix, decoded, kernels)
            if as_rounded:  # a fold moves error into the columns that matter least, which is no harm
                limit *= max(1.0, finding.error.relative / as_rounded)
            if self.histograms:
                finding.histogram = histogram(matrix, decoded, finding.error)
        finding.check_error(entry, encoded.scheme_name, limit, self.max_error)
        return finding
