"""The tutorial's examples print what it shows, and every link in the manual resolves."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from qconvert_cli.main import app
from tests.support.optional import require
from tests.support.paths import ROOT

TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("formats/**/*.md")])
NUMBER = r"\d+\.\d+"


def steady(output):
    """Without the time and the device, and without the lines whose order a near tie may change."""
    lines = [re.sub(r" in [\d.]+ s \(.*\)$", "", line.rstrip()) for line in output.strip().splitlines()]
    return "\n".join(line for line in lines if not re.search(r"\.weight$", line))


@pytest.mark.hub
def test_the_examples_print_what_is_shown(capsys):
    require("transformers")
    runs = re.findall(r"^\$ qconvert (.*)\n((?:(?!\$|```).*\n)*)", TUTORIAL, re.MULTILINE)
    assert [command.split()[0] for command, _ in runs] == ["quantize", "verify"]
    for command, shown in runs:
        result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == 0
        printed, shown = steady(result.stdout), steady(shown)
        assert re.sub(NUMBER, "", printed) == re.sub(NUMBER, "", shown)
        found, expected = ([float(n) for n in re.findall(NUMBER, text)] for text in (printed, shown))
        assert found == pytest.approx(expected, rel=0.02)

    [code] = re.findall(r"```python\n(.*?)```", TUTORIAL, re.DOTALL)
    capsys.readouterr()
    exec(code, {})
    assert capsys.readouterr().out.strip() == code.rpartition("# ")[2].strip()


def anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = Path(page.parent, file) if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
