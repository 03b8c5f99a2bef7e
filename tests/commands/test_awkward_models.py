"""Unusual shapes, architectures and folders, in every layout."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.checkpoint.source import open_checkpoint
from qconvert.commands.dequantize import dequantize
from qconvert.schemes.presets import PRESETS
from qconvert.targets import TARGETS
from tests.support.checkpoints import contents, llama_config, llama_tensors, relative_error, resave, write_folder
from tests.support.optional import require
from tests.support.tiny_models import _EXPERTS, _TEXT, CONFIGS, logits, saved

EVERY_LAYOUT = pytest.mark.parametrize("layout", [name for name in TARGETS if name != "gguf"])
"""GGUF takes only whole models of known architectures."""
WEIGHT = "model.layers.0.mlp.up_proj.weight"


def converted(source, **options):
    report = qconvert.quantize(source, "out", **{"method": "rtn", "device": "cpu", "overwrite": True} | options)
    assert qconvert.verify(report.path, source, device="cpu").ok
    return report, qconvert.load_state_dict(report.path)


def tiny(kind, **config):
    transformers = require("transformers")
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **config)).eval()


@pytest.mark.parametrize("method", ["rtn", "search"])
def test_the_native_layout_supports_any_shape_in_every_scheme(method):
    tensors = {"0.odd.weight": torch.randn(129, 131), "0.conv.weight": torch.randn(9, 7, 3, 3)}
    save_file(tensors, "a.safetensors")
    for scheme in PRESETS:
        report, _ = converted("a.safetensors", scheme=scheme, method=method)
        assert len(report.quantized) == 2, scheme


@EVERY_LAYOUT
def test_an_input_dimension_that_the_group_size_does_not_divide(layout):
    shapes = {"0.a.weight": (64, 576), "0.b.weight": (64, 1120), "0.c.weight": (129, 131), "0.d.weight": (128, 128)}
    save_file(tensors := {name: torch.randn(shape) for name, shape in shapes.items()}, "a.safetensors")
    report, loaded = converted("a.safetensors", layout=layout)
    assert all(relative_error(loaded[name], tensor) < 0.15 for name, tensor in tensors.items())
    kept = {tensor.name: tensor.kept for tensor in report.tensors if tensor.kept}
    assert all("multiples of" in reason for reason in kept.values())
    if layout == "native":
        assert len(converted("a.safetensors", group_size=128)[0].quantized) == 4
    elif layout == "awq-v2":  # whose one group size is 128
        assert kept.keys() == shapes.keys() - {"0.d.weight"}
    elif layout != "comfyui":  # which has no group size to choose
        assert report.notes[0].startswith("The group size is") and kept.keys() == {"0.c.weight"}
        with pytest.raises(qconvert.QConvertError, match=r"128 does not divide the 576 inputs .* Valid sizes: \d"):
            qconvert.quantize("a.safetensors", layout=layout, group_size=128, dry_run=True)


@EVERY_LAYOUT
def test_conv1d_is_quantized_along_its_inputs_or_not_at_all(layout):
    model = tiny("gpt2", **CONFIGS["gpt2"])
    square = model.transformer.h[0].attn.c_proj.weight
    square.data[:, 5] *= 30  # one output: in groups along the wrong axis, it would ruin all the others
    source = saved(model)
    if layout not in ("native", "bnb", "mlx"):
        with pytest.raises(qconvert.QConvertError, match=r"Nothing would be quantized .* only .* nn\.Linear"):
            qconvert.quantize(source, layout=layout)
        return
    report, loaded = converted(source, layout=layout)
    assert 0 < relative_error(loaded["transformer.h.0.attn.c_proj.weight"][:, 6:], square[:, 6:]) < 0.15
    dequantized = type(model).from_pretrained(dequantize(report.path, "plain").path)
    assert relative_error(logits(dequantized), logits(model)) < 0.3


@pytest.mark.parametrize(
    ("kind", "inner"), [("granitemoe", 96), ("granitemoe", 32), ("gpt_oss", 64), ("llama4_text", 32), ("mixtral", 32)]
)
@pytest.mark.parametrize("fused", [False, True])
def test_experts_are_quantized_along_their_input_dimension(kind, inner, fused):
    model = tiny(kind, **_TEXT | _EXPERTS | {"intermediate_size": inner, "num_hidden_layers": 1})
    experts = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    outputs = 2 if kind in ("gpt_oss", "llama4_text") else 1  # these multiply as x @ W
    for stack in (experts.gate_up_proj, experts.down_proj):
        stack.data.normal_().select(outputs, 0).mul_(300)
    report, _ = converted(saved(model, fused), scheme="int8-row")
    assert not any("router" in t.name or t.name.endswith(".gate.weight") for t in report.quantized)
    dequantized = type(model).from_pretrained(dequantize(report.path, "plain").path)
    after = next(module for name, module in dequantized.named_modules() if name.endswith(".experts"))
    for name in ("gate_up_proj", "down_proj"):
        assert 0 < relative_error(*(getattr(m, name).narrow(outputs, 1, 31) for m in (after, experts))) < 0.02


@pytest.mark.parametrize(
    ("scheme", "part", "max_error"), [("nvfp4", "global_scale", 0.12), ("fp8:tensor", "scale", 0.035)]
)
@pytest.mark.parametrize(
    "options",
    [{}, {"method": "search"}, {"method": "gptq", "calibration_windows": 8, "calibration_length": 16}],
    ids=str,
)
def test_fused_layers_share_one_scale_across_shards(scheme, part, max_error, options):
    if calibrated := "calibration_length" in options:
        require("transformers")
    tensors = llama_tensors(config := llama_config(layers=1, inner=512))
    tensors[WEIGHT] *= 40
    tensors["model.layers.0.self_attn.k_proj.weight"] *= 9
    source = write_folder(Path("source"), tensors, config, shards=3)
    report, _ = converted(source, layout="compressed-tensors", scheme=scheme, **options)
    stored = {name: t for file in report.path.glob("*.safetensors") for name, t in load_file(file).items()}
    scale = {name.split(".")[4][:-5]: t.item() for name, t in stored.items() if name.endswith(f"weight_{part}")}
    assert scale["q"] == scale["k"] == scale["v"] != scale["gate"] == scale["up"] != scale["down"]
    # GPTQ accepts more weight error for less output error, so the limit applies to the outputs.
    assert max(t.output_error if calibrated else t.error.relative for t in report.quantized) < max_error
    assert report.worst()[0].error.relative < max_error * (2 if calibrated else 1)


@pytest.mark.parametrize("layout", [name for name, target in TARGETS.items() if not target.quantizes_embeddings])
def test_every_tensor_is_written_and_each_kept_one_has_a_reason(layout):
    config = llama_config(layers=1, hidden=128, inner=256)
    kept = {
        "model.embed_tokens.weight": "embedding",
        "lm_head.weight": "output head",
        "vision_tower.layers.0.fc1.weight": "vision or audio tower",
        "multi_modal_projector.linear_1.weight": "vision or audio tower",
        "model.layers.0.mlp.gate.weight": "router",
        "block.0.DenseReluDense.wo.weight": "T5's wo",
        "mtp.0.table": "not a layer's weight",
    }
    tensors = {name: torch.randn(64, 128).half() for name in (*kept, "mtp.0.fc.weight")}
    tensors |= llama_tensors(config, torch.float16)
    report, loaded = converted(write_folder(Path("source"), tensors, config, shards=2), layout=layout)
    assert {name: (t.shape, t.dtype) for name, t in loaded.items()} == {
        n: (t.shape, t.dtype) for n, t in tensors.items()
    }
    reasons = {tensor.name: tensor.kept for tensor in report.tensors}
    assert reasons["model.layers.0.mlp.gate_proj.weight"] is None
    assert reasons["mtp.0.fc.weight"] == ("outside the text encoder's blocks" if layout == "comfyui" else None)
    for name, reason in kept.items():
        assert reason in reasons[name] and torch.equal(loaded[name], tensors[name])


def test_the_index_decides_between_shards(source_folder, tensors):
    """The folder has a stray shard, a stale copy of a tensor, and a tensor that is missing from the index."""
    expected = converted(source_folder)[1]
    index = json.loads((file := source_folder / "model.safetensors.index.json").read_text())
    stale = {WEIGHT: torch.ones_like(tensors[WEIGHT])}
    for name in set(index["weight_map"].values()) - {index["weight_map"][WEIGHT]}:
        resave(source_folder / name, lambda held: held.update(stale))
    save_file(stale | {"stray.weight": torch.ones(8, 64)}, source_folder / "model-00001-of-00002.safetensors")
    del index["weight_map"]["model.norm.weight"]
    file.write_text(json.dumps(index))
    report, loaded = converted(source_folder)
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert "model-00001-of-00002.safetensors" in report.notes[0]


@EVERY_LAYOUT
def test_header_metadata_survives_quantize_and_dequantize(layout):
    metadata = {"modelspec.title": "café"}
    save_file({"0.fc.weight": torch.randn(64, 128)}, "a.safetensors", metadata)
    output = converted("a.safetensors", layout=layout)[0].path
    for file in (output, dequantize(output, "plain.safetensors").path):
        with safe_open(file, "pt") as opened:
            assert metadata.items() <= opened.metadata().items()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_unusual_paths_and_windows_encodings_give_the_same_bytes(encoding, source_folder):
    expected = contents(converted(source_folder)[0].path)
    odd = Path(shutil.copytree(source_folder, "mes modèles [2]/l'été 模型"))
    for file in (odd / "config.json", odd / "model.safetensors.index.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding=encoding, newline="\r\n")
    output = qconvert.quantize(odd, "sortie [é]/a b", method="rtn", device="cpu").path
    assert contents(output) == expected and qconvert.verify(output, odd).ok


def test_a_folder_with_variants_gives_one_copy_of_its_weights(source_file):
    shutil.copy(source_file, source_file.with_name("model.fp16.safetensors"))
    torch.save(load_file(source_file), source_file.with_name("pytorch_model.bin"))
    for name in ("model.safetensors", "model.fp16.safetensors", "pytorch_model.bin"):
        source = open_checkpoint(source_file.parent)
        assert [shard.file.name for shard in source.shards] == [name] and not source.side_files
        source.shards[0].file.unlink()


def test_extra_tensor_files_are_copied_but_duplicate_weights_are_not(source_folder):
    parts = {"model_mtp.safetensors", "model.mtp.safetensors", "vision_model.safetensors", "class_weights.pt"}
    copies = {"model.safetensors", "consolidated.00.pth", "best_model.pt", "model.bf16.safetensors", "rust_model.ot"}
    for name in parts | copies:
        save_file({"mtp.weight": torch.ones(2)}, source_folder / name)
    report, _ = converted(source_folder)
    assert {file.name for file in report.path.iterdir()} & (parts | copies) == parts
    assert any("transformers would load model.safetensors" in note for note in report.notes)


def test_a_folder_with_only_a_variant_loads_with_the_printed_command(tensors):
    require("transformers")
    source = write_folder(Path("source"), tensors, llama_config())
    (source / "model.safetensors").rename(source / "model.fp16.safetensors")
    report, state = converted(source)
    assert torch.equal(eval(report.loading[0]).lm_head.weight, state["lm_head.weight"])
