"""Converts diffusion checkpoints with real names and small shapes, and reads them back with the `gguf` package."""

import gguf
import pytest
import torch
from safetensors.torch import save_file

import qconvert
from qconvert.containers.gguf import GgufSpec, build_gguf_header
from tests.models.test_gguf_diffusion import MODELS, shapes_of

PREFIX = "model.diffusion_model."
MAX_ERRORS = {"F32": 0, "F16": 1e-5, "Q8_0": 0.01, "Q6_K": 0.025, "Q5_K": 0.05, "Q5_0": 0.05, "Q4_K": 0.09}


def save_checkpoint(architecture, prefix):
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(s, generator=generator).bfloat16() for name, s in shapes_of(architecture).items()}
    vae = {"first_stage_model.decoder.conv_in.weight": torch.ones(8, 256)} if prefix else {}
    save_file({prefix + name: weight for name, weight in weights.items()} | vae, "model.safetensors")
    return {name: weight.float() for name, weight in weights.items()}


def read_as_comfyui_does(file):
    reader, tensors = gguf.GGUFReader(file), {}
    for tensor in reader.tensors:
        original = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        assert original is None or [type.name for type in original.types] == ["ARRAY", "INT32"]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        shape = original.contents() if original else tensor.shape.tolist()[::-1]
        tensors[tensor.name] = tensor.tensor_type.name, values.reshape(shape)
    return reader.get_field("general.architecture").contents(), tensors


@pytest.mark.parametrize(("architecture", "prefix"), [("flux", ""), ("sd1", PREFIX), ("wan", "")])
def test_a_checkpoint_keeps_its_names_shapes_and_values(architecture, prefix):
    weights = save_checkpoint(architecture, prefix)
    qconvert.quantize("model.safetensors", output="model.gguf")
    stored_architecture, tensors = read_as_comfyui_does("model.gguf")
    assert stored_architecture == architecture
    assert {name: (values.shape, type) for name, (type, values) in tensors.items()} == MODELS[architecture]

    ours = qconvert.load_state_dict("model.gguf", dtype=torch.float32)
    for name, (type, values) in tensors.items():
        assert (values - weights[name]).norm() <= MAX_ERRORS[type] * weights[name].norm(), name
        torch.testing.assert_close(ours[prefix + name].float(), values)
    assert qconvert.verify("model.gguf", "model.safetensors").ok


def test_a_file_with_reshaped_weights_from_another_tool_is_read_and_verified(tmp_path):
    weights, metadata, arrays = save_checkpoint("sd1", ""), {"general.architecture": "sd1"}, {}
    for name, weight in weights.items():  # as ComfyUI-GGUF's converter does, whatever the rows' length
        metadata[f"comfy.gguf.orig_shape.{name}"] = list(weight.shape)
        arrays[name] = gguf.quantize(weight.reshape(-1, 256).numpy(), gguf.GGMLQuantizationType.Q8_0)
    specs = [GgufSpec(name, "Q8_0", (len(array), 256)) for name, array in arrays.items()]
    header, _, _ = build_gguf_header(file := tmp_path / "other.gguf", specs, metadata)
    file.write_bytes(header + b"".join(array.tobytes() + bytes(-array.nbytes % 32) for array in arrays.values()))

    expected = {name: values for name, (_, values) in read_as_comfyui_does(file)[1].items()}
    torch.testing.assert_close(dict(qconvert.load_state_dict(file, dtype=torch.float32)), expected)
    assert qconvert.verify(file, "model.safetensors").ok
