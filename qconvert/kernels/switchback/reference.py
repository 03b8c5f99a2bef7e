"""The torch reference implementation of the `SwitchBackKernels` protocol, also used on CPUs."""

import torch
from torch import Tensor

from qconvert.kernels.quantize.reference import SMALLEST_SCALE, nearest, safe_reciprocal, value_of
from qconvert.schemes.grids import INT8


def absmax_to_scale(absmax: Tensor) -> Tensor:
    """Uses a true division, not a reciprocal, to match the scales of a converted checkpoint bit for bit."""
    return absmax / torch.full_like(absmax, INT8.max_value)


def weight_scales(weight: Tensor, rowwise: bool) -> Tensor:
    w = weight.abs()
    return absmax_to_scale((torch.cat([w.amax(dim=1), w.amax(dim=0)]) if rowwise else w.amax().view(1)).float())


def round_weight(weight: Tensor, scales: Tensor, transposed: bool) -> Tensor:
    return nearest((weight.T if transposed else weight).float() * safe_reciprocal(scales)[:, None], INT8).contiguous()


def quantize_per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.float()
    scales = (x.abs().amax(dim=1) * (1 / INT8.max_value)).clamp_(min=SMALLEST_SCALE)
    return (x * scales.reciprocal()[:, None]).round_().to(torch.int8), scales


def dequantize_per_token(x_codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (x_codes * scales[:, None]).to(dtype)


def multiply(
    x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    x, weight = dequantize_per_token(x_codes, x_scales, torch.float32), value_of(codes, INT8).mul_(scales[:, None])
    with torch.autocast(x_codes.device.type, enabled=False):
        return torch.nn.functional.linear(x, weight, None if bias is None else bias.float()).to(dtype)
