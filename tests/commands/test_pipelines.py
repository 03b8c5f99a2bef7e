"""Diffusion models as they are published: a pipeline's folder, and a single file."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.commands.dequantize import dequantize
from qconvert.commands.inspect import inspect_checkpoint
from tests.support.checkpoints import contents, flip_in_tensor, relative_error
from tests.support.optional import require
from tests.support.tiny_models import assert_near, quantized_names

diffusers = require("diffusers")
transformers = require("transformers")


@pytest.fixture(scope="module")
def original():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    unet = diffusers.UNet2DConditionModel(
        8, block_out_channels=[32], layers_per_block=1, cross_attention_dim=32, **blocks
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=99, bos_token_id=0, eos_token_id=2, **sizes)
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    vae = diffusers.AutoencoderKL(block_out_channels=[32])
    tokenizer = transformers.CLIPTokenizer(model_max_length=8)
    return diffusers.StableDiffusionPipeline(vae, text, tokenizer, unet, scheduler, None, None, None, False)


@pytest.fixture(scope="module")
def saved(original, tmp_path_factory):
    original.save_pretrained(folder := tmp_path_factory.mktemp("saved") / "sd", max_shard_size="500KB")
    return folder


@pytest.fixture
def source(saved):
    return Path(shutil.copytree(saved, "sd"))


def convert(source, output=None, **options):
    return qconvert.quantize(source, output, **{"method": "rtn", "device": "cpu"} | options)


def image(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    images = pipeline("a", generator=torch.manual_seed(0), num_inference_steps=2, output_type="pt").images
    return images - 0.5


def components(report):
    return {tensor.name.partition(".")[0] for tensor in report.quantized}


@pytest.mark.parametrize("options", [{"scheme": "int8"}, {"layout": "bnb"}], ids=str)
def test_a_pipeline_converts_verifies_runs_and_dequantizes(options, original, source):
    before = contents(source)
    old = ["sd-v1.safetensors", "vae/diffusion_pytorch_model.fp16.safetensors", "unet/diffusion_pytorch_model.bin"]
    for name in old:
        (source / name).write_text("another copy")
    report = convert(source, **options)
    after = contents(report.path)
    manifests = {"qconvert.json", "unet/qconvert.json", "text_encoder/qconvert.json"}
    assert after.keys() - before.keys() == {"README.md", *manifests}
    assert b"qconvert.from_pretrained('REPO')" in after["README.md"]
    (report.path / "README.md").write_bytes(after["README.md"] + b"An edit, which verify accepts.")
    assert {name.partition("/")[0] for name in before if after[name] != before[name]} == {"unet", "text_encoder"}
    assert all(Path(name).name in "".join(report.notes) for name in old)

    checked, listed = qconvert.verify(report.path, source), inspect_checkpoint(report.path)
    assert checked.ok and checked.error.relative == pytest.approx(report.error.relative, rel=1e-3)
    for other in (checked, listed, convert(source, dry_run=True, **options)):
        assert (components(other), other.stored_bytes) == ({"unet", "text_encoder"}, report.stored_bytes)
    assert inspect_checkpoint(source).stored_bytes == report.source_bytes

    for _ in range(2):
        plain = dequantize(report.path, "plain", overwrite=True).path
    assert contents(plain).keys() == before.keys() | {"README.md"} and b"qconvert" not in contents(plain)["README.md"]
    dequantized = diffusers.DiffusionPipeline.from_pretrained(plain)
    if report.layout == "native":  # diffusers wants a GPU for bnb
        quantized = eval(report.loading[0])
        assert quantized_names(quantized.unet) and quantized_names(quantized.text_encoder)
        assert_near(image(quantized), image(dequantized), 1e-3)
    assert 0 < relative_error(image(dequantized), image(original)) < (0.05 if "scheme" in options else 0.5)


@pytest.mark.parametrize(
    "saving", [{"variant": "fp16", "max_shard_size": "500KB"}, {"safe_serialization": False}], ids=str
)
def test_a_pipeline_of_variants_or_of_bin_files(saving, original):
    original.save_pretrained("sd", **saving)
    report = convert("sd")
    assert qconvert.verify(report.path, "sd").ok
    loaded = eval(report.loading[0])
    assert quantized_names(loaded.unet) and quantized_names(loaded.text_encoder)
    torch.testing.assert_close(loaded.vae.state_dict(), original.vae.state_dict())


def test_globs_match_components_and_their_tensors(source):
    def schemes(**options):
        return {t.name: t.scheme for t in convert(source, dry_run=True, **options).quantized}

    assert all(name.startswith("unet.") for name in schemes(skip="text_encoder*"))
    chosen = schemes(set=["vae=int8", "*.to_q=int3", "unet.mid_block=int6"], skip=["unet.up_blocks", "*.fc1"])
    assert chosen["vae.decoder.mid_block.resnets.0.conv1.weight"] == "int8"
    assert chosen["vae.decoder.mid_block.attentions.0.to_q.weight"] == "int3"
    assert {scheme for name, scheme in chosen.items() if name.startswith("unet.mid_block")} == {"int6"}
    assert not any(name.startswith("unet.up_blocks") or ".fc1" in name for name in chosen)
    assert not any(name.startswith("vae.") for name in schemes(set="*.to_q=int3"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": "text_encodr"}, "Nearest: text_encoder"),
        ({"set": "unet.to_q=int8"}, r"Nearest: unet\..*to_q"),
        ({"skip": ["unet", "text_encoder"]}, "Nothing would be quantized"),
        ({"layout": "awq"}, "--layout native or bnb"),
        ({"target_size": "1MB"}, "Use --target-bits"),
        ({"method": "gptq"}, "one component's folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_options_that_a_pipeline_refuses(options, message, saved):
    with pytest.raises(qconvert.QConvertError, match=message):
        convert(saved, **options)
    assert not list(Path().iterdir())


def test_a_damaged_component_is_not_copied(source):
    next(source.glob("vae/*.safetensors")).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(qconvert.QConvertError, match=r"vae/.* Git LFS"):
        convert(source)


def test_a_missing_component_gives_a_warning(source):
    shutil.rmtree(source / "vae")
    assert "names vae, which has no folder" in convert(source, dry_run=True).notes[-1]


def test_an_index_cannot_point_outside_the_folder(source):
    (source / "model_index.json").write_text(json.dumps({"../unet": ["diffusers", "UNet2DModel"]}))
    with pytest.raises(qconvert.QConvertError, match="outside"):
        convert(source)


def test_verify_names_any_damaged_file(source):
    output = convert(source).path
    weights = [next(output.glob(f"{name}/*.safetensors")).relative_to(output) for name in ("text_encoder", "vae")]
    for name in ("qconvert.json", "model_index.json", "text_encoder/qconvert.json", "vae/config.json", *weights):
        data = (file := output / name).read_bytes()
        for damaged in (data[:-2] + bytes([data[-2] ^ 1]) + data[-1:], None):
            file.write_bytes(damaged) if damaged else file.unlink()
            if damaged or name != "qconvert.json":
                assert any(str(file) in problem.message for problem in qconvert.verify(output).problems), name
        file.write_bytes(data)

    vae = next(output.glob("vae/*.safetensors"))
    flip_in_tensor(vae, tensor := next(iter(load_file(vae))))
    assert f"vae.{tensor}" in {problem.tensor for problem in qconvert.verify(output, source).problems}
    for load in (qconvert.from_pretrained, lambda path: dequantize(path, "plain")):
        with pytest.raises(qconvert.IntegrityError, match="vae"):
            load(output)
    with pytest.raises(qconvert.QConvertError, match="Give one of its folders: text_encoder, unet, vae"):
        qconvert.load_state_dict(output)


def test_an_interrupted_overwrite_keeps_the_old_output_and_resumes_to_the_same_bytes(source):
    expected = contents(convert(source, "out").path)
    with pytest.raises(qconvert.QConvertError, match="--overwrite"):
        convert(source, "out")

    def stop(done, total):
        if Path(".out.partial/new/text_encoder").exists() and done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, "out", overwrite=True, progress=stop)
    assert contents(Path("out")) == expected
    with pytest.raises(qconvert.QConvertError, match="the options changed"):
        convert(source, "out", overwrite=True, resume=True, skip="text_encoder")
    report = convert(source, "out", overwrite=True, resume=True)
    assert [note.partition(": Resumed")[0] for note in report.notes] == ["text_encoder", "unet"]
    assert contents(Path("out")) == expected and not Path(".out.partial").exists()


@pytest.mark.parametrize(("file", "layout"), [("ltx.safetensors", "comfyui"), ("ltx.ckpt", "native")])
def test_a_single_file_with_its_autoencoder_inside(file, layout):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 32, "caption_channels": 32}
    model = diffusers.LTXVideoTransformer3DModel(in_channels=32, out_channels=32, num_layers=1, **sizes)
    model.save_config("config")
    original_names = {"proj_in": "patchify_proj", "time_embed": "adaln_single", "norm_q": "q_norm", "norm_k": "k_norm"}
    tensors = {
        "model.diffusion_model." + ".".join(original_names.get(word, word) for word in name.split(".")): tensor
        for name, tensor in model.state_dict().items()
    }
    tensors |= {"vae.decoder.mid.to_q.weight": torch.randn(64, 64), "vae.decoder.up.weight": torch.randn(16, 16, 3, 3)}
    save_file(tensors, file) if layout == "comfyui" else torch.save({"state_dict": tensors, "global_step": 9}, file)

    report = convert(file, layout=layout, scheme="fp8")
    assert components(report) == {"model"} and len(report.kept()["autoencoder beside a denoiser"]) == 2
    assert qconvert.verify(report.path, file).ok
    plain = dequantize(report.path, "plain.safetensors").path
    loaded = type(model).from_single_file(str(plain), config="config", local_files_only=True).state_dict()
    assert 0 < max(relative_error(loaded[name], tensor) for name, tensor in model.state_dict().items()) < 0.05


def test_a_converted_pipeline_as_the_source(source):
    first = convert(source, "first").path
    assert qconvert.verify(convert(first, "second", skip="unet").path, first).ok
    vae = next(first.glob("vae/*.safetensors"))
    shutil.copy(vae, added := vae.with_name("diffusion_pytorch_model.safetensors"))
    assert [(p.kind, str(added) in p.message) for p in qconvert.verify(first).problems] == [("extra", True)]
    flip_in_tensor(vae, next(iter(load_file(vae))))
    with pytest.raises(qconvert.IntegrityError, match="vae"):
        convert(first, "third", scheme="int8")
