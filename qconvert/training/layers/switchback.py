"""SwitchBack (arXiv 2304.13013): int8 for the output and the input's gradient, floats for the weight's gradient.

That last product sums over all tokens, which is where rounding errors would pile up.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qconvert.errors import QConvertError
from qconvert.planning.recipe import Settings
from qconvert.training.layers import operators
from qconvert.training.layers.base import Layer

FORMS = ("global", "rowwise", "memory-saving")


def checked_form(form: object) -> str:
    if not isinstance(form, str) or form not in FORMS:
        raise QConvertError(f"SwitchBack has no form {form!r}. Choose from: {', '.join(FORMS)}.")
    return form


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rowwise: bool, saving: bool) -> Tensor:
        of_rows = of_columns = operators.weight_scales(weight, rowwise)
        if rowwise:
            of_rows, of_columns = of_rows[: weight.shape[0]], of_rows[weight.shape[0] :]
        line, line_scales = operators.round_tokens(x)
        codes = operators.round_weight(weight, of_rows, False)
        y: Tensor = operators.multiply(line, line_scales, codes, of_rows, bias, x.dtype)

        kept_weight = kept_x = kept_scales = None
        if ctx.needs_input_grad[0]:
            kept_weight = operators.round_weight(weight, of_columns, True) if saving else weight
        if ctx.needs_input_grad[1]:
            kept_x, kept_scales = (line, line_scales) if saving else (x, None)
        ctx.saving = saving
        ctx.save_for_backward(kept_weight, of_columns, kept_x, kept_scales)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, of_columns, x, x_scales = ctx.saved_tensors
        gradient = gradient.contiguous()
        of_x = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            codes = weight if ctx.saving else operators.round_weight(weight, of_columns, True)
            of_x = operators.multiply(*operators.round_tokens(gradient), codes, of_columns, None, gradient.dtype)
        if ctx.needs_input_grad[1]:
            of_weight = gradient.T @ (operators.restore_tokens(x, x_scales, gradient.dtype) if ctx.saving else x)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum(dim=0)
        return of_x, of_weight, of_bias, None, None


class SwitchBack(Layer):
    form: str

    def stored_as(self) -> Settings:
        return Settings("int8-row" if self.form == "rowwise" else "int8-global", activations="int8")

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        saving = checked_form(self.form) == "memory-saving" and torch.is_grad_enabled()
        y: Tensor = _Product.apply(x, weight, bias, self.form == "rowwise", saving)  # type: ignore[no-untyped-call]
        return y

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"form={self.form}"]))


class SwitchBackLinear(SwitchBack, nn.Linear):
    """An `nn.Linear` whose output and input gradient are int8 products.

    The weight has one scale in the form "global", and one for each row or column in "rowwise". "memory-saving" is
    global too, and keeps only the int8 input and weight for the backward pass.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None,
        *, form: str = "global",
    ) -> None:  # fmt: skip
        super().__init__(in_features, out_features, bias, device, dtype)
        self.form = checked_form(form)
