"""The base class of the training layers."""

from typing import Any, ClassVar

from torch import Tensor, nn

from qconvert.checkpoint.entry import ROWS_FIRST, TRANSPOSED
from qconvert.nn.operators import autocast_input, check_input
from qconvert.planning.recipe import TensorSettings


class Layer(nn.Module):
    """A mixin that replaces a float layer's `forward`. The parameters remain those of the float layer."""

    float_class: ClassVar[type[nn.Module]] = nn.Linear
    view: ClassVar[str] = ROWS_FIRST
    weight: Any
    bias: Any

    def matrix(self) -> Tensor:
        """The weight as [out, in]."""
        weight: Tensor = self.weight
        return weight.T if self.view == TRANSPOSED else weight

    def quantize_settings(self) -> TensorSettings | None:
        """The `quantize` settings that round the weight as this layer does, or None if it does not round it."""
        raise NotImplementedError

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Non-empty `x` [tokens, in] and `weight` [out, in] give [tokens, out], in the dtype of `x`."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.matrix(), self.bias
        out_features, in_features = weight.shape
        if not (input.numel() and out_features):
            return nn.functional.linear(input, weight, bias)
        check_input(input, in_features, weight)
        y = self._linear(autocast_input(input).reshape(-1, in_features), weight, bias)
        return y if input.dim() == 2 else y.view(*input.shape[:-1], out_features)
