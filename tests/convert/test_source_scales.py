"""A source's scales for the KV cache and for inputs are kept, or a note says why they are not."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.errors import QConvertError

ATTENTION = "model.layers.0.self_attn"
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
FP8_WEIGHTS = {"targets": ["Linear"], "weights": FP8_CACHE, "format": "float-quantized"}
SCALES = {f"{ATTENTION}.k_scale": torch.tensor([0.25]), f"{ATTENTION}.v_scale": torch.tensor([0.5]).bfloat16()}
PER_HEAD = {name: torch.tensor([0.25, 0.5]).view(2, 1, 1) for name in SCALES}


def fp8_layer(module):
    weight = torch.randn(128, 128, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
    return {f"{module}.weight": weight, f"{module}.weight_scale": torch.tensor(0.125)}


def llama(folder, scales=SCALES, cache=FP8_CACHE, method="compressed-tensors"):
    tensors = {"model.layers.0.input_layernorm.weight": torch.ones(128).bfloat16(), **scales}
    for layer in "qkvo":
        tensors |= fp8_layer(f"{ATTENTION}.{layer}_proj")
    settings = {"quant_method": method, "config_groups": {"0": FP8_WEIGHTS}, "kv_cache_scheme": cache}
    config = {"model_type": "llama", "num_attention_heads": 2, "quantization_config": settings}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def stored(folder):
    scales = {n: t for n, t in load_file(folder / "model.safetensors").items() if n.endswith(("k_scale", "v_scale"))}
    return scales, json.loads((folder / "config.json").read_text())["quantization_config"].get("kv_cache_scheme")


@pytest.mark.parametrize(("scales", "strategy"), [(SCALES, "tensor"), (PER_HEAD, "attn_head")])
def test_kv_scales_survive_repacking_twice(tmp_path, scales, strategy):
    source = llama(tmp_path / "source", scales, cache := FP8_CACHE | {"strategy": strategy})
    for name in ("first", "second"):
        report = qconvert.quantize(source, tmp_path / name, runtime="vllm")
        torch.testing.assert_close(stored(report.path)[0], scales, rtol=0, atol=0)
        assert stored(report.path)[1] == cache
        assert report.loading[0].endswith("--kv-cache-dtype fp8")
        assert not qconvert.verify(report.path, source).problems
        source = report.path


@pytest.mark.parametrize(
    ("names", "expected"),
    [({"kv_scale": 2.0}, [2, 2]), ({"k_proj.k_scale": 2.0, "v_proj.v_scale": 3.0}, [2, 3])],
)
def test_other_names_of_kv_scales_are_converted(tmp_path, names, expected):
    scales = {f"{ATTENTION}.{name}": torch.tensor(value) for name, value in names.items()}
    qconvert.quantize(llama(tmp_path / "source", scales, None, "fp8"), tmp_path / "out", runtime="vllm")
    found, cache = stored(tmp_path / "out")
    assert ({name: scale.item() for name, scale in found.items()}, cache) == (
        dict(zip(SCALES, expected, strict=True)),
        FP8_CACHE,
    )


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        ({}, {}, "--layout native does not store them"),
        ({}, {"runtime": "transformers", "layout": "compressed-tensors"}, "does not keep its KV cache in FP8"),
        ({}, {"runtime": "vllm", "scheme": "int4-sym"}, "--no-balance keeps them"),
        ({"cache": FP8_CACHE | {"type": "int"}}, {"runtime": "vllm"}, "not FP8 scales"),
        ({"scales": PER_HEAD}, {"runtime": "sglang"}, "SGLang does not read a scale for each head"),
    ],
)
def test_unusable_kv_scales_are_dropped_with_a_note(tmp_path, source, options, reason):
    report = qconvert.quantize(llama(tmp_path / "source", **source), tmp_path / "out", **options)
    assert stored(report.path) == ({}, None)
    assert any("KV-cache scales were dropped" in note and reason in note for note in report.notes)


def test_kv_scales_survive_rounding_again_without_folds(tmp_path):
    qconvert.quantize(llama(tmp_path / "source"), tmp_path / "out", runtime="vllm", scheme="int4-sym", balance=False)
    assert stored(tmp_path / "out")[0].keys() == SCALES.keys()


@pytest.mark.parametrize("value", [0.0, -1.0, float("inf"), float("nan")])
def test_verify_fails_an_unusable_scale(tmp_path, value):
    name = f"{ATTENTION}.v_scale"
    source = llama(tmp_path / "source", SCALES | {name: torch.tensor([value]).bfloat16()})
    report = qconvert.verify(qconvert.quantize(source, tmp_path / "out", runtime="vllm").path)
    assert [problem.tensor for problem in report.problems] == [name]


def test_a_damaged_scale_is_not_copied(tmp_path):
    out = qconvert.quantize(llama(tmp_path / "source"), tmp_path / "out", runtime="vllm").path
    data = bytearray((file := out / "model.safetensors").read_bytes())
    size = int.from_bytes(data[:8], "little")
    data[8 + size + json.loads(data[8 : 8 + size])[f"{ATTENTION}.k_scale"]["data_offsets"][0]] ^= 1
    file.write_bytes(data)
    with pytest.raises(QConvertError, match="k_scale"):
        qconvert.quantize(out, tmp_path / "again", runtime="vllm")


@pytest.mark.parametrize("key", ["input_scale", "scale_input"])
def test_comfyui_input_scales_stay_with_a_repacked_weight(tmp_path, key):
    marker = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
    tensors = {}
    for module, scale in (("blocks.0.ffn.0", 0.75), ("blocks.0.ffn.2", 1.5)):
        tensors |= fp8_layer(module) | {f"{module}.comfy_quant": marker.clone(), f"{module}.{key}": torch.tensor(scale)}
    save_file(tensors, source := tmp_path / "source.safetensors")

    def converted(source, name, **options):
        report = qconvert.quantize(source, tmp_path / f"{name}.safetensors", **{"layout": "comfyui"} | options)
        assert not qconvert.verify(report.path, source).problems
        scales = {name: tensor.item() for name, tensor in load_file(report.path).items() if "input" in name}
        return scales, [note for note in report.notes if "dropped" in note]

    both = {"blocks.0.ffn.0.input_scale": 0.75, "blocks.0.ffn.2.input_scale": 1.5}
    assert converted(source, "first") == converted(tmp_path / "first.safetensors", "second") == (both, [])
    scales, [note] = converted(source, "mixed", set="*.ffn.2=int8-row")
    assert scales == {"blocks.0.ffn.0.input_scale": 0.75} and f"blocks.0.ffn.2.{key}" in note
    scales, [note] = converted(source, "native", layout="native")
    assert not scales and note.startswith("2 activation scales")
