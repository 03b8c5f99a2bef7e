"""Quantizing an adapter gives what quantizing peft's merged model gives."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import qconvert
from qconvert.convert.matrices import Chunks
from tests.checkpoint.test_hub import hub as hub
from tests.convert.test_resume import counted, resumes, stop
from tests.support.adapters import base_model, edit_config, fine_tune
from tests.support.mock_hub import REPO
from tests.support.paths import child_environment
from tests.support.tiny_models import assert_near, logits
from tests.support.tokenizers import VOCAB_SIZE, save_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CALIBRATED = {"calibration": [torch.arange(64).view(2, 32)], "method": "gptq"}


@pytest.mark.parametrize(
    ("model", "lora", "options"),
    [
        ({}, {"modules_to_save": ["lm_head"]}, {"layout": "awq"}),
        ({}, {}, {"layout": "gguf", "scheme": "Q8_0"}),
        ({}, {}, {"layout": "mlx"}),
        ({}, {}, CALIBRATED),
        ({"kind": "qwen3_moe", "moe_intermediate_size": 64}, {}, {"layout": "compressed-tensors"}),
        ({}, {"use_dora": True, "trainable_token_indices": [7, 300]}, {"max_memory": 10**5, "embeddings": "int8"}),
        ({"kind": "gpt2"}, {"use_dora": True}, {"max_memory": 10**5}),
        ({"kind": "gpt_oss"}, EXPERTS | {"target_modules": []}, {"max_memory": 2 * 10**5}),
        ({"kind": "qwen3_moe"}, {}, {"max_memory": 10**5}),
    ],
    ids=["awq", "gguf", "mlx", "calibrated", "experts", "chunks", "conv1d chunks", "stack chunks", "expert chunks"],
)
def test_the_output_is_that_of_the_merged_model(model, lora, options, monkeypatch):
    dtype = torch.float32 if "kind" in model else torch.bfloat16  # peft rounds an update of experts before adding it
    tuned = fine_tune(base_model(dtype=dtype, vocab_size=VOCAB_SIZE, **model), **lora)
    tuned.merge_and_unload().save_pretrained("merged")
    for folder in ("adapter", "merged"):
        save_tokenizer(Path(folder))
    options, chunks = {"method": "rtn"} | options, counted(monkeypatch, Chunks, "read")
    report = qconvert.quantize("adapter", **options)
    assert report.path.name.startswith("adapter.") and "Merged the adapter" in report.notes[0]
    assert not any("rounded again" in note for note in report.notes)
    assert bool(chunks) == ("max_memory" in options)

    expected = qconvert.load_state_dict(qconvert.quantize("merged", **options).path)
    found = qconvert.load_state_dict(report.path)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():  # a last bit of a merged weight may round the other way
        assert (tensor - expected[name]).norm() <= 0.01 * tensor.norm(), name
    assert qconvert.verify(report.path, "adapter").ok
    assert not qconvert.verify(report.path, "original").ok


def test_a_quantized_base_is_rounded_again_and_runs_as_it_was_trained():
    base_model()
    tuned = fine_tune(qconvert.from_pretrained(qconvert.quantize("original", "base", method="rtn").path))
    report = qconvert.quantize("adapter", "out", scheme="int8", method="rtn")
    assert any("the adapter changes the weights of a quantized base" in note for note in report.notes)
    assert_near(logits(qconvert.from_pretrained("out")), logits(tuned), 0.03)
    assert qconvert.verify("out", "adapter").ok


def test_a_gguf_file_can_be_the_base():
    tuned = fine_tune(base_model(vocab_size=VOCAB_SIZE))
    save_tokenizer(Path("original"))
    qconvert.quantize("original", "base.gguf", scheme="Q8_0", method="rtn", balance=False)
    edit_config(base_model_name_or_path="base.gguf")
    qconvert.quantize("adapter", "out.gguf", scheme="Q8_0", method="rtn", balance=False)
    expected = tuned.merge_and_unload().state_dict()
    for name, tensor in qconvert.load_state_dict("out.gguf", dtype=torch.float32).items():
        assert_near(tensor, expected[name], 0.02)


def test_a_diverged_adapter_is_named():
    tuned = fine_tune(base_model())
    with torch.no_grad():
        tuned.get_base_model().model.layers[0].mlp.up_proj.lora_B["default"].weight[0] = torch.nan
    tuned.save_pretrained("adapter")
    with pytest.raises(qconvert.QConvertError, match=r"adapter_model\.safetensors: .*up_proj.* NaN"):
        qconvert.quantize("adapter", "out", method="rtn")


def test_the_adapters_tokenizer_replaces_the_bases():
    fine_tune(base_model())
    old = "tokenizer.json", "special_tokens_map.json", "chat_template.jinja", "preprocessor_config.json"
    for name in (*old, "tokenizer_config.json"):
        Path("original", name).write_text("{}")
    Path("adapter/tokenizer.json").write_text('{"new": 1}')
    Path("adapter/tokenizer_config.json").write_text('{"chat_template": "new"}')
    out = qconvert.quantize("adapter", "out", method="rtn").path
    assert json.loads((out / "tokenizer.json").read_text()) == {"new": 1}
    assert json.loads((out / "tokenizer_config.json").read_text()) == {"chat_template": "new"}
    assert [name for name in old if (out / name).exists()] == ["tokenizer.json", "preprocessor_config.json"]
    assert not list(out.glob("adapter*")) and qconvert.verify(out).ok


def test_an_adapter_and_its_base_come_from_the_hub(hub):
    fine_tune(base_model())
    expected = qconvert.load_state_dict(qconvert.quantize("adapter", "local", method="rtn").path)
    hub.push("original", branch="base")
    elsewhere = f"/elsewhere/hub/models--owner--name/snapshots/{hub.refs['base']}"
    for name, revision in ((REPO, "base"), (elsewhere, None)):
        edit_config(base_model_name_or_path=name, revision=revision)
        hub.push("adapter", ["checkpoint-5/adapter_model.safetensors", "optimizer.pt"])
        report = qconvert.quantize(REPO, "out", method="rtn", overwrite=True)
        torch.testing.assert_close(qconvert.load_state_dict(report.path), expected)


def test_resuming_needs_the_same_adapter():
    fine_tune(base_model())
    options = {"method": "rtn", "max_memory": 10**5}
    qconvert.quantize("adapter", "whole", **options)
    stop("adapter", **options)
    assert resumes("adapter", **options) > 0

    Path("out").rename("done")
    stop("adapter", **options)
    edit_config(lora_alpha=1)
    with pytest.raises(qconvert.QConvertError, match=r"Cannot resume.*adapter_config\.json"):
        qconvert.quantize("adapter", "out", resume=True, **options)


def test_the_adapter_and_its_base_are_inputs():
    fine_tune(base_model())
    for folder in ("adapter", "original"):
        with pytest.raises(qconvert.QConvertError, match="source"):
            qconvert.quantize("adapter", folder, overwrite=True)
    with pytest.raises(qconvert.QConvertError, match=r"adapter_config\.json changed while"):
        qconvert.quantize("adapter", "out", method="rtn", progress=lambda done, _: done or edit_config(lora_alpha=1))

    code = "import sys, qconvert; qconvert.quantize('adapter', dry_run=True); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, env=child_environment())
