"""What the training layers have in common."""

from typing import Any, ClassVar

from torch import Tensor, nn

from qconvert.checkpoint.entry import ROWS_FIRST, TRANSPOSED
from qconvert.nn.operators import autocast_input, check_input
from qconvert.planning.recipe import Settings


class Layer(nn.Module):
    """Goes before a float layer's class, and replaces only its `forward`: the parameters stay that layer's."""

    float_class: ClassVar[type[nn.Module]] = nn.Linear
    view: ClassVar[str] = ROWS_FIRST
    weight: Any
    bias: Any

    def matrix(self) -> Tensor:
        """The weight as [out, in]."""
        weight: Tensor = self.weight
        return weight.T if self.view == TRANSPOSED else weight

    def stored_as(self) -> Settings | None:
        """The converter's options that round the weight as this layer does. None if it does not."""
        raise NotImplementedError

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """For matrices that are not empty. The result has the type of `x`."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.matrix(), self.bias
        rows, columns = weight.shape
        if not (input.numel() and rows):
            return nn.functional.linear(input, weight, bias)
        check_input(input, columns, weight)
        y = self._product(autocast_input(input).reshape(-1, columns), weight, bias)
        return y if input.dim() == 2 else y.view(*input.shape[:-1], rows)
