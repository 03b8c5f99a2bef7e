"""vLLM's int4 kernels as plain functions, for the inference and experts suites. vLLM is imported on first use."""

import importlib.util
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

GROUP = 128
INSTALLED = importlib.util.find_spec("vllm") is not None
_NO_NETWORK = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


def quantize_int4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int4 codes with a zero point of 8, and each group's scale."""
    groups = matrix.view(len(matrix), -1, GROUP)
    scale = groups.abs().amax(dim=2) / 7
    return ((groups / scale[..., None]).round() + 8).to(torch.uint8).view(matrix.shape), scale


@cache
def _operators() -> tuple[Any, Any]:
    """vLLM's kernels, and its name for the type of the codes."""
    os.environ.update(_NO_NETWORK)
    from vllm import _custom_ops
    from vllm.scalar_type import scalar_types

    return _custom_ops, scalar_types.uint4b8


def _gptq_format(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Words of eight codes [in / 8, out], and scales [groups, out]."""
    codes, scale = quantize_int4(matrix)
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32).T, scale.T.contiguous()


def _marlin_format(matrix: Tensor) -> tuple[Tensor, Tensor]:
    (operators, _), (words, scale), (rows, columns) = _operators(), _gptq_format(matrix), matrix.shape
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_scales

    packed = operators.gptq_marlin_repack(words.contiguous(), words.new_empty(0), columns, rows, 4)
    return packed, marlin_permute_scales(scale, columns, rows, GROUP)


def _workspace(device: torch.device) -> Tensor:
    return torch.zeros(4 * torch.cuda.get_device_properties(device).multi_processor_count, device=device).int()


def marlin(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    (operators, kind), (packed, scale), workspace = _operators(), _marlin_format(matrix), _workspace(matrix.device)
    arguments = None, packed, None, scale, *[None] * 5, workspace, kind
    return lambda x: operators.marlin_gemm(x, *arguments, len(x), *matrix.shape, use_fp32_reduce=True)


def machete(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    (operators, kind), (words, scale) = _operators(), _gptq_format(matrix)
    packed = operators.machete_prepack_B(words, matrix.dtype, kind, scale.dtype)
    return lambda x: operators.machete_mm(x, packed, kind, b_group_scales=scale, b_group_size=GROUP)


def fused_moe(gate_up: Tensor, down: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """A function of the tokens, their experts and the router's weights. It uses Marlin's kernel for experts."""
    (_, kind), workspace = _operators(), _workspace(down.device)
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe

    (first, first_scale), (second, second_scale) = (
        map(torch.stack, zip(*map(_marlin_format, stack), strict=True)) for stack in (gate_up, down)
    )
    return lambda x, experts, weights: fused_marlin_moe(
        x, first, second, None, None, first_scale, second_scale, weights, experts, kind.id, workspace=workspace
    )
