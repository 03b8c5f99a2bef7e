"""`verify --text` and `--samples` on a tiny model of each kind."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file, save_model
from typer.testing import CliRunner

import qconvert
from qconvert.verification.outputs import measures, running
from qconvert_cli.main import app
from tests.support import families, tiny_models
from tests.support import output_models as models
from tests.support.checkpoints import relative_error
from tests.support.optional import require

transformers = require("transformers")
diffusers = require("diffusers")

CASES = {
    "language": ("language", lambda: {"text": "self", "max_samples": 3}),
    "vision_language": ("language", lambda: {"samples": models.image_folder(2)}),
    "embedding": ("embedding", lambda: {"text": models.text_file()}),
    "image_embedding": ("embedding", lambda: {"samples": models.image_folder()}),
    "reranker": ("reranker", lambda: {"text": models.text_file()}),
    "text_classifier": ("classifier", lambda: {"samples": models.text_file()}),
    "image_classifier": ("classifier", lambda: {"samples": models.image_folder()}),
    "denoiser": ("diffusion", lambda: {"text": "self"}),
    "pipeline": ("diffusion", lambda: {"text": "self", "max_samples": 1}),
}


def convert(output="out", scheme="int8", **options):
    return qconvert.quantize("source", output, scheme=scheme, method="rtn", **options).path


def output_problems(report):
    return [problem.message for problem in report.problems if problem.kind in ("kl", "outputs")]


@pytest.mark.parametrize("name", CASES)
def test_a_good_conversion_passes_and_a_ruined_one_fails(name, monkeypatch):
    getattr(models, name)()
    kind, inputs = CASES[name][0], CASES[name][1]()
    good = qconvert.verify(convert(), "source", **inputs)
    assert good.problems == [] and good.outputs.kind == kind and good.output_check is None
    assert json.loads(json.dumps(good.to_dict(), allow_nan=False))["outputs"]["kind"] == kind
    assert output_problems(qconvert.verify(convert("ruined", **models.RUINED), "source", **inputs))

    monkeypatch.setattr(running, "memory_for_weights", lambda _: 0)
    assert qconvert.verify("out", "source", **inputs).outputs == good.outputs


def test_a_model_that_does_not_fit_holds_one_block_at_a_time(monkeypatch):
    models.language()
    monkeypatch.setattr(running, "memory_for_weights", lambda _: 0)
    layers, loaded = set(), set()

    def observe(module, *_):
        if isinstance(module, transformers.models.llama.modeling_llama.LlamaMLP):
            layers.add(module)
            loaded.add(sum(not layer.up_proj.weight.is_meta for layer in layers))

    output = convert()
    with torch.nn.modules.module.register_module_forward_hook(observe):
        qconvert.verify(output, "source", text=models.text_file())
    assert len(layers) == 4 and loaded == {1}


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "mistral3"])
def test_current_language_models_have_the_kl_that_transformers_computes(family):
    models.tokenizer().save_pretrained(families.save_family(family, "source"))
    report = qconvert.verify(convert(scheme="int4"), "source", text=models.text_file(2))
    tokens = models.tokenizer()(Path("text.txt").read_text(), return_tensors="pt").input_ids
    pair = families.load_family(family, "source"), qconvert.from_pretrained("out", dtype=torch.float32)
    before, after = (families.logits(family, model, tokens)[0, :-1].log_softmax(dim=1) for model in pair)
    assert report.divergence.kl == pytest.approx((before.exp() * (before - after)).sum(dim=1).mean().item(), rel=0.01)


def test_an_mlx_model_without_its_vision_tower_runs_only_on_text():
    models.tokenizer().save_pretrained(families.save_family("mistral3", "source"))
    output = convert(layout="mlx")
    assert 0 < qconvert.verify(output, "source", text=models.text_file(2)).divergence.kl < 0.01
    with pytest.raises(qconvert.QConvertError, match="holds only the language model"):
        qconvert.verify(output, "source", samples=models.image_folder(1))


def test_only_samples_reach_a_vision_tower():
    models.vision_language()
    output = convert(set="*vision_tower*proj*=int2:tensor")
    on_text = qconvert.verify(output, "source", text=models.text_file())
    on_images = qconvert.verify(output, "source", samples=models.image_folder(2))
    assert on_images.divergence.kl > 10 * on_text.divergence.kl


@pytest.mark.parametrize(("mode", "pool"), [("mean_tokens", lambda s: s.mean(0)), ("cls_token", lambda s: s[0])])
def test_embeddings_are_pooled_as_the_model_says(mode, pool):
    models.embedding(mode)
    report = qconvert.verify(convert(scheme="int4"), "source", text=models.text_file())
    original = transformers.BertModel.from_pretrained("source", add_pooling_layer=False)
    quantized = transformers.BertModel.from_pretrained("out", add_pooling_layer=False)
    cosines = []
    for text in Path("text.txt").read_text().split("\n\n"):
        tokens = models.tokenizer()(text, return_tensors="pt")
        cosines.append(torch.cosine_similarity(*(pool(m(**tokens)[0][0]) for m in (original, quantized)), dim=0).item())
    assert report.outputs.similarity == pytest.approx(sum(cosines) / 8, abs=1e-4)
    assert report.outputs.worst_similarity == pytest.approx(min(cosines), abs=1e-4)
    [message] = output_problems(qconvert.verify("out", "source", text="text.txt", min_similarity=0.9999))
    assert "--min-similarity is 0.9999" in message


def test_dense_layers_follow_the_pooling():
    (folder := models.embedding() / "2_Dense").mkdir()
    (folder / "config.json").write_text('{"activation_function": "torch.nn.modules.activation.Tanh"}')
    weight, bias = torch.randn(4, 64) / 8, torch.randn(4)
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "model.safetensors")
    Path("one.txt").write_text("w1 w2 w3")
    report = qconvert.verify(convert(scheme="int3"), "source", text="one.txt")
    tokens = models.tokenizer()("w1 w2 w3", return_tensors="pt")
    pair = (transformers.BertModel.from_pretrained(path, add_pooling_layer=False) for path in ("source", "out"))
    vectors = (torch.tanh(weight @ model(**tokens)[0][0].mean(0) + bias) for model in pair)
    assert report.outputs.similarity == pytest.approx(torch.cosine_similarity(*vectors, dim=0).item(), abs=1e-5)


def test_a_model_that_gives_an_image_one_score_is_measured_by_its_error():
    models.image_classifier(labels=1)
    report = qconvert.verify(convert(**models.RUINED), "source", samples=models.image_folder(), max_output_error=0.1)
    assert output_problems(report) and report.outputs.agreement is None
    assert qconvert.verify(convert("good"), "source", samples="images", max_output_error=0.1).ok


def test_a_ruined_vae_fails(monkeypatch):
    config = models.pipeline() / "vae/config.json"  # a random denoiser's large latents would swamp the VAE's blocks
    config.write_text(json.dumps(json.loads(config.read_text()) | {"scaling_factor": 100}))
    monkeypatch.setattr("qconvert.verification.outputs.diffusion._STEPS", 2)
    report = qconvert.verify(convert(set="vae=int2:tensor"), "source", text="SELF", max_samples=1, max_output_error=0.1)
    assert output_problems(report) and max(step.error for step in report.outputs.steps) < 0.1
    monkeypatch.setattr(running, "memory_for_weights", lambda _: 0)
    assert qconvert.verify("out", "source", text="self", max_samples=1).outputs == report.outputs


def test_json_lines_are_scored_as_their_text():
    models.language()
    output, text = convert(), Path(models.text_file()).read_text()
    Path("data.jsonl").write_text(json.dumps({"text": "w1 w2", "body": text}) + "\n")
    plain = qconvert.verify(output, "source", text="text.txt")
    assert qconvert.verify(output, "source", text="data.jsonl", column="body").divergence == plain.divergence


def test_a_pipelines_load_command_names_its_variant():
    diffusers.DDPMPipeline(models.unet(), diffusers.DDPMScheduler()).save_pretrained("source", variant="fp16")
    report = qconvert.quantize("source", "out", scheme="int8", method="rtn")
    assert qconvert.verify("out").loading == report.loading == ["qconvert.from_pretrained('out', variant='fp16')"]


def test_a_pipeline_shows_both_images_and_counts_its_text_encoder():
    models.pipeline()
    output = convert(set="text_encoder.*proj*=int2:tensor")
    Path("prompts.txt").write_text("a <b>cat</b>\n")
    outputs = qconvert.verify(output, "source", text="prompts.txt", report="page.html").outputs
    alone = qconvert.verify(output / "unet", "source/unet", text="self").outputs
    assert outputs.error > 3 * alone.error
    assert len({step.timestep for step in outputs.steps}) == 5
    [pair], page = outputs.images, Path("page.html").read_text()
    assert pair.original != pair.quantized and pair.original.startswith(b"\x89PNG")
    assert page.count('<img src="data:image/png;base64,') == 2 and "a &lt;b&gt;cat" in page


_HEADS = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
_JOINT = _HEADS | {"joint_attention_dim": 32, "pooled_projection_dim": 32, "in_channels": 4}
DENOISERS = {
    "sdxl": lambda: models.unet(
        addition_embed_type="text_time", addition_time_embed_dim=8, projection_class_embeddings_input_dim=80
    ),
    "dit": lambda: diffusers.DiTTransformer2DModel(sample_size=4, **_HEADS),
    "sd3": lambda: diffusers.SD3Transformer2DModel(4, caption_projection_dim=32, out_channels=4, **_JOINT),
    "flux": lambda: diffusers.FluxTransformer2DModel(
        num_single_layers=1, axes_dims_rope=(4, 6, 6), guidance_embeds=True, **_JOINT
    ),
}


@pytest.mark.parametrize("name", DENOISERS)
def test_a_denoiser_runs_without_its_pipeline(name):
    DENOISERS[name]().save_pretrained("source")
    assert 0 < qconvert.verify(convert(), "source", text="self").outputs.error < 0.05


def test_any_module_with_the_users_batches():
    model, batches = tiny_models.mlp(), [torch.randn(16, 128) for _ in range(3)]
    save_model(model, "m.safetensors")
    output = qconvert.quantize("m.safetensors", method="rtn").path
    assert qconvert.verify(output, "m.safetensors").output_check.endswith("model=model, samples=batches)")
    with torch.device("meta"):
        empty = tiny_models.mlp()
    report = qconvert.verify(output, "m.safetensors", model=empty, samples=iter(batches), max_output_error=0.01)
    before, after = (m(torch.cat(batches)) for m in (model, qconvert.load_into(tiny_models.mlp(), output)))
    assert report.outputs.error == pytest.approx(relative_error(after, before), rel=1e-3)
    assert report.outputs.agreement == pytest.approx((before.argmax(1) == after.argmax(1)).float().mean().item())
    assert [problem.kind for problem in report.problems] == ["outputs"]
    with pytest.raises(qconvert.QConvertError, match="The model failed on the samples: mat1 and mat2"):
        qconvert.verify(output, "m.safetensors", model=empty, samples=[torch.ones(2, 3)])


def test_wrong_inputs_and_limits_are_refused():
    models.image_classifier()
    output, images = convert(), models.image_folder(1)
    assert qconvert.verify(output, "source").output_check.endswith(" source --samples PATH")
    for options, message in [
        ({"text": "self"}, "needs a model that generates text"),
        ({"text": models.text_file()}, "does not take text"),
        ({"samples": images, "min_similarity": 0.5}, "Use --max-kl or --min-agreement"),
        ({"samples": images, "min_agreement": 95}, "from 0 to 1"),
        ({"samples": images, "text": "self"}, "not both"),
        ({"min_agreement": 0.9}, "needs --text or --samples"),
        ({"samples": torch.ones(1)}, "Put a single one in a list"),
    ]:
        with pytest.raises(qconvert.QConvertError, match=message):
            qconvert.verify(output, "source", **options)


def test_the_printed_command_checks_the_outputs(monkeypatch):
    models.language()
    monkeypatch.setenv("HOME", str(Path.cwd()))
    weights_only = CliRunner().invoke(app, ["verify", str(convert()), "source"]).stdout
    assert "Only the weights were checked" in weights_only
    command = weights_only.splitlines()[-1].split()[1:]
    result = CliRunner().invoke(app, [*command, "--max-samples", "3", "--report=~/page.html"])
    assert result.exit_code == 0 and "KL divergence 0.0" in result.stdout and "Q4_K_M 0.061" in result.stdout
    page = Path("page.html").read_text()
    assert page.index("qconvert.from_pretrained") < page.index("This model") < page.index("Continuations")


def test_a_large_expected_loss_is_a_warning():
    models.language()

    def warns(report):
        return any("expected loss of quality is large" in note for note in report.notes)

    assert not warns(qconvert.verify(convert(scheme="nf4"), "source"))
    small = qconvert.quantize("source", "small", scheme="int3-sym", balance=False, method="rtn").path
    assert warns(qconvert.verify(small, "source")) and warns(qconvert.verify(small))


def test_rank_correlation_and_word_error_rate():
    scores = torch.tensor([[1.0, 2, 3, 4, 5]])
    assert measures.rank_correlation(scores, scores.exp()) == 1
    assert measures.rank_correlation(scores, torch.tensor([[2.0, 1, 3, 5, 4]])) == pytest.approx(1 - 6 * 4 / 120)
    assert measures.rank_correlation(scores, torch.zeros(1, 5)) == 0
    many = torch.randperm(100_000)[None].double()  # comparing all pairs would take 80 GB
    assert measures.rank_correlation(many, -many) == pytest.approx(-1)
    assert measures.word_error_rate(["The cat sat down."], ["the bat sat right down"]) == 2 / 4
    assert measures.word_error_rate(["今天天气", "a"], ["今天天汽", ""]) == 2 / 5
