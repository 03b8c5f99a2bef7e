"""What `verify` finds out about one tensor. Free of torch."""

from dataclasses import dataclass, field

from qconvert.checkpoint.entry import Record
from qconvert.containers.safetensors import Placed
from qconvert.reports.report import Problem
from qconvert.schemes.error_bounds import Error, Histogram


@dataclass
class Finding:
    problems: list[Problem] = field(default_factory=list)
    error: Error | None = None
    limit: float | None = None
    histogram: Histogram | None = None

    def check_original(self, record: Record, source: Placed, checksum: str) -> None:
        if checksum != record.source_checksum:
            message = f"{record.name} in {source.file} is not the tensor that was converted."
            self.problems.append(Problem("original", message, record.name))

    def check_error(self, record: Record, scheme: str, limit: float, max_error: float | None) -> None:
        assert self.error is not None
        self.limit = limit if max_error is None else max_error
        if not self.error.relative <= self.limit:
            whose = f"the limit for {scheme}" if max_error is None else "--max-error"
            message = f"{record.name} has a relative error of {self.error.relative:.4g}; {whose} is {self.limit:.4g}."
            self.problems.append(Problem("error", message, record.name))

    def check_kept(self, record: Record, same: bool) -> None:
        if not same:
            self.problems.append(
                Problem("kept", f"{record.name} was kept, but differs from the original.", record.name)
            )
