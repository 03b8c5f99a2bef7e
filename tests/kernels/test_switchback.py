"""SwitchBack's kernels against the reference and the converter, and the layer against `nn.Linear` in float64."""

import pytest
import torch
from torch import nn

from qconvert.errors import QConvertError
from qconvert.kernels.matmul.tiles import GpuInfo
from qconvert.kernels.quantize import reference as converter
from qconvert.kernels.switchback import reference
from qconvert.schemes.presets import PRESETS
from qconvert.training import SwitchBackLinear
from qconvert.training.layers import operators
from qconvert.training.layers.switchback import FORMS
from tests.support.tiny_models import assert_near

GPU = torch.cuda.is_available()
HALF = torch.bfloat16 if GPU else torch.float16  # the interpreter misrounds bfloat16


@pytest.fixture
def steps(device, triton_kernels):
    from qconvert.kernels.switchback.triton_ops import TritonSwitchBack

    return TritonSwitchBack(GpuInfo.of(device) if GPU else GpuInfo(2, (9, 0)))


def varied_matrix(rows, columns, device, dtype=torch.float32):
    """Rows and columns differ in magnitude, which exposes a misplaced scale. One row and one column are zero."""
    matrix = torch.randn(rows, columns) * (0.2 + torch.rand(rows, 1)) * (0.2 + torch.rand(columns))
    matrix[1:2], matrix[:, 2:3] = 0, 0
    return matrix.to(device, dtype)


def output_and_gradients(layer, x, gradient):
    y = layer(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y, (x, *layer.parameters()), gradient.to(y.dtype))


@pytest.mark.parametrize("rowwise", [False, True])
@pytest.mark.parametrize(("shape", "dtype"), [((80, 272), torch.bfloat16), ((67, 131), torch.float32), ((1, 1), HALF)])
def test_weight_and_transpose_get_the_same_codes_as_in_a_checkpoint(shape, dtype, rowwise, steps, device):
    weight, scheme = varied_matrix(*shape, device, dtype), PRESETS["int8-row" if rowwise else "int8-global"]
    for kernels in (steps, reference):
        scales = kernels.weight_scales(weight, rowwise)
        for transposed, row_scales in enumerate(scales.split(shape) if rowwise else (scales, scales)):
            codes, scale, _ = converter.quantize(weight.T.contiguous() if transposed else weight, scheme)
            assert torch.equal(row_scales, scale.view(-1))
            assert torch.equal(kernels.round_weight(weight, row_scales, bool(transposed)), codes)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_activation_quantization_matches_the_reference(dtype, steps, device):
    x = varied_matrix(5, 300, device, dtype)
    (codes, scales), expected = steps.quantize_per_token(x), reference.quantize_per_token(x)
    assert torch.equal(scales, expected[1])
    assert (codes != expected[0]).sum() <= 2  # a fused multiply-add may round a near tie differently
    assert torch.equal(
        steps.dequantize_per_token(codes, scales, dtype), reference.dequantize_per_token(codes, scales, dtype)
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_outputs_and_gradients_match_floats_within_the_rounding_error(form, backend, steps, device, monkeypatch):
    monkeypatch.setattr(operators, "switchback_kernels_for", lambda _: steps if backend == "triton" else reference)
    layer, plain = SwitchBackLinear(131, 70, device=device, form=form), nn.Linear(131, 70, device=device).double()
    layer.weight.data = varied_matrix(70, 131, device)
    plain.load_state_dict(layer.state_dict())
    x, gradient = varied_matrix(9, 131, device), varied_matrix(9, 70, device)

    def noise(matrix, axis):
        """The variance of uniform rounding error: step ** 2 / 12."""
        return ((matrix.abs().amax(axis, keepdim=True) / 127) ** 2 / 12).expand_as(matrix)

    weight = layer.weight.detach()
    row_noise, column_noise = (noise(weight, axis if form == "rowwise" else (0, 1)) for axis in (1, 0))
    variances = [
        noise(x, 1) @ weight.T**2 + x**2 @ row_noise.T,
        noise(gradient, 1) @ weight**2 + gradient**2 @ column_noise,
        gradient.T**2 @ noise(x, 1) * (form == "memory-saving"),
        torch.zeros(()),
    ]
    pairs = zip(
        output_and_gradients(layer, x, gradient),
        output_and_gradients(plain, x.double(), gradient),
        variances,
        strict=True,
    )
    for actual, exact, variance in pairs:
        predicted = variance.sum().sqrt().item()
        assert 0.8 * predicted <= (actual - exact).norm() <= 1.15 * predicted + 1e-6 * exact.norm()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_nan_and_inf_propagate_to_the_scale(bad, steps, device):
    matrix = torch.randn(3, 40, device=device)
    matrix[1, 7] = bad
    for kernels in (steps, reference):
        assert kernels.quantize_per_token(matrix)[1].isfinite().tolist() == [True, False, True]
        assert not kernels.weight_scales(matrix, False).isfinite()
        assert (~kernels.weight_scales(matrix, True).isfinite()).nonzero().view(-1).tolist() == [1, 3 + 7]


@pytest.mark.parametrize(("form", "kept"), [("global", {torch.float32}), ("memory-saving", {torch.int8, torch.uint8})])
def test_dtypes_saved_for_backward(form, kept, device):
    layer, saved = SwitchBackLinear(32, 16, device=device, form=form), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        layer(torch.randn(8, 32, device=device, requires_grad=True))
    matrices = [tensor for tensor in saved if tensor.dim() == 2]
    assert len(matrices) == 2
    assert {matrix.dtype for matrix in matrices} == kept


def test_very_wide_inputs_fall_back_to_the_reference(monkeypatch, device):
    monkeypatch.setattr(operators, "switchback_kernels_for", None)
    x = torch.ones(2, 140_000, device=device)  # its sum of 127 * 127 would not fit 32 bits
    scales = operators.weight_scales(x, False)
    y = operators.multiply(
        *operators.quantize_per_token(x), operators.round_weight(x, scales, False), scales, None, x.dtype
    )
    assert_near(y, torch.full((2, 2), 140_000.0), 1e-3)


def test_an_unknown_form_is_refused():
    with pytest.raises(QConvertError, match=r"no form 'vector'\. Choose from: global, rowwise, memory-saving"):
        SwitchBackLinear(4, 4, form="vector")


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_offsets_beyond_32_bits(steps, device):
    weight = torch.zeros(2**15 + 64, 2**16, dtype=torch.bfloat16, device=device)
    weight[-1, -1] = -2
    scales = steps.weight_scales(weight, False)
    for transposed in (False, True):
        assert steps.round_weight(weight, scales, transposed)[-1, -2:].tolist() == [128, 1]
    assert steps.dequantize_per_token(*steps.quantize_per_token(weight), weight.dtype)[-1, -2:].tolist() == [0, -2]
