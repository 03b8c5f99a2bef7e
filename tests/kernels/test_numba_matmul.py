"""The CPU's matmul kernel against float64."""

import pytest
import torch

from qconvert.kernels.matmul.constants import supports_cpu_matmul
from qconvert.nn.matmul import Matmul
from qconvert.nn.operators import Operators
from tests.kernels.test_matmul import EXTRAS, TOLERANCES, make_inputs, worst_error
from tests.support.optional import require
from tests.support.weights import SCALAR_PRESETS, quantized, stacked

require("numba")

SCHEMES = [
    *SCALAR_PRESETS, "fp4:16", "int4:96", "int3:20", "int5:4", "int4-sym:row", "int6:tensor", "nf4:7x32", "int7:5x48",
    "fp3-e2m0", "fp5-e2m2", "fp6-e3m2", "fp7-e5m1", "fp5-e2m3",
]  # fmt: skip
SHAPE = 29, 1216


@pytest.fixture(autouse=True)
def _without_the_fallback(monkeypatch):
    monkeypatch.setattr(Matmul, "_decode_codes", None)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme(scheme):
    qspec, parts, matrix = quantized(scheme, SHAPE, "cpu")
    for tokens in (3, 19):
        x, bias, expected = make_inputs(matrix, tokens, torch.float32)
        assert worst_error(Operators(qspec).linear(x, parts, bias), expected) < 1e-5


@pytest.mark.parametrize("scheme", ["fp8", "fp8-e5m2", "fp6-e3m2", "fp5-e2m2", "dynamic8", "int7-sym", "fp4-f32"])
def test_every_code_has_exactly_its_value(scheme):
    qspec, parts, _ = quantized(f"{scheme}:tensor", (40, 320), "cpu")
    parts = parts._replace(codes=torch.randint_like(parts.codes, 256), scale=torch.ones_like(parts.scale))
    operators = Operators(qspec)
    expected = operators.decode(parts, torch.float32).T
    found = torch.cat([operators.linear(x, parts, None) for x in torch.eye(320).split(64)])
    assert torch.equal(found[~expected.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("extras", [*EXTRAS, {"hadamard": 2}, {"hadamard": 4096}], ids=str)
def test_column_scales_rotation_and_the_low_rank_branch(extras, dtype):
    qspec, parts, matrix = quantized("nf4", (45, 832), "cpu", **extras)
    for tokens in (1, 17):
        x, bias, expected = make_inputs(matrix, tokens, dtype)
        y = Operators(qspec).linear(x, parts, bias)
        assert y.dtype == dtype and worst_error(y, expected) < TOLERANCES[dtype]


def test_strided_tensors_and_other_dtypes():
    qspec, parts, matrix = quantized("int4", SHAPE, "cpu")
    x, bias = torch.randn(SHAPE[1], 2, 3).permute(1, 2, 0), torch.randn(2 * SHAPE[0], dtype=torch.float64)[::2]
    for scale in (parts.scale.half(), parts.scale.double(), parts.scale.T.contiguous().T):
        y = Operators(qspec).linear(x, parts._replace(scale=scale), bias)
        torch.testing.assert_close(y.double(), x.double() @ matrix.T + bias, rtol=0, atol=1e-4)


def test_a_repeated_call_sees_new_inputs_and_changed_weights():
    (qspec, parts, matrix), (_, other, other_matrix) = (quantized("nf4", SHAPE, "cpu") for _ in range(2))
    operators, xs = Operators(qspec), torch.randn(3, 1, SHAPE[1])
    ys = [operators.linear(x, parts, None) for x in xs[:2]]
    for part, new in zip(parts[:3], other[:3], strict=True):
        part.copy_(new)
    assert worst_error(operators.linear(xs[2], parts, None), xs[2].double() @ other_matrix.T) < 1e-5
    assert len(operators._repeats) == 1 and worst_error(torch.cat(ys), xs[:2, 0].double() @ matrix.T) < 1e-5


def test_threads_do_not_change_the_result_and_a_nan_stays_in_its_token():
    qspec, parts, _ = quantized("int3", (101, 1216), "cpu")
    x, before, results = torch.randn(18, 1216).bfloat16(), torch.get_num_threads(), []
    x[1, 700] = torch.nan
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        results.append(torch.cat([Operators(qspec).linear(each, parts, None) for each in (x, x[:2])]))
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0, equal_nan=True)
    assert results[0].isnan().sum(dim=1).tolist() == [101 * (token % 18 == 1) for token in range(20)]


def test_routed_experts():
    specs, parts, matrices = zip(*(quantized("int4", SHAPE, "cpu") for _ in range(3)), strict=True)
    x, expert = torch.randn(4, SHAPE[1]), torch.tensor([2, 0, 2, 1])
    expected = torch.einsum("ti,toi->to", x.double(), torch.stack(matrices)[expert])
    assert worst_error(Operators(specs[0]).routed(x, expert, stacked(parts)), expected) < 1e-5


@pytest.mark.parametrize("part", ["codes", "scale", "scale_scale", "column_scale"])
def test_a_tensor_of_the_wrong_size_never_reaches_the_kernel(part):
    qspec, parts, _ = quantized("nf4", SHAPE, "cpu", column_scale=True)
    with pytest.raises(ValueError, match="expected"):
        Operators(qspec).linear(torch.ones(SHAPE[1]), parts._replace(**{part: getattr(parts, part)[1:]}), None)


@pytest.mark.parametrize(("scheme", "columns"), [("nf4", 352), ("int4:6", 384), ("int8:column", 384)])
def test_other_shapes_are_left_to_the_reference(scheme, columns):
    assert not supports_cpu_matmul(quantized(scheme, (4, columns), "cpu")[0])
