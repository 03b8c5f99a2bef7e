"""The trellis kernels against the reference: Triton on a GPU or under its interpreter, and Numba on the CPU."""

import itertools

import pytest
import torch

from qconvert.kernels.matmul.tiles import GpuInfo
from qconvert.kernels.quantize import reference as torch_kernels
from qconvert.kernels.trellis import numba_ops, reference
from qconvert.nn.matmul import Matmul
from qconvert.schemes.grids import TRELLIS_GAINS, TrellisGrid
from tests.kernels.test_matmul import GPU, HALF_DTYPES, TOLERANCES, make_inputs, worst_error
from tests.support.optional import require
from tests.support.weights import random_trellis, stacked

GRIDS = [TrellisGrid(bits) for bits in (2, 3, 4)]
grids = pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: f"{grid.bits} bits")


@pytest.fixture(params=["numba", "triton"])
def backend(request, device):
    """The kernels, their device, and whether they are fast enough for more than a few runs."""
    require(request.param)
    if request.param == "numba":
        return numba_ops, torch.device("cpu"), True
    from qconvert.kernels.trellis import triton_ops

    return triton_ops, device, GPU


def decoded(codes, grid):
    """The matrix [columns, rows] that the result of `encode` stands for, by way of its stored bytes."""
    packed = reference.pack(codes.T, grid, torch_kernels)
    return reference.dequantize(packed, len(codes), grid, torch.ones(codes.shape[1], 1), torch.float32).T


@pytest.mark.parametrize(("bits", "scalar_mse"), [(2, 0.1175), (3, 0.0345), (4, 0.0095)])
def test_gaussian_values_lose_far_less_than_with_the_best_scalar_quantizer(bits, scalar_mse):
    values, grid = torch.randn(100, 64) * 148, TrellisGrid(bits)
    codes = numba_ops.encode(values, torch.ones(64, dtype=torch.int32), grid)
    mse = (decoded(codes, grid) - values).square().mean() / 148**2
    assert 0.95 * 4**-bits < mse < 0.66 * scalar_mse  # no code can beat 4 ** -bits


@grids
def test_no_change_to_one_code_improves_a_run(grid):
    values, weights = torch.randn(1, 64).clamp(-2, 2) * 148, torch.randint(1, 9, (64,), dtype=torch.int32)
    codes = reference.encode(values, weights, grid)
    changes = list(itertools.product(range(7, 64), range(1, 2**grid.bits)))  # the first few fix the starting state
    changed = codes.repeat(len(changes), 1)
    for run, (row, flipped) in zip(changed, changes, strict=True):
        run[row] ^= flipped
    gain = TRELLIS_GAINS[codes[0, 0] >> 4]
    best, others = (
        ((decoded(c, grid) / gain - (values / gain).round()) * weights).square().sum(1) for c in (codes, changed)
    )
    assert best <= others.min()


@grids
def test_encode_equals_the_reference(grid, backend):
    kernels, device, fast = backend
    values = torch.randn(*(5, 128) if fast else (1, 64)) * 148
    values[1:] *= torch.tensor([0, 0.3, 4, 1e4])[: len(values) - 1, None]
    weights = torch.randint(9, values.shape[1:], dtype=torch.int32)
    codes = kernels.encode(values.to(device), weights.to(device), grid)
    assert torch.equal(codes.cpu(), reference.encode(values, weights, grid))


def test_feedback_equals_the_reference(backend):
    kernels, device, fast = backend
    experts, columns, rows = (2, 35, 128) if GPU else (2, 3, 128) if fast else (1, 2, 64)
    # All of these have so few digits that sums are exact in any order.
    original, current = ((torch.randn(experts, columns, rows) * 148).round() for _ in range(2))
    upper = torch.randint(-2, 3, (experts, columns, columns)).triu(1) / 16
    weights = torch.randint(9, (experts, rows), dtype=torch.int32)
    inputs = original, current, upper, weights
    results = kernels.encode_with_feedback(*(each.to(device) for each in inputs), GRIDS[1])
    for result, expected in zip(results, reference.encode_with_feedback(*inputs, GRIDS[1]), strict=True):
        assert torch.equal(result.cpu(), expected)


@grids
@pytest.mark.parametrize("shape", [(70, 2048), (3, 531)], ids=str)
def test_dequantize_equals_the_reference(grid, shape, backend):
    kernels, device, fast = backend
    shape = shape if fast else (shape[0], min(shape[1], 512 + shape[1] % 512))
    _, parts, expected = random_trellis(grid.bits, shape, device)
    codes = parts.codes.view(-1, grid.band_bytes(shape[1]))
    assert torch.equal(kernels.dequantize(codes, shape[1], grid, parts.scale.float(), torch.float32), expected.float())


EXTRAS = {"column_scale": True, "hadamard": 64, "rank": 5}


@pytest.mark.parametrize(
    ("bits", "shape", "extras"), [(2, (70, 256), {}), (3, (29, 203), EXTRAS), (4, (16, 656), {"hadamard": 64})], ids=str
)
def test_triton_matmuls(bits, shape, extras, device, triton_kernels):
    qspec, parts, matrix = random_trellis(bits, shape, device, **extras)
    matmul = Matmul(qspec, device, GpuInfo.of(device) if GPU else GpuInfo(2, (9, 0)))
    matmul._gemv_tokens, matmul._numba = 2, None
    cases = [(2, torch.float32), *itertools.product((1, 19, 100, 200, 300) if GPU else (19,), HALF_DTYPES)]
    for tokens, dtype in cases:
        x, bias, expected = make_inputs(matrix, tokens, dtype)
        assert worst_error(matmul.linear(x, parts, bias), expected) < 1.5 * TOLERANCES[dtype]


@pytest.mark.parametrize(("tokens", "dtype", "rank"), [(3, torch.float32, 5), (200 if GPU else 6, torch.float16, 0)])
def test_routed_experts(tokens, dtype, rank, device, triton_kernels):
    """The index 2 means no expert."""
    extras = EXTRAS | {"rank": rank}
    qspecs, parts, matrices = zip(*(random_trellis(3, (20, 96), device, **extras) for _ in range(2)), strict=True)
    matmul = Matmul(qspecs[0], device, GpuInfo.of(device) if GPU else GpuInfo(2, (9, 0)))
    x, expert = torch.randn(tokens, 96, device=device).to(dtype), torch.arange(1, tokens + 1, device=device) % 3
    expected = (torch.stack([*matrices, 0 * matrices[0]])[expert] @ x.double()[..., None])[..., 0]
    assert worst_error(matmul.routed(x, expert, stacked(parts), False), expected) < 2 * TOLERANCES[dtype]


@grids
def test_the_cpu_matmul_and_row_lookup(grid):
    qspec, parts, matrix = random_trellis(grid.bits, (70, 336), "cpu", **EXTRAS)
    matmul = Matmul(qspec, torch.device("cpu"), None)
    assert matmul._numba
    for tokens in (1, 5, 200):
        x, bias, expected = make_inputs(matrix, tokens, torch.float32)
        assert worst_error(matmul.linear(x, parts, bias), expected) < 1e-5
    index = torch.tensor([[69, 0], [63, 63]])
    assert torch.allclose(matmul.rows(index, parts, torch.float32).double(), matrix[index], atol=1e-5)
