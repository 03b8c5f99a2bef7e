"""The input transform of a layer: per-channel scales, a new order of the channels, then a block Hadamard rotation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.kernels.hadamard import hadamard_segments, rotate
from qconvert.schemes.scheme import QuantSpec


def reorder_columns(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """View the last axis as [*order, rest], and swap the first two of those axes. The reversed `order` undoes it."""
    return tensor.unflatten(-1, (*order, -1)).transpose(-3, -2).flatten(-3) if order else tensor  # type: ignore[no-untyped-call]


def by_matrix(stack: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Views that broadcast a vector [in], or one for each matrix of a stack [matrices, in], over the rows."""
    if vectors.dim() == 1:
        return stack, vectors
    return stack.view(len(vectors), -1, stack.shape[-1]), vectors[:, None]


@dataclass(frozen=True)
class InputTransform:
    """An invertible matrix T [in, in]. A layer computes `(x @ T) @ apply(W).T`, which equals `x @ W.T`.

    The default is the identity.
    """

    column_scale: Tensor | None = None
    """[in], or [matrices, in] for a stack. It multiplies the layer's input, and divides the weight's columns."""
    hadamard: int = 0
    """The largest block of columns that is rotated together, or 0 for no rotation."""
    column_order: tuple[int, ...] = ()
    """See `reorder_columns`."""
    matrices: int = 1
    """The number of matrices that are stacked along the weight's rows."""

    @classmethod
    def from_tensors(cls, qspec: QuantSpec, tensors: Mapping[str, Tensor]) -> InputTransform:
        return cls(tensors.get("column_scale"), qspec.hadamard, qspec.column_order)

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint stores of it, by part name."""
        return {} if self.column_scale is None else {"column_scale": self.column_scale}

    def __bool__(self) -> bool:
        return self.column_scale is not None or self.hadamard > 0 or bool(self.column_order)

    def apply(self, weight: Tensor) -> Tensor:
        """The matrix [out, in] that is quantized in place of `weight`."""
        if self.column_scale is not None:
            weight = torch.div(*by_matrix(weight, self.column_scale.float())).view(weight.shape)
        weight = reorder_columns(weight, self.column_order)
        return self._rotated(weight) if self.hadamard else weight

    def invert(self, matrix: Tensor) -> Tensor:
        """The inverse of `apply`. It may overwrite `matrix`, which is float32 unless the transform only scales."""
        if self.hadamard:
            matrix = self._rotated(matrix)
        matrix = reorder_columns(matrix, self.column_order[::-1])
        if self.column_scale is not None:
            Tensor.mul_(*by_matrix(matrix, self.column_scale))
        return matrix

    def _rotated(self, weight: Tensor) -> Tensor:
        """One matrix at a time, since the order in which BLAS adds may depend on the number of rows."""
        if self.matrices == 1:
            return rotate(weight.float(), self.hadamard)
        return torch.cat([rotate(matrix, self.hadamard) for matrix in weight.float().chunk(self.matrices)])

    def apply_to_inputs(self, x: Tensor) -> Tensor:
        """`x @ T`, for a float32 matrix [tokens, in]."""
        if self.column_scale is not None:
            x = x * self.column_scale.float()
        x = reorder_columns(x, self.column_order)
        return rotate(x, self.hadamard) if self.hadamard else x

    def error_gains(self, gains: Tensor) -> Tensor:
        """How much `invert`, followed by the float64 column factors `gains`, multiplies each squared error.

        `gains` and the result are [in], or [matrices, in].
        """
        if self.column_scale is not None:
            gains = gains * self.column_scale.double()
        squares = reorder_columns(gains * gains, self.column_order)
        for columns, size in hadamard_segments(gains.shape[-1], self.hadamard) if self.hadamard else ():
            blocks = squares[..., columns].view(*squares.shape[:-1], -1, size)
            blocks.copy_(blocks.mean(dim=-1, keepdim=True))
        return squares
