"""The result of verifying one tensor."""

from dataclasses import dataclass, field

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorLocation
from qconvert.reports.report import Problem
from qconvert.schemes.error_bounds import ErrorMetrics, Histogram


@dataclass
class TensorCheck:
    problems: list[Problem] = field(default_factory=list)
    error: ErrorMetrics | None = None
    limit: float | None = None
    histogram: Histogram | None = None

    def check_original(self, entry: ManifestEntry, source: TensorLocation, checksum: str) -> None:
        if checksum != entry.source_checksum:
            message = f"{entry.name} in {source.file} is not the tensor that was converted."
            self.problems.append(Problem("original", message, entry.name))

    def check_error(
        self, entry: ManifestEntry, error: ErrorMetrics, scheme: str, limit: float, max_error: float | None
    ) -> None:
        self.error, self.limit = error, limit if max_error is None else max_error
        if not self.error.relative <= self.limit:
            whose = f"the limit for {scheme}" if max_error is None else "--max-error"
            message = f"{entry.name} has a relative error of {self.error.relative:.4g}; {whose} is {self.limit:.4g}."
            self.problems.append(Problem("error", message, entry.name))

    def check_kept(self, entry: ManifestEntry, same: bool) -> None:
        if not same:
            self.problems.append(Problem("kept", f"{entry.name} was kept, but differs from the original.", entry.name))
