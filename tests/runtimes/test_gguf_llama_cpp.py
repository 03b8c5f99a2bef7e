"""llama.cpp computes from qconvert's files what transformers computes from qconvert's decoded weights."""

import json
import shutil
import tempfile
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import qconvert
from qconvert.calibration.imatrix import read_imatrix
from qconvert.containers.gguf import read_gguf
from qconvert.schemes.gguf import FLOAT_TYPES, GGUF_TYPES
from tests.runtimes.logits import PROSE, build_from, error, llama_cpp_embedding, llama_cpp_logits, outputs, text_for
from tests.runtimes.programs import llama_cpp, run
from tests.support import gguf_models
from tests.support.gguf_models import CASES

FILE = Path("model.gguf")
CLOSE = 0.001
"""A relative error. In a large batch llama.cpp multiplies in float32, but its GELU is a table of float16 values."""
CLOSE_WITH_8_BIT_INPUTS = 0.05
"""It rounds the inputs in small batches, experts and narrow layers. Quantizing costs these models about 0.3."""
VISION = ("mistral3", "llava", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3")


def decoded(name):
    """The model that transformers builds from qconvert's reading of the file."""
    tensors = qconvert.load_state_dict(FILE, dtype=torch.float32)
    model = build_from(tensors, gguf_models.config_of(name), Path(tempfile.mkdtemp(dir="."), "model"))
    if name == "qwen2_5_vl":  # llama.cpp does not read this architecture's epsilon, and a note says so.
        for module in model.modules():
            module.variance_epsilon = 0.0
    return model


def distance(name, folder, model, *options, length=300):
    """The median over the tokens of llama.cpp's relative error. Rounding sends a few tokens to other experts."""
    text, ids = text_for(folder, 40 if "/" in CASES[name].tokenizer else length)
    expected = outputs(model, torch.tensor([ids]))
    if name.startswith("bert"):
        found_ids, found = llama_cpp_embedding(FILE, text)
        assert found_ids == ids
        return error(found, expected[0] if name == "bert-cls" else expected.mean(0))
    found_ids, found = llama_cpp_logits(FILE, text, *options)
    assert found_ids == ids
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def stored_values(file):
    """Each tensor, as the `gguf` package decodes it."""
    return {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(file).tensors}


def tolerance():
    return CLOSE_WITH_8_BIT_INPUTS if any("_exps" in key or "ssm_" in key for key in read_gguf(FILE).tensors) else CLOSE


@pytest.mark.parametrize("name", CASES)
def test_an_unquantized_file_computes_the_original_model(name, folder_of):
    report = qconvert.quantize(folder_of(name), FILE, scheme="F32")
    assert any("Only the text model" in note for note in report.notes) == (name in VISION)
    model = decoded(name) if name == "qwen2_5_vl" else gguf_models.build(name)
    assert distance(name, folder_of(name), model) < CLOSE


@pytest.mark.parametrize("name", CASES)
def test_the_default_mix_agrees(name, folder_of):
    qconvert.quantize(folder_of(name), FILE)
    assert qconvert.verify(FILE, folder_of(name)).ok
    assert distance(name, folder_of(name), decoded(name)) < tolerance()


@pytest.mark.parametrize("name", ["llama3", "qwen3_moe"])
def test_a_budgets_mix_agrees(name, folder_of):
    report = qconvert.quantize(folder_of(name), FILE, target_bits=4.9, method="rtn")
    assert len({tensor.scheme for tensor in report.quantized}) > 2
    assert distance(name, folder_of(name), decoded(name)) < tolerance()


@pytest.mark.parametrize("name", ["llama3", "mixtral-fused", "qwen3_vl_moe", "qwen3_5", "phi3", "gpt2", "gpt_oss"])
def test_chunks_of_reordered_tensors_go_to_the_same_places(name, folder_of):
    options = {"scheme": "Q4_0", "embeddings": "Q8_0", "method": "rtn"}
    whole = qconvert.quantize(folder_of(name), "whole.gguf", **options).path
    qconvert.quantize(folder_of(name), FILE, max_memory="10MB", **options)
    assert FILE.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("type", [*GGUF_TYPES, *FLOAT_TYPES[1:]])
def test_each_type_agrees_in_llama_cpps_own_kernels(type, folder_of):
    qconvert.quantize(folder := folder_of("phi3"), FILE, set=f"*={type}")
    assert {tensor.dtype for tensor in read_gguf(FILE).tensors.values()} == {type, "F32"}
    model = decoded("phi3")
    assert distance("phi3", folder, model, length=40) < CLOSE
    assert distance("phi3", folder, model, "-ub", "8", length=40) < CLOSE_WITH_8_BIT_INPUTS


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((name, "awq") for name in ("llama3", "qwen3_5", "gemma3-text", "deepseek_v3")),
        *((name, "gptq") for name in ("qwen2", "qwen3_5", "qwen3_moe", "gpt2", "gpt_oss", "mistral3")),
    ],
)
def test_calibration_agrees_and_is_closer_to_the_original(name, method, folder_of):
    folder, original = folder_of(name), gguf_models.build(name)
    Path("text.txt").write_text(PROSE)
    Path("recipe.toml").write_text("[calibration]\nwindows = 4\nlength = 128\nsampled = 0.0")
    qconvert.quantize(folder, FILE, method="rtn")
    plain = distance(name, folder, original, length=100)
    report = qconvert.quantize(
        folder, FILE, method=method, calibration="text.txt", recipe="recipe.toml", overwrite=True
    )
    assert any("+balance" in tensor.scheme for tensor in report.quantized) == (name != "gpt2")
    assert distance(name, folder, decoded(name), length=100) < tolerance()
    assert distance(name, folder, original, length=100) < plain
    assert qconvert.verify(FILE, folder).ok


@pytest.mark.parametrize("name", ["qwen3_5", "mixtral", "gpt_oss"])
def test_llama_imatrixs_file_lowers_the_weighted_error_of_each_matrix_and_expert(name, folder_of):
    folder = folder_of(name)
    Path("text.txt").write_text(PROSE)
    floats = stored_values(qconvert.quantize(folder, "f32.gguf", scheme="F32").path)
    options = ("-c", "128", "--chunks", "2", "-t", "1", "--no-ppl")
    run(llama_cpp("llama-imatrix"), "-m", "f32.gguf", "-f", "text.txt", "-o", "imatrix.gguf", *options)
    plain = stored_values(qconvert.quantize(folder, "plain.gguf", scheme="Q3_K_S", balance=False).path)
    report = qconvert.quantize(folder, FILE, scheme="Q3_K_S", balance=False, imatrix="imatrix.gguf")
    assert not any("no entry" in note for note in report.notes)
    weighted, importance = stored_values(FILE), read_imatrix(Path("imatrix.gguf")).values
    names = [key for key in importance if not torch.equal(plain[key], floats[key])]
    assert len(names) >= 14
    for key in names:
        columns = torch.from_numpy(importance[key])[:, None]
        before, after = (((each[key] - floats[key]).square() * columns).sum((1, 2)) for each in (plain, weighted))
        assert (after <= before).all() and after.sum() < before.sum(), key


@pytest.mark.parametrize("scheme", [None, "MXFP4_MOE"])
def test_gpt_oss_keeps_its_mxfp4_experts(scheme, folder_of):
    folder = Path(shutil.copytree(folder_of("gpt_oss"), "source"))
    tensors, experts = gguf_models.read(folder)[0], {}
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        count, inputs, rows = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (count, rows, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        experts[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors")
    config = gguf_models.config_of("gpt_oss") | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))

    report = qconvert.quantize(folder, FILE, scheme=scheme)
    assert "4 tensors repacked, with the source's own codes." in report.notes
    assert not any("cannot use" in note or "no experts" in note for note in report.notes)
    stored, specs = stored_values(FILE), read_gguf(FILE).tensors
    for layer in range(2):
        gate_up, down = (experts[f"model.layers.{layer}.mlp.experts.{n}_proj"].mT for n in ("gate_up", "down"))
        for kind, expected in (("gate", gate_up[:, ::2]), ("up", gate_up[:, 1::2]), ("down", down)):
            name = f"blk.{layer}.ffn_{kind}_exps.weight"
            assert specs[name].dtype == "MXFP4" and torch.equal(stored[name], expected)
    assert distance("gpt_oss", folder, decoded("gpt_oss")) < CLOSE_WITH_8_BIT_INPUTS
    assert qconvert.verify(FILE, folder).ok
