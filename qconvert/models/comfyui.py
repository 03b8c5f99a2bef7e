"""How ComfyUI identifies a file by its tensors, and which of those it can load quantized.

The facts come from reading ComfyUI's comfy/model_detection.py and comfy/sd.py. No test can run it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from qconvert.containers.safetensors import TensorSpec

Tensors = Mapping[str, TensorSpec]


@dataclass(frozen=True)
class Family:
    name: str
    marker: str
    """A tensor that identifies the family, without the diffusion model's prefix."""
    input_width_read: str = ""
    """A regex for the linear layers from whose `weight.shape[1]` ComfyUI infers the model's sizes."""


_FLUX_INPUTS = r"img_in|txt_in|vector_in\.in_layer"
_FIRST_CONTEXT_KEY = r"transformer_blocks\.0\.attn2\.to_k"

# The first row that matches decides, as in ComfyUI.
DIFFUSION_MODELS = (
    Family("SD3", "joint_blocks.0.context_block.attn.qkv.weight", r"y_embedder\.mlp\.0|context_embedder"),
    Family("Stable Cascade", "clf.1.weight", r"down_blocks\.1\.0\.channelwise\.0"),
    Family(
        "Stable Audio",
        "transformer.rotary_pos_emb.inv_freq",
        r"to_(global|cond)_embed\.0|transformer\.(project_in|layers\.0\.(self_attn\.to_qkv|to_local_embed\.0))",
    ),
    Family("AuraFlow", "double_layers.0.attn.w1q.weight", r"cond_seq_linear"),
    Family("Hunyuan DiT", "mlp_t5.0.weight", r"extra_embedder\.0"),
    Family("Hunyuan Video", "txt_in.individual_token_refiner.blocks.0.norm1.weight", r"txt_in\.input_embedder"),
    Family("Hunyuan 3D", "latent_in.weight", r"latent_in|cond_in"),  # before Flux, whose blocks it shares
    Family("Flux", "double_blocks.0.img_attn.norm.key_norm.scale", _FLUX_INPUTS),  # also Flux 2 and Chroma
    Family("Flux", "double_blocks.0.img_attn.norm.key_norm.weight", _FLUX_INPUTS),
    Family("Mochi", "t5_yproj.weight"),
    Family("LTX-Video", "patchify_proj.weight", _FIRST_CONTEXT_KEY),
    Family("ACE-Step", "genre_embedder.weight"),
    Family("PixArt", "t_block.1.weight"),
    Family("Cosmos", "blocks.block0.blocks.0.block.attn.to_q.0.weight", r"x_embedder\.proj\.1"),
    Family(
        "Lumina 2 or Z-Image",
        "noise_refiner.0.attention.k_norm.weight",
        r"cap_embedder\.1|x_embedder|dec_net\.input_embedder\.embedder\.0",
    ),
    Family("CogVideoX", "blocks.0.norm1.linear.weight", r"blocks\.0\.norm1\.linear|patch_embed\.\w+|ofs_\w+_1"),
    Family("Wan", "head.modulation"),
    Family("HiDream-O1", "t_embedder1.mlp.0.weight"),
    Family("HiDream", "caption_projection.0.linear.weight"),
    Family("Cosmos Predict2", "blocks.0.mlp.layer1.weight", r"x_embedder\.proj\.1"),
    Family("OmniGen2", "time_caption_embed.timestep_embedder.linear_1.bias"),
    Family("Qwen-Image", "txt_norm.weight", r"img_in"),
    Family("Kandinsky", "visual_transformer_blocks.0.cross_attention.key_norm.weight", r"visual_embeddings\.in_layer"),
    Family("Stable Diffusion", "input_blocks.0.0.weight", rf"label_emb\.0\.0|input_blocks\..*\.{_FIRST_CONTEXT_KEY}"),
)
_BUNDLE_PREFIXES = ("model.diffusion_model.", "model.model.", "net.")
"""Where a checkpoint with several models has its diffusion model."""
_OTHER_MODELS = re.compile(
    r"(first_stage_model|(audio_)?vae|vocoder|pretransform|cond_stage_model|conditioner|embedder|text_encoders?"
    r"|text_embedding_projection)\."
)

_T5_LAST_BLOCK = "encoder.block.23.layer.1.DenseReluDense."
_T5_XXL_INNER_SIZE = 10240
_LANGUAGE_MODELS = (
    "model.layers.0.self_attn.k_proj.weight",
    "model.language_model.layers.0.linear_attn.A_log",  # Qwen3.5
    "model.visual.deepstack_merger_list.0.norm.weight",  # Qwen3-VL
)
_ENCODER_BLOCK = re.compile(r"(encoder\.block|model\.(language_model\.)?layers)\.\d+\.")
_SCALES_IGNORED = {
    "text_model.encoder.layers.0.mlp.fc1.weight": "a CLIP text encoder",
    "transformer.resblocks.0.ln_1.weight": "a CLIP text encoder",
    "vision_model.encoder.layers.0.mlp.fc1.weight": "a CLIP vision encoder",
    "encoder.block.0.layer.0.SelfAttention.k.weight": "a T5 encoder other than T5-XXL",
    "model.encoder.layers.0.mixer.Wqkv.weight": "a Jina CLIP text encoder",
    "model.encoder.layers.0.pre_self_attn_layernorm.weight": "a T5Gemma text encoder",
    "encoder.layer.0.attention.self.query.weight": "a BERT text encoder",
    "bert.encoder.layer.0.attention.self.query.weight": "a BERT text encoder",
    "layers.0.self_attn.k_proj.weight": "a language model without the `model.` prefix",
    "language_model.model.layers.0.self_attn.k_proj.weight": "a language model under `language_model.`",
    "model.language_model.layers.0.self_attn.k_proj.weight": "a language model under `model.language_model.`",
    "decoder.conv_in.weight": "a VAE",
    "down_blocks.0.resnets.0.conv1.weight": "a UNet with diffusers' tensor names",
    "transformer_blocks.0.norm1_context.linear.weight": "a transformer with diffusers' tensor names",
}
"""Files that ComfyUI loads without looking for scales, or is not known to, by a tensor that identifies them."""


@dataclass(frozen=True)
class DetectedModel:
    """What ComfyUI takes a file to be. With no field set, it is a model that is not listed here."""

    family: Family | None = None
    prefix: str = ""
    """The prefix of the diffusion model's tensors."""
    text_encoder: bool = False
    """Whether it is a text encoder whose scales ComfyUI applies."""
    unsupported: str | None = None
    """What it is, if ComfyUI is not known to apply its scales."""

    @property
    def known(self) -> bool:
        return bool(self.family or self.text_encoder or self.unsupported)


def identify(tensors: Tensors) -> DetectedModel:
    for prefix in (*_BUNDLE_PREFIXES, "model.", ""):
        if family := next((row for row in DIFFUSION_MODELS if prefix + row.marker in tensors), None):
            return DetectedModel(family, prefix)
    if any(name.startswith(_BUNDLE_PREFIXES[0]) for name in tensors):
        return DetectedModel(prefix=_BUNDLE_PREFIXES[0])
    gated = tensors.get(f"{_T5_LAST_BLOCK}wi_1.weight")
    is_t5_xxl = gated.shape[:1] == (_T5_XXL_INNER_SIZE,) if gated else f"{_T5_LAST_BLOCK}wi.weight" in tensors
    if is_t5_xxl or any(marker in tensors for marker in _LANGUAGE_MODELS):
        return DetectedModel(text_encoder=True)
    return DetectedModel(
        unsupported=next((what for marker, what in _SCALES_IGNORED.items() if marker in tensors), None)
    )


def reason_to_keep(name: str, contents: DetectedModel, packed: bool) -> str | None:
    """Why ComfyUI needs this weight in floating point, or None. `packed` says that quantizing halves its width."""
    if _OTHER_MODELS.match(name) or not name.startswith(contents.prefix):
        return "a VAE or text encoder beside the diffusion model"
    module = name.removeprefix(contents.prefix).removesuffix(".weight")
    if contents.text_encoder:
        return None if _ENCODER_BLOCK.match(module) else "outside the text encoder's blocks"
    if not packed:
        return None
    if contents.family:
        is_read = re.fullmatch(contents.family.input_width_read, module)
        return "ComfyUI detects the model from this weight's shape, which 4-bit packing changes" if is_read else None
    # In nearly all listed families, detection reads only layers outside the blocks, or in a first block.
    index = re.search(r"(?:^|\.)\w*(?:block|layer)s?\.(\d+)\.\D", module)
    if not index or index[1] == "0":
        return "ComfyUI may detect the model from this weight's shape, which 4-bit packing changes"
    return None
