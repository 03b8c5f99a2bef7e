"""The `torch.library` operators, through which autograd and `torch.compile` see a quantized weight.

An operator takes only tensors and plain values, so a weight is passed as its `Parts` and its QuantSpec as JSON.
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

_WEIGHT_SCHEMA = "str form, Tensor codes, Tensor scale, " + ", ".join(f"Tensor? {name}" for name in Parts._fields[2:])
_MAX_CACHED_LAUNCHES = 4096
"""The cache's size limit for one QuantSpec. Offloaded weights get new addresses on every call."""
_library = torch.library.Library("qconvert", "DEF")  # type: ignore[no-untyped-call]


class Operators:
    """Calls the operators for weights of one QuantSpec. It holds no tensors."""

    def __init__(self, qspec: QuantSpec) -> None:
        self.qspec, self._columns = qspec, qspec.shape[1]
        self._text = json.dumps(qspec.to_json())
        self._repeats: dict[tuple[object, ...], Callable[[Tensor], Tensor]] = {}
        """Cached kernel launches, by `_launch_key`."""

    def linear(self, x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`, for any rank and strides. Gradients reach `x` and `bias`."""
        x = autocast_input(x)
        if _can_skip_dispatcher(x, bias):
            if launch := self._repeats.get(key := _launch_key(x, parts, bias)):
                return launch(x)
            device = x.device
            fits = x.dim() and x.size(-1) == self._columns and parts.codes.device == device and x.is_floating_point()
            if fits and (x.is_cpu or device.index == torch.cuda.current_device()):
                return self._linear_direct(key, x, parts, bias)
        y: Tensor = torch.ops.qconvert.linear(x, bias, False, self._text, *parts)
        return y

    def _linear_direct(self, key: tuple[object, ...], x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        matmul = _matmul(self._text, x.device)
        y = matmul.linear(x, parts, bias)
        if launch := matmul.cached_launch(x, parts, bias, y):
            if len(self._repeats) >= _MAX_CACHED_LAUNCHES:
                self._repeats.clear()
            self._repeats[key] = launch
        return y

    def decode(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        """The dequantized [out, in] matrix."""
        matrix: Tensor = torch.ops.qconvert.decode(dtype, self._text, *parts)
        return matrix

    def rows(self, index: Tensor, parts: Parts, dtype: torch.dtype) -> Tensor:
        """`weight[index]`."""
        picked: Tensor = torch.ops.qconvert.rows(index, dtype, self._text, *parts)
        return picked

    def routed(self, x: Tensor, expert: Tensor, parts: Parts) -> Tensor:
        """Row i of the matrix `x` times the weight of `expert[i]`, or zeros if there is no such expert.

        The QuantSpec describes one expert. Each part has a leading expert axis, with stride 0 if the part is shared.
        """
        y: Tensor = torch.ops.qconvert.routed(autocast_input(x), expert, False, self._text, *parts)
        return y


def autocast_input(x: Tensor) -> Tensor:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x


def _can_skip_dispatcher(x: Tensor, bias: Tensor | None) -> bool:
    """Whether no compiler, tracer or autograd needs to see the operator. Dispatch costs more than a 1-token gemv."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and (x.is_cuda or (x.is_cpu and not torch._C._are_functorch_transforms_active()))
        and not (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
        and not is_in_torch_dispatch_mode()
        and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    )


def _launch_key(x: Tensor, parts: Parts, bias: Tensor | None) -> tuple[object, ...]:
    """Everything that a launch depends on, except the input's address. Generation repeats it for every token."""
    return (
        x.shape, x.is_contiguous(), x.dtype, x.data_ptr() & 15, x.get_device(),
        x.is_cuda and torch.cuda.current_device(),
        None if bias is None else (bias.data_ptr(), bias.dtype, bias.is_contiguous()),
        *[(part.data_ptr(), part.dtype) for part in parts if part is not None],
    )  # fmt: skip


@cache
def _matmul(qspec_json: str, device: torch.device) -> Matmul:
    return Matmul(_qspec(qspec_json), device, gpu_info(device))


@cache
def _qspec(qspec_json: str) -> QuantSpec:
    return QuantSpec.from_json(json.loads(qspec_json))


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, wherever the tensors are."""
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else nullcontext()


def check_input(x: Tensor, columns: int, weight: Tensor) -> None:
    """Reject input that the kernels, which do no checks of their own, would read out of bounds."""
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
    return y.detach()  # if it is a view, autograd would reject an in-place operation on it, such as a ReLU


def _linear_fake(x: Tensor, bias: Tensor | None, backward: bool, qspec: str, *parts: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], _qspec(qspec).shape[backward])


def _decode(dtype: torch.dtype, qspec: str, *parts: Any) -> Tensor:
    with on_device(device := parts[0].device):
        return _matmul(qspec, device).decode(Parts(*parts), dtype)


def _decode_fake(dtype: torch.dtype, qspec: str, codes: Tensor, *parts: Any) -> Tensor:
    return codes.new_empty(_qspec(qspec).shape, dtype=dtype)


def _rows(index: Tensor, dtype: torch.dtype, qspec: str, *parts: Any) -> Tensor:
    with on_device(device := parts[0].device):
        return _matmul(qspec, device).rows(index, Parts(*parts), dtype)


def _rows_fake(index: Tensor, dtype: torch.dtype, qspec: str, *parts: Any) -> Tensor:
    return index.new_empty(*index.shape, _qspec(qspec).shape[1], dtype=dtype)


def _routed(x: Tensor, expert: Tensor, backward: bool, qspec: str, *parts: Any) -> Tensor:
    check_input(x, _qspec(qspec).shape[not backward], parts[0])
    with on_device(x.device):
        return _matmul(qspec, x.device).routed(x, expert, Parts(*parts), backward)


def _routed_fake(x: Tensor, expert: Tensor, backward: bool, qspec: str, *parts: Any) -> Tensor:
    return x.new_empty(x.shape[0], _qspec(qspec).shape[backward])


def _linear_setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, ctx.backward_pass, ctx.qspec, *parts = inputs
    ctx.save_for_backward(*parts)


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Activation quantization uses the straight-through estimator."""
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = torch.ops.qconvert.linear(gradient, None, not ctx.backward_pass, ctx.qspec, *ctx.saved_tensors)
    if ctx.needs_input_grad[1]:
        grad_bias = gradient.reshape(-1, gradient.shape[-1]).sum(dim=0)
    return grad_x, grad_bias, None, None, *(None for _ in Parts._fields)


def _routed_setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, expert, ctx.backward_pass, ctx.qspec, *parts = inputs
    ctx.save_for_backward(expert, *parts)


def _routed_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    expert, *parts = ctx.saved_tensors
    grad_x = torch.ops.qconvert.routed(gradient, expert, not ctx.backward_pass, ctx.qspec, *parts)
    return grad_x, None, None, None, *(None for _ in Parts._fields)


def _define(name: str, arguments: str, function: Any, shape: Any) -> None:
    torch.library.define(f"qconvert::{name}", f"({arguments}, {_WEIGHT_SCHEMA}) -> Tensor", lib=_library)
    torch.library.impl(f"qconvert::{name}", "default", function, lib=_library)
    torch.library.register_fake(f"qconvert::{name}", shape, lib=_library)


_define("linear", "Tensor x, Tensor? bias, bool backward", _linear, _linear_fake)
_define("decode", "ScalarType dtype", _decode, _decode_fake)
_define("rows", "Tensor index, ScalarType dtype", _rows, _rows_fake)
_define("routed", "Tensor x, Tensor expert, bool backward", _routed, _routed_fake)
torch.library.register_autograd("qconvert::linear", _linear_backward, setup_context=_linear_setup_context, lib=_library)
torch.library.register_autograd("qconvert::routed", _routed_backward, setup_context=_routed_setup_context, lib=_library)
