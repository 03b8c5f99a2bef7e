"""Write the golden files of each format version: python -m tests.support.make_golden

Files that exist are left as they are. Once released they never change, since they stand for what users have stored.
"""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import qconvert
from qconvert.schemes.presets import PRESETS
from qconvert.training import tune
from tests.support.checkpoints import llama_config, llama_tensors, write_folder

FORMATS = Path(__file__).parents[2] / "formats"

SCHEMES = [*PRESETS, "fp6-e3m2", "fp5-e2m3", "int3:5x7", "int4:column", "mine"]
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


def main():
    cases = [("v1", *case) for case in version_1_cases()] + [("v2", *case) for case in version_2_cases()]
    for version, name, tensors, config, recipe in cases:
        case = FORMATS / version / name
        if case.exists():
            continue
        case.mkdir(parents=True)
        suffix = "" if config else ".safetensors"
        source, output = case / f"source{suffix}", case / f"converted{suffix}"
        if config:
            write_folder(source, tensors, config, shards=2)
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
