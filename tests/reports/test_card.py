"""The model card of an output folder."""

import json
import re
import shlex
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import qconvert
from qconvert.commands.dequantize import dequantize
from qconvert_cli.main import app
from tests.support.checkpoints import contents, llama_config, llama_tensors, write_folder
from tests.support.text_models import source as text_model
from tests.support.text_models import text

TEXT = "# Tiny\n\nIt writes *short* stories, même en français.\n"
ORIGINAL = f"""---
license: apache-2.0
language:
- en
tags:
- stories
- onnx
- transformers.js
base_model: someone/its-own-base
base_model_relation: finetune
model-index:
- name: tiny
  results: []
---

{TEXT}"""
COMMIT = "c0ffee" * 6 + "c0ff"
IN_THE_CACHE = f"models--someone--tiny/snapshots/{COMMIT}"


def source(card=ORIGINAL, folder="private-folder"):
    config = llama_config(layers=1, hidden=128, inner=128)
    Path(folder).parent.mkdir(parents=True, exist_ok=True)
    path = write_folder(Path(folder), llama_tensors(config), config).absolute()
    (path / "README.md").unlink(missing_ok=True)
    if card is not None:
        (path / "README.md").write_bytes(card if isinstance(card, bytes) else card.encode())
    return path


def card_of(folder):
    return ModelCard.load(Path(folder, "README.md"))


def code_blocks(card):
    return [token.content for token in MarkdownIt().parse(card.text) if token.type == "code_block"]


def test_a_hub_models_card_names_its_source_and_keeps_its_licence_and_text():
    qconvert.quantize(source(folder=IN_THE_CACHE), "out", runtime="vllm")
    card = card_of("out")
    assert card.data.to_dict() == {
        "base_model": "someone/tiny",
        "base_model_relation": "quantized",
        "license": "apache-2.0",
        "language": ["en"],
        "tags": ["stories", "qconvert", "quantized", "compressed-tensors"],
    }
    loading, command = code_blocks(card)
    assert "vllm serve REPO" in loading and command.startswith(
        f"qconvert quantize someone/tiny@{COMMIT} --runtime vllm"
    )
    assert card.text.endswith(TEXT) and "Method: search" in card.text and "relative error" in card.text


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "int3", "group_size": 32, "hadamard": True, "balance": False, "rank": 2, "embeddings": "int8"},
        {"layout": "mlx", "method": "rtn", "skip": "*.q_proj", "set": "*.mlp.*=int6"},
        {"target_bits": 3.5},
        {"recipe": "private.toml"},
    ],
    ids=str,
)
def test_its_command_reproduces_the_output_and_names_no_local_file(options):
    Path("private.toml").write_text('rounding = "stochastic"\nseed = 7')
    qconvert.quantize(folder := source(), "private-output", **options)
    card = card_of("private-output")
    assert "private" not in card.content and "base_model" not in card.content
    _, command, *recipe = code_blocks(card)
    Path("recipe.toml").write_text("".join(recipe))
    words = [str(folder) if word == "MODEL" else word for word in shlex.split(command)[1:]]
    assert CliRunner().invoke(app, [*words, "-o", "again"], catch_exceptions=False).exit_code == 0
    assert contents(Path("again")) == contents(Path("private-output"))


def test_users_text_stays_text():
    glob = "*.q_pro[j```\n<!-- /qconvert -->\n# <img src=x>$(x)\u202e]"
    Path("recipe.toml").write_text('scheme = "a-_b_-c"\n[tables.a-_b_-c]\nvalues = [-1.0, -0.3, 0.0, 1.0]')
    for options, expected in (({"recipe": "recipe.toml"}, "as a-_b_-c"), ({}, "'--skip=*.q_pro[j```")):
        qconvert.quantize(source(None, f"source-{len(options)}"), "out", skip=glob, overwrite=True, **options)
        html = MarkdownIt().render(card_of("out").text)
        assert set(re.findall(r"<(\w+)", html)) == {"h1", "p", "ul", "li", "code", "pre", "strong"}
        assert html.count("<h1>") == 1 and expected in html and "\u202e" not in html


@pytest.mark.parametrize("saved", [ORIGINAL.replace("\n", "\r\n").encode(), ORIGINAL.encode("utf-8-sig")])
def test_a_card_from_windows_gives_the_same_result(saved):
    qconvert.quantize(source(folder="a"), "expected")
    qconvert.quantize(source(saved), "out")
    assert contents(Path("out")) == contents(Path("expected"))


@pytest.mark.parametrize("head", ["", "---\n- a list\n---\n", "---\nkey: [\n---\n", "---\ntags: 7\n---\n"])
def test_unusual_metadata_loses_no_text(head):
    qconvert.quantize(source(head + TEXT), "out")
    assert card_of("out").text.endswith(TEXT) and "qconvert" in card_of("out").data.tags


def test_metadata_stays_valid_for_the_hub():
    head = "--- \nlanguage:\n- en\n- no\ndatasets:\n- someone/stories\n- /home/me/train.jsonl\n---\n"
    qconvert.quantize(source(head + TEXT), "out")
    assert (card_of("out").data.language, card_of("out").data.datasets) == (["en", "no"], ["someone/stories"])


def test_its_command_names_the_calibration_column():
    Path("private.jsonl").write_text(json.dumps({"text": "a", "my body": text(200)}))
    options = {"calibration": "private.jsonl", "column": "my body", "calibration_windows": 2, "calibration_length": 32}
    qconvert.quantize(text_model(num_hidden_layers=1)[1], "out", method="gptq", **options)
    assert code_blocks(card_of("out"))[1].endswith(" --calibration DATASET '--column=my body'\n")


def test_editing_or_removing_it_fails_no_check():
    qconvert.quantize(folder := source(), "out")
    Path("out/README.md").write_text("Mine")
    assert qconvert.verify("out", folder).ok
    Path("out/README.md").unlink()
    assert qconvert.verify("out", folder).ok


def test_converting_the_output_again_leaves_nothing_stale():
    qconvert.quantize(source(folder=IN_THE_CACHE), "first", layout="gptq", scheme="int8-sym")
    qconvert.quantize("first", "second", scheme="nf4", layout="bnb")
    card = card_of("second")
    assert "gptq" not in card.content and card.text.count("# Quantized") == 1 and card.data.base_model == "someone/tiny"
    dequantize("second", "floats")
    assert "quantized" not in card_of("floats").content.lower() and card_of("floats").text.strip() == TEXT.strip()


def test_a_dequantized_mlx_model_is_not_marked_as_mlx():
    qconvert.quantize(source(), "out", layout="mlx")
    dequantize("out", "floats")
    assert card_of("out").data.library_name == "mlx" and "mlx" not in card_of("floats").content


def test_verify_adds_the_measured_outputs_once_and_only_if_they_pass():
    Path("private.txt").write_text(text(200))
    qconvert.quantize(folder := text_model()[1], "out", scheme="int8")
    Path("out/README.md").write_bytes(before := Path("out/README.md").read_bytes() + b"Caf\xe9\r\n")
    options = {"text": "private.txt", "update_card": True}
    assert not qconvert.verify("out", folder, max_kl=0, **options).ok and Path("out/README.md").read_bytes() == before
    _, report = (qconvert.verify("out", folder, **options) for _ in range(2))
    card = Path("out/README.md").read_bytes()
    [added] = re.findall(rb"\*\*Outputs.*\n\n", card)
    assert card.replace(added, b"") == before and b"private" not in card
    assert f"KL divergence: {report.outputs.kl:.4f}".encode() in added

    Path("out/README.md").write_text("Mine")
    with pytest.raises(qconvert.QConvertError, match=r"README\.md qconvert wrote"):
        qconvert.verify("out", folder, **options)
