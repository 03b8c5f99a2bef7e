import json

import pytest
import torch

import qconvert
from qconvert.containers.safetensors import read_header
from tests.support.checkpoints import write_folder


@pytest.mark.parametrize("layer", ["plain", "größer😀", "del\x7f", 'line\n"\\'])
def test_the_manifest_is_spelled_as_by_the_standard_library(layer, tmp_path):
    tensors = {f"{layer}.{index}.weight": torch.randn(16, 64) * 1e-4 for index in range(2)}
    source = write_folder(tmp_path / "source", tensors, {"model_type": "unknown"})
    output = qconvert.quantize(source, "out", method="rtn").path
    text = (output / "qconvert.json").read_text(encoding="ascii")
    assert text == json.dumps(json.loads(text), indent=2) + "\n"
    assert json.loads(text)["tensors"].keys() == tensors.keys()
    text = read_header(next(output.glob("*.safetensors"))).metadata["qconvert"]
    assert text == json.dumps(json.loads(text), separators=(",", ":"))
