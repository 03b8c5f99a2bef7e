"""Models and optimizers that version 0.1.0 stored with `torch.save` still load, and compute what they did."""

import pickletools
import zipfile
from importlib import import_module

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import qconvert
from qconvert import training
from tests.support.make_released_pickles import OPTIMIZERS, outputs, plain_model
from tests.support.optional import require
from tests.support.paths import ROOT
from tests.support.tiny_models import assert_near, quantized_names

FOLDER = ROOT / "formats" / "torch-save-0.1.0"
GLOBALS = {
    "qconvert.integrations.diffusers_quantizer": {"Config", "Method", "Quantizer"},
    "qconvert.integrations.transformers_quantizer": {"Config", "Quantizer"},
    "qconvert.nn.layers": {"Conv1D", "Convolution", "Embedding", "Experts", "Linear"},
    "qconvert.nn.modules": {"_blank"},
    "qconvert.nn.packed": {"FusedExperts", "Packed", "Piece", "StackedExperts"},
    "qconvert.schemes.grids": {"FloatGrid", "IntGrid", "TableGrid"},
    "qconvert.schemes.scheme": {"Form", "Scheme"},
    "qconvert.training.layers.blockwise": {"BlockQuantizedLinear", "Precision"},
    "qconvert.training.layers.conv1d": {"BlockQuantizedConv1D", "SwitchBackConv1D"},
    "qconvert.training.layers.switchback": {"SwitchBackLinear"},
    "qconvert.training.optimizers": set(OPTIMIZERS),
}
"""Every name of qconvert that a model or optimizer pickled by version 0.1.0 can refer to."""


def load(group):
    if group == "diffusers":
        require("diffusers")
    if group in ("transformers", "training_conv1d"):
        require("transformers")
    return torch.load(FOLDER / f"{group}.pt", weights_only=False)


def assert_same_outputs(group, objects):
    found = outputs(group, objects)
    expected = {
        name: t for name, t in load_file(FOLDER / "expected.safetensors").items() if name.startswith(f"{group}.")
    }
    assert expected and found.keys() == expected.keys()
    for name, tensor in expected.items():
        if group == "optimizers":  # on another CPU, a last bit may change how one element's state is rounded
            assert (~found[name].isclose(tensor, rtol=0, atol=2e-7)).sum() <= 2, name
        else:
            assert_near(found[name], tensor, 1e-5)


def test_the_files_refer_to_exactly_the_listed_names():
    found = {}
    for file in FOLDER.glob("*.pt"):
        with zipfile.ZipFile(file) as archive:
            for opcode, argument, _ in pickletools.genops(archive.read(f"{file.stem}/data.pkl")):
                if opcode.name == "GLOBAL" and argument.startswith("qconvert"):
                    module, name = argument.split()
                    found.setdefault(module, set()).add(name)
    assert found == GLOBALS


@pytest.mark.parametrize("module", GLOBALS)
def test_every_pickled_name_can_be_imported(module):
    if module.endswith(("_quantizer", "conv1d")):
        require("diffusers" if "diffusers" in module else "transformers")
    assert GLOBALS[module] <= set(dir(import_module(module)))


@pytest.mark.parametrize(
    "group",
    ["plain", "transformers", "diffusers", "training_linear", "training_conv1d", "for_evaluation", "optimizers"],
)
def test_pickles_give_the_same_outputs_gradients_and_optimizer_steps(group):
    assert_same_outputs(group, load(group))


def test_a_pickled_model_can_be_printed_saved_and_dequantized():
    model, state = load("plain"), torch.load(FOLDER / "plain_state_dict.pt")
    assert "scheme=nvfp4" in repr(model)
    assert list(model.state_dict()) == list(state) and model.state_dict()._metadata == state._metadata
    del model["int8_activations"], model["fp8_activations"]  # a float layer does not round its input
    expected = outputs("plain", model)
    assert not quantized_names(qconvert.dequantize_model(model))
    for name, found in outputs("plain", model).items():
        assert_near(found, expected[name])


def test_pickled_training_layers_can_be_exported():
    assert_same_outputs("for_evaluation", training.for_evaluation(load("training_linear")))


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_a_pickled_quantizer_still_works(library):
    objects = load(library)
    quantizer, layer = objects["quantizer"], objects["linear"]
    assert objects["config"].to_dict() == quantizer.quantization_config.to_dict() == {"quant_method": "qconvert"}
    if library == "transformers":
        quantizer.validate_environment()
        assert quantizer.update_weight_conversions([]) == []
    assert type(quantizer.dequantize(layer)) is nn.Linear


def test_a_state_dict_loads_into_a_newly_quantized_model(tmp_path):
    torch.manual_seed(1)
    model = plain_model(tmp_path)
    model.load_state_dict(torch.load(FOLDER / "plain_state_dict.pt"))
    assert_same_outputs("plain", model)


def test_training_resumes_from_optimizer_state_dicts():
    states, resumed = torch.load(FOLDER / "optimizer_state_dicts.pt"), {}
    for name, pickled in load("optimizers").items():
        resumed[name] = getattr(training, name)(pickled.param_groups[0]["params"])
        resumed[name].load_state_dict(states[name])
    assert_same_outputs("optimizers", resumed)
