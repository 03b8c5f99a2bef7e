"""How vLLM and SGLang slice layers across the ranks of tensor parallelism."""

import re
from fractions import Fraction
from typing import NamedTuple

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.models.module_names import module_of
from qconvert.models.roles import ModelInfo

_REPLICATED = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa|indexer\.\w+|per_layer_\w+|fc\d_latent_proj)$")
_ROW_PARALLEL = re.compile(r"\.(o_proj|out_proj|down_proj|dense|dense_4h_to_h|c_proj|(linear_)?fc2|w2|wo)$")
_COLUMN_PARALLEL = re.compile(
    r"\.((q|k|v|qkv|q_b|kv_b|gate|up|gate_up)_proj|in_proj\w*|query_key_value|dense_h_to_4h|c_attn|c_fc"
    r"|(linear_)?fc1|w1|w3|wq|wk|wv|lm_head|embed_tokens)$"
)


class RankSlice(NamedTuple):
    """The part of a layer that one rank holds. A size is a fraction if the number of ranks does not divide it."""

    outputs: tuple[Fraction, ...]
    """One size for each projection, if the checkpoint stores several in one tensor."""
    inputs: Fraction


def rank_slice(entry: ManifestEntry, model: ModelInfo, ranks: int) -> RankSlice:
    """A layer whose name is not known is taken to be sliced in both directions."""
    module, (rows, columns) = f".{module_of(entry.name)}", entry.layer_shape
    if entry.role == "vision" or _REPLICATED.search(module):
        ranks = 1
    row_ranks = 1 if _ROW_PARALLEL.search(module) else ranks
    inputs = Fraction(columns, 1 if _COLUMN_PARALLEL.search(module) else ranks)
    heads, kv_heads = attention_heads(model)
    kv_ranks = min(row_ranks, kv_heads or row_ranks)  # with more ranks than heads, the heads are replicated
    leaf = module.rpartition(".")[2]
    if leaf in ("k_proj", "v_proj"):
        return RankSlice((Fraction(rows, kv_ranks),), inputs)
    if leaf == "qkv_proj" and heads and rows % (heads + 2 * kv_heads) == 0:
        head_dim = rows // (heads + 2 * kv_heads)
        kv = Fraction(kv_heads * head_dim, kv_ranks)
        return RankSlice((Fraction(heads * head_dim, row_ranks), kv, kv), inputs)
    count = 2 if leaf == "gate_up_proj" and len(entry.split) != 2 else 1
    return RankSlice((Fraction(rows, count * row_ranks),) * count, inputs)


def is_row_parallel(name: str) -> bool:
    """Whether the ranks share this weight's inputs, as they do those of a down projection."""
    return bool(_ROW_PARALLEL.search(f".{module_of(name)}"))


def attention_heads(model: ModelInfo) -> tuple[int, int]:
    """The numbers of query heads and of key-value heads, or 0 if the config does not give them."""
    heads, kv_heads = model.setting("num_attention_heads", "n_head"), model.setting("num_key_value_heads")
    heads = heads if isinstance(heads, int) else 0
    return heads, kv_heads if isinstance(kv_heads, int) and kv_heads > 0 else heads


def heads_divide(model: ModelInfo, ranks: int) -> bool:
    heads, kv_heads = attention_heads(model)
    return heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)
