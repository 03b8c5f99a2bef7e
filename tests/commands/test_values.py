"""Extreme and degenerate values in end-to-end conversions, with each method and layout."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import qconvert
from qconvert.containers.safetensors import read_header
from qconvert.schemes.presets import parse_scheme
from tests.support.checkpoints import contents, flip_in_tensor, relative_error

CT = "compressed-tensors"
CASES = [
    *(("native", "nf4", method) for method in ("rtn", "search", "awq", "gptq")),
    *((layout, "int4", method) for layout in ("native", "awq", "gptq") for method in ("search", "gptq")),
    *((layout, "int4", "awq") for layout in ("awq-v2", CT)),
    ("bnb", "nf4-f32", "gptq"),
    ("bnb", "int8-row", "rtn"),
    (CT, "mxfp4", "gptq"),
    (CT, "fp8", "search"),
    ("comfyui", "int8-row", "gptq"),
]
NAME = "0.weight"


@pytest.fixture(params=CASES, ids="-".join)
def convert(request):
    layout, scheme, method = request.param
    options = {"layout": layout, "scheme": scheme, "method": method, "overwrite": True}
    if method in ("awq", "gptq"):
        options |= {"model": nn.Sequential(nn.Linear(256, 32, bias=False)), "calibration": [torch.randn(512, 256)]}

    def run(weight, others=None, output="out"):
        save_file({NAME: weight, **(others or {})}, "m.safetensors")
        report = qconvert.quantize("m.safetensors", output, **options)
        assert qconvert.verify(report.path, "m.safetensors").ok
        return report, qconvert.load_state_dict(report.path)

    run.half_scales = layout in ("awq", "awq-v2", "gptq")
    run.block = 128 if parse_scheme(scheme).grouped else 256
    return run


@pytest.fixture
def gaussian():
    return torch.randn(32, 256)


def test_nan_and_inf_are_named_and_counted(convert, gaussian):
    for value in (torch.nan, -torch.inf):
        gaussian[5, 7] = value
        with pytest.raises(qconvert.QConvertError, match=rf"m\.safetensors: {NAME} has 1 value that is NaN or Inf"):
            convert(gaussian)
        assert [path.name for path in Path().iterdir()] == ["m.safetensors"]


def test_zeros_round_trip_exactly_and_constants_closely(convert, gaussian):
    gaussian[3], gaussian[5, : convert.block], gaussian[9] = 0, 0, -0.37
    report, loaded = convert(gaussian)
    assert not loaded[NAME][gaussian == 0].any() and loaded[NAME].isfinite().all()
    assert not convert(torch.zeros_like(gaussian))[1][NAME].any()
    assert convert(torch.full_like(gaussian, 0.37))[0].error.relative < 1.1 * report.error.relative


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1e-9), (torch.bfloat16, 1e5), (torch.float16, 1e-6)])
def test_very_small_and_very_large_values(dtype, size, convert, gaussian):
    baseline = convert(gaussian)[0].error.relative
    try:
        report, loaded = convert((gaussian * size).to(dtype))
    except qconvert.QConvertError as error:
        assert convert.half_scales and re.search("F16 scales cannot hold|beyond float16", str(error))
    else:
        assert loaded[NAME].isfinite().all()
        assert report.error.relative < 1.5 * baseline


def test_both_ends_of_float16_in_one_group(convert, gaussian):
    weight = gaussian.half()
    weight[4, :2] = torch.tensor([60000, -60000])
    try:
        _, loaded = convert(weight)
    except qconvert.QConvertError as error:
        assert convert.half_scales and "beyond float16" in str(error)
    else:
        assert relative_error(loaded[NAME][4], weight[4]) < 0.2


def test_an_outlier_harms_no_other_row_and_the_worst_row_is_reported(convert, gaussian):
    before = relative_error(convert(gaussian * 0.02)[1][NAME][1:], gaussian[1:] * 0.02)
    (spiked := gaussian * 0.02)[0, 5] = 1e4
    report, loaded = convert(spiked)
    assert relative_error(loaded[NAME][1:], spiked[1:]) < 1.1 * before
    rows = (loaded[NAME] - spiked).norm(dim=1) / spiked.norm(dim=1)
    assert report.error.worst_row == rows.argmax()


@pytest.mark.parametrize("method", ["rtn", "search"])
def test_bnb_double_quantization_confines_an_outlier_to_its_block_of_scales(method):
    """256 scales share one outer scale. Here they cover 64 rows."""
    clean = torch.randn(128, 256) * 0.02
    (spiked := clean.clone())[0, 5] = 1e4
    decoded = []
    for weight in (clean, spiked):
        save_file({NAME: weight}, "m.safetensors")
        report = qconvert.quantize("m.safetensors", layout="bnb", method=method, overwrite=True)
        decoded.append(qconvert.load_state_dict(report.path)[NAME])
    assert torch.equal(decoded[0][64:], decoded[1][64:])
    assert 0 < report.error.worst_row < 64


def test_float64_is_quantized_and_other_types_are_copied(convert, gaussian):
    others = {
        "attn.mask": torch.full((1, 1, 8, 8), -torch.inf),
        "ids": torch.arange(4096).view(32, 128),
        "flags": torch.rand(7) > 0.5,
        "step": torch.tensor(3.5),
        "empty.weight": torch.zeros(0, 128),
    }
    _, loaded = convert(gaussian.double(), others)
    assert loaded[NAME].dtype == torch.float64 and 0 < relative_error(loaded.pop(NAME), gaussian) < 0.2
    torch.testing.assert_close(loaded, others, rtol=0, atol=0)


@pytest.mark.parametrize("limit", [None, "100kB"])
@pytest.mark.parametrize(("size", "message"), [(1e-60, "float32 cannot hold"), (1e60, "beyond float32")])
def test_float64_outside_the_range_of_float32_is_refused(size, message, limit, gaussian):
    save_file({NAME: gaussian.double() * size}, "m.safetensors")
    with pytest.raises(qconvert.QConvertError, match=message):
        qconvert.quantize("m.safetensors", max_memory=limit)


def test_output_is_deterministic_and_a_flipped_bit_is_detected_in_any_part(convert, gaussian):
    first, second = (convert(gaussian, output=name)[0].path for name in "ab")
    assert contents(first.parent) == contents(second.parent)
    for name, part in read_header(first).tensors.items():
        if part.nbytes > 1:
            flip_in_tensor(first, name)
            assert [problem.kind for problem in qconvert.verify(first).problems] == ["checksum"]
            with pytest.raises(qconvert.IntegrityError, match=re.escape(name)):
                qconvert.load_state_dict(first)
            flip_in_tensor(first, name)
