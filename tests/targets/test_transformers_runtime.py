"""Models whose code reads a layer's `.weight` run in stock transformers, or get no load line for it."""

import pytest
import torch

import qconvert
from qconvert.commands.dequantize import dequantize
from tests.support.checkpoints import relative_error
from tests.support.optional import require

transformers = require("transformers")
from tests.support.subprocesses import SIZES, TOKENS  # noqa: E402


def saved(family, **options):
    config = transformers.AutoConfig.for_model(family, **options)
    (model := transformers.AutoModel.from_config(config)).save_pretrained("source")
    return model.eval()


def test_multihead_attention_runs_in_bitsandbytes():
    require("bitsandbytes")
    original = saved("siglip", text_config=SIZES, vision_config=SIZES | {"image_size": 32})
    report = qconvert.quantize("source", layout="bnb")
    kept = [name for reason, tensors in report.kept().items() if "MultiheadAttention" in reason for name in tensors]
    assert len(kept) == 1
    pixels, model = torch.randn(1, 3, 32, 32), transformers.AutoModel.from_pretrained(report.path, device_map="cpu")
    with torch.no_grad():
        assert relative_error(*(one.vision_model(pixels).pooler_output for one in (model, original))) < 0.5


@pytest.mark.parametrize("family", ["modernbert", "mamba", "llama"])
@pytest.mark.parametrize("scheme", ["int4-sym", "fp8"])
def test_the_transformers_line_is_printed_only_if_it_works(family, scheme):
    require("compressed_tensors")
    saved(family, **SIZES)
    report = qconvert.quantize("source", layout="compressed-tensors", scheme=scheme)
    try:
        transformers.AutoModel.from_pretrained(report.path)(torch.tensor([TOKENS]))
    except AttributeError as error:
        assert "'weight'" in str(error)
        works = False
    else:
        works = True
    assert works == (family == "llama" or scheme == "fp8")
    assert any(line.startswith("transformers.") for line in report.loading) == works


def test_the_import_hint_is_only_in_native_folders():
    saved("llama", **SIZES)
    native = qconvert.quantize("source", "native").path
    others = dequantize(native, "plain").path, qconvert.quantize(native, "bnb", layout="bnb").path
    assert ["import qconvert" in (path / "config.json").read_text() for path in (native, *others)] == [
        True,
        False,
        False,
    ]
    assert not hasattr(transformers.AutoModel.from_pretrained(native).config, "transformers_weights")

    config = transformers.AutoConfig.from_pretrained(native)
    del config.quantization_config
    weights = qconvert.load_state_dict(native)
    model = transformers.LlamaModel.from_pretrained(None, config=config, state_dict=dict(weights))
    assert torch.equal(model.norm.weight, weights["norm.weight"])
