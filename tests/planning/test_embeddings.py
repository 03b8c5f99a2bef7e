"""`--embeddings`. tests/targets/test_vocabulary_limits.py has the limits of each runtime."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import qconvert
from qconvert.planning.plan import make_plan
from qconvert.planning.recipe import Recipe
from qconvert.readers.source import open_source
from qconvert_cli.main import app
from tests.support import gguf_models
from tests.support.checkpoints import llama_config, llama_tensors, relative_error, write_folder
from tests.support.numpy_decoder import decode
from tests.support.paths import ROOT

EMBEDDING, HEAD = BOTH = "model.embed_tokens.weight", "lm_head.weight"
WITH_TOKENIZER = ROOT / "formats/v3/gguf-llama/source"
"""A Llama whose embedding is also its head."""


def llama(vocab=128, tied=False):
    config = llama_config(layers=1, hidden=128, inner=128, vocab=vocab) | {"tie_word_embeddings": tied}
    tensors = {name: tensor for name, tensor in llama_tensors(config).items() if not (tied and name == HEAD)}
    return write_folder(Path("source"), tensors, config), tensors


def schemes(report):
    return {tensor.name: tensor.scheme.split()[0] for tensor in report.quantized if tensor.name in BOTH}


def suggestions(report):
    return [note for note in report.notes if "would save" in note]


@pytest.mark.parametrize(
    ("options", "scheme", "expected", "version"),
    [
        ({}, "int4", BOTH, 1),
        ({"runtime": "vllm"}, "int8-row", BOTH, 3),
        ({"layout": "gptq"}, "int4-sym", [HEAD], 3),
        ({"layout": "awq", "runtime": "vllm"}, "int4", [HEAD], 3),
        ({"layout": "bnb"}, "nf4", [HEAD], 3),
        ({"layout": "mlx"}, "int6", BOTH, 3),
    ],
)
def test_each_layout_stores_them(options, scheme, expected, version):
    source, tensors = llama()
    report = qconvert.quantize(source, "out", embeddings=scheme, **options)
    assert schemes(report).keys() == set(expected) and qconvert.verify("out", source).ok
    assert json.loads(Path("out/qconvert.json").read_text())["format_version"] == version
    loaded, decoded = qconvert.load_state_dict("out"), decode("out")
    for name in expected:
        assert 0 < relative_error(loaded[name], tensors[name]) < 0.13
        assert decoded[name] == pytest.approx(loaded[name].float().numpy(), rel=2**-8)


@pytest.mark.parametrize("layout", ["compressed-tensors", "gptq", "awq", "bnb"])
def test_without_the_flag_they_are_kept_and_the_format_version_is_1(layout):
    assert not schemes(qconvert.quantize(llama()[0], "out", layout=layout, method="rtn"))
    assert json.loads(Path("out/qconvert.json").read_text())["format_version"] == 1


@pytest.mark.parametrize(
    ("options", "by_default", "scheme"),
    [({"layout": "mlx", "group_size": 32}, "affine4:32", "affine8:32"), ({"layout": "gguf"}, "Q8_0", "Q4_0")],
)
def test_mlx_and_gguf_quantize_them_unless_told_to_keep_them(options, by_default, scheme):
    for flag, expected in ((None, {EMBEDDING: by_default}), (scheme, {EMBEDDING: scheme}), ("keep", {})):
        report = qconvert.quantize(WITH_TOKENIZER, embeddings=flag, dry_run=True, **options)
        assert schemes(report) == expected and not suggestions(report)


def test_set_and_skip_win_over_the_flag():
    source, _ = llama()
    report = qconvert.quantize(source, embeddings="int4", set="lm_head=int8", dry_run=True)
    assert schemes(report) == {EMBEDDING: "int4", HEAD: "int8"}
    assert schemes(qconvert.quantize(source, embeddings="int4", skip="lm_head", dry_run=True)) == {EMBEDDING: "int4"}


def test_the_flag_is_written_to_a_recipe_and_read_from_it():
    source = str(llama()[0])
    arguments = ["quantize", source, "--embeddings", "int6", "--dry-run", "--write-recipe", "recipe.toml"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert schemes(qconvert.quantize(source, recipe="recipe.toml", dry_run=True)) == dict.fromkeys(BOTH, "int6")


@pytest.mark.parametrize(
    ("options", "scheme"),
    [({}, "int8-row"), ({"runtime": "vllm"}, "int8-row"), ({"layout": "gptq"}, "int4-sym"), ({"layout": "bnb"}, "nf4"),
     ({"layout": "awq", "runtime": "vllm"}, "int4"), ({"layout": "gptq", "scheme": "int4-sym:32"}, "int4-sym:32")],
)  # fmt: skip
def test_the_suggestion_can_be_followed_and_saves_what_it_says(options, scheme):
    source, _ = llama(vocab=4096)
    before = qconvert.quantize(source, dry_run=True, **options)
    [note] = suggestions(before)
    number, unit = re.search(rf"--embeddings {scheme} would save ([\d.]+) ([kM])B", note).groups()
    after = qconvert.quantize(source, embeddings=scheme, dry_run=True, **options)
    saved = before.stored_bytes - after.stored_bytes
    assert saved == pytest.approx(float(number) * {"k": 1e3, "M": 1e6}[unit], rel=0.05) and not suggestions(after)


@pytest.mark.parametrize(
    ("model", "options"),
    [({"vocab": 16}, {}), ({}, {"embeddings": "keep"}), ({}, {"skip": BOTH}), ({"tied": True}, {"runtime": "vllm"})],
    ids=["small", "kept on request", "skipped", "the runtime needs them kept"],
)
def test_no_suggestion(model, options):
    assert not suggestions(qconvert.quantize(llama(**model)[0], dry_run=True, **options))


def test_bad_values_are_refused(source_file):
    with pytest.raises(qconvert.QConvertError, match="no scheme 'int44'"):
        qconvert.quantize(source_file, embeddings="int44", dry_run=True)
    with pytest.raises(qconvert.QConvertError, match="--embeddings takes the type of a tensor"):
        qconvert.quantize(WITH_TOKENIZER, layout="gguf", embeddings="Q4_K_M", dry_run=True)
    with pytest.raises(qconvert.QConvertError, match="found no token embedding"):
        qconvert.quantize(ROOT / "formats/v1/schemes/source.safetensors", embeddings="int8", dry_run=True)


@pytest.mark.parametrize(
    ("layout", "scheme", "tied"),
    [
        ("mlx", "int4", True),
        ("mlx", "nvfp4", False),
        ("compressed-tensors", "int4-sym", False),
        ("native", "int3", True),
        ("native", "int4", False),
    ],
)
def test_the_heads_columns_are_weighted_by_the_final_norm(layout, scheme, tied):
    config = llama_config(layers=1, hidden=128, inner=128, vocab=256) | {"tie_word_embeddings": tied}
    tensors = {name: tensor for name, tensor in llama_tensors(config).items() if not (tied and name == HEAD)}
    head, options = EMBEDDING if tied else HEAD, {"layout": layout, "embeddings": scheme}
    options["balance"] = layout == "native" and not tied
    errors = []
    for gain in (1, 100):
        tensors["model.norm.weight"][5::64] = gain
        source = write_folder(Path(f"source-{gain}"), tensors, config)
        whole, chunked = (
            qconvert.quantize(source, f"{gain}-{limit}", max_memory=limit, **options).path for limit in (None, "1MB")
        )
        assert qconvert.verify(whole, source).ok
        decoded = qconvert.load_state_dict(whole)[head]
        assert decoded.equal(qconvert.load_state_dict(chunked)[head])
        errors.append(relative_error(decoded[:, 5::64], tensors[head][:, 5::64]))
    assert errors[1] < 0.6 * errors[0]


def head_weighting(source, **options):
    plan = make_plan(open_source(source), Recipe(**options))
    [squares] = [job.importance[0] for job in plan.jobs if job.importance is not None]
    return torch.from_numpy(squares)


@pytest.mark.parametrize(
    ("model_type", "wrapper"),
    [("nemotron", None), ("vaultgemma", None), ("gemma2", "paligemma"), ("gemma3_text", "gemma3"), ("qwen3_next", None),
     ("gemma4_text", "gemma4"), ("llama", "llava")],
)  # fmt: skip
def test_the_weighting_is_what_the_models_own_norm_multiplies_by(model_type, wrapper):
    with torch.device("meta"):
        norm = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(model_type, hidden_size=192, num_hidden_layers=1, num_key_value_heads=1)
        ).norm
    config = llama_config(layers=1, hidden=192, inner=128, vocab=64) | {"model_type": model_type}
    tensors, weight = llama_tensors(config), torch.linspace(-1, 8, 192)
    tensors["model.norm.weight"] = weight
    source = write_folder(
        Path("source"), tensors, {"model_type": wrapper, "text_config": config} if wrapper else config
    )
    norm.load_state_dict({key: weight * (key == "weight") for key in norm.state_dict()}, assign=True)
    expected = norm(torch.tensor([1.0, -1.0]).repeat(96)).detach().square()
    torch.testing.assert_close(head_weighting(source, layout="mlx"), expected, rtol=1e-3, atol=1e-5)


def test_the_weighting_is_the_same_from_a_gguf_file_and_from_an_adapter():
    source = gguf_models.save("gemma2", "source")
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(source / "model.safetensors").items()}
    norm = tensors["model.norm.weight"]
    norm[5::64] = 50
    save_file(tensors, source / "model.safetensors")
    expected = (1 + norm.float()).square()
    qconvert.quantize(source, "bf16.gguf", scheme="BF16")
    torch.testing.assert_close(head_weighting(Path("bf16.gguf"), layout="gguf"), expected)

    (adapter := Path("adapter")).mkdir()
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": str(source.absolute())}
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["q_proj"]}))
    query = "layers.0.self_attn.q_proj"
    saved = {f"{query}.lora_A": torch.ones(1, 256), f"{query}.lora_B": torch.ones(512, 1), "norm": norm.float().flip(0)}
    save_file(
        {f"base_model.model.model.{name}.weight": t for name, t in saved.items()}, adapter / "adapter_model.safetensors"
    )
    torch.testing.assert_close(head_weighting(adapter, layout="gguf"), expected.flip(0))
