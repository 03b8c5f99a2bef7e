"""A base model's tensor with an adapter's update, which is applied each time that the tensor is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import COLUMNS_LAST, ROWS_FIRST, TRANSPOSED, matrix_shape
from qconvert.containers.dtypes import DTYPE_BITS
from qconvert.containers.safetensors import TensorLocation
from qconvert.layouts.quantized_tensor import OpaqueFormat, QuantizedTensor

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels

    Parts = Mapping[str, Tensor]

BASE = "base"
"""The part that holds the tensor before the update."""


@dataclass(frozen=True)
class Update:
    """Changes a tensor's values. This base class only casts them to `dtype`."""

    dtype: str

    def __call__(self, parts: Parts, _: Kernels) -> Tensor:
        base = parts[BASE]
        return self.merged(base.reshape(matrix_shape(tuple(base.shape) or (1,), self.view)), parts, 0, self.view)

    @property
    def view(self) -> str:
        """The view in which a whole tensor is updated. It keeps the order of the values."""
        return ROWS_FIRST

    def splits(self, shape: tuple[int, ...], view: str) -> bool:
        """Whether some rows of the tensor's matrix in this view can be updated without the others."""
        return True

    def merged(self, rows: Tensor, parts: Parts, start: int, view: str) -> Tensor:
        """The updated rows of the matrix in `view`, which begin at row `start`. `rows` may be overwritten."""
        from qconvert.weights.quantized import TORCH_DTYPES

        wide = rows.double() if self.dtype == "F64" else rows.float()
        self._apply(wide, parts, start, view)
        return wide.to(TORCH_DTYPES[self.dtype])

    def _apply(self, rows: Tensor, parts: Parts, start: int, view: str) -> None:
        pass


@dataclass(frozen=True)
class LowRank(Update):
    """Adds `scaling * up @ down`. With the part `magnitude` (DoRA), each output's weights are then scaled to that norm.

    `down` is [experts * rank, in], by expert. `up` is [out, rank * experts], by rank.
    """

    scaling: float
    transposed: bool = False
    """Whether the tensor is [in, out], as an embedding and GPT-2's Conv1D are."""
    normalized: bool = False
    experts: int = 0
    """The number of experts in `up`, or 0 if the layer has none."""
    expert: int | None = None
    """Set if the tensor is a single expert's matrix. `down` then has only that expert's rows."""
    first_row: int = 0
    """Where that matrix starts among the expert's rows, which may hold both the gate and the up projection."""

    @property
    def view(self) -> str:
        return COLUMNS_LAST if self.experts else ROWS_FIRST

    def splits(self, shape: tuple[int, ...], view: str) -> bool:
        has_view = len(shape) == 2 or view == self.view or (view == TRANSPOSED and bool(self.experts))
        return has_view and not (self.normalized and self._rows_are_inputs(view))

    def _rows_are_inputs(self, view: str) -> bool:
        return self.transposed != (view == TRANSPOSED)

    def _apply(self, rows: Tensor, parts: Parts, start: int, view: str) -> None:
        left = parts["up"].reshape(len(parts["up"]), -1, self.experts or 1).permute(2, 0, 1)  # [experts, out, rank]
        left = left if self.expert is None else left[self.expert, None]
        right = parts["down"].reshape(len(left), left.shape[2], -1)  # [experts, rank, in]
        if self._rows_are_inputs(view):
            left, right = right.mT, left.mT
        start += self.first_row
        height, stop = left.shape[1], start + len(rows)
        for index in range(start // height, (stop - 1) // height + 1):
            first, last = max(start, index * height), min(stop, (index + 1) * height)
            delta = left[index, first - index * height : last - index * height].to(rows) @ right[index].to(rows)
            rows[first - start : last - start] += delta.mul_(self.scaling)
        if self.normalized and self._rows_are_inputs(view):
            rows *= parts["magnitude"].view(1, -1) / rows.norm(dim=0, keepdim=True)
        elif self.normalized:
            rows *= parts["magnitude"].view(-1, 1)[start:stop] / rows.norm(dim=1, keepdim=True)


@dataclass(frozen=True)
class BiasShift(Update):
    """Adds `scaling * shift` to a bias."""

    scaling: float

    def _apply(self, rows: Tensor, parts: Parts, start: int, view: str) -> None:
        rows += parts["shift"].view(-1, 1) * self.scaling


@dataclass(frozen=True)
class TokenRows(Update):
    """Replaces the embeddings of `tokens` with the part `rows`."""

    tokens: tuple[int, ...]

    def _apply(self, rows: Tensor, parts: Parts, start: int, view: str) -> None:
        inside = [index for index, token in enumerate(self.tokens) if start <= token < start + len(rows)]
        rows[[self.tokens[index] - start for index in inside]] = parts["rows"][inside].to(rows)


@dataclass(frozen=True)
class MergedTensor(QuantizedTensor):
    """Like a quantized tensor, it is computed from its `parts`. Unlike one, it is read in its own dtype."""

    @classmethod
    def of(cls, base: TensorLocation, update: Update, **parts: TensorLocation) -> MergedTensor:
        if isinstance(base, QuantizedTensor):
            coding = OpaqueFormat(base.scheme_name, base.bits, update)
        else:
            coding = OpaqueFormat(base.dtype, DTYPE_BITS[base.dtype], update)
        file = next(iter(parts.values()), base).file  # errors name it, and a NaN more likely comes from the adapter
        return cls(base.name, update.dtype, base.shape, file, -1, {BASE: base, **parts}, coding)

    @property
    def update(self) -> Update:
        assert isinstance(self.coding, OpaqueFormat) and isinstance(self.coding.decode, Update)
        return self.coding.decode


def without_updates(tensor: TensorLocation) -> TensorLocation:
    return without_updates(tensor.parts[BASE]) if isinstance(tensor, MergedTensor) else tensor


def readable_by_rows(tensor: TensorLocation, view: str) -> bool:
    """Whether the tensor's matrix in this view can be read in chunks of rows."""
    if isinstance(tensor, MergedTensor):
        return tensor.update.splits(tensor.shape, view) and readable_by_rows(tensor.parts[BASE], view)
    return not isinstance(tensor, QuantizedTensor)
