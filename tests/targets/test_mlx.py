"""The mlx layout, without MLX. tests/runtimes/test_mlx.py runs the outputs in mlx-lm."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.commands.dequantize import dequantize
from qconvert.models.mlx_config import config_for_mlx
from qconvert.models.roles import ModelInfo
from tests.support.checkpoints import contents, llama_config, llama_tensors, relative_error, write_folder

CT, MLP = "compressed-tensors", "model.layers.0.mlp"
CONFIG = llama_config(layers=1, hidden=64, inner=128, vocab=48)


def llama(**changes):
    config = CONFIG | changes
    return write_folder(Path("source"), llama_tensors(config), config)


def moe(experts=range(3)):
    """Its experts are separate tensors, spread over two shards."""
    tensors = {name: tensor for name, tensor in llama_tensors(CONFIG).items() if MLP not in name}
    tensors[f"{MLP}.gate.weight"] = torch.randn(3, 64).bfloat16()
    for number in experts:
        for projection in ("gate", "up", "down"):
            tensors[f"{MLP}.experts.{number}.{projection}_proj.weight"] = torch.randn(64, 64).bfloat16()
    return write_folder(Path("source"), tensors, CONFIG | {"model_type": "qwen3_moe"}, shards=2), tensors


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def settings(folder):
    config = json.loads((folder / "config.json").read_text())
    assert config["quantization"] == config["quantization_config"]
    return config["quantization"]


def as_from_mlx_lm(folder, change=lambda tensors: None):
    """A copy without qconvert's manifest."""
    (copy := Path("theirs")).mkdir()
    shutil.copy(folder / "config.json", copy)
    change(tensors := stored(folder))
    save_file(tensors, copy / "model.safetensors", {"format": "mlx"})
    return copy


def test_the_default_is_4_bits_with_the_embedding_and_the_head():
    report = qconvert.quantize(source := llama(), "out", runtime="mlx")
    assert settings(report.path) == {"group_size": 64, "bits": 4, "mode": "affine"}
    tensors = stored(report.path)
    for module in ("model.embed_tokens", "lm_head"):
        found = [(t.dtype, t.shape) for t in (tensors[f"{module}.{key}"] for key in ("weight", "scales", "biases"))]
        assert found == [(torch.uint32, (48, 8)), (torch.bfloat16, (48, 1)), (torch.bfloat16, (48, 1))]
    with safe_open(report.path / "model.safetensors", "pt") as file:
        assert file.metadata()["format"] == "mlx"
    assert qconvert.verify("out", source).ok


@pytest.mark.parametrize(
    ("scheme", "mode", "bits", "group_size", "limit"),
    [
        ("int2", "affine", 2, 64, 0.55), ("int3:32", "affine", 3, 32, 0.2), ("affine5:128", "affine", 5, 128, 0.06),
        ("int6", "affine", 6, 64, 0.03), ("int8", "affine", 8, 64, 0.01), ("mxfp4", "mxfp4", 4, 32, 0.14),
        ("mxfp8", "mxfp8", 8, 32, 0.04), ("nvfp4", "nvfp4", 4, 16, 0.12),
    ],
)  # fmt: skip
def test_a_module_with_another_scheme_gets_its_own_settings(scheme, mode, bits, group_size, limit):
    source, name = llama(), f"{MLP}.down_proj.weight"
    out = qconvert.quantize(source, "out", layout="mlx", set={name: scheme}, method="rtn", balance=False).path
    assert settings(out)[f"{MLP}.down_proj"] == {"group_size": group_size, "bits": bits, "mode": mode}
    ours, theirs = (qconvert.load_state_dict(path, dtype=torch.float32) for path in (out, as_from_mlx_lm(out)))
    assert relative_error(ours[name], stored(source)[name]) < limit
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)


def test_experts_from_several_shards_are_stacked_and_come_back_separate():
    source, tensors = moe()
    out = qconvert.quantize(source, "out", runtime="mlx").path
    assert stored(out)[f"{MLP}.switch_mlp.up_proj.weight"].shape == (3, 64, 8)
    assert not [name for name in stored(out) if ".experts." in name]
    for path in (out, as_from_mlx_lm(out)):
        assert qconvert.verify(path, source).problems == []
        assert qconvert.load_state_dict(path).keys() == tensors.keys()
    floats = dequantize(out, "floats").path
    assert stored(floats).keys() == tensors.keys()
    assert not {"quantization", "quantization_config"} & json.loads((floats / "config.json").read_text()).keys()


def test_verify_finds_experts_in_the_wrong_order():
    source, _ = moe()
    name = f"{MLP}.switch_mlp.up_proj.weight"
    out = qconvert.quantize(source, "out", runtime="mlx", balance=False).path
    theirs = as_from_mlx_lm(
        out, lambda tensors: tensors.update({name: tensors[name].view(torch.int32).flip(0).view(torch.uint32)})
    )
    wrong = {problem.tensor for problem in qconvert.verify(theirs, source).problems}
    assert wrong == {f"{MLP}.experts.{number}.up_proj.weight" for number in (0, 2)}


def test_a_stack_of_experts_must_be_complete_and_have_one_scheme():
    with pytest.raises(qconvert.QConvertError, match="not all experts before it"):
        qconvert.quantize(moe(experts=(0, 2))[0], runtime="mlx", dry_run=True)
    shutil.rmtree("source")
    with pytest.raises(qconvert.QConvertError, match="experts"):
        qconvert.quantize(moe()[0], runtime="mlx", set="*.experts.1.up_proj=int8", dry_run=True)


def test_a_stored_copy_of_a_tied_head_is_left_out():
    report = qconvert.quantize(source := llama(tie_word_embeddings=True), "out", runtime="mlx")
    assert "Left out 1 tensor: tied to the embedding." in report.notes
    assert "lm_head.weight" not in stored(report.path)
    assert qconvert.verify("out", source).ok


def test_chunks_give_the_same_bytes():
    source = llama(vocab_size=8192)
    whole = qconvert.quantize(source, "whole", runtime="mlx", method="rtn").path
    chunked = qconvert.quantize(source, "chunked", runtime="mlx", method="rtn", max_memory="4MB").path
    assert contents(whole)["model.safetensors"] == contents(chunked)["model.safetensors"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "nf4"}, "int2 to int6 and int8"), ({"scheme": "int7"}, "int2 to int6 and int8"),
        ({"scheme": "int4:16"}, "32"), ({"hadamard": True}, "hadamard"), ({"rank": 2}, "rank"),
        ({"activations": "int8"}, "activations"),
        *(({"layout": layout, "scheme": "affine4"}, "affine4") for layout in ("native", "awq", "gptq", CT)),
    ],
)  # fmt: skip
def test_what_cannot_be_stored_is_refused(options, message):
    with pytest.raises(qconvert.QConvertError, match=message):
        qconvert.quantize(llama(), **{"layout": "mlx"} | options, dry_run=True)


def test_an_unknown_family_needs_the_layout_without_the_runtime():
    with pytest.raises(qconvert.QConvertError, match="does not know how mlx-lm stores the model type 'other'"):
        qconvert.quantize(source := llama(model_type="other"), runtime="mlx", dry_run=True)
    assert qconvert.quantize(source, layout="mlx", dry_run=True).quantized


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("lm_head.biases"), "lm_head.biases"),
        (lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"][:8]}), "lm_head.weight"),
        (lambda tensors: tensors.update({"lm_head.global_scale": torch.ones(1)}), "global scale"),
    ],
)
def test_a_malformed_mlx_checkpoint_is_refused(change, message):
    theirs = as_from_mlx_lm(qconvert.quantize(llama(), "out", runtime="mlx", method="rtn").path, change)
    with pytest.raises(qconvert.QConvertError, match=message):
        qconvert.load_state_dict(theirs)


def test_an_mlx_checkpoint_is_a_source_for_other_layouts():
    theirs = as_from_mlx_lm(qconvert.quantize(llama(), "out", runtime="mlx", method="rtn").path)
    again = qconvert.quantize(theirs, "again", scheme="int8").path
    assert "quantization" not in json.loads((again / "config.json").read_text())
    assert qconvert.verify(again, theirs).ok
    with safe_open(again / "model.safetensors", "pt") as file:
        assert file.metadata()["format"] == "pt"


def test_rope_parameters_are_repeated_under_the_keys_that_mlx_lm_reads():
    rope = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 4.0}
    config = config_for_mlx(ModelInfo({}, CONFIG | {"rope_parameters": rope}))
    assert (config["rope_theta"], config["rope_scaling"]) == (5e5, rope | {"type": "yarn"})
