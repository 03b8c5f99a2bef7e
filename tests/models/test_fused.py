import pytest

from qconvert.models.fused import fused_sets


def leaves_of(siblings):
    sets = fused_sets(f"layers.0.x.{leaf}.weight" for leaf in siblings.split())
    return {fused.module.split(".")[-1]: " ".join(name.split(".")[-2] for name in fused.members) for fused in sets}


@pytest.mark.parametrize(
    ("siblings", "expected"),
    [
        ("k_proj o_proj q_proj v_proj", {"qkv_proj": "q_proj k_proj v_proj"}),
        ("k_proj o_proj q_proj", {"qkv_proj": "q_proj k_proj"}),
        ("q_proj kv_a_proj_with_mqa kv_b_proj g_proj", {}),
        ("up_proj down_proj", {}),
        ("w1 w2 w3", {"gate_up_proj": "w1 w3"}),
        ("w1 w2 c_proj", {"gate_up_proj": "w2 w1"}),
        ("wk wq wv wo", {"qkv_proj": "wq wk wv"}),
        ("weights_proj wk wq_b", {"wk_weights_proj": "wk weights_proj"}),
        (
            "in_proj_a in_proj_b in_proj_qkv in_proj_z out_proj",
            {"in_proj_qkvz": "in_proj_qkv in_proj_z", "in_proj_ba": "in_proj_b in_proj_a"},
        ),
        (
            "b_proj f_a_proj g_proj k_proj q_proj v_proj",
            {"in_proj_qkvgfab": "q_proj k_proj v_proj g_proj f_a_proj b_proj"},
        ),
    ],
)
def test_siblings_decide_the_sets(siblings, expected):
    assert leaves_of(siblings) == expected


def test_only_weights_with_one_parent_are_fused():
    names = ["a.q_a_proj.weight", "a.kv_a_proj_with_mqa.weight", "a.q_a_proj.bias", "b.q_a_proj.weight"]
    assert fused_sets(names) == [("a.fused_qkv_a_proj", tuple(names[:2]), ("a.fused_qkv_a_proj_with_mqa",))]
