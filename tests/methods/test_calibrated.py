"""Calibrated methods, on one matrix at a time."""

from dataclasses import replace

import pytest
import torch

from qconvert.kernels.quantize import reference
from qconvert.methods.activation_stats import ActivationStats, output_error
from qconvert.methods.gptq import Decomposition, round_with_feedback
from qconvert.methods.options import MethodOptions
from qconvert.methods.quantize_matrix import quantize_matrix
from qconvert.methods.rounding import round_to_nearest
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import QuantSpec
from qconvert.weights.transform import InputTransform


def activations(tokens, columns):
    """Correlated, and much larger in a few columns. Every call draws from the same distribution."""
    fixed = torch.Generator().manual_seed(columns)
    mixing = torch.randn(columns, columns, generator=fixed) * torch.arange(1, columns + 1)[:, None] ** -0.8
    return torch.randn(tokens, columns) @ mixing * torch.randn(columns, generator=fixed).exp()


def inputs_of(x, rows, drift=None):
    return ActivationStats(slice(0, rows), len(x), x.T @ x / len(x), x.abs().mean(dim=0), drift)


def error_on(weight, matrix, x):
    return ((x @ (weight.decode(reference) - matrix).T).norm() / (x @ matrix.T).norm()).item()


def test_error_feedback_matches_the_gptq_paper():
    matrix, inputs = torch.randn(24, 200), inputs_of(activations(4000, 200), 24)
    plain = round_to_nearest(matrix, parse_scheme("int4-sym:row"), reference)
    decomposition = Decomposition.of(inputs, inputs.damping_term(0.01))
    codes = round_with_feedback(matrix, plain, [(slice(0, 24), decomposition)], reference)

    order, scale = decomposition.order, plain.scales(reference).double()
    hessian = (inputs.hessian + inputs.damping_term(0.01) * torch.eye(200)).double()[order][:, order]
    upper, running = torch.linalg.cholesky(hessian.inverse(), upper=True), matrix.double()[:, order]
    expected = torch.empty_like(running)
    for j in range(200):
        expected[:, order[j]] = rounded = (running[:, j] / scale[:, 0]).round().clamp(-8, 7) * scale[:, 0]
        running[:, j:] -= torch.outer((running[:, j] - rounded) / upper[j, j], upper[j, j:])
    same = (replace(plain, codes=codes).decode(reference) - expected).abs() < 1e-5
    assert same.all(dim=1).sum() >= 22  # a near tie changes the rest of its row
    torch.testing.assert_close(
        decomposition.solve(matrix)[:, order].double() @ hessian, matrix[:, order].double(), atol=1e-2, rtol=0
    )


def test_a_hessian_is_transformed_and_factored_alike_in_panels(monkeypatch):
    inputs, transform = inputs_of(activations(600, 96), 8), InputTransform(torch.rand(96) + 0.5, 64)
    matrix, damping = transform.apply_to_inputs(torch.eye(96)), inputs.damping_term(0.01)
    monkeypatch.setattr("qconvert.methods.activation_stats.PANEL", 40)
    transformed = inputs.transformed(transform)
    torch.testing.assert_close(transformed.hessian, matrix.T @ inputs.hessian @ matrix, atol=1e-4, rtol=1e-4)
    found = Decomposition.of(transformed, damping)
    expected = (transformed.hessian + damping * torch.eye(96))[found.order][:, found.order]
    torch.testing.assert_close(found.upper * found.roots**2 @ found.upper.T, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(found.upper, found.upper.triu())


def test_the_triton_gptq_kernel_solves_each_expert_as_it_does_alone(triton_kernels, device):
    original, upper = torch.randn(3, 10, 11, device=device), (torch.randn(3, 10, 10, device=device) / 4).triu()
    tensors = original, original + 0.01, upper, torch.rand_like(original) / 8 + 0.2, torch.full_like(original, 7.0)
    grid = parse_scheme("int4").grid
    together = triton_kernels.gptq_block(*tensors, grid)
    for expert in range(3):
        alone = triton_kernels.gptq_block(*(tensor[expert].clone() for tensor in tensors), grid)
        assert all(torch.equal(both[expert], one) for both, one in zip(together, alone, strict=True))
    assert torch.equal(together[0], reference.gptq_block(*tensors, grid)[0])


@pytest.mark.parametrize("scheme", ["nf4", "int3", "nvfp4"])
def test_the_triton_gptq_kernel_matches_the_reference(scheme, triton_kernels, device):
    matrix, x = torch.randn(11, 150, device=device), activations(600, 150).to(device)
    plain = round_to_nearest(matrix, parse_scheme(scheme), reference)
    inputs = inputs_of(x, 9)
    parts = [(slice(2, 11), Decomposition.of(inputs, inputs.damping_term(0.01)))]
    ours, expected = (round_with_feedback(matrix, plain, parts, kernels) for kernels in (triton_kernels, reference))
    assert torch.equal(ours[:2], plain.codes[:2])
    assert (expected != plain.codes).float().mean() > 0.1
    assert (ours == expected).all(dim=1).sum() >= 10


@pytest.mark.parametrize(
    "scheme", ["nf4", "int4", "int3-sym:32", "mxfp4", "nvfp4", "fp8-block", "int8-global", "fp5-e2m3"]
)
@pytest.mark.parametrize("extras", [{}, {"column_scale": True, "hadamard": 64}], ids=str)
def test_on_held_out_inputs_gptq_beats_weighted_search_which_beats_data_free(scheme, extras):
    matrix, seen, new = torch.randn(48, 160) * 0.05, activations(4000, 160), activations(1000, 160)
    qspec, inputs = QuantSpec(parse_scheme(scheme), (48, 160), **extras), [inputs_of(seen, 48)]
    data_free = error_on(quantize_matrix(matrix, qspec, "search", reference), matrix, new)
    weighted, gptq = (
        error_on(quantize_matrix(matrix, qspec, method, reference, MethodOptions(stats=inputs)), matrix, new)
        for method in ("search", "gptq")
    )
    assert gptq < 0.8 * weighted
    assert weighted < 1.02 * data_free


def test_awq_finds_the_columns_that_matter():
    matrix, seen, new = torch.randn(48, 128) * 0.05, activations(2000, 128), activations(1000, 128)
    qspec, inputs = QuantSpec(parse_scheme("int4"), (48, 128), column_scale=True), [inputs_of(seen, 48)]
    weight = quantize_matrix(matrix, qspec, "awq", reference, MethodOptions(stats=inputs))
    assert error_on(weight, matrix, new) < 0.7 * error_on(
        quantize_matrix(matrix, qspec, "search", reference), matrix, new
    )
    assert torch.corrcoef(torch.stack([weight.transform.column_scale.float(), seen.std(dim=0)]).log())[0, 1] < -0.9
    assert output_error(matrix, weight.decode(reference), inputs) == pytest.approx(
        error_on(weight, matrix, seen), rel=1e-3
    )


def test_weighted_low_rank_factors_are_near_the_closed_form():
    matrix, x = torch.randn(48, 128) * 0.05, activations(4000, 128)
    qspec, inputs = QuantSpec(parse_scheme("int3"), (48, 128), rank=8), [inputs_of(x, 48)]
    weight = quantize_matrix(matrix, qspec, "search", reference, MethodOptions(stats=inputs))
    missed = x @ (replace(weight, up=None, down=None).decode(reference) - matrix).T
    best = torch.linalg.svdvals(missed)[8:].norm() / (x @ matrix.T).norm()
    assert error_on(weight, matrix, x) < 1.03 * best


@pytest.mark.parametrize("extras", [{}, {"column_scale": True, "hadamard": 32}], ids=str)
def test_drift_correction_aims_at_the_originals_output(extras):
    matrix, true = torch.randn(48, 96) * 0.05, activations(4000, 96)
    matrix[5] = 0
    drifted = true * 0.9
    qspec = QuantSpec(parse_scheme("int8"), (48, 96), **extras)
    inputs = [inputs_of(drifted, 48, ((true - drifted) @ matrix.T + (torch.arange(48) == 5)).T @ drifted / 4000)]

    def gap(drift):
        decoded = quantize_matrix(matrix, qspec, "gptq", reference, MethodOptions(stats=inputs, drift=drift)).decode(
            reference
        )
        assert not decoded[5].any()
        return (drifted @ decoded.T - true @ matrix.T).norm() / (true @ matrix.T).norm()

    assert gap(0) == pytest.approx(0.1, rel=0.05)
    assert gap(0.5) == pytest.approx(0.05, rel=0.1)
    assert gap(1) < 0.02


@pytest.mark.parametrize("method", ["search", "awq", "gptq"])
def test_dead_channels_and_too_few_tokens_do_no_harm(method):
    matrix, x = torch.randn(32, 128), activations(20, 128)
    x[:, 64:100] = 0
    qspec = QuantSpec(parse_scheme("nf4"), (32, 128), column_scale=True, rank=2)
    decoded = quantize_matrix(matrix, qspec, method, reference, MethodOptions(stats=[inputs_of(x, 32)])).decode(
        reference
    )
    assert (decoded - matrix).norm() < 0.5 * matrix.norm()
