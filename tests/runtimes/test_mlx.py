"""The mlx layout against real mlx and mlx-lm, on the CPU."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.checkpoint.source import open_checkpoint
from qconvert.models import mlx
from qconvert.models.mlx_config import config_for_mlx
from qconvert.models.roles import ModelInfo
from tests.support.families import FAMILIES, TOKENS, save_family

pytestmark = pytest.mark.xdist_group("mlx")

_ROPE = {"rope_type": "default", "rope_theta": 50.0}
"""No default of mlx-lm is near this base, so the logits show whether it reads the config."""
_SMALL = {
    "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 320, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "rope_parameters": _ROPE,
}  # fmt: skip
_SLIDING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_YARN = _ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_OWN_SETTINGS = {
    "llama": {"rope_parameters": _LLAMA3, "tie_word_embeddings": True},
    "gpt2": {"n_positions": 64, "rope_parameters": None, "num_key_value_heads": None},
    "gemma3_text": _SLIDING | {
        "rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE | {"rope_theta": 9.0}},
    },
    "gemma4_text": _SLIDING | {
        "rope_parameters": None, "vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 64,
    },
    "cohere2": _SLIDING,
    "olmo3": _SLIDING | {"rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}},
    "ministral3": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1}, "max_position_embeddings": 64},
    "qwen2_moe": _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "deepseek_v2": _EXPERTS | {
        "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "kv_lora_rank": 64, "q_lora_rank": 64,
        "num_key_value_heads": 4, "rope_parameters": _YARN, "max_position_embeddings": 64,
    },
}  # fmt: skip
_IN_FAMILIES = {getattr(transformers, family.model_class).config_class.model_type for family in FAMILIES.values()}
MODELS = [*FAMILIES, *(kind for kind in mlx.FAMILIES if kind not in _IN_FAMILIES or kind == "llama")]
"""Every family of the table: the shared tiny model if there is one, and otherwise one that is built here."""
SCHEMES = [
    *(f"int{bits}:{size}" for bits in (2, 3, 4, 5, 6, 8) for size in (32, 64, 128)), "mxfp4", "mxfp8", "nvfp4"
]  # fmt: skip


@pytest.fixture(scope="module")
def original(source, tmp_path_factory):
    def folder_of(name):
        if name == "llama4":  # mlx-lm has the published models' pattern of layers built in
            return save_family(name, tmp_path_factory.mktemp(name), num_hidden_layers=4, no_rope_layers=[1, 1, 1, 0])
        if name in FAMILIES:
            return source(name)
        settings = {key: value for key, value in (_SMALL | _OWN_SETTINGS.get(name, {})).items() if value is not None}
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(name, **copy.deepcopy(settings))
        )
        for parameter in model.requires_grad_(False).parameters():
            if parameter.dim() == 1:
                parameter += 0.1 * torch.randn_like(parameter)
            else:
                parameter.normal_(std=0.08).mul_((0.4 * torch.randn(parameter.shape[-1])).exp())
        model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp(name))
        return folder

    return folder_of


def torch_logits(folder, source, scratch):
    """Of transformers' model of `source`, with the weights that qconvert decodes from `folder`."""
    weights, decoded = load_file(source / "model.safetensors"), qconvert.load_state_dict(folder, dtype=torch.float32)
    assert decoded.keys() <= weights.keys()
    (scratch := scratch / "decoded").mkdir()
    shutil.copy(source / "config.json", scratch)
    save_file(weights | decoded, scratch / "model.safetensors")
    model_class = getattr(transformers, json.loads((source / "config.json").read_text())["architectures"][0])
    model = model_class.from_pretrained(scratch, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(input_ids=TOKENS[:1], use_cache=False).logits


def assert_same_logits(runtime, folder, source, scratch):
    runtime("mlx").call("logits", folder=folder, tokens=TOKENS[:1].tolist(), output=scratch / "logits.safetensors")
    found, expected = load_file(scratch / "logits.safetensors")["logits"], torch_logits(folder, source, scratch)
    assert (found - expected).norm() / expected.norm() < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_mode_decodes_as_in_mlx(runtime, tmp_path, dtype):
    torch.manual_seed(0)
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text("{}")
    weights = {f"layers.{index}.weight": (0.1 * torch.randn(24, 256)).to(dtype) for index in range(len(SCHEMES))}
    save_file(weights, source / "model.safetensors")
    out = qconvert.quantize(source, tmp_path / "out", layout="mlx", set=dict(zip(weights, SCHEMES, strict=True))).path
    config, decoded = (
        json.loads((out / "config.json").read_text())["quantization"],
        qconvert.load_state_dict(out, dtype=torch.float32),
    )
    for name in weights:
        module, file = name.removesuffix(".weight"), tmp_path / f"{name}.safetensors"
        settings = {key: config.get(module, config)[key] for key in ("mode", "bits", "group_size")}
        runtime("mlx").call("dequantize", weights=out / "model.safetensors", module=module, output=file, **settings)
        # A fused multiply-add may round the product of a code and a float32 scale differently.
        torch.testing.assert_close(
            load_file(file)["matrix"], decoded[name], rtol=0, atol=1e-7 * (dtype == torch.float32)
        )


@pytest.mark.parametrize("name", MODELS)
def test_mlx_lm_gives_the_logits_of_the_decoded_weights(runtime, original, tmp_path, name):
    """With mixed widths, and with balance folded into the norms wherever the family allows it."""
    source = original(name)
    mixed = (
        {"*c_proj": "int6:32"} if name == "gpt2" else {"*.o_proj": "int6:32"} if name != "phi" else {"*.dense": "int3"}
    )
    report = qconvert.quantize(source, tmp_path / "out", runtime="mlx", set=mixed)
    assert_same_logits(runtime, report.path, source, tmp_path)
    before, after = (transformers.AutoConfig.from_pretrained(f).get_text_config() for f in (source, report.path))
    assert getattr(before, "rope_parameters", {}).items() <= getattr(after, "rope_parameters", {}).items()


def test_a_budgets_mix_runs(runtime, original, tmp_path):
    source = original("qwen2_moe")
    report = qconvert.quantize(source, tmp_path / "out", runtime="mlx", target_bits=4.8, method="rtn")
    assert len({tensor.scheme for tensor in report.quantized}) > 2
    assert_same_logits(runtime, report.path, source, tmp_path)


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp8", "nvfp4"])
def test_float_modes_run_with_experts_and_affine_routers(runtime, original, tmp_path, scheme):
    source = original("qwen2_moe")
    report = qconvert.quantize(source, tmp_path / "out", runtime="mlx", scheme=scheme, set={"*.mlp.gate": "int8"})
    assert_same_logits(runtime, report.path, source, tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"quant_predicate": "mixed_3_6", "q_group_size": 64}),
        ("gpt2", {"q_mode": "mxfp8"}),
        ("gemma3", {"q_mode": "nvfp4"}),
        ("mixtral", {"q_bits": 5, "q_group_size": 32}),
        ("qwen3_moe", {"q_mode": "mxfp4"}),
        *((name, {}) for name in ("qwen3_5_moe", "qwen3_vl_moe", "gemma4_moe", "deepseek_v3", "nemotron_h")),
    ],
)  # fmt: skip
def test_reads_what_mlx_lm_converted(runtime, original, tmp_path, name, options):
    source, theirs = original(name), tmp_path / "theirs"
    config = json.loads((source / "config.json").read_text())
    readable = shutil.copytree(source, tmp_path / "readable")
    (readable / "config.json").write_text(
        json.dumps(config_for_mlx(ModelInfo(open_checkpoint(source).tensors, config)))
    )
    if name == "gpt2":  # mlx-lm knows only the names of the published checkpoint
        tensors = {key.removeprefix("transformer."): t for key, t in load_file(source / "model.safetensors").items()}
        save_file(tensors, readable / "model.safetensors")
    runtime("mlx").call("convert", source=readable, output=theirs, **options)
    report = qconvert.verify(theirs, source)
    assert (report.layout, report.problems) == ("mlx", [])
    assert_same_logits(runtime, theirs, source, tmp_path)

    tensors = load_file(theirs / "model.safetensors")
    damaged = max(
        (key for key in tensors if tensors[key].dtype == torch.uint32), key=lambda key: (tensors[key].dim(), key)
    )
    tensors[damaged] = tensors[damaged].view(torch.int32).roll(1, 0).view(torch.uint32)  # moves experts, or else rows
    save_file(tensors, theirs / "model.safetensors", {"format": "mlx"})
    assert {problem.kind for problem in qconvert.verify(theirs, source).problems} == {"error"}


@pytest.mark.hub
def test_smollm2_answers_and_stops(runtime, tmp_path):
    out = qconvert.quantize("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out", runtime="mlx").path
    turns = [
        ("system", "Be brief."),
        ("user", "Capital of Italy?"),
        ("assistant", "Rome."),
        ("user", "Capital of France?"),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    answer, reason = runtime("mlx").call("chat", folder=out, messages=messages, max_tokens=10)
    assert ("Paris" in answer, reason) == (True, "stop"), answer
    assert (out / "model.safetensors").stat().st_size <= 1.01 * 75_789_919  # the size of mlx-lm's file
