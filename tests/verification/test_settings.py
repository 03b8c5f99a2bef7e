"""Differences between the two folders' configs, tokenizers and adapters."""

import json
from pathlib import Path

import pytest
import torch

import qconvert
from tests.support import gguf_models
from tests.support import output_models as models
from tests.support.optional import require

transformers = require("transformers")


def edit(file, **changes):
    document = json.loads(Path(file).read_text()) | changes
    Path(file).write_text(json.dumps({key: value for key, value in document.items() if value is not ...}))


def messages(report):
    assert {problem.kind for problem in report.problems} <= {"config"}
    return "\n".join(problem.message for problem in report.problems)


@pytest.fixture
def theirs():
    """A checkpoint that transformers and bitsandbytes wrote."""
    require("bitsandbytes")
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(models.language(), quantization_config=quantization)
    model.save_pretrained("theirs")
    transformers.AutoTokenizer.from_pretrained("source").save_pretrained("theirs")
    return Path("theirs")


def test_each_model_is_built_from_its_own_config(theirs):
    same = qconvert.verify(theirs, "source", text=models.text_file())
    assert same.ok and not any("WARNING" in note for note in same.notes)
    edit(theirs / "config.json", hidden_act="relu", rms_norm_eps=0.01)
    report = qconvert.verify(theirs, "source", text="text.txt")
    assert "hidden_act is 'relu' in config.json, but 'silu' in the original" in messages(report)
    assert "rms_norm_eps is 0.01" in messages(qconvert.verify(theirs / "model.safetensors", "source"))

    original, quantized = transformers.AutoModelForCausalLM.from_pretrained("source"), qconvert.from_pretrained(theirs)
    tokens = models.tokenizer()(Path("text.txt").read_text(), return_tensors="pt").input_ids.view(-1, 24)
    before, after = (model(tokens).logits[:, :-1].log_softmax(dim=2) for model in (original, quantized))
    assert report.divergence.kl == pytest.approx(torch.sum(before.exp() * (before - after), 2).mean().item(), rel=0.01)


@pytest.mark.parametrize("layers", [1, 3])
def test_a_wrong_layer_count(layers, theirs):
    edit(theirs / "config.json", num_hidden_layers=layers)
    assert f"num_hidden_layers is {layers}" in messages(qconvert.verify(theirs))
    report = qconvert.verify(theirs, "source", text=models.text_file(), max_kl=100)
    assert f"num_hidden_layers is {layers}" in messages(report)


def test_a_changed_or_missing_tokenizer(theirs):
    file = theirs / "tokenizer.json"
    edit(file)
    assert qconvert.verify(theirs, "source").ok
    file.write_text(file.read_text().replace('"w7"', '"other"'))
    assert "lacks the token 'w7'" in messages(qconvert.verify(theirs, "source"))
    file.unlink()
    assert "has no tokenizer" in messages(qconvert.verify(theirs, "source"))
    assert any("has no tokenizer" in note for note in qconvert.verify(theirs).notes)


def test_missing_modules_of_sentence_transformers():
    output = qconvert.quantize(source := models.embedding(), method="rtn").path
    (source / "2_Dense").mkdir()
    for name in ("modules.json", "2_Dense/config.json"):
        (source / name).write_text("{}")
        assert f"has no {name}" in messages(qconvert.verify(output, source))


def test_the_same_settings_in_another_spelling_pass():
    source = models.language()
    output = qconvert.quantize(source, method="rtn").path
    old = {"rope_parameters": ..., "rope_theta": 10000, "rope_scaling": None, "mlp_bias": ..., "torch_dtype": "float16"}
    edit(source / "config.json", **old, use_cache=False, transformers_version="4.40.0")
    report = qconvert.verify(output, source)
    assert report.ok and report.notes == []
    edit(source / "config.json", eos_token_id=5)
    report = qconvert.verify(output, source)
    assert report.ok and "eos_token_id is 2" in report.notes[0]
    edit(source / "config.json", rope_theta=500000)
    assert "rope_parameters.rope_theta is 10000.0" in messages(qconvert.verify(output, source))


def test_a_gguf_file_and_an_original_with_another_config():
    source = gguf_models.save("llama", Path("source").absolute())
    output = qconvert.quantize(source, "model.gguf", scheme="Q8_0").path
    edit(source / "config.json", rms_norm_eps=0.5)
    assert "but 0.5 in the original" in messages(qconvert.verify(output, source))


def test_an_added_adapter():
    peft, source = require("peft"), models.language()
    output = qconvert.quantize(source, method="rtn").path
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    peft.get_peft_model(model, peft.LoraConfig(r=2)).save_pretrained("adapter")
    for file in Path("adapter").glob("adapter_*"):
        file.rename(output / file.name)
    assert "holds a LoRA adapter" in messages(qconvert.verify(output, source))


def test_another_processor_pooling_or_scheduler():
    for build, file, change in [
        (models.image_classifier, "preprocessor_config.json", {"image_mean": [0, 0, 0]}),
        (models.embedding, "1_Pooling/config.json", {"pooling_mode_mean_tokens": False}),
        (models.pipeline, "scheduler/scheduler_config.json", {"prediction_type": "v_prediction"}),
    ]:
        source = build().rename(build.__name__)
        output = qconvert.quantize(source, method="rtn").path
        edit(source / file, **change)
        assert f"{next(iter(change))} is " in messages(qconvert.verify(output, source))
    edit(source / "vae/config.json", scaling_factor=1.0)
    assert "vae: scaling_factor is 0.18215" in messages(qconvert.verify(output, source))
