"""The public interface, beside interface.txt. A released line of that file only ever gains optional arguments.

After adding to the interface, write the file again: python -m tests.test_interface
"""

import inspect
import json
import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import qconvert
from qconvert import training
from qconvert.schemes.presets import PRESETS
from qconvert.targets import TARGETS
from qconvert.training.fused_optimizer import Options
from qconvert_cli.main import app

PINNED = Path(__file__).with_name("interface.txt")
REPORT = "path layout source_bytes stored_bytes bits_per_weight quantized_share error notes tensors"
TENSOR = "name role scheme kept stored_bytes bits_per_weight error limit output_error"
ERROR = "relative snr_db cosine largest worst_row worst_row_relative"


def signature(function):
    whole = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in whole.parameters.values()]
    return str(whole.replace(parameters=bare, return_annotation=whole.empty))


def names(module):
    for name in module.__all__:
        member, full = getattr(module, name), f"{module.__name__}.{name}"
        if isinstance(member, type) and issubclass(member, Exception):
            yield f"{full} < {member.__base__.__name__}"
        else:
            yield full + (signature(member) if callable(member) else "")
        if isinstance(member, type) and not is_dataclass(member):
            # torch puts a hooked copy of `step` on an optimizer's class when the first instance is made.
            for key, method in vars(member).items():
                if inspect.isfunction(method) and not key.startswith("_") and not hasattr(method, "hooked"):
                    yield f"{full}.{key}{signature(method)}"


def interface():
    yield from names(qconvert)
    yield from names(training)
    yield f"optimizers: {' '.join(Options.__annotations__)}"
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            spelled = " ".join([*parameter.opts, *parameter.secondary_opts])
            yield f"qconvert {name} {spelled}" + (" (required)" if parameter.required else f" = {parameter.default}")
    yield f"schemes: {' '.join(PRESETS)}"
    yield f"layouts: {' '.join(TARGETS)}"


def test_names_arguments_and_flags_are_as_pinned():
    assert list(interface()) == PINNED.read_text().splitlines()


@pytest.mark.parametrize(("command", "own"), [("quantize", {"progress", "model"}), ("verify", {"progress", "model"})])
def test_each_flag_is_a_keyword(command, own):
    parameters = typer.main.get_command(app).commands[command].params
    flags = {parameter.opts[0].lstrip("-").replace("-", "_").lower() for parameter in parameters} - {"json"}
    assert flags | own == set(inspect.signature(getattr(qconvert, command)).parameters)


def test_reports_and_their_json_keep_their_names(source_file):
    converted = qconvert.quantize(source_file)
    verified = qconvert.verify(converted.path, source_file, max_error=0)
    printed = json.loads(CliRunner().invoke(app, ["inspect", str(converted.path), "--json"]).stdout)
    assert printed.keys() >= set(REPORT.split())
    for report, own in ((converted, "loading seconds device dry_run"), (verified, "ok problems compared")):
        tensor, document = report.quantized[0], report.to_dict()
        assert all(hasattr(report, name) and name in document for name in f"{REPORT} {own}".split())
        assert set(dir(tensor)) >= set(TENSOR.split()) and set(dir(tensor.error)) >= set(ERROR.split())
        assert document["tensors"][0].keys() >= set(TENSOR.split()) - {"bits_per_weight"}
        assert document["error"].keys() >= set(ERROR.split())
    assert [field.name for field in fields(verified.problems[0])] == ["kind", "message", "tensor"]


def test_the_manual_names_all_of_it():
    manual = "".join(page.read_text() for page in (PINNED.parents[1] / "docs").rglob("*.md"))
    flags = set(re.findall(r"--[a-z-]+", PINNED.read_text()))
    assert not {word for word in (*qconvert.__all__, *training.__all__, *flags) if word not in manual} - {"--output"}


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
