import pytest
import torch

from qconvert.kernels.hadamard import rotate
from qconvert.kernels.quantize import kernels_for, reference
from qconvert.methods.balance import column_scales
from qconvert.methods.low_rank import low_rank_factors
from qconvert.methods.options import MethodOptions
from qconvert.methods.quantize_matrix import quantize_matrix
from qconvert.methods.rounding import round_with_search
from qconvert.reports.catalogue import TYPICAL_ERRORS, WIDTH
from qconvert.schemes.gguf import GGUF_TYPES
from qconvert.schemes.mlx import AFFINE_SCHEMES
from qconvert.schemes.presets import PRESETS, parse_scheme
from qconvert.schemes.scheme import QuantSpec
from tests.support.checkpoints import relative_error


def decoded(matrix, scheme, method="search", seed=None, **extras):
    kernels, qspec = kernels_for(matrix.device), QuantSpec(parse_scheme(scheme), tuple(matrix.shape), **extras)
    return quantize_matrix(matrix, qspec, method, kernels, MethodOptions(seed)).decode(kernels)


def error(matrix, scheme, method="search", **extras):
    return relative_error(decoded(matrix, scheme, method, **extras), matrix)


@pytest.mark.parametrize("scheme", PRESETS)
def test_search_beats_rtn_and_matches_the_listed_error(scheme):
    matrix = torch.randn(64, 512) if PRESETS[scheme].is_trellis else torch.randn(128, WIDTH)
    searched = error(matrix, scheme)
    assert searched < error(matrix, scheme, "rtn") * 1.005
    assert searched == pytest.approx(TYPICAL_ERRORS[scheme], rel=0.06)


@pytest.mark.parametrize("scheme", [*AFFINE_SCHEMES.values(), *GGUF_TYPES.values()], ids=lambda scheme: scheme.name)
def test_the_schemes_of_mlx_and_gguf_match_the_listed_error(scheme):
    matrix = torch.randn(8, WIDTH)
    weight = quantize_matrix(matrix, QuantSpec(scheme, (8, WIDTH)), "search", reference)
    assert relative_error(weight.decode(reference), matrix) == pytest.approx(TYPICAL_ERRORS[scheme.name], rel=0.06)


def test_search_uses_both_signs_on_an_asymmetric_grid():
    weight = quantize_matrix(torch.randn(64, 512), QuantSpec(PRESETS["nf4"], (64, 512)), "search", reference)
    assert 0.3 < (weight.scales(reference) < 0).float().mean() < 0.7


def test_balance_recovers_column_magnitudes_regardless_of_row_magnitudes(device):
    sizes = torch.logspace(-0.6, 0.6, 256, device=device)
    matrix = torch.randn(2048, 256, device=device) * sizes * torch.logspace(-6, 6, 2048, device=device)[:, None]
    expected = sizes / sizes.clamp(1, 1.5)
    torch.testing.assert_close(column_scales(matrix, kernels_for(device)), expected, rtol=0.1, atol=0)


def test_balance_leaves_a_dead_column_alone_and_survives_a_constant_one():
    matrix = torch.randn(64, 128)
    matrix[:, 0], matrix[:, 1] = 0, 1
    scales = column_scales(matrix, reference)
    assert scales[0] == 1
    assert ((scales > 0.5) & (scales < 2)).all()


def test_balance_helps_where_small_columns_meet_large_inputs(device):
    sizes = torch.randn(512, device=device).exp()
    matrix, inputs = torch.randn(256, 512, device=device) * sizes, torch.randn(512, 64, device=device) / sizes[:, None]
    plain, balanced = (decoded(matrix, "nf4", column_scale=on) @ inputs for on in (False, True))
    assert relative_error(balanced, matrix @ inputs) < 0.3 * relative_error(plain, matrix @ inputs)


def with_massive_channel(typical, device):
    """Column 0 is like one that reads a massive activation: small in most rows, and huge in a few."""
    matrix = torch.randn(2048, 256, device=device)
    matrix[:, 0] *= typical
    matrix[::32, 0] = 8
    return matrix


@pytest.mark.parametrize("method", ["search", "rtn"])
@pytest.mark.parametrize("scheme", ["nf4", "int4"])
def test_balance_protects_a_small_column_whose_outliers_make_it_look_ordinary(scheme, method, device):
    matrix = with_massive_channel(0.4, device)
    plain, balanced = (decoded(matrix, scheme, method, column_scale=on) - matrix for on in (False, True))
    assert balanced[:, 0].norm() < 0.65 * plain[:, 0].norm()
    assert balanced.norm() < 1.2 * plain.norm()


def test_balance_limits_how_far_it_inflates_outliers(device):
    assert 0.3 < column_scales(with_massive_channel(0.01, device), kernels_for(device))[0] < 0.4


@pytest.mark.parametrize("width", [1, 7, 64, 131, 203, 576])
def test_the_rotation_is_orthogonal_and_its_own_inverse(width):
    rotation = rotate(torch.eye(width), 64)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(width))
    torch.testing.assert_close(rotation, rotation.T)
    assert rotation[0].count_nonzero() == min(64, 1 << (width.bit_length() - 1))


def test_rotation_helps_with_heavy_tails(device):
    matrix = torch.randn(64, 331, device=device) ** 3
    assert error(matrix, "int4", hadamard=64) < 0.8 * error(matrix, "int4")


@pytest.mark.parametrize("decay", [0.0, 0.5, 2.0])
@pytest.mark.parametrize("shape", [(300, 200), (40, 500)])
def test_low_rank_factors_come_close_to_the_exact_svd(decay, shape, device):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    values = torch.arange(1, len(v) + 1) ** -float(decay)
    matrix = ((u * values) @ v).to(device)
    up, down = low_rank_factors(matrix, 8)
    assert (matrix - up.float() @ down.float()).norm() < 1.03 * values[8:].norm()
    assert all(torch.equal(a, b) for a, b in zip(low_rank_factors(matrix, 8), (up, down), strict=True))


def test_a_matrix_of_lower_rank_than_was_asked_for(device):
    matrix = torch.randn(50, 2, device=device) @ torch.randn(2, 70, device=device)
    up, down = low_rank_factors(matrix, 16)
    assert relative_error(up.float() @ down.float(), matrix) < 0.01


def test_alternating_beats_fitting_the_residual(device):
    strong = torch.randn(128, 4, device=device) @ torch.randn(4, 256, device=device)
    matrix = strong + torch.randn(128, 256, device=device)
    assert error(matrix, "int4", "rtn", rank=8) < error(matrix, "int4", "rtn")
    assert error(matrix, "int4", rank=8) < 0.55 * error(matrix, "int4", "rtn", rank=8)


@pytest.mark.parametrize("scheme", ["nf4", "int4-sym", "fp6-e3m2"])
def test_stochastic_rounding_is_seeded_and_unbiased(scheme):
    matrix = torch.randn(8, 64)
    draws = torch.stack([decoded(matrix, scheme, "rtn", seed) for seed in range(200)])
    assert torch.equal(draws[7], decoded(matrix, scheme, "rtn", 7))
    assert relative_error(draws.mean(dim=0), matrix) < 0.15 * error(matrix, scheme, "rtn")


def on_one_thread_and_three(compute):
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(compute())
    finally:
        torch.set_num_threads(before)
    return results


@pytest.mark.parametrize("rows", [1, 16])
def test_the_balance_of_a_very_wide_matrix_does_not_depend_on_the_number_of_threads(rows):
    matrices = torch.randn(6, rows, 53248)
    scales = on_one_thread_and_three(lambda: torch.stack([column_scales(matrix, reference) for matrix in matrices]))
    assert torch.equal(*scales)


def test_a_search_over_a_whole_tensor_does_not_depend_on_the_number_of_threads():
    matrices, scheme = torch.randn(12, 200, 999), parse_scheme("fp8:tensor")
    scales = set(
        on_one_thread_and_three(lambda: tuple(round_with_search(m, scheme, reference).scale.item() for m in matrices))
    )
    assert len(scales) == 1
