"""The layers that vLLM and SGLang concatenate into one as they load a model.

The members of a fused set share one scheme and one per-tensor scale, and are all quantized or all kept. The table goes
by the names of sibling modules, in any architecture. Where models or runtimes fuse the same siblings differently, the
set is the union, which is safe for all of them. tests/runtimes holds the table against the runtimes' own code.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple


class FusedSet(NamedTuple):
    module: str
    """The fused module's full name in vLLM, with the checkpoint's prefix."""
    members: tuple[str, ...]
    """The names of the weights, in the order in which they are concatenated."""
    aliases: tuple[str, ...] = ()
    """The full names that SGLang or other models give to the fused module, or to a part of it."""


class _Fusion(NamedTuple):
    """Each field is a list of module names, separated by spaces."""

    modules: str
    members: str
    needs: str = ""
    """The siblings without which a model does not fuse this way."""
    unless: str = ""
    """The siblings with which it does not."""


# If rows that apply share a member, the first gives the set its name and its order.
_FUSIONS = (
    # Linear attention and gated attention
    _Fusion(
        "in_proj_qkvbfg_a fused_qkvbfg_a_proj fused_bfg_a_proj",
        "q_proj k_proj v_proj b_proj f_a_proj g_a_proj",
        needs="f_a_proj g_a_proj",
    ),
    _Fusion("in_proj_qkvgfab", "q_proj k_proj v_proj g_proj f_a_proj b_proj", needs="f_a_proj"),
    _Fusion("fused_qkvbfg_proj", "q_proj k_proj v_proj b_proj f_proj g_proj", needs="f_proj"),
    _Fusion(
        "qkv_indexer_proj",
        "q_proj k_proj v_proj sparse_indexer_q sparse_indexer_k sparse_indexer_z g_proj",
        needs="sparse_indexer_q",
    ),
    _Fusion("in_proj_qkvz qkg_proj qkvg_proj fused_qkvg_proj", "q_proj k_proj v_proj g_proj", needs="k_proj g_proj"),
    _Fusion("qkvabz_proj", "q_proj k_proj v_proj a_proj b_proj g_proj", needs="k_proj a_proj b_proj"),
    _Fusion("qkvb_proj fused_qkvbfg_proj", "q_proj k_proj v_proj b_proj", needs="k_proj b_proj"),
    _Fusion("qkv_gate_proj", "q_proj k_proj v_proj output_gate_proj", needs="output_gate_proj"),
    _Fusion("fused_fg_b_proj", "f_b_proj g_b_proj"),
    _Fusion("in_proj_qkvz", "in_proj_qkv in_proj_z"),
    _Fusion("in_proj_ba", "in_proj_b in_proj_a"),
    _Fusion("conv1d qkv_conv1d", "q_conv1d k_conv1d v_conv1d"),
    # Attention
    _Fusion("qkv_proj qkv qk_proj kv_proj merged_kv fused_qkv_proj", "q_proj k_proj v_proj"),
    _Fusion("qkv_proj qkv", "query key value"),
    _Fusion("qkv_proj kv_proj", "query_net key_net value_net"),
    _Fusion("qkv_proj", "linear_q linear_k linear_v"),
    _Fusion("qkv_proj merged_qkv", "wq wk wv"),
    _Fusion("qkv", "q k v"),
    _Fusion("kv_proj", "key_proj value_proj"),
    _Fusion("qkvr", "wq_du wk_dv wv_dv wr_du gate_attn attn_sink_proj"),
    # Latent attention, and the indexers and compressors of sparse attention
    _Fusion(
        "fused_qkv_a_g_proj fused_qkv_a_g_proj_with_mqa",
        "q_a_proj kv_a_proj_with_mqa g_proj",
        needs="q_a_proj g_proj",
    ),
    _Fusion("fused_qkv_a_proj fused_qkv_a_proj_with_mqa", "q_a_proj kv_a_proj_with_mqa"),
    _Fusion("fused_wqa_wkv wqkv_a", "wq_a wkv"),
    _Fusion("wqkv_a", "linear_q_down_proj linear_kv_proj"),
    _Fusion("wq_b", "linear_q_up_proj gate_proj"),
    _Fusion("fused_wkv_wgate wkv_gate", "wkv wgate"),
    _Fusion("wkv_gate", "linear_wkv linear_wgate"),
    _Fusion("wk_weights_proj wkv_index", "wk weights_proj"),
    _Fusion("key_projection", "key_value_projection key_gate_projection"),
    _Fusion("index_qkv_proj", "index_q_proj index_k_proj index_v_proj"),
    # MLPs
    _Fusion("gate_up_proj merged_linear up_gate_proj", "gate_proj up_proj"),
    _Fusion("gate_up_proj w13 gate_up", "w1 w3"),
    _Fusion("gate_up_proj", "w2 w1", unless="w3"),
    _Fusion("gate_up_proj", "c_fc_0 c_fc_1"),
    _Fusion("fc13 gate_up_proj", "fc1 fc3"),
    _Fusion("merged_proj", "gate_proj dense_h_to_4h"),
    # Hyper-connections
    _Fusion("input_mix_weight_down_block_inject", "input_mix_weight_down block_inject_weight"),
)
_MEMBERS = frozenset(member for fusion in _FUSIONS for member in fusion.members.split())


def fused_sets(tensor_names: Iterable[str]) -> list[FusedSet]:
    """The disjoint sets of two or more weights that a runtime fuses. Pass all of a model's names, kept ones too.

    Each expert's gate and up projections are a set. That a layer's experts are also stacked is not covered here.
    """
    siblings: dict[str, set[str]] = defaultdict(set)
    for name in tensor_names:
        parent, dot, leaf = name.removesuffix(".weight").rpartition(".")
        if name.endswith(".weight") and leaf in _MEMBERS:
            siblings[parent + dot].add(leaf)
    known: dict[frozenset[str], list[tuple[list[str], list[str]]]] = {}  # thousands of experts have the same siblings
    sets = []
    for prefix, leaves in siblings.items():
        if (key := frozenset(leaves)) not in known:
            known[key] = _merged(_applicable(key))
        for modules, members in known[key]:
            module, *aliases = (prefix + module for module in modules)
            sets.append(FusedSet(module, tuple(f"{prefix}{member}.weight" for member in members), tuple(aliases)))
    return sets


def absent_members(fused: FusedSet) -> list[str]:
    """The members that servers look up, but that this set lacks, such as `v_proj` if keys serve as values."""
    parent, dot, leaf = fused.module.rpartition(".")
    present = {name.removesuffix(".weight").rpartition(".")[2] for name in fused.members}
    rows = (fusion.members.split() for fusion in _FUSIONS if fusion.modules.split()[0] == leaf)
    members = next((row for row in rows if present <= set(row)), [])
    return [parent + dot + member for member in members if member not in present]


def _applicable(leaves: Set[str]) -> Iterator[tuple[list[str], list[str]]]:
    """The names and the present members of each row that applies to these siblings."""
    for fusion in _FUSIONS:
        members = [member for member in fusion.members.split() if member in leaves]
        if members[1:] and set(fusion.needs.split()) <= leaves and leaves.isdisjoint(fusion.unless.split()):
            yield fusion.modules.split(), members


def _merged(rows: Iterable[tuple[list[str], list[str]]]) -> list[tuple[list[str], list[str]]]:
    """Join the rows that share a member, keeping the order of the earlier one."""
    merged: list[tuple[list[str], list[str]]] = []
    for row in rows:
        joined = [other for other in merged if set(other[1]) & set(row[1])]
        merged = [other for other in merged if other not in joined]
        modules = dict.fromkeys(module for modules, _ in (*joined, row) for module in modules)
        members = dict.fromkeys(member for _, members in (*joined, row) for member in members)
        merged.append((list(modules), list(members)))
    return merged
