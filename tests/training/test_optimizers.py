"""The optimizers, compared with those of torch and bitsandbytes. Tests that take `device` use a GPU if there is one."""

import copy
import io

import pytest
import torch
from torch import nn

from qconvert import QConvertError, training
from qconvert.kernels.optim import reference
from qconvert.kernels.optim.rules import FIRST_MOMENT, SECOND_MOMENT
from qconvert.training import AdamW, fused_optimizer
from tests.support.optional import require

NAMES = ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Lion", "AdEMAMix"]
LIKE_TORCH = [
    *((name, {}) for name in NAMES[:5]),
    ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "maximize": True}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"amsgrad": True, "betas": (0.5, 0.6), "lr": torch.tensor(0.01)}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "lr": 1}),
    ("RMSprop", {"momentum": 0.5, "weight_decay": 0.1}),
    ("RMSprop", {"centered": True, "alpha": 0.8}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
]


def parameters(device="cpu", dtype=torch.float32, shapes=((72, 65), (24,))):
    random = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=random).to(device, dtype)) for shape in shapes]


def train(optimizer, steps, scheduler=None, gradient_factor=1.0, **keywords):
    """The parameters after these steps, whose gradients depend on the step's number alone."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        random = torch.Generator().manual_seed(step + 1)
        for p in params:
            p.grad = torch.randn(p.shape, generator=random).to(p) * gradient_factor
        optimizer.step(**keywords)
        if scheduler:
            scheduler.step()
    return torch.cat([p.detach().cpu().flatten() for p in params])


def assert_same_update(ours, theirs, tolerance=1e-4):
    start = torch.cat([p.detach().flatten() for p in parameters()])
    assert (ours - theirs).norm() < tolerance * (theirs - start).norm()


def decoded(state, name, kind):
    return reference.decode(state[name].flatten(), state[f"{name}_scale"], kind)


@pytest.mark.parametrize(("name", "options"), LIKE_TORCH)
def test_matches_torch(name, options):
    theirs = train(getattr(torch.optim, name)(parameters(), **options), range(8))
    assert_same_update(train(getattr(training, name)(parameters(), state_bits=32, **options), range(8)), theirs)
    assert_same_update(train(getattr(training, name)(parameters(), **options), range(8)), theirs, tolerance=0.04)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lion", {"weight_decay": 0.1}),
        ("AdEMAMix", {}),
        ("AdEMAMix", {"betas": (0.8, 0.9, 0.99), "t_alpha": 4, "t_beta3": 6, "lr": 0.01}),
    ],
)
def test_matches_bitsandbytes(name, options):
    bnb = require("bitsandbytes.optim")
    ours = train(getattr(training, name)(parameters(), state_bits=32, **options), range(8))
    assert_same_update(ours, train(getattr(bnb, name)(parameters(), **options), range(8)))


def test_update_norm_clipping_matches_bitsandbytes():
    bnb = require("bitsandbytes.optim")
    options = {"lr": 0.1, "momentum": 0.9, "max_unorm": 0.05}
    ours = train(training.SGD(parameters(), state_bits=32, **options), range(4))
    assert_same_update(ours, train(bnb.LARS(parameters(), **options), range(4)))


def test_clipping_leaves_small_updates_and_parameters_of_zeros_alone():
    assert torch.equal(train(AdamW(parameters(), max_unorm=100), [0]), train(AdamW(parameters()), [0]))
    assert train(AdamW([nn.Parameter(torch.zeros(3))], max_unorm=0.1), [0]).all()


@pytest.mark.parametrize("use_triton", [False, True])
def test_groups_and_a_schedule_of_learning_rate_and_momentum(use_triton, device, monkeypatch, request):
    update = reference.update
    if use_triton:
        request.getfixturevalue("triton_kernels")
        from qconvert.kernels.optim.triton_ops import update
    monkeypatch.setattr(fused_optimizer, "update_for", lambda _: update)

    def run(optimizer_class, **options):
        matrix, bias = parameters(device)
        optimizer = optimizer_class([{"params": [matrix], "weight_decay": 0.5}], **options)
        optimizer.add_param_group({"params": [bias], "betas": (0.5, 0.7)})
        return train(optimizer, range(3), torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=9))

    assert_same_update(run(AdamW, state_bits=32), run(torch.optim.AdamW))
    assert_same_update(run(AdamW), run(torch.optim.AdamW), tolerance=0.04)


def test_a_small_model_learns_as_well_with_8_bit_adamw(device):
    """Each token is a noisy function of the two before it. Some are rare, so that gradients differ widely in size."""
    frequency = 1 / torch.arange(1.0, 65)
    pairs = torch.multinomial(frequency, 2 * 128 * 170, replacement=True).view(170, 128, 2)
    logits = 2 * torch.randn(2, 64, 64)
    targets = torch.distributions.Categorical(logits=logits[0, pairs[..., 0]] + logits[1, pairs[..., 1]]).sample()
    pairs, targets = pairs.to(device), targets.to(device)
    first = nn.Sequential(nn.Embedding(64, 64), nn.Flatten(), nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 64))

    def final_loss(optimizer_class):
        model = copy.deepcopy(first).to(device)
        optimizer = optimizer_class(model.parameters(), lr=5e-3)
        for batch, target in zip(pairs[:150], targets, strict=False):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), target).backward()
            optimizer.step()
        loss = nn.functional.cross_entropy(model(pairs[150:].flatten(0, 1)), targets[150:].flatten())
        return loss.item(), [state["exp_avg"].dtype for state in optimizer.state.values()]

    (ours, dtypes), (theirs, _) = final_loss(AdamW), final_loss(torch.optim.AdamW)
    assert dtypes == [torch.uint8, torch.uint8, torch.float32, torch.uint8, torch.float32]
    assert theirs < 2.5  # from 4.2
    assert ours == pytest.approx(theirs, rel=0.02)


def saved_and_loaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", NAMES)
def test_resumed_training_equals_uninterrupted_training(name, dtype, device):
    params = parameters(device if name == "AdamW" else "cpu", dtype)
    optimizer = getattr(training, name)(params, lr=0.05, **({"momentum": 0.9} if name == "SGD" else {}))
    train(optimizer, range(2))
    resumed, copied = getattr(training, name)(copy.deepcopy(params), state_bits=32), copy.deepcopy(optimizer)
    resumed.load_state_dict(saved_and_loaded(optimizer))
    uninterrupted = train(optimizer, range(2, 5))
    assert torch.equal(train(resumed, range(2, 5)), uninterrupted)
    assert torch.equal(train(copied, range(2, 5)), uninterrupted)
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 1e-4), (8, 0.04)])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})])
def test_resumes_from_a_torch_state_dict(name, options, bits, tolerance):
    theirs = getattr(torch.optim, name)(params := parameters(), **options)
    train(theirs, range(3))
    ours = getattr(training, name)(copy.deepcopy(params), state_bits=bits)
    ours.load_state_dict(theirs.state_dict())
    assert any(key.endswith("_scale") for key in ours.state_dict()["state"][0]) == (bits == 8)
    assert_same_update(train(ours, range(3, 6)), train(theirs, range(3, 6)), tolerance)


def test_a_group_keeps_the_options_that_torchs_state_does_not_have():
    train(theirs := torch.optim.AdamW(params := parameters(), lr=0.5), range(2))
    ours = AdamW([{"params": params, "state_bits": 32, "skip_zeros": True}])
    ours.load_state_dict(theirs.state_dict())
    assert [ours.param_groups[0][key] for key in ("lr", "state_bits", "skip_zeros")] == [0.5, 32, True]
    assert ours.state[params[0]]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda saved: saved["state"][0].pop("exp_avg_sq"), "no 'exp_avg_sq'"),
        (lambda saved: saved["state"][0].update(exp_avg_scale=torch.ones(2)), "19 scales"),
        (lambda saved: saved["state"][0].update(exp_avg=torch.ones(72, 65)), "has been cast"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.ones(2)), "shape"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), r"\[1\] parameters"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_nothing_is_lost(corrupt, message):
    train(optimizer := AdamW(parameters()), [0])
    corrupt(saved := saved_and_loaded(optimizer))
    with pytest.raises(QConvertError, match=message):
        optimizer.load_state_dict(saved)
    assert torch.equal(train(optimizer, [1]), train(AdamW(parameters()), [0, 1]))


@pytest.mark.parametrize("scale", [0.25, torch.tensor([0.25])])
def test_gradient_scale(scale):
    scaled = train(training.SGD(parameters(), momentum=0.9), range(2), gradient_factor=4.0, gradient_scale=scale)
    assert torch.equal(scaled, train(training.SGD(parameters(), momentum=0.9), range(2)))


@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_grad_scaler_unscales_and_skips_an_overflow(unscale_first, device):
    def run(optimizer_class, **options):
        optimizer = optimizer_class(params := parameters(device), eps=1.0, lr=0.1, **options)
        scaler = torch.amp.GradScaler(device.type)
        for factor in (1.0, torch.inf, 2.0):
            optimizer.zero_grad()
            scaler.scale(factor * sum(p.square().sum() for p in params)).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return train(optimizer, [])

    assert_same_update(run(AdamW, state_bits=32), run(torch.optim.AdamW))


@pytest.mark.parametrize("bits", [8, 32])
def test_rows_without_a_sparse_gradient_can_be_skipped(bits):
    table = nn.Embedding(20, 256, sparse=True)
    optimizer = AdamW(table.parameters(), weight_decay=0.5, skip_zeros=True, state_bits=bits)
    before = train(optimizer, [0]).view(20, 256)
    moment = optimizer.state[table.weight]["exp_avg"].clone()
    optimizer.zero_grad()
    table(torch.tensor([3, 7, 3])).sum().backward()
    optimizer.step()
    for now, then in ((table.weight, before), (optimizer.state[table.weight]["exp_avg"], moment)):
        assert (now != then).any(dim=1).nonzero().flatten().tolist() == [3, 7]


def test_strides_make_no_difference(device):
    (plain,) = parameters(device, shapes=[(16, 32, 3, 3)])
    last = nn.Parameter(plain.detach().clone(memory_format=torch.channels_last))
    storage = plain.detach().repeat_interleave(2, dim=0)
    strided, untouched = nn.Parameter(storage[::2]), storage[1::2].clone()
    optimizer = AdamW([plain, last, strided])
    for _ in range(2):
        strided.grad = plain.grad = torch.randn_like(plain)
        last.grad = plain.grad.contiguous(memory_format=torch.channels_last)
        optimizer.step()
    assert torch.equal(last, plain)
    assert last.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(storage[::2], plain)
    assert torch.equal(storage[1::2], untouched)
    assert not torch.equal(plain, untouched)


def test_a_closure_with_unused_empty_and_scalar_parameters(device):
    scalar, unused, empty = params = parameters(device, shapes=[(), (8,), (0, 4)])
    optimizer, start = AdamW(params, lr=0.1, weight_decay=0), scalar.item()

    def closure():
        (loss := 2 * scalar + empty.sum()).backward()
        return loss

    assert optimizer.step(closure).item() == pytest.approx(2 * start)
    assert scalar.item() == pytest.approx(start - 0.1)
    assert unused not in optimizer.state


def test_autograd_notices_a_step(device):
    optimizer = AdamW(params := parameters(device))
    stale = params[0].square().sum()
    train(optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_parameters_on_several_devices():
    spread = [parameters("cuda:1")[0], parameters("cpu")[1]]
    assert_same_update(train(AdamW(spread), range(3)), train(AdamW(parameters("cuda:0")), range(3)))
    assert torch.cuda.current_device() == 0


def test_gradients_far_below_their_neighbours_take_bounded_steps(device):
    p = nn.Parameter(torch.zeros(16, 256, device=device))
    optimizer = AdamW([p], lr=1.0, eps=0, weight_decay=0)
    for step in range(20):
        before = p.detach().clone()
        p.grad = torch.logspace(0, -12, 256, device=device).repeat(16, 1) * (step < 10)
        p.grad[:, -1] = 0
        optimizer.step()
        assert (p - before).abs().max() < 10  # the lowest codes are that far apart
    far, full = p[:, 90:100].mean().item(), p[:, 0].mean().item()
    assert far == pytest.approx(full, rel=0.15)  # gradients 1e4 times smaller still take full-size steps


def test_slow_moments_track_changes_far_smaller_than_a_quantization_step(device):
    """One element in each block keeps the scale constant. The other elements' moments decay by 0.1% per step."""
    p = nn.Parameter(torch.zeros(16, 256, device=device))
    optimizer = training.AdEMAMix([p], betas=(0.9, 0.999, 0.999))
    p.grad = torch.full_like(p, 500.0)
    p.grad[:, 0] = 1000
    optimizer.step()
    p.grad.zero_()
    p.grad[:, 0] = 1
    for _ in range(200):
        optimizer.step()
    slow = decoded(optimizer.state[p], "exp_avg_slow", FIRST_MOMENT).view(16, 256)[:, 1:]
    assert slow.mean().item() == pytest.approx(0.5 * 0.999**200, rel=0.01)

    p.grad[:, 0] = 1000**0.5 * 0.999**100
    for _ in range(200):
        optimizer.step()
    square = decoded(optimizer.state[p], "exp_avg_sq", SECOND_MOMENT).view(16, 256)[:, 1:]
    assert square.mean().item() == pytest.approx(250 * 0.999**400, rel=0.01)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("AdamW", {"state_bits": 4}, "8 or 32"),
        ("AdamW", {"optim_bits": 8}, "no option 'optim_bits'.*state_bits"),
        ("AdamW", {"lr": -1}, "lr must"),
        ("AdamW", {"eps": float("nan")}, "eps must"),
        ("Adam", {"betas": (0.9, 1.0)}, "below 1"),
        ("Adam", {"capturable": True}, "capturable"),
        ("AdEMAMix", {"betas": (0.9, 0.99)}, "3 betas"),
        ("SGD", {"nesterov": True}, "needs momentum"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(QConvertError, match=message):
        getattr(training, name)(parameters(), **options)


def test_a_bad_parameter_is_refused_before_any_other_is_updated():
    good, bad = parameters()[0], parameters(dtype=torch.float64)[1]
    with pytest.raises(QConvertError, match="float64"):
        train(AdamW([good, bad]), [0])
    assert torch.equal(good, parameters()[0])

    train(optimizer := AdamW([good]), [0])
    good.data = torch.zeros(9000)
    with pytest.raises(QConvertError, match="shape"):
        train(optimizer, [1])
