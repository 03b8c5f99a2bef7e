"""Each family converts and verifies, with balance and with GPTQ. These tests are too slow for `make test`."""

import pytest
import torch

import qconvert
from tests.models.test_families import CALIBRATION, logits_of
from tests.support.families import FAMILIES, logits

CONVERSIONS = {
    "native": {"scheme": "int8", "method": "rtn", "balance": True},
    "compressed-tensors": {"layout": "compressed-tensors", "scheme": "int8-row", "method": "rtn", "balance": True},
    "gptq": {"layout": "compressed-tensors", "activations": "int8", "method": "gptq", **CALIBRATION},
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_converts_and_verifies(source, name, conversion):
    folder, options = source(name), CONVERSIONS[conversion]
    if (name, conversion) == ("gpt_oss", "gptq"):  # no server runs its experts as W8A8
        options = options | {"activations": None, "scheme": "int8-row", "balance": True}
    report = qconvert.quantize(folder, "out", device="cpu", **options)
    assert qconvert.verify(report.path, folder, device="cpu").ok
    assert sum("+balance" in tensor.scheme for tensor in report.quantized) > len(report.quantized) / 2
    if conversion == "gptq":
        assert sum(tensor.output_error is not None for tensor in report.quantized) > 0.8 * len(report.quantized)
        found = logits_of(name, folder, qconvert.load_state_dict(report.path, dtype=torch.float32))
        # The median, because a token whose router changes its mind moves far.
        expected = logits(name, folder)
        assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.15
