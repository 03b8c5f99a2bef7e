"""Every GGUF architecture against llama.cpp's convert script and against transformers."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import qconvert
from qconvert.containers.gguf import read_gguf
from qconvert.layouts.placement import join_pieces, split_into_pieces
from qconvert.models.gguf import describe, plain_name, restore
from qconvert.models.gguf.architectures import BY_MODEL_TYPE
from qconvert.models.gguf.rope import CONSTANTS
from tests.runtimes.logits import build_from, error, outputs
from tests.runtimes.programs import llama_cpp_source, run
from tests.support import gguf_models
from tests.support.gguf_models import CASES, model_info

TOKENS = torch.randint(3, 500, (1, 300), generator=torch.Generator().manual_seed(0))
"""Longer than the cases' sliding windows and original context lengths."""

SCRIPT_CASES = [name for name in CASES if name != "mixtral-fused"]  # The script fails on that one.
SCRIPT_OPTIONS = {
    "llama-biases": {"fuse_qkv": True},
    "deepseek_v3": {"fuse_gate_up_exps": True},
    "qwen3_5": {"merge_delta_net": True},
}
"""Further files, in which the script joins tensors."""

# Keys whose values differ from the script's: (ours, the script's), where None means absent.
WHERE_THE_SCRIPT_LOSES_SOMETHING = {
    "llama-longrope": {
        "rope.scaling.original_context_length": (256, None),
        "rope.scaling.attn_factor": (1.118034, None),
    },
    # llama.cpp reads yarn_attn_factor only for Grok.
    "qwen3": {"rope.scaling.attn_factor": (1.241779, None), "rope.scaling.yarn_attn_factor": (None, 1.5)},
    "gemma2": {"rope.freq_base": (50000.0, None)},
    "gemma3-text": {"attention.sliding_window_pattern": (2, None)},
}
_SOFTMAX = {"expert_gating_func": (1, None), "expert_weights_norm": (False, None)}
HARMLESS_DIFFERENCES = {
    "phi3-longrope": {"rope.scaling.type": ("longrope", None)},
    "gpt_oss": {"rope.scaling.yarn_truncate": (None, True)},
    "deepseek_v2": _SOFTMAX | {"rope.scaling.yarn_beta_fast": (None, 32.0), "rope.scaling.yarn_beta_slow": (None, 1.0)},
    # Without q_lora_rank, llama.cpp loads only a model with as many layers as DeepSeek-V2-Lite.
    "deepseek_v2-lite": _SOFTMAX | {
        "attention.q_lora_rank": (0, None), "expert_group_count": (None, 1), "expert_group_used_count": (None, 1),
    },
    "qwen3_5": {"attention.recurrent_layers": (None, [True, False]), "full_attention_interval": (2, 4)},
    **{name: {"vision.block_count": (0, None)} for name in ("qwen3_vl", "qwen3_vl_moe")},
    "qwen3_5-text": {"attention.recurrent_layers": (None, [True, True, True, False])},
}  # fmt: skip
KEYS_THAT_STATE_A_DEFAULT = {"vocab_size", "attention.key_length", "attention.value_length", "rope.dimension_count"}
"""We always write them, and the script only for some models."""


@pytest.fixture(scope="module")
def script_folder(folder_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    jobs = [(name, name, {"tokenizer": "/" in CASES[name].tokenizer}) for name in SCRIPT_CASES]
    jobs += [(name, f"{name}-joined", options) for name, options in SCRIPT_OPTIONS.items()]
    jobs = [(str(folder_of(name)), str(folder / f"{file}.gguf"), options) for name, file, options in jobs]
    run(sys.executable, Path(__file__).parent / "workers" / "convert_script.py", llama_cpp_source(), json.dumps(jobs))
    return folder


def read_floats(file):
    header = read_gguf(file)
    assert {tensor.dtype for tensor in header.tensors.values()} == {"F32"}
    values = {
        name: np.fromfile(file, "<f4", t.size, offset=t.offset).reshape(t.shape) for name, t in header.tensors.items()
    }
    return header.metadata, {name: torch.from_numpy(array) for name, array in values.items()}


def own_keys(metadata):
    prefix = metadata["general.architecture"] + "."
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return {key: float(f"{value:.7g}") if isinstance(value, float) else value for key, value in keys.items()}


def rows_of(stored, piece, width):
    return stored[piece.name].view(-1)[piece.start * width :][: piece.rows * width]


@pytest.mark.parametrize("name", SCRIPT_CASES)
def test_keys_and_tensors_equal_the_scripts(name, folder_of, script_folder):
    tensors, info = gguf_models.read(folder_of(name))
    model = describe(info, folder_of(name))
    metadata, expected = read_floats(script_folder / f"{name}.gguf")

    # The script calls Mistral Small 3 mistral3. It needs nothing that llama lacks, which older programs also load.
    assert model.architecture == ("llama" if name == "mistral3" else metadata["general.architecture"])
    ours, theirs = own_keys(model.metadata), own_keys(metadata)
    keys = (ours.keys() - KEYS_THAT_STATE_A_DEFAULT) | theirs.keys()
    differences = {key: (ours.get(key), theirs.get(key)) for key in keys if ours.get(key) != theirs.get(key)}
    assert differences == (WHERE_THE_SCRIPT_LOSES_SOMETHING | HARMLESS_DIFFERENCES).get(name, {})

    stored = {key: torch.full(shape, torch.nan) for key, shape in model.shapes.items()}
    for source, placement in model.placements.items():
        for piece, values in zip(placement.pieces, split_into_pieces(tensors[source], placement), strict=True):
            rows_of(stored, piece, placement.width).copy_(values.flatten())
    if name == "gemma3":  # The script trims the embedding to about the tokenizer's size.
        stored["token_embd.weight"] = stored["token_embd.weight"][: len(expected["token_embd.weight"])]
    if name != "llama-longrope":  # The script leaves out its factors.
        stored |= {key: torch.tensor(values) for key, values in model.constants.items()}
    assert stored.keys() == expected.keys()
    for key, tensor in stored.items():
        torch.testing.assert_close(tensor, expected[key], rtol=1e-6 if key in CONSTANTS else 0, atol=0, msg=key)


@pytest.mark.parametrize("file", [*SCRIPT_CASES, *(f"{name}-joined" for name in SCRIPT_OPTIONS)])
def test_verify_finds_only_what_the_script_loses(file, folder_of, script_folder):
    name = file.removesuffix("-joined")
    report = qconvert.verify(script_folder / f"{file}.gguf", folder_of(name))
    has_tokenizer = "/" in CASES[name].tokenizer
    problems = [problem for problem in report.problems if has_tokenizer or "kind of tokenizer" not in problem.message]
    assert {problem.kind for problem in problems} == ({"config"} if name in WHERE_THE_SCRIPT_LOSES_SOMETHING else set())


@pytest.mark.parametrize("file", [*SCRIPT_CASES, *(f"{name}-joined" for name in SCRIPT_OPTIONS)])
def test_the_scripts_file_restores_the_model(file, folder_of, script_folder, tmp_path):
    name = file.removesuffix("-joined")
    metadata, stored = read_floats(script_folder / f"{file}.gguf")
    if name in WHERE_THE_SCRIPT_LOSES_SOMETHING:
        ours = describe(gguf_models.read(folder_of(name))[1], folder_of(name))
        metadata |= ours.metadata
        stored |= {key: torch.tensor(values) for key, values in ours.constants.items()}
        metadata.pop("qwen3.rope.scaling.yarn_attn_factor", None)
    constants = {key: stored[key].tolist() for key in CONSTANTS if key in stored}
    shapes = {key: tuple(tensor.shape) for key, tensor in stored.items()}
    restored = restore(metadata, shapes, constants)
    assert not restored.notes

    tensors = {
        key: join_pieces([rows_of(stored, piece, place.width) for piece in place.pieces], place, restored.shapes[key])
        for key, place in restored.placements.items()
    }
    originals = {plain_name(key): tensor for key, tensor in gguf_models.read(folder_of(name))[0].items()}
    for key, tensor in tensors.items():
        if plain_name(key) in originals or ".experts." not in key:  # The logits cover experts that were fused.
            rows = len(tensor) if name == "gemma3" and "embed_tokens" in key else None
            torch.testing.assert_close(tensor, originals[plain_name(key)][:rows], rtol=0, atol=2e-7, msg=key)
    found = outputs(build_from(tensors, restored.config, tmp_path / "restored"), TOKENS)
    assert error(found, outputs(gguf_models.build(name), TOKENS)[:, : found.shape[1]]) < 2e-5

    again = describe(model_info(restored.shapes, restored.config), None)
    assert (again.shapes | {key: shapes[key] for key in again.constants} == shapes) == (file == name)


@pytest.mark.parametrize("model_type", BY_MODEL_TYPE)
def test_defaults_are_those_of_transformers(model_type):
    row = BY_MODEL_TYPE[model_type]
    # DeepSeek-V2 has no default for one setting, and llama.cpp cannot run one of Qwen3-MoE's.
    given = {"vocab_size": 100, "num_experts_per_tok": 2} if model_type == "deepseek_v2" else {"vocab_size": 100}
    given |= {"norm_topk_prob": True} if model_type == "qwen3_moe" else {}
    sparse, full = row(given, {}), row(transformers.AutoConfig.for_model(model_type, **given).to_dict(), {})
    assert sparse.metadata() == full.metadata()
    assert sparse.notes == full.notes
    if model_type not in ("bert", "qwen3_vl_moe_text"):  # One has no head, and the other's wrapper decides.
        assert sparse.config.get("tie_word_embeddings", False) == full.config.get("tie_word_embeddings", False)
