"""The HTML report on quantization error during training."""

from collections.abc import Sequence
from dataclasses import dataclass

from qconvert.reports.page import render_template
from qconvert.schemes.error_bounds import Histogram


@dataclass(frozen=True)
class Distribution:
    """The statistics of one tensor of one layer, over all the calls in which it was quantized."""

    layer: str
    tensor: str
    scheme: str
    calls: int
    relative_error: float
    vanished: float
    """The fraction of its values that were rounded to zero."""
    histogram: Histogram


def render(name: str, distributions: Sequence[Distribution]) -> str:
    by_tensor: dict[str, list[Distribution]] = {}
    for distribution in distributions:
        by_tensor.setdefault(distribution.tensor, []).append(distribution)
    pooled = {tensor: Histogram.pooled([(d.histogram, 1) for d in layers]) for tensor, layers in by_tensor.items()}
    return render_template("distributions.html", name=name, by_tensor=by_tensor, pooled=pooled)
