"""Quantization-aware training: fake quantization around a float matmul, with straight-through gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qconvert.errors import QConvertError
from qconvert.kernels.matmul.constants import is_8bit_operand
from qconvert.planning.recipe import TensorSettings
from qconvert.schemes.presets import PRESETS
from qconvert.schemes.scheme import QuantSpec
from qconvert.training.layers import operators
from qconvert.training.layers.base import Layer
from qconvert.training.layers.rounding import scheme_of

RoundingHook = Callable[[str, str, Tensor, Tensor], None]
"""Called with the name of a `Precision` field, its scheme, and the matrix before and after rounding."""
_ACTIVATIONS = {PRESETS["int8-row"]: "int8", PRESETS["fp8"]: "fp8"}


@dataclass(frozen=True, kw_only=True)
class Precision:
    """The scheme of each tensor of a layer, such as "int4:32" or "fp8:128x128". None leaves a tensor unquantized.

    The weight and its gradient are [out, in]. The others are [tokens, features]. Gradients are rounded stochastically.
    """

    input: str | None = None
    weight: str | None = None
    output: str | None = None
    output_gradient: str | None = None
    input_gradient: str | None = None
    weight_gradient: str | None = None

    def __post_init__(self) -> None:
        for name, scheme in vars(self).items():
            if isinstance(scheme, str):
                scheme_of(scheme)
            elif scheme is not None:
                raise QConvertError(f"The precision of '{name}' must be a scheme name or None, not {scheme!r}.")


DEFAULT_PRECISION = Precision(weight="nf4")


def validate_precision(precision: object) -> Precision:
    if not isinstance(precision, Precision):
        raise QConvertError(f"Expected a precision like Precision(weight='int4'), not {precision!r}.")
    return precision


def _fake_quantize(matrix: Tensor, name: str, precision: Precision, observer: RoundingHook | None) -> Tensor:
    if (scheme := getattr(precision, name)) is None:
        return matrix
    # Only gradients are random, so activation checkpointing recomputes the same values. A CPU seed avoids a GPU sync.
    seed = torch.randint(2**31 - 1, (), device="cpu") if name.endswith("gradient") else None
    rounded: Tensor = operators.round_trip(matrix, scheme, seed)
    if observer is not None:
        observer(name, scheme, matrix, rounded)
    return rounded


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, precision: Precision, observer: RoundingHook | None
    ) -> Tensor:
        ctx.settings = settings = precision, observer
        x, weight = _fake_quantize(x, "input", *settings), _fake_quantize(weight, "weight", *settings).to(x.dtype)
        ctx.save_for_backward(weight if ctx.needs_input_grad[0] else None, x if ctx.needs_input_grad[1] else None)
        y = nn.functional.linear(x, weight, None if bias is None else bias.to(x.dtype))
        return _fake_quantize(y, "output", *settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, x = ctx.saved_tensors
        grad_input = grad_weight = None
        grad_bias = grad_output.sum(dim=0) if ctx.needs_input_grad[2] else None
        grad_output = _fake_quantize(grad_output, "output_gradient", *ctx.settings)
        if ctx.needs_input_grad[0]:
            grad_input = _fake_quantize(grad_output @ weight, "input_gradient", *ctx.settings)
        if ctx.needs_input_grad[1]:
            grad_weight = _fake_quantize(grad_output.T @ x, "weight_gradient", *ctx.settings)
        return grad_input, grad_weight, grad_bias, None, None


class BlockQuantized(Layer):
    precision: Precision
    observer: RoundingHook | None = None

    def quantize_settings(self) -> TensorSettings | None:
        """Input quantization is kept only if the 8-bit matmul has that scheme and can use the weight's codes as is."""
        weight, input_scheme = self.precision.weight, self.precision.input
        if weight is None:
            return None
        activations = _ACTIVATIONS.get(scheme_of(input_scheme)) if input_scheme else None
        supported = is_8bit_operand(QuantSpec(scheme_of(weight), (1, 1), activations=activations))
        return TensorSettings(weight, activations=activations if supported else None)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = _LinearFunction.apply(x, weight, bias, self.precision, self.observer)  # type: ignore[no-untyped-call]
        return y

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles leave out the hook that a `Recorder` has installed."""
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {key: value for key, value in state.items() if key != "observer"}

    def extra_repr(self) -> str:
        schemes = (f"{name}={scheme}" for name, scheme in vars(self.precision).items() if scheme)
        return ", ".join(filter(None, [super().extra_repr(), *schemes]))


class BlockQuantizedLinear(BlockQuantized, nn.Linear):
    """An `nn.Linear` that fake-quantizes its tensors as `precision` says. The default rounds the weight to nf4."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None,
        *, precision: Precision = DEFAULT_PRECISION,
    ) -> None:  # fmt: skip
        super().__init__(in_features, out_features, bias, device, dtype)
        self.precision = validate_precision(precision)
