"""The block-quantized layer: what it rounds, that its gradients have no bias, and what it records."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from qconvert.errors import QConvertError
from qconvert.training import BlockQuantizedLinear, Precision, Recorder, use_block_quantized
from qconvert.training.layers import rounding
from tests.support.tiny_models import assert_near, mlp

PRECISION_FIELDS = list(vars(Precision()))


def forward_backward(layer, x, gradient):
    y = layer(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y, (x, layer.weight), gradient)


def test_rounding_matches_torchs_fake_quantization(device):
    def fake(matrix):
        scale = matrix.detach().abs().amax(dim=1) / 127
        return torch.fake_quantize_per_channel_affine(matrix, scale, torch.zeros_like(scale).int(), 0, -128, 127)

    layer = BlockQuantizedLinear(
        37, 21, device=device, precision=Precision(**dict.fromkeys(PRECISION_FIELDS[:3], "int8-row"))
    )
    x, gradient = torch.randn(9, 37, device=device, requires_grad=True), torch.randn(9, 21, device=device)
    y = fake(nn.functional.linear(fake(x), fake(layer.weight), layer.bias))
    expected = y, *torch.autograd.grad(y, (x, layer.weight), gradient)
    for found, reference in zip(forward_backward(layer, x, gradient), expected, strict=True):
        assert_near(found, reference, 1e-5)


@pytest.mark.parametrize(
    ("tensor", "changed"), list(zip(PRECISION_FIELDS, [(0, 2), (0, 1), (0,), (1, 2), (1,), (2,)], strict=True))
)
def test_each_scheme_changes_only_what_depends_on_it_and_by_its_own_error(tensor, changed, device):
    layer = BlockQuantizedLinear(70, 50, False, device, precision=Precision(**{tensor: "fp8:16x32"}))
    layer.weight.data.normal_()
    x, gradient = torch.randn(40, 70, device=device), torch.randn(40, 50, device=device)
    exact = x @ layer.weight.T, gradient @ layer.weight, gradient.T @ x
    # 0.0265 is the relative error of a 3-bit mantissa.
    typical = 0.0265 * (2**0.5 if "gradient" in tensor else 1)  # stochastic rounding doubles the variance
    for index, (found, reference) in enumerate(zip(forward_backward(layer, x, gradient), exact, strict=True)):
        error = ((found - reference).norm() / reference.norm()).item()
        assert error == pytest.approx(typical * (index in changed), rel=0.15, abs=1e-6)


def assert_unbiased(samples, exact):
    """Each sample is one of two adjacent grid values, so its standard deviation is at most half their gap."""
    gap = samples.amax(dim=0) - samples.amin(dim=0)
    bias, limit = (samples.double().mean(dim=0) - exact).abs(), 5 * (gap / 2) / len(samples) ** 0.5
    assert gap.count_nonzero() > 0.8 * gap.numel()
    assert (bias <= limit + 2e-3 * exact.abs().max()).all()


@pytest.mark.parametrize("scheme", ["int2", "int4-sym", "nf4", "mxfp4", "nvfp4", "fp8-e5m2", "fp4-e2m2"])
def test_stochastic_rounding_is_unbiased_even_for_the_largest_values(scheme, device):
    row = torch.randn(96, device=device).clamp_(-3, 3)
    row[5], row[70] = 3.9, -3.9  # the MX rule would clip these to 3
    assert_unbiased(rounding.fake_quantize(row.expand(2000, -1), scheme, torch.tensor(7)), row)


def test_the_triton_kernels_round_gradients_like_the_reference(triton_kernels, device, monkeypatch):
    matrix, seed = torch.randn(9, 70), torch.tensor(2**31 - 2)
    expected = rounding.fake_quantize(matrix, "int4:4x32", seed)
    monkeypatch.setattr(rounding, "_kernels_for", lambda _: triton_kernels)
    assert_near(rounding.fake_quantize(matrix.to(device), "int4:4x32", seed), expected, 1e-6)


def test_gradients_average_to_the_float_ones_over_steps_and_follow_torchs_seed(device):
    precision = Precision(input_gradient="int3-sym:row", weight_gradient="mxfp4")
    layer = BlockQuantizedLinear(32, 4, device=device, precision=precision)
    x, gradient = torch.randn(3, 32, device=device), torch.randn(3, 4, device=device)
    torch.manual_seed(1)
    _, grad_input, grad_weight = map(
        torch.stack, zip(*(forward_backward(layer, x, gradient) for _ in range(200)), strict=True)
    )
    assert_unbiased(grad_input, gradient @ layer.weight.detach())
    assert_unbiased(grad_weight, gradient.T @ x)
    torch.manual_seed(1)
    assert torch.equal(forward_backward(layer, x, gradient)[2], grad_weight[0])


@pytest.mark.parametrize("scheme", ["int4", "nf4", "mxfp4", "fp8"])
def test_zero_gradients_stay_zero(scheme, device):
    assert not rounding.fake_quantize(torch.zeros(3, 70, device=device), scheme, torch.tensor(1)).any()


def test_bad_precisions_are_refused():
    with pytest.raises(QConvertError, match="no scheme 'int9'"):
        Precision(output="int9")
    with pytest.raises(QConvertError, match="'weight' must be a scheme name or None, not 4"):
        Precision(weight=4)
    with pytest.raises(QConvertError, match=r"like Precision\(weight"):
        BlockQuantizedLinear(4, 4, precision="int4")


def test_recording(device):
    model, x = mlp().to(device), torch.randn(50, 128, device=device)
    use_block_quantized(model, Precision(input="int2-sym:tensor", weight_gradient="fp8"))
    with Recorder(model) as recorder:
        model(x).sum().backward()
        copy.deepcopy(model)(x)
    model(x)
    with recorder:
        model(x)
    found = {(one.layer, one.tensor): one for one in recorder.distributions()}
    calls = {(layer, tensor): n for layer in "03" for tensor, n in (("input", 2), ("weight_gradient", 1))}
    assert {key: one.calls for key, one in found.items()} == calls

    first, peak = found["0", "input"], x.abs().max().bfloat16().float()
    after = (x / peak).round() * peak
    assert first.relative_error == pytest.approx(((after - x).norm() / x.norm()).item(), rel=1e-4)
    assert first.vanished == pytest.approx((after == 0).float().mean().item())
    for shares, values in ((first.histogram.before, x), (first.histogram.after, after)):
        expected = (values / x.square().mean().sqrt()).histc(121, -6, 6) / x.numel()
        assert shares == pytest.approx(expected.tolist(), abs=5e-4)

    for _ in range(2):
        recorder.write_report("report.html")
    text = Path("report.html").read_text(encoding="utf-8")
    assert text.count("<svg") == 6
    assert all(part in text for part in ("Weight gradient", "int2-sym:tensor", f"{first.relative_error:.4f}"))
    Path("mine.html").write_text("mine")
    with pytest.raises(QConvertError, match="not an earlier report"):
        recorder.write_report("mine.html")


def test_a_recorder_refuses_to_record_nothing_or_twice():
    with pytest.raises(QConvertError, match="no block-quantized layer"), Recorder(mlp()):
        pass
    with Recorder(layer := BlockQuantizedLinear(4, 4)) as recorder:
        with pytest.raises(QConvertError, match="already being recorded"), Recorder(layer):
            pass
        with pytest.raises(QConvertError, match="Nothing has been recorded"):
            recorder.write_report("report.html")
