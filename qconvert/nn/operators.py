"""The `torch.library` operators, through which autograd and `torch.compile` see a quantized weight.

An operator takes only tensors and plain values, so a weight travels as its `Parts` and its QuantSpec as JSON.
"""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from qconvert.kernels.matmul.parts import Parts
from qconvert.nn.matmul import Matmul, gpu_info
from qconvert.schemes.scheme import QuantSpec

_WEIGHT = "str form, Tensor codes, Tensor scale, " + ", ".join(f"Tensor? {name}" for name in Parts._fields[2:])
_MOST_REPEATS = 4096
"""For one QuantSpec. Offloaded weights come back at new addresses without end."""
_library = torch.library.Library("qconvert", "DEF")  # type: ignore[no-untyped-call]


class Operators:
    """The ways to compute with weights of one QuantSpec. It holds no tensors."""

    def __init__(self, qspec: QuantSpec) -> None:
        self.qspec, self._columns = qspec, qspec.shape[1]
        self._text = json.dumps(qspec.to_json())
        self._repeats: dict[tuple[object, ...], Callable[[Tensor], Tensor]] = {}

    def linear(self, x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`, for any rank and strides. Gradients reach `x` and `bias`."""
        x = autocast_input(x)
        if _unwatched(x, bias):
            if repeat := self._repeats.get(call := _call(x, parts, bias)):
                return repeat(x)
            device = x.device
            fits = x.dim() and x.size(-1) == self._columns and parts.codes.device == device and x.is_floating_point()
            if fits and device.index == torch.cuda.current_device():
                return self._directly(call, x, parts, bias)
        y: Tensor = torch.ops.qconvert.linear(x, bias, False, self._text, *parts)
        return y

    def _directly(self, call: tuple[object, ...], x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        matmul = _matmul(self._text, x.device)
        y = matmul.linear(x, parts, bias)
        if repeat := matmul.repeat(x, parts, bias, y):
            if len(self._repeats) >= _MOST_REPEATS:
                self._repeats.clear()
            self._repeats[call] = repeat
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

        The QuantSpec is one expert's. Each part has a leading axis of experts, whose stride is 0 if they share it.
        """
        y: Tensor = torch.ops.qconvert.routed(autocast_input(x), expert, False, self._text, *parts)
        return y


def autocast_input(x: Tensor) -> Tensor:
    kind = "cuda" if x.is_cuda else x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x


def _unwatched(x: Tensor, bias: Tensor | None) -> bool:
    """Whether nothing needs to see an operator. Torch's dispatch takes longer than the kernel of a single token."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cuda
        and not (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
        and not is_in_torch_dispatch_mode()
        and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    )


def _call(x: Tensor, parts: Parts, bias: Tensor | None) -> tuple[object, ...]:
    """All that a launch depends on, but for where the input is. Decoding makes the same calls for every token."""
    return (
        x.shape, x.is_contiguous(), x.dtype, x.data_ptr() & 15, x.get_device(), torch.cuda.current_device(),
        None if bias is None else (bias.data_ptr(), bias.dtype, bias.is_contiguous()),
        *[(part.data_ptr(), part.dtype) for part in parts if part is not None],
    )  # fmt: skip


@cache
def _matmul(text: str, device: torch.device) -> Matmul:
    return Matmul(_qspec(text), device, gpu_info(device))


@cache
def _qspec(text: str) -> QuantSpec:
    return QuantSpec.from_json(json.loads(text))


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, wherever the tensors are."""
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else nullcontext()


def check_input(x: Tensor, columns: int, weight: Tensor) -> None:
    """The kernels would read past the end of what does not fit."""
    if x.dim() == 0 or x.shape[-1] != columns:
        raise RuntimeError(f"The layer takes {columns} features, but its input has the shape {tuple(x.shape)}.")
    if x.device != weight.device:
        raise RuntimeError(f"The layer's weight is on {weight.device}, but its input is on {x.device}.")
    if not x.is_floating_point():
        raise RuntimeError(f"The layer takes floats, but its input is {x.dtype}.")


def _linear(x: Tensor, bias: Tensor | None, backward: bool, qspec: str, *parts: Any) -> Tensor:
    check_input(x, _qspec(qspec).shape[not backward], parts[0])
    with on_device(x.device):
        matmul = _matmul(qspec, x.device)
        y = matmul.backward(x, Parts(*parts)) if backward else matmul.linear(x, Parts(*parts), bias)
    return y.detach()  # it may be a view, which autograd would not let an in-place ReLU change


def _linear_shape(x: Tensor, bias: Tensor | None, backward: bool, qspec: str, *parts: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], _qspec(qspec).shape[backward])


def _decode(dtype: torch.dtype, qspec: str, *parts: Any) -> Tensor:
    with on_device(device := parts[0].device):
        return _matmul(qspec, device).decode(Parts(*parts), dtype)


def _decode_shape(dtype: torch.dtype, qspec: str, codes: Tensor, *parts: Any) -> Tensor:
    return codes.new_empty(_qspec(qspec).shape, dtype=dtype)


def _rows(index: Tensor, dtype: torch.dtype, qspec: str, *parts: Any) -> Tensor:
    with on_device(device := parts[0].device):
        return _matmul(qspec, device).rows(index, Parts(*parts), dtype)


def _rows_shape(index: Tensor, dtype: torch.dtype, qspec: str, *parts: Any) -> Tensor:
    return index.new_empty(*index.shape, _qspec(qspec).shape[1], dtype=dtype)


def _routed(x: Tensor, expert: Tensor, backward: bool, qspec: str, *parts: Any) -> Tensor:
    check_input(x, _qspec(qspec).shape[not backward], parts[0])
    with on_device(x.device):
        return _matmul(qspec, x.device).routed(x, expert, Parts(*parts), backward)


def _routed_shape(x: Tensor, expert: Tensor, backward: bool, qspec: str, *parts: Any) -> Tensor:
    return x.new_empty(x.shape[0], _qspec(qspec).shape[backward])


def _keep_for_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, ctx.backward_pass, ctx.qspec, *parts = inputs
    ctx.save_for_backward(*parts)


def _linear_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The rounding of activations is passed through."""
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = torch.ops.qconvert.linear(gradient, None, not ctx.backward_pass, ctx.qspec, *ctx.saved_tensors)
    if ctx.needs_input_grad[1]:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(dim=0)
    return of_x, of_bias, None, None, *(None for _ in Parts._fields)


def _keep_for_routed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, expert, ctx.backward_pass, ctx.qspec, *parts = inputs
    ctx.save_for_backward(expert, *parts)


def _routed_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    expert, *parts = ctx.saved_tensors
    of_x = torch.ops.qconvert.routed(gradient, expert, not ctx.backward_pass, ctx.qspec, *parts)
    return of_x, None, None, None, *(None for _ in Parts._fields)


def _define(name: str, arguments: str, function: Any, shape: Any) -> None:
    torch.library.define(f"qconvert::{name}", f"({arguments}, {_WEIGHT}) -> Tensor", lib=_library)
    torch.library.impl(f"qconvert::{name}", "default", function, lib=_library)
    torch.library.register_fake(f"qconvert::{name}", shape, lib=_library)


_define("linear", "Tensor x, Tensor? bias, bool backward", _linear, _linear_shape)
_define("decode", "ScalarType dtype", _decode, _decode_shape)
_define("rows", "Tensor index, ScalarType dtype", _rows, _rows_shape)
_define("routed", "Tensor x, Tensor expert, bool backward", _routed, _routed_shape)
torch.library.register_autograd("qconvert::linear", _linear_gradients, setup_context=_keep_for_linear, lib=_library)
torch.library.register_autograd("qconvert::routed", _routed_gradients, setup_context=_keep_for_routed, lib=_library)
