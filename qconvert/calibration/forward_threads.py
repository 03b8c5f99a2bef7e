"""Taking all batches through a model together, block by block, with the model's own code in between.

Each batch's forward pass has a thread, which stops wherever it would enter a block, and is handed that block's result.
Only one thread runs at a time. Masks, skip connections and the order of blocks thus need no knowledge of the model.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qconvert.errors import QConvertError, first_line


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    module: nn.Module | None = None

    def __call__(self) -> Any:
        try:
            return self.function(*self.arguments, **self.keywords)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise QConvertError(f"The model failed on the calibration input: {first_line(error)}") from error

    def copied(self) -> Call:
        """For a trial, since a model may write into its inputs."""
        return Call(self.function, *tree_map_only(Tensor, torch.clone, (self.arguments, self.keywords)))


class _Abandoned(BaseException):
    """Unwinds a forward pass whose result is not needed."""


class ForwardThread(threading.Thread):
    """One batch on its way through the model."""

    def __init__(self, batch: Call, device: torch.device) -> None:
        super().__init__(daemon=True)
        self.call: Call | None = None
        """The block that it waits at. None once it has ended."""
        self._batch, self._device = batch, device
        self._calls: SimpleQueue[Call | BaseException | None] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()

    def run(self) -> None:
        try:
            current = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
            with suppress(_Abandoned), torch.no_grad(), current:
                self._batch.copied()()
        except BaseException as error:
            self._calls.put(error)
        else:
            self._calls.put(None)

    def ask(self, call: Call) -> Any:
        self._calls.put(call)
        del call
        if (result := self._results.get()) is _Abandoned:
            raise _Abandoned
        return result

    def advance(self) -> None:
        """Compute the block that it waits at, and let it go on to the next."""
        if self.call:
            self._results.put(self.call())
        else:
            self.start()
        self.call = None
        if isinstance(stop := self._calls.get(), BaseException):
            raise stop
        self.call = stop

    def abandon(self) -> None:
        self.call = None
        if self.is_alive():
            self._results.put(_Abandoned)
            self.join()


@dataclass
class BatchPair:
    """A batch in the model as rounded so far, and perhaps also in the original."""

    rounded: ForwardThread
    original: ForwardThread | None
    unpadded: Tensor | None
    """Which of its tokens are real, if some are padding."""


def _unpadded(batch: Call) -> Tensor | None:
    mask = batch.keywords.get("attention_mask")
    return mask.flatten() != 0 if isinstance(mask, Tensor) and mask.dim() == 2 and not mask.all() else None


def _forward(module: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if isinstance(thread := threading.current_thread(), ForwardThread):
        return thread.ask(Call(forward, arguments, keywords, module))
    return forward(*arguments, **keywords)


@contextmanager
def walk(
    model: nn.Module, blocks: Sequence[nn.Module], batches: Sequence[Call], device: torch.device, both: bool
) -> Iterator[Iterator[tuple[nn.Module, list[BatchPair]]]]:
    """Yields the stops: a block or a module without any, and the batches that wait there, to be advanced."""
    inside = {module for block in blocks for module in block.modules()}
    stops = [module for module in model.modules() if module in inside or inside.isdisjoint(module.modules())]
    own = {module: vars(module).get("forward") for module in stops}
    for module in stops:
        vars(module)["forward"] = partial(_forward, module, module.forward)
    pairs = [
        BatchPair(ForwardThread(batch, device), ForwardThread(batch, device) if both else None, _unpadded(batch))
        for batch in batches
    ]
    runs = [run for pair in pairs for run in (pair.rounded, pair.original) if run]
    try:
        for run in runs:
            run.advance()
        yield _stops(pairs, {module: number for number, module in enumerate(stops)})
    finally:
        for run in runs:
            run.abandon()
        for module, forward in own.items():
            del vars(module)["forward"]
            if forward:
                vars(module)["forward"] = forward


def _stops(pairs: list[BatchPair], order: Mapping[nn.Module, int]) -> Iterator[tuple[nn.Module, list[BatchPair]]]:
    """A block is rounded for the batches that reach it first, so those that lag, as in a vision tower, go first.

    The order in which modules were made says who lags, as a rule. In case it does not, a small group never leads.
    """
    while True:
        groups: dict[nn.Module, list[BatchPair]] = defaultdict(list)
        for pair in pairs:
            if (place := _place(pair.rounded)) is not None:
                groups[place].append(pair)
        if not groups:
            return
        most = max(map(len, groups.values()))
        module = min((place for place, group in groups.items() if 3 * len(group) >= most), key=order.__getitem__)
        for pair in groups[module]:
            if pair.original and _place(pair.original) is not module:  # the two models took different turns
                pair.original.abandon()
                pair.original = None
        yield module, groups[module]


def _place(run: ForwardThread) -> nn.Module | None:
    return run.call.module if run.call else None
