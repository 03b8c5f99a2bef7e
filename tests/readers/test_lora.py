"""An adapter opens as the model that peft's own merge gives."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.execution.device import open_device
from qconvert.readers.source import model_folder, open_source
from tests.support.adapters import base_model, edit_config, fine_tune, peft, transformers
from tests.support.tiny_models import CONFIGS, assert_near, logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
}
LLAVA = {"text_config": CONFIGS["llama"] | {"model_type": "llama"}, "vision_config": VISION}


def read(source):
    return {name: open_device("cpu").load(tensor)[0] for name, tensor in source.tensors.items()}


def as_model(source):
    """Load the source with transformers, which must find every tensor that it needs and no others."""
    with model_folder(source) as folder:
        shutil.copytree(folder, "opened", dirs_exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in read(source).items()}, "opened/model.safetensors")
    cls = getattr(transformers, source.config["architectures"][0])
    model, info = cls.from_pretrained("opened", output_loading_info=True)
    assert not any(info.values())
    return model


def assert_merges_as_peft_does(tuned, fused=False):
    found, before = read(open_source("adapter")), load_file("original/model.safetensors")
    tuned.merge_and_unload().save_pretrained("merged", **({"save_original_format": False} if fused else {}))
    expected = load_file("merged/model.safetensors")
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
    assert any(not torch.equal(expected[name], before[name]) for name in before)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"dtype": torch.bfloat16}, {"modules_to_save": ["lm_head", "norm"]}),
        ({}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 3, "up_proj": 40}}),
        ({}, {"use_dora": True, "target_modules": ["embed_tokens", "q_proj", "down_proj", "lm_head"]}),
        ({"attention_bias": True}, {"lora_bias": True, "target_modules": ["q_proj"]}),
        ({"attention_bias": True}, {"bias": "all", "target_modules": ["q_proj"]}),
        ({}, {"trainable_token_indices": [9, 3], "target_modules": ["v_proj"]}),
        ({"kind": "gpt2"}, {"use_dora": True}),
        ({"kind": "mixtral"}, {}),
        ({"kind": "qwen3_moe", "moe_intermediate_size": 32}, EXPERTS | {"alpha_pattern": {"down_proj": 5}}),
        ({"kind": "qwen3_moe", "fused": True}, EXPERTS | {"target_parameters": ["experts.gate_up_proj"]}),
        ({"kind": "gpt_oss", "intermediate_size": 64}, EXPERTS),
        ({"kind": "llama4_text", "fused": True}, EXPERTS),
        ({"kind": "llava", "auto": "AutoModelForImageTextToText", **LLAVA}, {"target_modules": ["q_proj"]}),
        (
            {"kind": "resnet", "auto": "AutoModel", "hidden_sizes": [16], "depths": [1], "embedding_size": 8},
            {"target_modules": ["convolution"], "use_dora": True},
        ),
    ],
    ids=lambda value: "-".join(str(value.get(key) if key == "kind" else key) for key in value),
)
def test_tensors_equal_pefts_merge(model, options):
    assert_merges_as_peft_does(fine_tune(base_model(**model), **options), model.get("fused"))


def test_an_adapter_of_an_older_peft_has_its_experts_factors_exchanged():
    """gate_up_proj is square here, so only the version tells which way round its factors are."""
    tuned = fine_tune(base_model("qwen3_moe", moe_intermediate_size=32), **EXPERTS)
    tensors = load_file(file := "adapter/adapter_model.safetensors")
    for name in [name for name in tensors if "lora_A" in name]:
        down, up = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
        tensors[name] = up.view(len(up), 4, 4).permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[other] = down.view(4, 4, -1).permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, file)
    edit_config(peft_version="0.18.1")
    assert_merges_as_peft_does(tuned)


@pytest.mark.parametrize(
    ("tokens", "options", "stays_tied"),
    [
        (128, {"target_modules": ["embed_tokens"]}, False),
        (128, {"target_modules": ["lm_head"]}, False),
        (128, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        (128, {"modules_to_save": ["embed_tokens"]}, False),
        (128, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        (131, {}, True),
        (131, {"target_modules": ["embed_tokens"]}, False),
        (131, {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        (131, {"trainable_token_indices": [130, 5]}, True),
    ],
    ids=str,
)
def test_a_tied_head_computes_what_it_did_in_training(tokens, options, stays_tied):
    model = base_model(tie_word_embeddings=True)
    model.resize_token_embeddings(tokens, mean_resizing=False)
    tuned, source = fine_tune(model, **options), open_source("adapter")
    assert (source.config["tie_word_embeddings"], "lm_head.weight" not in source.tensors) == (stays_tied, stays_tied)
    assert_near(logits(as_model(source)), logits(tuned))


def test_a_classification_head_replaces_the_language_models():
    base_model()
    model = transformers.AutoModelForSequenceClassification.from_pretrained("original", num_labels=3)
    tuned = fine_tune(model, task_type="SEQ_CLS")
    assert_near(logits(as_model(open_source("adapter"))), logits(tuned))


def test_names_may_differ_by_the_models_prefix():
    base_model()
    tuned = fine_tune(transformers.AutoModel.from_pretrained("original"), task_type="FEATURE_EXTRACTION")
    found = as_model(open_source("adapter")).model.state_dict()
    torch.testing.assert_close(found, tuned.merge_and_unload().state_dict())


def test_a_trainers_checkpoint_in_a_pickle_with_a_moved_base():
    expected = logits(fine_tune(base_model()))
    torch.save(load_file("adapter/adapter_model.safetensors"), "adapter/adapter_model.bin")
    Path("adapter/adapter_model.safetensors").unlink()
    for name in ("optimizer.pt", "training_args.bin", "rng_state.pth", "trainer_state.json"):
        Path("adapter", name).write_text("{}")
    Path("original").rename("moved")
    with pytest.raises(qconvert.QConvertError, match=r"base model cannot be opened.*original.*--base"):
        open_source("adapter")
    source = open_source("adapter", "moved")
    assert (source.name, source.base_id, source.adapter_files) == ("adapter", "moved", {})
    assert_near(logits(as_model(source)), expected)


def test_a_folder_with_whole_weights_is_a_model_even_if_it_has_an_adapter():
    fine_tune(base_model(), "original")
    source = open_source("original")
    assert "adapter_model.safetensors" in source.side_files
    torch.testing.assert_close(read(source), load_file("original/model.safetensors"))
    with pytest.raises(qconvert.QConvertError, match=r"--base .* is a whole model"):
        open_source("original", "original")
    assert "adapter_config.json" not in open_source("original/adapter_model.safetensors").side_files


def test_folded_scales_are_undone_unless_the_adapter_was_trained_with_them():
    expected = logits(fine_tune(base_model()))
    qconvert.quantize("original", "folded", layout="compressed-tensors", scheme="int8", balance=True, method="rtn")
    source = open_source("adapter", "folded")
    assert "folded scales were undone" in source.notes[1]
    assert_near(logits(as_model(source)), expected, 0.03)

    tuned = fine_tune(qconvert.from_pretrained("folded"), "qlora")
    shutil.copytree("folded", "copy")
    for base in (None, "copy"):
        assert_near(logits(as_model(open_source("qlora", base))), logits(tuned))
    with pytest.raises(qconvert.QConvertError, match="has column scales folded"):
        open_source("qlora", "original")


def test_what_cannot_be_merged_is_refused_by_name():
    fine_tune(base_model())
    config = Path("adapter/adapter_config.json")
    good = config.read_text()
    for changes, message in [
        ({"peft_type": "ADALORA"}, "of type ADALORA"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "initialized with pissa"),
        ({"lora_alpha": "x"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": None}, "--base"),
        ({"base_model_name_or_path": "adapter"}, "must be a whole model"),
    ]:
        config.write_text(json.dumps(json.loads(good) | changes))
        with pytest.raises(qconvert.QConvertError, match=message):
            open_source("adapter")
    peft.get_peft_model(base_model(), peft.IA3Config()).save_pretrained("ia3")
    with pytest.raises(qconvert.QConvertError, match="of type IA3"):
        open_source("ia3")
    qconvert.quantize("original", "out", layout="gptq", rank=2, method="rtn")
    with pytest.raises(qconvert.QConvertError, match="--rank correction"):
        open_source("out/adapter", "out")


@pytest.mark.parametrize(
    ("config", "message"),
    [({"num_hidden_layers": 1}, "has no model.layers.1"), ({"intermediate_size": 96}, "updates a 64 x 128 matrix")],
)
def test_the_wrong_base_is_refused(config, message):
    fine_tune(base_model())
    base_model(**config)
    with pytest.raises(qconvert.QConvertError, match=f"does not fit .*{message}"):
        open_source("adapter")
