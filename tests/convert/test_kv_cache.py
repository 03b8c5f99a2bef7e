"""`--kv-cache fp8`, checked against the cache that transformers fills when it runs the stored weights."""

import json

import pytest
import torch
from safetensors.torch import load_file

import qconvert
from qconvert.calibration.kv_cache import HEADROOM
from qconvert.commands.dequantize import dequantize
from qconvert.errors import QConvertError
from qconvert.execution.device import open_device
from qconvert.readers.source import open_source
from tests.support.optional import require

transformers = require("transformers")

from tests.support.families import FAMILIES, TOKENS, load_family, logits, save_family  # noqa: E402

OPTIONS = {"layout": "compressed-tensors", "kv_cache": "fp8", "calibration": [TOKENS[:1], TOKENS[1:]], "method": "rtn"}


def scales_of(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: tensor for name, tensor in tensors.items() if name.endswith((".k_scale", ".v_scale"))}


def cached_peaks(family, original, folder):
    """The largest key and value in each layer of a real cache. The weights are decoded with their folds left in."""
    device, config = open_device("cpu"), transformers.AutoConfig.from_pretrained(original)
    weights = {name: device.load(tensor)[0].float() for name, tensor in open_source(folder).tensors.items()}
    model_class = getattr(transformers, FAMILIES[family].model_class)
    model = model_class.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)
    peaks = {}

    class Cache(transformers.DynamicCache):
        def update(self, keys, values, layer, *args, **kwargs):  # a sliding window would drop the first tokens
            peaks[layer] = keys.abs().max().item(), values.abs().max().item()
            return super().update(keys, values, layer, *args, **kwargs)

    with torch.no_grad():
        model(input_ids=TOKENS, past_key_values=Cache(config=config), use_cache=True)
    return peaks


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_family("llama3", tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("family", "method", "module", "owners"),
    [
        ("llama3", "awq", "model.layers.{}.self_attn", {0: 0}),
        ("phi3", "rtn", "model.layers.{}.self_attn", {0: 0}),
        ("llama4", "rtn", "language_model.model.layers.{}.self_attn", {0: 0, 1: 1}),
        ("qwen3_5", "rtn", "model.language_model.layers.{}.self_attn", {1: 1}),
        ("gemma4", "rtn", "model.language_model.layers.{}.self_attn", {0: 0, 1: 1, 2: 1}),
        ("nemotron_h", "rtn", "backbone.layers.{}.mixer", {1: 1}),
    ],
)
def test_scales_fit_the_cache_of_the_stored_model(tmp_path, family, method, module, owners):
    original, out = save_family(family, tmp_path / "original"), tmp_path / "out"
    qconvert.quantize(original, out, **OPTIONS | {"method": method}, runtime="vllm", balance=True)
    peaks, scales = cached_peaks(family, original, out), scales_of(out)
    assert peaks.keys() == set(owners.values())
    expected = {
        f"{module.format(layer)}.{kind}_scale": HEADROOM * peak / 448
        for layer, owner in owners.items()
        for kind, peak in zip("kv", peaks[owner], strict=True)
    }
    assert {name: scale.item() for name, scale in scales.items()} == pytest.approx(expected, rel=2**-8)
    assert {(scale.dtype, scale.shape) for scale in scales.values()} == {(torch.bfloat16, (1,))}
    assert not qconvert.verify(out, original).problems


def test_the_output_loads_with_and_without_its_scales(llama, tmp_path):
    require("compressed_tensors")
    out, options = tmp_path / "out", OPTIONS | {"calibration": None, "calibration_windows": 2, "calibration_length": 16}
    planned, report = qconvert.quantize(llama, out, **options, dry_run=True), qconvert.quantize(llama, out, **options)
    assert [(t.name, t.role) for t in planned.tensors] == [(t.name, t.role) for t in report.tensors]
    assert report.loading[0] == f"vllm serve {out} --kv-cache-dtype fp8"
    scheme = json.loads((out / "config.json").read_text())["quantization_config"]["kv_cache_scheme"]
    assert scheme == {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}

    dequantize(out, tmp_path / "floats")
    names = load_file(llama / "model.safetensors").keys()
    assert load_file(tmp_path / "floats/model.safetensors").keys() == qconvert.load_state_dict(out).keys() == names
    own, info = qconvert.from_pretrained(out, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values())
    exact = logits("llama3", own)
    assert torch.equal(logits("llama3", qconvert.load_into(load_family("llama3", llama), out)), exact)
    simulated = logits("llama3", load_family("llama3", out))  # compressed-tensors rounds keys and values to FP8
    assert 0.005 < (simulated - exact).norm() / exact.norm() < 0.1


def test_transformers_is_offered_only_where_it_runs(tmp_path):
    require("compressed_tensors")
    renamed, gemma = (
        qconvert.quantize(save_family(family, tmp_path / family), tmp_path / f"{family}-out", **OPTIONS)
        for family in ("mistral3", "gemma4")
    )
    assert renamed.loading[1].startswith("transformers.")
    assert logits("mistral3", load_family("mistral3", renamed.path, torch.bfloat16)).isfinite().all()
    assert [line.split()[0] for line in gemma.loading] == ["vllm"]
    with pytest.raises(Exception, match="per-layer attribute"):
        load_family("gemma4", gemma.path)


def test_a_resumed_run_writes_the_same_bytes(llama, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    options = OPTIONS | {"method": "awq"}
    qconvert.quantize(llama, tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("qconvert.calibration.kv_cache.kv_cache_scales", interrupt)
        qconvert.quantize(llama, tmp_path / "resumed", **options)
    monkeypatch.setattr("qconvert.convert.calibrated.quantize_matrix", None)
    qconvert.quantize(llama, tmp_path / "resumed", **options, resume=True)
    whole, resumed = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "resumed"))
    assert whole == resumed


def test_a_recipe_holds_the_option(llama, tmp_path):
    recipe = tmp_path / "recipe.toml"
    qconvert.quantize(llama, tmp_path / "out", runtime="sglang", kv_cache="fp8", dry_run=True, write_recipe=recipe)
    [command] = qconvert.quantize(llama, tmp_path / "out", recipe=recipe, dry_run=True).loading
    assert command.endswith("--kv-cache-dtype fp8_e4m3")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--layout native cannot hold .* Use --layout compressed-tensors"),
        ({"runtime": "vllm", "layout": "awq"}, "Use --layout compressed-tensors"),
        ({"runtime": "transformers"}, "Use --runtime vllm or sglang"),
        ({"runtime": "vllm", "kv_cache": "int8"}, "Choose from: fp8"),
    ],
)
def test_conflicting_options_are_refused(llama, tmp_path, options, message):
    with pytest.raises(QConvertError, match=message):
        qconvert.quantize(llama, tmp_path / "out", **{"kv_cache": "fp8"} | options, dry_run=True)


def test_sglang_is_refused_where_it_would_ignore_the_scales(tmp_path):
    with pytest.raises(QConvertError, match=r"scales for qwen3\. Use --runtime vllm"):
        qconvert.quantize(save_family("qwen3", tmp_path / "m"), tmp_path / "out", **OPTIONS, runtime="sglang")


def test_models_without_a_usable_cache_are_refused(llama, tmp_path):
    for source, message in [
        (llama / "model.safetensors", "Convert the model's folder"),
        (save_family("deepseek_v3", tmp_path / "mla"), "latent attention"),
        (save_family("nemotron_h", tmp_path / "mamba", hybrid_override_pattern="M-"), "found no attention layer"),
    ]:
        with pytest.raises(QConvertError, match=message):
            qconvert.quantize(source, tmp_path / "out", **OPTIONS, dry_run=True)
