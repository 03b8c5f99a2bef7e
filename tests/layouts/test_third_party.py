"""Third-party checkpoints decode as their own tools decode them, and can be verified and repacked."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import qconvert
from qconvert.commands.dequantize import dequantize
from qconvert.commands.inspect import inspect_checkpoint
from tests.support.checkpoints import contents, relative_error, resave
from tests.support.optional import missing, require

require("transformers")
from tests.support.subprocesses import GPTQMODEL, TOKENS, logits_with, run_peer  # noqa: E402

CT = "compressed-tensors"
DOWN = "model.layers.0.mlp.down_proj"
QKV = "model.diffusion_model.blocks.0.qkv"
_SDNQ_TYPES = "int2 uint3 int4 uint4 int5 uint6 int7 int8 uint8 fp8 float8_e5m2 fp6 ufp4 float8_e3m4fn float5_e4m0fn"
_PACKAGES = {
    "bnb": "bitsandbytes", "bnb_layers": "bitsandbytes", "quanto": "optimum", "gptq": "optimum", "fp8": "accelerate",
    "gpt_oss": "accelerate", "comfyui": "comfy_kitchen",
}  # fmt: skip

CASES = {}


def case(name, maker, **options):
    CASES[name] = maker, options


case("bnb-nf4", "bnb", load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
case("bnb-fp4", "bnb", load_in_4bit=True, bnb_4bit_quant_type="fp4")
case("bnb-int8", "bnb", load_in_8bit=True)
case("bnb-gpt2", "bnb", family="gpt2", load_in_4bit=True)
case("bnb-across-rows", "bnb_layers", shapes=[(70, 576), (33, 75)], blocksize=128, compress_statistics=True)
for preset in "W4A16 W4A16_ASYM W8A8 FP8 FP8_DYNAMIC FP8_BLOCK NVFP4 MXFP4A16 MXFP8A16".split():  # noqa: SIM905
    case(f"ct-{preset}", "compressed_tensors", groups={"Linear": preset})
_INT3 = {"num_bits": 3, "symmetric": False, "strategy": "group", "group_size": 32}
case("ct-mixed", "compressed_tensors", groups={"re:.*mlp.*": _INT3, "Linear": "W8A16"})
case("awq", "awq", version="gemm")
case("awq-folded", "awq", version="gemm", fold=True)
case("awq-v2", "awq", version="gemv_fast")
for weights in ("qint8", "qfloat8", "qint4", "qint2"):
    case(f"quanto-{weights}", "quanto", weights=weights)
case("quanto-unet", "quanto", weights="qint4", family="unet")
for kind in _SDNQ_TYPES.split():
    case(f"sdnq-{kind}", "sdnq", weights_dtype=kind)
case("sdnq-svd-hadamard", "sdnq", weights_dtype="uint4", use_svd=True, svd_rank=8, use_hadamard=True)
case("sdnq-svd-bf16", "sdnq", weights_dtype="int4", use_svd=True, svd_rank=8, dtype="bfloat16")
case("sdnq-matmul", "sdnq", weights_dtype="int8", use_svd=True, svd_rank=8, use_quantized_matmul=True)
case("sdnq-tensor", "sdnq", weights_dtype="int6", group_size=-2)
case("sdnq-mixed", "sdnq", weights_dtype="int3", modules_dtype_dict={"minimum_6bit": ["v_proj"], "fp4": ["*.mlp.*"]})
case("sdnq-unet", "sdnq", family="unet", weights_dtype="uint4", quant_conv=True, use_hadamard=True, use_svd=True)
case("fp8-block", "fp8")
case("fp8-ue8m0", "fp8", scale_fmt="ue8m0")
case("fp8-64x128", "fp8", weight_block_size=(64, 128))
case("gpt-oss", "gpt_oss")
for kind in ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise", "nvfp4", "mxfp8"):
    case(f"comfyui-{kind}", "comfyui", kind=kind)
case("comfyui-convrot", "comfyui", kind="int8_tensorwise", per_channel=True, convrot=True, convrot_groupsize=64)
case("comfyui-header", "comfyui", kind="int8_tensorwise", per_channel=True, marked_by="header")
case("comfyui-legacy", "comfyui", kind="float8_e4m3fn", marked_by="scaled_fp8")
# Last, since importing gptqmodel patches other libraries.
case("gptq", "gptq", bits=4, group_size=64)
case("gptq-act-order", "gptq", bits=4, group_size=32, sym=False, desc_act=True)
case("gptq-3", "gptq", bits=3, group_size=32, sym=False)
case("gptq-v2", "gptq", bits=8, group_size=-1, sym=False, v1_zeros=False)


@pytest.fixture(scope="module")
def case_folder(tmp_path_factory):
    """The folder of a case, as make_third_party.py leaves it."""
    scratch = tmp_path_factory.mktemp("third_party")

    def installed(maker):
        return importlib.util.find_spec(_PACKAGES.get(maker, maker)) and (maker != "gptq" or GPTQMODEL.is_dir())

    cases = {name: case for name, case in CASES.items() if installed(case[0])}
    (scratch / "cases.json").write_text(json.dumps(cases))
    run_peer("make_third_party", scratch / "cases.json", gptqmodel=True)

    def folder(name):
        if name not in cases:
            missing(f"the tool behind {name}")
        assert not (failure := scratch / name / "failure.txt").exists(), failure.read_text()
        return scratch / name

    return folder


@pytest.fixture
def copy_of(case_folder):
    return lambda name: shutil.copytree(case_folder(name) / "checkpoint", Path(name))


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


def weights_file(folder):
    (file,) = folder.glob("*.safetensors")
    return file


def load_float32(path):
    return qconvert.load_state_dict(path, dtype=torch.float32)


@pytest.mark.parametrize("name", CASES)
def test_it_decodes_as_its_tool_does_and_passes_verify(name, case_folder, device):
    root = case_folder(name)
    theirs, original = load_file(root / "decoded.safetensors"), load_file(weights_file(root / "original"))
    ours = qconvert.load_state_dict(root / "checkpoint", dtype=torch.float32, device=device)
    assert {key: tensor.shape for key, tensor in ours.items()} == {key: t.shape for key, t in original.items()}
    assert theirs and {tensor.name for tensor in inspect_checkpoint(root / "checkpoint").quantized} == theirs.keys()
    for key, tensor in theirs.items():
        # The tool may round to its dtype more than once. A step of even an 8-bit grid is 0.005.
        assert relative_error(ours[key].cpu(), tensor) <= max(1e-6, torch.finfo(tensor.dtype).eps / 2), key

    report = qconvert.verify(root / "checkpoint", root / "original", device=device)
    # Without llm-compressor, the library gives q, k and v their own global scales, which servers misread.
    expected = {"sdnq-int2": {"error"}, "ct-NVFP4": {"runtime"}}.get(name, set())
    assert {problem.kind for problem in report.problems} <= expected
    if name != "awq-folded":
        for tensor in report.quantized:
            assert tensor.error.relative == pytest.approx(
                relative_error(ours[tensor.name].cpu(), original[tensor.name]), 1e-4
            )


@pytest.mark.parametrize("name", ["bnb-gpt2", "ct-NVFP4", "gptq-act-order", "quanto-qint4", "sdnq-uint4", "gpt-oss"])
def test_dequantize_gives_a_folder_like_the_original(name, case_folder):
    root = case_folder(name)
    plain = dequantize(root / "checkpoint", "plain", dtype="float32").path
    assert contents(plain).keys() <= contents(root / "original").keys() | {"README.md"}
    assert "quantization_config" not in json.loads((plain / "config.json").read_text())
    stored = load_file(plain / "model.safetensors")
    assert all(torch.equal(tensor, stored[key]) for key, tensor in load_float32(root / "checkpoint").items())
    assert qconvert.quantize(plain, dry_run=True).quantized


@pytest.mark.parametrize("name", ["bnb-nf4", "ct-W4A16_ASYM", "awq", "gptq-act-order", "sdnq-uint4", "gpt-oss"])
def test_from_pretrained_runs_it(name, case_folder):
    root = case_folder(name)
    model = qconvert.from_pretrained(root / "checkpoint", dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([TOKENS])).logits[0]
    assert relative_error(logits, logits_with(load_float32(root / "checkpoint"), root / "original")) < 1e-4


def test_verify_undoes_the_scales_that_awq_folded_in(case_folder, copy_of):
    plain = qconvert.verify(case_folder("awq") / "checkpoint", case_folder("awq") / "original")
    assert not any("folded" in note for note in plain.notes)
    original, checkpoint = case_folder("awq-folded") / "original", copy_of("awq-folded")
    name = f"{DOWN}.weight"
    assert relative_error(load_float32(checkpoint)[name], load_file(weights_file(original))[name]) > 0.5
    report = qconvert.verify(checkpoint, original)
    assert report.ok and report.error.relative < 0.3 and any("folded into 16 tensors" in n for n in report.notes)

    # A changed norm is accepted as a fold only if the layers that consume it have changed to match.
    norm, checkpoint = "model.layers.1.input_layernorm.weight", copy_of("awq")
    resave(weights_file(checkpoint), lambda tensors: tensors[norm].mul_(1 + 0.2 * torch.rand(128)))
    report = qconvert.verify(checkpoint, case_folder("awq") / "original")
    assert [(problem.kind, problem.tensor) for problem in report.problems] == [("kept", norm)]


@pytest.mark.parametrize(
    ("damage", "kind", "needs_original"),
    [
        (lambda t: t[f"{DOWN}.qweight"].copy_(t[f"{DOWN}.qweight"].flip(0)), "error", True),
        (lambda t: t[f"{DOWN}.scales"][0, 0].fill_(torch.nan), "damaged", False),
        (lambda t: t[f"{DOWN}.scales"][0, 0].fill_(torch.inf), "damaged", False),
        (lambda t: t["model.embed_tokens.weight"][5].zero_(), "kept", True),
        (lambda t: t.pop("model.norm.weight"), "missing", True),
        (lambda t: t.update(stray=torch.ones(2)), "extra", True),
    ],
)
def test_verify_finds_damage(damage, kind, needs_original, case_folder, copy_of):
    resave(weights_file(checkpoint := copy_of("awq")), damage)
    assert {problem.kind for problem in qconvert.verify(checkpoint, case_folder("awq") / "original").problems} == {kind}
    assert qconvert.verify(checkpoint).ok == needs_original


def test_verify_allows_for_how_transformers_saves_a_model(case_folder, copy_of):
    original = shutil.copytree(case_folder("bnb-gpt2") / "original", Path("original"))

    def as_published(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name).float()
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)

    resave(weights_file(original), as_published)
    checkpoint = copy_of("bnb-gpt2")

    def with_copies(tensors):
        tensors |= {"lm_head.weight": tensors["transformer.wte.weight"].clone(), "lm_head.bias": torch.zeros(320)}

    resave(weights_file(checkpoint), with_copies)
    assert qconvert.verify(checkpoint, original, report="report.html").ok
    assert "transformer.h.0.mlp.c_fc.weight" in Path("report.html").read_text()
    assert not qconvert.verify(checkpoint, original, max_error=0.05).ok


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *(("awq", layout) for layout in (CT, "gptq", "awq-v2", "native")),
        *(("gptq", layout) for layout in (CT, "awq")),
        *(("ct-W4A16_ASYM", layout) for layout in ("awq", "gptq")),
        ("awq-v2", "awq"),
        ("gptq-3", CT),
        ("bnb-nf4", "native"),
        ("bnb-nf4", "bnb"),
        ("bnb-int8", CT),
        ("ct-W8A8", "comfyui"),
        ("ct-NVFP4", "comfyui"),
        ("ct-mixed", "native"),
        ("fp8-block", CT),
        ("fp8-ue8m0", CT),
        ("sdnq-fp6", "native"),
        ("quanto-qint8", CT),
        ("sdnq-svd-bf16", "native"),
        ("comfyui-int8_tensorwise", CT),
        ("gpt-oss", "native"),
    ],
)
def test_repacking_loses_nothing(name, layout, case_folder):
    source = case_folder(name) / "checkpoint"
    report = qconvert.quantize(source, layout=layout)
    assert report.error.relative == 0 and "repacked" in report.notes[-1]
    before, after = load_float32(source), load_float32(report.path)
    assert before.keys() == after.keys() and all(torch.equal(before[key], after[key]) for key in before)
    assert len(report.quantized) == len(inspect_checkpoint(source).quantized)
    assert qconvert.verify(report.path, source).ok


@pytest.mark.parametrize(
    ("name", "options", "why"),
    [
        ("awq", {"layout": "bnb"}, "cannot hold the int4:128"),
        ("awq", {"layout": CT, "scheme": "int8"}, "would be kept"),
        ("awq", {"target_bits": 3.5}, "a budget"),
        ("gptq-act-order", {"layout": CT}, "act-order"),
        ("sdnq-svd-hadamard", {"skip": DOWN}, "uint4 +hadamard +rank8"),
        ("ct-NVFP4", {"layout": CT}, "cannot hold the nvfp4"),
    ],
)
def test_what_cannot_be_repacked_is_requantized_with_a_note(name, options, why, case_folder):
    source = case_folder(name) / "checkpoint"
    report = qconvert.quantize(source, **options)
    assert any("rounded again" in note and why in note for note in report.notes)
    assert 0 < report.error.relative < 0.3 and qconvert.verify(report.path, source).ok
    assert not {"quantization_config.json", "quantize_config.json"} & contents(report.path).keys()


def test_repacking_with_overrides(case_folder):
    source = case_folder("awq") / "checkpoint"
    output = qconvert.quantize(source, layout=CT, scheme="int4", set="*.o_proj=int8", skip=DOWN).path
    before, after = load_float32(source), load_float32(output)
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {f"{DOWN}.weight", *(f"model.layers.{i}.self_attn.o_proj.weight" for i in range(2))}
    assert torch.equal(after[f"{DOWN}.weight"], before[f"{DOWN}.weight"].half().float())
    assert qconvert.verify(output, source).ok


def _setting(**values):
    return lambda folder: edit_config(folder, lambda config: config.update(values))


def _tensors(change):
    return lambda folder: resave(weights_file(folder), change)


def _marker(**marker):
    data = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
    return _tensors(lambda tensors: tensors.update({f"{QKV}.comfy_quant": data}))


def _extra(name):
    return _tensors(lambda tensors: tensors.update({name: torch.ones(4)}))


def _group(**values):
    return lambda folder: edit_config(folder, lambda config: config["config_groups"]["group_0"].update(values))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", _setting(quant_method="hqq"), "quant_method is 'hqq'"),
        ("awq", _setting(version="gemv"), "version is 'gemv'"),
        ("awq", _setting(bits=8), "8 bits"),
        ("awq", _setting(group_size=64), r"scales is F16 \[\d+, \d+\], not"),
        ("awq", _tensors(lambda t: t.pop(f"{DOWN}.qzeros")), f"{DOWN}.qzeros is missing"),
        ("awq", _tensors(lambda t: t.update({"h.0.mlp.act.scales": torch.ones(4)})), "scales the activation"),
        ("awq", lambda folder: (folder / "config.json").unlink(), "needs the quantization_config"),
        ("gptq", _setting(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        ("gptq", _setting(bits=8), "not those of 8 bits"),
        ("gptq", _setting(dynamic=7), "malformed"),
        ("gptq-act-order", _tensors(lambda t: t[f"{DOWN}.g_idx"][0].fill_(99)), "no scales for"),
        ("ct-W4A16", _setting(transform_config={"config_groups": {"v": {}}}), "transform_config"),
        ("ct-W4A16", _setting(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ("ct-W4A16", _group(format="marlin-24"), "marlin-24"),
        ("ct-mixed", _setting(version="0.17.0"), "before 0.18"),
        ("bnb-int8", _tensors(lambda t: t[f"{DOWN}.weight_format"].fill_(2)), "tile order"),
        ("bnb-fp4", _tensors(lambda t: t.pop(f"{DOWN}.weight.quant_state.bitsandbytes__fp4")), "absmax"),
        ("sdnq-uint4", _setting(use_codebook=True), "use_codebook"),
        ("sdnq-uint4", _setting(weights_dtype="uint12"), "uint12"),
        ("quanto-qint4", lambda folder: (folder / "config.json").unlink(), "do not give its weights' shapes"),
        ("fp8-block", _setting(weight_block_size=[64, 128]), "weight_scale_inv is F32"),
        ("fp8-block", _tensors(lambda t: t.pop(f"{DOWN}.weight_scale_inv")), "F8_E4M3, and has no scales"),
        *(
            (name, _extra(f"{DOWN}.{part}"), f"{part} is an unknown part of the quantized weight {DOWN}.weight")
            for name in ("awq", "gptq", "ct-W4A16", "bnb-nf4", "bnb-int8", "sdnq-uint4", "quanto-qint8", "fp8-block")
            for part in ("pre_quant_scale", "input_quantizer._pre_quant_scale")
        ),
        ("gpt-oss", _extra("model.layers.0.mlp.experts.down_proj_offsets"), "down_proj_offsets is an unknown part"),
        ("comfyui-nvfp4", _extra(f"{QKV}.smooth_factor"), "smooth_factor is an unknown part"),
        ("comfyui-nvfp4", _extra(f"{QKV}.pre_quant_scale"), r"pre_quant_scale is F32 \[4\], not"),
        ("comfyui-nvfp4", _marker(format="convrot_w4a4"), "format 'convrot_w4a4'"),
        ("comfyui-nvfp4", _marker(format="nvfp4", smoothing=True), "smoothing"),
    ],
)
def test_a_variant_that_is_not_understood_is_refused_by_name(name, change, message, copy_of):
    change(checkpoint := copy_of(name))
    for function in (qconvert.load_state_dict, qconvert.verify, qconvert.quantize):
        with pytest.raises(qconvert.QConvertError, match=message):
            function(checkpoint)
    assert "listed as they are stored" in inspect_checkpoint(checkpoint).notes[0]


@pytest.mark.parametrize("name", ["comfyui-nvfp4", "comfyui-convrot"])
def test_pre_quant_scale_multiplies_the_input(name, case_folder, copy_of):
    scale, x = torch.rand(192) + 0.5, torch.randn(3, 192)
    resave(weights_file(checkpoint := copy_of(name)), lambda t: t.update({f"{QKV}.pre_quant_scale": scale}))
    expected = (x * scale) @ load_file(case_folder(name) / "decoded.safetensors")[f"{QKV}.weight"].T
    loaded = load_float32(checkpoint)
    assert loaded.keys() == {f"{QKV}.weight", f"{QKV}.bias"}
    assert relative_error(x @ loaded[f"{QKV}.weight"].T, expected) < 1e-5
    converted = load_float32(qconvert.quantize(checkpoint, layout="comfyui", scheme="int8").path)
    assert converted.keys() == loaded.keys() and relative_error(x @ converted[f"{QKV}.weight"].T, expected) < 0.02


def test_a_wrong_gptq_label_is_noticed(case_folder, copy_of):
    _setting(checkpoint_format="gptq_v2")(checkpoint := copy_of("gptq"))
    with pytest.raises(qconvert.QConvertError, match=r"checkpoint_format.* may be wrong"):
        qconvert.load_state_dict(checkpoint)
    assert {problem.kind for problem in qconvert.verify(checkpoint, case_folder("gptq") / "original").problems} == {
        "damaged"
    }


def test_a_config_in_a_file_of_its_own(case_folder, copy_of):
    config = json.loads(((checkpoint := copy_of("awq")) / "config.json").read_text())
    del config["quantization_config"]
    (checkpoint / "config.json").write_text(json.dumps(config))
    (checkpoint / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 128, "version": "GEMM"}')
    assert torch.equal(
        load_float32(checkpoint)[f"{DOWN}.weight"], load_float32(case_folder("awq") / "checkpoint")[f"{DOWN}.weight"]
    )


@pytest.mark.parametrize(
    ("name", "config", "renamed"),
    [
        ("ct-FP8_DYNAMIC", {"quant_method": "fbgemm_fp8"}, {}),
        ("ct-FP8", {"quant_method": "fp8"}, {}),
        ("awq-v2", {"version": "llm-awq"}, {"qzeros": "scaled_zeros"}),
    ],
)
def test_formats_that_differ_only_in_their_names(name, config, renamed, case_folder, copy_of):
    def rename(tensors):
        for key in list(tensors):
            module, _, part = key.rpartition(".")
            tensors[f"{module}.{renamed.get(part, part)}"] = tensors.pop(key)

    _setting(**config)(checkpoint := copy_of(name))
    resave(weights_file(checkpoint), rename)
    expected, found = load_float32(case_folder(name) / "checkpoint"), load_float32(checkpoint)
    assert expected.keys() == found.keys() and all(torch.equal(found[key], expected[key]) for key in expected)


def test_reordered_groups_in_compressed_tensors(case_folder, copy_of):
    def swap_groups(tensors):
        tensors[f"{DOWN}.weight_g_idx"] = 1 - torch.arange(256, dtype=torch.int32) // 128
        tensors[f"{DOWN}.weight_scale"] = tensors[f"{DOWN}.weight_scale"].flip(1)

    resave(weights_file(checkpoint := copy_of("ct-W4A16")), swap_groups)
    assert torch.equal(
        load_float32(checkpoint)[f"{DOWN}.weight"],
        load_float32(case_folder("ct-W4A16") / "checkpoint")[f"{DOWN}.weight"],
    )
