"""A calibrated budget's estimates, against what quantizing one layer does to the model's output."""

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import qconvert
from qconvert.convert.budget import calibrated
from qconvert.targets.native import NativeTarget
from qconvert.verification.divergence import kl_divergence
from tests.support.text_models import source

TOKENS = torch.randint(128, (16, 64), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("llama", ["*0.mlp.down_proj", "*1.mlp.up_proj", "lm_head", "*embed_tokens"]),
        ("gpt2", ["*0.mlp.c_fc"]),
        ("qwen3_moe", ["*1.mlp.experts.down_proj"]),
    ],
)
def test_a_layers_estimate_is_near_its_kl_divergence(kind, names, monkeypatch):
    model, folder = source(kind, fused=kind == "qwen3_moe", initializer_range=0.1)
    real, losses = calibrated.output_losses, {}

    def output_losses(trials, *arguments):
        scores = real(trials, *arguments)
        losses.update({trial.job.entry.name: found["int5"] for trial, found in zip(trials, scores.losses, strict=True)})
        return scores

    monkeypatch.setattr(calibrated, "output_losses", output_losses)
    monkeypatch.setattr(NativeTarget, "budget_schemes", ("int5",))
    options = {"method": "rtn", "embeddings": "auto", "calibration": list(TOKENS[:, None]), "target_bits": 8}
    weights = qconvert.load_state_dict(qconvert.quantize(folder, "out", **options).path, dtype=torch.float32)
    with torch.no_grad():
        before = model(TOKENS).logits.log_softmax(-1)
        for glob in names:
            [name] = [name for name in losses if glob.lstrip("*") in name]
            after = torch.func.functional_call(model, {name: weights[name]}, TOKENS).logits.log_softmax(-1)
            assert 0.6 < losses[name] / kl_divergence(before, after).mean() < 1.6, name


class Branches(nn.Module):
    """Two equal convolutions, of which the output hardly depends on the first."""

    def __init__(self, detached=False):
        super().__init__()
        self.faint, self.strong, self.detached = nn.Conv1d(64, 64, 2), nn.Conv1d(64, 64, 2), detached

    def forward(self, x):
        y = 0.01 * self.faint(x) + self.strong(x)
        return y.detach() if self.detached else y


@pytest.mark.parametrize("detached", [False, True])
def test_bits_go_where_the_output_needs_them_or_a_note_says_why_not(detached):
    save_model(model := Branches(detached), "m.safetensors")
    batches = [torch.randn(4, 64, 32) for _ in range(2)]
    report = qconvert.quantize("m.safetensors", model=model, calibration=batches, target_bits=5, dry_run=True)
    faint, strong = (tensor.bits_per_weight for tensor in sorted(report.quantized, key=lambda tensor: tensor.name))
    assert (strong > faint + 3) != detached
    assert any("its own output error" in note for note in report.notes) == detached
