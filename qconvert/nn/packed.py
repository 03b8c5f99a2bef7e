"""The metadata of quantized parameters. The tensors themselves are registered on the module.

Pickled models refer to these classes and their attributes by name, so those cannot be renamed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.checkpoint.entry import ROWS_FIRST, TRANSPOSED
from qconvert.kernels.matmul.parts import Parts
from qconvert.layouts.native import NATIVE
from qconvert.nn.matmul import select_parts
from qconvert.nn.operators import Operators
from qconvert.schemes.scheme import WHOLE, QuantSpec, Scheme
from qconvert.weights.quantized import TORCH_DTYPES

_operators = cache(Operators)


class Piece:
    """One set of stored tensors (`{key}_codes`, `{key}_scale` ...): a matrix, or the stacked matrices of `experts`.

    The codes are a parameter, so that offloading moves them. The rest are buffers, so that code that casts or trains
    every float parameter leaves the scales alone, and does not mistake their dtype for the model's.
    """

    def __init__(self, key: str, qspec: QuantSpec, experts: tuple[int, ...] = ()) -> None:
        self.key, self.qspec, self.experts = key, qspec, experts
        self.names = tuple(f"{key}_{field}" for field in Parts._fields)
        self.operators = _operators(qspec)

    def __reduce__(self) -> tuple[Any, ...]:
        return Piece, (self.key, self.qspec, self.experts)

    def parts(self, module: nn.Module) -> Parts:
        """The tensors. Not cached, because hooks replace them. Bypasses `Module.__getattr__`, which is slow."""
        codes, scale, scale_scale, zero, column_scale, up, down = self.names
        parameters: Any = module._parameters
        buffers: Any = module._buffers
        return Parts(
            parameters[codes] if codes in parameters else buffers[codes],  # see `put_float_parameter_first`
            buffers[scale],
            buffers[scale_scale],
            buffers[zero],
            buffers[column_scale],
            buffers[up],
            buffers[down],
        )

    def meta_tensors(self) -> dict[str, Tensor]:
        """Placeholders for the tensors, on the meta device."""
        stack = (len(self.experts),) if self.experts else ()
        return {
            f"{self.key}_{field}": torch.empty(stack + spec.shape, dtype=TORCH_DTYPES[spec.dtype], device="meta")
            for field, spec in NATIVE.parts(self.key, self.qspec).items()
        }


@dataclass(frozen=True)
class Packed:
    """A quantized parameter. This base class is for one that was quantized as a single matrix, in `pieces[0]`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    """The dtype that it dequantizes to. Casting the module changes only this."""
    view: str
    pieces: tuple[Piece, ...]

    @property
    def names(self) -> list[str]:
        """The attribute names of the stored tensors, including unused parts, which are None."""
        return [name for piece in self.pieces for name in piece.names]

    def meta_tensors(self) -> dict[str, Tensor]:
        return {name: blank for piece in self.pieces for name, blank in piece.meta_tensors().items()}

    def renamed(self, old: str, new: str) -> Packed:
        """A copy for a tied parameter with a different name."""
        return replace(self, pieces=tuple(Piece(new + p.key[len(old) :], p.qspec, p.experts) for p in self.pieces))

    def codes(self, module: nn.Module) -> Tensor:
        """The codes, which stand for the parameter when its device or identity is needed."""
        return self.pieces[0].parts(module).codes

    def is_matrix(self, view: str = ROWS_FIRST) -> bool:
        return len(self.shape) == 2 and self.view == view

    def decode(self, module: nn.Module, dtype: torch.dtype) -> Tensor:
        piece, shape = self.pieces[0], self.shape
        matrix = piece.operators.decode(piece.parts(module), dtype)
        if self.view == TRANSPOSED:
            return matrix.view(*shape[:-2], shape[-1], shape[-2]).mT.contiguous()
        return matrix.view(shape)


@dataclass(frozen=True)
class FusedExperts(Packed):
    """Experts [experts, out, in] that were quantized as one tall matrix, which can be split between experts."""

    one: Piece
    """Holds the QuantSpec and operators of a single expert."""

    def routed(self, module: nn.Module, x: Tensor, expert: Tensor) -> Tensor:
        return self.one.operators.routed(x, expert, chunk_parts(self.pieces[0].parts(module), self.shape[0]))


@dataclass(frozen=True)
class StackedExperts(Packed):
    """Experts [experts, out, in] that were quantized one by one.

    An expert's rows may concatenate several projections, such as gate and up. A projection has one Piece for each
    QuantSpec among its experts. If it has several, the buffer `{key}_position` [experts + 1] gives each expert's index
    in that Piece, or -1. The last element is for the index that means no expert.
    """

    bands: tuple[tuple[int, ...], ...]
    """For each projection, the indices of its Pieces in `pieces`."""

    def _partial(self) -> Iterator[Piece]:
        return (piece for piece in self.pieces if len(piece.experts) < self.shape[0])

    def positions(self, device: torch.device) -> dict[str, Tensor]:
        return {
            f"{piece.key}_position": torch.tensor(
                [piece.experts.index(n) if n in piece.experts else -1 for n in range(self.shape[0] + 1)], device=device
            )
            for piece in self._partial()
        }

    @property
    def names(self) -> list[str]:
        return super().names + [f"{piece.key}_position" for piece in self._partial()]

    def meta_tensors(self) -> dict[str, Tensor]:
        return super().meta_tensors() | self.positions(torch.device("meta"))

    def decode(self, module: nn.Module, dtype: torch.dtype) -> Tensor:
        whole, start = self.codes(module).new_empty(self.shape, dtype=dtype), 0
        for projection in self.bands:
            stop = start + self.pieces[projection[0]].qspec.shape[0]
            for index in projection:
                piece = self.pieces[index]
                parts = piece.parts(module)
                for position, expert in enumerate(piece.experts):
                    whole[expert, start:stop] = piece.operators.decode(select_parts(parts, position), dtype)
            start = stop
        return whole

    def routed(self, module: nn.Module, x: Tensor, expert: Tensor) -> Tensor:
        outputs = []
        for projection in self.bands:
            partial_outputs = []
            for index in projection:
                piece = self.pieces[index]
                own = getattr(module, f"{piece.key}_position")[expert] if len(projection) > 1 else expert
                partial_outputs.append(piece.operators.routed(x, own, piece.parts(module)))
            outputs.append(sum(partial_outputs[1:], partial_outputs[0]))
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]


def chunk_qspec(qspec: QuantSpec, count: int) -> QuantSpec | None:
    """The QuantSpec of each of `count` equal row chunks, or None if the chunks do not align with the scale blocks."""
    rows, columns = qspec.shape
    if rows % count or (count > 1 and rows // count % qspec.scheme.band_rows) or qspec.rank > rows // count:
        return None
    scheme: Scheme | str = qspec.scheme
    while isinstance(scheme, Scheme):
        height = scheme.block[0]
        if height == WHOLE or height >= rows:
            break
        if rows // count % height:
            return None
        scheme, rows = scheme.scale, rows // height
    return replace(qspec, shape=(qspec.shape[0] // count, columns))


def chunk_parts(parts: Parts, count: int) -> Parts:
    """Views with a leading axis of `count` row chunks. Each chunk has the QuantSpec that `chunk_qspec` gives."""
    return Parts(
        parts.codes.view(count, -1),
        _chunk_rows(parts.scale, count),
        None if parts.scale_scale is None else _chunk_rows(parts.scale_scale, count),
        None if parts.zero is None else _chunk_rows(parts.zero, count),
        None if parts.column_scale is None else parts.column_scale.expand(count, -1),
        None if parts.up is None else _chunk_rows(parts.up, count),
        None if parts.down is None else parts.down.expand(count, -1, -1),
    )


def _chunk_rows(part: Tensor, count: int) -> Tensor:
    return part.expand(count, -1, -1) if part.shape[0] == 1 else part.view(count, -1, part.shape[1])
