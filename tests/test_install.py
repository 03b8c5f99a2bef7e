"""The package as users get it: installed, outside the checkout, beside only what it requires."""

import json
import os
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import qconvert
from tests.support.optional import require
from tests.support.paths import ROOT

require("hatchling")


def call(*command, exit_code=0, **variables):
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "TRITON_INTERPRET")}
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == exit_code, done.stdout + done.stderr
    return done.stdout + done.stderr


def required_by(distribution, found, extras=()):
    for requirement in map(Requirement, distribution.requires or ()):
        wanted = not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in ("", *extras))
        if wanted and (needed := metadata.distribution(requirement.name)).name not in found:
            found[needed.name] = needed
            required_by(needed, found, requirement.extras)
    return found


def installed(what):
    """A new environment. The requirements are links to those of this one, which saves downloading torch."""
    venv.create(home := Path("environment").absolute(), symlinks=True)
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed",
         "--no-compile", "--prefix", home, what)  # fmt: skip
    (site,) = home.glob("lib/*/site-packages")
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"qconvert", "qconvert_cli"}
    assert (site / "qconvert" / "py.typed").exists()
    for needed in required_by(metadata.Distribution.at(next(site.glob("*.dist-info"))), {}).values():
        for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(needed.locate_file(top))
    return home / "bin" / "python", home / "bin" / "qconvert"


@pytest.fixture
def project():
    """A copy, so that changes which are not yet committed count."""
    for name in ("qconvert", "cli"):
        shutil.copytree(ROOT / name, f"project/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, "project")
    return Path("project").absolute()


def assert_it_converts(command, source):
    report = json.loads(call(*command, "quantize", source, "-o", "out", "--json"))
    assert report["stored_bytes"] < report["source_bytes"] / 2
    assert "OK: all 21 tensors" in call(*command, "verify", "out", source)


def test_a_wheel(project, source_folder):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", project)
    command = installed(next(Path().glob("qconvert-*-py3-none-any.whl")))
    assert_it_converts(command, source_folder)
    assert call(*command, "--version") == f"qconvert {qconvert.__version__}\n"
    line = 'pip install "qconvert[transformers]"'
    assert line in call(*command, "quantize", source_folder, "--method", "gptq", exit_code=2)
    assert line in call(command[0], "-c", "import qconvert; qconvert.from_pretrained('out')", exit_code=1)


def test_a_git_url(project, source_folder):
    git = "git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All"]):
        call(*git, *arguments)
    assert_it_converts(installed(f"git+{project.as_uri()}"), source_folder)
