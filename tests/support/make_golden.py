"""Write the golden files of each format version: python -m tests.support.make_golden

Files that exist are left as they are. Once released they never change, since they stand for what users have stored.
"""

import copy
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import qconvert
from qconvert.schemes.gguf import GGUF_TYPES
from qconvert.training import tune
from tests.support.checkpoints import llama_config, llama_tensors, write_folder
from tests.support.gguf_models import config_of
from tests.support.tokenizers import save_tokenizer
from tests.support.weights import SCALAR_PRESETS

FORMATS = Path(__file__).parents[2] / "formats"

_VOCABULARY = 264
"""The bytes and a few special tokens. A GGUF file includes its tokenizer."""
SCHEMES = [*SCALAR_PRESETS, "fp6-e3m2", "fp5-e2m3", "int3:5x7", "int4:column", "mine"]
EVERY_SCHEME = "\n".join(
    [
        "balance = false",
        "[tables.mine]",
        "values = [0, 1, -1, 0.25, -0.25, 0.6, -0.6]",
        "block = 16",
        'scale = "F16"',
        *(f'[[override]]\nmatch = "layers.{i}"\nscheme = "{scheme}"' for i, scheme in enumerate(SCHEMES)),
    ]
)
EVERY_PASS = """
[[override]]
match = "h.0.mlp"
scheme = "int4"
rank = 3
hadamard = true
[[override]]
match = "h.1"
scheme = "nf4:8"
[[override]]
match = "conv"
method = "rtn"
rounding = "stochastic"
scheme = "int8-row"
"""


def version_1_cases():
    """For each name: the source's tensors, its config if it is a folder, and the recipe."""
    torch.manual_seed(0)
    yield (
        "schemes",
        {f"layers.{i}.weight": torch.randn(9, 75).bfloat16() for i in range(len(SCHEMES))},
        None,
        EVERY_SCHEME,
    )
    tensors = {
        "h.0.mlp.c_proj.weight": (torch.randn(139, 12) * torch.rand(139, 1)).half(),
        "h.0.mlp.c_proj.bias": torch.randn(12).half(),
        "h.1.experts.up_proj": torch.randn(2, 5, 32),
        "h.1.experts.down_proj": torch.randn(2, 18, 32),
        "zeros.weight": torch.zeros(8, 16),
        "narrow": torch.randn(4).to(torch.float8_e4m3fn),
        "conv.weight": torch.randn(8, 5, 3, 3).double(),
        "steps": torch.tensor(7),
    }
    yield "passes", tensors, {"model_type": "gpt2", "hidden_size": 32}, EVERY_PASS
    config = llama_config(layers=1, hidden=32, inner=64, vocab=16) | {"model_type": "gemma"}
    yield "awq", llama_tensors(config), config, 'layout = "awq"\ngroup_size = 32'

    def layers(shape, *settings):
        """A matrix for each override."""
        names = [f"model.layers.{i}.fc" for i in range(len(settings))]
        overrides = (f'[[override]]\nmatch = "{name}"\n{own}\n' for name, own in zip(names, settings, strict=True))
        return {f"{name}.weight": torch.randn(shape).bfloat16() for name in names}, "".join(overrides)

    def schemes(*names):
        return (f'scheme = "{name}"' for name in names)

    for name, layout, (tensors, overrides) in [
        ("activations", "native", layers((8, 32), 'activations = "int8"\nhadamard = true', 'activations = "fp8"')),
        ("bnb", "bnb", layers((72, 128), *schemes("nf4:32", "fp4-f32"))),
        ("bnb-int8", "bnb", layers((8, 32), *schemes("int8-row", "int8-global"))),
        ("awq-v2", "awq-v2", layers((8, 256), "")),
        ("gptq", "gptq", layers((32, 64), *schemes("int3:32"))),
        ("comfyui", "comfyui", layers((48, 32), *schemes("fp8", "fp8-e5m2", "int8-row", "nvfp4"))),
    ]:
        yield name, tensors, None, f'layout = "{layout}"\n{overrides}'
    kinds = schemes("int3", "int8-row", "fp8:tensor", "fp8-block", "nvfp4", "mxfp4")
    tensors, overrides = layers((9, 128), *kinds, 'activations = "int8"', "rank = 2")
    yield "compressed-tensors", tensors, {"model_type": "any"}, f'layout = "compressed-tensors"\n{overrides}'
    config = llama_config(layers=1, hidden=32, inner=64, vocab=16)
    yield "calibrated", llama_tensors(config), config, 'method = "gptq"\n[calibration]\nwindows = 8\nlength = 32'
    config |= {"architectures": ["LlamaForCausalLM"]}
    yield "tuned", llama_tensors(config), config, 'scheme = "int3"\nrank = 2'


def version_2_cases():
    torch.manual_seed(0)
    experts = "model.layers.0.mlp.experts"
    for name, model_type, transposed, recipe in [
        ("experts-compressed-tensors", "qwen3_moe", True, 'layout = "compressed-tensors"\ngroup_size = 32'),
        ("experts-nvfp4", "qwen3_moe", False, 'layout = "compressed-tensors"\nscheme = "nvfp4"'),
        ("experts-awq", "qwen3_moe", False, 'layout = "awq"\ngroup_size = 32'),
        ("experts-gpt-oss", "gpt_oss", True, 'layout = "compressed-tensors"\ngroup_size = 32'),
    ]:
        config = llama_config(layers=1, hidden=32, inner=32, vocab=16) | {"model_type": model_type}
        tensors = {key: tensor for key, tensor in llama_tensors(config).items() if ".mlp." not in key}
        tensors["model.layers.0.mlp.gate.weight"] = torch.randn(2, 32).bfloat16()
        for stack, rows in (("gate_up_proj", 64), ("down_proj", 32)):
            weights = (torch.randn(2, rows, 32) * torch.rand(32).add(0.5)).bfloat16()
            tensors[f"{experts}.{stack}"] = weights.mT.contiguous() if transposed else weights
        yield name, tensors, config, f'runtime = "vllm"\n{recipe}'


def _overrides(schemes):
    return "".join(f'\n[[override]]\nmatch = "{match}"\nscheme = "{scheme}"' for match, scheme in schemes.items())


def _one_layer(name, **settings):
    """The tensors and the config of one of the GGUF tests' models, made as small as blocks of 32 allow."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vocab_size": _VOCABULARY}
    config = config_of(name) | sizes | {"tie_word_embeddings": True} | settings
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    return {key: (0.1 * torch.randn(shape) + (len(shape) == 1)).bfloat16() for key, shape in shapes.items()}, config


def version_3_cases():
    torch.manual_seed(0)
    config = llama_config(layers=1, hidden=32, inner=32, vocab=16)
    recipe = 'runtime = "vllm"\nscheme = "int8-row"\nembeddings = "int8-row"'
    yield "embeddings", llama_tensors(config), config, recipe

    config = config | {"model_type": "qwen3_moe", "tie_word_embeddings": True}
    tensors = {key: tensor for key, tensor in llama_tensors(config).items() if ".mlp." not in key}
    for module in ("gate", *(f"experts.{number}.{kind}_proj" for number in (0, 1) for kind in ("gate", "up", "down"))):
        tensors[f"model.layers.0.mlp.{module}.weight"] = torch.randn(2 if module == "gate" else 32, 32).bfloat16()
    schemes = {
        "*.q_proj": "int3",
        "*.k_proj": "mxfp4",
        "*.v_proj": "mxfp8",
        "*.o_proj": "nvfp4:16",
        "*.down_proj": "int5",
    }
    yield "mlx", tensors, config, f'runtime = "mlx"\ngroup_size = 32{_overrides(schemes)}'
    small = _one_layer("gpt_oss", vocab_size=16, head_dim=8, num_local_experts=2)
    yield "mlx-fused-experts", *small, 'runtime = "mlx"\ngroup_size = 32'

    schemes = {f"double_blocks.{number}.img_mlp.0.weight": name for number, name in enumerate(GGUF_TYPES)}
    tensors = {name: torch.randn(5, 256).bfloat16() for name in schemes}
    tensors["double_blocks.0.img_attn.norm.key_norm.scale"] = torch.randn(8).bfloat16()
    yield "gguf-types", tensors, None, f'layout = "gguf"{_overrides(schemes)}'
    recipe = 'layout = "gguf"\nscheme = "Q4_0"'
    yield "gguf-llama", *_one_layer("llama3", head_dim=8), recipe
    heads = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_value_heads": 4}
    yield "gguf-linear-attention", *_one_layer("qwen3_5-text", layer_types=["linear_attention"], **heads), recipe
    heads = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 8}
    experts = {"first_k_dense_replace": 0, "n_routed_experts": 2, "moe_intermediate_size": 32, "n_group": 1}
    yield (
        "gguf-latent-attention",
        *_one_layer("deepseek_v3", **heads, **experts, topk_group=1, num_experts_per_tok=1),
        recipe,
    )


def version_4_cases():
    torch.manual_seed(0)
    shapes = {"trellis2": (64, 48), "trellis3": (70, 37), "trellis4": (9, 130)}
    tensors = {f"layers.{i}.weight": torch.randn(shape) for i, shape in enumerate(shapes.values())}
    tensors["layers.1.weight"] *= torch.logspace(-2, 0, 37) ** 2  # for small and large gains
    schemes = _overrides(dict(zip(tensors, shapes, strict=True)))
    plain = '\n[[override]]\nmatch = "layers.1"\nbalance = false\nhadamard = false'
    yield (
        "trellis",
        {n: t.bfloat16() for n, t in tensors.items()},
        None,
        f'{schemes}{plain}\n[[override]]\nmatch = "layers.2"\nrank = 2',
    )


def main():
    versions = {"v1": version_1_cases, "v2": version_2_cases, "v3": version_3_cases, "v4": version_4_cases}
    cases = [(version, *case) for version, cases in versions.items() for case in cases()]
    for version, name, tensors, config, recipe in cases:
        case = FORMATS / version / name
        if case.exists():
            continue
        case.mkdir(parents=True)
        suffix, is_gguf = "" if config else ".safetensors", name.startswith("gguf")
        source, output = case / f"source{suffix}", case / f"converted{'.gguf' if is_gguf else suffix}"
        if config:
            write_folder(source, tensors, config, shards=2)
            if is_gguf:
                save_tokenizer(source, vocab_size=_VOCABULARY)
        else:
            save_file(tensors, source, {"note": "é"})
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch) / "recipe.toml").write_text(recipe)
            if name == "tuned":
                rough = qconvert.quantize(source, Path(scratch) / "rough", recipe=file, device="cpu").path
                tune(rough, source, output, calibration_windows=32, calibration_length=32, steps=8, device="cpu")
            else:
                qconvert.quantize(source, output, recipe=file, device="cpu")
        save_file(qconvert.load_state_dict(output, dtype=torch.float32), case / "decoded.safetensors")


if __name__ == "__main__":
    main()
