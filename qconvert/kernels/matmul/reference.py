"""The torch twins of the product kernels: the definition of what they compute, and the CPU path.

Those that decode in registers have one twin, `multiply`, which takes the decoded matrix.
"""

import torch
from torch import Tensor

from qconvert.kernels.hadamard import rotate
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.quantize.reference import SMALLEST_SCALE

EIGHT_BITS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_TOPS = {"int8": 127, "fp8": 448}


def transform(x: Tensor, parts: Parts, hadamard: int) -> Tensor:
    """`x @ T`, in float32 if there is a T."""
    if parts.column_scale is not None:
        x = x * parts.column_scale.float()
    return rotate(x.float(), hadamard) if hadamard else x


def rounded(matrix: Tensor, kind: str) -> Tensor:
    """In float32, what is left of a matrix when each row is held as int8 or fp8 under one scale."""
    matrix = matrix.float()
    scale = (matrix.abs().amax(dim=1, keepdim=True) * (1 / _TOPS[kind])).clamp(min=SMALLEST_SCALE)
    scaled = matrix * scale.reciprocal()
    return (scaled.round() if kind == "int8" else scaled.to(EIGHT_BITS[kind]).float()) * scale


def multiply(line: Tensor, core: Tensor, parts: Parts, bias: Tensor | None, kind: str | None = None) -> Tensor:
    """Transformed tokens times `core + up @ down`. With `kind` they are rounded, but not for the low-rank branch."""
    main = rounded(line, kind) if kind else line
    bias = None if bias is None else bias.to(core.dtype)
    if parts.up is None or parts.down is None:
        return torch.nn.functional.linear(main, core, bias)
    low = line @ parts.down.to(line.dtype).T
    return torch.nn.functional.linear(low, parts.up.to(line.dtype), bias).addmm_(main, core.T)
