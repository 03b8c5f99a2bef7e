"""SwitchBack (arXiv 2304.13013): int8 matmuls for the output and input gradient, float for the weight gradient.

The weight gradient sums over all tokens, so its rounding errors would accumulate the most.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qconvert.errors import QConvertError
from qconvert.planning.recipe import TensorSettings
from qconvert.training.layers import operators
from qconvert.training.layers.base import Layer

FORMS = ("global", "rowwise", "memory-saving")


def validate_form(form: object) -> str:
    if not isinstance(form, str) or form not in FORMS:
        raise QConvertError(f"SwitchBack has no form {form!r}. Choose from: {', '.join(FORMS)}.")
    return form


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rowwise: bool, save_memory: bool) -> Tensor:
        row_scales = column_scales = operators.weight_scales(weight, rowwise)
        if rowwise:
            row_scales, column_scales = row_scales[: weight.shape[0]], row_scales[weight.shape[0] :]
        x_codes, x_scales = operators.quantize_per_token(x)
        codes = operators.round_weight(weight, row_scales, False)
        y: Tensor = operators.multiply(x_codes, x_scales, codes, row_scales, bias, x.dtype)

        saved_weight = saved_x = saved_x_scales = None
        if ctx.needs_input_grad[0]:
            saved_weight = operators.round_weight(weight, column_scales, True) if save_memory else weight
        if ctx.needs_input_grad[1]:
            saved_x, saved_x_scales = (x_codes, x_scales) if save_memory else (x, None)
        ctx.save_memory = save_memory
        ctx.save_for_backward(saved_weight, column_scales, saved_x, saved_x_scales)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, column_scales, x, x_scales = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_input = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            codes = weight if ctx.save_memory else operators.round_weight(weight, column_scales, True)
            grad_input = operators.multiply(
                *operators.quantize_per_token(grad_output), codes, column_scales, None, grad_output.dtype
            )
        if ctx.needs_input_grad[1]:
            grad_weight = grad_output.T @ (
                operators.dequantize_per_token(x, x_scales, grad_output.dtype) if ctx.save_memory else x
            )
        if ctx.needs_input_grad[2]:
            grad_bias = grad_output.sum(dim=0)
        return grad_input, grad_weight, grad_bias, None, None


class SwitchBack(Layer):
    form: str

    def quantize_settings(self) -> TensorSettings:
        return TensorSettings("int8-row" if self.form == "rowwise" else "int8-global", activations="int8")

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        save_memory = validate_form(self.form) == "memory-saving" and torch.is_grad_enabled()
        y: Tensor = _LinearFunction.apply(x, weight, bias, self.form == "rowwise", save_memory)  # type: ignore[no-untyped-call]
        return y

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"form={self.form}"]))


class SwitchBackLinear(SwitchBack, nn.Linear):
    """An `nn.Linear` that computes its output and input gradient with int8 matmuls.

    The weight has a per-tensor scale in the form "global", and per-row or per-column scales in "rowwise".
    "memory-saving" is like "global", but saves only the int8 input and weight for the backward pass.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None,
        *, form: str = "global",
    ) -> None:  # fmt: skip
        super().__init__(in_features, out_features, bias, device, dtype)
        self.form = validate_form(form)
