"""Real checkpoints from the Hub, run quantized and compared with their dequantized versions."""

import pytest
import torch

import qconvert
from tests.support.optional import require
from tests.support.tiny_models import assert_near, float_reference, held_bytes, logits, quantized_names

transformers = require("transformers")
pytestmark = pytest.mark.hub
FAST_OPTIONS = {"method": "rtn", "balance": True, "device": "cpu"}


def test_smollm2_instruct_answers_like_the_dequantized_model():
    report = qconvert.quantize("HuggingFaceTB/SmolLM2-135M-Instruct", **FAST_OPTIONS)
    model = qconvert.from_pretrained(report.path)
    assert model.dtype == torch.bfloat16 and len(quantized_names(model)) == 210
    assert held_bytes(model) < 1.001 * report.stored_bytes

    tokenizer = transformers.AutoTokenizer.from_pretrained(report.path)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reference = float_reference(report.path, model.float())
    answer, expected = (m.generate(**prompt, max_new_tokens=7, do_sample=False) for m in (model, reference))
    assert torch.equal(answer, expected) and "Paris" in tokenizer.decode(answer[0])
    assert_near(logits(model, answer), logits(reference, answer))


def test_gpt2_whose_checkpoint_has_no_prefix_and_holds_masks():
    path = qconvert.quantize("openai-community/gpt2", set="wte=int8-row", **FAST_OPTIONS).path
    with torch.device("meta"):
        empty = transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained(path))
    models = [qconvert.load_into(empty, path).eval(), transformers.AutoModelForCausalLM.from_pretrained(path)]
    expected = logits(float_reference(path, empty))
    for model in models:
        assert len(quantized_names(model)) == 48 + 2
        assert_near(logits(model), expected)
    half = qconvert.from_pretrained(path, dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in half.parameters()} == {torch.bfloat16, torch.uint8}


def test_resnet_with_quantized_convolutions():
    model = qconvert.from_pretrained(path := qconvert.quantize("microsoft/resnet-50", **FAST_OPTIONS).path)
    assert len(quantized_names(model)) == 34  # of 53: the smallest stay unquantized
    images = torch.randn(2, 3, 96, 96)
    assert_near(logits(model, images), logits(float_reference(path, model), images))
