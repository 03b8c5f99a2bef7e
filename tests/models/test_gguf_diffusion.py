"""The models are real tensor names with small shapes."""

import pytest

from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import QConvertError
from qconvert.models.gguf.diffusion import DIFFUSION_ARCHITECTURES, describe_diffusion, is_diffusion, restore_diffusion
from qconvert.models.gguf.mixes import tensor_types
from qconvert.models.roles import ModelInfo

MATRIX, VECTOR = (8, 256), (256,)
UNET = {
    "input_blocks.0.0.weight": ((320, 4, 3, 3), "F16"),
    "time_embed.0.weight": (MATRIX, "F16"),
    "input_blocks.1.0.in_layers.2.weight": ((8, 256, 3, 3), "Q4_K"),
    "input_blocks.1.1.proj_in.weight": ((8, 320, 1, 1), "Q5_0"),
    "middle_block.1.transformer_blocks.0.attn2.to_v.weight": (MATRIX, "Q6_K"),
    "output_blocks.3.1.transformer_blocks.0.ff.net.2.weight": ((8, 320), "Q8_0"),
    "out.2.weight": ((4, 320, 3, 3), "F16"),
}
# Each tensor's shape, and its type in Q4_K_M.
MODELS = {
    "sd1": UNET,
    "sdxl": UNET | {"label_emb.0.0.weight": (MATRIX, "F16")},
    "flux": {
        "double_blocks.0.img_attn.norm.key_norm.scale": (VECTOR, "F32"),
        "double_blocks.0.img_attn.qkv.weight": (MATRIX, "Q5_K"),
        "double_blocks.0.img_attn.qkv.bias": (VECTOR, "F32"),
        "double_blocks.0.img_mod.lin.weight": ((4, 256), "F32"),
        "single_blocks.0.linear1.weight": (MATRIX, "Q4_K"),
        "img_in.weight": (MATRIX, "F16"),
        "final_layer.adaLN_modulation.1.weight": (MATRIX, "F16"),
    },
    "sd3": {
        "joint_blocks.0.context_block.attn.qkv.weight": (MATRIX, "Q5_K"),
        "pos_embed": ((1, 64, 256), "F32"),
        "x_embedder.proj.weight": ((256, 16, 2, 2), "F16"),
    },
    "aura": {
        "double_layers.0.attn.w1q.weight": (MATRIX, "Q4_K"),
        "double_layers.0.attn.w2v.weight": (MATRIX, "Q6_K"),
        "modF.1.weight": (MATRIX, "F16"),
        "register_tokens": ((1, 8, 256), "F32"),
    },
    "hidream": {
        "caption_projection.0.linear.weight": (MATRIX, "F16"),
        "double_stream_blocks.0.block.ff_i.gate.weight": (MATRIX, "F32"),
        "double_stream_blocks.0.block.ff_i.experts.0.w2.weight": (MATRIX, "Q6_K"),
    },
    "cosmos": {"blocks.0.mlp.layer1.weight": (MATRIX, "Q4_K"), "blocks.0.mlp.layer2.weight": (MATRIX, "Q6_K")},
    "ltxv": {
        "patchify_proj.weight": (MATRIX, "F16"),
        "transformer_blocks.0.scale_shift_table": ((6, 256), "F32"),
        "transformer_blocks.0.attn1.to_q.weight": (MATRIX, "Q4_K"),
    },
    "hyvid": {
        "txt_in.individual_token_refiner.blocks.0.norm1.weight": (VECTOR, "F32"),
        "txt_in.individual_token_refiner.blocks.0.self_attn_qkv.weight": (MATRIX, "F16"),
        "double_blocks.0.img_attn_qkv.weight": (MATRIX, "Q5_K"),
    },
    "wan": {
        "head.modulation": ((1, 2, 1024), "F32"),
        "patch_embedding.weight": ((64, 16, 1, 2, 2), "F16"),
        "blocks.0.self_attn.v.weight": (MATRIX, "Q6_K"),
        "blocks.0.ffn.0.weight": (MATRIX, "Q4_K"),
    },
    "lumina2": {
        "noise_refiner.0.attention.k_norm.weight": (VECTOR, "F32"),
        "noise_refiner.0.attention.qkv.weight": (MATRIX, "F16"),
        "cap_pad_token": ((1, 2048), "F32"),
        "layers.0.feed_forward.w2.weight": (MATRIX, "Q6_K"),
    },
    "qwen_image": {
        "txt_norm.weight": (VECTOR, "F32"),
        "transformer_blocks.0.attn.add_q_proj.weight": (MATRIX, "Q4_K"),
        "norm_out.linear.weight": (MATRIX, "F16"),
    },
}


def shapes_of(architecture, prefix=""):
    return {prefix + name: shape for name, (shape, _) in MODELS[architecture].items()}


def describe(shapes, config=None):
    return describe_diffusion(ModelInfo({name: TensorSpec(name, "BF16", s) for name, s in shapes.items()}, config))


@pytest.mark.parametrize("architecture", DIFFUSION_ARCHITECTURES)
def test_only_the_weights_of_blocks_are_quantized(architecture):
    model = describe(shapes_of(architecture))
    assert model.metadata["general.architecture"] == model.architecture == architecture
    expected = {name: type for name, (_, type) in MODELS[architecture].items()}
    assert tensor_types("Q4_K_M", model.shapes, model.metadata, calibrated=False) == expected
    assert restore_diffusion(model.metadata, model.shapes).shapes == shapes_of(architecture)
    assert is_diffusion(model.metadata, {}) and is_diffusion({}, model.shapes)


def test_bfloat16_is_given_only_to_layers_that_dequantize_it():
    model = describe(shapes_of("wan"))
    types = tensor_types("BF16", model.shapes, model.metadata, calibrated=False)
    assert [types[name] for name in MODELS["wan"]] == ["F32", "F16", "BF16", "BF16"]


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "net."])
def test_other_models_and_training_state_are_dropped(prefix):
    others = {"first_stage_model.decoder.conv_in.weight": MATRIX, "text_encoders.t5xxl.shared.weight": MATRIX}
    others |= {f"{prefix}blocks.0.attn._extra_state": (5,), f"{prefix}empty": (0,)}
    model = describe(shapes_of("cosmos", prefix) | others)
    assert model.shapes == shapes_of("cosmos")
    assert set(model.dropped) == set(others)
    assert "VAE and text encoders" in model.notes[0]


def test_a_unet_may_have_diffusers_names():
    shapes = {"up_blocks.1.attentions.0.transformer_blocks.0.attn2.to_k.weight": MATRIX}
    config = {"_class_name": "UNet2DConditionModel"}
    assert describe(shapes, config).architecture == "sd1"
    assert describe(shapes | {"add_embedding.linear_1.weight": MATRIX}, config).architecture == "sdxl"


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("transformer_blocks.0.norm1_context.linear.weight", None, "this model under diffusers' tensor names"),
        ("blocks.0.attn1.to_q.weight", {"_class_name": "WanTransformer3DModel"}, "WanTransformer3DModel under"),
        ("t5_yproj.weight", None, "not known to load Mochi"),
        ("model.diffusion_model.new.weight", None, "not known to load this diffusion model"),
    ],
)
def test_a_model_that_comfyui_gguf_cannot_load_is_refused(name, config, message):
    with pytest.raises(QConvertError, match=message):
        describe({name: MATRIX}, config)


def test_a_language_model_is_not_a_diffusion_model():
    assert describe({"model.layers.0.self_attn.k_proj.weight": MATRIX}, {"model_type": "llama"}) is None
    assert not is_diffusion({"general.architecture": "llama"}, {"blk.0.attn_k.weight": MATRIX})


@pytest.mark.parametrize("original", [[3, 256], [-8, -256], [8.0, 256.0], "text", 2048, [2048, *[1] * 40]], ids=str)
def test_an_original_shape_that_does_not_fit_is_refused(original):
    with pytest.raises(QConvertError, match=r"orig_shape\.w does not fit"):
        restore_diffusion({"comfy.gguf.orig_shape.w": original}, {"w": MATRIX})
