"""Converting between a source tensor and the [out, in] matrix that is quantized, and applying folded scales."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.checkpoint.entry import ROWS_FIRST, TRANSPOSED, Fold, ManifestEntry, matrix_shape
from qconvert.weights.transform import by_matrix


def to_matrix(tensor: Tensor, view: str) -> Tensor:
    """The contiguous matrix [out, in]. float64 becomes float32, since the kernels do not take it."""
    shape = matrix_shape(tuple(tensor.shape), view)
    matrix = (tensor.mT if view == TRANSPOSED else tensor).contiguous().view(shape)
    return matrix.float() if matrix.dtype == torch.float64 else matrix


def joined(stack: Tensor, view: str) -> Tensor:
    """Tensors [tensors, *shape] as one tensor, whose matrix is their matrices stacked along the rows."""
    return stack.flatten(0, 1) if view == ROWS_FIRST else stack


def from_matrix(matrix: Tensor, entry: ManifestEntry) -> Tensor:
    return to_source_shape(matrix, entry.source.shape, entry.view)


def to_source_shape(matrix: Tensor, shape: tuple[int, ...], view: str) -> Tensor:
    if view == TRANSPOSED:
        return matrix.view(*shape[:-2], shape[-1], shape[-2]).mT.contiguous()
    return matrix.view(shape)


def _loaded(vectors: Sequence[bytes], device: torch.device) -> Tensor | None:
    return torch.frombuffer(bytearray().join(vectors), dtype=torch.float32).to(device) if vectors else None


@dataclass(frozen=True)
class FoldScales:
    """The loaded vectors of a `Fold`: rows are multiplied by `rows`, and columns divided by `columns`.

    For a stack of matrices, `columns` is [matrices, in]. Results are float32, or float64 for a float64 tensor.
    """

    rows: Tensor | None = None
    columns: Tensor | None = None
    offset: int = 0

    @classmethod
    def of(cls, fold: Fold, vectors: Mapping[str, bytes], device: torch.device) -> "FoldScales":
        rows, columns = (_loaded([vectors[name]] if name else [], device) for name in (fold.rows, fold.columns))
        return cls(rows, columns, fold.offset)

    @classmethod
    def of_stack(
        cls, entries: Sequence[ManifestEntry], vectors: Mapping[str, bytes], device: torch.device
    ) -> "FoldScales | None":
        """For tensors that are stacked along the rows. Their folds differ only in the vectors' names."""
        folds = [entry.fold for entry in entries if entry.fold]
        if len(folds) < 2:
            return cls.of(folds[0], vectors, device) if folds else None
        rows = _loaded([vectors[fold.rows] for fold in folds if fold.rows], device)
        columns = _loaded([vectors[fold.columns] for fold in folds if fold.columns], device)
        return cls(rows, None if columns is None else columns.view(len(folds), -1), folds[0].offset)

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
            (Tensor.mul_ if undo else Tensor.div_)(*by_matrix(result, self.columns))
        return result.sub_(self.offset) if self.offset else result
