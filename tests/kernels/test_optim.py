"""The optimizer's Triton kernel against the torch reference, and the rounding of 8-bit moments in both."""

import pytest
import torch

from qconvert.kernels.optim import reference
from qconvert.kernels.optim.rules import BLOCK, FIRST_MOMENT, RULES, SECOND_MOMENT, Hyperparameters, UpdateStep
from tests.support.optional import require

HYPERPARAMETERS = Hyperparameters(0.1, 0.5, 0.02, 0.99, 1e-3, 0.9, 0.1, 0.8, 0.2, 0.7, 0.3, 0.4, 1.1, 1.2, 1.3)
STORE_GRADIENT = Hyperparameters(0.0, eps=1.0, rate_a=1.0)
"""The first moment becomes the gradient, or its square."""


@pytest.fixture
def kernel(triton_kernels):
    from qconvert.kernels.optim import triton_ops

    return triton_ops.update


@pytest.fixture(params=["triton", "torch"])
def update(request):
    return reference.update if request.param == "torch" else request.getfixturevalue("kernel")


def assert_matches_reference(kernel, device, step, size, bits, dtype=torch.float32):
    """Each tensor is followed by guard elements, which detect out-of-bounds writes."""
    parameter, gradient, *floats = torch.randn(5, size) * torch.logspace(-7, 1, size)[torch.randperm(size)]
    gradient[::3] = gradient[:BLOCK] = floats[0][:BLOCK] = 0
    moments = []
    for values, kind in zip(floats, RULES[step.rule], strict=False):
        values = values**2 if kind == SECOND_MOMENT else values
        moments.append(reference.encode(values, kind) if bits == 8 else (values, None))
    parameter, gradient, guards = parameter.to(dtype), gradient.to(dtype), []

    def guarded(tensor):
        whole = torch.cat([tensor, tensor.new_full((BLOCK,), 77)]).to(device)
        guards.append(whole[-BLOCK:])
        return whole[:-BLOCK]

    ours = (
        guarded(parameter),
        [(guarded(values), scales if bits == 32 else guarded(scales)) for values, scales in moments],
    )
    kernel(step._replace(gain=step.gain and step.gain.to(device)), ours[0], guarded(gradient), ours[1])
    reference.update(step, parameter, gradient, moments)

    assert all((guard == 77).all() for guard in guards)
    rtol = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps
    torch.testing.assert_close(ours[0].cpu(), parameter, rtol=rtol, atol=1e-6)
    for (values, scales), (expected_values, expected_scales) in zip(ours[1], moments, strict=True):
        if bits == 32:
            torch.testing.assert_close(values.cpu(), expected_values, rtol=1e-5, atol=1e-6)
        else:
            torch.testing.assert_close(scales.cpu(), expected_scales, rtol=1e-5, atol=0)
            differences = (values.cpu().int() - expected_values.int()).abs()
            assert differences.max() <= 1
            assert differences.sum() <= 3  # near ties


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_matches_the_reference(rule, kernel, device):
    assert_matches_reference(kernel, device, UpdateStep(rule, HYPERPARAMETERS, 2**31 - 5), 2600, 8)


@pytest.mark.parametrize(
    ("size", "bits", "dtype"), [(2600, 8, torch.bfloat16), (2305, 8, torch.float16), (1, 32, torch.float32)]
)
def test_other_sizes_and_dtypes_match_the_reference(size, bits, dtype, kernel, device):
    assert_matches_reference(kernel, device, UpdateStep("adam", HYPERPARAMETERS, 1), size, bits, dtype)


def test_all_options_together_match_the_reference(kernel, device):
    step = UpdateStep("ademamix", HYPERPARAMETERS, 1, skip_zeros=True, max_unorm=0.1, gain=torch.tensor(3.0))
    assert_matches_reference(kernel, device, step, 2600, 32)


def test_tables_match_bitsandbytes():
    functional = require("bitsandbytes.functional")
    for kind in (FIRST_MOMENT, SECOND_MOMENT):
        theirs = functional.create_dynamic_map(signed=kind == FIRST_MOMENT)
        torch.testing.assert_close(reference.levels(kind, torch.device("cpu")), theirs, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("rule", "kind"), [("momentum", FIRST_MOMENT), ("rms", SECOND_MOMENT)])
def test_rounding_is_unbiased_between_every_two_codes(rule, kind, update, device):
    """One block per pair of adjacent codes. Its first element sets the scale, and the rest lie 30% between the two."""
    table = reference.levels(kind, device)
    gradient = table[:-1].lerp(table[1:], 0.3)[:, None].repeat(1, BLOCK)
    gradient[:, 0] = 1
    codes, scales = torch.zeros_like(gradient, dtype=torch.uint8), torch.zeros(255, device=device)
    update(UpdateStep(rule, STORE_GRADIENT, 12345), torch.zeros_like(gradient), -3 * gradient, [(codes, scales)])

    torch.testing.assert_close(scales, torch.full_like(scales, 3 if kind == SECOND_MOMENT else -3))
    assert (codes[:, 0] == 255).all()
    rounded_up = (codes[:, 1:] - torch.arange(255, device=device)[:, None]).float()
    assert set(rounded_up.unique().tolist()) == {0, 1}
    expected = torch.full_like(scales, 0.3)
    expected[0] = 1 if kind == SECOND_MOMENT else 0.3  # a square never rounds to zero
    torch.testing.assert_close(rounded_up.mean(dim=1), expected, rtol=0, atol=0.015)


def test_offsets_beyond_32_bits(kernel, device):
    if device.type != "cuda" or torch.cuda.mem_get_info(device)[0] < 14 * 2**30:
        pytest.skip("needs a GPU with 14 GiB free")
    size, tail = 2**31 + 4096, 8192
    parameter, gradient = (torch.zeros(size, dtype=torch.bfloat16, device=device) for _ in range(2))
    gradient[-tail:] = torch.randn(tail)

    def moments(size):
        return [(parameter.new_zeros(size, dtype=torch.uint8), torch.zeros(size // BLOCK, device=device)) for _ in "ab"]

    whole, tail_only, expected = moments(size), moments(tail), parameter[:tail].clone()
    kernel(UpdateStep("adam", HYPERPARAMETERS, 0), parameter, gradient, whole)
    kernel(UpdateStep("adam", HYPERPARAMETERS, size - tail), expected, gradient[-tail:], tail_only)
    assert expected.any()
    assert not parameter[:-tail].any()
    assert torch.equal(parameter[-tail:], expected)
    for (codes, scales), (tail_codes, tail_scales) in zip(whole, tail_only, strict=True):
        assert torch.equal(codes[-tail:], tail_codes)
        assert torch.equal(scales[-tail // BLOCK :], tail_scales)
