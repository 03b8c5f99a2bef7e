"""A quantized weight as plain tensors, which can be passed to `torch.library` operators and to kernels."""

from typing import NamedTuple

from torch import Tensor


class Parts(NamedTuple):
    """The tensors of the native layout, in their stored shapes and dtypes. Nothing is repacked."""

    codes: Tensor
    scale: Tensor
    scale_scale: Tensor | None = None
    zero: Tensor | None = None
    column_scale: Tensor | None = None
    up: Tensor | None = None
    down: Tensor | None = None
