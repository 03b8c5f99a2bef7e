from pathlib import Path

import pytest
import torch

import qconvert
from qconvert.convert.precompile import request_kernels
from tests.support import gguf_models
from tests.support.checkpoints import llama_config, llama_tensors, write_folder
from tests.support.optional import require


def variant(kernel, arguments, constants):
    """What Triton compiles a kernel for."""
    types = [each.dtype if isinstance(each, torch.Tensor) else type(each) for each in arguments]
    return kernel.fn.__name__, *types, *sorted(constants.items())


@pytest.mark.parametrize("options", [{}, {"scheme": "int4", "layout": "compressed-tensors"}], ids=str)
def test_every_kernel_of_a_conversion_is_requested_beforehand(options, triton_kernels, monkeypatch, tmp_path):
    config = llama_config(layers=1)
    source = write_folder(tmp_path / "source", llama_tensors(config), config)
    launched, requested, plans, launch = set(), set(), [], triton_kernels.launch

    def record(kernel, count, *arguments, **constants):
        launched.add(variant(kernel, arguments, constants))
        launch(kernel, count, *arguments, **constants)

    monkeypatch.setattr("qconvert.execution.device.kernels_for", lambda _: triton_kernels)
    monkeypatch.setattr("qconvert.convert.precompile.precompile", lambda *arguments: plans.append(arguments))
    monkeypatch.setattr(triton_kernels, "launch", record)
    qconvert.quantize(source, "out", method="rtn", balance=True, skip=["*.self_attn.*"], **options)

    monkeypatch.setattr(triton_kernels, "launch", lambda kernel, _, *a, **c: requested.add(variant(kernel, a, c)))
    request_kernels(*plans[0][:2], triton_kernels)
    assert len(launched) > 5 and launched == requested


def test_checks_that_fail_on_uninitialized_outputs_stop_nothing(triton_kernels, monkeypatch):
    require("transformers")
    plans, launches = [], []
    monkeypatch.setattr("qconvert.convert.precompile.precompile", lambda *arguments: plans.append(arguments))
    qconvert.quantize(gguf_models.save("qwen3_moe", Path("moe")), "out", layout="mlx", scheme="nvfp4")
    monkeypatch.setattr(triton_kernels, "launch", lambda kernel, *_, **__: launches.append(kernel))
    request_kernels(*plans[0][:2], triton_kernels)
    assert launches
