"""The architecture table: what qconvert must know about a model family beyond its tensors' names and shapes.

A model that is not listed still converts. It gets `Architecture()`, which folds no scales.
"""

import re
from dataclasses import dataclass

from qconvert.fields import Json


@dataclass(frozen=True)
class Smoothing:
    """Which layers of a transformer block read which norm. Patterns match module names within the block."""

    attention_consumers: str = r"self_attn\.(q|k|v|qkv)_proj"
    """The modules that read `input_layernorm`."""
    mlp_norm: str | None = "post_attention_layernorm"
    norm_offset: int = 0
    """1 if the norms multiply by 1 + weight, as Gemma's do."""


@dataclass(frozen=True)
class Architecture:
    smoothing: Smoothing | None = None
    """If given, column scales can be folded into the preceding layer."""
    conv1d: bool = False
    """Whether its linear layers are transformers' Conv1D, whose weights are [in, out]."""
    experts_inputs_first: bool = False
    """Whether fused experts are [experts, in, out]. It is used only if their shapes do not show it."""
    scaled_activations: bool = False
    """Whether AWQ runtimes expect scales for its activation functions, which qconvert does not write."""
    transformers_fault: str | None = None
    """Why transformers loads it wrongly from any layout but the native one."""


_LLAMA = Architecture(Smoothing())
_GEMMA2 = Architecture(Smoothing(mlp_norm="pre_feedforward_layernorm", norm_offset=1))
_LLAMA4 = Architecture(
    experts_inputs_first=True, transformers_fault="looks for Llama 4's experts under other names, and runs random ones"
)

ARCHITECTURES = {
    **dict.fromkeys(["llama", "mistral", "mixtral", "phi3", "phimoe"], _LLAMA),
    **dict.fromkeys(["qwen2", "qwen2_moe", "qwen3", "qwen3_moe"], _LLAMA),
    "phi": Architecture(Smoothing(attention_consumers=r"self_attn\.(q|k|v)_proj|mlp\.fc1", mlp_norm=None)),
    "gemma": Architecture(Smoothing(norm_offset=1)),
    **dict.fromkeys(["gemma2", "gemma3_text"], _GEMMA2),
    **dict.fromkeys(["llama4", "llama4_text"], _LLAMA4),
    **dict.fromkeys(
        ["gpt_oss", "qwen3_vl_moe", "qwen3_vl_moe_text", "aria", "aria_text", "openai_privacy_filter"],
        Architecture(experts_inputs_first=True),
    ),
    **dict.fromkeys(["gpt2", "openai-gpt", "imagegpt", "decision_transformer"], Architecture(conv1d=True)),
    **dict.fromkeys(
        ["bloom", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "starcoder2"], Architecture(scaled_activations=True)
    ),
    "falcon": Architecture(transformers_fault="does not treat Falcon's own Linear class as quantized"),
    "nomic_bert": Architecture(transformers_fault="renames and splits this model's layers as it loads them"),
}
"""By `model_type` in config.json."""

# The following go by module name alone, in any architecture.

FUSED_MODULES = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj"),
    **dict.fromkeys(["gate_proj", "up_proj", "w1", "w3"], "gate_up_proj"),
    **dict.fromkeys(["q_a_proj", "kv_a_proj_with_mqa"], "fused_qkv_a_proj"),
}
"""The module into which vLLM and SGLang fuse each of these."""
CONV1D_MODULES = r"c_attn|q_attn|c_fc|c_proj"
READ_DIRECTLY = re.compile(r"\.dt_proj\.weight$")
"""Weights that the model reads without calling their layer, so that another runtime cannot quantize them."""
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
