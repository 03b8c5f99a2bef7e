"""The Triton side of every step. Tokens are rounded and multiplied by the programs that run a loaded model."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from qconvert.kernels.matmul.constants import Stack
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.matmul.tiles import GpuInfo
from qconvert.kernels.matmul.triton_ops import TritonMatmul
from qconvert.kernels.quantize import triton_ops
from qconvert.kernels.quantize.blocks import shape_of
from qconvert.kernels.switchback import triton_kernels
from qconvert.kernels.switchback.reference import scales_for
from qconvert.schemes.presets import PRESETS
from qconvert.schemes.scheme import QuantSpec, Shape2, ceil_div

_WIDE, _SQUARE = (32, 256), (64, 128)
"""Tiles for four warps. A transposed one must fill whole sectors of memory in both directions."""


def _launch(program: Any, tile: Shape2, matrix: Tensor, *others: Tensor, **constants: bool) -> None:
    rows, columns = shape_of(matrix)
    count = ceil_div(rows, tile[0]) * ceil_div(columns, tile[1])
    triton_ops.launch(program, count, matrix, *others, rows, columns, ROWS=tile[0], COLUMNS=tile[1], **constants)


@cache
def _products(shape: Shape2, device: torch.device, gpu: GpuInfo) -> TritonMatmul:
    return TritonMatmul(QuantSpec(PRESETS["int8-row"], shape), device, gpu, Stack())


class TritonSteps:
    """For one device, which must be the current one. The `Steps` protocol documents each method."""

    def __init__(self, gpu: GpuInfo) -> None:
        self._gpu = gpu

    def weight_scales(self, weight: Tensor, rowwise: bool) -> Tensor:
        peaks = weight.new_zeros(sum(weight.shape) if rowwise else 1, dtype=torch.int32)
        _launch(triton_kernels.find_peaks, _SQUARE, weight, peaks, ROWWISE=rowwise)
        return scales_for(peaks.view(torch.float32))

    def round_weight(self, weight: Tensor, scales: Tensor, transposed: bool) -> Tensor:
        codes = weight.new_empty(weight.shape[:: -1 if transposed else 1], dtype=torch.uint8)
        tile, rowwise = _SQUARE if transposed else _WIDE, len(scales) > 1
        _launch(triton_kernels.round_weight, tile, weight, scales, codes, ROWWISE=rowwise, TRANSPOSED=transposed)
        return codes

    def round_tokens(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # Of a weight's parts, the programs read only the optional ones, and training has none.
        return _products((1, x.shape[1]), x.device, self._gpu).round_tokens(x, len(x), Parts(x, x), "int8")

    def restore_tokens(self, line: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        x = torch.empty_like(line, dtype=dtype)
        _launch(triton_kernels.restore_tokens, _WIDE, line, scales, x)
        return x

    def multiply(
        self, line: Tensor, line_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        y = line.new_empty((len(line), len(codes)), dtype=dtype)
        kernels = _products(shape_of(codes), line.device, self._gpu)
        scales = scales.expand(len(codes)).contiguous()  # all forms then share one compiled program
        kernels.multiply_rounded(line, line_scales, codes, scales, Parts(codes, scales), None, bias, y)
        return y
