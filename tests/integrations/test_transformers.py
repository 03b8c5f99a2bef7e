"""Small random models of transformers, compared with float models loaded from the dequantized checkpoints."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

import qconvert
from qconvert.nn.layers import Experts
from qconvert.targets import TARGETS
from tests.support.checkpoints import flip_in_tensor, resave
from tests.support.optional import require
from tests.support.tiny_models import (
    CONFIGS,
    TIED,
    TOKENS,
    assert_near,
    convert,
    float_reference,
    held_bytes,
    language_model,
    logits,
    quantized_names,
    saved,
)

transformers = require("transformers")
Auto = transformers.AutoModelForCausalLM


def on_meta(path):
    config = transformers.AutoConfig.from_pretrained(path)
    with torch.device("meta"):
        model = Auto.from_config(config)
    return qconvert.load_into(model, path).eval()


def file_bytes(path):
    return sum(file.stat().st_size for file in path.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("llama", TIED),
        ("gemma3_text", TIED),
        ("gpt2", {"set": "*wte=int4"}),
        ("mixtral", {}),
        ("mixtral", {"set": {"*experts.1.*": "int8-row", "*experts.2.w3*": "int3"}}),
        ("qwen3_moe", {"scheme": "int4", "rank": 2, "hadamard": True}),
        ("qwen3_moe", {"fused": True, "rank": 2}),
        ("qwen3_moe", {"fused": True, "scheme": "nvfp4"}),
        ("gpt_oss", {"scheme": "int4"}),
    ],
    ids=str,
)
def test_each_way_to_load_matches_the_dequantized_model_and_is_no_larger_than_the_file(model_type, options):
    path = language_model(model_type, **options)
    models = [qconvert.from_pretrained(path), Auto.from_pretrained(path), on_meta(path)]
    reference = float_reference(path, models[0])
    for model in models:
        assert_near(logits(model), logits(reference))
        assert held_bytes(model) < file_bytes(path)
        assert all(isinstance(m, Experts) for name, m in model.named_modules() if name.endswith("experts"))
        qconvert.dequantize_model(model)
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
        assert_near(logits(model), logits(reference))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama4_text", {}),
        ("qwen3_moe", {"fused": True, "scheme": "fp8-block"}),
        ("mixtral", {"skip": "*.w2"}),
    ],
    ids=str,
)
def test_experts_without_a_routed_matmul_are_dequantized_on_each_use(model_type, options):
    model = qconvert.from_pretrained(path := language_model(model_type, **options))
    assert any(name.endswith("experts.gate_up_proj") for name in quantized_names(model))
    assert_near(logits(model), logits(float_reference(path, model)))


def test_stacked_experts_with_a_skipped_one_are_dequantized_with_a_warning():
    path = language_model("mixtral", skip="*.0.*.experts.3.w2")
    with pytest.warns(UserWarning, match="cannot use model.layers.0.mlp.experts.down_proj as quantized"):
        model = qconvert.from_pretrained(path)
    assert_near(logits(model), logits(float_reference(path, model)))


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "mixtral"])
def test_the_awq_layout_with_folded_balance_scales(model_type):
    path = language_model(model_type, layout="awq")
    assert '"fold"' in (path / "qconvert.json").read_text()
    for model in (qconvert.from_pretrained(path), on_meta(path)):
        assert "model.layers.0.self_attn.q_proj.weight" in quantized_names(model)
        assert_near(logits(model), logits(float_reference(path, model)))


@pytest.mark.parametrize(
    "layout", [name for name, layout in TARGETS.items() if not layout.single_file and name != "mlx"]
)
def test_every_layout_loads_and_applies_its_low_rank_adapter_once(layout):
    rank = 0 if TARGETS[layout].adapter_folder is None else 2
    path = language_model("llama", config={"hidden_size": 128, "head_dim": 64}, layout=layout, rank=rank)
    model = qconvert.from_pretrained(path)
    assert len(quantized_names(model)) == 14
    assert_near(logits(model), logits(float_reference(path, model)))


def test_a_fused_qkv_projection_is_split_into_three():
    config = transformers.AutoConfig.for_model(
        "nomic_bert", vocab_size=128, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=4
    )
    path = convert(saved(transformers.AutoModelForMaskedLM.from_config(config)), rank=2)
    assert "Wqkv" in (path / "qconvert.json").read_text()
    model = qconvert.from_pretrained(path)
    assert (
        sum(name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")) for name in quantized_names(model)) == 3
    )
    assert_near(logits(model), logits(float_reference(path, model)))


def test_a_vision_model_whose_experts_are_stored_transposed():
    text = CONFIGS["qwen3_moe"] | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    source = saved(transformers.AutoModelForImageTextToText.from_config(config), fused=True)
    resave(
        source / "model.safetensors",
        lambda tensors: tensors.update({name: t.mT.contiguous() for name, t in tensors.items() if "experts" in name}),
    )
    model = qconvert.from_pretrained(path := convert(source))
    assert isinstance(model.model.language_model.layers[0].mlp.experts, Experts)
    assert_near(logits(model), logits(float_reference(path, model)))


def test_other_weight_conversions_are_applied_to_dequantized_weights():
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping
    from transformers.core_model_loading import Concatenate, WeightConverter

    class Joined(transformers.Phi3ForCausalLM):
        """Loads Llama checkpoints by fusing their projections."""

    joins = [(["q_proj", "k_proj", "v_proj"], "qkv_proj"), (["gate_proj", "up_proj"], "gate_up_proj")]
    register_checkpoint_conversion_mapping("Joined", [WeightConverter(*join, [Concatenate(0)]) for join in joins])
    path = language_model("llama")
    with pytest.warns(UserWarning, match="cannot use model.layers.0.mlp.gate_up_proj.weight, "):
        model = qconvert.load_into(Joined(transformers.Phi3Config(**CONFIGS["llama"], rms_norm_eps=1e-6)), path)
    assert_near(logits(model.eval()), logits(qconvert.from_pretrained(path)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_t5_reads_its_weights_dtype_and_keeps_wo_in_float32(dtype):
    config = transformers.T5Config(vocab_size=128, d_model=64, d_ff=128, d_kv=16, num_layers=1, num_heads=4)
    path = convert(saved(transformers.T5ForConditionalGeneration(config)), scheme="int8-row", set="shared=int8-row")
    model = qconvert.from_pretrained(path, dtype=dtype)
    reference = float_reference(path, model)
    for name, parameter in reference.named_parameters():
        assert model.get_parameter(name).dtype == parameter.dtype
    assert model.encoder.block[0].layer[1].DenseReluDense.wi.weight_scale.dtype == torch.float32
    assert_near(*(m(TOKENS, decoder_input_ids=TOKENS).logits for m in (model, reference)), 0.03)


def test_a_single_file_with_a_config_beside_it():
    language_model("llama")
    transformers.GenerationConfig(max_new_tokens=3).save_pretrained("original")
    model = qconvert.from_pretrained(convert("original/model.safetensors"))
    assert quantized_names(model) and model.generate(TOKENS).shape == (2, 8 + 3)
    assert_near(logits(model), logits(float_reference(Path("converted"), model)))


def test_generate_after_retying_copying_and_casting():
    model = qconvert.from_pretrained(path := language_model("llama", **TIED), attn_implementation="eager")
    reference = float_reference(path, model)
    assert model.config._attn_implementation == "eager"
    model.tie_weights()
    assert model.lm_head.weight_codes is model.model.embed_tokens.weight_codes
    expected = reference.generate(TOKENS, max_new_tokens=8)
    for other in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other.generate(TOKENS, max_new_tokens=8), expected)
    assert_near(logits(model.half()), logits(reference.half()), 0.01)
    assert model.lm_head.weight_scale.dtype == torch.float32


@pytest.mark.parametrize(("model_type", "options"), [("gemma3_text", TIED), ("mixtral", {}), ("gpt_oss", {})])
def test_compiles_as_one_graph(model_type, options):
    model = qconvert.from_pretrained(language_model(model_type, **options))
    graphs = []

    def backend(graph, inputs):
        graph.graph.eliminate_dead_code()
        graphs.append(str(graph.graph))
        return graph

    assert_near(logits(torch.compile(model, fullgraph=True, backend=backend)), logits(model))
    assert "qconvert.linear" in graphs[0] and "qconvert.decode" not in graphs[0]


@pytest.mark.parametrize(("model_type", "options"), [("llama", TIED), ("gemma3_text", {}), ("mixtral", {})])
@pytest.mark.parametrize("buffers", [False, True])
def test_offloading_to_disk(model_type, options, buffers):
    path = language_model(model_type, **options)
    device_map = {"model.layers.0": "cpu", "model.rotary_emb": "cpu", "model.norm": "cpu"}
    device_map |= dict.fromkeys(["model.embed_tokens", "model.layers.1", "lm_head"], "disk")
    model = Auto.from_pretrained(path, device_map=device_map, offload_folder="offload", offload_buffers=buffers)
    for _ in range(2):
        assert torch.equal(logits(model), logits(qconvert.from_pretrained(path)))
        assert model.model.layers[1].self_attn.q_proj.weight_codes.is_meta
    with pytest.raises(qconvert.QConvertError, match="offloaded"):
        qconvert.dequantize_model(model)


def test_an_automatic_device_map_counts_quantized_bytes():
    path = language_model("llama", **TIED | {"config": {"num_hidden_layers": 8, "tie_word_embeddings": True}})
    options = {"device_map": "auto", "offload_folder": "offload"}
    roomy = qconvert.from_pretrained(path, max_memory={"cpu": file_bytes(Path("original")) // 3}, **options)
    tight = qconvert.from_pretrained(path, max_memory={"cpu": held_bytes(roomy) * 2 // 3}, **options)
    assert not any(parameter.is_meta for parameter in roomy.parameters())
    assert set(tight.hf_device_map.values()) == {"cpu", "disk"}
    assert torch.equal(logits(tight), logits(roomy))


@pytest.mark.parametrize(
    ("model_type", "targets"), [("llama", "all-linear"), ("gpt2", ["c_attn"]), ("mixtral", ["q_proj"])]
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_trains_as_on_the_float_model_and_merges_once_dequantized(model_type, targets):
    peft = require("peft")
    base = qconvert.from_pretrained(path := language_model(model_type))
    trained = []
    for model in (base, float_reference(path, base)):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets))
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=1.0), []
        for _ in range(4):
            losses.append(model(TOKENS, labels=TOKENS).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        assert losses[-1] < losses[0]
        trained.append(model)
    expected = logits(trained[1])
    assert_near(logits(trained[0]), expected, 1e-3)

    trained[0].save_pretrained("adapter")
    again = peft.PeftModel.from_pretrained(qconvert.from_pretrained(path), "adapter")
    assert_near(logits(again), expected, 1e-3)
    with pytest.raises(qconvert.QConvertError, match="dequantize_model"):
        again.merge_and_unload()
    assert_near(logits(qconvert.dequantize_model(again).merge_and_unload()), expected, 1e-3)


@pytest.mark.parametrize("load", [qconvert.from_pretrained, on_meta])
def test_saving_is_refused_until_the_model_is_dequantized(load):
    model = load(language_model("mixtral", config={"tie_word_embeddings": True}, set="*embed_tokens=nf4"))
    expected = logits(model)
    for part in (model, model.model):
        with pytest.raises(ValueError, match="not serializable"):
            part.save_pretrained("again")
    assert not Path("again").exists()
    model.dequantize().save_pretrained("again")
    assert "quantization_config" not in Path("again/config.json").read_text()
    assert_near(logits(Auto.from_pretrained("again")), expected)


def test_other_heads_report_missing_and_unexpected_keys():
    path = language_model("llama")
    model, info = transformers.AutoModelForSequenceClassification.from_pretrained(path, output_loading_info=True)
    assert (set(info["missing_keys"]), set(info["unexpected_keys"])) == ({"score.weight"}, {"lm_head.weight"})
    base_model = transformers.AutoModel.from_pretrained(path)
    assert quantized_names(base_model)
    assert torch.equal(base_model(TOKENS).last_hidden_state, model.model(TOKENS).last_hidden_state)


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight_scale"])
def test_corruption_is_detected_by_transformers_own_loader(name):
    flip_in_tensor((path := language_model("llama")) / "model.safetensors", name)
    with pytest.raises(qconvert.IntegrityError, match=name):
        Auto.from_pretrained(path)


def test_a_config_that_does_not_fit_is_refused():
    path = language_model("mixtral")
    with pytest.raises(qconvert.QConvertError, match=r"lacks model\.layers\.2"):
        qconvert.from_pretrained(path, num_hidden_layers=3)
    with pytest.raises(qconvert.QConvertError, match=r"experts.gate_up_proj is \[4, 256, 64\] in the checkpoint"):
        qconvert.from_pretrained(path, intermediate_size=64)


def test_generate_gives_transformers_own_tokens_with_any_cache():
    model = qconvert.from_pretrained(language_model("llama"))
    options = {"max_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True}
    expected, found = model.generate(TOKENS, **options), qconvert.generate(model, TOKENS, **options)
    assert isinstance(found.past_key_values, transformers.StaticCache)
    own = qconvert.generate(model, TOKENS, past_key_values=transformers.DynamicCache(), **options)
    assert torch.equal(found.sequences, expected.sequences) and torch.equal(own.sequences, expected.sequences)
    config = transformers.GenerationConfig(cache_implementation="dynamic", **options)
    assert isinstance(qconvert.generate(model, TOKENS, config).past_key_values, transformers.DynamicCache)
    for assistant in ({"assistant_model": model}, {"prompt_lookup_num_tokens": 2}):
        assisted = qconvert.generate(model, TOKENS[:1], **options, **assistant)
        assert torch.equal(assisted.sequences, expected.sequences[:1])
    with pytest.raises(qconvert.QConvertError, match="not a str"):
        qconvert.generate("converted", TOKENS)
