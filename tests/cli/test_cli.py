import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import save_file
from typer.testing import CliRunner

import qconvert
from qconvert.methods import METHODS
from qconvert.schemes.gguf import GGUF_TYPES
from qconvert.schemes.mlx import AFFINE_SCHEMES
from qconvert.schemes.presets import PRESETS
from qconvert_cli.main import app
from tests.support.checkpoints import flip_in_tensor
from tests.support.optional import require
from tests.support.paths import child_environment


def run(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def test_the_summary_prints_working_verify_and_load_commands(source_folder):
    summary = run("quantize", source_folder, "-o", "my model").stdout
    for expected in ("x smaller", "bits per weight", "% of the bytes", "embedding: 1 tensor", "Worst"):
        assert expected in summary
    lines = {line.split()[0]: line.split(maxsplit=1)[1] for line in summary.splitlines()}
    assert "OK: all 21 tensors" in run(*shlex.split(lines["Verify"])[1:]).stdout
    require("transformers")
    model = eval(lines["Load"], {"qconvert": qconvert})
    assert eval(summary.splitlines()[-1].strip(), {"qconvert": qconvert, "model": model}) is model


def test_json_is_one_object_on_stdout(source_file):
    converted = json.loads(run("quantize", source_file, "-s", "int4", "--rank", 2, "--json").stdout)
    verified = json.loads(run("verify", converted["path"], source_file, "--json").stdout)
    inspected = json.loads(run("inspect", converted["path"], "--json").stdout)
    assert verified["ok"] is True
    assert converted["bits_per_weight"] == verified["bits_per_weight"] == inspected["bits_per_weight"]
    assert inspected["error"] == pytest.approx(verified["error"], rel=1e-5)
    assert json.loads(run("dequantize", converted["path"], "-o", "back", "--json").stdout)["layout"] is None


def test_a_dry_run_shows_each_decision(source_folder):
    plan = run(
        "quantize", source_folder, "--dry-run", "--skip", "*.v_proj", "--skip", "*.k_proj", "--set", "lm_head=int8"
    )
    rows = {line.split()[0]: line for line in plan.stdout.splitlines() if line}
    assert "kept: skipped on request" in rows["model.layers.*.self_attn.k_proj.weight"]
    assert "int8" in rows["lm_head.weight"]
    assert not Path("tiny-llama.nf4").exists()


def test_inspect_reads_an_ordinary_checkpoint(source_folder):
    assert "21 tensors" in run("inspect", source_folder).stdout


def test_a_failed_verification_exits_1_and_names_the_tensor(source_file):
    run("quantize", source_file)
    assert "Only integrity" in run("verify", "model.nf4.safetensors").stdout
    flip_in_tensor(Path("model.nf4.safetensors"), "lm_head.weight")
    assert "lm_head.weight" in run("verify", "model.nf4.safetensors", exit_code=1).stdout
    assert "checksum" in run("dequantize", "model.nf4.safetensors", "-o", "back", exit_code=2).stderr


def test_bad_input_exits_2_with_one_line(source_file):
    result = run("quantize", source_file, "-s", "nf5", "--json", exit_code=2)
    assert result.stderr.startswith("Error: There is no scheme 'nf5'") and result.stderr.count("\n") == 1
    assert json.loads(result.stdout)["ok"] is False


def test_tensor_names_are_escaped():
    name = "[bold]a[/red]\x1b[2J<script>alert(1)</script>.weight"
    save_file({name: torch.randn(16, 64)}, "m.safetensors")
    for arguments in (("quantize",), ("inspect",), ("verify", "--report", "page.html", "m.nf4.safetensors")):
        shown = run(*arguments, "m.safetensors").stdout
        assert "[bold]a[/red]\\x1b[2J" in shown and "\x1b[2J" not in shown
    assert "&lt;script&gt;" in Path("page.html").read_text() and "<script" not in Path("page.html").read_text()


def test_the_html_report_is_self_contained(source_file):
    run("quantize", source_file)
    for _ in range(2):
        run("verify", "model.nf4.safetensors", source_file, "--report", "page.html")
    page = Path("page.html").read_text()
    for expected in (
        "Error by layer",
        "Error by role",
        "Worst tensors",
        "Size by scheme",
        "model.layers.1",
        "mlp.up_proj",
    ):
        assert expected in page
    assert page.count("<svg") == 6
    assert not any(mark in page for mark in ("src=", "href=", "url("))
    Path("mine.html").write_text("<p>")
    assert (
        "not an earlier report" in run("verify", "model.nf4.safetensors", "--report", "mine.html", exit_code=2).stderr
    )


def test_help_describes_every_method():
    options = {option.name: option for option in typer.main.get_command(app).commands["quantize"].params}
    assert options["method"].metavar.split("|") == list(METHODS)
    assert all(method.summary in options["method"].help for method in METHODS.values())


def test_schemes_lists_every_preset():
    listed = json.loads(run("schemes", "--json").stdout)["schemes"]
    assert [entry["name"] for entry in listed] == [*PRESETS, *AFFINE_SCHEMES, *GGUF_TYPES]
    sizes = {entry["name"]: (entry["bits_per_weight"], entry["layouts"]) for entry in listed}
    assert (sizes["affine4"], sizes["Q6_K"]) == ((4.5, ["mlx"]), (6.5625, ["gguf"]))
    assert "Q4_K_M" in run("schemes").stdout
    assert [entry["name"] for entry in listed if "awq" in entry["layouts"]] == ["int4"]


@pytest.mark.parametrize("arguments", ["--help", "quantize --help", "schemes", "inspect {}", "quantize {} --dry-run"])
def test_quick_commands_do_not_import_torch(arguments, source_file):
    command = [sys.executable, "-X", "importtime", "-m", "qconvert_cli", *arguments.format(source_file).split()]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "qconvert" in imported and "torch" not in imported


def test_the_real_process_shows_progress_on_stderr_and_keeps_its_exit_code(source_file):
    def process(*arguments):
        environment = child_environment() | {"FORCE_COLOR": "1", "TERM": "xterm"}
        return subprocess.run(
            [sys.executable, "-m", "qconvert_cli", *arguments], env=environment, capture_output=True, text=True
        )

    done = process("quantize", source_file, "--json")
    assert done.returncode == 0 and "Quantizing" in done.stderr
    assert process("verify", json.loads(done.stdout)["path"], source_file, "--max-error", "0.01").returncode == 1


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("qu", {"quantize"}),
        ("verify --max", {"--max-error", "--max-kl", "--max-output-error", "--max-samples"}),
        ("quantize x -s nf", {"nf4", "nf4-f32"}),
        ("quantize x --layout aw", {"awq", "awq-v2"}),
        ("quantize x --method g", {"gptq"}),
    ],
)
def test_the_shell_completes_commands_flags_and_values(typed, offered):
    asked = {"COMP_WORDS": f"qconvert {typed}", "COMP_CWORD": str(len(typed.split()))}
    environment = child_environment() | asked | {"_QCONVERT_COMPLETE": "complete_bash"}
    done = subprocess.run([sys.executable, "-m", "qconvert_cli"], env=environment, capture_output=True, text=True)
    assert set(done.stdout.split()) == offered
