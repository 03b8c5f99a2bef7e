"""A tiny random model of each family, saved with the tensor names and shapes of its published checkpoints.

The sizes suit vLLM and 128-wide blocks. This module also runs in vLLM's environment, so it imports only torch,
transformers and safetensors, which transformers depends on.
"""

import copy
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 320
TOKENS = torch.randint(3, 300, (2, 24), generator=torch.Generator().manual_seed(0))
"""Plain text. The ids from 300 on mark images and videos."""


@dataclass(frozen=True)
class Family:
    model_class: str
    config: dict
    experts: str | None = None
    """The checkpoint's experts: "separate", "fused" ([experts, out, in]) or "transposed" ([experts, in, out])."""
    renames: dict = field(default_factory=dict)
    """Patterns in transformers' parameter names, and what the checkpoint has in their place."""


_TEXT = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HEADS = _TEXT | {"head_dim": 64}
_TOP_2 = {"num_experts_per_tok": 2}
_QWEN_MOE = _TOP_2 | {"num_experts": 4, "moe_intermediate_size": 128}
_DEEPSEEK_MOE = _TOP_2 | {"n_routed_experts": 4, "moe_intermediate_size": 128, "n_group": 1, "topk_group": 1}
_DENSE_THEN_MOE = _DEEPSEEK_MOE | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_mtp_layers": 0}
_SLIDING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
_VISION = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}

_DELTA_NET = _HEADS | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "full_attention_interval": 2}
# `in_proj_a` and `in_proj_b` have a row for each value head: enough to be quantized, but not a whole 128-wide block.
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 8}
_DELTA_NET_MOE = _DELTA_NET | _QWEN_MOE | {"shared_expert_intermediate_size": 128}
_GEMMA4 = _HEADS | _SLIDING | {"global_head_dim": 128, "vocab_size_per_layer_input": VOCABULARY}


def _qwen_vl(text, mrope_section, rotary_fraction=1.0, **vision):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": mrope_section, "mrope_interleaved": True}
    vision |= {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}
    return {
        "text_config": text | {"rope_parameters": rope | {"partial_rotary_factor": rotary_fraction}},
        "vision_config": vision | {"patch_size": 4, "num_position_embeddings": 16},
        "image_token_id": 300, "video_token_id": 301, "vision_start_token_id": 302, "vision_end_token_id": 303,
    }  # fmt: skip


def _gemma4(**text):
    vision = _VISION | {"num_key_value_heads": 2, "patch_size": 4, "position_embedding_size": 16}
    markers = ["image_token_id", "video_token_id", "audio_token_id", "boi_token_id", "eoi_token_id", "boa_token_id"]
    markers = {name: 300 + number for number, name in enumerate([*markers, "eoa_token_index"])}
    return {"text_config": _GEMMA4 | text, "vision_config": vision} | markers


_LLAVA_NAMES = {
    r"^model\.language_model\.": "language_model.model.",
    r"^lm_head\.": "language_model.lm_head.",
    r"^model\.": "",
}

FAMILIES = {
    "llama3": Family("LlamaForCausalLM", _HEADS),
    "llama4": Family("Llama4ForConditionalGeneration", {
        "text_config": _HEADS | {
            "num_hidden_layers": 2, "interleave_moe_layer_step": 2, "no_rope_layers": [1, 0], "num_local_experts": 4,
            "intermediate_size": 128, "intermediate_size_mlp": 512, "attention_chunk_size": 1024,
        },
        "vision_config": _VISION | {
            "intermediate_size": 512, "image_size": 16, "patch_size": 4, "vision_output_dim": 128,
            "projector_input_dim": 128, "projector_output_dim": 128,
        },
        "image_token_index": 300, "boi_token_index": 301, "eoi_token_index": 302,
    }, "transposed"),
    "mistral3": Family("Mistral3ForConditionalGeneration", {
        "text_config": _HEADS | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _VISION | {"model_type": "pixtral", "image_size": 16, "patch_size": 4},
        "image_token_index": 300, "tie_word_embeddings": False,
    }, renames=_LLAVA_NAMES),
    "mixtral": Family(
        "MixtralForCausalLM", _HEADS | _TOP_2 | {"num_local_experts": 4, "intermediate_size": 128}, "separate",
        {r"\.mlp\.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    ),
    "qwen2_5": Family("Qwen2ForCausalLM", _TEXT | {"tie_word_embeddings": True}),
    "qwen3": Family("Qwen3ForCausalLM", _HEADS),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _HEADS | _QWEN_MOE, "separate"),
    "qwen3_next": Family("Qwen3NextForCausalLM", _DELTA_NET_MOE, "separate"),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", _qwen_vl(_DELTA_NET, [3, 3, 2], 0.25)),
    "qwen3_5_moe": Family("Qwen3_5MoeForConditionalGeneration", _qwen_vl(_DELTA_NET_MOE, [3, 3, 2], 0.25), "fused"),
    "qwen3_vl": Family("Qwen3VLForConditionalGeneration", _qwen_vl(_HEADS, [12, 10, 10], deepstack_visual_indexes=[0])),
    # transformers tells the orientation of these experts from their shapes, so neither stack may be square.
    "qwen3_vl_moe": Family("Qwen3VLMoeForConditionalGeneration", _qwen_vl(
        _HEADS | _QWEN_MOE | {"moe_intermediate_size": 384, "tie_word_embeddings": False, "norm_topk_prob": True},
        [12, 10, 10], deepstack_visual_indexes=[0],
    ), "transposed"),
    "gemma3": Family("Gemma3ForConditionalGeneration", {
        "text_config": _HEADS | _SLIDING | {"query_pre_attn_scalar": 64},
        "vision_config": _VISION | {"image_size": 16, "patch_size": 4, "vision_use_head": False},
        "mm_tokens_per_image": 4, "image_token_index": 300, "boi_token_index": 301, "eoi_token_index": 302,
    }, renames=_LLAVA_NAMES | {r"^vision_tower\.(vision_model\.)?": "vision_tower.vision_model."}),
    # Like the small models: it has per-layer inputs, and its last layer reuses the keys and values of the one before.
    "gemma4": Family("Gemma4ForConditionalGeneration", _gemma4(
        num_hidden_layers=3, layer_types=["sliding_attention", "full_attention", "full_attention"],
        num_kv_shared_layers=1, hidden_size_per_layer_input=128, intermediate_size=256,
    )),
    # Like the large models: its full attention uses the keys as values, and has no v_proj.
    "gemma4_moe": Family("Gemma4ForConditionalGeneration", _gemma4(
        enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=128, intermediate_size=256,
        attention_k_eq_v=True, num_global_key_value_heads=1, hidden_size_per_layer_input=0,
    ), "fused"),
    "phi3": Family("Phi3ForCausalLM", _TEXT | {"original_max_position_embeddings": 2048}),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM", _HEADS | _DENSE_THEN_MOE | {"attention_bias": True, "use_qk_norm": True}, "separate"
    ),
    # Servers' MLA kernels take only the real model's key-value rank and head sizes.
    "deepseek_v3": Family("DeepseekV3ForCausalLM", _TEXT | _DENSE_THEN_MOE | {
        "num_attention_heads": 2, "q_lora_rank": 128, "kv_lora_rank": 512, "topk_method": "noaux_tc",
        "moe_layer_freq": 1, "scoring_func": "sigmoid",
    }, "separate"),
    "gpt_oss": Family("GptOssForCausalLM", _HEADS | _SLIDING | _TOP_2 | {
        "num_local_experts": 4, "intermediate_size": 256, "max_position_embeddings": 131072, "swiglu_limit": 7.0,
    }, "transposed"),
    "nemotron_h": Family("NemotronHForCausalLM", _HEADS | _DEEPSEEK_MOE | {
        "num_hidden_layers": 4, "hybrid_override_pattern": "M*-E", "moe_shared_expert_intermediate_size": 256,
        "mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 64, "chunk_size": 32,
    }, "separate", {r"^model\.": "backbone."}),
}  # fmt: skip


def build_family(name, **overrides):
    """The model in float32, with values that bfloat16 holds exactly. `overrides` change its text config."""
    family = FAMILIES[name]
    settings = copy.deepcopy(family.config)
    settings.get("text_config", settings).update(overrides)
    model_class = getattr(transformers, family.model_class)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**settings)).eval()
        for key, parameter in model.state_dict().items():
            _randomize(key, parameter, inputs_first=name in ("llama4", "gpt_oss") and ".experts." in key)
            parameter.copy_(parameter.bfloat16())
    return model


def _randomize(key, parameter, inputs_first):
    """Norms and biases start as ones and zeros, which would hide their loss. Columns get uneven sizes."""
    if parameter.dim() <= 1 or key.endswith("bias"):
        parameter += 0.1 * torch.randn_like(parameter)
    elif "embed" in key:
        parameter.normal_(std=0.05)
    else:
        matrix = parameter.mT if inputs_first else parameter
        columns = torch.exp(0.5 * torch.randn(matrix.shape[-1]))
        matrix.copy_(torch.randn(matrix.shape) * columns / columns.norm())


def save_family(name, folder, **overrides) -> Path:
    """Writes the model in bfloat16. It has no tokenizer and no image processor."""
    family, model, folder = FAMILIES[name], build_family(name, **overrides), Path(folder).absolute()
    tensors = {}
    for key, tensor in model.state_dict().items():
        if key.endswith("lm_head.weight") and model.config.tie_word_embeddings:
            continue
        for stored, part in _as_stored(name, key, tensor):
            for pattern, replacement in family.renames.items():
                stored = re.sub(pattern, replacement, stored)
            tensors[stored] = part.bfloat16().contiguous()
    model.config.architectures, model.config.dtype = [family.model_class], torch.bfloat16
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _as_stored(name, key, tensor):
    """transformers holds all experts fused, whatever the checkpoint does."""
    parent, _, projection = key.rpartition(".")
    if not parent.endswith(".experts") or tensor.dim() != 3:
        yield key, tensor
    elif FAMILIES[name].experts == "separate":
        projections = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
        for number, expert in enumerate(tensor):
            for module, part in zip(projections, expert.chunk(len(projections)), strict=True):
                yield f"{parent}.{number}.{module}.weight", part
    else:
        yield key, tensor.mT if name == "qwen3_vl_moe" else tensor


def load_family(name, folder, dtype=torch.float32, **options):
    """Loads a folder with transformers, and fails if a parameter is missing or a tensor is left over."""
    model_class = getattr(transformers, FAMILIES[name].model_class)
    model, info = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    assert not any(info.values()), info
    for module in model.modules():
        # bitsandbytes' kernel for processors with AVX512-BF16 refuses layers whose rows are not a multiple of 32.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model.eval()


def logits(name, model, tokens=TOKENS):
    """The float32 logits, [sequences, tokens, vocabulary], of a model or of a folder in floats."""
    if isinstance(model, str | Path):
        model = load_family(name, model)
    with torch.no_grad():
        return model(input_ids=tokens.to(model.device), use_cache=False).logits.float().cpu()
