"""The HTML page of what rounding did during training. Free of torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from qconvert.reports.page import Html, bar, chart, document, section, table, tag
from qconvert.schemes.error_bounds import Histogram

_CHARTS_SHOWN = 5


@dataclass(frozen=True)
class Distribution:
    """One tensor of one layer, over all the times that it was rounded."""

    layer: str
    tensor: str
    scheme: str
    calls: int
    relative_error: float
    vanished: float
    """The share of its values that became zero."""
    histogram: Histogram


def _of_tensor(tensor: str, found: Sequence[Distribution]) -> Html:
    worst = sorted(found, key=lambda one: -one.relative_error)
    charts = [chart("All layers", Histogram.pooled([(one.histogram, 1) for one in found]))]
    charts += [chart(one.layer, one.histogram) for one in worst[:_CHARTS_SHOWN]]
    top = worst[0].relative_error or 1.0
    rows = [
        (d.layer, d.scheme, d.calls, f"{d.vanished:.1%}", f"{d.relative_error:.4f}", bar(d.relative_error / top))
        for d in found
    ]
    headings = ("Layer", "Scheme", "Calls", "Rounded to zero", "Relative error", "")
    title, about = tensor.replace("_", " ").capitalize(), "All layers together, and those with the largest error."
    return section(title, about, tag("div", *charts, class_="charts"), table(headings, rows))


def render(name: str, distributions: Sequence[Distribution]) -> str:
    about = (
        "Before rounding (blue area) and after (orange line). Across: multiples of the tensor's root mean square "
        "in each call, the outer bins taking all beyond. Up: five decades of frequency."
    )
    tensors = dict.fromkeys(one.tensor for one in distributions)
    sections = [_of_tensor(tensor, [one for one in distributions if one.tensor == tensor]) for tensor in tensors]
    return document(name, [tag("h1", f"Rounding in {name}"), tag("p", about), *sections])
