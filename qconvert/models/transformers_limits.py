"""What transformers' model code does that stops it from loading or running a layout with packed weights.

The tables describe transformers 5.17, and tests/models/test_transformers_limits.py compares them with its source.
"""

import re
from collections.abc import Collection, Iterator
from functools import cache

from qconvert.fields import Json

IMPORT_HINT: Json = {"transformers_weights": "import qconvert before you load this quantized model.safetensors"}
"""An entry for a native folder's config.json, which qconvert's quantizer removes. transformers skips a `quant_method`
that it does not know, but it stops at this missing file, and names it in the error. Without the `.safetensors` suffix,
it would also refuse to load a state dict with this config."""

_READ_IN_ANY_MODEL = r"dt_proj|DenseReluDense\.wo|tdnn\.\d+\.kernel"
_READ_BY_MODEL_TYPE = {
    model_type: modules
    for model_types, modules in {
        "axk2 deepseek_v32 glm5_next glm_moe_dsa hy_v4": r"weights_proj",
        "blip_2": r"itm_head|(text|vision)_projection",
        "colmodernvbert colpali colqwen2": r"embedding_proj_layer",
        "conditional_detr dab_detr detr maskformer": r"bbox_attention\.k_(proj|linear)",
        "cosmos3_edge muse_glimmer siglip2": r"patch_embedding",
        "deberta": r"self\.in_proj",
        "ernie4_5_vl_moe": r"patch_embed\.proj",
        "esm": r"contact_head\.regression",
        "esmfold2": r"(atom|coords)_linear|(noise|pair)_proj|(pae|distogram)_head|token_bonds|embed",
        "gemma4": r"patch_embedder\.input_proj",
        "gemma4_assistant gemma4_unified_assistant": r"pre_projection",
        "gemma4_unified": r"embedding_projection|patch_dense",
        "granite_speech5 granite_speech5_ctc granite_speech5_encoder": r"input_linear",
        "hunyuan_v1_moe": r"gate\.wg",
        "kosmos_2_5 pix2struct switch_transformers": r"mlp\.wo",
        "layoutlmv2 layoutlmv3 pp_doclayout_v2": r"rel_pos(_x|_y)?_bias",
        "longcat_flash": r"router\.classifier",
        "mobilebert": r"predictions\.(dense|decoder)",
        "neomme": r"multi_vector_head\.proj|unembedding_projection",
        "nllb_moe": r"ffn\.fc2",
        "reformer": r"self_attention\.(query_key|value)",
        "rwkv": r"attention\.output|feed_forward\.value",
        "timesfm2_5": r"input_layer",
        "unispeech wav2vec2 wav2vec2_conformer": r"project_q",
        "wavlm": r"attention\.(q|k|v|out)_proj",
    }.items()
    for model_type in model_types.split()
}
"""The modules whose weight's values, dtype or device a model reads during inference."""
_BLOOM_SLICES = r"self_attention\.dense|dense_4h_to_h"

# transformers runs `_init_weights` on every module after loading, even if no weight is missing.
_INITIALIZES_NAMED_LAYERS = frozenset(
    """
    align altclip chinese_clip clipseg clvp d_fine data2vec_audio deformable_detr deimv2 esmfold2 falcon_mamba gpt2
    gpt_bigcode grounding_dino groupvit kosmos_2 longt5 lw_detr mamba mamba2 mask2former mlcd mm_grounding_dino
    modernbert modernbert_decoder modernvbert mt5 nanochat neomme omdet_turbo oneformer owlv2 owlvit pix2struct
    pop2piano pp_doclayout_v2 pp_doclayout_v3 recurrent_gemma rf_detr rt_detr rt_detr_v2 sam3_lite seamless_m4t
    seamless_m4t_v2 siglip siglip2 speecht5 switch_transformers t5 udop umt5 unispeech unispeech_sat vjepa2 wav2vec2
    wav2vec2_bert wav2vec2_conformer wavlm xclip
    """.split()  # noqa: SIM905
)
"""Models that then read the `.weight` of certain layers, whatever class has replaced those."""
_INITIALIZES_EVERY_LINEAR = frozenset(
    """
    blt bridgetower chmv2 clap cvt dinov2 dinov2_with_registers dinov3_vit emu3 eomt falcon fastspeech2_conformer
    fastspeech2_conformer_with_hifigan hiera higgs_audio_v2_tokenizer ijepa maskformer maskformer_swin mgp_str
    musicgen_melody pvt pvt_v2 radio rwkv sapiens2 seggpt slanet slanext timesformer tipsv2 tipsv2_dpt videomt
    videoprism vitdet vitpose vitpose_backbone xcodec xlstm
    """.split()  # noqa: SIM905
)
"""Models that then read the `.weight` of every nn.Linear. Only compressed-tensors leaves its layers in that class."""


def reads_weight_directly(name: str, tensor_names: Collection[str], config: Json) -> str | None:
    """Why the weight `name` must stay in floating point for transformers to run the model, or None."""
    module = name.removesuffix(".weight")
    parent = module.removesuffix("out_proj")
    if parent != module and any(f"{parent}{own}_proj_weight" in tensor_names for own in ("in", "q")):
        return "nn.MultiheadAttention reads this weight without calling its layer"
    model_types = set(_model_types(config, towers=True))
    patterns = [_READ_IN_ANY_MODEL, *(_READ_BY_MODEL_TYPE[kind] for kind in model_types & _READ_BY_MODEL_TYPE.keys())]
    if "bloom" in model_types and config.get("slow_but_exact"):
        patterns.append(_BLOOM_SLICES)
    if re.search(rf"(^|\.)({'|'.join(patterns)})$", module):
        return "the model reads this weight without calling its layer"
    return None


def load_failure(layout: str, config: Json, packed: bool = True) -> str | None:
    """Why transformers' `from_pretrained` raises on this model in this layout, or None.

    `packed` is false if every quantized layer still has a tensor called `weight`, as with FP8 in compressed-tensors.
    """
    if not packed or layout not in ("compressed-tensors", "awq", "awq-v2", "gptq"):
        return None
    for kind in _model_types(config, towers=False):
        if kind in _INITIALIZES_NAMED_LAYERS or (kind in _INITIALIZES_EVERY_LINEAR and layout == "compressed-tensors"):
            return f"its code for {kind} initializes each layer's .weight, which packed {layout} layers lack"
    return None


def _model_types(config: Json, towers: bool) -> Iterator[str]:
    """The types of a model and its parts, without suffixes such as `_text_model`.

    Without `towers`, this omits a language model's vision and audio encoders, which are not quantized by default.
    """
    if isinstance(kind := config.get("model_type"), str):
        yield _without_suffix(kind)
    for key, part in config.items():
        if isinstance(part, dict):
            is_tower = "text_config" in config and re.search("vision|visual|audio|encoder", key)
            if towers or not is_tower:
                yield from _model_types(part, towers)


@cache
def _without_suffix(model_type: str) -> str:
    return re.sub(r"(_text|_vision|_vision_encoder)+(_model)?$|_audio_model$", "", re.sub(r"[-.]", "_", model_type))
