"""Writing other runtimes' layouts: refusals, packing, and agreement with third-party decoders."""

import json
from pathlib import Path

import jsonschema
import pytest
import torch
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.checkpoint.manifest import manifest_beside
from qconvert.commands.dequantize import dequantize
from qconvert.execution.device import open_device
from qconvert.kernels.quantize import kernels_for, reference
from qconvert.methods.quantize_matrix import quantize_matrix
from qconvert.readers.checkpoint import open_quantized
from qconvert.readers.tensors import TensorReader
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import QuantSpec
from qconvert.targets import TARGETS
from tests.support.checkpoints import (
    contents,
    flip_in_tensor,
    llama_config,
    llama_tensors,
    relative_error,
    resave,
    write_folder,
)
from tests.support.optional import require
from tests.support.paths import ROOT
from tests.support.peers import autoawq, kitchen_layout, quanto_v2_packing

CT = "compressed-tensors"
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def wide_folder(tmp_path):
    config = llama_config(hidden=128, inner=384)
    return write_folder(tmp_path / "wide", llama_tensors(config), config, shards=2)


@pytest.fixture
def moe_folder(tmp_path, tensors):
    experts = {
        name.replace(".mlp.", f".mlp.experts.{expert}."): tensor.clone()
        for name, tensor in tensors.items()
        for expert in range(2)
    }
    return write_folder(tmp_path / "mixture", experts, llama_config() | {"model_type": "qwen3_moe"})


def stored(output):
    files = output.glob("model*.safetensors") if output.is_dir() else [output]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def config_of(output):
    return json.loads((output / "config.json").read_text())["quantization_config"]


def weight_of(output, name):
    converted = open_quantized(output)
    return TensorReader(converted, open_device("cpu")).weight(converted.entries[name])


@pytest.mark.parametrize(
    ("layout", "scheme"),
    [
        *(("bnb", scheme) for scheme in ("nf4", "fp4-f32", "int8-row", "int8-global")),
        *((CT, scheme) for scheme in ("int3", "int4-sym", "int7:row", "fp8-block", "nvfp4", "mxfp4")),
        *(("gptq", scheme) for scheme in ("int2", "int3", "int4-sym", "int8")),
        *(("comfyui", scheme) for scheme in ("fp8:tensor", "int8-row", "nvfp4")),
        ("awq", "int4"),
        ("awq-v2", "int4:128"),
    ],
)
def test_a_codec_round_trips_without_loss(layout, scheme, device):
    layout, kernels = TARGETS[layout], kernels_for(device)
    matrix = torch.randn(160, 384, device=device)
    matrix[:4] = matrix[:4].abs()  # zero points of 0, which GPTQ cannot store
    matrix[4] = 0
    qspec = QuantSpec(layout.codec.with_storable_scales(parse_scheme(scheme), [matrix.shape]), (160, 384))
    weight = quantize_matrix(matrix, qspec, "search", kernels)
    parts = layout.codec.write(weight, kernels)
    for key, spec in layout.codec.parts("a.weight", qspec).items():
        assert (parts[key].shape, parts[key].nbytes) == (spec.shape, spec.nbytes)
    torch.testing.assert_close(
        layout.codec.read(qspec, parts, kernels).decode(kernels), weight.decode(kernels), rtol=3e-7, atol=0
    )


@pytest.mark.parametrize(
    ("layout", "scheme", "loader"),
    [
        ("bnb", "nf4 +balance", "bitsandbytes"),
        (CT, "int4-sym +balance", "vllm serve"),
        ("awq", "int4 +balance", "vllm serve"),
        ("awq-v2", "int4:128 +balance", "gptqmodel"),
        ("gptq", "int4-sym +balance", "vllm serve"),
        ("comfyui", "fp8:tensor", "ComfyUI"),
    ],
)
def test_each_layout_has_a_default_scheme(layout, scheme, loader, wide_folder):
    report = qconvert.quantize(wide_folder, layout=layout)
    assert {tensor.scheme for tensor in report.quantized} == {scheme} and len(report.quantized) == 14
    assert loader in report.loading[0] and str(report.path) in report.loading[0]
    assert qconvert.verify(report.path, wide_folder).ok
    assert report.error.relative < qconvert.quantize(wide_folder, "plain", layout=layout, method="rtn").error.relative


@pytest.mark.parametrize(
    ("options", "message", "works"),
    [
        ({"layout": "bnb", "scheme": "int4"}, "cannot hold int4.*Use -s nf4", {"scheme": "nf4"}),
        ({"layout": "bnb", "group_size": 48}, "do not support 48. Valid sizes: 64, 32", {"group_size": 32}),
        ({"layout": "bnb", "set": "*.mlp=int8"}, "one number of bits", {"set": "*.mlp=fp4"}),
        ({"layout": "bnb", "activations": "fp8"}, "does not support --activations fp8", {"activations": "int8"}),
        ({"layout": CT, "scheme": "nf4"}, "Use -s int4-sym", {"scheme": "int4-sym"}),
        ({"layout": CT, "scheme": "int8-global"}, "per-group or per-channel", {"scheme": "int8-row"}),
        ({"layout": CT, "scheme": "nvfp4:32"}, "cannot hold nvfp4:32", {"scheme": "nvfp4"}),
        ({"layout": CT, "scheme": "int4:128"}, "128 does not divide .* Valid sizes: 64, 32", {"scheme": "int4:32"}),
        ({"layout": CT, "scheme": "int4", "activations": "int8"}, "Use -s int8-row", {"scheme": "int8-row"}),
        ({"layout": CT, "hadamard": True}, "does not support --hadamard", {"layout": "native"}),
        ({"layout": CT, "set": "*.v_proj=int8"}, "fuse them.*q_proj", {"set": "*.[qkv]_proj=int8"}),
        ({"layout": CT, "set": "*embed_tokens=int8"}, "cannot hold .*embed_tokens", {"layout": "native"}),
        ({"layout": "awq", "skip": "*.up_proj"}, "fuse them.*gate_proj", {"skip": ["*.up_proj", "*.gate_proj"]}),
        ({"layout": "gptq", "scheme": "int5"}, "2-, 3-, 4- and 8-bit", {"scheme": "int3"}),
        ({"layout": "gptq", "set": "*.mlp=int4"}, "one integer type", {"scheme": "int4"}),
        ({"layout": "awq-v2"}, "Nothing would be quantized", {"layout": "awq"}),
        ({"layout": "comfyui", "scheme": "fp8:row"}, "Use -s fp8:tensor", {"scheme": "fp8"}),
        ({"layout": "comfyui", "group_size": 32}, "Drop --group-size", {"group_size": None}),
        ({"layout": "comfyui", "rank": 4}, "does not support --rank", {"layout": "bnb"}),
    ],
    ids=str,
)
def test_a_refusal_names_a_choice_that_works(options, message, works, source_folder):
    with pytest.raises(qconvert.QConvertError, match=message):
        qconvert.quantize(source_folder, dry_run=True, **options)
    assert qconvert.quantize(source_folder, dry_run=True, **options | works).quantized


def test_architectures_that_a_runtime_would_misread(source_folder):
    for model_type, layout, message in [
        ("gpt_neox", "awq", "scaled activation"),
        ("falcon", "gptq", "own Linear"),
        ("llama4_text", "bnb", "random ones"),
    ]:
        (source_folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        with pytest.raises(qconvert.QConvertError, match=message):
            qconvert.quantize(source_folder, layout=layout)
    (source_folder / "config.json").write_text('{"_class_name": "FluxTransformer2DModel"}')
    report = qconvert.quantize(source_folder, layout=CT, dry_run=True)
    assert any("diffusers does not load" in note for note in report.notes)
    assert all(line.startswith("qconvert.") for line in report.loading)


def test_diffusers_expects_exactly_the_layers_that_are_quantized():
    """Its loader needs a GPU, so this runs only the step that selects the layers."""
    diffusers, bnb = require("diffusers"), require("bitsandbytes")
    from diffusers.quantizers import DiffusersAutoQuantizer

    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 48, "freq_dim": 32, "ffn_dim": 64}
    (model := diffusers.WanTransformer3DModel(num_layers=1, **sizes)).save_pretrained("wan")
    report = qconvert.quantize("wan", layout="bnb")
    assert report.loading[0].startswith("diffusers.WanTransformer3DModel.from_pretrained(")
    quantizer = DiffusersAutoQuantizer.from_config(config_of(report.path))
    quantizer.preprocess_model(model, device_map=None, keep_in_fp32_modules=model._keep_in_fp32_modules)
    expected = {f"{name}.weight" for name, layer in model.named_modules() if isinstance(layer, bnb.nn.Linear4bit)}
    assert expected == {tensor.name for tensor in report.quantized}


def test_experts(moe_folder):
    def plan(layout, **options):
        report = qconvert.quantize(moe_folder, layout=layout, dry_run=True, **options)
        warned = any("transformers cannot load this: it would run with wrong experts" in note for note in report.notes)
        assert warned != any("transformers" in line for line in report.loading)
        return sum(tensor.role == "expert" for tensor in report.quantized), warned

    assert plan("bnb") == (0, False)
    assert plan(CT) == plan(CT, scheme="mxfp4") == (12, False)
    assert plan("awq") == plan("gptq") == plan(CT, scheme="nvfp4") == (12, True)
    assert plan(CT, skip="*.experts") == (0, True)
    for options, message in [({"scheme": "int4"}, "Use -s int4-sym"), ({"skip": "*.experts.1"}, "the other experts")]:
        with pytest.raises(qconvert.QConvertError, match=message):
            plan(CT, **options)


def test_a_layer_that_cannot_be_packed_keeps_those_that_are_fused_with_it(source_file):
    resave(source_file, lambda tensors: tensors.update({"model.layers.0.self_attn.k_proj.weight": torch.randn(12, 64)}))
    report = qconvert.quantize(source_file, layout="awq", dry_run=True)
    assert {tensor.name.split(".")[-2] for tensor in report.kept()["fused with a kept layer"]} == {"q_proj", "v_proj"}


def test_a_skip_list_entry_does_not_match_a_longer_name():
    quantizers = require("transformers.quantizers.quantizers_utils")
    tensors = {f"net.0.{name}.weight": torch.randn(64, 64) for name in ("fc1", "fc10")}
    output = qconvert.quantize(write_folder(Path("net"), tensors, {}), layout="bnb", skip="net.0.fc1").path
    skips = config_of(output)["llm_int8_skip_modules"]
    assert [quantizers.should_convert_module(f"net.0.{name}", skips) for name in ("fc1", "fc10")] == [False, True]


@pytest.mark.parametrize("method", ["search", "rtn"])
def test_fused_nvfp4_layers_share_their_global_scale(method, source_file):
    resave(source_file, lambda tensors: tensors["model.layers.0.self_attn.k_proj.weight"].mul_(9))
    report = qconvert.quantize(source_file, layout=CT, scheme="nvfp4", method=method)
    scales = {
        name.split(".")[4]: t.item() for name, t in stored(report.path).items() if "0.self" in name and "global" in name
    }
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"] < scales["o_proj"]
    assert report.worst()[0].error.relative < 0.11


def test_gptq_avoids_zero_points_that_would_carry_into_the_next_field():
    save_file({"layers.0.a.weight": (weight := torch.rand(32, 64))}, "positive.safetensors")
    output = qconvert.quantize("positive.safetensors", layout="gptq", scheme="int4", method="rtn").path
    assert (stored(output)["layers.0.a.qzeros"].view(torch.uint8) == 0xEE).all()
    assert relative_error(qconvert.load_state_dict(output)["layers.0.a.weight"], weight) < 0.05


def test_awq_v2_matches_quanto_and_autoawq(wide_folder):
    output = qconvert.quantize(wide_folder, layout="awq-v2").path
    ours = {key: stored(output)[f"{DOWN}.{key}"] for key in ("qweight", "scales", "qzeros")}
    plain = weight_of(qconvert.quantize(wide_folder, layout="awq", group_size=128).path, f"{DOWN}.weight")
    codes, zeros = reference.unpack(plain.codes, 384, 4), reference.unpack(plain.zero, 3, 4)
    assert torch.equal(ours["qweight"], quanto_v2_packing(codes))
    assert torch.equal(ours["scales"][:3], plain.scale.T) and torch.equal(ours["qzeros"][:3], -(plain.scale * zeros).T)

    linear = torch.nn.Linear(384, 128, bias=False)
    linear.weight.data = plain.decode(reference)
    layer = autoawq("modules.linear.gemv_fast").WQLinear_GEMVFast
    theirs = layer.from_linear(linear, 4, 128, scales=plain.scale.float(), zeros=zeros.float()).state_dict()
    assert theirs.keys() == ours.keys() and all(torch.equal(theirs[key], ours[key]) for key in ours)


def test_awq_v2_refuses_shifts_beyond_float16():
    save_file({"a.0.weight": torch.randn(8, 128) * 5e4}, "large.safetensors")
    with pytest.raises(qconvert.QConvertError, match=r"a\.0\.weight cannot be stored.*float16"):
        qconvert.quantize("large.safetensors", layout="awq-v2")


@pytest.mark.parametrize("scheme", ["fp8", "fp8-e5m2", "int8", "int8-global", "nvfp4"])
def test_comfy_kitchen_decodes_the_comfyui_layout(scheme):
    shapes = {"blocks.1.qkv": (400, 80), "blocks.1.proj": (16, 16), "first_stage_model.mid.0.q": (32, 32)}
    source = write_folder(Path("dit"), {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}, {}, 2)
    output = qconvert.quantize(source, layout="comfyui", scheme=scheme).path
    assert output.is_file() and qconvert.verify(output, source).ok
    tensors, ours = load_file(output), qconvert.load_state_dict(output)
    assert {name.removesuffix(".comfy_quant") for name in tensors if "comfy" in name} == {*list(shapes)[:2]}
    for module in list(shapes)[:2]:
        marker, scale = json.loads(bytes(tensors[f"{module}.comfy_quant"])), tensors[f"{module}.weight_scale"]
        kitchen, scales = kitchen_layout(marker["format"]), {"scale": scale}
        if marker["format"] == "nvfp4":
            scales = {"scale": tensors[f"{module}.weight_scale_2"], "block_scale": scale}
        parameters = kitchen.Params(orig_dtype=torch.float32, orig_shape=shapes[module], **scales)
        theirs = kitchen.dequantize(tensors[f"{module}.weight"], parameters)
        torch.testing.assert_close(theirs, ours[f"{module}.weight"], rtol=1e-6, atol=0)


def test_activations_are_recorded_only_for_matmul_layers(source_folder):
    Path("r.toml").write_text('[[override]]\nmatch = "*.down_proj"\nactivations = "none"')
    options = {"scheme": "int8-row", "recipe": "r.toml", "set": "model.embed_tokens=int8-row"}
    report = qconvert.quantize(source_folder, activations="int8", **options)
    qspecs = {name: entry.qspec for name, entry in open_quantized(report.path).entries.items() if entry.qspec}
    assert {name.split(".")[-2] for name, qspec in qspecs.items() if not qspec.activations} == {
        "down_proj",
        "embed_tokens",
    }
    assert {tensor.scheme for tensor in report.quantized} == {"int8-row", "int8-row +int8-activations"}
    plain = qconvert.load_state_dict(qconvert.quantize(source_folder, "plain", **options).path)
    assert all(torch.equal(tensor, plain[name]) for name, tensor in qconvert.load_state_dict(report.path).items())
    with pytest.raises(qconvert.QConvertError, match="Choose from: int8, fp8"):
        qconvert.quantize(source_folder, activations="int4")


@pytest.mark.parametrize(("kind", "format_name"), [("int8", "int-quantized"), ("fp8", "float-quantized")])
def test_activations_pick_the_scheme_that_goes_with_them(kind, format_name, source_folder):
    (group,) = config_of(qconvert.quantize(source_folder, layout=CT, activations=kind).path)["config_groups"].values()
    assert (group["format"], group["input_activations"]["strategy"]) == (format_name, "token")
    for asked in (kind, None):
        output = qconvert.quantize(source_folder, f"{asked}", layout="comfyui", scheme=kind, activations=asked).path
        marker = json.loads(bytes(load_file(output)[f"{DOWN}.comfy_quant"]))
        assert marker.get("full_precision_matrix_mult", False) == (asked is None)


@pytest.mark.parametrize(("layout", "folder"), [("bnb", ""), (CT, "adapter")])
def test_the_adapter_is_part_of_the_checkpoint(layout, folder, source_folder):
    report = qconvert.quantize(source_folder, "out", layout=layout, rank=8)
    assert report.error.relative < 0.9 * qconvert.quantize(source_folder, "bare", layout=layout).error.relative
    without = stored(Path("bare"))
    assert all(torch.equal(tensor, without[name]) for name, tensor in stored(report.path).items())
    assert qconvert.verify("out", source_folder).error.relative == pytest.approx(report.error.relative)
    assert contents(dequantize("out", "plain").path).keys() == contents(source_folder).keys() | {"README.md"}

    def kinds():
        return {problem.kind for problem in qconvert.verify("out").problems}

    adapter = Path("out", folder, "adapter_model.safetensors")
    flip_in_tensor(adapter, f"base_model.model.{DOWN}.lora_A.weight")
    assert kinds() == {"checksum"}
    resave(adapter, lambda tensors: tensors.update(stray=torch.ones(1)))
    assert "extra" in kinds()
    other = qconvert.quantize(source_folder, "other", layout=layout, rank=8, method="rtn").path
    adapter.write_bytes((other / folder / adapter.name).read_bytes())
    assert kinds() == {"damaged"}
    adapter.unlink()
    with pytest.raises(qconvert.IntegrityError, match=r"adapter .* is missing"):
        qconvert.load_state_dict("out")
    qconvert.quantize(source_folder, "out", layout=layout, rank=8, overwrite=True)
    qconvert.quantize(source_folder, "out", layout=layout, overwrite=True)
    assert not adapter.exists()


def test_an_adapter_that_would_not_be_applied_is_refused(source_folder, tensors):
    bare = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    (source_folder / "adapter_model.safetensors").write_bytes(b"")
    for source, message in [
        (source_folder / "model-00001-of-00003.safetensors", "in a model's folder"),
        (write_folder(Path("bare"), bare, llama_config()), "puts a prefix before layers"),
        (write_folder(Path("unknown"), tensors, {}), "a transformers model"),
        (source_folder, "has a LoRA adapter"),
    ]:
        with pytest.raises(qconvert.QConvertError, match=message):
            qconvert.quantize(source, layout="bnb", rank=4)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"layout": "awq"}, CT),
        ({"layout": "gptq"}, "awq"),
        ({"layout": "bnb", "rank": 4}, "native"),
        ({"scheme": "nf4", "balance": False}, "bnb"),
        ({"layout": "comfyui", "scheme": "int8-global"}, CT),
    ],
    ids=str,
)
def test_our_own_output_is_repacked_too(first, second, source_folder):
    source = qconvert.quantize(source_folder, **first).path
    report = qconvert.quantize(source, layout=second)
    assert report.error.relative == 0 and qconvert.verify(report.path, source).ok
    for tensor in report.quantized:
        assert torch.equal(*(weight_of(path, tensor.name).decode(reference) for path in (source, report.path)))
    assert not list(report.path.glob("adapter*"))
    (manifest,) = report.path.glob("qconvert.json") if report.path.is_dir() else [manifest_beside(report.path)]
    jsonschema.validate(*(json.loads(file.read_text()) for file in (manifest, ROOT / "formats/manifest.schema.json")))


def test_repacking_reports_the_error_from_narrower_scales(source_folder):
    source = qconvert.quantize(source_folder, scheme="int8-row").path
    report = qconvert.quantize(source, layout="gptq")
    assert 0 < report.error.relative < 2**-11 and "Rounding their scales" in report.notes[-1]


@pytest.mark.parametrize("name", [f"{DOWN}.qweight", "model.norm.weight"])
def test_damage_in_a_quantized_source_is_not_passed_on(name, source_file):
    flip_in_tensor(source := qconvert.quantize(source_file, layout="awq").path, name)
    with pytest.raises(qconvert.IntegrityError, match=f"{name} .* fails its checksum"):
        qconvert.quantize(source, layout=CT)


@pytest.mark.parametrize("layout", ["bnb", "compressed-tensors"])
@pytest.mark.parametrize("kind", ["biogpt", "albert", "electra", "phimoe"])
def test_heads_and_routers_with_unusual_names_stay_unquantized_in_transformers(kind, layout):
    transformers = require("transformers")
    require("bitsandbytes" if layout == "bnb" else "compressed_tensors")
    sizes = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_local_experts": 4}
    auto = transformers.AutoModelForMaskedLM if kind in ("albert", "electra") else transformers.AutoModelForCausalLM
    auto.from_config(transformers.AutoConfig.for_model(kind, **sizes)).bfloat16().save_pretrained("source")
    path, tokens = qconvert.quantize("source", "out", layout=layout).path, torch.arange(3, 35)[None]
    with torch.no_grad():
        models = (load(path, device_map="cpu") for load in (auto.from_pretrained, qconvert.from_pretrained))
        stock, ours = (model(tokens).logits.float() for model in models)
    assert ((stock - ours).norm(dim=2) / ours.norm(dim=2)).median() < 0.03
