"""Writes formats/torch-save-0.1.0. Run it as a script, with version 0.1.0 of qconvert on PYTHONPATH (see its README).

It uses only the public interface, and the tests call the same `outputs` on what they load.
"""

import math
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file, save_model
from torch import nn

import qconvert
from qconvert import training

OPTIMIZERS = {
    "SGD": {"momentum": 0.9},
    "AdEMAMix": {"t_alpha": 8, "t_beta3": 8},
    "Adagrad": {},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Lion": {},
    "RMSprop": {"momentum": 0.9, "centered": True},
}
LINEAR_OPTIONS = {
    "nested_scales": {"scheme": "nf4"},
    "zero_points": {"scheme": "int4"},
    "minifloat": {"scheme": "nvfp4"},
    "power_of_two_scales": {"scheme": "mxfp8"},
    "hadamard_and_rank": {"scheme": "int3", "hadamard": True, "rank": 2, "balance": True},
    "int8_activations": {"scheme": "int8-row", "activations": "int8"},
    "fp8_activations": {"scheme": "fp8", "activations": "fp8"},
}
_TEXT = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}


def values(*shape, seed=0):
    """Numbers in [-1, 1) from integer arithmetic, so they are the same with every version of torch."""
    index = torch.arange(math.prod(shape)) + 1000 * seed
    return ((index * index * 31 + index * 7919) % 1021 / 512 - 1).view(shape)


def _forward(module):
    if isinstance(module, nn.Embedding):
        return module(torch.tensor([[3, 0, 15, 7]]))
    if isinstance(module, nn.Conv1d):
        return module(values(1, 32, 5))
    if isinstance(module, nn.MultiheadAttention):
        return module(*[values(3, 32)] * 3)[0]
    if type(module).__name__.endswith("Experts"):
        return module(values(3, 32), torch.tensor([[0, 1], [2, 0], [1, 2]]), values(3, 2).abs())
    return module(values(3, module.nx if hasattr(module, "nx") else module.in_features))


def _training_step(layer):
    torch.manual_seed(0)  # gradients are rounded stochastically
    x = values(3, 32).requires_grad_()
    y = layer(x)
    gradients = torch.autograd.grad(y, [x, *layer.parameters()], values(*y.shape, seed=1))
    return torch.cat([tensor.detach().flatten() for tensor in (y, *gradients)])


def _optimizer_steps(optimizer):
    parameters = optimizer.param_groups[0]["params"]
    for step in range(3):
        for parameter in parameters:
            parameter.grad = values(*parameter.shape, seed=step)
        optimizer.step()
    optimizer.zero_grad()
    return torch.cat([parameter.detach().flatten() for parameter in parameters])


def outputs(group, objects):
    """Runs the objects of one file: three optimizer steps, a forward and backward pass, or a forward pass."""
    found = {}
    for name, item in objects.items():
        if isinstance(item, torch.optim.Optimizer):
            found[f"{group}.{name}"] = _optimizer_steps(item)
        elif isinstance(item, nn.Module):
            found[f"{group}.{name}"] = _training_step(item) if group.startswith("training") else _forward(item).detach()
    return found


def _convert(source, **options):
    options = {"method": "rtn", "balance": False, "device": "cpu", "overwrite": True, **options}
    return qconvert.quantize(source, Path(source).with_stem("converted"), **options).path


def quantized(model, scratch, **options):
    save_model(model, file := f"{scratch}/original.safetensors")
    return qconvert.load_into(model, _convert(file, **options)).eval()


def plain_model(scratch):
    layers = {name: quantized(nn.Linear(64, 16), scratch, **options) for name, options in LINEAR_OPTIONS.items()}
    others = {
        "embed": nn.Embedding(16, 32),
        "conv": nn.Conv1d(32, 16, 3),
        "attention": nn.MultiheadAttention(32, 2),  # reads its weights directly
    }
    return nn.ModuleDict(
        {**layers, **quantized(nn.ModuleDict(others), scratch, scheme="int4:32", set="embed=int8-row")}
    )


def _training_layers(build):
    layers = nn.ModuleDict({name: build() for name in ("global", "rowwise", "memory-saving", "blockwise")})
    training.use_switchback(layers, set={name: name for name in ("rowwise", "memory-saving")}, skip="blockwise")
    precision = training.Precision(input="int8-row", weight="int4:32", output_gradient="fp8")
    training.use_block_quantized(layers, None, set={"blockwise": precision})
    return layers


def _transformers_model(scratch, kind, config, fused=False, **options):
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **config))
    model.save_pretrained(f"{scratch}/{kind}", **({"save_original_format": False} if fused else {}))
    model = qconvert.from_pretrained(_convert(f"{scratch}/{kind}", scheme="int4:32", **options))
    model.config.name_or_path = kind  # experts hold the config, which would store the temporary folder's path
    return model


def _transformers_objects(scratch):
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2}
    stacked = _transformers_model(scratch, "mixtral", _TEXT | experts, set={"*experts.1.w2*": "int8-row"})
    fused = _transformers_model(scratch, "qwen3_moe", _TEXT | experts | {"moe_intermediate_size": 32}, fused=True)
    gpt2 = _transformers_model(scratch, "gpt2", {"vocab_size": 32, "n_embd": 32, "n_layer": 1, "n_head": 2})
    return {
        "stacked_experts": stacked.model.layers[0].mlp.experts,
        "fused_experts": fused.model.layers[0].mlp.experts,
        "linear": fused.model.layers[0].self_attn.q_proj,
        "conv1d": gpt2.transformer.h[0].attn.c_proj,
        "quantizer": gpt2.hf_quantizer,
        "config": gpt2.config.quantization_config,
    }


def _diffusers_objects(scratch):
    import diffusers

    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, axes_dims_rope=(4, 6, 6), **sizes)
    model.save_pretrained(f"{scratch}/flux")
    model = qconvert.from_pretrained(_convert(f"{scratch}/flux", scheme="int4:32"))
    return {
        "linear": model.transformer_blocks[0].attn.to_q,
        "quantizer": model.hf_quantizer,
        "config": model.config.quantization_config,
    }


def _conv1d_layers():
    from transformers.pytorch_utils import Conv1D

    # The converter knows a Conv1D's weight by GPT-2's names.
    model = nn.ModuleDict({"attn": nn.ModuleDict({"c_attn": Conv1D(96, 32), "c_proj": Conv1D(32, 32)})})
    training.use_switchback(model, "rowwise", skip="*c_attn")
    training.use_block_quantized(model, training.Precision(weight="int4:32"), skip="*c_proj")
    return model["attn"]


def main(folder):
    assert not Path(qconvert.__file__).is_relative_to(Path(__file__).resolve().parents[2]), "Use the released version."
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        files = {
            "plain": plain_model(scratch),
            "transformers": _transformers_objects(scratch),
            "diffusers": _diffusers_objects(scratch),
            "training_linear": _training_layers(lambda: nn.Linear(32, 16)),
            "training_conv1d": _conv1d_layers(),
        }
    files["for_evaluation"] = training.for_evaluation(files["training_linear"])
    files["optimizers"] = {
        # The first parameter has two blocks of 8-bit state, and the second has 32-bit state.
        name: getattr(training, name)([nn.Parameter(values(n)) for n in (300, 8)], min_8bit_size=64, **options)
        for name, options in OPTIMIZERS.items()
    }
    outputs("optimizers", files["optimizers"])
    torch.save(files["plain"].state_dict(), folder / "plain_state_dict.pt")
    torch.save({name: o.state_dict() for name, o in files["optimizers"].items()}, folder / "optimizer_state_dicts.pt")
    expected = {}
    for group, objects in files.items():
        torch.save(objects, folder / f"{group}.pt")
        expected |= outputs(group, objects)
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
