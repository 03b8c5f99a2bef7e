"""The optimizers' Triton kernel against its torch twin, and the rounding of 8-bit moments in both."""

import pytest
import torch

from qconvert.kernels.optim import reference
from qconvert.kernels.optim.rules import BLOCK, MEAN, RULES, SQUARE, Hyperparameters, UpdateStep

NUMBERS = Hyperparameters(0.1, 0.5, 0.02, 0.99, 1e-3, 0.9, 0.1, 0.8, 0.2, 0.7, 0.3, 0.4, 1.1, 1.2, 1.3)
STILL = Hyperparameters(0.0, eps=1.0, take_a=1.0)
"""The first moment becomes the gradient, or its square."""


@pytest.fixture
def kernel(triton_kernels):
    from qconvert.kernels.optim import triton_ops

    return triton_ops.update


@pytest.fixture(params=["triton", "torch"])
def either(request):
    return reference.update if request.param == "torch" else request.getfixturevalue("kernel")


def run_both(kernel, device, step, size, bits, dtype=torch.float32):
    """Each tensor is followed by elements that must stay as they are."""
    parameter, gradient, *floats = torch.randn(5, size) * torch.logspace(-7, 1, size)[torch.randperm(size)]
    gradient[::3] = gradient[:BLOCK] = floats[0][:BLOCK] = 0
    moments = []
    for values, kind in zip(floats, RULES[step.rule], strict=False):
        values = values**2 if kind == SQUARE else values
        moments.append(reference.encode(values, kind) if bits == 8 else (values, None))
    parameter, gradient, fences = parameter.to(dtype), gradient.to(dtype), []

    def fenced(tensor):
        whole = torch.cat([tensor, tensor.new_full((BLOCK,), 77)]).to(device)
        fences.append(whole[-BLOCK:])
        return whole[:-BLOCK]

    ours = fenced(parameter), [(fenced(values), scales if bits == 32 else fenced(scales)) for values, scales in moments]
    kernel(step._replace(gain=step.gain and step.gain.to(device)), ours[0], fenced(gradient), ours[1])
    reference.update(step, parameter, gradient, moments)

    assert all((fence == 77).all() for fence in fences)
    last_place = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps
    torch.testing.assert_close(ours[0].cpu(), parameter, rtol=last_place, atol=1e-6)
    for (values, scales), (twin_values, twin_scales) in zip(ours[1], moments, strict=True):
        if bits == 32:
            torch.testing.assert_close(values.cpu(), twin_values, rtol=1e-5, atol=1e-6)
        else:
            torch.testing.assert_close(scales.cpu(), twin_scales, rtol=1e-5, atol=0)
            gaps = (values.cpu().int() - twin_values.int()).abs()
            assert gaps.max() <= 1
            assert gaps.sum() <= 3  # near ties


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_equals_the_twin(rule, kernel, device):
    run_both(kernel, device, UpdateStep(rule, NUMBERS, 2**31 - 5), 2600, 8)


@pytest.mark.parametrize(
    ("size", "bits", "dtype"), [(2600, 8, torch.bfloat16), (2305, 8, torch.float16), (1, 32, torch.float32)]
)
def test_other_sizes_and_types_equal_the_twin(size, bits, dtype, kernel, device):
    run_both(kernel, device, UpdateStep("adam", NUMBERS, 1), size, bits, dtype)


def test_every_option_at_once_equals_the_twin(kernel, device):
    step = UpdateStep("ademamix", NUMBERS, 1, skip_zeros=True, max_unorm=0.1, gain=torch.tensor(3.0))
    run_both(kernel, device, step, 2600, 32)


def test_the_tables_are_those_of_bitsandbytes():
    functional = pytest.importorskip("bitsandbytes.functional")
    for kind in (MEAN, SQUARE):
        theirs = functional.create_dynamic_map(signed=kind == MEAN)
        torch.testing.assert_close(reference.levels(kind, torch.device("cpu")), theirs, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("rule", "kind"), [("momentum", MEAN), ("rms", SQUARE)])
def test_rounding_is_unbiased_between_every_two_codes(rule, kind, either, device):
    """A block for each gap in the table. It holds its scale, -3, and then one number from 30% along the gap."""
    table = reference.levels(kind, device)
    gradient = table[:-1].lerp(table[1:], 0.3)[:, None].repeat(1, BLOCK)
    gradient[:, 0] = 1
    codes, scales = torch.zeros_like(gradient, dtype=torch.uint8), torch.zeros(255, device=device)
    either(UpdateStep(rule, STILL, 12345), torch.zeros_like(gradient), -3 * gradient, [(codes, scales)])

    torch.testing.assert_close(scales, torch.full_like(scales, 3 if kind == SQUARE else -3))
    assert (codes[:, 0] == 255).all()
    raised = (codes[:, 1:] - torch.arange(255, device=device)[:, None]).float()
    assert set(raised.unique().tolist()) == {0, 1}
    expected = torch.full_like(scales, 0.3)
    expected[0] = 1 if kind == SQUARE else 0.3  # a square never rounds to zero
    torch.testing.assert_close(raised.mean(dim=1), expected, rtol=0, atol=0.015)


def test_more_elements_than_32_bits_count(kernel, device):
    if device.type != "cuda" or torch.cuda.mem_get_info(device)[0] < 14 * 2**30:
        pytest.skip("needs a GPU with 14 GiB free")
    size, tail = 2**31 + 4096, 8192
    parameter, gradient = (torch.zeros(size, dtype=torch.bfloat16, device=device) for _ in range(2))
    gradient[-tail:] = torch.randn(tail)

    def moments(size):
        return [(parameter.new_zeros(size, dtype=torch.uint8), torch.zeros(size // BLOCK, device=device)) for _ in "ab"]

    whole, alone, expected = moments(size), moments(tail), parameter[:tail].clone()
    kernel(UpdateStep("adam", NUMBERS, 0), parameter, gradient, whole)
    kernel(UpdateStep("adam", NUMBERS, size - tail), expected, gradient[-tail:], alone)
    assert expected.any()
    assert not parameter[:-tail].any()
    assert torch.equal(parameter[-tail:], expected)
    for (codes, scales), (tail_codes, tail_scales) in zip(whole, alone, strict=True):
        assert torch.equal(codes[-tail:], tail_codes)
        assert torch.equal(scales[-tail // BLOCK :], tail_scales)
