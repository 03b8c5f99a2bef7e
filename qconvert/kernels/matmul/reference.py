"""The torch reference implementation of the matmul kernels.

`linear` takes a dequantized weight, and is the reference for all the kernels that dequantize in registers.
"""

import torch
from torch import Tensor

from qconvert.kernels.hadamard import rotate
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.quantize.reference import SMALLEST_SCALE

ACTIVATION_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_MAX_VALUES = {"int8": 127, "fp8": 448}


def transform(x: Tensor, parts: Parts, hadamard: int) -> Tensor:
    """`x @ T`. The result is float32, unless there is no transform."""
    if parts.column_scale is not None:
        x = x * parts.column_scale.float()
    return rotate(x.float(), hadamard) if hadamard else x


def fake_quantize(matrix: Tensor, kind: str) -> Tensor:
    """Fake-quantize to int8 or fp8 with one scale per row. Returns float32."""
    matrix = matrix.float()
    scale = (matrix.abs().amax(dim=1, keepdim=True) * (1 / _MAX_VALUES[kind])).clamp(min=SMALLEST_SCALE)
    scaled = matrix * scale.reciprocal()
    return (scaled.round() if kind == "int8" else scaled.to(ACTIVATION_DTYPES[kind]).float()) * scale


def linear(x: Tensor, weight: Tensor, parts: Parts, bias: Tensor | None, kind: str | None = None) -> Tensor:
    """`x @ (weight + up @ down).T + bias`. `kind` fake-quantizes `x`, except in the low-rank branch."""
    main_input = fake_quantize(x, kind) if kind else x
    bias = None if bias is None else bias.to(weight.dtype)
    if parts.up is None or parts.down is None:
        return torch.nn.functional.linear(main_input, weight, bias)
    x_down = x @ parts.down.to(x.dtype).T
    return torch.nn.functional.linear(x_down, parts.up.to(x.dtype), bias).addmm_(main_input, weight.T)
