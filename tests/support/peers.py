"""Peers' own code, where it does not import or run on a CPU as it is."""

import importlib
import importlib.util
import sys
import types
from unittest import mock

import torch

from tests.support.optional import missing, require


def autoawq(name):
    """One module of AutoAWQ. The package as a whole does not import beside transformers 5."""
    if not (found := importlib.util.find_spec("awq")):
        missing("autoawq")
    package = types.ModuleType("awq")
    package.__path__ = list(found.submodule_search_locations)
    sys.modules["awq"] = package
    try:
        with mock.patch("warnings.warn"):
            return importlib.import_module(f"awq.{name}")
    finally:
        del sys.modules["awq"]


class _SaysCuda(torch.Tensor):
    device = torch.device("cuda")


def quanto_v2_packing(codes):
    """optimum-quanto's pack_v2 is plain torch, behind an assertion that it runs on a GPU."""
    require("optimum.quanto")
    from optimum.quanto.tensor.weights.awq.packed import pack_v2

    return pack_v2(codes.as_subclass(_SaysCuda)).as_subclass(torch.Tensor)


def kitchen_layout(kind):
    kitchen = require("comfy_kitchen.tensor")
    layouts = {"int8_tensorwise": "TensorWiseINT8", "nvfp4": "TensorCoreNVFP4", "mxfp8": "TensorCoreMXFP8"}
    return getattr(kitchen, f"{layouts.get(kind, 'TensorCoreFP8')}Layout")
