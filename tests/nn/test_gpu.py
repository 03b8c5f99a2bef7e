"""Quantized models on a GPU, compared with their dequantized float versions."""

import gc
from pathlib import Path

import pytest
import torch

import qconvert
from tests.support.checkpoints import flip_in_tensor, llama_config, llama_tensors, write_folder
from tests.support.optional import require
from tests.support.tiny_models import (
    TIED,
    TOKENS,
    Mixed,
    assert_near,
    convert,
    float_reference,
    language_model,
    loaded_pair,
    logits,
    mlp,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda", 0)
MODELS = [("llama", TIED), ("mixtral", {}), ("qwen3_moe", {"fused": True})]
LIMIT = 1e-2
"""The tolerance allows for TF32 matmuls. A wrong weight gives errors near 1."""


def devices(model):
    return {tensor.device for tensor in (*model.parameters(), *model.buffers())}


def test_moving_to_the_gpu_and_back():
    model, reference, _ = loaded_pair(Mixed, set={"embed": "int8-row"})
    before, tokens = {name: t.clone() for name, t in model.named_buffers()}, torch.randint(50, (2, 9))
    model.to(GPU, torch.float16)
    assert devices(model) == {GPU} == {model.mix.weight.device}
    assert_near(model(tokens.to(GPU)).float(), reference(tokens), LIMIT)
    torch.testing.assert_close(dict(model.cpu().named_buffers()), before, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"layout": "awq"}], ids=str)
def test_load_into_takes_a_device_or_follows_the_model(options):
    _, reference, path = loaded_pair(mlp, **options)
    with torch.device("meta"):
        empty = mlp()
    x = torch.randn(5, 128)
    for model in (qconvert.load_into(empty, path, device="cuda"), qconvert.load_into(mlp().to(GPU), path)):
        assert devices(model) == {GPU}
        assert_near(model(x.to(GPU)), reference(x), LIMIT)
    flip_in_tensor(path, "0.bias")
    with pytest.raises(qconvert.IntegrityError):
        qconvert.load_into(mlp(), path, device="cuda")


@pytest.mark.parametrize(("kind", "options"), MODELS, ids=str)
def test_device_maps(kind, options):
    path = language_model(kind, **options)
    model = qconvert.from_pretrained(path, device_map="cuda")
    assert devices(model) == {GPU}
    expected = logits(model)
    assert_near(expected, logits(float_reference(path, model)), LIMIT)

    device_map = {"model.embed_tokens": 0, "lm_head": 0, "model.rotary_emb": 0, "model.norm": 0}
    device_map |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    offloaded = qconvert.from_pretrained(path, device_map=device_map, offload_folder="offload")
    for _ in range(2):
        assert_near(logits(offloaded), expected)
        assert all(layer.self_attn.q_proj.weight_codes.is_meta for layer in offloaded.model.layers)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_cuda_graph_replays_with_new_input(dtype):
    dense = loaded_pair(Mixed, set={"embed": "int8-row"})[0].to(GPU, dtype)
    experts = qconvert.from_pretrained(language_model("mixtral"), dtype=dtype, device_map="cuda").model.layers[0].mlp
    for model, draw in (
        (dense, lambda: torch.randint(50, (1, 3), device=GPU)),
        (experts, lambda: torch.randn(1, 1, 64, device=GPU, dtype=dtype)),
    ):
        x, graph = draw(), torch.cuda.CUDAGraph()
        with torch.no_grad():
            model(x)
            with torch.cuda.graph(graph):
                y = model(x)
            for _ in range(3):
                x.copy_(draw())
                graph.replay()
                assert_near(y, model(x), LIMIT)


@pytest.mark.parametrize(("kind", "options"), MODELS[:2], ids=str)
def test_compiled_generate_with_a_static_cache(kind, options):
    transformers = require("transformers")
    torch.compiler.reset()
    model = qconvert.from_pretrained(language_model(kind, **options), device_map="cuda")
    compiled = {"cache_implementation": "static", "compile_config": transformers.CompileConfig(fullgraph=True)}
    answer = model.generate(
        TOKENS[:1].to(GPU), max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True,
        **compiled,
    )  # fmt: skip
    assert hasattr(model, "_compiled_call")
    assert_near(torch.stack(answer.logits, dim=1), logits(model, answer.sequences)[:, -7:-1], LIMIT)


def test_generate_stops_one_token_late_and_returns_the_same_tokens():
    torch.compiler.reset()
    model, lengths = qconvert.from_pretrained(language_model("llama"), device_map="cuda"), []
    options = {"inputs": TOKENS[:1].to(GPU), "max_new_tokens": 12, "do_sample": False, "disable_compile": True}
    options["eos_token_id"] = model.generate(**options)[0, -6].item()
    options["logits_processor"] = [lambda tokens, scores: lengths.append(tokens.shape[1]) or scores]
    found = qconvert.generate(model, **options)
    assert lengths[-1] == found.shape[1]
    assert torch.equal(model.generate(**options), found) and lengths[-1] == found.shape[1] - 1


def test_lora_gradients_under_autocast():
    peft = require("peft")
    base = qconvert.from_pretrained(path := language_model("llama"), device_map="cuda")
    gradients, tokens = [], TOKENS.to(GPU)
    for model in (base, float_reference(path, base).to(GPU)):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert_near(*gradients, 0.1)


def test_loading_peaks_near_the_size_of_the_file():
    transformers = require("transformers")
    config = llama_config(layers=4, hidden=1024, inner=2048) | {"dtype": "bfloat16"}
    path = convert(write_folder(Path("original"), llama_tensors(config), config), balance=False)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(path))
    size = (path / "model.safetensors").stat().st_size
    for load in (
        lambda: qconvert.from_pretrained(path, device_map="cuda"),
        lambda: qconvert.load_into(empty, path, device="cuda"),
    ):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        assert devices(load()) == {GPU}
        assert 0.9 * size < torch.cuda.max_memory_allocated() - before < 1.25 * size
