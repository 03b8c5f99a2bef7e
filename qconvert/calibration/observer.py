"""Seeing what a block's weights are multiplied by, from the operators that it runs.

That covers any code: modules, experts in a stack, and weights that are used by themselves.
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

from qconvert.calibration.blockwise_model import MaterializedBlock, RowRange
from qconvert.calibration.forward_threads import Call

aten = torch.ops.aten
_FIRST_FACTOR = {aten.mm.default: 0, aten.addmm.default: 1, aten.bmm.default: 0, aten.baddbmm.default: 1}
_ADDITIONS = aten.add.Tensor, aten.add_.Tensor


@dataclass
class Activation:
    spans: tuple[RowRange, ...]
    """In the order of the output's columns."""
    x: Tensor
    """[tokens, in]. Weights that read the same tensor have the same object."""
    y: Tensor | None
    """[tokens, out], with the residual stream if the block adds that next."""


class _Enough(BaseException):
    """Leaves a block early."""


class Observer(TorchDispatchMode):
    """Sights the `pending` weights. With `staged`, only those whose input no other of them has had a part in."""

    def __init__(self, block: MaterializedBlock, pending: Collection[str], staged: bool, enough: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._block, self._pending, self._staged, self._enough = block, pending, staged, enough
        self._activations: list[Activation] = []
        self._inputs: dict[object, tuple[Tensor, Tensor]] = {}
        self._downstream: set[int] = set()
        self._fresh: dict[int, tuple[Tensor, Activation]] = {}
        """Products that nothing has read yet."""

    def activations(self, call: Call) -> list[Activation]:
        """The block is left once there are `enough`."""
        with suppress(_Enough):
            copied = call.copied()
            with self:
                copied()
        return self._activations

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **(kwargs or {}))
        read = {_address(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        finished = [self._fresh.pop(address) for address in read & self._fresh.keys()]
        result = func(*args, **(kwargs or {}))
        if func in _ADDITIONS and len(finished) == 1 and len(read & self._downstream) == 1:
            _add_residual(*finished[0], args, result)
        downstream = not read.isdisjoint(self._downstream)
        for weight, x, flat_x, flat_y in _products(func, args, result):
            spans = self._block.spans(weight)
            if any(span.name in self._pending for span in spans):
                if not (self._staged and _address(x) in self._downstream):
                    self._record(spans, x, flat_x, flat_y, args[3:] if weight.dim() > 2 else (), result)
                downstream = True
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                (self._downstream.add if downstream else self._downstream.discard)(_address(leaf))
        if self._enough is not None and len(self._activations) >= self._enough and not self._fresh:
            raise _Enough
        return result

    def _record(
        self, spans: tuple[RowRange, ...], x: Tensor, flat_x: Callable[[], Tensor], flat_y: Callable[[], Tensor],
        window: Sequence[Any], result: Tensor,
    ) -> None:  # fmt: skip
        # `x` is kept, so that no other tensor gets its address.
        key = x.data_ptr(), x.shape, x.stride(), x._version, (str(window), spans) if window else None
        if key not in self._inputs:
            self._inputs[key] = x, flat_x().clone()
        self._activations.append(Activation(spans, self._inputs[key][1], flat_y().clone() if self._staged else None))
        if self._staged and result.dim() == 2:
            self._fresh[_address(result)] = result, self._activations[-1]


def _add_residual(product: Tensor, activation: Activation, requirements: Sequence[Any], total: Tensor) -> None:
    alike = (isinstance(term, Tensor) and term.shape == total.shape and term.is_contiguous() for term in requirements)
    if all(alike) and total.numel() == product.numel():
        activation.y = total.reshape(product.shape).clone()


Matmul = tuple[Tensor, Tensor, Callable[[], Tensor], Callable[[], Tensor]]
"""A weight, its input, and the ways to that input and to the output as matrices of tokens."""


def _products(func: Any, args: Sequence[Any], result: Any) -> Iterator[Matmul]:
    if func is aten.convolution.default and not args[6] and args[8] == 1:
        x, weight = args[:2]
        yield weight, x, lambda: _patches(x, weight.shape[2:], *args[3:6]), lambda: result.movedim(1, -1).flatten(0, -2)
    elif (first := _FIRST_FACTOR.get(func)) is not None:
        x, weight = args[first : first + 2]
        if weight.dim() == 2 or weight.stride(0) == 0:
            yield _product((weight if weight.dim() == 2 else weight[0]).T, x, result)
        else:
            yield from (_product(weight[index].T, x[index], result[index]) for index in range(len(weight)))


def _product(weight: Tensor, x: Tensor, y: Tensor) -> Matmul:
    return weight, x, lambda: x.flatten(0, -2), lambda: y.flatten(0, -2)


def _patches(x: Tensor, sizes: Sequence[int], *settings: Sequence[int]) -> Tensor:
    """A convolution's input as the rows that its flattened weight multiplies."""
    axes = len(sizes)
    strides, paddings, dilations = (list(each) * (axes // len(each)) for each in settings)
    x = torch.nn.functional.pad(x, [padding for padding in reversed(paddings) for _ in range(2)])
    for axis, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations, strict=True)):
        x = x.unfold(2 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(1, 1 + axes).flatten(1 + axes).flatten(0, axes)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
