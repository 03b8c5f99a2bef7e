"""What the operators compute."""

import torch
from torch import Tensor

from qconvert.kernels import kernels_for
from qconvert.kernels.hadamard import rotate
from qconvert.kernels.products.parts import Parts
from qconvert.layouts import LAYOUTS
from qconvert.schemes.scheme import Form


def decode(form: Form, parts: Parts, dtype: torch.dtype) -> Tensor:
    kernels = kernels_for(parts.codes.device)
    named = {key: part for key, part in parts._asdict().items() if part is not None}
    return LAYOUTS["native"].read(form, named, kernels).decode(kernels, dtype)


def linear(x: Tensor, form: Form, parts: Parts, bias: Tensor | None) -> Tensor:
    if form.activations:
        x32 = x.reshape(-1, form.shape[1]).float()
        c = 1 if parts.column_scale is None else parts.column_scale.float()
        x32 = rotate(x32 * c, form.hadamard) if form.hadamard else x32 * c
        scale = x32.abs().amax(1, keepdim=True).clamp(min=1e-30) / (127 if form.activations == "int8" else 448)
        q = (x32 / scale).round() if form.activations == "int8" else (x32 / scale).to(torch.float8_e4m3fn).float()
        x32 = rotate(q * scale, form.hadamard) if form.hadamard else q * scale
        x = (x32 / c).to(x.dtype).view(x.shape)
    return torch.nn.functional.linear(x, decode(form, parts, x.dtype), None if bias is None else bias.to(x.dtype))


def rows(index: Tensor, form: Form, parts: Parts, dtype: torch.dtype) -> Tensor:
    return torch.nn.functional.embedding(index, decode(form, parts, dtype))


def routed(x: Tensor, expert: Tensor, form: Form, parts: Parts) -> Tensor:
    y = x.new_zeros(len(x), form.shape[0])
    for number in set(expert.tolist()):
        if 0 <= number < len(parts.codes):
            own = Parts(*(None if part is None else part[number] for part in parts))  # type: ignore[arg-type]
            y[expert == number] = linear(x[expert == number], form, own, None)
    return y


def routed_backward(gradient: Tensor, expert: Tensor, form: Form, parts: Parts) -> Tensor:
    y = gradient.new_zeros(len(gradient), form.shape[1])
    for number in set(expert.tolist()):
        if 0 <= number < len(parts.codes):
            own = Parts(*(None if part is None else part[number] for part in parts))  # type: ignore[arg-type]
            y[expert == number] = gradient[expert == number] @ decode(form, own, gradient.dtype)
    return y
