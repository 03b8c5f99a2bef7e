"""The matmul kernels against float64: natively on a GPU, and under Triton's interpreter without one."""

from types import SimpleNamespace

import pytest
import torch

from qconvert.kernels.matmul.constants import ExpertStrides
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.matmul.tiles import GpuInfo
from qconvert.nn.matmul import REQUANTIZE_ABOVE, Matmul
from qconvert.nn.operators import Operators
from tests.support.weights import quantized, stacked

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")

FUSED_SCHEMES = [
    "nf4", "fp4:16", "int4", "int4:96", "int4-sym:row", "nvfp4", "mxfp4", "nf4:7x32", "int8", "int8-row",
    "int8-global", "fp8", "fp8-e5m2", "fp8-block", "mxfp8",
]  # fmt: skip
ODD_WIDTH_SCHEMES = [
    "int2", "int3", "int3-sym:16", "int5:row", "int6", "int7:96", "fp3-e2m0", "fp5-e2m2", "fp6-e2m3", "fp7-e3m3",
    "fp3-e2m1", "fp4-e2m2", "fp5-e2m3", "fp6-e3m3", "fp7-e3m4",
]  # fmt: skip
EXTRAS = [
    {"column_scale": True},
    {"hadamard": 32},
    {"hadamard": 256, "column_scale": True},
    {"rank": 5},
    {"rank": 40, "hadamard": 64, "column_scale": True},
]
HALF_DTYPES = [torch.float16, torch.bfloat16] if GPU else [torch.float16]  # the interpreter misrounds bfloat16
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
SHAPE = 45, 608


@pytest.fixture
def gpu(device, triton_kernels):
    return GpuInfo.of(device) if GPU else GpuInfo(2, (9, 0))


@pytest.fixture
def kernels(device, gpu):
    from qconvert.kernels.matmul.triton_ops import TritonMatmul

    return lambda qspec: TritonMatmul(qspec, device, gpu, ExpertStrides())


def worst_error(y, expected):
    """The largest relative error of any output row or column, so that a bad tile edge is not averaged away."""
    error, expected = y.double() - expected, expected.double()
    errors = [error.norm(dim=axis) / (expected.norm(dim=axis) + 1e-30) for axis in (0, 1) if error.shape[axis] >= 16]
    return torch.cat(errors).max().item() if errors else (error.norm() / expected.norm()).item()


def make_inputs(matrix, tokens, dtype):
    x, bias = (
        torch.randn(*size, device=matrix.device).to(dtype) for size in ((tokens, matrix.shape[1]), [len(matrix)])
    )
    return x, bias, x.double() @ matrix.T + bias.double()


@pytest.mark.parametrize("scheme", [*FUSED_SCHEMES, *ODD_WIDTH_SCHEMES, "dynamic8"])
def test_gemv(scheme, kernels, device):
    qspec, parts, matrix = quantized(scheme, SHAPE, device)
    x, bias, expected = make_inputs(matrix, 2, torch.float32)
    assert worst_error(kernels(qspec).gemv(x, 2, parts, bias, None), expected) < 1e-5


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("scheme", FUSED_SCHEMES)
def test_gemm(scheme, dtype, kernels, device):
    qspec, parts, matrix = quantized(scheme, SHAPE, device)
    x, bias, expected = make_inputs(matrix, 19, dtype)
    assert worst_error(kernels(qspec).gemm(x, 19, parts, bias), expected) < TOLERANCES[dtype]


@needs_gpu
@pytest.mark.parametrize("capability", [None, (8, 0)], ids=["native", "ampere"])
@pytest.mark.parametrize(
    ("scheme", "extras"),
    [*((name, {}) for name in FUSED_SCHEMES[:8] + ODD_WIDTH_SCHEMES), *(("int3", extras) for extras in EXTRAS)],
    ids=str,
)
def test_pipelined_gemm(scheme, extras, capability, gpu, device):
    """Gluon has no interpreter. Ampere's instructions also run on later GPUs."""
    from qconvert.kernels.matmul.triton_ops import TritonMatmul

    qspec, parts, matrix = quantized(scheme, SHAPE, device, **extras)
    kernels = TritonMatmul(qspec, device, GpuInfo(gpu.sm_count, capability or gpu.capability), ExpertStrides())
    for tokens, dtype in ((19, torch.float16), (100, torch.bfloat16), (300, torch.bfloat16)):
        x, bias, expected = make_inputs(matrix, tokens, dtype)
        assert worst_error(kernels.pipelined_gemm(x, tokens, parts, bias), expected) < TOLERANCES[dtype]


@pytest.mark.parametrize("extras", EXTRAS, ids=str)
def test_column_scales_rotation_and_the_low_rank_branch(extras, kernels, device):
    qspec, parts, matrix = quantized("nf4", SHAPE, device, **extras)
    x, bias, expected = make_inputs(matrix, 1, torch.float32)
    assert worst_error(kernels(qspec).gemv(x, 1, parts, bias, None), expected) < 1e-5
    for tokens in (3, 27) if qspec.rank else (3,):
        x, bias, expected = make_inputs(matrix, tokens, torch.float16)
        assert worst_error(kernels(qspec).gemm(x, tokens, parts, bias), expected) < 1e-3


@pytest.mark.parametrize(
    ("scheme", "extras"),
    [
        *((name, {}) for name in ("int4", "fp8-block", "int3", "fp6-e3m3", "fp5-e2m2")),
        *(("nf4", extras) for extras in EXTRAS if extras.get("hadamard") != 256),
    ],
    ids=str,
)
def test_fused_dequantize(scheme, extras, kernels, device):
    qspec, parts, matrix = quantized(scheme, (41, 352), device, **extras)
    assert worst_error(kernels(qspec).dequantize(parts, torch.float32), matrix) < (1e-5 if extras else 1e-12)


@pytest.mark.parametrize("shape", [(3, 32), (9, 8224)])
def test_smallest_and_very_large_input_dimension(shape, kernels, device):
    qspec, parts, matrix = quantized("int4", shape, device, hadamard=64, column_scale=True)
    x, _, _ = make_inputs(matrix, 4, torch.float16)
    for y in (kernels(qspec).gemv(x, 4, parts, None, None), kernels(qspec).gemm(x, 4, parts, None)):
        assert worst_error(y, x.double() @ matrix.T) < 1e-3


@pytest.mark.parametrize("scheme", ["nf4", "int3", "fp5-e2m3", "int4:24", "int8:column", "dynamic8"])
@pytest.mark.parametrize(("columns", "tokens"), [(96, 1), (96, 520), (75, 5)])
@pytest.mark.parametrize("with_triton", [True, False])
def test_every_scheme_and_shape_is_supported(scheme, columns, tokens, with_triton, gpu, device):
    extras = {"column_scale": True, "hadamard": 64} if GPU or tokens < 9 else {}
    qspec, parts, matrix = quantized(scheme, (37, columns), device, rank=3, **extras)
    x, bias, expected = make_inputs(matrix, tokens, torch.float32)
    matmul = Matmul(qspec, device, gpu if with_triton else None)
    matmul._gemv_tokens = 1
    assert worst_error(matmul.linear(x, parts, bias), expected) < 1e-5


ACTIVATION_CASES = [
    ("int8-row", "int8", 5, {}),
    ("int8-global", "int8", 70, {"column_scale": True, "hadamard": 64, "rank": 4}),
    ("nf4", "int8", REQUANTIZE_ABOVE + 1, {}),
    ("int3", "int8", REQUANTIZE_ABOVE + 1, {"column_scale": True}),
    ("fp8", "fp8", 5, {}),
    ("int4", "fp8", REQUANTIZE_ABOVE + 1, {}),
]


@pytest.mark.parametrize(("scheme", "kind", "tokens", "extras"), ACTIVATION_CASES, ids=str)
def test_8bit_activations_match_the_reference(scheme, kind, tokens, extras, gpu, device):
    if kind == "fp8" and not gpu.has_fp8:
        pytest.skip("this GPU has no fp8")
    qspec, parts, matrix = quantized(scheme, (45, 224), device, activations=kind, **extras)
    x, bias, exact = make_inputs(matrix, tokens, torch.float32)
    ours, reference = (Matmul(qspec, device, info).linear(x, parts, bias) for info in (gpu, None))
    rounding_error = (reference - exact).norm()
    assert 1e-3 < rounding_error / exact.norm() < (0.02 if kind == "int8" else 0.04)
    if GPU or kind == "int8":
        assert (ours - reference).norm() < 0.15 * rounding_error  # a few ties round differently
    else:  # the interpreter misrounds fp8
        assert (ours - exact).norm() < 5 * rounding_error


def test_a_token_of_zeros_stays_zero_and_a_nan_stays_a_nan(gpu, device):
    qspec, parts, _ = quantized("int8-row", (20, 64), device, activations="int8")
    x = torch.randn(3, 64, device=device)
    x[0], x[1, 5] = 0, torch.nan
    for info in (gpu, None):
        y = Matmul(qspec, device, info).linear(x, parts, None)
        assert not y[0].any() and y[1].isnan().all() and y[2].isfinite().all()


def test_activations_stay_unquantized_for_small_batches_and_gpus_without_fp8(gpu, device):
    for scheme, info in (("nf4", gpu), ("fp8", GpuInfo(gpu.sm_count, (8, 0)))):
        qspec, parts, matrix = quantized(scheme, (20, 64), device, activations="fp8")
        x, bias, expected = make_inputs(matrix, 3, torch.float32)
        assert worst_error(Matmul(qspec, device, info).linear(x, parts, bias), expected) < 1e-5


@pytest.mark.parametrize(("scheme", "with_triton"), [("nf4", True), ("int4", True), ("int3", True), ("nf4", False)])
def test_each_token_is_routed_to_its_expert(scheme, with_triton, gpu, device):
    extras = {"column_scale": True, "hadamard": 32, "rank": 2}
    qspecs, all_parts, matrices = zip(*(quantized(scheme, (20, 96), device, **extras) for _ in range(3)), strict=True)
    expert = torch.tensor([2, 0, 3, 2, -1, 1], device=device)
    weights = torch.stack([*matrices, matrices[0] * 0])[expert]
    matmul = Matmul(qspecs[0], device, gpu if with_triton else None)
    for backward, formula in ((False, "tk,tnk->tn"), (True, "tn,tnk->tk")):
        x = torch.randn(6, 20 if backward else 96, device=device)
        y = matmul.routed(x, expert, stacked(all_parts), backward)
        torch.testing.assert_close(y.double(), torch.einsum(formula, x.double(), weights), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("scheme", "extras"), [("nf4", EXTRAS[2]), ("int3", {}), ("fp8-block", {})], ids=str)
def test_many_tokens_take_one_grouped_gemm(scheme, extras, dtype, gpu, device, monkeypatch):
    qspecs, all_parts, matrices = zip(*(quantized(scheme, (70, 160), device, **extras) for _ in range(4)), strict=True)
    expert = torch.tensor([2] * 37 + [0, 4, -1, 3, 0], device=device)[torch.randperm(42)]
    x, matmul = torch.randn(42, 160, device=device).to(dtype), Matmul(qspecs[0], device, gpu)
    monkeypatch.delattr(Matmul, "linear")
    y, routed = matmul.routed(x, expert, stacked(all_parts), False), (expert >= 0) & (expert < 4)
    expected = torch.einsum("tk,tnk->tn", x[routed].double(), torch.stack(matrices)[expert[routed]])
    assert worst_error(y[routed], expected) < TOLERANCES[dtype] and not y[~routed].any()


@pytest.mark.parametrize("scheme", ["nf4", "int3", "nvfp4", "int8-global", "nf4:5x7", "int4:column"])
def test_embedding_lookup(scheme, device):
    qspec, parts, matrix = quantized(scheme, (23, 75), device, column_scale=True, hadamard=16, rank=2)
    index = torch.tensor([[22, 0, 7], [7, 11, 4]], device=device)
    torch.testing.assert_close(Operators(qspec).rows(index, parts, torch.float32), matrix[index].float())
    assert Operators(qspec).rows(index[:0], parts, torch.float32).shape == (0, 3, 75)


def test_gradients_and_opcheck(device):
    qspec, parts, matrix = quantized("nf4", (24, 96), device, column_scale=True, hadamard=64, rank=2)
    x, bias = (torch.randn(*size, device=device, requires_grad=True) for size in ((2, 3, 96), (24,)))
    grad_output = torch.randn(2, 3, 24, device=device)
    operators = Operators(qspec)
    ours, expected = (
        torch.autograd.grad(y, (x, bias), grad_output)
        for y in (operators.linear(x, parts, bias), x @ matrix.float().T + bias)
    )
    torch.testing.assert_close(ours, expected)
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(torch.ops.qconvert.linear, (x, bias, False, operators._text, *parts), test_utils=checks)


def test_wrong_input_shape_or_dtype_raises(device):
    qspec, parts, _ = quantized("nf4", (24, 96), device)
    with pytest.raises(RuntimeError, match=r"takes 96 features.*\(4, 48\)"):
        Operators(qspec).linear(torch.zeros(4, 48, device=device), parts, None)
    with pytest.raises(RuntimeError, match="takes floats"):
        Operators(qspec).linear(torch.zeros(4, 96, device=device, dtype=torch.int64), parts, None)


@needs_gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("shape", [(10001, 2080), (1024, 4096), (4096, 14336)])
@pytest.mark.parametrize(
    ("scheme", "extras"),
    [("int4:128", {}), ("nf4", EXTRAS[0]), ("nvfp4", EXTRAS[-1]), ("int8-row", {}), ("int3", EXTRAS[0]), ("int7", {})],
    ids=str,
)
def test_every_tile_size_is_accurate_and_deterministic_on_large_weights(scheme, extras, shape, dtype, device):
    qspec, parts, matrix = quantized(scheme, shape, device, **extras)
    for tokens in (1, 7, 16, 31, 64, 100, 250, 300, 600, 1100):
        x, bias, expected = make_inputs(matrix, tokens, dtype)
        first, *again = (Operators(qspec).linear(x, parts, bias) for _ in range(5))
        assert worst_error(first, expected) < TOLERANCES[dtype] * 1.5, tokens
        assert all(torch.equal(first, other) for other in again), tokens


@needs_gpu
@pytest.mark.parametrize("shape", [(9001, 2075), (4096, 14336)])
@pytest.mark.parametrize(("scheme", "kind"), [("int8-row", "int8"), ("fp8", "fp8"), ("nf4", "int8"), ("int4", "fp8")])
def test_8bit_gemm_on_large_weights(scheme, kind, shape, device):
    qspec, parts, matrix = quantized(scheme, shape, device, activations=kind, hadamard=64, rank=32)
    for tokens in (2, 40, 300, 2500):
        x, bias, _ = make_inputs(matrix, tokens, torch.float16)
        reference = Matmul(qspec, device, None).linear(x.float(), parts, bias)
        assert worst_error(Operators(qspec).linear(x, parts, bias), reference) < 4e-3, tokens


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 16, 128, 600])
def test_programmatic_dependent_launch_waits_for_the_input(tokens, device):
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
def test_unaligned_inputs_get_a_separately_compiled_kernel(device):
    qspec, parts, matrix = quantized("nf4", (4096, 4096), device)
    for tokens in (1, 16):
        x, bias, expected = make_inputs(matrix, tokens, torch.float16)
        shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
        operators = Operators(qspec)
        for view in (x, shifted, x, shifted):
            assert worst_error(operators.linear(view, parts, bias), expected) < 1e-3


@pytest.fixture
def launches(monkeypatch, triton_kernels):
    """Replace compiled kernels with a mock that records the arguments of each launch."""
    from qconvert.kernels.matmul import launcher

    seen = []
    kernel = SimpleNamespace(run=lambda *arguments: seen.append(arguments), function=1, packed_metadata=2)
    active = SimpleNamespace(get_current_stream=lambda device: 3, get_current_device=lambda: 0)
    monkeypatch.setattr(launcher, "dispatch", lambda *arguments, **constants: kernel)
    monkeypatch.setattr(launcher, "driver", SimpleNamespace(active=active))
    return seen


def addresses(value):
    if type(value) is tuple or isinstance(value, Parts):
        return [addresses(item) for item in value]
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def test_cached_launch_passes_the_same_arguments_as_a_regular_launch(launches, gpu, device):
    qspec, parts, _ = quantized("nf4", SHAPE, device, column_scale=True)
    matmul, bias = Matmul(qspec, device, gpu), torch.zeros(SHAPE[0], device=device)
    first, x = torch.zeros(2, 3, 1, SHAPE[1], device=device)
    cached_launch = matmul.cached_launch(first, parts, bias, matmul.linear(first, parts, bias))
    regular, cached = matmul.linear(x, parts, bias), cached_launch(x)
    assert (cached.shape, cached.dtype) == (regular.shape, regular.dtype)
    expected = [cached.data_ptr() if item == regular.data_ptr() else item for item in addresses(launches[0])]
    assert addresses(launches[1]) == expected


@pytest.mark.parametrize(
    ("scheme", "options", "tokens", "step"),
    [
        ("nf4", {"rank": 5}, 1, 1), ("nf4", {}, 2000, 1), ("nf4", {}, 1, 2), ("int4:24", {}, 1, 1),
        ("int8-row", {"activations": "int8"}, 2, 1),
    ],
)  # fmt: skip
def test_only_single_launches_without_copies_are_cached(scheme, options, tokens, step, launches, gpu, device):
    qspec, parts, _ = quantized(scheme, SHAPE, device, **options)
    matmul, x = Matmul(qspec, device, gpu), torch.zeros(tokens, step * SHAPE[1], device=device)[:, ::step]
    matmul.linear(x[:1].contiguous(), parts, None)
    assert matmul.cached_launch(x, parts, None, matmul.linear(x, parts, None)) is None


@needs_gpu
def test_cached_launches_track_changes_of_weight_bias_input_and_stream(device):
    qspec, parts, _ = quantized("nf4", SHAPE, device, column_scale=True)
    operators, side_stream = Operators(qspec), torch.cuda.Stream()
    others = parts._replace(column_scale=parts.column_scale * 2), parts._replace(codes=parts.codes.flip(0))
    wide = torch.randn(2 * SHAPE[0], device=device)
    for stream in (torch.cuda.current_stream(), side_stream, side_stream):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for weight in (parts, *others):
                for bias in (None, wide[: SHAPE[0]], wide[::2], wide.view(torch.float16)[: SHAPE[0]].fill_(1)):
                    buffer = torch.randn(2, 2 * SHAPE[1], device=device)
                    for x in (
                        buffer[0, : SHAPE[1]],
                        buffer[0, ::2],
                        buffer.view(2, 2, -1),
                        buffer[1, : SHAPE[1]].half(),
                    ):
                        assert torch.equal(operators.linear(x, weight, bias), Operators(qspec).linear(x, weight, bias))
    assert operators._repeats
