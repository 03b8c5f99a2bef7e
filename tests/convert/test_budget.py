import itertools
import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from qconvert.convert.budget import Option, allocate
from tests.support.checkpoints import contents, llama_config, llama_tensors, write_folder


@pytest.fixture
def source():
    config = llama_config(layers=2, hidden=128, inner=256)
    return write_folder(Path("model"), llama_tensors(config), config, shards=2)


@pytest.mark.parametrize("bits", [2.6, 3.7, 4.0, 5.5, 8.0])
def test_a_bit_budget_is_never_overshot_and_nearly_used(bits, source):
    report = qconvert.quantize(source, target_bits=bits, dry_run=True)
    assert 0.98 * bits <= report.bits_per_weight <= bits


def test_a_size_budget_counts_the_whole_weights_files(source):
    output = qconvert.quantize(source, target_size="240kB").path
    assert 0.98 * 240_000 <= sum(file.stat().st_size for file in output.glob("*.safetensors")) <= 240_000
    assert qconvert.verify(output, source).ok


def test_a_budget_beyond_the_finest_scheme_says_so(source):
    assert "takes only" in qconvert.quantize(source, target_bits=12, dry_run=True).notes[0]


def test_pinned_tensors_and_low_rank_factors_count_against_the_budget(source):
    report = qconvert.quantize(source, target_bits=5, rank=2, set="*.v_proj=int8-row", dry_run=True)
    assert 4.9 <= report.bits_per_weight <= 5
    assert {tensor.scheme for tensor in report.quantized if "v_proj" in tensor.name} == {"int8-row +rank2"}


def test_the_harder_tensor_gets_more_bits():
    save_file({"easy.weight": torch.randn(64, 512).sign(), "hard.weight": torch.randn(64, 512)}, "m.safetensors")
    easy, hard = qconvert.quantize("m.safetensors", target_bits=4, balance=False, dry_run=True).tensors
    assert easy.bits_per_weight < 2.6 and hard.bits_per_weight > 5


def test_a_budget_beats_a_fixed_mix_of_the_same_size(source):
    fitted = qconvert.quantize(source, "fitted", target_bits=3.7)
    blind = qconvert.quantize(source, "blind", set=["*.0.*=int3", "*.1.self_attn=int3"])
    assert blind.bits_per_weight >= fitted.bits_per_weight
    assert sum(t.error.relative**2 for t in fitted.quantized) < 0.8 * sum(t.error.relative**2 for t in blind.quantized)


def without_card(folder):
    """The card gives the command as it was typed, and the manifest has the card's checksum."""
    files = contents(folder)
    manifest = json.loads(files.pop("qconvert.json"))
    del files["README.md"], manifest["side_files"]["README.md"]
    return files, manifest


def test_the_written_recipe_repeats_the_run_without_the_budget(source):
    qconvert.quantize(source, target_bits=3.7, hadamard=True, dry_run=True, write_recipe="plan.toml")
    direct = qconvert.quantize(source, "direct", target_bits=3.7, hadamard=True).path
    assert "target" not in Path("plan.toml").read_text()
    repeated = qconvert.quantize(source, "repeated", recipe="plan.toml").path
    assert without_card(repeated) == without_card(direct)
    assert sum(len(o["match"]) for o in json.loads((direct / "qconvert.json").read_text())["recipe"]["override"]) == 14


@pytest.mark.parametrize("seed", range(10))
def test_allocation_is_close_to_the_best_possible(seed):
    rng = random.Random(seed)
    sensitivities = {name: rng.uniform(1, 30) for name in "abcde"}
    options = {
        n: [Option(10 * bits, s * 4.0**-bits, str(bits)) for bits in range(2, 7)] for n, s in sensitivities.items()
    }
    budget = rng.randint(110, 280)
    chosen = [options[name][int(bits) - 2] for name, bits in allocate(options, budget).items()]
    fitting = (mix for mix in itertools.product(*options.values()) if sum(o.nbytes for o in mix) <= budget)
    assert sum(option.nbytes for option in chosen) <= budget
    assert sum(option.loss for option in chosen) == pytest.approx(min(sum(o.loss for o in mix) for mix in fitting))
