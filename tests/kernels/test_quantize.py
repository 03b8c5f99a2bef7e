"""The Triton quantization kernels against the torch reference."""

import pytest
import torch

from qconvert.kernels.quantize import reference
from qconvert.kernels.quantize.blocks import to_blocks
from qconvert.methods.rounding import round_to_nearest, round_with_search
from qconvert.schemes.grids import levels
from qconvert.schemes.presets import parse_scheme
from tests.support.checkpoints import relative_error

# Every path through the kernels: each bit width, grid type, scale format and block shape.
SCHEMES = [
    "nf4", "fp4", "int4", "int8-row", "int8-global", "int2", "int3-sym", "int5:24", "int7:column", "dynamic8", "fp8",
    "fp8-e5m2", "fp8-block", "mxfp4", "mxfp8", "nvfp4", "fp6-e3m2", "fp5-e2m3", "nf4:5x7",
]  # fmt: skip


def edge_case_matrix(rows, columns, dtype, device):
    weight = torch.randn(rows, columns) * torch.logspace(-3, 1, rows)[:, None]
    weight[1], weight[2, :70], weight[3] = 0, 0, weight[3].abs()
    return weight.to(dtype).to(device)


def fields(weight):
    scale = [weight.scale] if isinstance(weight.scale, torch.Tensor) else fields(weight.scale)
    return [weight.codes, *scale, *([] if weight.zero is None else [weight.zero])]


def assert_same_weight(ours, expected):
    for actual, wanted in zip(fields(ours), fields(expected), strict=True):
        assert torch.equal(actual.cpu(), wanted.cpu())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_rtn_and_dequantize_match_the_reference_exactly(scheme, triton_kernels, device):
    weight = edge_case_matrix(13, 331, torch.bfloat16, device)
    ours = round_to_nearest(weight, parse_scheme(scheme), triton_kernels)
    expected = round_to_nearest(weight.cpu(), parse_scheme(scheme), reference)
    assert_same_weight(ours, expected)
    assert torch.equal(ours.decode(triton_kernels).cpu(), expected.decode(reference))


@pytest.mark.parametrize("scheme", ["nf4", "int4", "int8-row"])
@pytest.mark.parametrize(("shape", "dtype"), [((5, 4160), torch.float16), ((131, 64), torch.float32)])
def test_matrices_of_several_tiles(scheme, shape, dtype, triton_kernels, device):
    weight = edge_case_matrix(*shape, dtype, device)
    ours = round_to_nearest(weight, parse_scheme(scheme), triton_kernels)
    expected = round_to_nearest(weight, parse_scheme(scheme), reference)
    assert_same_weight(ours, expected)
    # The interpreter rounds to bfloat16 in its own way.
    for target in (torch.float16, torch.bfloat16) if device.type == "cuda" else (torch.float16,):
        assert torch.equal(ours.decode(triton_kernels, target), expected.decode(reference, target))


def test_a_row_too_wide_for_registers(triton_kernels, device):
    weight, scheme = edge_case_matrix(4, 17000, torch.float32, device), parse_scheme("int8-row")
    assert_same_weight(round_to_nearest(weight, scheme, triton_kernels), round_to_nearest(weight, scheme, reference))


@pytest.mark.parametrize("scheme", ["nf4", "fp4", "dynamic8", "fp8", "fp8-e5m2", "fp3-e2m0", "int4-sym"])
def test_rounding_is_exact_on_both_sides_of_every_threshold(scheme, triton_kernels, device):
    scheme = parse_scheme(f"{scheme}:tensor")
    points = torch.tensor(levels(scheme.grid))
    mids = (points[1:] + points[:-1]) / 2
    near = [
        mids,
        mids.nextafter(mids + 1e9),
        mids.nextafter(mids - 1e9),
        points,
        points * 3,
    ]
    values, one = torch.cat(near)[None].to(device), torch.ones(1, 1, device=device)
    assert torch.equal(triton_kernels.encode(values, scheme, one, None), reference.encode(values, scheme, one, None))


@pytest.mark.parametrize("scheme", ["nf4", "int4", "fp8"])
def test_stochastic_rounding_draws_the_same_numbers(scheme, triton_kernels, device):
    weight, scheme = edge_case_matrix(13, 331, torch.bfloat16, device), parse_scheme(scheme)
    assert_same_weight(
        *(round_to_nearest(weight, scheme, kernels, 2**31 - 5) for kernels in (triton_kernels, reference))
    )


@pytest.mark.parametrize("scheme", ["nf4", "int4", "int3-sym", "int8-row", "int4:tensor", "nvfp4", "mxfp4", "fp5-e2m3"])
def test_scale_search_is_as_accurate_as_the_reference(scheme, triton_kernels, device):
    # The summation order differs, so a near tie may select a different candidate.
    weight, scheme = torch.randn(13, 331, device=device).bfloat16(), parse_scheme(scheme)
    weight[1] = 0
    ours, expected = (
        round_with_search(weight, scheme, kernels).decode(reference) for kernels in (triton_kernels, reference)
    )
    assert relative_error(ours, weight) == pytest.approx(relative_error(expected, weight), rel=3e-3)
    assert torch.isclose(ours, expected, rtol=1e-4).float().mean() > 0.8


@pytest.mark.parametrize("bits", range(2, 9))
def test_packing(bits, triton_kernels, device):
    codes = torch.randint(2**bits, (19, 523), dtype=torch.uint8, device=device)
    packed = triton_kernels.pack(codes, bits)
    assert torch.equal(packed, reference.pack(codes, bits))
    assert torch.equal(triton_kernels.unpack(packed, 523, bits), codes)


@pytest.mark.parametrize("block", ["64", "row", "tensor", "5x7"])
def test_ranges(block, triton_kernels, device):
    blocks = to_blocks(edge_case_matrix(13, 1100, torch.bfloat16, device), parse_scheme(f"int4:{block}"))
    for ours, expected in zip(triton_kernels.ranges(blocks), reference.ranges(blocks), strict=True):
        assert torch.equal(ours, expected)


def test_compare(triton_kernels, device):
    source = edge_case_matrix(13, 2100, torch.bfloat16, device) * 1e25
    decoded = source.float() * 1.01 + 1e20
    torch.testing.assert_close(
        triton_kernels.row_error_stats(source, decoded), reference.row_error_stats(source, decoded)
    )


@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
def test_column_energies(size, triton_kernels, device):
    weight = edge_case_matrix(2 * 67, 1100, torch.bfloat16, device) * size
    factors = torch.rand(2, 1100, device=device) + 0.1
    ours, expected = (kernels.column_energies(weight, factors, 4.0) for kernels in (triton_kernels, reference))
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("zero_columns", [slice(0), slice(5, None, 7), slice(None)])
def test_balance_factors(zero_columns, triton_kernels, device):
    factors, energies = ((torch.randn(2, 2100, device=device) * spread).exp() for spread in (1, 4))
    energies[:, zero_columns] = 0
    ours, expected = (kernels.balance_factors(factors, energies, 16.0) for kernels in (triton_kernels, reference))
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=0)
    assert (ours[:, zero_columns] == 1).all()


def test_decoding_saturates(triton_kernels, device):
    weight = torch.tensor([[65504.0, -65504.0] * 32], device=device)
    decoded = round_to_nearest(weight, parse_scheme("int4"), triton_kernels).decode(triton_kernels, torch.float16)
    assert decoded.abs().max() == 65504


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", [round_to_nearest, round_with_search])
def test_offsets_beyond_32_bits(method, triton_kernels, device):
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of free GPU memory")
    weight = torch.empty(2**19 + 8, 4096, dtype=torch.bfloat16, device=device).normal_()
    decoded = method(weight, parse_scheme("nf4"), triton_kernels).decode(triton_kernels, torch.bfloat16)
    tail_only = method(weight[-8:], parse_scheme("nf4"), triton_kernels).decode(triton_kernels, torch.bfloat16)
    assert torch.equal(decoded[-8:], tail_only)
