"""Rounding and packing, compared with third-party implementations."""

import json

import pytest
import torch
from safetensors.torch import load_file

import qconvert
from qconvert.kernels.quantize import kernels_for, reference
from qconvert.methods.rounding import round_to_nearest
from qconvert.schemes.grids import DYNAMIC
from qconvert.schemes.presets import PRESETS
from tests.support.optional import require
from tests.support.peers import autoawq


@pytest.fixture
def bnb():
    return require("bitsandbytes.functional")


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_rtn_codes_match_bitsandbytes(kind, dtype, bnb, device):
    weight = (torch.randn(256, 576, device=device) * 0.02).to(dtype)
    packed, state = bnb.quantize_4bit(weight, blocksize=64, quant_type=kind)
    theirs = torch.stack([packed >> 4, packed & 15], dim=-1).view(256, 576)
    ours = reference.unpack(round_to_nearest(weight, PRESETS[kind], kernels_for(device)).codes, 576, 4)
    table = torch.tensor(PRESETS[kind].grid.values, device=device)
    torch.testing.assert_close(table, state.code, rtol=1e-6, atol=0)

    differ = ours != theirs
    exact = (weight.float().view(-1, 64) / state.absmax[:, None]).view(256, 576)[differ]
    our_gap, their_gap = ((exact - table[codes[differ].long()]).abs() for codes in (ours, theirs))
    torch.testing.assert_close(our_gap, their_gap, rtol=0, atol=1e-5)  # ties
    assert (table[ours.long()] != table[theirs.long()]).float().mean() < 0.002  # FP4 has two codes for zero


def test_the_dynamic_table_is_bitsandbytes_table(bnb):
    torch.testing.assert_close(torch.tensor(DYNAMIC.values), bnb.create_dynamic_map(), rtol=1e-6, atol=0)


def test_int8_rows_are_bitsandbytes_rows(bnb, device):
    weight = torch.randn(64, 576, device=device).half()
    theirs, peaks, _ = bnb.int8_vectorwise_quant(weight if device.type == "cuda" else weight.float())
    ours = round_to_nearest(weight, PRESETS["int8-row"], kernels_for(device))
    torch.testing.assert_close(ours.scale[:, 0] * 127, peaks)
    assert (ours.codes.int() - 128 != theirs).float().mean() < 0.002


@pytest.mark.parametrize(("scheme", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8-e5m2", torch.float8_e5m2)])
def test_fp8_codes_are_torchs_for_every_bfloat16(scheme, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    values = values[(values.abs() <= torch.finfo(dtype).max) & (values != 0)]
    assert torch.equal(reference.nearest(values, PRESETS[scheme].grid), values.to(dtype).view(torch.uint8))


def compressed_tensors_rounding(weight, preset, scale, global_scale=None):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme

    arguments = preset_name_to_scheme(preset, ["Linear"]).weights
    return fake_quantize(weight, scale, torch.zeros_like(scale), arguments, global_scale=global_scale)


def test_nvfp4_is_compressed_tensors_nvfp4():
    ct = require("compressed_tensors.quantization")
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight = torch.randn(64, 256) * torch.logspace(-2, 0, 64)[:, None]
    groups, arguments = weight.view(64, -1, 16), ct.preset_name_to_scheme("NVFP4A16", ["Linear"]).weights
    global_scale = generate_gparam(weight.min(), weight.max())
    scale, _ = calculate_qparams(groups.amin(dim=2), groups.amax(dim=2), arguments, global_scale=global_scale)
    theirs = compressed_tensors_rounding(weight, "NVFP4A16", scale, global_scale)
    ours = round_to_nearest(weight, PRESETS["nvfp4"], reference)
    assert torch.equal(ours.scale.codes, scale.to(torch.float8_e4m3fn).view(torch.uint8))
    torch.testing.assert_close(ours.decode(reference), theirs, rtol=1e-5, atol=0)


def test_mxfp4_has_the_standards_scales_and_compressed_tensors_rounding():
    require("compressed_tensors.quantization")
    weight = torch.randn(64, 256) * torch.logspace(-6, 3, 64)[:, None]
    scale = 2 ** (weight.view(64, -1, 32).abs().amax(dim=2).log2().floor() - 2)
    ours = round_to_nearest(weight, PRESETS["mxfp4"], reference)
    assert torch.equal(ours.scale, scale.to(torch.float8_e8m0fnu).view(torch.uint8))
    assert torch.equal(ours.decode(reference), compressed_tensors_rounding(weight, "MXFP4A16", scale))


def test_autoawq_decodes_the_awq_layout(source_file, tensors):
    output = qconvert.quantize(source_file, layout="awq", group_size=32).path
    stored, ours = load_file(output), qconvert.load_state_dict(output, dtype=torch.float16)
    config = json.loads(output.with_suffix(".manifest.json").read_text())["quantization_config"]
    modules = [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]
    assert len(modules) == 14
    for module in modules:
        parts = (stored[f"{module}.{part}"] for part in ("qweight", "qzeros", "scales"))
        theirs = autoawq("utils.packing_utils").dequantize_gemm(*parts, config["bits"], config["group_size"]).T
        assert torch.equal(theirs, ours[f"{module}.weight"])


def test_transformers_reads_the_awq_config(source_folder):
    transformers = require("transformers")
    output = qconvert.quantize(source_folder, layout="awq").path
    config = transformers.AwqConfig.from_dict(transformers.AutoConfig.from_pretrained(output).quantization_config)
    assert (config.bits, config.group_size, config.zero_point) == (4, 64, True)
    assert "lm_head" in config.modules_to_not_convert


@pytest.mark.parametrize("scheme", ["nf4", "int8-row"])
def test_transformers_refuses_native_output(scheme, source_folder, monkeypatch):
    transformers = require("transformers")
    monkeypatch.delitem(require("transformers.quantizers.auto").AUTO_QUANTIZATION_CONFIG_MAPPING, "qconvert")
    output = qconvert.quantize(source_folder, scheme=scheme).path
    with pytest.raises(OSError, match="import qconvert before you load"):
        transformers.AutoModelForCausalLM.from_pretrained(output)
