"""HTML reports, rendered from templates/. A page is a single file with no scripts and no network requests."""

import base64
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from qconvert.checkpoint.destination import check_side_output, write_side_output
from qconvert.errors import QConvertError
from qconvert.formatting import format_bytes, plural, printable
from qconvert.reports.quality import REFERENCE_KL, REFERENCE_SETUP
from qconvert.reports.report import TensorReport, VerifyReport
from qconvert.schemes.error_bounds import HISTOGRAM_REACH, ErrorMetrics, Histogram

SIGNATURE = '<!doctype html>\n<meta name="generator" content="qconvert">'
"""The start of every page, by which an earlier report is recognized."""
_CHART_DECADES = 5


@dataclass(frozen=True)
class _Group:
    """Tensors that share a row or a cell of a table."""

    tensors: Sequence[TensorReport]

    @property
    def error(self) -> float:
        return ErrorMetrics.overall([tensor.error for tensor in self.tensors if tensor.error]).relative

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.stored_bytes for tensor in self.tensors)

    @property
    def bits(self) -> float:
        return 8 * self.stored_bytes / max(1, sum(tensor.source.size for tensor in self.tensors))


def _group_by(tensors: Iterable[TensorReport], key: Callable[[TensorReport], str]) -> dict[str, _Group]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor)].append(tensor)
    return {name: _Group(members) for name, members in groups.items()}


def _layer(tensor: TensorReport) -> str:
    """The name up to its first number, such as `model.layers.3`."""
    match = re.match(r"(.*?\.)?\d+(?=\.)", tensor.name)
    return match[0] if match else "other"


def _module(tensor: TensorReport) -> str:
    """The name within its layer, such as `mlp.up_proj`. All experts share one name."""
    name = tensor.name.removeprefix(_layer(tensor) + ".").removesuffix(".weight")
    return re.sub(r"(?<=experts\.)\d+", "*", name)


def _svg_paths(histogram: Histogram, width: int, height: int) -> tuple[str, str]:
    """The outlines of a histogram before and after quantization, on a logarithmic y axis."""
    peak = max(*histogram.before, *histogram.after, 1e-30)

    def outline(frequencies: Sequence[float]) -> str:
        levels = [
            min(1.0, -math.log10(max(frequency / peak, 1e-30)) / _CHART_DECADES) * height for frequency in frequencies
        ]
        steps = (f"V{level:.1f}H{(bin + 1) * width / len(frequencies):.1f}" for bin, level in enumerate(levels))
        return f"M0 {height}{''.join(steps)}V{height}"

    return outline(histogram.before), outline(histogram.after)


def _visible(value: object) -> object:
    """Markup is left alone."""
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _png_url(data: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(data).decode()


def render_template(template: str, **context: object) -> str:
    import jinja2

    loader = jinja2.PackageLoader("qconvert.reports")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, finalize=_visible
    )
    environment.filters.update(f=format, bytes=format_bytes, plural=plural, png_url=_png_url)
    environment.tests.update(finite=math.isfinite)
    environment.globals.update(SIGNATURE=SIGNATURE, HISTOGRAM_REACH=HISTOGRAM_REACH, svg_paths=_svg_paths)
    return environment.get_template(template).render(context)


def render(report: VerifyReport) -> str:
    """The page of `verify --report`."""
    measured = [tensor for tensor in report.quantized if tensor.error]
    by_layer = _group_by(measured, _layer)
    natural_order = sorted(by_layer, key=lambda layer: re.sub(r"\d+", lambda number: number[0].zfill(9), layer))
    layers = {layer: _group_by(by_layer[layer].tensors, _module) for layer in natural_order}
    errors = [error for row in layers.values() for group in row.values() if math.isfinite(error := group.error)]
    histograms = [(tensor.histogram, tensor.source.size) for tensor in report.quantized if tensor.histogram]
    formats = _group_by(report.tensors, lambda tensor: tensor.scheme or f"kept: {tensor.kept}")
    return render_template(
        "verify.html",
        name=report.path.name or str(report.path),
        report=report,
        reference_setup=REFERENCE_SETUP,
        references=REFERENCE_KL,
        modules=_group_by(measured, _module),
        layers=layers,
        low=min(errors, default=0.0),
        high=max(errors, default=0.0),
        histogram=Histogram.pooled(histograms) if measured else None,
        formats=sorted(formats.items(), key=lambda item: -item[1].stored_bytes),
    )


def check_file(file: Path) -> None:
    """Refuse a path that holds anything other than an earlier report."""
    check_side_output(file, ".html", overwrite=True)
    if file.exists() and not file.read_text(encoding="utf-8", errors="replace").startswith(SIGNATURE):
        raise QConvertError(f"{file} exists, and is not an earlier report. Choose another name.")


def write(file: Path, html: str) -> None:
    check_file(file)
    write_side_output(file, html, overwrite=file.exists())
