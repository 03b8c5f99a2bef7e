"""A 3-D stack of experts in a serving layout is stored as one layer for each expert."""

import json

import pytest
import torch
from safetensors.torch import load_file

import qconvert
from tests.support.checkpoints import llama_config, relative_error, write_folder
from tests.support.families import logits, save_family

CT = "compressed-tensors"
EXPERTS = "model.layers.0.mlp.experts"
CASES = [
    (CT, {"scheme": "int4-sym"}),
    (CT, {"scheme": "int4"}),
    (CT, {"scheme": "int8-row", "activations": "int8"}),
    (CT, {"scheme": "fp8"}),
    (CT, {"scheme": "fp8-block"}),
    (CT, {"scheme": "mxfp4"}),
    ("awq", {}),
    ("gptq", {}),
]


def stacks():
    generator = torch.Generator().manual_seed(0)
    shapes = {"gate_up_proj": (3, 256, 384), "down_proj": (3, 384, 128)}
    return {f"{EXPERTS}.{name}": torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def convert(tmp_path, name, tensors, layout, **options):
    source = write_folder(tmp_path / name, tensors, llama_config() | {"model_type": "qwen3_moe"})
    return qconvert.quantize(source, f"{name}-out", runtime="vllm", layout=layout, balance=False, **options).path


def same_bytes(first, second):
    first, second = (load_file(path / "model.safetensors") for path in (first, second))
    assert first.keys() == second.keys()
    return all(torch.equal(first[name].view(torch.uint8), second[name].view(torch.uint8)) for name in first)


@pytest.mark.parametrize(("layout", "options"), CASES)
def test_a_stack_gives_the_same_tensors_as_separate_experts(tmp_path, layout, options):
    separate = {}
    for expert, (gate_up, down) in enumerate(zip(*stacks().values(), strict=True)):
        layers = zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True)
        separate |= {f"{EXPERTS}.{expert}.{name}.weight": weight.clone() for name, weight in layers}
    transposed = {name: stack.mT.contiguous() for name, stack in stacks().items()}

    expected = convert(tmp_path, "separate", separate, layout, **options)
    for name, tensors in (("stacked", stacks()), ("transposed", transposed)):
        output = convert(tmp_path, name, tensors, layout, **options)
        assert same_bytes(output, expected)
        assert qconvert.verify(output, tmp_path / name).ok
        assert all(
            relative_error(found, tensors[key]) < 0.13 for key, found in qconvert.load_state_dict(output).items()
        )


@pytest.mark.parametrize(("layout", "scheme"), [(CT, "int4"), (CT, "nvfp4"), ("awq", None), ("gptq", None)])
def test_chunks_of_whole_experts_give_the_same_bytes(tmp_path, layout, scheme):
    whole = convert(tmp_path, "whole", stacks(), layout, scheme=scheme)
    assert same_bytes(convert(tmp_path, "chunked", stacks(), layout, scheme=scheme, max_memory="4MB"), whole)


def test_every_expert_gets_a_copy_of_a_per_tensor_scale(tmp_path):
    stored = load_file(convert(tmp_path, "model", stacks(), CT, scheme="nvfp4") / "model.safetensors")
    scales = [stored[f"{EXPERTS}.{n}.{layer}_proj.weight_global_scale"] for n in range(3) for layer in ("gate", "up")]
    assert len({scale.item() for scale in scales}) == 1


def test_only_files_with_split_experts_need_format_2(tmp_path, source_folder):
    def version(path):
        return json.loads((path / "qconvert.json").read_text())["format_version"]

    assert version(convert(tmp_path, "stacked", stacks(), CT)) == 2
    assert version(qconvert.quantize(source_folder, runtime="vllm").path) == 1


def test_split_experts_repack_without_loss(tmp_path):
    output = convert(tmp_path, "model", stacks(), CT)
    for layout in ("native", "gptq"):
        repacked = qconvert.quantize(output, layout, layout=layout)
        assert len(repacked.quantized) == 2 and repacked.error.relative < 1e-6


def test_split_experts_are_calibrated_and_loaded(tmp_path):
    source = save_family("qwen3_5_moe", tmp_path / "model")
    batches = [{"input_ids": torch.randint(3, 300, (2, 32), generator=torch.Generator().manual_seed(0))}]
    report = qconvert.quantize(source, runtime="vllm", method="gptq", calibration=batches)
    assert all(tensor.output_error for tensor in report.quantized if tensor.role == "expert")
    assert qconvert.verify(report.path, source).ok
    loaded = qconvert.from_pretrained(report.path, dtype=torch.float32)
    assert relative_error(logits("qwen3_5_moe", loaded), logits("qwen3_5_moe", source)) < 0.5
