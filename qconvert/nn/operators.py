"""The `torch.library` operators, through which autograd and `torch.compile` see a quantized weight.

An operator takes only tensors and plain values, so a weight travels as its `Parts` and its Form as JSON.
"""

import json
from functools import cache
from typing import Any

import torch
from torch import Tensor

from qconvert.kernels.products.parts import Parts
from qconvert.nn import products
from qconvert.schemes.scheme import Form

_WEIGHT = "str form, Tensor codes, Tensor scale, " + ", ".join(f"Tensor? {name}" for name in Parts._fields[2:])
_library = torch.library.Library("qconvert", "DEF")  # type: ignore[no-untyped-call]


class Operators:
    """The ways to compute with weights of one Form. It holds no tensors."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self._text = json.dumps(form.to_json())

    def linear(self, x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`, for any rank and strides. Gradients reach `x` and `bias`."""
        y: Tensor = torch.ops.qconvert.linear(_autocast(x), bias, self._text, *parts)
        return y

    def decode(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        """The ordinary [out, in] matrix."""
        matrix: Tensor = torch.ops.qconvert.decode(dtype, self._text, *parts)
        return matrix

    def rows(self, index: Tensor, parts: Parts, dtype: torch.dtype) -> Tensor:
        """`weight[index]`."""
        picked: Tensor = torch.ops.qconvert.rows(index, dtype, self._text, *parts)
        return picked

    def routed(self, x: Tensor, expert: Tensor, parts: Parts) -> Tensor:
        """Row i of the matrix `x` times the weight of `expert[i]`, or zeros if there is no such expert.

        The Form is one expert's. Each part has a leading axis of experts, whose stride is 0 if they share it.
        """
        y: Tensor = torch.ops.qconvert.routed(_autocast(x), expert, False, self._text, *parts)
        return y


def _autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x


@cache
def _form(text: str) -> Form:
    return Form.from_json(json.loads(text))


def _linear(x: Tensor, bias: Tensor | None, form: str, *parts: Any) -> Tensor:
    return products.linear(x, _form(form), Parts(*parts), bias)


def _linear_shape(x: Tensor, bias: Tensor | None, form: str, *parts: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], _form(form).shape[0])


def _decode(dtype: torch.dtype, form: str, *parts: Any) -> Tensor:
    return products.decode(_form(form), Parts(*parts), dtype)


def _decode_shape(dtype: torch.dtype, form: str, codes: Tensor, *parts: Any) -> Tensor:
    return codes.new_empty(_form(form).shape, dtype=dtype)


def _rows(index: Tensor, dtype: torch.dtype, form: str, *parts: Any) -> Tensor:
    return products.rows(index, _form(form), Parts(*parts), dtype)


def _rows_shape(index: Tensor, dtype: torch.dtype, form: str, *parts: Any) -> Tensor:
    return index.new_empty(*index.shape, _form(form).shape[1], dtype=dtype)


def _routed(x: Tensor, expert: Tensor, backward: bool, form: str, *parts: Any) -> Tensor:
    return (products.routed_backward if backward else products.routed)(x, expert, _form(form), Parts(*parts))


def _routed_shape(x: Tensor, expert: Tensor, backward: bool, form: str, *parts: Any) -> Tensor:
    return x.new_empty(x.shape[0], _form(form).shape[backward])


def _keep_for_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, ctx.form, *parts = inputs
    ctx.save_for_backward(*parts)


def _linear_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The weight is decoded again, so that no float copy waits for the backward pass. Rounding is passed through."""
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = gradient @ torch.ops.qconvert.decode(gradient.dtype, ctx.form, *ctx.saved_tensors)
    if ctx.needs_input_grad[1]:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(dim=0)
    return of_x, of_bias, None, *(None for _ in Parts._fields)


def _keep_for_routed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, expert, ctx.backward_pass, ctx.form, *parts = inputs
    ctx.save_for_backward(expert, *parts)


def _routed_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    expert, *parts = ctx.saved_tensors
    of_x = torch.ops.qconvert.routed(gradient, expert, not ctx.backward_pass, ctx.form, *parts)
    return of_x, None, None, None, *(None for _ in Parts._fields)


def _define(name: str, arguments: str, function: Any, shape: Any) -> None:
    torch.library.define(f"qconvert::{name}", f"({arguments}, {_WEIGHT}) -> Tensor", lib=_library)
    torch.library.impl(f"qconvert::{name}", "default", function, lib=_library)
    torch.library.register_fake(f"qconvert::{name}", shape, lib=_library)


_define("linear", "Tensor x, Tensor? bias", _linear, _linear_shape)
_define("decode", "ScalarType dtype", _decode, _decode_shape)
_define("rows", "Tensor index, ScalarType dtype", _rows, _rows_shape)
_define("routed", "Tensor x, Tensor expert, bool backward", _routed, _routed_shape)
torch.library.register_autograd("qconvert::linear", _linear_gradients, setup_context=_keep_for_linear, lib=_library)
torch.library.register_autograd("qconvert::routed", _routed_gradients, setup_context=_keep_for_routed, lib=_library)
