"""peft adapters on quantized models: loading them, training them on experts, and saving them."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import qconvert
from qconvert import training
from tests.support.adapters import base_model, fine_tune, peft, transformers
from tests.support.tiny_models import TOKENS, assert_near, float_reference, language_model, logits, quantized_names

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("kind", "options", "lora"),
    [
        ("mixtral", {}, {}),
        ("qwen3_moe", {"fused": True, "set": "*.mlp.gate=int8-row"}, {}),
        ("gpt_oss", {}, EXPERTS),
        ("llama4_text", {"fused": True}, EXPERTS),
    ],
    ids=["separate", "fused", "transposed", "own forward"],
)
def test_lora_on_quantized_experts_has_the_float_models_gradients(kind, options, lora):
    model = qconvert.from_pretrained(path := language_model(kind, **options))
    reference, names = float_reference(path, model), quantized_names(model)
    tuned = fine_tune(model, **lora)
    reference = peft.PeftModel.from_pretrained(reference, "adapter", is_trainable=True).eval()
    tuned.gradient_checkpointing_enable()
    gradients = []
    for each in (tuned, reference):
        each.train()(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        gradients.append({name: p.grad for name, p in each.named_parameters() if p.requires_grad})
    assert gradients[0].keys() == gradients[1].keys() and sum(".experts." in name for name in gradients[0]) == 8
    for name, gradient in gradients[0].items():
        assert_near(gradient, gradients[1][name], 1e-3)
    assert len(quantized_names(tuned)) == len(names)

    expected = logits(reference.eval())
    assert_near(logits(qconvert.from_pretrained("adapter")), expected)
    with tuned.eval().disable_adapter():
        assert torch.equal(logits(tuned), logits(qconvert.from_pretrained(path)))
    assert_near(logits(qconvert.dequantize_model(tuned).merge_and_unload()), expected)


def test_an_adapter_loads_on_its_quantized_base():
    model = qconvert.from_pretrained(path := language_model("llama", layout="bnb"))
    model.resize_token_embeddings(131, mean_resizing=False)
    expected = logits(fine_tune(model, use_dora=True, modules_to_save=["lm_head"], task_type="CAUSAL_LM"))
    found = qconvert.from_pretrained("adapter", is_trainable=True).eval()
    assert isinstance(found, peft.PeftModel) and len(quantized_names(found)) == 14
    assert any(parameter.requires_grad for parameter in found.parameters())
    assert torch.equal(logits(found), expected)
    with pytest.raises(qconvert.QConvertError, match="is a whole model"):
        qconvert.from_pretrained(path, base=path)


def test_an_adapter_of_the_float_model_needs_a_base_that_fits():
    base_model()
    model = transformers.AutoModelForSequenceClassification.from_pretrained("original", num_labels=3)
    expected = logits(fine_tune(model, task_type="SEQ_CLS"))
    with pytest.raises(qconvert.QConvertError, match=r"is not quantized.*base="):
        qconvert.from_pretrained("adapter")
    qconvert.quantize("original", "base", scheme="int8", method="rtn")
    assert_near(logits(qconvert.from_pretrained("adapter", base="base")), expected, 0.05)

    qconvert.quantize("original", "folded", layout="bnb", balance=True, method="rtn")
    with pytest.raises(qconvert.QConvertError, match="--no-balance"):
        qconvert.from_pretrained("adapter", base="folded")
    for config in ({"num_hidden_layers": 1}, {"intermediate_size": 64}):
        with pytest.raises(qconvert.QConvertError, match="adapter does not fit"):
            qconvert.from_pretrained("adapter", base=language_model("llama", config=config))


@pytest.mark.parametrize("lora", [{}, {"use_dora": True}, {"modules_to_save": ["norm"]}], ids=str)
def test_save_quantized_writes_a_peft_models_base_and_adapter(lora):
    tuned = fine_tune(base_model(), task_type="CAUSAL_LM", **lora)
    training.use_switchback(tuned)
    before, expected = copy.deepcopy(tuned.state_dict()), logits(training.for_evaluation(tuned))
    report = training.save_quantized(tuned, "out")
    torch.testing.assert_close(tuned.state_dict(), before)
    assert qconvert.verify(report.path).ok and Path("out/config.json").is_file()
    assert load_file("out/adapter_model.safetensors").keys() == load_file("adapter/adapter_model.safetensors").keys()
    Path("original").rename("gone")
    for library in (qconvert,) if lora else (qconvert, transformers.AutoModelForCausalLM):
        model = library.from_pretrained("out")
        assert len(quantized_names(model)) == 14
        assert_near(logits(model), expected)
    assert training.save_quantized(tuned, "whole.safetensors").path.is_file()
