"""Real checkpoints from the Hub, run by transformers."""

import json
from pathlib import Path

import pytest
import torch

import qconvert
from qconvert.checkpoint.source import locate
from qconvert.commands.dequantize import dequantize
from tests.support.optional import require

transformers = require("transformers")
pytestmark = pytest.mark.hub

SMOL = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "The river leaves the mountains in a narrow gorge and then wanders across the plain for two hundred miles. "
    "Farmers have grown wheat and barley on its banks since the earliest times, and the towns along it grew rich "
    "from trade. In spring the melting snow raises the water by several feet, and the fields are often flooded. "
    "A dam was built in the last century to hold back the worst of the floods and to supply the capital with power."
)


def predictions(folder):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"]
    with torch.no_grad():
        return model(tokens).logits[0, :-1].log_softmax(dim=-1), tokens[0, 1:]


def kl(before, after):
    return (before.exp() * (before - after)).sum(dim=-1).mean().item()


@pytest.fixture(scope="module")
def smol_predictions():
    return predictions(locate(SMOL))[0]


@pytest.mark.parametrize(
    ("options", "max_kl"),
    [
        ({"scheme": "fp4", "method": "rtn"}, 0.7),
        ({"scheme": "int8-row", "method": "rtn"}, 0.01),
        ({"scheme": "int8-global", "method": "rtn"}, 0.1),
        ({"scheme": "int4", "method": "rtn", "rank": 32}, 0.3),
    ],
    ids=str,
)
def test_smollm2_converts_verifies_and_runs(options, max_kl, smol_predictions):
    report = qconvert.quantize(SMOL, **options)
    assert len(report.quantized) == 210
    assert report.path.name.startswith("SmolLM2-135M.")
    assert qconvert.verify(report.path, SMOL).ok
    after, _ = predictions(dequantize(report.path, "plain").path)
    # The first prediction is erratic under any rounding, and would swamp so short a text.
    assert 0 < kl(smol_predictions[1:], after[1:]) < max_kl


def test_gpt2_conv1d_and_the_text_metrics():
    model = "distilbert/distilgpt2"
    Path("text.txt").write_text(TEXT, encoding="utf-16")
    output = qconvert.quantize(model, method="rtn").path
    entries = json.loads((output / "qconvert.json").read_text())["tensors"]
    assert {entry["view"] for entry in entries.values() if entry["scheme"]} == {"transposed"}

    report = qconvert.verify(output, model, text="text.txt", max_kl=0.001)
    (before, targets), (after, _) = predictions(locate(model)), predictions(dequantize(output, "plain").path)
    found = report.divergence
    assert found.kl == pytest.approx(kl(before, after), rel=0.01) and found.kl < 0.15
    assert found.perplexity == pytest.approx(torch.nn.functional.nll_loss(after, targets).exp().item(), rel=0.01)
    assert found.top1_agreement == pytest.approx((before.argmax(1) == after.argmax(1)).float().mean().item(), abs=0.02)
    assert [problem.kind for problem in report.problems] == ["kl"]

    Path("text.txt").write_text("Hi")
    with pytest.raises(qconvert.QConvertError, match="at least 8"):
        qconvert.verify(output, model, text="text.txt")


def test_an_encoder_by_its_revision_and_as_a_bin_file():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    original = transformers.AutoModel.from_pretrained(folder := locate(f"{name}@main"))
    original.config.save_pretrained("old")
    torch.save(original.state_dict(), "old/pytorch_model.bin")
    output = qconvert.quantize("old", method="rtn").path
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    with torch.no_grad():
        before, after = (m(**tokens).last_hidden_state.mean(1) for m in (original, qconvert.from_pretrained(output)))
    assert 0.95 < torch.cosine_similarity(before, after).item() < 0.9999
