"""What a module knows about a parameter that stays quantized. The tensors are the module's own."""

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
from qconvert.nn.operators import Operators
from qconvert.schemes.scheme import WHOLE, QuantSpec, Scheme
from qconvert.weights.quantized import TORCH_DTYPES

_operators = cache(Operators)


class Piece:
    """A quantized matrix, or a stack of them with one QuantSpec. Its tensors are `{key}_codes`, `{key}_scale` and
    so on.

    The codes are a parameter, which is what offloading moves. The rest are buffers: code that casts or trains every
    float parameter then leaves the scales alone, and does not take their dtype for the model's.
    """

    def __init__(self, key: str, qspec: QuantSpec, experts: tuple[int, ...] = ()) -> None:
        self.key, self.qspec, self.experts = key, qspec, experts
        self.names = tuple(f"{key}_{field}" for field in Parts._fields)
        self.operators = _operators(qspec)

    def __reduce__(self) -> tuple[Any, ...]:
        return Piece, (self.key, self.qspec, self.experts)

    def parts(self, module: nn.Module) -> Parts:
        """Looked up for each call, since hooks replace them; and directly, since `Module.__getattr__` is slow."""
        codes, scale, scale_scale, zero, column_scale, up, down = self.names
        parameters: Any = module._parameters
        held: Any = module._buffers
        return Parts(
            parameters[codes], held[scale], held[scale_scale], held[zero], held[column_scale], held[up], held[down]
        )

    def blanks(self) -> dict[str, Tensor]:
        """The tensors, on the meta device."""
        stack = (len(self.experts),) if self.experts else ()
        return {
            f"{self.key}_{field}": torch.empty(stack + spec.shape, dtype=TORCH_DTYPES[spec.dtype], device="meta")
            for field, spec in NATIVE.parts(self.key, self.qspec).items()
        }


@dataclass(frozen=True)
class Packed:
    """A parameter that was quantized as one matrix."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    """What it decodes to. Casting the module changes this, and nothing that is stored."""
    view: str
    pieces: tuple[Piece, ...]

    @property
    def names(self) -> list[str]:
        """Of the module's tensors, and of the absent parts, which are None."""
        return [name for piece in self.pieces for name in piece.names]

    def blanks(self) -> dict[str, Tensor]:
        return {name: blank for piece in self.pieces for name, blank in piece.blanks().items()}

    def renamed(self, old: str, new: str) -> Packed:
        """For a tied parameter of another name."""
        return replace(self, pieces=tuple(Piece(new + p.key[len(old) :], p.qspec, p.experts) for p in self.pieces))

    def codes(self, module: nn.Module) -> Tensor:
        """Their device and identity are the parameter's."""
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
    """Experts that were quantized together, as one tall matrix that can be cut between them."""

    one: Piece
    """For the QuantSpec of one expert."""

    def routed(self, module: nn.Module, x: Tensor, expert: Tensor) -> Tensor:
        return self.one.operators.routed(x, expert, cut(self.pieces[0].parts(module), self.shape[0]))


@dataclass(frozen=True)
class StackedExperts(Packed):
    """Experts [experts, out, in] that were quantized one by one.

    An expert's rows come in bands, such as gate and up. A band has a piece for each QuantSpec among its experts; if
    there
    are several, the buffer `{key}_position` says where each expert is in that piece, or -1. It has one more
    entry, for the number that stands for no expert.
    """

    bands: tuple[tuple[int, ...], ...]
    """Positions in `pieces`."""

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

    def blanks(self) -> dict[str, Tensor]:
        return super().blanks() | self.positions(torch.device("meta"))

    def decode(self, module: nn.Module, dtype: torch.dtype) -> Tensor:
        whole, start = self.codes(module).new_empty(self.shape, dtype=dtype), 0
        for band in self.bands:
            stop = start + self.pieces[band[0]].qspec.shape[0]
            for number in band:
                piece = self.pieces[number]
                for position, expert in enumerate(piece.experts):
                    whole[expert, start:stop] = piece.operators.decode(pick(piece.parts(module), position), dtype)
            start = stop
        return whole

    def routed(self, module: nn.Module, x: Tensor, expert: Tensor) -> Tensor:
        outputs = []
        for band in self.bands:
            shares = []
            for number in band:
                piece = self.pieces[number]
                own = getattr(module, f"{piece.key}_position")[expert] if len(band) > 1 else expert
                shares.append(piece.operators.routed(x, own, piece.parts(module)))
            outputs.append(sum(shares[1:], shares[0]))
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]


def cut_qspec(qspec: QuantSpec, count: int) -> QuantSpec | None:
    """The QuantSpec of each of `count` equal runs of rows, or None if a cut would go through some blocks and not
    others."""
    rows, columns = qspec.shape
    if rows % count or qspec.rank > rows // count:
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


def cut(parts: Parts, count: int) -> Parts:
    """Views with a leading axis of `count` runs of rows, each of the QuantSpec that `cut_qspec` gives."""
    return Parts(
        parts.codes.view(count, -1),
        _by_rows(parts.scale, count),
        None if parts.scale_scale is None else _by_rows(parts.scale_scale, count),
        None if parts.zero is None else _by_rows(parts.zero, count),
        None if parts.column_scale is None else parts.column_scale.expand(count, -1),
        None if parts.up is None else _by_rows(parts.up, count),
        None if parts.down is None else parts.down.expand(count, -1, -1),
    )


def _by_rows(part: Tensor, count: int) -> Tensor:
    return part.expand(count, -1, -1) if part.shape[0] == 1 else part.view(count, -1, part.shape[1])


def pick(parts: Parts, position: int) -> Parts:
    """One matrix of a stack."""
    picked: list[Any] = [None if part is None else part[position] for part in parts]
    return Parts(*picked)
