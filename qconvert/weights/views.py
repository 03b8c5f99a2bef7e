"""Converting between a source tensor and the [out, in] matrix that is quantized, and applying folded scales."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.checkpoint.entry import TRANSPOSED, Fold, ManifestEntry, matrix_shape


def to_matrix(tensor: Tensor, view: str) -> Tensor:
    """The contiguous matrix [out, in]. float64 becomes float32, since the kernels do not take it."""
    shape = matrix_shape(tuple(tensor.shape), view)
    matrix = (tensor.mT if view == TRANSPOSED else tensor).contiguous().view(shape)
    return matrix.float() if matrix.dtype == torch.float64 else matrix


def from_matrix(matrix: Tensor, entry: ManifestEntry) -> Tensor:
    return to_source_shape(matrix, entry.source.shape, entry.view)


def to_source_shape(matrix: Tensor, shape: tuple[int, ...], view: str) -> Tensor:
    if view == TRANSPOSED:
        return matrix.view(*shape[:-2], shape[-1], shape[-2]).mT.contiguous()
    return matrix.view(shape)


@dataclass(frozen=True)
class FoldScales:
    """The loaded vectors of a `Fold`: rows are multiplied by `rows`, and columns divided by `columns`.

    Results are float32, or float64 for a float64 tensor.
    """

    rows: Tensor | None = None
    columns: Tensor | None = None
    offset: int = 0

    @classmethod
    def of(cls, fold: Fold, vectors: Mapping[str, bytes], device: torch.device) -> "FoldScales":
        rows, columns = (
            None if name is None else torch.frombuffer(bytearray(vectors[name]), dtype=torch.float32).to(device)
            for name in (fold.rows, fold.columns)
        )
        return cls(rows, columns, fold.offset)

    def of_rows(self, rows: slice) -> "FoldScales":
        return self if self.rows is None else FoldScales(self.rows[rows], self.columns, self.offset)

    def apply(self, tensor: Tensor) -> Tensor:
        return self._scaled(tensor, undo=False)

    def undo(self, tensor: Tensor) -> Tensor:
        return self._scaled(tensor, undo=True)

    def _scaled(self, tensor: Tensor, undo: bool) -> Tensor:
        result = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
        if self.offset:
            result += self.offset
        if self.rows is not None:
            (result.div_ if undo else result.mul_)(self.rows.view(-1, *[1] * (tensor.dim() - 1)))
        if self.columns is not None:
            (result.mul_ if undo else result.div_)(self.columns)
        return result.sub_(self.offset) if self.offset else result
