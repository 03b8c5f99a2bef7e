"""The SwitchBack kernels in Triton. Activations are quantized and multiplied by the kernels of `matmul`."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from qconvert.kernels.matmul.constants import ExpertStrides
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.matmul.tiles import GpuInfo
from qconvert.kernels.matmul.triton_ops import TritonMatmul
from qconvert.kernels.quantize import triton_launch
from qconvert.kernels.quantize.blocks import shape_of
from qconvert.kernels.switchback import triton_kernels
from qconvert.kernels.switchback.reference import absmax_to_scale
from qconvert.schemes.presets import PRESETS
from qconvert.schemes.scheme import QuantSpec, Shape2, ceil_div

_WIDE, _SQUARE = (32, 256), (64, 128)
"""Tile shapes for four warps. A transposed tile must fill whole memory sectors in both directions."""


def _launch(kernel: Any, tile: Shape2, matrix: Tensor, *others: Tensor, **constants: bool) -> None:
    rows, columns = shape_of(matrix)
    count = ceil_div(rows, tile[0]) * ceil_div(columns, tile[1])
    triton_launch.launch(kernel, count, matrix, *others, rows, columns, ROWS=tile[0], COLUMNS=tile[1], **constants)


@cache
def _matmul(shape: Shape2, device: torch.device, gpu: GpuInfo) -> TritonMatmul:
    return TritonMatmul(QuantSpec(PRESETS["int8-row"], shape), device, gpu, ExpertStrides())


class TritonSwitchBack:
    """Runs on one GPU, which must be the current device."""

    def __init__(self, gpu: GpuInfo) -> None:
        self._gpu = gpu

    def weight_scales(self, weight: Tensor, rowwise: bool) -> Tensor:
        absmax = weight.new_zeros(sum(weight.shape) if rowwise else 1, dtype=torch.int32)
        _launch(triton_kernels.find_absmax, _SQUARE, weight, absmax, ROWWISE=rowwise)
        return absmax_to_scale(absmax.view(torch.float32))

    def round_weight(self, weight: Tensor, scales: Tensor, transposed: bool) -> Tensor:
        codes = weight.new_empty(weight.shape[:: -1 if transposed else 1], dtype=torch.uint8)
        tile, rowwise = _SQUARE if transposed else _WIDE, len(scales) > 1
        _launch(triton_kernels.round_weight, tile, weight, scales, codes, ROWWISE=rowwise, TRANSPOSED=transposed)
        return codes

    def quantize_per_token(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # This kernel reads only the optional tensors of `Parts`, so `x` is a placeholder for the required ones.
        return _matmul((1, x.shape[1]), x.device, self._gpu).quantize_per_token(x, len(x), Parts(x, x), "int8")

    def dequantize_per_token(self, x_codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        x = torch.empty_like(x_codes, dtype=dtype)
        _launch(triton_kernels.dequantize_per_token, _WIDE, x_codes, scales, x)
        return x

    def multiply(
        self, x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        y = x_codes.new_empty((len(x_codes), len(codes)), dtype=dtype)
        kernels = _matmul(shape_of(codes), x_codes.device, self._gpu)
        scales = scales.expand(len(codes)).contiguous()  # so that all variants share one compiled kernel
        kernels.scaled_mm(x_codes, x_scales, codes, scales, Parts(codes, scales), None, bias, y)
        return y
