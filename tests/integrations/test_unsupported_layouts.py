"""qconvert's layers do not run MLX or GGUF weights, and its loaders say what to do instead."""

import pytest
import torch

import qconvert
from qconvert.training import tune
from tests.support.paths import ROOT

V3 = ROOT / "formats/v3"


@pytest.mark.parametrize("path", [V3 / "mlx/converted", V3 / "gguf-llama/converted.gguf"], ids=["mlx", "gguf"])
def test_loaders_and_tune_refuse(path):
    for load in (qconvert.from_pretrained, lambda path: qconvert.load_into(torch.nn.Linear(1, 1), path)):
        with pytest.raises(qconvert.QConvertError, match=r"do not run the \w+ layout .*qconvert dequantize"):
            load(path)
    with pytest.raises(qconvert.QConvertError, match=r"(mlx|gguf) layout"):
        tune(path, path.parent / "source", "tuned")
