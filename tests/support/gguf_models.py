"""A tiny random model of each GGUF architecture and variant, with a tokenizer.

Each config.json holds only the settings below, as published configs leave out defaults. Most use the spelling of
transformers 4. The weights are large enough that attention is sharp, so a misplaced row changes the logits.
"""

import copy
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from qconvert.containers.safetensors import TensorSpec
from qconvert.models.roles import ModelInfo
from tests.support.tokenizers import VOCAB_SIZE, save_tokenizer


@dataclass(frozen=True)
class Case:
    model_class: str
    config: dict
    tokenizer: str = "gpt-2"
    """One of `tokenizers.KINDS`, or a model on the Hub."""
    fused: bool = False
    """Whether the experts are saved as transformers holds them."""
    files: dict = field(default_factory=dict)


_TEXT = {"vocab_size": VOCAB_SIZE, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_WIDE_HEADS = _TEXT | {"head_dim": 128}
_TIED = {"tie_word_embeddings": True}
_ORIGINAL = "original_max_position_embeddings"
_YARN = {"type": "yarn", "factor": 8.0, _ORIGINAL: 128}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 128}
_EXPERTS = {"intermediate_size": 256, "num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_MOE = _WIDE_HEADS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_QWEN_MOE |= {"norm_topk_prob": True}
_GEMMA = _WIDE_HEADS | {"query_pre_attn_scalar": 128, "sliding_window": 24}
_DELTA_NET = _WIDE_HEADS | {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 2}
_DEEPSEEK = _TEXT | {"num_key_value_heads": 4, "kv_lora_rank": 256, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
_DEEPSEEK |= {"v_head_dim": 64, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_DEEPSEEK |= {"first_k_dense_replace": 1, "q_lora_rank": 256}
_DEEPSEEK_V2_YARN = _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707, "beta_fast": 32, "beta_slow": 1}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 16, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}
_QWEN_VISION |= {"patch_size": 4}
_BERT = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}


def _longrope(pairs):
    factors = {"short_factor": [1 + i / 50 for i in range(pairs)], "long_factor": [1 + i / 4 for i in range(pairs)]}
    return {"type": "longrope"} | factors


def _mrope(sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": sections} | more}


def _pooling(settings):
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    modules += [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    return {"modules.json": modules, "1_Pooling/config.json": settings}


CASES = {
    "llama": Case("LlamaForCausalLM", _TEXT | _TIED | {"vocab_size": 49152}, "HuggingFaceTB/SmolLM2-135M"),
    "llama3": Case("LlamaForCausalLM", _WIDE_HEADS | {"rope_theta": 5e5, "rope_scaling": _LLAMA3}, "llama-bpe"),
    "llama-biases": Case("LlamaForCausalLM", _TEXT | {
        "attention_bias": True, "mlp_bias": True, "num_key_value_heads": None, "intermediate_size": 352,
        "rope_scaling": {"type": "linear", "factor": 4.0},
    }, "llama-spm"),
    "llama-longrope": Case("LlamaForCausalLM", _TEXT | {"rope_scaling": _longrope(32) | {_ORIGINAL: 256}}),
    "mistral": Case("MistralForCausalLM", _TEXT | {"rope_theta": 1e6, "rope_scaling": _YARN}, "mistral-spm"),
    "mixtral": Case("MixtralForCausalLM", _TEXT | _EXPERTS | {"intermediate_size": 512}, "mistral-spm"),
    "mixtral-fused": Case("MixtralForCausalLM", _TEXT | _EXPERTS, "mistral-spm", fused=True),
    "ministral3": Case("Ministral3ForCausalLM", _WIDE_HEADS | {"rope_parameters": _YARN | {
        "rope_type": "yarn", "rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3,
        "beta_fast": 8.0, "beta_slow": 2.0,
    }}, "llama-bpe"),
    "mistral3": Case("Mistral3ForConditionalGeneration", {
        "text_config": _WIDE_HEADS | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _VISION | {"model_type": "pixtral"}, "tie_word_embeddings": False,
    }, "llama-bpe"),
    "llava": Case("LlavaForConditionalGeneration", {
        "text_config": _TEXT | {"model_type": "llama"}, "vision_config": _VISION | {"model_type": "clip_vision_model"},
    }, "llama-spm"),
    "qwen2": Case("Qwen2ForCausalLM", _TEXT | _TIED | {"rope_theta": 1e6, "rope_scaling": _YARN}, "qwen2"),
    "qwen2_5_vl": Case("Qwen2_5_VLForConditionalGeneration", _TEXT | {
        "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}, "vision_config": _QWEN_VISION,
    }, "qwen2"),
    "qwen3": Case("Qwen3ForCausalLM", _TEXT | {"rope_scaling": _YARN | {"attention_factor": 1.5}}, "qwen2"),
    "qwen3_vl": Case("Qwen3VLForConditionalGeneration", {
        "text_config": _WIDE_HEADS | _mrope([24, 20, 20], mrope_interleaved=True),
        "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    }, "qwen2"),
    "qwen3_vl_moe": Case("Qwen3VLMoeForConditionalGeneration", {
        "text_config": _QWEN_MOE | _mrope([24, 20, 20]) | {"tie_word_embeddings": False, "moe_intermediate_size": 96},
        "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    }, "qwen2"),
    "qwen3_moe": Case("Qwen3MoeForCausalLM", _QWEN_MOE, "qwen2"),
    "qwen3_moe-fused": Case("Qwen3MoeForCausalLM", _QWEN_MOE | {"moe_intermediate_size": 96}, "qwen2", fused=True),
    "qwen3_5": Case("Qwen3_5ForConditionalGeneration", {
        "text_config": _DELTA_NET | _mrope([6, 5, 5], mrope_interleaved=True, partial_rotary_factor=0.25) | {
            "linear_num_value_heads": 8, "layer_types": ["linear_attention", "full_attention"],
        },
        "vision_config": _QWEN_VISION | {"num_position_embeddings": 16},
    }, "qwen35"),
    "qwen3_5-text": Case("Qwen3_5ForCausalLM", _DELTA_NET | _TIED | _mrope([6, 5, 5]) | {
        "linear_num_value_heads": 2, "num_hidden_layers": 4,
    }, "qwen35"),
    "gemma2": Case("Gemma2ForCausalLM", _GEMMA | {
        "attn_logit_softcapping": 5.0, "final_logit_softcapping": 4.0, "rope_theta": 5e4,
    }, "gemma-spm"),
    "gemma3": Case("Gemma3ForConditionalGeneration", {
        "text_config": _GEMMA | {
            "num_hidden_layers": 6, "vocab_size": VOCAB_SIZE + 64,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        "vision_config": _VISION | {"vision_use_head": False}, "mm_tokens_per_image": 4,
    }, "gemma-spm"),
    "gemma3-text": Case("Gemma3ForCausalLM", _GEMMA | {
        "layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 4.0,
        "rope_parameters": {
            "full_attention": _YARN | {"rope_type": "yarn", "rope_theta": 5e5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
        },
    }, "gemma-spm"),
    "phi3": Case("Phi3ForCausalLM", _TEXT | {_ORIGINAL: 1024}, "llama-spm"),
    "phi3-longrope": Case("Phi3ForCausalLM", _TEXT | _TIED | {
        _ORIGINAL: 256, "partial_rotary_factor": 0.75, "rope_scaling": _longrope(24), "sliding_window": 2048,
    }, "llama-spm"),
    "gpt2": Case("GPT2LMHeadModel", {"n_embd": 256, "n_layer": 2, "n_head": 4, "n_ctx": 1024}, "openai-community/gpt2"),
    "gpt_oss": Case("GptOssForCausalLM", _TEXT | _EXPERTS | {
        "intermediate_size": 96, "sliding_window": 24, "rope_scaling": _YARN | {"rope_type": "yarn", "truncate": True},
    }, "gpt-oss"),
    "deepseek_v2": Case("DeepseekV2ForCausalLM", _DEEPSEEK | {
        "rope_scaling": _DEEPSEEK_V2_YARN, "routed_scaling_factor": 2.0,
    }, "deepseek-llm"),
    "deepseek_v2-lite": Case("DeepseekV2ForCausalLM", _DEEPSEEK | {
        "q_lora_rank": None, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 96,
    }, "deepseek-llm"),
    "deepseek_v3": Case("DeepseekV3ForCausalLM", _DEEPSEEK | {
        "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "scoring_func": "sigmoid",
        "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    }, "deepseek-v3"),
    "bert": Case(
        "BertModel", _BERT, "sentence-transformers/all-MiniLM-L6-v2",
        files=_pooling({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}),
    ),
    "bert-cls": Case(
        "BertForMaskedLM", _BERT | {"vocab_size": VOCAB_SIZE}, "wordpiece", files=_pooling({"pooling_mode": "cls"})
    ),
}  # fmt: skip


def config_of(name):
    """The content of the case's config.json."""
    case = CASES[name]
    model_type = getattr(transformers, case.model_class).config_class.model_type
    return {"architectures": [case.model_class], "model_type": model_type} | copy.deepcopy(case.config)


def build(name):
    """The model in float32, with values that float16 and bfloat16 hold exactly."""
    model_class = getattr(transformers, CASES[name].model_class)
    config = model_class.config_class(**copy.deepcopy(CASES[name].config))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class._from_config(config, attn_implementation="eager").eval()
        for key, tensor in model.state_dict().items():
            _randomize(key, tensor, inputs_first=name == "gpt2" or (name == "gpt_oss" and ".experts." in key))
            tensor.copy_(tensor.bfloat16().half())
    return model


def _randomize(key, tensor, inputs_first):
    if tensor.dim() <= 1 or key.endswith("bias"):
        tensor += 0.2 * torch.randn_like(tensor)
    elif any(word in key for word in ("embed", "wte", "wpe")):
        tensor.normal_(std=0.05)
    else:
        matrix = tensor.mT if inputs_first else tensor
        columns = torch.exp(0.5 * torch.randn(matrix.shape[-1]))  # uneven, so that balancing has work to do
        matrix.copy_(torch.randn(matrix.shape) * columns / columns.norm())


def save(name, folder) -> Path:
    """Writes the model in float32, under the names of published checkpoints, with its tokenizer."""
    case, folder = CASES[name], Path(folder)
    model = build(name)
    model.save_pretrained(folder, save_original_format=not case.fused)
    if name == "qwen3_vl_moe":  # Its published experts are [experts, in, out].
        tensors = {key: t.mT.contiguous() if ".experts." in key else t for key, t in model.state_dict().items()}
        save_file(tensors, folder / "model.safetensors")
    for file, content in ({"config.json": config_of(name)} | case.files).items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    if "/" in case.tokenizer:
        from huggingface_hub import hf_hub_download

        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download(case.tokenizer, file), folder / file)
    else:
        save_tokenizer(folder, case.tokenizer)
    return folder


def read(folder):
    """A saved model's tensors, and what planning knows about it."""
    tensors = load_file(folder / "model.safetensors")
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return tensors, model_info(shapes, json.loads((folder / "config.json").read_text()))


def model_info(shapes, config):
    return ModelInfo({name: TensorSpec(name, "F32", shape) for name, shape in shapes.items()}, config)
