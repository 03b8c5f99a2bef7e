"""Small random models of diffusers, compared with float models loaded from the dequantized checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import qconvert
from tests.support.checkpoints import flip_in_tensor
from tests.support.optional import require
from tests.support.tiny_models import assert_near, convert, float_reference, quantized_names, saved

diffusers = require("diffusers")


def unet():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return diffusers.UNet2DModel(sample_size=8, block_out_channels=(32, 64), layers_per_block=1, **blocks)


def flux():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    return diffusers.FluxTransformer2DModel(
        in_channels=32, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 6, 6), **sizes
    )


def output(model):
    def noise(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(model.dtype)

    with torch.no_grad():
        if isinstance(model, diffusers.UNet2DModel):
            return model(noise(2, 3, 8, 8), 10).sample
        positions = {"img_ids": torch.zeros(6, 3), "txt_ids": torch.zeros(4, 3)}
        return model(noise(1, 6, 32), noise(1, 4, 32), noise(1, 32), torch.ones(1), **positions).sample


@pytest.mark.parametrize(("build", "options"), [(unet, {}), (flux, {"rank": 2})])
def test_each_way_to_load_matches_the_dequantized_model(build, options):
    model_class = type(original := build())
    original.save_pretrained("original", max_shard_size="100KB" if build is flux else "1GB")
    path = convert("original", **options)
    with torch.device("meta"):
        empty = build()
    models = [qconvert.from_pretrained(path), model_class.from_pretrained(path), qconvert.load_into(empty, path)]
    reference = float_reference(path, models[0])
    entries = json.loads((path / "qconvert.json").read_text())["tensors"]
    for model in models:
        assert quantized_names(model) == {name for name, entry in entries.items() if entry["scheme"]}
        assert_near(output(model), output(reference))
        with pytest.raises(ValueError, match="not serializable"):
            model.save_pretrained("again")
        model.dequantize().save_pretrained("again")
        torch.testing.assert_close(model_class.from_pretrained("again").state_dict(), reference.state_dict())


def test_the_awq_layout():
    model = qconvert.from_pretrained(path := convert(saved(flux()), layout="awq"))
    assert quantized_names(model) and model.config._name_or_path == str(path)
    assert_near(output(model), output(float_reference(path, model)))


def test_scales_keep_their_precision_in_a_16_bit_model_and_on_disk():
    path = convert(saved(flux()), scheme="int8-row")
    exact = qconvert.from_pretrained(path)
    device_map = {name: "disk" if "single" in name else "cpu" for name, _ in exact.named_children()}
    models = [
        qconvert.from_pretrained(path).to(torch.bfloat16),
        qconvert.from_pretrained(path, torch_dtype=torch.bfloat16),
        type(exact).from_pretrained(path, torch_dtype=torch.bfloat16, device_map=device_map, offload_folder="offload"),
    ]
    assert models[2].single_transformer_blocks[0].proj_out.weight_codes.is_meta
    for model in models:
        torch.testing.assert_close(dict(model.named_buffers()), dict(exact.named_buffers()), rtol=0, atol=0)
        assert_near(output(model), output(float_reference(path, model)), 0.03)


def test_a_pipeline_with_a_converted_component():
    diffusers.DDIMPipeline(unet(), diffusers.DDIMScheduler()).save_pretrained("pipeline")
    shutil.move("pipeline/unet", "original")
    shutil.move(convert("original"), "pipeline/unet")
    pipeline = qconvert.from_pretrained("pipeline")
    assert quantized_names(pipeline.unet) == quantized_names(qconvert.from_pretrained("pipeline", subfolder="unet"))
    assert quantized_names(pipeline.unet)
    reference = diffusers.DDIMPipeline(float_reference(Path("pipeline/unet"), pipeline.unet), pipeline.scheduler)
    images = (
        p(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images for p in (pipeline, reference)
    )
    assert_near(*map(torch.from_numpy, images), 1e-3)


def test_corruption_is_detected_by_diffusers_own_loader():
    path = convert(saved(flux()))
    flip_in_tensor(path / "diffusion_pytorch_model.safetensors", "transformer_blocks.0.attn.to_q.weight")
    with pytest.raises(qconvert.IntegrityError, match="to_q"):
        diffusers.FluxTransformer2DModel.from_pretrained(path)
