"""What `describe` and `restore` accept and refuse. tests/runtimes compares their results with llama.cpp."""

import contextlib
import json
import math
import random
import re

import pytest

from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import QConvertError
from qconvert.models.gguf import describe, restore
from qconvert.models.gguf.architectures import BY_MODEL_TYPE, GGUF_ARCHITECTURES, WRAPPERS
from qconvert.models.roles import ModelInfo
from tests.support.paths import ROOT

SMALL = {"vocab_size": 100, "num_hidden_layers": 2}
NEEDED = {
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 8, "norm_topk_prob": True},
    "qwen3_vl_moe_text": {"num_experts": 4},
    "qwen3_5_text": {"full_attention_interval": 2},
    "deepseek_v2": {"n_routed_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {"n_routed_experts": 16, "first_k_dense_replace": 1},
}
ORIGINAL = "original_max_position_embeddings"
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 512}


def source(model_type, /, **settings):
    """A config with transformers' default widths, and the shapes of a checkpoint that has every optional tensor."""
    config = {"model_type": model_type} | SMALL | NEEDED.get(model_type, {})
    shapes = {tensor.name: tensor.shape for tensor in BY_MODEL_TYPE[model_type](config, {}).tensors()}
    return shapes, config | settings


def described(shapes, config, folder=None):
    return describe(
        ModelInfo({name: TensorSpec(name, "BF16", shape) for name, shape in shapes.items()}, config), folder
    )


def restored(model):
    return restore(model.metadata, model.shapes, model.constants)


def without(mapping, *keys):
    assert set(keys) <= mapping.keys()
    return {key: value for key, value in mapping.items() if key not in keys}


@pytest.mark.parametrize("model_type", BY_MODEL_TYPE)
def test_a_restored_model_gives_the_same_file(model_type):
    shapes, config = source(model_type)
    model = described(shapes, config)
    assert sorted([*model.placements, *model.dropped]) == sorted(shapes)
    back = restored(model)
    assert (back.placements, back.notes) == (model.placements, ())
    again = described(back.shapes, json.loads(json.dumps(back.config)))
    assert (again.metadata, again.placements) == (model.metadata, model.placements)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"model_type": "falcon"}, "architecture falcon is not supported. These are: bert, .*qwen3_vl"),
        ("llama", {"model_type": "llava", "text_config": {"model_type": "olmo"}}, "olmo, in llava,"),
        ("llama", {"rope_scaling": {"rope_type": "proportional"}}, "rope_type is 'proportional'"),
        ("llama", {"rope_scaling": YARN | {"beta_fast": 16}}, "beta_fast is 16"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor is not set"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        (
            "llama",
            {"num_key_value_heads": 8},
            r"k_proj.weight is \[4096, 4096\], but its config implies \[1024, 4096\]",
        ),
        ("llama", {"num_key_value_heads": 5}, "must divide the 32 heads"),
        ("llama", {"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "no place for the tensor model.layers.1"),
        ("llama", {"num_hidden_layers": "2"}, "num_hidden_layers is '2'"),
        ("qwen2", {"rope_scaling": {"rope_type": "llama3"}}, "rope_type is 'llama3'"),
        ("qwen2", {"head_dim": 64}, "llama.cpp assumes 128"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5_text", {"linear_value_head_dim": 64}, "linear_value_head_dim"),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"]}, "every nth layer"),
        ("gemma2", {"query_pre_attn_scalar": 144}, "query_pre_attn_scalar is 144, but only 256"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping is not set"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}}, "rope_type is 'linear'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}, "equals mscale_all_dim"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"num_hidden_layers": 27}, "q_lora_rank"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
    ],
)
def test_what_llama_cpp_would_misread_is_refused(model_type, settings, message):
    with pytest.raises(QConvertError, match=message):
        described(*source(model_type, **settings))


@pytest.mark.parametrize(
    ("model_type", "settings", "note"),
    [
        ("mistral", {}, "sliding window.* after 4096 tokens"),
        ("mistral", {"sliding_window": None}, None),
        ("qwen2", {"sliding_window": 16}, None),
        ("qwen2", {"sliding_window": 16, "use_sliding_window": True}, "sliding window"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("gpt_oss", {}, "YaRN"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1}, "two best"),
        ("bert", {}, "--pooling"),
    ],
)
def test_a_loss_gets_a_note(model_type, settings, note):
    notes = described(*source(model_type, **settings)).notes
    assert [bool(re.search(note or "", text)) for text in notes] == [True] * bool(note)


def test_the_27b_gemmas_have_their_own_attention_scale():
    config = {"num_hidden_layers": 62, "hidden_size": 5376, "num_attention_heads": 32, "head_dim": 128}
    config |= {"model_type": "gemma3_text", "vocab_size": 100, "query_pre_attn_scalar": 168}
    shapes = {tensor.name: tensor.shape for tensor in BY_MODEL_TYPE["gemma3_text"](config, {}).tensors()}
    assert restored(described(shapes, config)).config["query_pre_attn_scalar"] == 168


def test_heads():
    shapes, config = source("llama")
    headless = without(shapes, "lm_head.weight")
    assert "output.weight" in described(shapes, config).shapes
    assert list(described(shapes, config | {"tie_word_embeddings": True}).dropped) == ["lm_head.weight"]
    assert restored(described(headless, config | {"tie_word_embeddings": True})).config["tie_word_embeddings"]
    with pytest.raises(QConvertError, match="does not tie"):
        described(headless, config)

    # transformers writes its default, true, at the top of a config whose text model has its own head.
    wrapper = {"model_type": "mistral3", "text_config": config | {"tie_word_embeddings": False}}
    assert "output.weight" in described(shapes, wrapper | {"tie_word_embeddings": True}).shapes

    shapes, config = source("gpt_oss", tie_word_embeddings=True)
    assert "output.weight" in described(shapes, config).shapes
    with pytest.raises(QConvertError, match="cannot use the embedding"):
        described(without(shapes, "lm_head.weight"), config)
    shapes, config = source("gemma2", tie_word_embeddings=False)
    with pytest.raises(QConvertError, match="always uses the embedding"):
        described(shapes | {"lm_head.weight": (100, 2304)}, config)


def test_other_spellings_and_extra_tensors():
    shapes, config = source("bert")
    old = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): shape
        for name, shape in shapes.items()
    }
    extra = dict.fromkeys(["cls.predictions.bias", "bert.pooler.dense.bias", "bert.embeddings.position_ids"], (1,))
    model = described(old | extra, config)
    assert (model.shapes, model.dropped.keys()) == (described(shapes, config).shapes, extra.keys())
    with pytest.raises(QConvertError, match=r"no place for the tensor classifier\.weight"):
        described(old | {"classifier.weight": (2, 768)}, config)
    with pytest.raises(QConvertError, match="two names for one tensor"):
        described(old | shapes, config)

    for model_type, name in {"deepseek_v3": "model.layers.2.eh_proj.weight", "qwen3_5_text": "mtp.fc.weight"}.items():
        shapes, config = source(model_type)
        assert described(shapes | {name: (8, 8)}, config).dropped == {name: "multi-token prediction"}


def test_pooling(tmp_path):
    def pooling(kinds, settings, model_type="bert"):
        modules = [{"path": f"1_{kind}", "type": f"sentence_transformers.models.{kind}"} for kind in kinds]
        (tmp_path / "modules.json").write_text(json.dumps(modules))
        (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps(settings))
        shapes, config = source(model_type)
        shapes.pop("lm_head.weight", None)
        return described(shapes, config, tmp_path)

    (tmp_path / "1_Pooling").mkdir()
    assert pooling(["Pooling"], {"pooling_mode_lasttoken": True}, "qwen3").metadata["qwen3.pooling_type"] == 3
    back = restored(pooling(["Pooling", "Normalize"], {"pooling_mode_cls_token": True}))
    assert described(back.shapes, back.config).metadata["bert.pooling_type"] == 2
    with pytest.raises(QConvertError, match="pools by cls and mean"):
        pooling(["Pooling"], {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True})
    with pytest.raises(QConvertError, match="Dense module"):
        pooling(["Pooling", "Dense"], {"pooling_mode": "mean"})
    with pytest.raises(QConvertError, match=r"1_Pooling/config\.json is missing or damaged"):
        pooling(["Pooling"], [])


@pytest.mark.parametrize(
    ("factor", "low", "high", "original", "recovered_as"),
    [(8.0, 1.0, 4.0, 8192, "llama3"), (32.0, 1.0, 6.0, 1000, "llama3"), (8.0, 3.0, 5.0, 1000, "longrope")],
)
def test_llama3_scaling_is_recovered_from_its_divisors(factor, low, high, original, recovered_as):
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": low, "high_freq_factor": high}
    model = described(*source("llama", rope_theta=5e5, rope_scaling=scaling | {ORIGINAL: original}))
    back = restored(model)
    assert back.config["rope_scaling"]["rope_type"] == recovered_as
    if recovered_as == "llama3":
        assert back.config["rope_scaling"] == scaling | {ORIGINAL: original}
    again = described(back.shapes, back.config)
    assert again.metadata == model.metadata
    assert again.constants == {"rope_freqs.weight": pytest.approx(model.constants["rope_freqs.weight"], rel=1e-6)}


def test_an_older_deepseek_file_has_an_unsplit_projection():
    shapes, config = source("deepseek_v2")
    model = described(shapes, config)
    old = {name: shape for name, shape in model.shapes.items() if not re.search("attn_[kv]_b", name)}
    old |= {f"blk.{layer}.attn_kv_b.weight": (32 * 256, 512) for layer in range(2)}
    newer_keys = ["attention.key_length_mla", "attention.value_length_mla", "expert_gating_func", "expert_weights_norm"]
    metadata = without(model.metadata, *(f"deepseek2.{key}" for key in newer_keys))
    lengths = {"key_length": 192, "value_length": 128, "head_count_kv": 32}
    back = restore(metadata | {f"deepseek2.attention.{key}": value for key, value in lengths.items()}, old, {})
    assert (back.config, back.shapes) == (restored(model).config, shapes)
    (piece,) = back.placements["model.layers.1.self_attn.kv_b_proj.weight"].pieces
    assert (piece.name, piece.sizes) == ("blk.1.attn_kv_b.weight", (32 * 256,))


def test_files_as_other_tools_write_them():
    model = described(*source("llama"))
    optional = ["attention.head_count_kv", "attention.key_length", "attention.value_length", "vocab_size"]
    sparse = without(model.metadata, *(f"llama.{key}" for key in [*optional, "rope.freq_base", "rope.dimension_count"]))
    assert restore(sparse, model.shapes, {}) == restored(model)

    more = {"llama.attention.scale": 0.5, "llama.rope.scale_linear": 2.0}
    more |= {"tokenizer.ggml.eos_token_id": 2, "tokenizer.ggml.eot_token_id": 7, "tokenizer.ggml.padding_token_id": 100}
    back = restore(model.metadata | more, model.shapes, {})
    assert back.config["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}
    assert (back.config["eos_token_id"], back.config["pad_token_id"]) == ([2, 7], None)
    assert "attention.scale" in back.notes[0]

    model = described(*source("gpt2"))
    back = restore(model.metadata, model.shapes | {"output.weight": (100, 768)}, {})
    assert "lm_head.weight" in back.shapes and not back.config["tie_word_embeddings"]

    model = described(*source("qwen3_5_text"))
    keys = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    back = restore(model.metadata | keys, model.shapes | {"blk.2.nextn.eh_proj.weight": (8, 8)}, {})
    assert back.placements == model.placements and "multi-token" in back.notes[0]


def test_a_file_that_contradicts_itself_is_refused():
    model = described(*source("mixtral"))
    for keys, shapes, message in [
        ({"general.architecture": "falcon"}, {}, "'falcon' is not supported. These are: bert"),
        ({"llama.block_count": 2**30}, {}, "from 1 to 512"),
        ({"llama.block_count": 3}, {}, "lacks the tensor blk.2"),
        ({"llama.expert_count": 2**30}, {}, "num_local_experts"),
        ({"llama.feed_forward_length": 8}, {}, "its keys imply"),
        ({}, {"blk.0.attn_sinks.weight": (32,)}, "no place for the tensor 'blk.0.attn_sinks"),
    ]:
        with pytest.raises(QConvertError, match=message):
            restore(model.metadata | keys, model.shapes | shapes, {})


ODD_VALUES = [None, 0, 1, 2, -1, 3, 2**31 - 1, 2**64, 0.0, 0.5, 1e-36, 1e37, math.nan, math.inf, True, "", "yarn"]
ODD_VALUES += ["longrope", [], [0], [[1]], [1.5] * 64, ["a", "b", "c"], {}, {"type": []}]


@pytest.mark.parametrize("row", GGUF_ARCHITECTURES, ids=lambda row: row.__name__)
def test_odd_values_raise_only_our_error(row, rounds=60):
    shapes, config = source(row.model_types[0])
    model, generator = described(shapes, config), random.Random(0)
    rarer = ["type", "factor", "attn_factor", "original_context_length", "yarn_log_multiplier"]
    rarer = [*(f"rope.scaling.{key}" for key in rarer), "attention.sliding_window_pattern", "nextn_predict_layers"]
    keys = [*model.metadata, *(f"{row.name}.{key}" for key in rarer)]
    settings = [*row.defaults, *row.fixed, "rope_scaling", "rope_parameters", "layer_types", "text_config", "head_dim"]
    scaling = ["rope_type", "factor", ORIGINAL, "mscale", "mscale_all_dim", "long_factor", "mrope_section"]

    def odd(names):
        return {name: generator.choice(ODD_VALUES) for name in generator.sample(names, generator.randint(1, 2))}

    for _ in range(rounds):
        divisors = [generator.choice([1.0, 2.0, 8.0, 1e-30, 1e30]) for _ in range(64)]
        constants = generator.choice([{}, {}, {"rope_freqs.weight": divisors}, {"rope_freqs.weight": sorted(divisors)}])
        changes = odd(settings) if generator.random() < 0.7 else {"rope_scaling": YARN | odd(scaling)}
        with contextlib.suppress(QConvertError):
            restore(model.metadata | odd(keys), model.shapes, constants)
        with contextlib.suppress(QConvertError):
            described(shapes, config | changes)


def test_the_manual_lists_every_model_type():
    page = (ROOT / "docs" / "reference" / "gguf-architectures.md").read_text()
    types = [*WRAPPERS, *(name for name in BY_MODEL_TYPE if not name.endswith("_text"))]
    assert [name for name in types if f"`{name}`" not in page] == []
