"""`--runtime` and `--tensor-parallel`, in `quantize` and in `verify`. tests/runtimes checks the limits themselves."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import qconvert
from tests.support.checkpoints import llama_config, llama_tensors, write_folder
from tests.support.families import save_family

CT = "compressed-tensors"


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda name: root / name if (root / name).exists() else save_family(name, root / name)


def llama(hidden=256, inner=512, **config):
    config = llama_config(layers=1, hidden=hidden, inner=inner) | config
    return write_folder(Path(f"llama-{hidden}-{inner}"), llama_tensors(config), config)


def plan(source, **options):
    return qconvert.quantize(source, dry_run=True, **options)


def leaves(tensors):
    return {tensor.name.removesuffix(".weight").rpartition(".")[2] for tensor in tensors}


def schemes(report):
    return {tensor.scheme.split()[0] for tensor in report.quantized}


def config_of(report):
    return json.loads((report.path / "config.json").read_text())["quantization_config"]


def without_manifest(path, change=lambda tensors: None):
    """The same tensors, as another tool would have saved them."""
    tensors = load_file(path / "model.safetensors")
    change(tensors)
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    (path / "qconvert.json").unlink()
    return path


@pytest.mark.parametrize(
    ("runtime", "layout", "scheme", "command"),
    [
        ("vllm", CT, "int4-sym", "vllm serve out"),
        ("sglang", CT, "int4-sym", "python -m sglang.launch_server --model-path out"),
        ("transformers", "bnb", "nf4", "transformers.LlamaForCausalLM.from_pretrained('out')"),
    ],
)
def test_a_runtime_picks_the_layout_the_scheme_and_the_command(runtime, layout, scheme, command):
    report = qconvert.quantize(source := llama(), "out", runtime=runtime)
    assert (report.layout, len(report.quantized)) == (layout, 7)
    assert all(name.startswith(scheme) for name in schemes(report))
    [line] = report.loading
    assert line.replace(f"{Path.cwd()}/", "").startswith(command)
    assert qconvert.verify("out", source).ok


def test_transformers_gets_the_native_layout_if_bnb_cannot_do_what_is_asked(family):
    assert plan(family("qwen3_moe"), runtime="transformers").layout == "native"
    source = llama()
    for options in ({"scheme": "int3"}, {"hadamard": True}, {"target_bits": 3.5}):
        assert plan(source, runtime="transformers", **options).layout == "native"


@pytest.mark.parametrize(
    ("name", "conflict", "message", "remedy"),
    [
        ("llama3", {"layout": "native"}, "Use --layout compressed-tensors", {"layout": CT}),
        ("llama3", {"scheme": "nf4"}, r"Use -s int4-sym\.$", {"scheme": "int4-sym"}),
        ("llama3", {"layout": "gptq", "scheme": "int3"}, "Use -s int4-sym", {"scheme": "int4-sym"}),
        ("llama3", {"scheme": "fp8-block", "activations": "none"}, "Use --activations fp8", {"activations": "fp8"}),
        ("llama3", {"hadamard": True}, r"Drop it\.$", {"hadamard": None}),
        ("llama3", {"tensor_parallel": 3}, "4 attention heads.*Use --tensor-parallel 2", {"tensor_parallel": 2}),
        ("llama3", {"tensor_parallel": 4, "group_size": 128}, "Valid sizes: 64, 32", {"group_size": 64}),
        ("llama3", {"tensor_parallel": 4, "scheme": "fp8-block"}, "Use --tensor-parallel 1", {"tensor_parallel": 1}),
        ("qwen3_moe", {"scheme": "fp8", "activations": "none"}, "FP8 experts", {"activations": "fp8"}),
        ("qwen3_5", {"skip": "*in_proj_z"}, "in_proj_qkv, .*in_proj_z", {"skip": ["*in_proj_z", "*in_proj_qkv"]}),
        ("llama4", {"scheme": "nvfp4"}, "router weights twice.*Use -s int4-sym", {"scheme": "int4-sym"}),
        ("gpt_oss", {"scheme": "nvfp4"}, "-s mxfp4", {"scheme": "mxfp4"}),
    ],
)
def test_a_conflicting_option_is_refused_with_one_that_works(family, name, conflict, message, remedy):
    with pytest.raises(qconvert.QConvertError, match=message):
        plan(family(name), runtime="vllm", **conflict)
    assert plan(family(name), runtime="vllm", **conflict | remedy).loading[0].startswith("vllm serve")


@pytest.mark.parametrize(
    ("name", "conflict", "message", "remedy"),
    [
        ("qwen3_moe", {"activations": "int8"}, "int8 inputs", {"activations": "fp8"}),
        ("qwen3_moe", {"scheme": "mxfp4"}, "MXFP4 experts", {"scheme": "nvfp4"}),
        ("qwen3_moe", {"layout": "gptq", "skip": "*.experts"}, "all experts quantized", {"layout": CT}),
        ("nemotron_h", {}, "gate projection", {"scheme": "nvfp4"}),
    ],
)
def test_sglang_refuses_experts_that_vllm_loads(family, name, conflict, message, remedy):
    with pytest.raises(qconvert.QConvertError, match=message):
        plan(family(name), runtime="sglang", **conflict)
    assert plan(family(name), runtime="sglang", **conflict | remedy).loading
    assert plan(family(name), runtime="vllm", **conflict).loading


@pytest.mark.parametrize(("options", "kept"), [({}, True), ({"layout": "awq"}, False), ({"scheme": "fp8"}, False)])
def test_a_float_shared_expert_is_not_fused_with_quantized_experts(family, options, kept):
    report = plan(family("glm4_moe"), runtime="sglang", **options)
    assert any("shared_experts" in tensor.name for tensor in report.quantized) != kept
    assert report.loading[0].endswith("--disable-shared-experts-fusion") == kept


@pytest.mark.parametrize(("layout", "scheme"), [("awq", "int4"), ("gptq", "int4-sym"), (CT, "int4")])
def test_each_rank_holds_whole_words_of_packed_rows(layout, scheme):
    options = {"runtime": "vllm", "tensor_parallel": 2, "skip": "*down_proj"}
    source = llama(inner=520)
    with pytest.raises(qconvert.QConvertError, match=r"each rank's 260 outputs .* multiple of 8"):
        plan(source, layout=layout, scheme=scheme, **options)
    assert "up_proj" in leaves(plan(source, layout=CT, scheme="int4-sym", **options).quantized)


def test_module_lists_hold_under_the_names_that_servers_use(family):
    def config(name, layout, **options):
        return config_of(qconvert.quantize(family(name), name + layout, runtime="vllm", layout=layout, **options))

    gptq = config("gemma4_moe", "gptq", skip="*.experts")
    [listed], excluded = gptq["modules_in_block_to_quantize"], [rule[2:] for rule in gptq["dynamic"]]
    assert any(name in "language_model.model.layers.1.self_attn.v_proj" for name in listed)  # which does not exist
    for module, is_float in [
        ("vision_tower.encoder.layers.0.renamed", True),
        ("language_model.model.layers.1.moe.experts", True),
        ("language_model.model.layers.1.mlp.down_proj", False),
    ]:
        assert any(re.match(pattern, module) for pattern in excluded) == is_float
    skipped = config("mistral3", "awq", skip="*.mlp")["modules_to_not_convert"]
    for module, is_float in [
        ("vision_tower.transformer.layers.0.attention.proj", True),
        ("layers.0.mlp.gate_up_proj", True),
        ("layers.0.self_attn.qkv_proj", False),
    ]:
        assert any(name in module for name in skipped) == is_float


def test_bad_values_and_sources_are_refused(source_file):
    for options, message in [
        ({"runtime": "vlm"}, "Choose from: vllm"),
        ({"runtime": "vllm"}, "needs a config.json"),
        ({"tensor_parallel": 2}, "needs --runtime vllm or sglang"),
        ({"runtime": "vllm", "tensor_parallel": 0}, "at least 1"),
    ]:
        with pytest.raises(qconvert.QConvertError, match=message):
            plan(source_file, **options)


def test_a_recipe_keeps_the_runtime_and_a_flag_replaces_it():
    source = llama()
    plan(source, runtime="vllm", tensor_parallel=2, write_recipe="saved.toml")
    assert plan(source, recipe="saved.toml").loading[0].endswith("--tensor-parallel-size 2")
    assert plan(source, recipe="saved.toml", runtime="sglang").loading[0].endswith("--tp-size 2")
    Path("short.toml").write_text('runtime = "vllm"')
    assert plan(source, recipe="short.toml", runtime="transformers").layout == "bnb"


@pytest.mark.parametrize(("ranks", "group"), [(1, 64), (2, 64), (4, 32)])
def test_each_rank_holds_whole_groups(ranks, group):
    config = config_of(qconvert.quantize(llama(inner=384), runtime="vllm", tensor_parallel=ranks))
    assert config["config_groups"]["group_0"]["weights"]["group_size"] == group


def test_a_slice_that_no_group_size_divides_is_refused():
    with pytest.raises(qconvert.QConvertError, match=r"each rank's 80 inputs of .*down_proj.*--tensor-parallel 1"):
        plan(llama(inner=320), runtime="vllm", tensor_parallel=4)


def test_a_command_that_would_fail_is_not_printed(family):
    def runtimes(name, **options):
        report = plan(family(name), **options)
        warned = {match[1] for note in report.notes if (match := re.match(r"WARNING: (\w+) cannot load", note))}
        return {re.match(r"\w+", line)[0] for line in report.loading}, warned

    assert runtimes("llama3", layout=CT) == ({"vllm", "transformers"}, set())
    assert runtimes("llama3", layout=CT, scheme="fp8-block") == ({"transformers"}, {"vLLM"})
    assert runtimes("llama4", layout=CT) == ({"vllm"}, {"transformers"})
    assert runtimes("qwen3_5_moe", layout=CT, scheme="fp8") == ({"qconvert"}, {"vLLM", "transformers"})


def test_servers_get_fp8_inputs_where_they_need_them(family):
    def inputs(name, scheme):
        config = config_of(qconvert.quantize(family(name), f"{name}-{scheme}", runtime="vllm", scheme=scheme))
        return config["config_groups"]["group_0"]["input_activations"] is not None

    assert inputs("llama3", "fp8-block") and inputs("qwen3_moe", "fp8") and not inputs("llama3", "fp8")


@pytest.mark.parametrize(
    ("name", "options", "kept", "quantized"),
    [
        ("qwen3_5", {"scheme": "fp8-block"}, {"in_proj_a", "in_proj_b"}, {"in_proj_qkv", "in_proj_z"}),
        ("deepseek_v3", {}, {"kv_b_proj"}, {"q_b_proj", "kv_a_proj_with_mqa"}),
        ("deepseek_v3", {"scheme": "fp8-block"}, set(), {"kv_b_proj", "kv_a_proj_with_mqa"}),
        ("llama4", {"scheme": "int4"}, {"q_proj", "k_proj", "v_proj"}, {"o_proj", "gate_up_proj"}),
    ],
)
def test_layers_that_a_server_needs_in_floats_are_kept(family, name, options, kept, quantized):
    found = leaves(plan(family(name), runtime="vllm", **options).quantized)
    assert quantized <= found and not kept & found


def test_only_the_last_member_of_a_fused_layer_may_end_inside_a_block():
    found = leaves(plan(llama(hidden=384, inner=512), runtime="vllm", scheme="fp8-block").quantized)
    assert found == {"o_proj", "gate_proj", "up_proj", "down_proj"}  # k_proj has 192 rows


def test_sglang_keeps_layers_that_marlin_cannot_tile():
    source = llama(inner=576)
    assert "down_proj" in leaves(plan(source, runtime="vllm").quantized)
    assert leaves(plan(source, runtime="vllm").quantized) - leaves(plan(source, runtime="sglang").quantized) == {
        "down_proj"
    }


def test_every_group_of_a_mixed_model_names_its_layers():
    groups = config_of(qconvert.quantize(llama(), runtime="sglang", set="*.mlp=int8-sym"))["config_groups"].values()

    def bits(module):
        name = f"model.layers.0.{module}"
        return [g["weights"]["num_bits"] for g in groups if any(re.match(t[3:], name) for t in g["targets"])]

    assert not any("Linear" in group["targets"] for group in groups)
    assert [bits("mlp.gate_up_proj"), bits("mlp.down_proj"), bits("self_attn.qkv_proj")] == [[8], [8], [4]]


def test_float_experts_are_listed_under_the_names_that_servers_look_up(family):
    options = {"runtime": "vllm", "skip": "*.experts"}
    ignore = config_of(qconvert.quantize(family("qwen3_5_moe"), "ct", **options))["ignore"]
    patterns = [pattern[3:] for pattern in ignore if pattern.startswith("re:")]
    assert any(re.match(p, "language_model.model.layers.1.mlp.experts.0.gate_proj") for p in patterns)
    assert not any(re.match(p, "language_model.model.layers.1.mlp.shared_expert.gate_proj") for p in patterns)
    awq = config_of(qconvert.quantize(family("mixtral"), "awq", layout="awq", **options))
    assert "model.layers.0.block_sparse_moe.experts" in awq["modules_to_not_convert"]


def test_notes_on_mxfp4_and_on_a_model_that_stays_mostly_unquantized():
    source = llama()
    assert any("Blackwell" in note for note in plan(source, runtime="vllm", scheme="mxfp4").notes)
    assert not any("WARNING" in note for note in plan(source, runtime="vllm").notes)
    [warning] = [note for note in plan(source, runtime="vllm", skip="*.mlp").notes if "WARNING" in note]
    assert "69% of the model's bytes are not quantized" in warning and "skipped on request" in warning


@pytest.mark.parametrize(
    ("name", "scheme", "expected"),
    [
        ("llama4", "int4-sym", []),
        ("qwen3_moe", "nvfp4", []),
        ("gpt_oss", "int4-sym", ["vLLM 0.25"]),
    ],
)
def test_faults_of_vllms_expert_code_are_noted(family, name, scheme, expected):
    notes = " ".join(plan(family(name), runtime="vllm", scheme=scheme).notes)
    assert re.findall(r"vLLM 0\.25", notes) == expected


def test_a_fused_set_shares_one_global_scale_and_verify_requires_it(family):
    source = family("qwen3_5")
    tensors, prefix = load_file(source / "model.safetensors"), "model.language_model.layers.0.linear_attn.in_proj_"
    tensors[f"{prefix}z.weight"] *= 8
    source = write_folder(Path("uneven"), tensors, json.loads((source / "config.json").read_text()))
    output = qconvert.quantize(source, runtime="vllm", scheme="nvfp4").path
    stored = load_file(output / "model.safetensors")
    assert torch.equal(stored[f"{prefix}z.weight_global_scale"], stored[f"{prefix}qkv.weight_global_scale"])
    assert qconvert.verify(without_manifest(output)).ok

    stored[f"{prefix}z.weight_global_scale"] *= 2
    save_file(stored, output / "model.safetensors", {"format": "pt"})
    [problem] = qconvert.verify(output).problems
    assert (problem.kind, problem.tensor) == ("runtime", f"{prefix}z.weight")


@pytest.mark.parametrize("third_party", [False, True])
def test_verify_applies_a_runtimes_limits(third_party):
    output = qconvert.quantize(llama(hidden=256, inner=640), layout=CT, group_size=128).path
    if third_party:
        without_manifest(output)

    def messages(**options):
        return [problem.message for problem in qconvert.verify(output, **options).problems]

    assert messages() == messages(runtime="vllm") == messages(runtime="sglang") == []
    assert "each rank's 320 inputs" in messages(runtime="vllm", tensor_parallel=2)[0]
    assert "down_proj.weight must not be quantized" in messages(runtime="sglang", tensor_parallel=2)[-1]
    expected = "ComfyUI does not load the compressed-tensors layout. Use --layout comfyui or gguf."
    assert messages(runtime="comfyui") == [expected]
