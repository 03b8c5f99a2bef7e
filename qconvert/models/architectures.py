"""The architecture table: what qconvert must know about a model family beyond its tensors' names and shapes.

A model that is not listed still converts. It gets `Architecture()`, which folds no scales.
"""

import re
from dataclasses import dataclass, replace

from qconvert.fields import Json


@dataclass(frozen=True)
class Norm:
    """A norm whose weight can absorb the column scales of every module that reads its output."""

    name: str
    consumers: str
    offset: int = 0
    """1 if it multiplies by 1 + weight, as Gemma's norms do."""
    per_head: bool = False
    """Whether its weight has the size of one head, and is applied to each head of its consumer's input."""
    only_with: str | None = None
    """A module that the block must have. Of several entries for one norm, the first that applies is used."""


_MLP = r"(mlp|block_sparse_moe|feed_forward)(\.experts(\.\d+)?|\.shared_experts?)?"
_MLP_INPUTS = rf"{_MLP}\.(gate|router|shared_expert_gate|gate_proj|up_proj|gate_up_proj|w1|w3)"
_QKV = r"self_attn\.(q|k|v|qkv)_proj"
COMMON_MODULES = rf"{_MLP}\.(down_proj|w2|fc2)|self_attn\.(o_proj|dense|rotary_emb\.inv_freq)|.*norm"
"""Modules that are known in the blocks of every architecture, because they never read a norm of `Smoothing.norms`."""


@dataclass(frozen=True)
class Smoothing:
    """Where a transformer block can absorb column scales. Patterns match module names within the block.

    The defaults describe Llama. A block that has a tensor which no field accounts for is not folded.
    """

    norms: tuple[Norm, ...] = (Norm("input_layernorm", _QKV), Norm("post_attention_layernorm", _MLP_INPUTS))
    values: str | None = r"self_attn\.(v|qkv)_proj"
    """The projections whose rows of values reach the output projection beside them through linear operations only."""
    gated_up_projs: str | None = rf"{_MLP}\.(up_proj|gate_up_proj|w3)"
    """The up projections whose outputs are only multiplied by a gate before the down projection."""
    ungated_up_projs: str | None = None
    """The up projections that an activation function follows. They are folded if that is the squared ReLU."""
    others: str | None = None
    """Further tensors that neither read one of `norms` nor lie between a producer and its consumer."""


@dataclass(frozen=True)
class Architecture:
    smoothing: Smoothing | None = None
    """If given, column scales can be folded into the preceding layer."""
    wraps_text_model: bool = False
    """Whether it wraps whichever model `text_config` names, whose `smoothing` then applies."""
    conv1d: bool = False
    """Whether its linear layers are transformers' Conv1D, whose weights are [in, out]."""
    experts_inputs_first: bool = False
    """Whether fused experts are [experts, in, out]. It is used only if their shapes do not show it."""
    only_stacked_experts: bool = False
    """Whether transformers loads its experts only as 3-D stacks, and leaves them random if they are separate."""
    interleaved_experts: bool = False
    """Whether its fused experts alternate gate and up rows and have biases, as gpt-oss's do."""
    router_scales_inputs: bool = False
    """Whether the router's weight multiplies the input of an expert, and not its output."""
    permuted_qk: bool = False
    """Whether servers reorder the rows of its q and k projections as they load them."""
    sglang_reads_shared_expert: bool = False
    """Whether SGLang reads its shared expert's `weight`, which a packed layer lacks, in any layout but awq."""
    awq_needs_act_scales: bool = False
    """Whether AWQ runtimes expect scales for its activation functions, which qconvert does not write."""
    transformers_load_issue: str | None = None
    """Why transformers loads it wrongly from any layout but the native one."""


def _two_norms(attention: str = _QKV, mlp_norm: str = "post_attention_layernorm", offset: int = 0) -> tuple[Norm, ...]:
    return Norm("input_layernorm", attention, offset), Norm(mlp_norm, _MLP_INPUTS, offset)


_LLAMA = Architecture(Smoothing())
_LLAMA4 = Architecture(
    Smoothing(),
    router_scales_inputs=True,
    experts_inputs_first=True,
    only_stacked_experts=True,
    permuted_qk=True,
    transformers_load_issue="looks for Llama 4's experts under other names, and runs random ones",
)
_GEMMA2 = Architecture(Smoothing(_two_norms(mlp_norm="pre_feedforward_layernorm", offset=1)))
# Gemma 4 normalizes its values. Its router and its per-layer gate read the residual stream, and not a norm's output.
_GEMMA4 = Smoothing(
    norms=(
        *_two_norms(mlp_norm="pre_feedforward_layernorm"),
        Norm("pre_feedforward_layernorm_2", r"experts(\.\d+)?\.(gate|up|gate_up)_proj"),
    ),
    values=None,
    gated_up_projs=r"(mlp|experts\.\d+)\.up_proj",
    others=r"experts(\.\d+)?\.down_proj|router\.(proj|scale|per_expert_scale)|post_feedforward_layernorm_[12]"
    r"|per_layer_(input_gate|projection)|layer_scalar",
)
_GATED_DELTA_NET = Smoothing(
    norms=(
        *_two_norms(rf"{_QKV}|linear_attn\.in_proj_(qkvz|ba|qkv|z|a|b)", offset=1),
        Norm("linear_attn.norm", r"linear_attn\.out_proj", per_head=True),
    ),
    others=r"linear_attn\.(conv1d|A_log|dt_bias)",
)
_GLM4_MOE = Smoothing(others=r"mlp\.gate\.e_score_correction_bias")
_DEEPSEEK = replace(
    _GLM4_MOE,
    norms=(
        *_two_norms(r"self_attn\.(q_proj|q_a_proj|kv_a_proj_with_mqa)"),
        Norm("self_attn.q_a_layernorm", r"self_attn\.q_b_proj"),
        Norm("self_attn.kv_a_layernorm", r"self_attn\.kv_b_proj"),
    ),
    values=r"self_attn\.kv_b_proj",
)
# gpt-oss clamps the output of its up projections, and adds 1 to it.
_GPT_OSS = Smoothing(gated_up_projs=None, others=r"self_attn\.sinks|mlp\.experts\.(gate_up|down)_proj_bias")
_NEMOTRON_MLP = r"mixer(\.experts(\.\d+)?|\.shared_experts)?"
_NEMOTRON_H = Smoothing(
    norms=(
        Norm("norm", r"mixer\.(gate|fc1_latent_proj|shared_experts\.up_proj)", only_with="mixer.fc1_latent_proj"),
        Norm("norm", rf"mixer\.(gate|(in|q|k|v)_proj)|{_NEMOTRON_MLP}\.up_proj"),
        Norm("mixer.norm", r"mixer\.out_proj"),
    ),
    values=r"mixer\.v_proj",
    gated_up_projs=None,
    ungated_up_projs=rf"{_NEMOTRON_MLP}\.up_proj",
    others=rf"{_NEMOTRON_MLP}\.down_proj|mixer\.(o_proj|fc2_latent_proj|conv1d|A_log|D|dt_bias)"
    r"|mixer\.gate\.e_score_correction_bias",
)

ARCHITECTURES = {
    **dict.fromkeys(["llama", "mistral", "ministral3", "mixtral", "phi3", "phimoe"], _LLAMA),
    **dict.fromkeys(["llama4", "llama4_text"], _LLAMA4),
    "mistral3": Architecture(wraps_text_model=True),
    **dict.fromkeys(["qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_text"], _LLAMA),
    **dict.fromkeys(
        ["qwen3_vl_moe", "qwen3_vl_moe_text"],
        Architecture(Smoothing(), experts_inputs_first=True, only_stacked_experts=True),
    ),
    **dict.fromkeys(
        ["qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], Architecture(_GATED_DELTA_NET)
    ),
    "phi": Architecture(Smoothing((Norm("input_layernorm", r"self_attn\.(q|k|v)_proj|mlp\.fc1"),))),
    "gemma": Architecture(Smoothing(_two_norms(offset=1))),
    **dict.fromkeys(["gemma2", "gemma3", "gemma3_text"], _GEMMA2),
    **dict.fromkeys(["gemma4", "gemma4_text"], Architecture(_GEMMA4, only_stacked_experts=True)),
    "glm4_moe": Architecture(_GLM4_MOE, sglang_reads_shared_expert=True),
    "deepseek_v3": Architecture(_DEEPSEEK),
    "gpt_oss": Architecture(_GPT_OSS, experts_inputs_first=True, interleaved_experts=True),
    "nemotron_h": Architecture(_NEMOTRON_H),
    **dict.fromkeys(["aria", "aria_text", "openai_privacy_filter"], Architecture(experts_inputs_first=True)),
    **dict.fromkeys(["gpt2", "openai-gpt", "imagegpt", "decision_transformer"], Architecture(conv1d=True)),
    **dict.fromkeys(
        ["bloom", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "starcoder2"], Architecture(awq_needs_act_scales=True)
    ),
    "falcon": Architecture(transformers_load_issue="does not treat Falcon's own Linear class as quantized"),
    "nomic_bert": Architecture(transformers_load_issue="renames and splits this model's layers as it loads them"),
}
"""By `model_type` in config.json."""

# The following go by module name alone, in any architecture.

CONV1D_MODULES = r"c_attn|q_attn|c_fc|c_proj"
RUN_IN_FLOAT32 = re.compile(
    r"(^|\.)(DenseReluDense\.wo|qformer|indexer\.weights_proj|time_embedder|time_embeddings"
    r"|(visual_|text_)?modulation)\."
)
"""Layers that transformers and diffusers never quantize, whatever the config says."""
TIED_HEADS = ("lm_head", "lm_head.decoder", "cls.predictions.decoder", "vocab_projector", "proj_out")
"""Output heads that may be tied to the embedding. Each is then a Linear without a tensor of its own."""
RARE_TIED_HEADS = {
    "head": "decoder",
    "predictions": "predictions.decoder",
    "generator_predictions": "generator_lm_head",
    "biogpt": "output_projection",
}
"""More of them, each under the first word of a tensor name that identifies its model."""
OBSOLETE_BUFFERS = re.compile(r"(^|\.)(inv_freq|position_ids|attn\.bias|attention\.bias|masked_bias)$")
"""Older releases of transformers saved these, and newer ones do not."""


def architecture_of(config: Json) -> Architecture:
    return ARCHITECTURES.get(str(config.get("model_type")), Architecture())


def smoothing_of(config: Json) -> Smoothing | None:
    architecture, text_config = architecture_of(config), config.get("text_config")
    if architecture.wraps_text_model and isinstance(text_config, dict):
        return architecture_of(text_config).smoothing
    return architecture.smoothing
