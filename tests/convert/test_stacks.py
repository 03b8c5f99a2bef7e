"""Small matrices are converted and verified in stacks. That changes no byte, no reported error and no message."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from qconvert.errors import OutOfMemory
from qconvert.execution.device import Device
from qconvert.planning import stacks
from tests.support import gguf_models
from tests.support.checkpoints import contents, flip_in_tensor, write_folder
from tests.support.optional import require

EXPERTS = 3
NAME = "model.layers.{}.mlp.up_proj.weight"


def matrices(rows, columns):
    """Each has a magnitude and column scales of its own, so that any value shared by mistake shows."""
    return {
        NAME.format(layer): (torch.randn(rows, columns) * (0.2 + torch.rand(columns)) * 5**-layer).bfloat16()
        for layer in range(3)
    }


def moe_folder(hidden=128, inner=64):
    def matrix(rows, columns):
        return (torch.randn(rows, columns) * (0.2 + torch.rand(columns)) * torch.rand(()) * 0.1).bfloat16()

    tensors = {
        "model.layers.0.post_attention_layernorm.weight": (0.5 + torch.rand(hidden)).bfloat16(),
        "model.layers.0.mlp.gate.weight": matrix(EXPERTS, hidden),
    }
    for expert in range(EXPERTS):
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        tensors |= {
            f"model.layers.0.mlp.experts.{expert}.{kind}_proj.weight": matrix(*shape) for kind, shape in shapes.items()
        }
    config = {"model_type": "qwen3_moe", "hidden_size": hidden, "num_experts": EXPERTS, "num_attention_heads": 2}
    return write_folder(Path("moe"), tensors, config)


@pytest.fixture
def stack_sizes(monkeypatch):
    """Lets a stack hold a whole model, and records the number of tensors in each that is read from a source."""
    real, sizes = Device.load_stack, []
    monkeypatch.setattr(stacks, "MIN_STACKS", 1)

    def load_stack(device, tensors):
        if not tensors[0].file.name.startswith("out") and "out" not in tensors[0].file.parts:
            sizes.append(len(tensors))
        return real(device, tensors)

    monkeypatch.setattr(Device, "load_stack", load_stack)
    return sizes


@pytest.fixture
def compare(stack_sizes, monkeypatch):
    """Converts and verifies one by one and in stacks, and returns the stacked conversion's report."""

    def run(source, folder, **options):
        stack_sizes.clear()
        Path(folder).mkdir()
        report = qconvert.quantize(source, f"{folder}/out" + ".gguf" * (options.get("layout") == "gguf"), **options)
        converted = list(stack_sizes)
        stack_sizes.clear()
        checked = qconvert.verify(report.path, source)
        assert checked.ok, checked.problems
        errors = [tensor.error for each in (report, checked) for tensor in each.tensors]
        return report, errors, (converted, list(stack_sizes))

    def compare(source, **options):
        with monkeypatch.context() as patch:
            patch.setattr(stacks, "MAX_STACK_WEIGHTS", 0)
            _, expected, alone = run(source, "alone", **options)
        report, errors, together = run(source, "stacked", **options)
        for before, after in zip(alone, together, strict=True):
            assert max(before) == 1 < max(after) and sum(before) == sum(after)  # no stack was retried one by one
        assert contents(Path("stacked")) == contents(Path("alone"))
        assert errors == expected
        return report

    return compare


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((9, 70), {}),
        ((67, 336), {}),
        ((9, 70), {"hadamard": True}),
        ((10, 70), {"scheme": "int3:5x7", "balance": True}),
        ((9, 200), {"scheme": "int8-row"}),
        ((9, 70), {"scheme": "int8-global", "balance": True}),
        ((9, 70), {"scheme": "int4:column", "method": "rtn"}),
        ((9, 64), {"scheme": "nvfp4"}),
        ((9, 64), {"scheme": "mxfp4", "method": "rtn"}),
        ((32, 64), {"layout": "compressed-tensors", "scheme": "int4:32"}),
        ((64, 128), {"layout": "awq-v2"}),
        ((128, 128), {"layout": "bnb"}),
        ((16, 64), {"layout": "bnb", "scheme": "int8-global"}),
        ((128, 64), {"layout": "comfyui", "set": "*=nvfp4"}),
        ((128, 64), {"layout": "comfyui", "scheme": "fp8:tensor"}),
    ],
    ids=str,
)
def test_schemes(shape, options, compare):
    save_file(matrices(*shape), "m.safetensors")
    compare("m.safetensors", **options)


@pytest.mark.parametrize(
    ("layout", "scheme"),
    [
        *(("compressed-tensors", name) for name in ("int4-sym:32", "nvfp4", "fp8:tensor")),
        ("awq", "int4:64"),
        ("gptq", "int4-sym:64"),
    ],
)
def test_layouts_that_fold_scales_and_share_them(layout, scheme, compare):
    compare(moe_folder(), layout=layout, scheme=scheme, balance=True)
    assert '"columns"' in Path("stacked/out/qconvert.json").read_text()


@pytest.mark.parametrize(("layout", "scheme"), [("gguf", "Q4_K_M"), ("mlx", None), ("mlx", "nvfp4")])
def test_layouts_that_store_a_layers_experts_in_one_tensor(layout, scheme, compare):
    require("transformers")
    compare(gguf_models.save("qwen3_moe", Path("moe")), layout=layout, scheme=scheme)


def test_transposed_and_quantized_sources(compare):
    tensors = {f"h.{layer}.mlp.c_fc.weight": torch.randn(64, 96).half() for layer in range(3)}
    source = qconvert.quantize(write_folder(Path("gpt2"), tensors, {"model_type": "gpt2"}), scheme="int8-row").path
    compare(source, scheme="int4")
    assert "transposed" in Path("stacked/out/qconvert.json").read_text()


def test_triton_kernels(triton_kernels, monkeypatch, compare):
    monkeypatch.setattr("qconvert.execution.device.kernels_for", lambda _: triton_kernels)
    save_file(dict(list(matrices(9, 70).items())[:2]), "m.safetensors")
    compare("m.safetensors", method="rtn", balance=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hadamard": True},
        {"scheme": "int8-global"},
        *({"layout": "compressed-tensors", "scheme": name} for name in ("int4-sym", "fp8", "nvfp4")),
    ],
    ids=str,
)
def test_stacks_that_are_larger_than_the_pinned_buffer(options, compare):
    compare(moe_folder(hidden=4096, inner=1280), **options)


def test_memory_limits_and_interruptions_change_nothing(stack_sizes, monkeypatch):
    source, options = moe_folder(), {"layout": "compressed-tensors", "scheme": "nvfp4"}
    qconvert.quantize(source, "whole", **options)
    assert max(stack_sizes) == EXPERTS

    stack_sizes.clear()
    qconvert.quantize(source, "limited", max_memory="1MB", **options)
    assert max(stack_sizes) == 2

    def interrupt(done, _total):
        journal = Path(".resumed.partial/journal")
        if journal.exists() and b"_proj" in journal.read_bytes():
            raise KeyboardInterrupt

    monkeypatch.setattr(stacks, "MIN_STACKS", 2)
    with pytest.raises(KeyboardInterrupt):
        qconvert.quantize(source, "resumed", progress=interrupt, **options)
    monkeypatch.setattr(stacks, "MIN_STACKS", 1)
    assert any(
        note.startswith("Resumed") for note in qconvert.quantize(source, "resumed", resume=True, **options).notes
    )
    assert contents(Path("limited")) == contents(Path("resumed")) == contents(Path("whole"))


def test_a_stack_that_runs_out_of_memory_is_done_one_by_one(stack_sizes, monkeypatch):
    save_file(matrices(9, 70), "m.safetensors")
    qconvert.quantize("m.safetensors", "whole")
    real = Device.load_stack

    def load_stack(device, tensors):
        if tensors[1:]:
            raise OutOfMemory
        return real(device, tensors)

    monkeypatch.setattr(Device, "load_stack", load_stack)
    assert not qconvert.quantize("m.safetensors", "retried").notes
    assert contents(Path("retried")) == contents(Path("whole"))
    assert qconvert.verify("retried", "m.safetensors").ok


@pytest.mark.parametrize(
    ("value", "message"), [(torch.nan, "has 1 value that is NaN"), (1e30, "would have .* F16 scales cannot hold")]
)
def test_an_error_names_its_tensor(value, message, stack_sizes):
    tensors = matrices(64, 128)
    tensors[NAME.format(1)][5, 7] = value
    save_file(tensors, "m.safetensors")
    with pytest.raises(qconvert.QConvertError, match=f"{NAME.format(1)} {message}"):
        qconvert.quantize("m.safetensors", layout="gptq")
    assert stack_sizes[0] == 3


def test_verify_blames_only_the_damaged_tensors(stack_sizes):
    save_file(tensors := matrices(9, 70), "m.safetensors")
    output = qconvert.quantize("m.safetensors").path
    flip_in_tensor(output, NAME.format(1))
    tensors[NAME.format(2)][4] *= -1
    save_file(tensors, "m.safetensors")
    stack_sizes.clear()
    found = {(problem.kind, problem.tensor) for problem in qconvert.verify(output, "m.safetensors").problems}
    assert found == {("checksum", NAME.format(1)), *((kind, NAME.format(2)) for kind in ("original", "error"))}
    assert set(stack_sizes) == {3}
