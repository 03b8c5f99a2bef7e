"""Records the inputs of a block's weights by intercepting its matmul and convolution operators.

Unlike module hooks, this also covers stacked experts and weights that are used without calling their module.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qconvert.calibration.blockwise_model import MaterializedBlock, RowRange, storage_address
from qconvert.calibration.forward_threads import Call

aten = torch.ops.aten
_INPUT_ARG_INDEX = {aten.mm.default: 0, aten.addmm.default: 1, aten.bmm.default: 0, aten.baddbmm.default: 1}
_ADDITIONS = aten.add.Tensor, aten.add_.Tensor


@dataclass
class Activation:
    row_ranges: tuple[RowRange, ...]
    """The weight's source rows, in the order of the output's columns."""
    x: Tensor
    """The input [tokens, in]. Weights that read the same input share this object."""
    y: Tensor | None
    """The output [tokens, out], including the residual if the block adds that next. Only recorded on request."""


class _EarlyExit(BaseException):
    """Exits a block once all the expected activations are recorded."""


class _Recorder(TorchDispatchMode):
    def __init__(self, block: MaterializedBlock, pending: Collection[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._block, self._pending = block, pending
        self._activations: list[Activation] = []

    def activations(self, call: Call) -> list[Activation]:
        """Run the block, stopping early once the expected activations are recorded."""
        with suppress(_EarlyExit):
            copied = call.copied()
            with self:
                copied()
        return self._activations


class Observer(_Recorder):  # type: ignore[no-untyped-call]
    """Records activations of `pending` weights. `staged` skips those whose input depends on another pending one."""

    def __init__(
        self, block: MaterializedBlock, pending: Collection[str], staged: bool, stop_after: int | None, outputs: bool
    ) -> None:
        super().__init__(block, pending)
        self._staged, self._stop_after, self._outputs = staged, stop_after, outputs
        self._inputs: dict[object, tuple[Tensor, Tensor]] = {}
        self._downstream: set[int] = set()
        self._unread: dict[int, tuple[Tensor, Activation]] = {}
        """Matmul outputs that no operator has read yet, by storage address."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **(kwargs or {}))
        read = {storage_address(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        finished = [self._unread.pop(address) for address in read & self._unread.keys()]
        result = func(*args, **(kwargs or {}))
        if func in _ADDITIONS and len(finished) == 1 and len(read & self._downstream) == 1:
            _add_residual(*finished[0], args, result)
        downstream = not read.isdisjoint(self._downstream)
        for weight, x, flat_x, flat_y in matmuls(func, args, result):
            row_ranges = self._block.row_ranges(weight)
            if any(row_range.name in self._pending for row_range in row_ranges):
                if not (self._staged and storage_address(x) in self._downstream):
                    self._record(row_ranges, x, flat_x, flat_y, args[3:] if weight.dim() > 2 else (), result)
                downstream = True
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                (self._downstream.add if downstream else self._downstream.discard)(storage_address(leaf))
        if self._stop_after is not None and len(self._activations) >= self._stop_after and not self._unread:
            raise _EarlyExit
        return result

    def _record(
        self, row_ranges: tuple[RowRange, ...], x: Tensor, flat_x: Callable[[], Tensor], flat_y: Callable[[], Tensor],
        conv_args: Sequence[Any], result: Tensor,
    ) -> None:  # fmt: skip
        # `x` is kept alive, so that no other tensor reuses its address.
        key = x.data_ptr(), x.shape, x.stride(), x._version, (str(conv_args), row_ranges) if conv_args else None
        if key not in self._inputs:
            self._inputs[key] = x, flat_x().clone()
        y = flat_y().clone() if self._outputs else None
        self._activations.append(Activation(row_ranges, self._inputs[key][1], y))
        if self._outputs and result.dim() == 2:
            self._unread[storage_address(result)] = result, self._activations[-1]


class HeadObserver(_Recorder):  # type: ignore[no-untyped-call]
    """Records the input of the first matmul with one of the `pending` weights, and exits before the logits exist."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (first := _INPUT_ARG_INDEX.get(func)) is not None:
            x, weight = args[first : first + 2]
            if weight.dim() == 2 or weight.stride(0) == 0:
                inputs = x.flatten(0, -2)
                self._activations = [
                    Activation((RowRange(name, start, stop),), inputs, None)
                    for loaded, start, stop in self._block.row_ranges((weight if weight.dim() == 2 else weight[0]).T)
                    for name in (loaded, *self._block.copies.get(loaded, ()))
                    if name in self._pending
                ]
                if self._activations:
                    raise _EarlyExit
        return func(*args, **(kwargs or {}))


def _add_residual(output: Tensor, activation: Activation, terms: Sequence[Any], total: Tensor) -> None:
    same_shape = (isinstance(term, Tensor) and term.shape == total.shape and term.is_contiguous() for term in terms)
    if all(same_shape) and total.numel() == output.numel():
        activation.y = total.reshape(output.shape).clone()


_Operands = tuple[Tensor, Tensor, Callable[[], Tensor], Callable[[], Tensor]]
"""A weight, its input, and functions that give the input as [tokens, in] and the output as [tokens, out]."""


def matmuls(func: Any, args: Sequence[Any], result: Any) -> Iterator[_Operands]:
    if func is aten.convolution.default and not args[6] and args[8] == 1:
        x, weight = args[:2]
        yield weight, x, lambda: _patches(x, weight.shape[2:], *args[3:6]), lambda: result.movedim(1, -1).flatten(0, -2)
    elif (first := _INPUT_ARG_INDEX.get(func)) is not None:
        x, weight = args[first : first + 2]
        if weight.dim() == 2 or weight.stride(0) == 0:
            yield _matmul((weight if weight.dim() == 2 else weight[0]).T, x, result)
        else:
            yield from (_matmul(weight[index].T, x[index], result[index]) for index in range(len(weight)))


def _matmul(weight: Tensor, x: Tensor, y: Tensor) -> _Operands:
    return weight, x, lambda: x.flatten(0, -2), lambda: y.flatten(0, -2)


def _patches(x: Tensor, sizes: Sequence[int], *settings: Sequence[int]) -> Tensor:
    """im2col: a convolution's input as [positions, channels * kernel size], to multiply by the flattened weight."""
    axes = len(sizes)
    strides, paddings, dilations = (list(each) * (axes // len(each)) for each in settings)
    x = torch.nn.functional.pad(x, [padding for padding in reversed(paddings) for _ in range(2)])
    for axis, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations, strict=True)):
        x = x.unfold(2 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(1, 1 + axes).flatten(1 + axes).flatten(0, axes)
