"""Plain torch modules, compared with the same modules holding the dequantized weights."""

import copy
import io
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import qconvert
from tests.support.checkpoints import flip_in_tensor, relative_error, resave
from tests.support.tiny_models import Mixed, assert_near, convert, held_bytes, loaded_pair, mlp, quantized_names

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scheme": "int3", "hadamard": True, "rank": 4},
        {"scheme": "int8-global"},
        {"scheme": "nvfp4"},
        {"layout": "awq"},
        {"layout": "comfyui"},
    ],
    ids=str,
)
def test_a_meta_model_matches_the_dequantized_model_and_is_no_larger_than_the_file(options):
    model, reference, path = loaded_pair(mlp, **options)
    x = torch.randn(5, 128)
    assert_near(model(x), reference(x))
    assert quantized_names(model) == {"0.weight", "3.weight"}
    assert held_bytes(model) < path.stat().st_size


def test_any_rank_and_any_strides():
    model, reference, _ = loaded_pair(mlp)
    for x in (torch.randn(128), torch.randn(2, 3, 4, 128), torch.randn(128, 7).T, torch.randn(3, 256)[:, ::2]):
        assert_near(model(x), reference(x))
    assert model(torch.randn(2, 0, 128)).shape == (2, 0, 64)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_casts_change_the_output_and_nothing_that_is_stored(dtype):
    model, reference, _ = loaded_pair(mlp, scheme="int8-row", rank=2)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items() if "weight_" in name}
    model.half().double().type(torch.bfloat16).to(dtype)
    after = model.state_dict()
    assert all(after[name].dtype == t.dtype and torch.equal(after[name], t) for name, t in before.items())
    assert model[0].weight.dtype == dtype
    x = torch.randn(5, 128).to(dtype)
    assert_near(model(x), reference.bfloat16().to(dtype)(x), TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_model_decides_the_dtype(dtype):
    _, reference, path = loaded_pair(mlp)
    model, x = qconvert.load_into(mlp().to(dtype), path), torch.randn(5, 128).to(dtype)
    assert_near(model(x), reference.to(dtype)(x), TOLERANCES[dtype])


@pytest.mark.parametrize(("scheme", "kind"), [("int8-row", "int8"), ("fp8", "fp8")])
def test_activations_are_quantized_if_the_conversion_asked_for_it(scheme, kind):
    model, reference, _ = loaded_pair(mlp, scheme=scheme, activations=kind)
    x = torch.randn(64, 128)
    assert 1e-3 < relative_error(model(x), reference(x)) < 0.1


def test_autocast():
    model, reference, _ = loaded_pair(mlp)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(model(x := torch.randn(5, 128)), reference(x), TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_round_trip(assign):
    first, _, _ = loaded_pair(mlp)
    second, _, _ = loaded_pair(mlp)
    x = torch.randn(5, 128)
    assert not torch.equal(second(x), first(x))
    torch.save(first.state_dict(), "state.pt")
    (second.to("meta") if assign else second).load_state_dict(torch.load("state.pt"), assign=assign)
    assert torch.equal(second(x), first(x))
    with pytest.raises(RuntimeError, match="weight_codes"):
        mlp().load_state_dict(first.state_dict())
    with pytest.raises(RuntimeError, match="3 was quantized with other options"):
        loaded_pair(mlp, scheme="fp4")[0].load_state_dict(torch.load("state.pt"))


def test_copies_and_pickles_are_complete_and_independent():
    model, _, _ = loaded_pair(mlp)
    expected = model(x := torch.randn(5, 128))
    torch.save(model, stream := io.BytesIO())
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(stream.getvalue()), weights_only=False)]
    model[0].weight_codes.zero_()
    qconvert.dequantize_model(model.half())
    for other in copies:
        assert quantized_names(other) == {"0.weight", "3.weight"}
        assert torch.equal(other(x), expected)


def test_gradients_reach_the_input_and_the_float_parameters():
    model, reference, _ = loaded_pair(mlp, rank=2)
    x = torch.randn(2, 5, 128, requires_grad=True)
    found, expected = (
        torch.autograd.grad(m(x).square().sum(), [x, m[0].bias, m[2].weight]) for m in (model, reference)
    )
    for pair in zip(found, expected, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_attention_convolutions_embeddings_and_code_that_reads_weights(mode):
    model, reference, _ = loaded_pair(Mixed, set={"embed": "int8-row", "head": "nf4"})
    assert quantized_names(model) == {name for name, tensor in reference.named_parameters() if tensor.dim() > 1}
    with mode():
        assert_near(model(tokens := torch.randint(50, (2, 9))), reference(tokens))


def test_compiles_as_one_graph_and_trains():
    model, reference, _ = loaded_pair(Mixed, set={"embed": "int8-row"})
    tokens = torch.randint(50, (2, 9))
    found, expected = (
        torch.compile(model.train(), fullgraph=True, backend="aot_eager")(tokens),
        reference.train()(tokens),
    )
    assert_near(found, expected)
    for output in (found, expected):
        output.square().sum().backward()
    assert_near(model.block.norm1.weight.grad, reference.block.norm1.weight.grad)


def test_a_weight_can_be_read_but_not_written():
    model, reference, _ = loaded_pair(mlp)
    weight = model[0].weight
    assert isinstance(model[0], nn.Linear) and isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.dtype, weight.device.type) == ((96, 128), torch.float32, "cpu")
    assert torch.equal(weight.detach().cpu(), reference[0].weight)
    assert torch.equal(torch.cat([weight, weight])[96:], reference[0].weight)
    assert "QuantizedLinear(in_features=128, out_features=96, bias=True, scheme=nf4)" in repr(model)
    weight.requires_grad = False
    for write in (
        lambda: weight.data.mul_(2),
        lambda: weight.__iadd__(1),
        lambda: weight.__setitem__(0, 1.0),
        lambda: setattr(weight, "data", torch.zeros(96, 128)),
        lambda: torch.add(reference[0].weight.data, 1, out=weight),
        weight.requires_grad_,
        weight.data_ptr,
        model[0].reset_parameters,
    ):
        with pytest.raises(qconvert.QConvertError, match="dequantize_model"):
            write()


def test_assigning_a_parameter_makes_the_layer_a_float_one():
    model, _, _ = loaded_pair(mlp)
    model[3].weight = nn.Parameter(torch.zeros(64, 96))
    assert type(model[3]) is nn.Linear and list(model[3].state_dict()) == ["weight"]
    assert not model(torch.randn(128)).any()


def tied():
    model = nn.ModuleDict({"embed": nn.Embedding(50, 64), "lm_head": nn.Linear(64, 50), "inner": nn.Linear(64, 64)})
    model["lm_head"].weight, model["again"] = model["embed"].weight, model["inner"]
    return model


@pytest.mark.parametrize("quantized", [[], ["embed=nf4"]])
def test_ties_survive_loading_and_dequantizing(quantized):
    save_model(tied(), "original.safetensors")
    path = convert("original.safetensors", set=quantized)
    with torch.device("meta"):
        model = tied()
    qconvert.load_into(model, path)
    assert held_bytes(model) < path.stat().st_size
    table, x = qconvert.load_state_dict(path)["embed.weight"], torch.randn(64)
    assert_near(model["lm_head"](x), table @ x + model["lm_head"].bias)
    qconvert.dequantize_model(model)
    assert model["lm_head"].weight is model["embed"].weight
    assert torch.equal(model["embed"].weight, table)


def test_weights_are_untied_if_only_one_side_was_quantized():
    state = {name: tensor.clone() for name, tensor in tied().state_dict().items()}
    save_file(state, "original.safetensors")
    model = qconvert.load_into(tied(), convert("original.safetensors", set="lm_head=nf4"))
    assert quantized_names(model) == {"lm_head.weight", "inner.weight"}
    assert torch.equal(model["embed"].weight, state["embed.weight"])


def test_dequantizing_gives_the_float_model_and_keeps_hooks():
    model, reference, _ = loaded_pair(Mixed, set={"embed": "int8-row"})
    calls = []
    model.conv.register_forward_hook(lambda *_: calls.append(1))
    assert qconvert.dequantize_model(model) is model
    assert [type(module) for module in model.modules()] == [type(module) for module in reference.modules()]
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert list(model.conv.state_dict()) == ["weight", "bias"]
    model(torch.randint(50, (2, 9))).sum().backward()
    assert calls == [1] and model.conv.weight.grad is not None


def test_the_model_may_be_a_layer_and_may_be_loaded_again():
    model, _, _ = loaded_pair(lambda: nn.Linear(64, 32))
    _, reference, path = loaded_pair(lambda: nn.Linear(64, 32), scheme="int8-row")
    qconvert.load_into(torch.compile(model, backend="eager"), path, device="cpu")
    assert_near(model(x := torch.randn(64)), reference(x))
    assert "weight_scale_scale" not in model.state_dict()


def test_a_recurrent_layer_is_dequantized_with_a_warning():
    with pytest.warns(UserWarning, match="cannot use weight_hh_l0, weight_ih_l0 as quantized"):
        model, reference, _ = loaded_pair(lambda: nn.LSTM(32, 32))
    assert_near(model(x := torch.randn(4, 32))[0], reference(x)[0])


def test_batch_norm_loads_without_num_batches_tracked():
    def build():
        return nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16))

    save_file({k: v for k, v in build().state_dict().items() if "batches" not in k}, "original.safetensors")
    with torch.device("meta"):
        model = build()
    qconvert.load_into(model, convert("original.safetensors")).to(memory_format=torch.channels_last)
    model(torch.randn(2, 8, 5, 5))
    assert model[1].num_batches_tracked == 1


def with_unsaved_buffer():
    model = mlp()
    model[1].register_buffer("table", torch.empty(3, device="meta"), persistent=False)
    return model


def corrupted(change):
    def build():
        change(Path("converted.safetensors"))
        return mlp()

    return build


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: mlp().append(nn.Linear(64, 64)), qconvert.QConvertError, "lacks 4.bias, 4.weight"),
        (lambda: mlp()[:3], qconvert.QConvertError, "no place for 3.weight"),
        (lambda: mlp()[:3].append(nn.Linear(96, 8)), qconvert.QConvertError, r"\[64, 96\] in the checkpoint"),
        (with_unsaved_buffer, qconvert.QConvertError, "1.table is on the meta device"),
        (corrupted(lambda file: flip_in_tensor(file, "3.weight")), qconvert.IntegrityError, "3.weight .* checksum"),
        (corrupted(lambda file: flip_in_tensor(file, "2.bias")), qconvert.IntegrityError, "2.bias .* checksum"),
        (corrupted(lambda file: resave(file, lambda t: t.pop("0.weight_scale"))), qconvert.IntegrityError, "missing"),
        (corrupted(lambda file: resave(file, lambda t: t.update(x=torch.ones(1)))), qconvert.IntegrityError, "holds x"),
    ],
)
def test_a_load_that_fails_says_why_and_changes_nothing(build, error, message):
    _, _, path = loaded_pair(mlp)
    model = build()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        qconvert.load_into(model, path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_bad_arguments():
    _, _, path = loaded_pair(mlp)
    for arguments, device, message in [
        ((path, mlp()), None, "first argument of load_into must be a torch.nn.Module"),
        ((mlp(), "original.safetensors"), None, "not quantized by qconvert"),
        ((mlp(), path), "cuda:99", "no device 'cuda:99'"),
        ((mlp(), path), "gpu", "no device 'gpu'"),
        ((mlp(), path), "meta", "cannot hold weights"),
        ((nn.LazyLinear(3), path), None, "is lazy"),
    ]:
        with pytest.raises(qconvert.QConvertError, match=message):
            qconvert.load_into(*arguments, device=device)
    with pytest.raises(qconvert.QConvertError, match="use load_into"):
        qconvert.from_pretrained(path)
