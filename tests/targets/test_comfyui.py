"""The comfyui layout quantizes only what ComfyUI is known to load. The models are real names with small shapes."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import qconvert
from tests.support.peers import kitchen_layout

FLUX = ["double_blocks.0.img_attn.qkv", "single_blocks.0.linear1", "time_in.in_layer", "final_layer.linear"]
FLUX_INPUTS = ["img_in", "txt_in", "vector_in.in_layer"]
FLUX_MARKER = "double_blocks.0.img_attn.norm.key_norm.scale"
ATTENTION = "input_blocks.4.1.transformer_blocks"
CLIP = "text_model.encoder.layers.0.mlp.fc1"
T5 = "encoder.block.0.layer.0.SelfAttention.k"
T5_LAST = "encoder.block.23.layer.1.DenseReluDense.wi_1"


def write(layers, vectors=(), prefix="", shapes=None):
    tensors = {f"{prefix}{name}.weight": torch.randn((shapes or {}).get(name, (32, 64))) for name in layers}
    save_file(tensors | {prefix + name: torch.ones(32) for name in vectors}, "model.safetensors")
    return Path("model.safetensors")


def convert(source, **options):
    """The report, and the modules that have ComfyUI's marker."""
    report = qconvert.quantize(source, layout="comfyui", **options)
    names = load_file(report.path)
    return report, {name.removesuffix(".comfy_quant") for name in names if name.endswith(".comfy_quant")}


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize(
    ("marker", "read", "others"),
    [
        (FLUX_MARKER, FLUX_INPUTS, FLUX),
        (FLUX_MARKER.replace("scale", "weight"), FLUX_INPUTS[:2], ["double_stream_modulation_img.lin", *FLUX]),
        ("txt_norm.weight", ["img_in"], ["txt_in", "transformer_blocks.0.attn.to_q"]),
        (
            "input_blocks.0.0.weight",
            ["label_emb.0.0", f"{ATTENTION}.0.attn2.to_k"],
            ["label_emb.0.2", f"{ATTENTION}.0.attn2.to_v", f"{ATTENTION}.1.attn2.to_k"],
        ),
        ("head.modulation", [], ["blocks.0.ffn.0", "blocks.0.self_attn.q", "time_projection.1"]),
    ],
    ids=["flux", "flux2", "qwen-image", "sdxl", "wan"],
)
def test_layers_that_detection_reads_keep_their_width(marker, read, others, prefix):
    source = write(read + others, [marker], prefix)
    report, quantized = convert(source, scheme="nvfp4")
    assert quantized == {prefix + name for name in others}
    assert not any("does not know" in note for note in report.notes)
    stored, ours = load_file(report.path), qconvert.load_state_dict(report.path)
    assert all(stored[f"{prefix}{name}.weight"].shape == (32, 64) for name in read)

    weight, kitchen = f"{prefix}{others[0]}.weight", kitchen_layout("nvfp4")
    scales = {"scale": stored[f"{weight}_scale_2"], "block_scale": stored[f"{weight}_scale"]}
    theirs = kitchen.dequantize(stored[weight], kitchen.Params(orig_dtype=torch.float32, orig_shape=(32, 64), **scales))
    torch.testing.assert_close(theirs, ours[weight], rtol=1e-6, atol=0)


def test_eight_bit_weights_keep_their_shape_and_are_all_quantized():
    assert convert(write(FLUX_INPUTS + FLUX, [FLUX_MARKER]))[1] == {*FLUX_INPUTS, *FLUX}


def test_an_unknown_model_is_packed_only_in_its_later_blocks():
    report, quantized = convert(write(["x_in", "cond.mlp.2", "blocks.0.qkv", "blocks.1.qkv"]), scheme="nvfp4")
    assert quantized == {"blocks.1.qkv"}
    assert any("does not know" in note for note in report.notes)


@pytest.mark.parametrize("prefix", ["", "model.", "model.diffusion_model."])
def test_bundled_models_are_kept(prefix):
    bundled = [f"text_encoders.clip_l.transformer.{CLIP}", f"text_encoders.t5xxl.transformer.{T5}"]
    bundled += [f"conditioner.embedders.0.transformer.{CLIP}", f"cond_stage_model.transformer.{CLIP}"]
    bundled += ["a_new_kind_of_encoder.layers.1.fc"] * bool(prefix)
    own = [prefix + name for name in FLUX]
    assert convert(write(own + bundled, [prefix + FLUX_MARKER]))[1] == set(own)


@pytest.mark.parametrize(
    ("layers", "what"),
    [
        ([CLIP], "CLIP text encoder"),
        ([T5], "other than T5-XXL"),
        ([T5, T5_LAST], "other than T5-XXL"),
        (["layers.0.self_attn.k_proj"], "without the `model.` prefix"),
        (["transformer_blocks.0.norm1_context.linear", "transformer_blocks.0.attn.to_q"], "diffusers' tensor names"),
    ],
)
def test_a_file_whose_scales_comfyui_ignores_is_refused(layers, what):
    with pytest.raises(qconvert.QConvertError, match=what):
        convert(write(layers))
    assert qconvert.quantize("model.safetensors", dry_run=True).quantized


@pytest.mark.parametrize("layers", [[T5, T5_LAST], ["model.layers.0.self_attn.k_proj", "model.layers.0.mlp.up_proj"]])
def test_t5_xxl_and_language_models_are_quantized_in_their_blocks(layers):
    report, quantized = convert(write([*layers, "extra_projection"], shapes={T5_LAST: (10240, 16)}))
    assert quantized == set(layers)
    (command,) = report.loading
    assert "models/text_encoders" in command


@pytest.mark.parametrize(("activations", "noted"), [("fp8", True), ("int8", False), (None, False)])
def test_fp8_activations_without_an_input_scale_get_a_note(activations, noted):
    report, _ = convert(write(FLUX, [FLUX_MARKER]), activations=activations)
    assert any("input_scale" in note for note in report.notes) == noted
