"""A few known answers. tests/runtimes/test_gguf_mixes.py compares every mix with llama-quantize."""

import pytest

from qconvert.models.gguf.mixes import MIXES, fallback, tensor_types


def test_q4_k_m_gives_six_bits_to_the_head_and_to_half_of_the_value_and_down_projections():
    shapes = {f"blk.{i}.{name}.weight": (8, 256) for i in range(16) for name in ("attn_q", "attn_v", "ffn_down")}
    shapes |= {"token_embd.weight": (8, 256), "output_norm.weight": (256,)}
    types = tensor_types(MIXES["Q4_K"], shapes, {"general.architecture": "llama", "llama.block_count": 16}, False)
    six_bits = [f"blk.{i}.{name}.weight" for i in (0, 1, 4, 7, 10, 13, 14, 15) for name in ("attn_v", "ffn_down")]
    expected = dict.fromkeys(shapes, "Q4_K") | dict.fromkeys([*six_bits, "token_embd.weight"], "Q6_K")
    assert types == expected | {"output_norm.weight": "F32"}


@pytest.mark.parametrize(
    ("type", "width", "expected"),
    [("Q4_K", 512, "Q4_K"), ("Q4_K", 576, "Q5_0"), ("Q4_K", 100, "F16"), ("Q4_0", 100, "F16"), ("BF16", 7, "BF16")],
)
def test_awkward_widths_fall_back(type, width, expected):
    assert fallback(type, width) == expected
