"""Each addition that docs/architecture.md describes takes one row in one table, beside its own code."""

import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import qconvert
from qconvert.containers.safetensors import TensorSpec, read_header
from qconvert.layouts.base import Codec
from qconvert.methods import METHODS, Method
from qconvert.methods.rounding import round_to_nearest
from qconvert.models.architectures import ARCHITECTURES, Architecture, Smoothing
from qconvert.schemes.grids import IntGrid, TableGrid
from qconvert.schemes.presets import PRESETS
from qconvert.schemes.scheme import Scheme
from qconvert.targets import TARGETS, Refusal, Target
from qconvert.weights.quantized import QuantizedWeight
from qconvert_cli.main import app
from tests.support.checkpoints import llama_config, llama_tensors, relative_error, write_folder
from tests.support.optional import require
from tests.support.tiny_models import logits

WEIGHT = "model.layers.0.mlp.up_proj.weight"
CALIBRATION = {"calibration_windows": 8, "calibration_length": 16}


@pytest.fixture
def source(tmp_path, tensors):
    return write_folder(tmp_path / "model", tensors, llama_config())


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_runs_as_decoded(path):
    require("transformers")
    model = qconvert.from_pretrained(path, dtype=torch.float32)
    quantized = logits(model)
    assert relative_error(quantized, logits(qconvert.dequantize_model(model))) < 1e-4


@pytest.mark.parametrize("options", [{}, {"method": "gptq", **CALIBRATION}], ids=["search", "gptq"])
def test_a_grid_is_one_row_of_presets(options, source, monkeypatch):
    values = (-1.0, -0.6, -0.3, 0.0, 0.2, 0.45, 0.7, 1.0)
    monkeypatch.setitem(PRESETS, "toy", Scheme(TableGrid(values), (1, 64), "F32", name="toy"))

    listed = {scheme["name"]: scheme for scheme in json.loads(command("schemes", "--json"))["schemes"]}
    assert listed["toy"]["bits_per_weight"] == 3.5 and "toy" in command("schemes")
    output = qconvert.quantize(source, scheme="toy", balance=False, **options).path
    assert qconvert.verify(output, source).ok
    assert {len(row.unique()) for row in qconvert.load_state_dict(output)[WEIGHT]} <= set(range(2, len(values) + 1))
    assert_runs_as_decoded(output)


def prune_then_round(matrix, qspec, kernels, options):
    """The toy method. With calibration it leaves the second column alone, so that tests can tell."""
    pruned = matrix.clone()
    pruned[:, : 1 if options.stats else 2] = 0
    return round_to_nearest(pruned, qspec.scheme, kernels, options.seed, options.outer)


@pytest.mark.parametrize(
    ("calibration", "options"),
    [("never", {}), ("never", {"max_memory": "300kB"}), ("never", {"layout": "gptq"}), ("required", CALIBRATION)],
    ids=["whole", "in chunks", "another layout", "calibrated"],
)
def test_a_method_is_one_row_of_methods(calibration, options, tensors, tmp_path, monkeypatch):
    require("transformers")
    for tensor in tensors.values():
        tensor[..., :2] *= 0.3 if tensor.dim() == 2 else 1  # so that pruning stays within what rounding may lose
    source = write_folder(tmp_path / "model", tensors, llama_config())
    monkeypatch.setitem(METHODS, "toy", Method("toy", "prunes", f"{__name__}:prune_then_round", calibration, False))

    output = qconvert.quantize(source, method="toy", scheme="int4-sym", **options).path
    assert qconvert.verify(output, source).ok
    pruned = ~qconvert.load_state_dict(output)[WEIGHT].any(dim=0)
    assert pruned.nonzero().flatten().tolist() == ([0, 1] if calibration == "never" else [0])


class ToyCodec(Codec):
    """8-bit codes, stored transposed."""

    def parts(self, name, qspec):
        codes = TensorSpec(f"{name}_toy", "U8", qspec.shape[::-1])
        return {"codes": codes, "scale": TensorSpec(f"{name}_step", "F32", qspec.scheme.scale_shape(qspec.shape))}

    def write(self, weight, kernels):
        return {"codes": weight.codes.T.contiguous(), "scale": weight.scale}

    def read(self, qspec, parts, kernels):
        return QuantizedWeight(qspec.scheme, qspec.shape, parts["codes"].T.contiguous(), parts["scale"])

    def with_storable_scales(self, scheme, matrices):
        return replace(scheme, scale="F32")


class ToyTarget(Target):
    name, codec, default_scheme = "toy", ToyCodec(), "int8-row"

    def check_scheme(self, scheme):
        return None if scheme.grid == IntGrid(8, signed=True) else Refusal("it holds only int8")


def test_a_layout_is_one_row_of_targets(source, tensors, monkeypatch):
    monkeypatch.setitem(TARGETS, "toy", ToyTarget())

    command("quantize", source, "--layout", "toy", "-o", "out")
    assert read_header(source.with_name("out") / "model.safetensors").tensors[f"{WEIGHT}_toy"].shape == (64, 192)
    assert "OK" in command("verify", "out", source) and "toy layout" in command("inspect", "out")
    assert 0 < relative_error(qconvert.load_state_dict("out")[WEIGHT], tensors[WEIGHT]) < 0.01
    assert qconvert.quantize("out", "repacked").error.relative == 0
    with pytest.raises(qconvert.QConvertError, match="--layout toy cannot hold nf4: it holds only int8"):
        qconvert.quantize(source, layout="toy", scheme="nf4")
    assert_runs_as_decoded("out")


def test_an_architecture_is_one_row_of_architectures(tmp_path, monkeypatch):
    config = llama_config() | {"model_type": "toy"}
    source = write_folder(tmp_path / "model", llama_tensors(config), config)

    def schemes():
        return {tensor.scheme for tensor in qconvert.quantize(source, layout="bnb", dry_run=True).quantized}

    assert schemes() == {"nf4"}
    monkeypatch.setitem(ARCHITECTURES, "toy", Architecture(Smoothing()))
    assert schemes() == {"nf4 +balance"}
