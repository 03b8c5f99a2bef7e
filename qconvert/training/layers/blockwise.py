"""Quantization-aware training: each tensor around a float product is rounded, and gradients pass straight through."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qconvert.errors import QConvertError
from qconvert.kernels.matmul.constants import is_eight_bit_operand
from qconvert.planning.recipe import Settings
from qconvert.schemes.presets import PRESETS
from qconvert.schemes.scheme import QuantSpec
from qconvert.training.layers import operators
from qconvert.training.layers.base import Layer
from qconvert.training.layers.rounding import scheme_of

Observer = Callable[[str, str, Tensor, Tensor], None]
"""Takes a field of `Precision`, its scheme, and a matrix before and after rounding."""
_ACTIVATIONS = {PRESETS["int8-row"]: "int8", PRESETS["fp8"]: "fp8"}


@dataclass(frozen=True, kw_only=True)
class Precision:
    """A scheme for each tensor of a layer, such as "int4:32" or "fp8:128x128". None leaves that tensor as it is.

    The weight and its gradient are [out, in]. The others have a row for each token. Gradients round stochastically.
    """

    input: str | None = None
    weight: str | None = None
    output: str | None = None
    output_gradient: str | None = None
    input_gradient: str | None = None
    weight_gradient: str | None = None

    def __post_init__(self) -> None:
        for name, text in vars(self).items():
            if isinstance(text, str):
                scheme_of(text)
            elif text is not None:
                raise QConvertError(f"The precision of '{name}' is a scheme's name or None, not {text!r}.")


DEFAULT = Precision(weight="nf4")


def checked_precision(precision: object) -> Precision:
    if not isinstance(precision, Precision):
        raise QConvertError(f"A precision is given like Precision(weight='int4'), not as {precision!r}.")
    return precision


def _rounded(matrix: Tensor, name: str, precision: Precision, observer: Observer | None) -> Tensor:
    if (text := getattr(precision, name)) is None:
        return matrix
    # Only the backward pass draws, so a checkpointed forward pass repeats. On the CPU, so that no GPU is waited for.
    seed = torch.randint(2**31 - 1, (), device="cpu") if name.endswith("gradient") else None
    rounded: Tensor = operators.round_trip(matrix, text, seed)
    if observer is not None:
        observer(name, text, matrix, rounded)
    return rounded


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, precision: Precision, observer: Observer | None
    ) -> Tensor:
        ctx.how = how = precision, observer
        x, weight = _rounded(x, "input", *how), _rounded(weight, "weight", *how).to(x.dtype)
        ctx.save_for_backward(weight if ctx.needs_input_grad[0] else None, x if ctx.needs_input_grad[1] else None)
        return _rounded(nn.functional.linear(x, weight, None if bias is None else bias.to(x.dtype)), "output", *how)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, x = ctx.saved_tensors
        of_x = of_weight = None
        of_bias = gradient.sum(dim=0) if ctx.needs_input_grad[2] else None
        gradient = _rounded(gradient, "output_gradient", *ctx.how)
        if ctx.needs_input_grad[0]:
            of_x = _rounded(gradient @ weight, "input_gradient", *ctx.how)
        if ctx.needs_input_grad[1]:
            of_weight = _rounded(gradient.T @ x, "weight_gradient", *ctx.how)
        return of_x, of_weight, of_bias, None, None


class BlockQuantized(Layer):
    precision: Precision
    observer: Observer | None = None

    def stored_as(self) -> Settings | None:
        """The input's rounding is kept where a loaded model has the same one, and takes the codes as they are."""
        weight, tokens = self.precision.weight, self.precision.input
        if weight is None:
            return None
        kind = _ACTIVATIONS.get(scheme_of(tokens)) if tokens else None
        kept = is_eight_bit_operand(QuantSpec(scheme_of(weight), (1, 1), activations=kind))
        return Settings(weight, activations=kind if kept else None)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = _Product.apply(x, weight, bias, self.precision, self.observer)  # type: ignore[no-untyped-call]
        return y

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not recorded."""
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {key: value for key, value in state.items() if key != "observer"}

    def extra_repr(self) -> str:
        schemes = (f"{name}={text}" for name, text in vars(self.precision).items() if text)
        return ", ".join(filter(None, [super().extra_repr(), *schemes]))


class BlockQuantizedLinear(BlockQuantized, nn.Linear):
    """An `nn.Linear` that simulates the schemes in `precision`. By default its weight is rounded to nf4."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None,
        *, precision: Precision = DEFAULT,
    ) -> None:  # fmt: skip
        super().__init__(in_features, out_features, bias, device, dtype)
        self.precision = checked_precision(precision)
