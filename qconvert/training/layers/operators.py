"""The layers' kernels as `torch.library` operators, so that they work with `torch.compile` and meta tensors."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from qconvert.kernels.switchback import SwitchBackKernels, reference
from qconvert.nn.matmul import MAX_IN_FEATURES, gpu_info
from qconvert.nn.operators import on_device
from qconvert.training.layers.rounding import fake_quantize

_library = torch.library.Library("qconvert_layers", "DEF")  # type: ignore[no-untyped-call]


@cache
def switchback_kernels_for(device: torch.device) -> SwitchBackKernels:
    if gpu := gpu_info(device):
        from qconvert.kernels.switchback.triton_ops import TritonSwitchBack

        return TritonSwitchBack(gpu)
    return reference


def _dispatch(name: str, matrix: Tensor, *others: Any) -> Any:
    """Triton kernels handle neither float64 nor rows too wide for registers and an int32 accumulator."""
    use_reference = (
        matrix.shape[1] > MAX_IN_FEATURES or matrix.dtype == torch.float64 or others[-1:] == (torch.float64,)
    )
    contiguous = (other.contiguous() if isinstance(other, Tensor) else other for other in others)
    with on_device(matrix.device):
        return getattr(reference if use_reference else switchback_kernels_for(matrix.device), name)(
            matrix.contiguous(), *contiguous
        )


def _define(name: str, schema: str, fake: Any, function: Any = None) -> Any:
    qualified_name = f"qconvert_layers::{name}"
    torch.library.define(qualified_name, schema, lib=_library)
    torch.library.impl(qualified_name, "default", function or partial(_dispatch, name), lib=_library)
    torch.library.register_fake(qualified_name, fake, lib=_library)
    return getattr(torch.ops.qconvert_layers, name).default


weight_scales = _define(
    "weight_scales",
    "(Tensor weight, bool rowwise) -> Tensor",
    lambda weight, rowwise: weight.new_empty(sum(weight.shape) if rowwise else 1, dtype=torch.float32),
)
round_weight = _define(
    "round_weight",
    "(Tensor weight, Tensor scales, bool transposed) -> Tensor",
    lambda weight, _, transposed: weight.new_empty((weight.T if transposed else weight).shape, dtype=torch.uint8),
)
quantize_per_token = _define(
    "quantize_per_token",
    "(Tensor x) -> (Tensor, Tensor)",
    lambda x: (x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[0], dtype=torch.float32)),
)
dequantize_per_token = _define(
    "dequantize_per_token",
    "(Tensor line, Tensor scales, ScalarType dtype) -> Tensor",
    lambda codes, _, dtype: codes.new_empty(codes.shape, dtype=dtype),
)
multiply = _define(
    "multiply",
    "(Tensor line, Tensor line_scales, Tensor codes, Tensor scales, Tensor? bias, ScalarType dtype) -> Tensor",
    lambda x, _, codes, scales, bias, dtype: x.new_empty((x.shape[0], codes.shape[0]), dtype=dtype),
)
round_trip = _define(
    "round_trip",
    "(Tensor matrix, str scheme, Tensor? seed) -> Tensor",
    lambda matrix, scheme, seed: matrix.new_empty(matrix.shape),
    fake_quantize,
)
