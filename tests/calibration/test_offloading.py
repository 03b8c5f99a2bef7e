"""Calibration's peak memory, and hidden states in host memory."""

import gc
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import qconvert
from qconvert.calibration import hessians, runner
from qconvert.calibration.offloading import Offloader
from qconvert.methods import activation_stats
from qconvert.planning import calibration_memory, head_calibration, memory
from qconvert.planning.recipe import parse_size
from tests.support.live_bytes import LiveBytes
from tests.support.text_models import source, text

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def options(windows, length, drift=0.5):
    Path("text.txt").write_text(text(windows * length))
    Path("recipe.toml").write_text(
        f"[calibration]\nsampled = 0\nwindows = {windows}\nlength = {length}\ndrift = {drift}"
    )
    return {"method": "gptq", "calibration": "text.txt", "recipe": "recipe.toml", "overwrite": True}


def stored(report):
    return [file.read_bytes() for file in (sorted(report.path.glob("*.safetensors")) or [report.path])]


def set_budget(monkeypatch, budget):
    """On a CPU, this moves the hidden states to other storages. Returns a list that receives their sizes."""
    moved, allocate = [], Offloader._host_buffer
    monkeypatch.setattr(runner, "_hidden_state_budget", lambda *_: budget)
    monkeypatch.setattr(Offloader, "_host_buffer", lambda self, size: moved.append(size) or allocate(self, size))
    return moved


@pytest.mark.parametrize(
    ("kind", "extra"),
    [("llama", {"embeddings": "int8"}), ("mixtral", {})],
)
def test_the_output_does_not_depend_on_where_the_hidden_states_are(kind, extra, monkeypatch):
    monkeypatch.setattr("qconvert.calibration.batches.TOKENS_PER_BATCH", {"cpu": 64, "cuda": 64})
    folder, settings = source(kind)[1], options(5, 32) | extra
    expected = stored(qconvert.quantize(folder, "out", **settings))
    moved = set_budget(monkeypatch, 100_000)  # about half of them
    assert stored(qconvert.quantize(folder, "out", **settings)) == expected
    assert moved.count(64 * 64 * 4) > 2


class Aliasing(nn.Module):
    """It changes a block's output through a view, keeps a skip connection, and passes every batch the same tensors."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Bilinear(32, 32, 32) if index == 1 else nn.Linear(32, 32) for index in range(4))
        self.register_buffer("table", torch.randn(64, 32), persistent=False)
        self.cached = None

    def forward(self, x):
        self.cached = self.table.cos() if self.cached is None else self.cached
        skip = self.blocks[0](x + self.cached[: len(x)])
        half = skip[:, :16]
        x = self.blocks[1](skip, self.cached[: len(x)])
        half.mul_(2)
        y = self.blocks[2](x.T.contiguous().T)
        return self.blocks[3](y + skip + x)


def test_views_and_shared_tensors_keep_working(monkeypatch):
    save_model(model := Aliasing(), "net.safetensors")
    settings = {"method": "gptq", "model": model, "calibration": list(torch.randn(4, 24, 32)), "overwrite": True}
    settings["skip"] = "blocks.1.*"
    expected = stored(qconvert.quantize("net.safetensors", "out.safetensors", **settings))
    moved = set_budget(monkeypatch, 0)
    assert stored(qconvert.quantize("net.safetensors", "out.safetensors", **settings)) == expected
    assert 24 * 32 * 4 in moved and 64 * 32 * 4 not in moved


SHRINK = 16
"""Both sides of every matrix and batch of an 8B model are divided by this, and so sizes in bytes by its square."""


@pytest.fixture
def like_a_gpu(monkeypatch):
    """Calibrate on the CPU with a GPU's dtype and batches, scaled down, and count the bytes that a GPU would hold."""
    counter, allocate, gram = LiveBytes(), Offloader._host_buffer, hessians._gram

    def uncounted(function):
        def call(*arguments):
            counter.ignoring = True
            try:
                return function(*arguments)
            finally:
                counter.ignoring = False

        return call

    def budget(plan, device, uses_text):
        counter.estimate = calibration_memory.calibration_memory(plan, "cuda", uses_text)
        return counter.estimate.room(plan.max_memory)

    monkeypatch.setattr(Offloader, "_host_buffer", uncounted(allocate))
    monkeypatch.setattr(hessians, "_gram", lambda a, b: uncounted(gram)(a, b).clone())  # a GPU does not upcast
    monkeypatch.setattr(runner, "_hidden_state_budget", budget)
    monkeypatch.setattr(runner, "compute_dtype", lambda *_: torch.bfloat16)
    monkeypatch.setattr(calibration_memory, "_SMALL_MODEL_WEIGHTS", 0)
    monkeypatch.setattr(activation_stats, "PANEL", activation_stats.PANEL // SHRINK)
    monkeypatch.setattr(head_calibration, "_CHUNK_WEIGHTS", head_calibration._CHUNK_WEIGHTS // SHRINK**2)
    tokens = calibration_memory.TOKENS_PER_BATCH["cuda"] // SHRINK
    for kind in ("cpu", "cuda"):
        monkeypatch.setitem(calibration_memory.TOKENS_PER_BATCH, kind, tokens)
    check = memory.check_memory
    monkeypatch.setattr("qconvert.convert.model.check_memory", lambda plan, text, _: check(plan, text, lambda: "cuda"))
    return counter


def llama_8b(shrink):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    config = {key: size // shrink for key, size in sizes.items()} | {"head_dim": 64, "tie_word_embeddings": False}
    heads = {"num_attention_heads": 64 // shrink, "num_key_value_heads": 16 // shrink}
    model, folder = source(num_hidden_layers=1, max_position_embeddings=2048, **config, **heads)
    model.bfloat16().save_pretrained(folder)
    return folder


def test_an_8b_block_with_drift_correction_and_its_head_fit_in_7_gb(like_a_gpu):
    folder, limit = llama_8b(SHRINK), 7 * 10**9 // SHRINK**2
    settings = options(12, 2048 // SHRINK) | {"hadamard": True, "embeddings": "int8"}
    gc.collect()
    with like_a_gpu as counter:
        qconvert.quantize(folder, "out", device="cpu", max_memory=limit, **settings)
    estimate = counter.estimate
    assert 0.7 * estimate.working < counter.peak < estimate.working + estimate.room(limit) < limit
    assert counter.peak * SHRINK**2 < 5.3e9


@needs_gpu
@pytest.mark.parametrize("float32_below", [0, 10**9])
def test_a_gpu_stays_within_the_limit_that_it_names_and_writes_the_same_bytes(float32_below, monkeypatch):
    monkeypatch.setattr(calibration_memory, "_SMALL_MODEL_WEIGHTS", float32_below)
    folder, settings = llama_8b(4), options(128, 2048) | {"hadamard": True, "device": "cuda"}
    with pytest.raises(qconvert.QConvertError, match="Calibration holds a whole block") as refusal:
        qconvert.quantize(folder, "out", max_memory="200MB", **settings)
    enough = re.search(r"about (.*?B)", str(refusal.value))

    def run(limit):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        report = qconvert.quantize(folder, "out", max_memory=limit, **settings)
        return stored(report), torch.cuda.max_memory_allocated() - before

    limit = parse_size(enough[1])
    (expected, unlimited), (found, limited) = run(None), run(limit)
    assert limited < min(limit, 0.8 * unlimited)
    assert found == expected


@needs_gpu
def test_a_gpu_with_little_free_memory_moves_the_hidden_states_by_itself(monkeypatch):
    folder, settings = source()[1], options(512, 64) | {"device": "cuda"}
    expected, moved, allocate = stored(qconvert.quantize(folder, "out", **settings)), [], Offloader._host_buffer
    monkeypatch.setattr(runner, "free_memory", lambda _: 0)
    monkeypatch.setattr(Offloader, "_host_buffer", lambda self, size: moved.append(allocate(self, size)) or moved[-1])
    assert stored(qconvert.quantize(folder, "out", **settings)) == expected
    assert moved and all(buffer.is_pinned() for buffer in moved)
