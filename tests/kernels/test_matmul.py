"""The products against float64: natively on a GPU, and under Triton's interpreter without one."""

from types import SimpleNamespace

import pytest
import torch

from qconvert.kernels.matmul.constants import Stack
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.matmul.tiles import GpuInfo
from qconvert.nn.matmul import REQUANTIZE_ABOVE, Matmul
from qconvert.nn.operators import Operators
from tests.support.weights import quantized, stacked

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")

IN_REGISTERS = [
    "nf4", "fp4:16", "int4", "int4:96", "int4-sym:row", "nvfp4", "mxfp4", "nf4:7x32", "int8", "int8-row",
    "int8-global", "fp8", "fp8-e5m2", "fp8-block", "mxfp8",
]  # fmt: skip
EXTRAS = [
    {"column_scale": True},
    {"hadamard": 32},
    {"hadamard": 256, "column_scale": True},
    {"rank": 5},
    {"rank": 40, "hadamard": 64, "column_scale": True},
]
HALVES = [torch.float16, torch.bfloat16] if GPU else [torch.float16]  # the interpreter misrounds bfloat16
LIMITS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
SHAPE = 45, 608


@pytest.fixture
def gpu(device, triton_kernels):
    return GpuInfo.of(device) if GPU else GpuInfo(2, (9, 0))


@pytest.fixture
def kernels(device, gpu):
    from qconvert.kernels.matmul.triton_ops import Kernels

    return lambda qspec: Kernels(qspec, device, gpu, Stack())


def worst_error(y, expected):
    """Of any token or any row, so that one bad edge cannot hide among good values."""
    gap, expected = y.double() - expected, expected.double()
    each = [gap.norm(dim=axis) / expected.norm(dim=axis) for axis in (0, 1) if gap.shape[axis] >= 16]
    return torch.cat(each).max().item() if each else (gap.norm() / expected.norm()).item()


def case(matrix, tokens, dtype):
    x, bias = (
        torch.randn(*size, device=matrix.device).to(dtype) for size in ((tokens, matrix.shape[1]), [len(matrix)])
    )
    return x, bias, x.double() @ matrix.T + bias.double()


@pytest.mark.parametrize("scheme", [*IN_REGISTERS, "dynamic8"])
def test_the_vector_kernel(scheme, kernels, device):
    qspec, parts, matrix = quantized(scheme, SHAPE, device)
    x, bias, expected = case(matrix, 2, torch.float32)
    assert worst_error(kernels(qspec).gemv(x, 2, parts, bias, None), expected) < 1e-5


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("scheme", IN_REGISTERS)
def test_the_tiled_kernel(scheme, dtype, kernels, device):
    qspec, parts, matrix = quantized(scheme, SHAPE, device)
    x, bias, expected = case(matrix, 19, dtype)
    assert worst_error(kernels(qspec).gemm(x, 19, parts, bias), expected) < LIMITS[dtype]


@pytest.mark.parametrize("extras", EXTRAS, ids=str)
def test_column_scales_rotation_and_the_low_rank_branch(extras, kernels, device):
    qspec, parts, matrix = quantized("nf4", SHAPE, device, **extras)
    x, bias, expected = case(matrix, 1, torch.float32)
    assert worst_error(kernels(qspec).gemv(x, 1, parts, bias, None), expected) < 1e-5
    for tokens in (3, 27) if qspec.rank else (3,):
        x, bias, expected = case(matrix, tokens, torch.float16)
        assert worst_error(kernels(qspec).gemm(x, tokens, parts, bias), expected) < 1e-3


@pytest.mark.parametrize(
    ("scheme", "extras"),
    [("int4", {}), ("fp8-block", {}), *(("nf4", one) for one in EXTRAS if one.get("hadamard") != 256)],
    ids=str,
)
def test_decoding_in_one_pass(scheme, extras, kernels, device):
    qspec, parts, matrix = quantized(scheme, (41, 352), device, **extras)
    assert worst_error(kernels(qspec).expand(parts, torch.float32), matrix) < (1e-5 if extras else 1e-12)


@pytest.mark.parametrize("shape", [(3, 32), (9, 8224)])
def test_the_narrowest_weight_and_one_of_many_steps(shape, kernels, device):
    qspec, parts, matrix = quantized("int4", shape, device, hadamard=64, column_scale=True)
    x, _, _ = case(matrix, 4, torch.float16)
    for y in (kernels(qspec).gemv(x, 4, parts, None, None), kernels(qspec).gemm(x, 4, parts, None)):
        assert worst_error(y, x.double() @ matrix.T) < 1e-3


@pytest.mark.parametrize("scheme", ["nf4", "int3", "fp5-e2m3", "int4:24", "int8:column", "dynamic8"])
@pytest.mark.parametrize(("columns", "tokens"), [(96, 1), (96, 520), (75, 5)])
@pytest.mark.parametrize("with_triton", [True, False])
def test_any_scheme_and_shape_has_a_path(scheme, columns, tokens, with_triton, gpu, device):
    extras = {"column_scale": True, "hadamard": 64} if GPU or tokens < 9 else {}
    qspec, parts, matrix = quantized(scheme, (37, columns), device, rank=3, **extras)
    x, bias, expected = case(matrix, tokens, torch.float32)
    product = Matmul(qspec, device, gpu if with_triton else None)
    product._gemv_tokens = 1
    assert worst_error(product.linear(x, parts, bias), expected) < 1e-5


ROUNDED = [
    ("int8-row", "int8", 5, {}),
    ("int8-global", "int8", 70, {"column_scale": True, "hadamard": 64, "rank": 4}),
    ("nf4", "int8", REQUANTIZE_ABOVE + 1, {}),
    ("int3", "int8", REQUANTIZE_ABOVE + 1, {"column_scale": True}),
    ("fp8", "fp8", 5, {}),
    ("int4", "fp8", REQUANTIZE_ABOVE + 1, {}),
]


@pytest.mark.parametrize(("scheme", "kind", "tokens", "extras"), ROUNDED, ids=str)
def test_eight_bit_activations_match_the_twin(scheme, kind, tokens, extras, gpu, device):
    if kind == "fp8" and not gpu.has_fp8:
        pytest.skip("this card has no fp8")
    qspec, parts, matrix = quantized(scheme, (45, 224), device, activations=kind, **extras)
    x, bias, exact = case(matrix, tokens, torch.float32)
    ours, twin = (Matmul(qspec, device, some).linear(x, parts, bias) for some in (gpu, None))
    rounding = (twin - exact).norm()
    assert 1e-3 < rounding / exact.norm() < (0.02 if kind == "int8" else 0.04)
    if GPU or kind == "int8":
        assert (ours - twin).norm() < 0.15 * rounding  # a few ties go the other way
    else:  # the interpreter misrounds fp8
        assert (ours - exact).norm() < 5 * rounding


def test_a_token_of_zeros_stays_zero_and_a_nan_stays_a_nan(gpu, device):
    qspec, parts, _ = quantized("int8-row", (20, 64), device, activations="int8")
    x = torch.randn(3, 64, device=device)
    x[0], x[1, 5] = 0, torch.nan
    for some in (gpu, None):
        y = Matmul(qspec, device, some).linear(x, parts, None)
        assert not y[0].any() and y[1].isnan().all() and y[2].isfinite().all()


def test_few_tokens_and_cards_without_fp8_keep_their_input_whole(gpu, device):
    for scheme, some in (("nf4", gpu), ("fp8", GpuInfo(gpu.processors, (8, 0)))):
        qspec, parts, matrix = quantized(scheme, (20, 64), device, activations="fp8")
        x, bias, expected = case(matrix, 3, torch.float32)
        assert worst_error(Matmul(qspec, device, some).linear(x, parts, bias), expected) < 1e-5


@pytest.mark.parametrize(("scheme", "with_triton"), [("nf4", True), ("int4", True), ("int3", True), ("nf4", False)])
def test_each_token_meets_its_own_expert(scheme, with_triton, gpu, device):
    extras = {"column_scale": True, "hadamard": 32, "rank": 2}
    qspecs, all_parts, matrices = zip(*(quantized(scheme, (20, 96), device, **extras) for _ in range(3)), strict=True)
    expert = torch.tensor([2, 0, 3, 2, -1, 1], device=device)
    weights = torch.stack([*matrices, matrices[0] * 0])[expert]
    product = Matmul(qspecs[0], device, gpu if with_triton else None)
    for backward, formula in ((False, "tk,tnk->tn"), (True, "tn,tnk->tk")):
        x = torch.randn(6, 20 if backward else 96, device=device)
        y = product.routed(x, expert, stacked(all_parts), backward)
        torch.testing.assert_close(y.double(), torch.einsum(formula, x.double(), weights), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("scheme", ["nf4", "int3", "nvfp4", "int8-global", "nf4:5x7", "int4:column"])
def test_rows_are_picked_without_decoding_the_rest(scheme, device):
    qspec, parts, matrix = quantized(scheme, (23, 75), device, column_scale=True, hadamard=16, rank=2)
    index = torch.tensor([[22, 0, 7], [7, 11, 4]], device=device)
    torch.testing.assert_close(Operators(qspec).rows(index, parts, torch.float32), matrix[index].float())
    assert Operators(qspec).rows(index[:0], parts, torch.float32).shape == (0, 3, 75)


def test_gradients_and_the_operators_contract(device):
    qspec, parts, matrix = quantized("nf4", (24, 96), device, column_scale=True, hadamard=64, rank=2)
    x, bias = (torch.randn(*size, device=device, requires_grad=True) for size in ((2, 3, 96), (24,)))
    above = torch.randn(2, 3, 24, device=device)
    operators = Operators(qspec)
    ours, expected = (
        torch.autograd.grad(y, (x, bias), above)
        for y in (operators.linear(x, parts, bias), x @ matrix.float().T + bias)
    )
    torch.testing.assert_close(ours, expected)
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(torch.ops.qconvert.linear, (x, bias, False, operators._text, *parts), test_utils=checks)


def test_an_input_that_does_not_fit_is_refused(device):
    qspec, parts, _ = quantized("nf4", (24, 96), device)
    with pytest.raises(RuntimeError, match=r"takes 96 features.*\(4, 48\)"):
        Operators(qspec).linear(torch.zeros(4, 48, device=device), parts, None)
    with pytest.raises(RuntimeError, match="takes floats"):
        Operators(qspec).linear(torch.zeros(4, 96, device=device, dtype=torch.int64), parts, None)


@needs_gpu
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("shape", [(10001, 2080), (1024, 4096), (4096, 14336)])
@pytest.mark.parametrize(
    ("scheme", "extras"), [("int4:128", {}), ("nf4", EXTRAS[0]), ("nvfp4", EXTRAS[-1]), ("int8-row", {})], ids=str
)
def test_every_tile_at_full_size_and_again_with_equal_results(scheme, extras, shape, dtype, device):
    qspec, parts, matrix = quantized(scheme, shape, device, **extras)
    for tokens in (1, 7, 16, 31, 64, 100, 250, 300, 600):
        x, bias, expected = case(matrix, tokens, dtype)
        first, *again = (Operators(qspec).linear(x, parts, bias) for _ in range(5))
        assert worst_error(first, expected) < LIMITS[dtype] * 1.5, tokens
        assert all(torch.equal(first, other) for other in again), tokens


@needs_gpu
@pytest.mark.parametrize("shape", [(9001, 2075), (4096, 14336)])
@pytest.mark.parametrize(("scheme", "kind"), [("int8-row", "int8"), ("fp8", "fp8"), ("nf4", "int8"), ("int4", "fp8")])
def test_eight_bit_tiles_at_full_size(scheme, kind, shape, device):
    qspec, parts, matrix = quantized(scheme, shape, device, activations=kind, hadamard=64, rank=32)
    for tokens in (2, 40, 300, 2500):
        x, bias, _ = case(matrix, tokens, torch.float16)
        twin = Matmul(qspec, device, None).linear(x.float(), parts, bias)
        assert worst_error(Operators(qspec).linear(x, parts, bias), twin) < 4e-3, tokens


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 16, 128, 600])
def test_a_product_that_is_launched_early_waits_for_its_input(tokens, device):
    qspec, parts, matrix = quantized("nf4", (4096, 4096), device, column_scale=True)
    parts = parts._replace(column_scale=parts.column_scale / matrix.square().sum(dim=1).mean().sqrt().item())
    operators = Operators(qspec)

    def chain(x, between):
        for _ in range(12):
            x = operators.linear(x, parts, None)
            between()
        return x

    x, graph = torch.randn(tokens, 4096, device=device).bfloat16(), torch.cuda.CUDAGraph()
    chain(x, torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        y = chain(x, lambda: None)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert y.isfinite().all() and torch.equal(y, chain(x, torch.cuda.synchronize))


@needs_gpu
def test_tensors_that_are_not_aligned_get_a_kernel_of_their_own(device):
    qspec, parts, matrix = quantized("nf4", (4096, 4096), device)
    for tokens in (1, 16):
        x, bias, expected = case(matrix, tokens, torch.float16)
        shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
        operators = Operators(qspec)
        for some in (x, shifted, x, shifted):
            assert worst_error(operators.linear(some, parts, bias), expected) < 1e-3


@pytest.fixture
def launches(monkeypatch, triton_kernels):
    """The arguments that reach compiled kernels, which do not run."""
    from qconvert.kernels.matmul import launcher

    seen = []
    kernel = SimpleNamespace(run=lambda *arguments: seen.append(arguments), function=1, packed_metadata=2)
    active = SimpleNamespace(get_current_stream=lambda device: 3, get_current_device=lambda: 0)
    monkeypatch.setattr(launcher, "dispatch", lambda *arguments, **constants: kernel)
    monkeypatch.setattr(launcher, "driver", SimpleNamespace(active=active))
    return seen


def addresses(value):
    if type(value) is tuple or isinstance(value, Parts):
        return [addresses(each) for each in value]
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def test_a_repeat_makes_the_launch_that_the_long_way_makes(launches, gpu, device):
    qspec, parts, _ = quantized("nf4", SHAPE, device, column_scale=True)
    product, bias = Matmul(qspec, device, gpu), torch.zeros(SHAPE[0], device=device)
    first, x = torch.zeros(2, 3, 1, SHAPE[1], device=device)
    repeat = product.repeat(first, parts, bias, product.linear(first, parts, bias))
    long, short = product.linear(x, parts, bias), repeat(x)
    assert (short.shape, short.dtype) == (long.shape, long.dtype)
    expected = [short.data_ptr() if each == long.data_ptr() else each for each in addresses(launches[0])]
    assert addresses(launches[1]) == expected


@pytest.mark.parametrize(
    ("scheme", "options", "tokens", "step"),
    [
        ("nf4", {"rank": 5}, 1, 1), ("nf4", {}, 2000, 1), ("nf4", {}, 1, 2), ("int3", {}, 1, 1),
        ("int8-row", {"activations": "int8"}, 2, 1),
    ],
)  # fmt: skip
def test_only_a_lone_launch_on_the_callers_tensors_is_repeated(scheme, options, tokens, step, launches, gpu, device):
    qspec, parts, _ = quantized(scheme, SHAPE, device, **options)
    product, x = Matmul(qspec, device, gpu), torch.zeros(tokens, step * SHAPE[1], device=device)[:, ::step]
    product.linear(x[:1].contiguous(), parts, None)
    assert product.repeat(x, parts, None, product.linear(x, parts, None)) is None


@needs_gpu
def test_repeated_calls_follow_their_weight_bias_input_and_stream(device):
    qspec, parts, _ = quantized("nf4", SHAPE, device, column_scale=True)
    operators, side = Operators(qspec), torch.cuda.Stream()
    others = parts._replace(column_scale=parts.column_scale * 2), parts._replace(codes=parts.codes.flip(0))
    wide = torch.randn(2 * SHAPE[0], device=device)
    for stream in (torch.cuda.current_stream(), side, side):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for weight in (parts, *others):
                for bias in (None, wide[: SHAPE[0]], wide[::2], wide.view(torch.float16)[: SHAPE[0]].fill_(1)):
                    line = torch.randn(2, 2 * SHAPE[1], device=device)
                    for x in (line[0, : SHAPE[1]], line[0, ::2], line.view(2, 2, -1), line[1, : SHAPE[1]].half()):
                        assert torch.equal(operators.linear(x, weight, bias), Operators(qspec).linear(x, weight, bias))
    assert operators._repeats
