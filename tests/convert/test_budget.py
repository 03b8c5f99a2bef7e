import itertools
import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from qconvert.convert.budget.allocation import Option, allocate
from qconvert.convert.budget.losses import _Problem
from qconvert.kernels.quantize import reference
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import QuantSpec
from tests.support.checkpoints import contents, gguf_source, llama_config, llama_tensors, write_folder
from tests.support.families import save_family


@pytest.fixture
def source():
    config = llama_config(layers=2, hidden=128, inner=256)
    return write_folder(Path("model"), llama_tensors(config), config, shards=2)


@pytest.mark.parametrize("bits", [2.6, 3.7, 4.0, 5.5, 8.0])
def test_a_bit_budget_is_never_overshot_and_nearly_used(bits, source):
    report = qconvert.quantize(source, target_bits=bits, dry_run=True)
    assert 0.98 * bits <= report.bits_per_weight <= bits


def test_a_size_budget_counts_the_whole_weights_files(source):
    output = qconvert.quantize(source, target_size="280kB").path
    assert 0.98 * 280_000 <= sum(file.stat().st_size for file in output.glob("*.safetensors")) <= 280_000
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


def schemes(report):
    return {tensor.name: tensor.scheme.split()[0] for tensor in report.quantized}


def tiny(**config):
    config = llama_config(layers=1, hidden=128, inner=256, vocab=1024) | config
    return write_folder(Path("tiny"), llama_tensors(config), config)


def test_embeddings_take_part_on_request_and_otherwise_get_a_note():
    source = tiny()
    kept = qconvert.quantize(source, target_size="620kB", dry_run=True)
    assert any("--embeddings auto would save" in note and "bits per weight" in note for note in kept.notes)
    with pytest.raises(qconvert.QConvertError, match=r"cannot be met.*--embeddings auto would save"):
        qconvert.quantize(source, target_size="300kB", dry_run=True)
    report = qconvert.quantize(source, target_size="300kB", embeddings="auto")
    assert {"model.embed_tokens.weight", "lm_head.weight"} <= schemes(report).keys()
    assert 0.98 * 300_000 <= (report.path / "model.safetensors").stat().st_size <= 300_000
    assert qconvert.verify(report.path, source).ok
    roomy = qconvert.quantize(source, target_size="590kB", embeddings="auto", dry_run=True)
    assert ("lm_head.weight" in schemes(roomy)) != ("model.embed_tokens.weight" in schemes(roomy))


def test_a_small_estimated_gain_does_not_replace_the_uniform_scheme():
    names = [f"layers.{index}.weight" for index in range(6)]
    save_file({name: torch.randn(64 + 32 * index, 256) for index, name in enumerate(names)}, "m.safetensors")
    uniform = qconvert.quantize("m.safetensors", scheme="int6-sym", dry_run=True)
    report = qconvert.quantize("m.safetensors", target_size=uniform.file_bytes + 8, dry_run=True)
    assert schemes(report) == schemes(uniform)


def test_a_scheme_that_just_misses_the_budget_is_kept_in_most_layers():
    save_file({f"layers.{index}.weight": torch.randn(64, 512) for index in range(6)}, "m.safetensors")
    bits = qconvert.quantize("m.safetensors", scheme="nf4", dry_run=True).bits_per_weight - 0.002
    report = qconvert.quantize("m.safetensors", target_bits=bits, dry_run=True)
    assert report.bits_per_weight <= bits and [*schemes(report).values()].count("nf4") == 5


def test_compressed_tensors_mixes_fused_layers_together_in_groups_that_each_rank_holds():
    report = qconvert.quantize(tiny(), runtime="vllm", tensor_parallel=2, target_bits=5.5, dry_run=True)
    found = {name.split(".")[-2]: scheme for name, scheme in schemes(report).items()}
    assert found["q_proj"] == found["k_proj"] == found["v_proj"] and found["gate_proj"] == found["up_proj"]
    assert {scheme[:4] for scheme in found.values()} == {"int4", "int8"} and report.bits_per_weight <= 5.5
    assert not found["o_proj"].endswith(":128")


def test_experts_share_a_symmetric_scheme_that_all_default_runtimes_load():
    source = save_family("qwen3_moe", Path("moe"))
    report = qconvert.quantize(source, layout="compressed-tensors", target_bits=5, method="rtn", dry_run=True)
    [scheme] = {scheme for name, scheme in schemes(report).items() if ".experts." in name}
    assert "-sym" in scheme and not any("cannot load" in note for note in report.notes)


@pytest.mark.parametrize("layout", ["gguf", "mlx"])
def test_gguf_and_mlx_mix_their_own_types_with_the_embeddings(layout):
    source = gguf_source(Path("model"))
    options = {"layout": layout, "method": "rtn", "set": f"*.k_proj={'Q8_0' if layout == 'gguf' else 'int8'}"}
    report = qconvert.quantize(source, target_bits=4.6, **options)
    found = schemes(report)
    assert 4.4 < report.bits_per_weight <= 4.6 and len(set(found.values())) > 2
    assert "model.embed_tokens.weight" in found and found["model.layers.0.self_attn.k_proj.weight"] in (
        "Q8_0",
        "affine8",
    )
    assert qconvert.verify(report.path, source).ok


def test_gguf_keeps_an_mxfp4_sources_codes_if_they_fit():
    first = qconvert.quantize(gguf_source(Path("model")), "first", scheme="mxfp4", method="rtn").path
    report = qconvert.quantize(first, "again.gguf", target_bits=6, method="rtn")
    assert any(note.startswith("7 tensors repacked") for note in report.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embeddings": "auto"}, "needs --target-size"),
        ({"target_bits": 4, "layout": "awq", "runtime": "vllm"}, "Use --layout compressed-tensors"),
        ({"max_kl": 0.1, "target_bits": 4}, "not both"),
        ({"max_kl": 0}, "positive number"),
        ({"max_kl": float("nan")}, "positive number"),
    ],
)
def test_bad_options_are_refused(options, message, source):
    with pytest.raises(qconvert.QConvertError, match=message):
        qconvert.quantize(source, **options)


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
    chosen = [options[name][int(bits) - 2] for name, bits in allocate(options, budget).schemes.items()]
    fitting = (mix for mix in itertools.product(*options.values()) if sum(o.nbytes for o in mix) <= budget)
    assert sum(option.nbytes for option in chosen) <= budget
    assert sum(option.loss for option in chosen) == pytest.approx(min(sum(o.loss for o in mix) for mix in fitting))


def test_a_budget_that_has_only_the_embeddings_to_choose_for_quantizes_them(source_folder):
    report = qconvert.quantize(source_folder, target_size="1GB", embeddings="auto", skip="*.layers.*", dry_run=True)
    assert {tensor.role for tensor in report.quantized} == {"embedding", "head"}


def test_a_coarse_scheme_gets_no_credit_for_rounding_the_one_costly_weight_well():
    matrix, costs = torch.randn(16, 64), torch.full((16, 64), 1e-9, dtype=torch.float64)
    coarse, fine = (QuantSpec(parse_scheme(name), (16, 64)) for name in ("int2-sym", "int6-sym"))
    matrix[0, 0], matrix[0, 1], costs[0, 1] = 4.0, 4.0 * 0.999, 1.0  # next to the largest, which sets the scale
    problem = _Problem(matrix, costs, None)
    assert problem.loss(coarse, "rtn", reference) > 100 * problem.loss(fine, "rtn", reference)
