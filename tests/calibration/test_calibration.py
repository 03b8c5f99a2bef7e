"""Calibrating whole models: small random ones of each architecture, and plain torch modules."""

import json
import threading
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import qconvert
from qconvert.calibration import blockwise_model, hessians, observer, sampling
from qconvert.calibration.forward_threads import ForwardThread
from qconvert.methods import gptq
from tests.support.optional import require
from tests.support.text_models import HELD_OUT, source, text
from tests.support.tiny_models import Mixed

transformers = require("transformers")

SMALL = {"calibration_windows": 32, "calibration_length": 32, "overwrite": True}


def recipe(**calibration):
    Path("recipe.toml").write_text("\n".join(["[calibration]", *(f"{k} = {v}" for k, v in calibration.items())]))
    return "recipe.toml"


def logit_error(model, report):
    """The relative error of the quantized checkpoint's logits."""
    with torch.no_grad():
        expected, found = (m(HELD_OUT).logits for m in (model, qconvert.from_pretrained(report.path)))
    return ((found - expected).norm() / expected.norm()).item()


def manifest(report):
    file = report.path / "qconvert.json" if report.path.is_dir() else report.path.with_suffix(".manifest.json")
    return json.loads(file.read_text())


def fallbacks(report):
    return {name: entry["fallback"] for name, entry in manifest(report)["tensors"].items() if "fallback" in entry}


@pytest.mark.parametrize(
    ("kind", "fused"),
    [
        ("llama", False),
        ("gpt2", False),
        ("gemma3_text", False),
        ("mixtral", False),
        ("qwen3_moe", True),
        ("gpt_oss", False),
    ],
)
def test_gptq_beats_data_free_quantization_and_verifies(kind, fused):
    model, folder = source(kind, fused)
    data_free = qconvert.quantize(folder, "data_free", scheme="int4")
    options = {"calibration": "text.txt", "recipe": recipe(sampled=0), **SMALL}
    report = qconvert.quantize(folder, "out", scheme="int4", method="gptq", **options)
    assert logit_error(model, report) < 0.8 * logit_error(model, data_free)
    assert report.stored_bytes == data_free.stored_bytes
    assert all(0 < tensor.output_error < 0.3 for tensor in report.quantized)
    assert all(".experts." in name for name in fallbacks(report))
    checked = qconvert.verify(report.path, folder)
    assert checked.ok, checked.problems
    assert [t.output_error for t in checked.tensors] == pytest.approx([t.output_error for t in report.tensors])


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("gptq", {"scheme": "int4", "layout": "compressed-tensors"}),
        ("gptq", {"scheme": "nvfp4", "layout": "compressed-tensors"}),
        ("gptq", {"layout": "bnb"}),
        ("gptq", {"hadamard": True, "rank": 4}),
        ("awq", {"layout": "awq"}),
        ("awq", {}),
        ("search", {"scheme": "int3", "rank": 8}),
        ("gptq", {"target_bits": 3.8}),
    ],
    ids=str,
)
def test_each_method_helps_in_each_kind_of_layout(method, options):
    model, folder = source(initializer_range=0.03)
    with torch.no_grad():  # some channels are much larger, as in trained models
        for name, parameter in model.named_parameters():
            if "layernorm" in name:
                parameter[::8] *= 8
    model.save_pretrained(folder)
    data_free = qconvert.quantize(folder, "data_free", **options)
    text = {"calibration": "text.txt", "recipe": recipe(sampled=0)}  # sampled text would differ between devices
    report = qconvert.quantize(folder, "out", method=method, **text, **SMALL, **options)
    assert logit_error(model, report) < (0.9 if method == "gptq" else 0.95) * logit_error(model, data_free)
    assert qconvert.verify(report.path, folder).ok


def test_drift_correction_helps():
    model, folder = source(num_hidden_layers=3)
    plain, corrected = (
        logit_error(
            model, qconvert.quantize(folder, "out", method="gptq", calibration="text.txt", recipe=options, **SMALL)
        )
        for options in (recipe(sampled=0, drift=drift) for drift in (0, 0.5))
    )
    assert corrected < 0.97 * plain


def test_layers_are_calibrated_in_dataflow_order_and_share_hessians(monkeypatch):
    stages = []

    def recorded(*arguments, **keywords):
        found = hessians.collect_hessians(*arguments, **keywords)
        addresses = {inputs[0].hessian.data_ptr() for inputs in found.values()}
        stages.append((sorted(name.split(".")[-2] for name in found), len(addresses)))
        return found

    monkeypatch.setattr("qconvert.convert.calibrated.collect_hessians", recorded)
    qconvert.quantize(source(num_hidden_layers=1)[1], "out", method="gptq", **SMALL)
    order = ["k_proj", "q_proj", "v_proj"], ["o_proj"], ["gate_proj", "up_proj"], ["down_proj"]
    assert stages == [(names, 1) for names in order]


def test_self_calibration_needs_no_file_and_is_deterministic():
    _, folder = source()
    for file in folder.glob("tokenizer*"):
        file.unlink()
    first, second = (qconvert.quantize(folder, name, method="gptq", **SMALL) for name in ("first", "second"))
    assert manifest(first) == manifest(second)
    assert manifest(first)["calibration"].items() >= {"given_tokens": 0, "sampled_tokens": 1024}.items()
    assert not [thread for thread in threading.enumerate() if isinstance(thread, ForwardThread)]


def test_a_text_is_mixed_with_sampled_text_which_also_makes_up_for_a_short_one():
    _, folder = source()
    report = qconvert.quantize(folder, "out", calibration="text.txt", **SMALL)
    assert manifest(report)["calibration"].items() >= {"given_tokens": 512, "sampled_tokens": 512}.items()
    assert str(Path.cwd()) not in json.dumps(manifest(report)) and "text.txt" not in json.dumps(manifest(report))
    Path("text.txt").write_text(text(100))
    report = qconvert.quantize(folder, "out", calibration="text.txt", **SMALL)
    assert manifest(report)["calibration"].items() >= {"given_tokens": 96, "sampled_tokens": 928}.items()
    assert any("only 96 of the 512 tokens" in note for note in report.notes)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("short.txt", "w1 w2 w3", "gives 3 tokens"),
        ("empty.txt", "\n", "is empty"),
        ("bad.jsonl", '{"text": "w1"}\n{"text": ', "Line 2 of .* is not JSON"),
    ],
)
def test_an_unusable_calibration_file_is_rejected_and_nothing_is_written(name, content, message):
    _, folder = source()
    Path(name).write_text(content)
    with pytest.raises(qconvert.QConvertError, match=message):
        qconvert.quantize(folder, "out", method="gptq", calibration=name)
    assert not list(Path().glob("*out*"))


def test_options_that_contradict_each_other(source_file):
    for options, message in [
        ({"method": "rtn", "calibration": "self"}, "No tensor would use"),
        ({"calibration_windows": 4}, "--calibration-windows needs --calibration"),
        ({"method": "gptq"}, "has no config.json"),
        ({"model": nn.Linear(2, 2)}, "only run for calibration"),
        ({"calibration": torch.zeros(2, 2)}, "Put a single one in a list"),
        ({"method": "awq", "recipe": recipe(sampled=2)}, "between 0 and 1"),
    ]:
        with pytest.raises(qconvert.QConvertError, match=message):
            qconvert.quantize(source_file, **options)


def test_a_written_recipe_keeps_the_calibration():
    _, folder = source()
    qconvert.quantize(folder, calibration="self", dry_run=True, write_recipe="saved.toml", **SMALL)
    report = qconvert.quantize(folder, "out", recipe="saved.toml")
    assert manifest(report)["calibration"]["sampled_tokens"] == 1024


def test_only_one_block_is_in_memory_however_many_there_are(monkeypatch):
    read, alive, peaks = blockwise_model.BlockwiseModel._read, [], []

    def counted(self, entry):
        tensor = read(self, entry)
        alive.append(weakref.ref(tensor.untyped_storage()))
        peaks[-1] = max(peaks[-1], sum(storage().nbytes() for storage in alive if storage() is not None))
        return tensor

    monkeypatch.setattr(blockwise_model.BlockwiseModel, "_read", counted)
    for layers in (2, 6):
        peaks.append(0)
        alive.clear()
        options = {"calibration": "text.txt", "recipe": recipe(sampled=0), **SMALL}
        qconvert.quantize(source(num_hidden_layers=layers)[1], "out", method="gptq", **options)
    assert 0 < peaks[1] == peaks[0]


def test_a_model_too_large_to_sample_from_needs_a_calibration_file(monkeypatch):
    _, folder = source()
    monkeypatch.setattr(sampling, "total_memory", lambda device: 10**5)
    with pytest.raises(qconvert.QConvertError, match=r"too large to run whole.*--calibration FILE"):
        qconvert.quantize(folder, "out", method="gptq", **SMALL)
    report = qconvert.quantize(folder, "out", method="gptq", calibration="text.txt", **SMALL)
    assert any("No sampled text was mixed in" in note for note in report.notes)


@pytest.mark.parametrize("fused", [False, True])
def test_an_expert_that_no_token_reaches_is_rounded_without_data_and_reported(fused, monkeypatch):
    model, folder = source("mixtral", fused, num_hidden_layers=1, num_experts_per_tok=1)
    with torch.no_grad():  # the last expert loses to one of the first two for every token
        router = model.model.layers[0].mlp.gate.weight
        router[1], router[3] = -router[0], 0
    model.save_pretrained(folder, **({"save_original_format": False} if fused else {}))
    monkeypatch.setattr(hessians, "MAX_HESSIAN_BYTES", 1)  # forces one pass per expert
    report = qconvert.quantize(folder, "out", method="gptq", **SMALL)
    assert len(fallbacks(report)) == (2 if fused else 3)
    assert all(fused or ".experts.3." in name for name in fallbacks(report))
    assert any("no usable calibration input" in note for note in report.notes)
    assert qconvert.verify(report.path, folder).ok


@pytest.mark.parametrize(
    ("fused", "options"), [(False, {"scheme": "int4-sym", "layout": "compressed-tensors"}), (True, {"hadamard": True})]
)
def test_experts_that_are_solved_together_get_the_same_codes_as_one_by_one(fused, options, monkeypatch):
    folder, sizes, solve = source("mixtral", fused, num_hidden_layers=1)[1], [], gptq._solve_together
    monkeypatch.setattr(gptq, "_solve_together", lambda batch, *rest: sizes.append(len(batch)) or solve(batch, *rest))

    def quantized(experts):
        sizes.clear()
        monkeypatch.setattr("qconvert.methods.batching._MAX_EXPERTS", experts)
        text = {"calibration": "text.txt", "recipe": recipe(sampled=0), "device": "cpu", **SMALL}
        report = qconvert.quantize(folder, "out", method="gptq", **text, **options)
        assert max(sizes) == experts
        return qconvert.load_state_dict(report.path)

    torch.testing.assert_close(quantized(3), quantized(1), atol=0, rtol=0)


def test_one_singular_hessian_does_not_affect_the_other_experts(monkeypatch):
    def spoiled(*arguments, **keywords):
        found = hessians.collect_hessians(*arguments, **keywords)
        for name in (name for name in found if "experts.1.w2" in name):
            found[name][0].hessian[0, 1] = found[name][0].hessian[1, 0] = 1e9
        return found

    monkeypatch.setattr("qconvert.convert.calibrated.collect_hessians", spoiled)
    text = {"calibration": "text.txt", "recipe": recipe(sampled=0), **SMALL}
    report = qconvert.quantize(source("mixtral", num_hidden_layers=1)[1], "out", method="gptq", **text)
    assert ["experts.1.w2" in name for name in fallbacks(report)] == [True]


def test_verify_can_still_fail_a_calibrated_tensor(monkeypatch):
    from qconvert.convert.converter import TensorConverter

    write = TensorConverter.write

    def corrupted(self, job, parts, *rest):
        if "layers.1.mlp.up_proj" in job.entry.name:
            parts["codes"] = parts["codes"] ^ 0x22
        return write(self, job, parts, *rest)

    monkeypatch.setattr(TensorConverter, "write", corrupted)
    folder = source()[1]
    checked = qconvert.verify(qconvert.quantize(folder, "out", method="gptq", **SMALL).path, folder)
    assert [(problem.kind, problem.tensor) for problem in checked.problems] == [
        ("error", "model.layers.1.mlp.up_proj.weight")
    ]


@pytest.mark.parametrize(
    ("kind", "auto", "sizes"),
    [
        ("bert", "AutoModelForMaskedLM", {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}),
        ("t5", "AutoModelForSeq2SeqLM", {"d_model": 64, "d_ff": 64, "num_layers": 1, "decoder_start_token_id": 0}),
    ],
)
def test_models_that_cannot_sample_take_a_text(kind, auto, sizes):
    _, folder = source(kind, auto=auto, vocab_size=128, num_hidden_layers=1, **sizes)
    with pytest.raises(qconvert.QConvertError, match=r"cannot generate text.*--calibration FILE"):
        qconvert.quantize(folder, "out", method="gptq", **SMALL)
    report = qconvert.quantize(folder, "out", method="gptq", calibration="text.txt", **SMALL)
    assert not fallbacks(report)


def test_remote_code_runs_only_with_trust_remote_code(monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    _, folder = source()
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}}
    (folder / "config.json").write_text(json.dumps(config))
    code = "import transformers\nopen('ran', 'w').close()\nclass Own(transformers.LlamaForCausalLM):\n    pass\n"
    (folder / "modeling_own.py").write_text(code)
    with pytest.raises(qconvert.QConvertError, match="--trust-remote-code"):
        qconvert.quantize(folder, "out", method="awq", **SMALL)
    assert not Path("ran").exists()
    assert not fallbacks(qconvert.quantize(folder, "out", method="awq", trust_remote_code=True, **SMALL))
    assert Path("ran").exists()


def images():
    return nn.functional.interpolate(torch.randn(4, 3, 3, 3), 12, mode="bilinear")


@pytest.mark.parametrize(
    ("axes", "settings"), [(1, ([2], [1], [1])), (2, ([2, 1], [0, 3], [1, 2])), (3, ([1], [1], [1]))]
)
def test_a_convolution_equals_a_matmul_with_its_patches(axes, settings):
    x, weight = torch.randn(2, 3, *[7, 8, 6][:axes]), torch.randn(5, 3, *[3, 2, 2][:axes])
    expected = torch.convolution(x, weight, None, *settings, False, [0], 1).movedim(1, -1).flatten(0, -2)
    torch.testing.assert_close(observer._patches(x, weight.shape[2:], *settings) @ weight.flatten(1).T, expected)


class Vision(nn.Module):
    """With a skip connection across blocks, and layers that write into their inputs."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        settings = [{"padding": 1}, {"padding": 2, "dilation": 2}, {"padding": (1, 1), "stride": 2}]
        self.blocks = nn.ModuleList(nn.Sequential(nn.ELU(True), nn.Conv2d(16, 16, 3, **own)) for own in settings)
        self.fc = nn.Linear(16, 24)

    def forward(self, image, gain=1.0):
        x = self.stem(image)
        skip = x.clone()
        return self.fc(self.blocks[2](self.blocks[1](self.blocks[0](x)) + skip).flatten(2).mT * gain)


@pytest.mark.parametrize("pack", [lambda x: x, lambda x: (x, 1.0), lambda x: {"image": x}])
def test_any_module_is_calibrated_on_user_batches_and_not_modified(pack):
    model, image = Vision(), images()
    save_model(model, "net.safetensors")
    expected, batches = model(image), (pack(images()) for _ in range(6))

    def error(**options):
        report = qconvert.quantize("net.safetensors", "out.safetensors", scheme="int3", overwrite=True, **options)
        assert not fallbacks(report)
        return (qconvert.load_into(Vision(), report.path)(image) - expected).norm()

    assert error(method="gptq", model=model, calibration=batches) < 0.7 * error()
    assert model.training and torch.equal(model(image), expected)


def test_weights_used_in_odd_ways_are_calibrated_or_reported():
    model = Mixed()
    save_file(model.state_dict(), "net.safetensors")
    batches = [torch.randint(50, (8, 16)) for _ in range(4)]
    report = qconvert.quantize("net.safetensors", method="gptq", model=model, calibration=batches)
    assert set(fallbacks(report)) == {"conv.weight", "back.weight"}
    with pytest.raises(qconvert.QConvertError, match="The model failed on the calibration input"):
        qconvert.quantize("net.safetensors", "other.safetensors", model=model, calibration=[torch.zeros(2, 2)])
    with pytest.raises(qconvert.QConvertError, match="leave labels out"):
        qconvert.quantize("net.safetensors", "other.safetensors", model=model, calibration=[(batches[0], batches[0])])


@pytest.fixture
def tokens_seen(monkeypatch):
    seen = {}

    def recorded(*arguments, **keywords):
        found = hessians.collect_hessians(*arguments, **keywords)
        seen.update({name.removesuffix(".weight"): inputs[0].tokens for name, inputs in found.items()})
        return found

    monkeypatch.setattr("qconvert.convert.calibrated.collect_hessians", recorded)
    return seen


class WithTower(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.layers = (nn.ModuleList(nn.Linear(32, 32) for _ in range(2)) for _ in range(2))

    def forward(self, x, with_tower):
        for layer in [*self.tower[: 2 * with_tower], *self.layers]:
            x = layer(x.to(next(self.parameters()).device))
        return x


@pytest.mark.parametrize("towers", [[False] + [True] * 7, [False, True] * 4])
def test_batches_that_skip_a_tower_wait_for_the_others(towers, tokens_seen):
    save_model(model := WithTower(), "net.safetensors")
    batches = [(torch.randn(20, 32), with_tower) for with_tower in towers] * 2
    report = qconvert.quantize(
        "net.safetensors", method="gptq", model=model, calibration=batches, calibration_windows=8
    )
    assert (tokens_seen["tower.1"], tokens_seen["layers.0"]) == (20 * sum(towers), 160)
    assert any("Only the first 8" in note for note in report.notes)


def test_padding_does_not_count_and_no_cache_grows_in_an_offloaded_embedding_model(tokens_seen):
    _, folder = source(auto="AutoModel")
    places = {"embed_tokens": "cpu", "layers": "disk", "norm": "cpu", "rotary_emb": "cpu"}
    model = transformers.AutoModel.from_pretrained(folder, device_map=places, offload_folder="offloaded")
    batch = {"input_ids": HELD_OUT, "attention_mask": (torch.arange(32) < 20).expand(8, -1)}
    report = qconvert.quantize(folder, "out", method="gptq", model=model, calibration=[batch])
    assert set(tokens_seen.values()) == {160} and len(tokens_seen) == 14
    with pytest.raises(qconvert.QConvertError, match="has quantized layers"):
        qconvert.quantize(folder, "again", model=qconvert.from_pretrained(report.path), calibration=[batch])


def test_a_quantized_head_sees_every_token(tokens_seen):
    qconvert.quantize(source()[1], "out", method="gptq", set="lm_head=int4", **SMALL)
    assert tokens_seen["lm_head"] == 1024


def test_inputs_that_overflow_fall_back_and_are_reported():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    save_model(model, "net.safetensors")
    report = qconvert.quantize("net.safetensors", method="gptq", model=model, calibration=[torch.full((32, 64), 1e38)])
    assert len(fallbacks(report)) == 2
    assert qconvert.verify(report.path, "net.safetensors").ok


def test_a_diffusion_model_is_built_from_its_config():
    diffusers = require("diffusers")
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    model = diffusers.UNet2DModel(8, block_out_channels=[32, 32], layers_per_block=1, **blocks).eval()
    model.save_pretrained("unet")
    batches = [(torch.randn(16, 3, 8, 8), torch.randint(1000, (16,))) for _ in range(4)]
    report = qconvert.quantize("unet", "out", scheme="int4", method="gptq", calibration=batches[1:])
    assert not fallbacks(report)
    paths = report.path, qconvert.quantize("unet", "data_free", scheme="int4").path
    with torch.no_grad():
        ours, data_free = (
            (qconvert.from_pretrained(p)(*batches[0]).sample - model(*batches[0]).sample).norm() for p in paths
        )
    assert ours < data_free
