"""Applying a `Placement`: to the values of a tensor that is not quantized, and to the parts of one that is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import KEPT_PART, ManifestEntry
from qconvert.checkpoint.placement import Piece, Placement, TensorSlice
from qconvert.containers.dtypes import DTYPE_BITS
from qconvert.containers.safetensors import TensorLocation, TensorSpec
from qconvert.layouts.base import Codec
from qconvert.layouts.quantized_tensor import OpaqueFormat, QuantizedTensor
from qconvert.schemes.scheme import QuantSpec

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight


def keyed_pieces(placement: Placement, key: str) -> Iterator[tuple[str, Piece]]:
    """Each piece with the key of its share of a part: `key` itself, or `0.key`, `1.key`... if there are several."""
    for index, piece in enumerate(placement.pieces):
        yield f"{index}.{key}" if placement.pieces[1:] else key, piece


def _rows_of(matrix: Tensor, piece: Piece, placement: Placement) -> Tensor:
    """A view [*sizes, n] of a piece's rows. `matrix` is contiguous, and has all source rows or a chunk of them."""
    if placement.keeps_order:
        return matrix
    count, width = piece.sizes[0] * len(matrix) // sum(other.rows for other in placement.pieces), matrix.shape[1]
    strides = (*(stride * width for stride in piece.strides), 1)
    view = matrix.as_strided((count, *piece.sizes[1:], width), strides, matrix.storage_offset() + piece.first * width)
    return view.mT if piece.transposed else view


def _split_rows(matrix: Tensor, placement: Placement) -> list[Tensor]:
    matrix = matrix.contiguous()
    return [_rows_of(matrix, piece, placement).contiguous().view(-1, matrix.shape[1]) for piece in placement.pieces]


def _join_rows(pieces: Sequence[Tensor], placement: Placement) -> Tensor:
    if placement.keeps_order:
        return pieces[0]
    matrix = pieces[0].new_zeros(sum(map(len, pieces)), pieces[0].shape[1])
    for values, piece in zip(pieces, placement.pieces, strict=True):
        (rows := _rows_of(matrix, piece, placement)).copy_(values.view(rows.shape))
    return matrix


def split_into_pieces(tensor: Tensor, placement: Placement) -> list[Tensor]:
    """The values of each piece, in the stored order, as [rows, width]."""
    from qconvert.weights.transform import reorder_columns

    matrix = (tensor.mT if placement.transposed else tensor).reshape(-1, placement.width)
    if placement.values != "same":
        matrix = matrix.float() + 1 if placement.values == "plus-one" else -matrix.float().exp()
    return _split_rows(reorder_columns(matrix, placement.column_order), placement)


def join_pieces(pieces: Sequence[Tensor], placement: Placement, shape: tuple[int, ...]) -> Tensor:
    """The source tensor, of this shape. The inverse of `split_into_pieces`."""
    from qconvert.weights.transform import reorder_columns

    matrix = _join_rows([piece.reshape(-1, placement.width) for piece in pieces], placement)
    matrix = reorder_columns(matrix, placement.column_order[::-1])
    if placement.values != "same":
        matrix = matrix.float() - 1 if placement.values == "plus-one" else (-matrix.float()).log()
    if placement.transposed:
        return matrix.view(*shape[:-2], shape[-1], shape[-2]).mT.contiguous()
    return matrix.view(shape)


def kept_specs(entry: ManifestEntry) -> dict[str, TensorSpec]:
    """The parts of a tensor that is not quantized."""
    if (placement := entry.placement) is None:
        return {KEPT_PART: entry.source}
    dtype, width = entry.kept_dtype, placement.width
    return {
        key: TensorSlice(
            piece.name, dtype, (piece.rows, width), TensorSpec(piece.name, dtype, piece.shape),
            piece.start * width * DTYPE_BITS[dtype] // 8,
        )
        for key, piece in keyed_pieces(placement, KEPT_PART)
    }  # fmt: skip


def kept_parts(entry: ManifestEntry, tensor: Tensor) -> dict[str, Tensor]:
    """The values of `kept_specs`."""
    from qconvert.weights.quantized import TORCH_DTYPES

    pieces = split_into_pieces(tensor, entry.placement) if entry.placement else [tensor]
    return {key: piece.to(TORCH_DTYPES[entry.kept_dtype]) for key, piece in zip(kept_specs(entry), pieces, strict=True)}


def kept_tensor(entry: ManifestEntry, parts: Mapping[str, Tensor]) -> Tensor:
    """The inverse of `kept_parts`. The result has the stored dtype, or float32."""
    if entry.placement is None:
        return parts[KEPT_PART]
    return join_pieces([parts[key] for key in kept_specs(entry)], entry.placement, entry.source.shape)


@dataclass(frozen=True)
class RearrangedTensor(QuantizedTensor):
    """A tensor that is not quantized, but has to be decoded all the same because of its placement."""

    placement: Placement | None = None


def kept_source_tensor(entry: ManifestEntry, parts: Mapping[str, TensorLocation]) -> TensorLocation:
    """A stored tensor that is not quantized, as a source: with its original name, shape and order of values."""
    first, dtype = next(iter(parts.values())), entry.kept_dtype
    if entry.placement is None or entry.placement.keeps_order:
        return replace(first, name=entry.name, shape=entry.source.shape)
    coding = OpaqueFormat(dtype, DTYPE_BITS[dtype], lambda loaded, _: kept_tensor(entry, loaded).float())
    placement = replace(entry.placement, dtype=None)
    return RearrangedTensor(entry.name, dtype, entry.source.shape, first.file, -1, parts, coding, placement=placement)


@dataclass(frozen=True)
class PlacedCodec(Codec):
    """Distributes the rows of each of `codec`'s parts, which has one for each row of the weight, among the pieces."""

    codec: Codec
    placement: Placement

    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        parts: dict[str, TensorSpec] = {}
        for prefix, piece in keyed_pieces(self.placement, ""):
            for key, part in self.codec.parts(piece.name, replace(qspec, shape=(piece.rows, qspec.shape[1]))).items():
                whole = self.codec.stacked_part(part, piece.shape, qspec.scheme)
                start = piece.start * (part.nbytes // piece.rows)
                parts[prefix + key] = TensorSlice(part.name, part.dtype, part.shape, whole, start)
        return parts

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        return {
            key: rows
            for name, part in self.codec.write(weight, kernels).items()
            for (key, _), rows in zip(
                keyed_pieces(self.placement, name), _split_rows(part, self.placement), strict=True
            )
        }

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        from qconvert.weights.transform import InputTransform

        whole = {
            name: _join_rows([parts[key] for key, _ in keyed_pieces(self.placement, name)], self.placement)
            for name in self.codec.parts(self.placement.pieces[0].name, qspec)
        }
        return replace(self.codec.read(qspec, whole, kernels), transform=InputTransform.from_tensors(qspec, {}))
