"""The torch twin of every step: the definition of what it computes. The `Steps` protocol documents each function."""

import torch
from torch import Tensor

from qconvert.kernels.quantize.reference import SMALLEST_SCALE, inverse, nearest, value_of
from qconvert.schemes.grids import INT8


def scales_for(peaks: Tensor) -> Tensor:
    """A true division, as the converter's is."""
    return peaks / torch.full_like(peaks, INT8.top)


def weight_scales(weight: Tensor, rowwise: bool) -> Tensor:
    sizes = weight.abs()
    return scales_for((torch.cat([sizes.amax(dim=1), sizes.amax(dim=0)]) if rowwise else sizes.amax().view(1)).float())


def round_weight(weight: Tensor, scales: Tensor, transposed: bool) -> Tensor:
    return nearest((weight.T if transposed else weight).float() * inverse(scales)[:, None], INT8).contiguous()


def round_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.float()
    scales = (x.abs().amax(dim=1) * (1 / INT8.top)).clamp_(min=SMALLEST_SCALE)
    return (x * scales.reciprocal()[:, None]).round_().to(torch.int8), scales


def restore_tokens(line: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (line * scales[:, None]).to(dtype)


def multiply(
    line: Tensor, line_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    x, weight = restore_tokens(line, line_scales, torch.float32), value_of(codes, INT8).mul_(scales[:, None])
    with torch.autocast(line.device.type, enabled=False):
        return torch.nn.functional.linear(x, weight, None if bias is None else bias.float()).to(dtype)
