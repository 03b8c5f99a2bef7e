"""The HTML pages, rendered from synthetic reports."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from qconvert.containers.safetensors import TensorSpec
from qconvert.reports import distributions, page
from qconvert.reports.report import Problem, TensorReport, VerifyReport
from qconvert.schemes.error_bounds import HISTOGRAM_BINS, ErrorMetrics, Histogram
from tests.support.paths import child_environment

MARKUP = '"><script>'
FLAT = Histogram([1 / HISTOGRAM_BINS] * HISTOGRAM_BINS, [1 / HISTOGRAM_BINS] * HISTOGRAM_BINS)


def verify_page(names, error=0.1, text="text"):
    metrics = ErrorMetrics(1, 1, error, 0.1, 0, 0.2)
    tensors = [
        TensorReport(TensorSpec(name, "F16", (8, 64)), text, 256, text, None, metrics, 0.2, FLAT) for name in names
    ]
    problems = [Problem("error", text)]
    return page.render(
        VerifyReport(path=Path(text), layout="native", tensors=tensors, notes=[text], problems=problems, compared=True)
    )


def test_all_text_is_escaped():
    distribution = distributions.Distribution(MARKUP, MARKUP, MARKUP, 1, 0.1, 0.0, FLAT)
    for html in (verify_page([f"{MARKUP}.0.{MARKUP}"], text=MARKUP), distributions.render(MARKUP, [distribution])):
        assert html.startswith(page.SIGNATURE)
        assert "&lt;script&gt;" in html and "<script" not in html


@pytest.mark.parametrize("error", [0.0, math.inf, math.nan])
def test_an_error_that_is_zero_or_not_finite(error):
    assert f"<td>{error:.4f}</td>" in verify_page(["layers.0.fc.weight"], error)


def test_layers_are_in_numeric_order():
    html = verify_page(["layers.10.fc.weight", "layers.2.fc.weight"])
    assert html.index("<td>layers.2</td>") < html.index("<td>layers.10</td>")


def test_importing_qconvert_does_not_import_jinja2():
    script = "import sys, qconvert; assert 'jinja2' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], env=child_environment(), check=True)


def test_control_and_right_to_left_characters_are_shown_escaped():
    html = verify_page(["a\u202eb\x1b.0.c\x00"], text="d\u2067\ud800")
    assert r"a\u202eb\x1b.0.c\x00" in html and r"d\u2067\ud800" in html
    assert html.replace("\n", "").isprintable()
