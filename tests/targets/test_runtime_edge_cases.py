"""`--runtime` together with budgets, recipes, `--set` and quantized sources."""

from pathlib import Path

import pytest

import qconvert
from tests.support.families import save_family
from tests.targets.test_runtimes import CT, leaves, llama, plan, without_manifest


@pytest.mark.parametrize("bits", [4.25, 4.5])
def test_a_budget_stays_in_the_native_layout(bits):
    assert plan(llama(hidden=64, inner=128), runtime="transformers", target_bits=bits).layout == "native"


def test_a_recipe_may_leave_the_runtime_to_a_flag():
    Path("recipe.toml").write_text("tensor_parallel = 2")
    assert plan(llama(), recipe="recipe.toml", runtime="vllm").loading[0].endswith("--tensor-parallel-size 2")


def test_a_set_that_cannot_be_applied_gets_a_note(tmp_path):
    report = plan(save_family("qwen3_5", tmp_path / "model"), layout=CT, set="*in_proj_a=int8-row")
    assert any(note.startswith("--set was not applied to 1 tensor") for note in report.notes)


def test_nvfp4_is_repacked_if_its_fused_layers_share_their_scale():
    source = llama()
    shared = qconvert.quantize(source, "shared", runtime="vllm", scheme="nvfp4", method="rtn").path
    assert qconvert.quantize(shared, "again", runtime="vllm").error.relative == 0
    unshared = qconvert.quantize(source, "unshared", scheme="nvfp4", method="rtn").path
    assert any("rounded again" in note for note in plan(unshared, runtime="vllm").notes)


def test_without_a_runtime_a_stack_that_no_server_loads_is_kept(tmp_path):
    report = plan(save_family("gpt_oss", tmp_path / "model"), layout="awq")
    assert "gate_up_proj" not in leaves(report.quantized) and "q_proj" in leaves(report.quantized)
    assert any("experts that vLLM cannot load" in note for note in report.notes)


def test_no_transformers_line_for_experts_that_another_tool_split(tmp_path):
    output = qconvert.quantize(save_family("qwen3_vl_moe", tmp_path / "model"), runtime="vllm", method="rtn").path
    source = without_manifest(output)
    assert [line.split()[0] for line in plan(source, layout=CT).loading] == ["vllm"]
    assert not any("from_pretrained" in line for line in plan(source).loading)
    with pytest.raises(qconvert.QConvertError, match="needs this model's experts as 3-D stacks"):
        plan(source, runtime="transformers")


def test_splitting_a_fused_set_is_only_a_warning_in_an_unknown_architecture():
    report = plan(llama(model_type="other"), layout=CT, skip="*.v_proj")
    assert [line.split(".")[0] for line in report.loading] == ["transformers"]
    assert any("fuse them into one layer" in note for note in report.notes)
