"""SwitchBack and block-quantized layers in place of `nn.Linear`: alone, swapped into models, trained, and saved."""

import copy
import inspect
import pickle
import textwrap
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import qconvert
from qconvert.errors import QConvertError
from qconvert.training import (
    BlockQuantizedLinear,
    Precision,
    Recorder,
    SwitchBackLinear,
    for_evaluation,
    save_quantized,
    use_block_quantized,
    use_switchback,
)
from qconvert.training.layers import operators
from qconvert.training.layers.switchback import FORMS
from tests.support.optional import require
from tests.support.tiny_models import CONFIGS, TOKENS, Mixed, assert_near, logits, mlp, quantized_names

INT8_BLOCKS = Precision(**dict.fromkeys(vars(Precision()), "int8-sym:4x16"))
LAYERS = {form: partial(SwitchBackLinear, form=form) for form in FORMS}
LAYERS["block"] = partial(BlockQuantizedLinear, precision=INT8_BLOCKS)


@pytest.fixture(params=LAYERS)
def layer(request, device):
    return LAYERS[request.param](37, 21, device=device)


def forward_backward(function, layer, x):
    layer.zero_grad()
    y = function(x := x.detach().requires_grad_())
    torch.manual_seed(3)
    y.mul_(2).sum().backward()  # in place, and with a gradient that is not contiguous
    return y, x.grad, layer.weight.grad, layer.bias.grad


def float_linear(layer):
    plain = nn.Linear(37, 21, device=layer.weight.device, dtype=layer.weight.dtype)
    plain.load_state_dict(layer.state_dict())
    return plain


def language_model(kind, **options):
    transformers = require("transformers")
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | options)
    )


def test_any_shape_strides_and_dtype(layer, device):
    randn = partial(torch.randn, device=device)
    inputs = randn(37), randn(2, 3, 2, 37), randn(37, 5).T, randn(4, 74)[:, ::2], randn(5, 37).double()
    for x in (*inputs, randn(5, 37).bfloat16()):
        plain = float_linear(layer.to(x.dtype))
        for found, expected in zip(forward_backward(layer, layer, x), forward_backward(plain, plain, x), strict=True):
            assert_near(found, expected, 0.02)
    with pytest.raises(RuntimeError, match="takes 37 features"):
        layer(randn(37, 2))


def test_empty_and_all_zero_inputs(layer, device):
    y, grad_input, grad_weight, _ = forward_backward(layer, layer, torch.zeros(2, 0, 37, device=device))
    assert (y.shape, grad_input.shape, grad_weight.any()) == ((2, 0, 21), (2, 0, 37), False)
    y, _, grad_weight, _ = forward_backward(layer, layer, torch.zeros(3, 37, device=device))
    assert_near(y, 2 * layer.bias.expand(3, -1), 0.02)
    assert not grad_weight.any()


def test_autocast_with_float32_weights(layer, device):
    x, plain = torch.randn(6, 37, device=device), float_linear(layer)
    found, expected = (forward_backward(torch.autocast(device.type, torch.bfloat16)(m), m, x) for m in (layer, plain))
    assert [tensor.dtype for tensor in found] == [torch.bfloat16, *[torch.float32] * 3]
    for pair in zip(found, expected, strict=True):
        assert_near(*pair, 0.02)


def test_a_gradient_scaler_sees_an_overflow(layer, device):
    x, gradient = torch.randn(4, 37, device=device, requires_grad=True), torch.ones(4, 21, device=device)
    gradient[1, 2] = torch.inf
    layer(x).backward(gradient)
    assert x.grad.isfinite().all(dim=1).tolist() == [True, False, True, True]
    assert not layer.weight.grad.isfinite().all()


@pytest.mark.parametrize(("grad_input", "grad_weight"), [(True, False), (False, True), (False, False)])
def test_frozen_tensors_need_no_backward_matmul(layer, grad_input, grad_weight, device):
    x = torch.randn(4, 37, device=device, requires_grad=grad_input)
    layer.weight.requires_grad_(grad_weight)
    y, matmuls = layer(x), dict.fromkeys([operators.multiply.overloadpacket, torch.ops.aten.mm], lambda *_, **__: 1)
    with FlopCounterMode(display=False, custom_mapping=matmuls) as counter:
        y.sum().backward()
    assert counter.get_total_flops() == grad_input + grad_weight
    assert (x.grad is not None, layer.weight.grad is not None) == (grad_input, grad_weight)


def test_checkpointing_and_copies_change_nothing(layer, device):
    x = torch.randn(6, 37, device=device)
    expected = forward_backward(layer, layer, x)
    runs = [(partial(checkpoint, layer, use_reentrant=reentrant), layer) for reentrant in (False, True)]
    runs += [(other, other) for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)))]
    for function, owner in runs:
        assert all(map(torch.equal, forward_backward(function, owner, x), expected))
    assert layer.to("meta")(x.to("meta")).shape == (6, 21)


@pytest.mark.parametrize("kind", ["rowwise", "block"])
def test_it_compiles_as_one_graph(kind, device):
    layer, x = LAYERS[kind](37, 21, device=device), torch.randn(6, 37, device=device)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for pair in zip(forward_backward(compiled, layer, x), forward_backward(layer, layer, x), strict=True):
        assert_near(*pair, 0.02)


def test_swapping_follows_the_roles_of_quantize_and_keeps_parameters_and_hooks():
    model, seen = Mixed(), []
    model.head.weight = model.embed.weight
    model.mix.register_forward_hook(lambda *_: seen.append(True))
    before = dict(model.named_parameters())
    swapped = use_switchback(model, set={"*.linear2": "rowwise", "head": "global"}, skip="block.linear1")
    assert swapped.layers == ("block.linear2.weight", "mix.weight")
    assert (model.block.linear2.form, model.mix.form, type(model.head)) == ("rowwise", "global", nn.Linear)
    assert swapped.kept["head.weight"].startswith("tied to embed.weight")
    assert swapped.kept["block.linear1.weight"] == "skipped on request"
    assert "custom forward" in swapped.kept["block.self_attn.out_proj.weight"]
    assert swapped.kept["conv.weight"] == "not the weight of a linear layer"
    assert all(parameter is before[name] for name, parameter in model.named_parameters())
    model.mix(torch.randn(2, 32))
    assert seen


def test_precision_by_role_and_by_glob():
    model, coarse, fine = language_model("llama"), Precision(weight="int3"), Precision(weight="int8")
    assert use_block_quantized(model, coarse, set={"*": fine}).kept == {"lm_head.weight": "output head"}
    use_block_quantized(model, coarse, roles={"head": INT8_BLOCKS}, set={"*.mlp": fine})
    block = model.model.layers[1]
    assert (block.self_attn.q_proj.precision, block.mlp.up_proj.precision) == (coarse, fine)
    assert model.lm_head.precision == INT8_BLOCKS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"roles": {"heads": "global"}}, "no role 'heads'. Nearest: head"),
        ({"set": {"3": "fast"}}, "no form 'fast'"),
        ({"set": {"2": "global"}}, "matches no linear layer"),
        ({"set": "0=global"}, "takes a dict"),
        ({"skip": ["0", "mlp"]}, "skip 'mlp' matches no tensor"),
        ({"roles": {"linear": None}}, "No layer of Sequential would be swapped"),
    ],
)
def test_a_bad_swap_changes_nothing(options, message):
    with pytest.raises(QConvertError, match=message):
        use_switchback(model := mlp(), **options)
    assert type(model[0]) is type(model[3]) is nn.Linear


SWAPS = {form: partial(use_switchback, form=form) for form in FORMS} | {
    "nf4": use_block_quantized,
    "int3": partial(use_block_quantized, precision=Precision(weight="int3:32", weight_gradient="fp8")),
    "fp8": partial(use_block_quantized, precision=Precision(input="fp8", weight="fp8")),
}


@pytest.mark.parametrize("swap", SWAPS)
def test_a_module_gives_the_same_outputs_trained_for_evaluation_and_loaded(swap, device):
    def build():
        model = nn.Sequential(*mlp(), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 20))
        model[5].weight = model[4].weight
        return model.to(device)

    model, x = build(), torch.randn(7, 128, device=device)
    SWAPS[swap](model, skip="6")
    evaluated, report = for_evaluation(model), save_quantized(model, "out/trained.safetensors")
    assert sorted(path.name for path in Path().rglob("*")) == ["out", "trained.manifest.json", "trained.safetensors"]
    assert qconvert.verify(report.path).ok
    loaded = qconvert.load_into(build(), report.path)
    assert quantized_names(loaded) == {f"{n}.weight" for n in (0, 3, 4, 5)}
    assert list(map(type, evaluated)) == list(map(type, loaded))
    assert evaluated[5].weight_codes is evaluated[4].weight_codes
    assert torch.equal(evaluated(x), loaded(x))
    for trained, stored in zip(model, loaded, strict=True):  # layer by layer, so rounding differences do not compound
        x, found = trained(x), stored(x)
        assert_near(x, found, 1e-5 if device.type == "cpu" else 5e-3)
    assert model.training and model[0].weight.requires_grad and model[2].weight is not evaluated[2].weight


@pytest.mark.parametrize(
    ("kind", "swap"), [("llama", "rowwise"), ("gpt2", "global"), ("gpt2", "int3"), ("mixtral", "nf4")]
)
def test_a_transformers_model_trains_saves_and_loads(kind, swap):
    model = language_model(kind, tie_word_embeddings=True).eval()
    plain, swapped = copy.deepcopy(model), SWAPS[swap](model)
    model = pickle.loads(pickle.dumps(model))
    for one in (model, plain):
        one(TOKENS, labels=TOKENS).loss.backward()
    if swap in FORMS:
        for name in swapped.layers:
            assert_near(model.get_parameter(name).grad, plain.get_parameter(name).grad, 0.1)
    torch.optim.SGD(model.parameters(), 0.1).step()

    report = save_quantized(model, "trained")
    assert qconvert.verify(report.path).ok
    loaded = qconvert.from_pretrained(report.path)
    assert quantized_names(loaded) == set(swapped.layers)
    assert torch.equal(logits(for_evaluation(model)), logits(loaded))
    assert_near(logits(loaded), logits(model), 1e-5)


def test_wrappers_stay_on_the_model_and_out_of_its_checkpoint():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = language_model("llama").eval()
    plain, blocks = copy.deepcopy(model), model.model.layers
    wrapped = [torch.compile(blocks[0], backend="eager"), checkpoint_wrapper(blocks[1])]
    blocks[0], blocks[1] = wrapped
    model.forward = torch.compile(model.forward, backend="eager")
    parallel = nn.DataParallel(model).cpu()
    assert use_switchback(parallel, skip="model.layers.0.mlp") == use_switchback(plain, skip="model.layers.0.mlp")
    evaluated, report = for_evaluation(parallel), save_quantized(parallel, "trained")
    assert list(blocks) == wrapped and "forward" in vars(model)
    nn.init.zeros_(model.model.norm.weight)
    for found in (evaluated, qconvert.from_pretrained(report.path)):
        assert torch.equal(logits(found), logits(for_evaluation(plain)))


def test_lora_adapters_are_not_swapped():
    peft = require("peft")
    model = peft.get_peft_model(language_model("llama"), peft.LoraConfig(r=16, target_modules="all-linear"))
    swapped = use_block_quantized(model, set={"*": INT8_BLOCKS})
    assert len(swapped.layers) == 14 and all(name.endswith("base_layer.weight") for name in swapped.layers)


def test_no_default_swaps_only_what_is_named():
    assert use_switchback(mlp(), None, set={"3": "global"}).layers == ("3.weight",)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_for_evaluation_handles_weight_norm_and_in_place_activations(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(True), nn.utils.weight_norm(nn.Linear(64, 32))).to(device)
    use_block_quantized(model, skip="2")
    x = torch.randn(2, 300, 64, device=device, requires_grad=True)
    found, expected = (torch.autograd.grad(one(x).sum(), x)[0] for one in (for_evaluation(model), model))
    assert_near(found, expected, 1e-5 if device.type == "cpu" else 5e-2)


def test_what_cannot_be_saved_is_refused_and_leaves_nothing():
    with pytest.raises(QConvertError, match="no training layer that rounds its weight"):
        save_quantized(model := mlp(), "out")
    use_switchback(model)
    with pytest.raises(QConvertError, match="Give the model that use_switchback"):
        save_quantized(for_evaluation(model), "out")
    Path("mine.safetensors").write_text("mine")
    with pytest.raises(QConvertError, match="not qconvert's own output"):
        save_quantized(model, "mine.safetensors", overwrite=True)
    model[3].weight.data[0, 0] = torch.nan
    with pytest.raises(QConvertError, match=r"3\.weight holds values that are not finite"):
        save_quantized(model, "out")
    tied = nn.Sequential(nn.Embedding(32, 32), SwitchBackLinear(32, 32))
    tied[1].weight = tied[0].weight
    with pytest.raises(QConvertError, match="tied, but have different quantization settings"):
        for_evaluation(tied)
    assert [path.name for path in Path().iterdir()] == ["mine.safetensors"]


def trained_loss(swap, device):
    """A model learns the next byte of some Python source from the six before it. The loss is on held-out text."""
    sequences = torch.tensor(list(inspect.getsource(textwrap).encode("ascii", "ignore"))).unfold(0, 7, 1)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    held_out, batches = (
        sequences[order[:2000]].to(device),
        sequences[order[2000:]].repeat(2, 1).to(device).split(128)[:150],
    )
    torch.manual_seed(0)
    stack = nn.Linear(96, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 128)
    model = nn.Sequential(nn.Embedding(128, 16), nn.Flatten(), *stack).to(device)
    swap(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1]).backward()
        optimizer.step()
        schedule.step()
    return nn.functional.cross_entropy(model(held_out[:, :-1]), held_out[:, -1]).item()


def test_training_ends_within_two_percent_of_the_float_loss(device):
    exact = trained_loss(lambda _: None, device)
    assert exact < 2.3  # the bytes' frequencies alone give 3
    eight_bit = Precision(input="fp8:16", weight="fp8:16x16", output_gradient="fp8-e5m2", weight_gradient="int8-row")
    for swap in (*(SWAPS[form] for form in FORMS), partial(use_block_quantized, precision=eight_bit)):
        assert trained_loss(swap, device) == pytest.approx(exact, rel=0.02)


def test_a_recording_names_layers_without_their_wrappers():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = nn.Sequential(
        checkpoint_wrapper(BlockQuantizedLinear(4, 4, precision=INT8_BLOCKS)), torch.jit.script(nn.ReLU())
    )
    with Recorder(model) as recorder:
        model(torch.ones(2, 4))
    assert {one.layer for one in recorder.distributions()} == {"0"}
