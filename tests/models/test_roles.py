"""Which tensors are quantized, and along which axis."""

import pytest

from qconvert.containers.safetensors import TensorSpec
from qconvert.models.roles import ModelInfo, rule_for, view_for
from qconvert.planning.recipe import Recipe, TensorSettings
from qconvert.planning.selection import choose
from qconvert.targets import TARGETS
from qconvert.targets.runtimes import deployment_for
from tests.support.checkpoints import llama_config, llama_tensors

LANGUAGE_MODEL = {"model.embed_tokens.weight": (1000, 64)}


def model_of(shapes, config=None, dtype="BF16"):
    return ModelInfo({name: TensorSpec(name, dtype, tuple(shape)) for name, shape in shapes.items()}, config)


@pytest.mark.parametrize(
    ("name", "shape", "role", "quantized"),
    [
        ("model.layers.0.mlp.gate_proj.weight", (256, 64), "linear", True),
        ("model.layers.0.mlp.gate.weight", (64, 64), "router", False),
        ("model.layers.0.block_sparse_moe.gate.weight", (8, 64), "router", False),
        ("model.layers.0.mlp.router.weight", (32, 64), "router", False),
        ("model.layers.0.mlp.experts.3.gate_proj.weight", (256, 64), "expert", True),
        ("model.layers.0.mlp.experts.gate_up_proj", (4, 256, 64), "expert", True),
        ("model.layers.0.mlp.experts.gate_up_proj_bias", (32, 256), "bias", False),
        ("model.layers.0.self_attn.q_norm.weight", (32, 128), "norm", False),
        ("transformer_blocks.0.norm1.linear.weight", (384, 64), "linear", True),
        ("encoder.layer.0.attention.output.dense.weight", (64, 64), "linear", True),
        ("layers.0.self_attn.in_proj_weight", (192, 64), "linear", True),
        ("h.0.attn.bias", (1, 1, 64, 64), "bias", False),
        ("output.weight", (500, 64), "head", False),
        ("embed_out.weight", (500, 64), "head", False),
        ("transformer.wpe.weight", (128, 64), "embedding", False),
        ("lexicon.weight", (1000, 64), "embedding", False),
        ("visual.blocks.0.attn.qkv.weight", (192, 64), "vision", False),
        ("multi_modal_projector.linear_1.weight", (64, 64), "vision", False),
        ("model.embed_vision.projection.weight", (64, 64), "vision", False),
        ("model.image_tower.layers.0.fc1.weight", (64, 64), "vision", False),
        ("model.high_res_vision_proj.weight", (64, 64), "vision", False),
        ("language_projection.weight", (64, 64), "vision", False),
        ("model.merger.linear_fc1.weight", (64, 64), "vision", False),
        ("vit_large_projector.weight", (64, 64), "vision", False),
        ("model.layers.0.per_layer_projection.weight", (64, 64), "linear", True),
        ("embeddings.token_type_embeddings_1.weight", (256, 64), "embedding", False),
        ("encoder.embedding_hidden_mapping_in.weight", (256, 64), "linear", True),
        ("mlp1.1.weight", (64, 64), "vision", False),
        ("model.layers.0.moe.up_proj.weight", (4, 96, 64), "expert", True),
        ("layer1.0.conv1.weight", (64, 64, 3, 3), "convolution", True),
        ("conv1.weight", (64, 3, 7, 7), "convolution", False),
        ("layers.0.mixer.A_log", (128, 16), "parameter", False),
        ("mtp.0.fc.weight", (64, 128), "linear", True),
    ],
)
def test_roles(name, shape, role, quantized):
    model = model_of(LANGUAGE_MODEL | {name: shape}, {"vocab_size": 1000})
    rule = rule_for(model.tensors[name], model)
    assert (rule.role, rule.kept is None) == (role, quantized)


@pytest.mark.parametrize(
    ("neighbour", "role"), [("mixer.experts.0.up_proj.weight", "router"), ("mixer.up.weight", "linear")]
)
def test_a_gate_is_a_router_where_there_are_experts(neighbour, role):
    model = model_of({"mixer.gate.weight": (64, 64), neighbour: (64, 64)})
    assert rule_for(model.tensors["mixer.gate.weight"], model).role == role


def test_the_smallest_convolutions_are_kept_up_to_a_small_fraction_of_the_model():
    def kept(*widths):
        model = model_of({f"{i}.conv.weight": (width, width, 3, 3) for i, width in enumerate(widths)})
        return [tensor.shape[0] for tensor in model.tensors.values() if rule_for(tensor, model).kept]

    assert kept(32, 64, 96, 512) == [32, 64]
    assert kept(64, 64, 64) == kept(128, 2048) == []


def test_a_vision_model_on_its_own_is_quantized():
    model = model_of({(name := "vision_model.encoder.layers.0.mlp.fc1.weight"): (256, 64)})
    assert rule_for(model.tensors[name], model).kept is None


@pytest.mark.parametrize(("dtype", "kept"), [("F16", True), ("BF16", False)])
def test_t5s_wo_is_kept_in_float16(dtype, kept):
    model = model_of({(name := "encoder.block.0.layer.1.DenseReluDense.wo.weight"): (64, 256)}, dtype=dtype)
    assert bool(rule_for(model.tensors[name], model).kept) == kept


@pytest.mark.parametrize(("widening", "view"), [((64, 256), "transposed"), ((256, 64), "rows-first")])
def test_a_square_conv1d_is_detected_from_the_shapes_of_other_layers(widening, view):
    model = model_of({"h.0.mlp.c_fc.weight": widening, "h.0.attn.c_proj.weight": (64, 64)})
    assert view_for(model.tensors["h.0.attn.c_proj.weight"], model) == view


@pytest.mark.parametrize(
    ("up", "down"),
    [
        ("gate_up_proj", "down_proj"),
        ("input_linear.weight", "output_linear.weight"),
        ("fc1.weight", "fc2.weight"),
        ("w13_weight", "w2_weight"),
    ],
)
@pytest.mark.parametrize(
    ("inner", "gated", "config"),
    [(48, True, None), (64, True, None), (32, True, None), (48, False, {"text_config": {"hidden_size": 64}})],
)
@pytest.mark.parametrize("view", ["columns-last", "transposed"])
def test_fused_experts_are_quantized_along_their_inputs_also_when_square(up, down, inner, gated, config, view):
    step = -1 if view == "transposed" else 1
    sides = {up: (inner * (1 + gated), 64), down: (64, inner)}
    model = model_of({f"0.experts.{name}": (4, *shape[::step]) for name, shape in sides.items()}, config)
    assert {view_for(tensor, model) for tensor in model.tensors.values()} == {view}


@pytest.mark.parametrize(("step", "view"), [(1, "columns-last"), (-1, "transposed")])
def test_gated_experts_need_no_known_names_and_no_config(step, view):
    model = model_of({"0.experts.a": (4, *(64, 32)[::step]), "0.experts.b": (4, 64, 64)})
    assert {view_for(tensor, model) for tensor in model.tensors.values()} == {view}


def chosen(skip=(), assignments=(), extra=None, layout=None, **settings):
    shapes = {name: tensor.shape for name, tensor in llama_tensors(llama_config(layers=11)).items()} | (extra or {})
    recipe = Recipe().with_flags(TensorSettings(**settings), skip, assignments, layout=layout)
    choices, notes = choose(deployment_for(TARGETS[recipe.layout], model_of(shapes)), recipe)
    return {name.removesuffix(".weight"): choice.qspec for name, choice in choices.items() if choice.qspec}, notes


def test_skipping_layer_1_does_not_skip_layer_10():
    qspecs, _ = chosen(skip="model.layers.1")
    assert {name.split(".")[2] for name in qspecs} == set(map(str, range(11))) - {"1"}


def test_a_later_set_wins_and_skip_wins_over_all():
    qspecs, _ = chosen("*.2.mlp", ["*.mlp.*=int3", "*.down_proj=int8-row"])
    assert qspecs["model.layers.0.mlp.up_proj"].scheme.name == "int3"
    assert qspecs["model.layers.0.mlp.down_proj"].scheme.name == "int8-row"
    assert qspecs["model.layers.0.self_attn.q_proj"].scheme.name == "nf4"
    assert "model.layers.2.mlp.down_proj" not in qspecs


def test_kept_matrices_are_quantized_when_named_but_not_by_a_broad_glob():
    assert "lm_head" not in chosen(assignments="*=int4")[0]
    assert {"lm_head", "model.embed_tokens"} <= chosen(assignments={"lm_head": "int8-row", "*embed*": "int6"})[0].keys()


def test_balance_is_the_default_for_scale_search_with_small_groups():
    def balanced(**settings):
        return chosen(**settings)[0]["model.layers.0.mlp.up_proj"].column_scale

    assert balanced() and balanced(scheme="int8-row", hadamard=True) and balanced(method="rtn", balance=True)
    assert not (balanced(method="rtn") or balanced(scheme="int8-row") or balanced(balance=False))


def test_an_invalid_default_group_size_is_replaced_by_a_valid_one():
    qspecs, notes = chosen(layout="awq", extra={"x.0.fc.weight": (64, 96), "x.0.odd.weight": (129, 131)})
    assert {qspec.scheme.block for qspec in qspecs.values()} == {(1, 32)}
    assert "64 does not divide the 96 inputs of x.0.fc.weight" in notes[0]
    assert "x.0.odd" not in qspecs
