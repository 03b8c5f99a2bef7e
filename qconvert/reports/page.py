"""`verify --report`: one HTML page that needs no network, script or other file. Free of torch."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path

from qconvert.checkpoint.destination import check_side_output, write_side_output
from qconvert.errors import QConvertError
from qconvert.formatting import format_bytes, plural
from qconvert.reports.report import TensorReport, VerifyReport
from qconvert.schemes.error_bounds import HISTOGRAM_REACH, ErrorMetrics, Histogram

SIGNATURE = '<!doctype html>\n<meta name="generator" content="qconvert">'
_PROBLEMS_SHOWN, _WORST_SHOWN, _HISTOGRAMS_SHOWN, _MODULES_SHOWN = 50, 10, 5, 24
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --soft: #808890; --blue: #3b78d8; --warm: #e0742c }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin: 2.2rem 0 .2rem }
p, figcaption, dt { color: var(--soft) } p { margin: .2rem 0 .7rem }
.ok, .failed { color: #fff; border-radius: .3rem; padding: .1rem .5rem }
.ok { background: #23824a } .failed { background: #c4322b }
dl { display: flex; flex-wrap: wrap; gap: .6rem }
dl div { border: 1px solid var(--line); border-radius: .4rem; padding: .5rem .8rem }
dt { font-size: .8rem } dd { margin: 0; font-size: 1.15rem; font-weight: 600 }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid var(--line); white-space: nowrap }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
.heat td, .heat th { font-size: .8rem; padding: .1rem .5rem } .heat th { white-space: normal }
.bar { display: block; height: .7rem; background: var(--blue); min-width: 1px }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)); gap: 1rem }
figure { margin: 0 } figcaption { font-size: .8rem; overflow-wrap: anywhere }
svg text { font-size: 10px; fill: var(--soft) }
"""


class Html(str):
    """Markup. Any other text is escaped on its way into the page."""


def tag(name: str, *children: object, **attributes: str) -> Html:
    opening = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(value)}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, Html) else escape(str(child)) for child in children)
    return Html(f"<{name}{opening}>{inside}</{name}>")


def table(headings: Sequence[object], rows: Iterable[Sequence[object]], kind: str = "") -> Html:
    def cell(value: object) -> Html:
        return value if isinstance(value, Html) and value.startswith("<td") else tag("td", value)

    head = tag("tr", *(tag("th", heading) for heading in headings))
    return tag("div", tag("table", head, *(tag("tr", *map(cell, row)) for row in rows), class_=kind), class_="scroll")


def section(title: str, about: str, *body: Html) -> Html:
    return tag("section", tag("h2", title), tag("p", about), *body)


def bar(share: float) -> Html:
    return tag("span", class_="bar", style=f"width:{12 * share if math.isfinite(share) else 12:.2f}rem")


def _grouped(tensors: Iterable[TensorReport], key: Callable[[TensorReport], str]) -> dict[str, list[TensorReport]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor)].append(tensor)
    return groups


def _relative(tensors: Iterable[TensorReport]) -> float:
    return ErrorMetrics.overall([tensor.error for tensor in tensors if tensor.error]).relative


def _bits(tensors: Sequence[TensorReport]) -> str:
    return f"{8 * sum(t.stored_bytes for t in tensors) / max(1, sum(t.source.size for t in tensors)):.2f}"


def _layer(tensor: TensorReport) -> str:
    """The name up to its first number."""
    match = re.match(r"(.*?\.)?\d+(?=\.)", tensor.name)
    return match[0] if match else "other"


def _module(tensor: TensorReport) -> str:
    name = tensor.name.removeprefix(_layer(tensor) + ".").removesuffix(".weight")
    return re.sub(r"(?<=experts\.)\d+", "*", name)


def _figures(report: VerifyReport) -> Html:
    figures = {"Size": f"{format_bytes(report.source_bytes)} → {format_bytes(report.stored_bytes)}"}
    if bits := report.bits_per_weight:
        figures |= {"Bits a quantized weight": f"{bits:.3f}", "Bytes quantized": f"{report.quantized_share:.1%}"}
    if error := report.error:
        figures |= {"Relative error": f"{error.relative:.4f}", "SNR": f"{error.snr_db:.1f} dB"}
    if text := report.divergence:
        figures |= {
            "KL, nats a token": f"{text.kl:.4f}",
            "Perplexity": f"{text.original_perplexity:.2f} → {text.perplexity:.2f}",
            "Top-1 agreement": f"{text.top1_agreement:.1%}",
        }
    return tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items()))


def _by_role(measured: Sequence[TensorReport]) -> Html:
    groups = _grouped(measured, _module)
    errors = {module: _relative(group) for module, group in groups.items()}
    top = max(errors.values()) or 1.0
    rows = [
        (module, group[0].role, len(group), _bits(group), f"{errors[module]:.4f}", bar(errors[module] / top))
        for module, group in groups.items()
    ]
    listing = table(("Module", "Role", "Tensors", "Bits", "Relative error", ""), rows)
    return section("Error by role", "Each kind of module, over all layers.", listing)


def _by_layer(measured: Sequence[TensorReport]) -> Html:
    modules = list(_grouped(measured, _module))[:_MODULES_SHOWN]
    cells = {layer: _grouped(group, _module) for layer, group in _grouped(measured, _layer).items()}
    errors = [e for row in cells.values() for group in row.values() if math.isfinite(e := _relative(group))]
    low, high = min(errors, default=0.0), max(errors, default=0.0)

    def cell(group: Sequence[TensorReport] | None) -> object:
        if not group:
            return ""
        heat = min(1.0, (_relative(group) - low) / (high - low or 1.0))
        style = f"background:rgb(224 116 44 / {0.8 * heat:.2f})"
        return tag("td", f"{_relative(group):.4f}", style=style, title=f"{group[0].scheme}, {_bits(group)} bits")

    natural = sorted(cells, key=lambda layer: re.sub(r"\d+", lambda number: number[0].zfill(9), layer))
    rows = [(layer, *(cell(cells[layer].get(module)) for module in modules)) for layer in natural]
    about = f"Relative error, shaded from {low:.4f} (clear) to {high:.4f}."
    return section("Error by layer", about, table(("Layer", *modules), rows, "heat"))


def _worst(report: VerifyReport) -> Html:
    rows = [
        (t.name, t.scheme, f"{e.relative:.4f}", f"{t.limit:.4f}", f"{e.snr_db:.1f}", f"{e.cosine:.5f}",
         f"{e.largest:.3g}", f"{e.worst_row_relative:.4f} (row {e.worst_row})")
        for t in report.worst(_WORST_SHOWN)
        if (e := t.error)
    ]  # fmt: skip
    headings = ("Tensor", "Scheme", "Error", "Limit", "SNR, dB", "Cosine", "Largest", "Worst row")
    return section("Worst tensors", "By relative error. --set gives one a finer scheme.", table(headings, rows))


def _bits_spent(report: VerifyReport) -> Html:
    groups = _grouped(report.tensors, lambda tensor: tensor.scheme or f"kept: {tensor.kept}")
    stored = {name: sum(tensor.stored_bytes for tensor in group) for name, group in groups.items()}
    rows = [
        (name, len(groups[name]), _bits(groups[name]), format_bytes(stored[name]), f"{share:.1%}", bar(share))
        for name in sorted(groups, key=lambda name: -stored[name])
        for share in [stored[name] / max(1, report.stored_bytes)]
    ]
    listing = table(("Stored as", "Tensors", "Bits", "Size", "Share", ""), rows)
    return section("Bits spent", "Scales, zero points and low-rank factors are counted.", listing)


def chart(caption: str, histogram: Histogram) -> Html:
    width, height, decades = 300, 110, 5
    peak = max(*histogram.before, *histogram.after, 1e-30)

    def outline(shares: Sequence[float]) -> str:
        levels = [min(1.0, -math.log10(max(share / peak, 1e-30)) / decades) * height for share in shares]
        steps = (f"V{level:.1f}H{(bin + 1) * width / len(shares):.1f}" for bin, level in enumerate(levels))
        return f"M0 {height}{''.join(steps)}V{height}"

    ticks = [
        tag(
            "text",
            f"{tick:+}" if tick else 0,
            x=f"{width * (tick / HISTOGRAM_REACH + 1) / 2:.0f}",
            y="123",
            text_anchor="middle",
        )
        for tick in range(-HISTOGRAM_REACH + 2, HISTOGRAM_REACH - 1, 2)
    ]
    before = tag("path", d=outline(histogram.before), style="fill:var(--blue);opacity:.35")
    after = tag("path", d=outline(histogram.after), style="fill:none;stroke:var(--warm)")
    drawing = tag("svg", before, after, *ticks, viewBox=f"0 -2 {width} 128", role="img", aria_label=caption)
    return tag("figure", drawing, tag("figcaption", caption))


def _histograms(report: VerifyReport) -> Html:
    whole = Histogram.pooled([(t.histogram, t.source.size) for t in report.quantized if t.histogram])
    charts = [chart(t.name, t.histogram) for t in report.worst(_HISTOGRAMS_SHOWN) if t.histogram]
    about = (
        "Before (blue area) and after (orange line), for all quantized weights and for the worst tensors. Across: "
        "multiples of the tensor's root mean square, the outer bins taking all beyond. Up: five decades of frequency."
    )
    return section(
        "Weight histograms", about, tag("div", chart("All quantized weights", whole), *charts, class_="charts")
    )


def render(report: VerifyReport) -> str:
    name = report.path.name or str(report.path)
    verdict = tag("span", "OK" if report.ok else "FAILED", class_="ok" if report.ok else "failed")
    body = [tag("h1", verdict, " ", name), *(tag("p", note) for note in report.notes), _figures(report)]
    if report.problems:
        items = (tag("li", problem.message) for problem in report.problems[:_PROBLEMS_SHOWN])
        shown = f"The first {_PROBLEMS_SHOWN}." if report.problems[_PROBLEMS_SHOWN:] else ""
        body.append(section(plural(len(report.problems), "problem"), shown, tag("ul", *items)))
    if measured := [tensor for tensor in report.quantized if tensor.error]:
        body += [_by_role(measured), _by_layer(measured), _worst(report), _histograms(report)]
    return document(name, [*body, _bits_spent(report)])


def document(name: str, body: Sequence[Html]) -> str:
    head = '<meta charset="utf-8">\n<meta name="viewport" content="width=device-width, initial-scale=1">'
    return "\n".join([SIGNATURE, head, tag("title", f"qconvert: {name}"), tag("style", Html(_STYLE)), *body, ""])


def check_file(file: Path) -> None:
    """A page may replace only an earlier one."""
    check_side_output(file, ".html", overwrite=True)
    if file.exists() and not file.read_text(errors="replace").startswith(SIGNATURE):
        raise QConvertError(f"{file} exists, and is not an earlier report. Choose another name.")


def write(file: Path, html: str) -> None:
    check_file(file)
    write_side_output(file, html, overwrite=file.exists())
