"""ggml's block layouts against the `gguf` package's decoders."""

import pytest
import torch

from qconvert.kernels.quantize import kernels_for
from qconvert.layouts.gguf_blocks import pack_blocks, unpack_blocks
from qconvert.methods.rounding import round_with_search
from qconvert.schemes.gguf import GGUF_TYPES
from tests.support.optional import require

SHAPE = (6, 512)


def decoded_by_gguf(data, name):
    gguf = require("gguf")
    return torch.from_numpy(gguf.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType[name]))


def random_blocks(name, device):
    return torch.randint(256, (GGUF_TYPES[name].stored_bytes(SHAPE),), dtype=torch.uint8, device=device).view(6, -1)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_any_bytes_survive_unpacking_and_packing(name, device):
    kernels, data = kernels_for(device), random_blocks(name, device)
    assert torch.equal(pack_blocks(unpack_blocks(data, GGUF_TYPES[name], SHAPE, kernels), kernels), data)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", GGUF_TYPES)
def test_any_bytes_decode_as_in_gguf(name, device):
    kernels, data = kernels_for(device), random_blocks(name, device)
    if name == "MXFP4":
        data.view(-1, 17)[:, 0].clamp_(max=250)  # above that, products overflow, and 255 is NaN except in ggml
    ours, expected = unpack_blocks(data, GGUF_TYPES[name], SHAPE, kernels).decode(kernels), decoded_by_gguf(data, name)
    finite = expected.isfinite()
    assert finite.float().mean() > 0.7
    assert torch.equal(ours.cpu()[finite], expected[finite])


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_gguf_decodes_a_quantized_weight_exactly(name, device):
    kernels, matrix = kernels_for(device), torch.randn(SHAPE, device=device) * 0.02
    matrix[1], matrix[2], matrix[3, :48], matrix[4] = 0, matrix[2].abs() + 1, 0, matrix[4] * 1e-4
    weight = round_with_search(matrix, GGUF_TYPES[name], kernels)
    assert torch.equal(weight.decode(kernels).cpu(), decoded_by_gguf(pack_blocks(weight, kernels), name))
