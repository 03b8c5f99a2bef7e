"""The methods on schemes with real-valued offsets and with super-blocks."""

from dataclasses import replace

import pytest
import torch

from qconvert.errors import QConvertError
from qconvert.kernels.quantize import kernels_for
from qconvert.methods.activation_stats import ActivationStats, output_error
from qconvert.methods.gptq import Decomposition, round_with_feedback, search_with_feedback
from qconvert.methods.options import MethodOptions
from qconvert.methods.quantize_matrix import quantize_matrix
from qconvert.methods.rounding import round_with_search
from qconvert.schemes.gguf import GGUF_TYPES
from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import QuantSpec, Scheme
from qconvert.weights.measure import measure
from tests.support.checkpoints import relative_error

SCHEMES = GGUF_TYPES | {
    f"affine{bits}": Scheme(IntGrid(bits, signed=False), (1, group), dtype, offset=dtype)
    for bits, group, dtype in [(2, 32, "F32"), (3, 128, "F16"), (4, 64, "BF16"), (8, 64, "BF16")]
}
ONE_OF_EACH_KIND = ["Q2_K", "Q3_K", "IQ4_XS", "affine4"]


def decoded(matrix, name, method="search", **options):
    kernels, qspec = kernels_for(matrix.device), QuantSpec(SCHEMES[name], tuple(matrix.shape))
    return quantize_matrix(matrix, qspec, method, kernels, MethodOptions(**options)).decode(kernels)


def measured(matrix, name, method):
    kernels = kernels_for(matrix.device)
    weight = quantize_matrix(matrix, QuantSpec(SCHEMES[name], tuple(matrix.shape)), method, kernels)
    return measure(matrix, weight.decode(kernels), weight, None, "nearest", kernels)


def stats_of(x, rows):
    return ActivationStats(slice(0, rows), len(x), x.T @ x / len(x), x.abs().mean(dim=0))


def awkward_rows(device):
    noise = torch.randn(512, device=device)
    spike = noise.clone().index_fill_(0, torch.tensor(7, device=device), 300)
    uneven = noise * torch.logspace(-3, 0, 32, device=device).repeat_interleave(16)
    return [noise * 0, noise * 0 + 0.3, noise * 0 - 0.3, noise.abs() + 2, -noise.abs() - 2, 1 + noise * 1e-4, spike,
            uneven, noise * 1e-4, noise * 1e3]  # fmt: skip


@pytest.mark.parametrize("method", ["rtn", "search"])
@pytest.mark.parametrize("name", SCHEMES)
def test_awkward_rows_are_rounded_within_the_bound(name, method, device):
    rows = awkward_rows(device)
    for index, row in enumerate(rows):
        assert measured(row[None], name, method).acceptable, index
    assert not decoded(torch.stack(rows), name, method)[0].any()


@pytest.mark.parametrize("size", [1e-10, 1e12])
@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q4_K", "Q6_K"])
def test_weights_beyond_the_range_of_f16_scales_are_not_accepted(name, size, device):
    assert not measured(torch.randn(2, 256, device=device) * size, name, "search").rounded_correctly


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "affine4"])
def test_the_bound_notices_a_lost_offset_or_wrong_scales(name, device):
    kernels, matrix = kernels_for(device), torch.randn(8, 256, device=device)
    weight = quantize_matrix(matrix, QuantSpec(SCHEMES[name], (8, 256)), "search", kernels)
    wrong = replace(weight, offset=None).decode(kernels) if weight.offset is not None else weight.decode(kernels) * 1.1
    assert not measure(matrix, wrong, weight, None, "nearest", kernels).rounded_correctly


@pytest.mark.parametrize("name", [name for name in SCHEMES if name not in ("Q8_0", "MXFP4", "affine8")])
def test_search_beats_rtn(name, device):
    matrix = torch.randn(16, 512, device=device)
    searched = decoded(matrix, name, importance=torch.ones(512))
    assert relative_error(searched, matrix) < 0.97 * relative_error(decoded(matrix, name, "rtn"), matrix)


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_chunks_of_rows_give_the_same_result(name, device):
    matrix, importance = torch.randn(9, 512, device=device), torch.rand(512)
    chunks = [decoded(chunk, name, importance=importance) for chunk in matrix.split([1, 5, 3])]
    assert torch.equal(torch.cat(chunks), decoded(matrix, name, importance=importance))


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_each_expert_follows_its_own_importance(name, device):
    matrix, importance = torch.randn(8, 256, device=device).repeat(3, 1), torch.zeros(3, 256)
    importance[0, ::4] = importance[1, 1::4] = 1e-20  # the third expert saw no token
    first, second, third = (decoded(matrix, name, importance=importance) - matrix).chunk(3)
    assert first[:, ::4].norm() < 0.95 * third[:, ::4].norm()
    assert second[:, 1::4].norm() < 0.95 * third[:, 1::4].norm()
    assert third.norm() < min(first.norm(), second.norm())


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_gptq_lowers_the_output_error(name, device):
    matrix = torch.randn(16, 256, device=device)
    x = torch.randn(2048, 32, device=device) @ torch.randn(32, 256, device=device)
    stats = [stats_of(x + torch.randn_like(x), 16)]
    searched, solved = (decoded(matrix, name, method, stats=stats) for method in ("search", "gptq"))
    assert output_error(matrix, solved, stats) < 0.6 * output_error(matrix, searched, stats)


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_searching_during_gptq_compensates_every_error_and_leaves_other_rows_alone(name, device):
    kernels, scheme, matrix = kernels_for(device), SCHEMES[name], torch.randn(20, 256, device=device)
    x = torch.randn(1024, 256, device=device) @ (torch.eye(256) + torch.randn(256, 256) / 16).to(device)
    stats = replace(stats_of(x * torch.rand(256, device=device), 20), rows=slice(4, 20))
    plain = round_with_search(matrix, scheme, kernels)
    parts = [(stats.rows, Decomposition.of(stats, stats.damping_term(0.01), scheme.block[1]))]
    weight = search_with_feedback(matrix, plain, parts, kernels)
    assert torch.equal(weight.decode(kernels)[:4], plain.decode(kernels)[:4])
    # Plain GPTQ against the stored scales must arrive at the same codes, but for near ties.
    assert (round_with_feedback(matrix, weight, parts, kernels) == weight.codes).all(dim=1).sum() >= 19
    fixed = replace(plain, codes=round_with_feedback(matrix, plain, parts, kernels))
    errors = [output_error(matrix, each.decode(kernels), [stats]) for each in (weight, fixed)]
    assert errors[0] < 0.95 * errors[1]


def test_awq_protects_large_inputs_in_a_scheme_with_offsets(device):
    kernels, matrix, x = kernels_for(device), torch.randn(16, 256, device=device), torch.randn(512, 256, device=device)
    x[:, ::16] *= 30
    stats = [stats_of(x, 16)]
    qspec = QuantSpec(SCHEMES["Q4_K"], (16, 256), column_scale=True)
    scaled = quantize_matrix(matrix, qspec, "awq", kernels, MethodOptions(stats=stats)).decode(kernels)
    assert output_error(matrix, scaled, stats) < 0.6 * output_error(matrix, decoded(matrix, "Q4_K"), stats)


def test_an_embedding_is_damped_by_the_median():
    stats = stats_of(torch.tensor([1.0, 2.0, 1000.0]).diag() * 3**0.5, 1)
    assert MethodOptions(embedding=True).damping_term(stats) == pytest.approx(4)
    assert MethodOptions(embedding=True, damping=0.1).damping_term(stats) > 1000
    assert MethodOptions(embedding=True).damping_term(stats_of(torch.tensor([[0.0, 0.0, 1.0]]), 1)) > 0


def test_an_offset_that_cannot_be_fitted_is_refused():
    scheme = replace(SCHEMES["affine4"], offset="E8M0")
    with pytest.raises(QConvertError, match="F16, BF16 or F32"):
        quantize_matrix(torch.ones(1, 64), QuantSpec(scheme, (1, 64)), "rtn", kernels_for(torch.device("cpu")))
