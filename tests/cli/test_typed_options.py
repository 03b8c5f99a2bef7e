"""Options as people type them: other tools' names, any letter case, and paths that a shell would mangle."""

import json
import subprocess
from pathlib import Path

import pytest

import qconvert
from qconvert._os import shell_command
from tests.cli.test_cli import run


def planned(folder, *flags):
    """The recipe that these flags resolve to."""
    run("quantize", folder, *flags, "--dry-run", "--write-recipe", "plan.toml", "--overwrite")
    return Path("plan.toml").read_text()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("-s w4a16 --runtime vLLM", "-s int4-sym --runtime vllm"),
        ("-s W4A16_ASYM:32", "-s int4:32"),
        ("-s W8A8 --layout Compressed-Tensors", "-s int8-row --activations int8 --layout compressed-tensors"),
        ("-s W8A8 --activations FP8", "-s fp8 --activations fp8"),
        ("-s FP8_DYNAMIC", "-s fp8 --activations fp8"),
        ("-s fp8_e4m3 --layout comfyui", "-s fp8 --layout comfyui"),
        ("-s float8_e5m2 --embeddings KEEP", "-s fp8-e5m2 --embeddings keep"),
        ("-s INT8 --layout BNB", "-s int8 --layout bnb"),
        ("--set *.down_proj=W8A16 --embeddings INT4_SYM", "--set *.down_proj=int8-sym --embeddings int4-sym"),
        ("--method GPTQ --calibration SELF", "--method gptq"),
        ("--runtime VLLM --kv-cache FP8", "--runtime vllm --kv-cache fp8"),
    ],
)
def test_another_spelling_gives_the_same_plan(typed, meant, source_folder):
    assert planned(source_folder, *typed.split()) == planned(source_folder, *meant.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-s 4bit", "nf4, int4, int4-sym"),
        ("-s 8-bit --runtime ollama", "Q8_0"),
        ("-s gptq", "--method gptq is the algorithm, and --layout gptq is the file format"),
        ("-s AWQ", "--method awq is the algorithm, and --layout awq is the file format"),
        ("-s gguf", "Use --layout gguf"),
        ("-s w8a8 --activations none", "Drop --activations none"),
    ],
)
def test_a_name_without_one_meaning_is_explained(flags, message, source_folder):
    assert message in run("quantize", source_folder, *flags.split(), exit_code=2).stderr


def test_a_table_of_the_recipe_keeps_a_name_that_looks_like_another(source_folder):
    Path("mine.toml").write_text('scheme = "fp8_e4m3"\n[tables.fp8_e4m3]\nvalues = [-1.0, -0.3, 0.0, 1.0]\n')
    report = qconvert.quantize(source_folder, recipe="mine.toml", dry_run=True)
    assert {tensor.scheme for tensor in report.quantized} == {"fp8_e4m3 +balance"}


def test_a_tilde_is_expanded_in_a_recipes_path(source_folder, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    run("quantize", source_folder, "--dry-run", "--write-recipe=~/plan.toml")
    assert 'scheme = "nf4"' in (home / "plan.toml").read_text()


def shell_words(command):
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True).stdout
    return printed.decode().split("\0")[:-1]


def test_printed_commands_survive_a_shell(source_folder):
    words = ["a b", "it's", "no\u00a0break's \\n", "tab\t1", "$HOME", "caf\u00e9\u200f"]
    assert shell_words(shell_command(words)) == words
    source_folder.rename("-my\u00a0model")
    summary = run("quantize", "./-my\u00a0model", "--runtime", "vllm").stdout
    lines = {line.split()[0]: line.split(maxsplit=1)[1] for line in summary.splitlines()}
    verify = shell_words(lines["Verify"])
    assert "all 21 tensors" in run(*verify[1:]).stdout
    assert shell_words(lines["Load"])[2] == verify[2]
    run("dequantize", verify[2], "-o", "restored", "--dtype", "Float32")


@pytest.mark.parametrize("spell", [float, str])
def test_a_count_in_the_config_may_be_a_float_or_a_string(spell, source_folder):
    def weights(name):
        report = qconvert.quantize(source_folder, name, layout="compressed-tensors")
        return {file.name: file.read_bytes() for file in report.path.glob("*.safetensors")}

    expected, file = weights("clean"), source_folder / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps({key: spell(value) if type(value) is int else value for key, value in config.items()}))
    assert weights("respelled") == expected
