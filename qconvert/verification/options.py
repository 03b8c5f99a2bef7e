"""The options of `verify`, parsed."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class VerifyOptions:
    max_error: float | None = None
    text: Path | None = None
    max_kl: float | None = None
    histograms: bool = False
    """Whether to collect the weight histograms that the HTML report shows."""
    runtime: str | None = None
    tensor_parallel: int | None = None
