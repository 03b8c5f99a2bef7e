"""Runs all batches through a model in lockstep, one block at a time.

Each batch's forward pass runs in its own thread, which pauses at the input of each block and is later given the block's
output. Only one thread runs at a time. The model's own code runs between the blocks, so masks, skip connections and the
order of blocks need no knowledge of the architecture.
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
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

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

    def tensors(self) -> list[Tensor]:
        return _tensors_in((self.arguments, self.keywords))

    def copied(self) -> Call:
        """The call with cloned tensors, because a model may modify its inputs in place."""
        return Call(self.function, *tree_map_only(Tensor, torch.clone, (self.arguments, self.keywords)))


def _tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Abandoned(BaseException):
    """Unwinds a forward pass whose result is not needed."""


class ForwardThread(threading.Thread):
    """The forward pass of one batch."""

    def __init__(self, batch: Call, device: torch.device) -> None:
        super().__init__(daemon=True)
        self.call: Call | None = None
        """The block call at which the thread is paused. None once the forward pass has ended."""
        self.tensors: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        """The arguments and results of its block calls that the model still holds, by `id`."""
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

    def pause_at(self, call: Call) -> Any:
        """Called in this thread: pause until the main thread has run `call`, and return its result."""
        self.tensors.update({id(tensor): tensor for tensor in call.tensors()})
        self._calls.put(call)
        del call
        if (result := self._results.get()) is _Abandoned:
            raise _Abandoned
        self.tensors.update({id(tensor): tensor for tensor in _tensors_in(result)})
        return result

    def advance(self) -> None:
        """Called in the main thread: run the pending block call, and resume this thread until its next one."""
        if self.call:
            self._results.put(self.call())
        else:
            self.start()
        self.call = None
        if isinstance(message := self._calls.get(), BaseException):
            raise message
        self.call = message

    def abandon(self) -> None:
        self.call = None
        if self.is_alive():
            self._results.put(_Abandoned)
            self.join()


@dataclass
class BatchPair:
    """One batch's forward passes through the partly quantized model and, optionally, through the original."""

    quantized: ForwardThread
    original: ForwardThread | None
    token_mask: Tensor | None
    """A boolean mask [tokens] that is false for padding. None if there is no padding."""


PausedGroups = Iterator[tuple[nn.Module, list[BatchPair]]]


def _token_mask(batch: Call) -> Tensor | None:
    mask = batch.keywords.get("attention_mask")
    return mask.flatten() != 0 if isinstance(mask, Tensor) and mask.dim() == 2 and not mask.all() else None


def _forward(module: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if isinstance(thread := threading.current_thread(), ForwardThread):
        return thread.pause_at(Call(forward, arguments, keywords, module))
    return forward(*arguments, **keywords)


@contextmanager
def intercepted(
    model: nn.Module, blocks: Sequence[nn.Module], handler: Callable[..., Any]
) -> Iterator[list[nn.Module]]:
    """Call `handler(module, forward, *arguments, **keywords)` in place of each module that contains no block."""
    inside = {module for block in blocks for module in block.modules()}
    modules = [module for module in model.modules() if module in inside or inside.isdisjoint(module.modules())]
    overrides = {module: vars(module).get("forward") for module in modules}
    for module in modules:
        vars(module)["forward"] = partial(handler, module, module.forward)
    try:
        yield modules
    finally:
        for module, forward in overrides.items():
            del vars(module)["forward"]
            if forward:
                vars(module)["forward"] = forward


@contextmanager
def run_in_lockstep(
    model: nn.Module, blocks: Sequence[nn.Module], batches: Sequence[Call], device: torch.device, with_original: bool
) -> Iterator[PausedGroups]:
    """Start the forward passes, and give an iterator of (module, the batches paused at its input).

    A module is a block, or a part of the model that contains no block. The caller must advance the paused batches.
    """
    new_thread = partial(ForwardThread, device=device)
    pairs = [BatchPair(new_thread(b), new_thread(b) if with_original else None, _token_mask(b)) for b in batches]
    threads = [thread for pair in pairs for thread in (pair.quantized, pair.original) if thread]
    with intercepted(model, blocks, _forward) as pausing:
        try:
            for thread in threads:
                thread.advance()
            yield _paused_groups(pairs, {module: number for number, module in enumerate(pausing)})
        finally:
            for thread in threads:
                thread.abandon()


def _paused_groups(pairs: list[BatchPair], order: Mapping[nn.Module, int]) -> PausedGroups:
    """A block is calibrated on the batches that reach it first, so batches that lag (in a vision tower) go first.

    Modules usually run in the order of their definition. In case they do not, a group with less than a third of the
    batches of the largest group is never chosen.
    """
    while True:
        groups: dict[nn.Module, list[BatchPair]] = defaultdict(list)
        for pair in pairs:
            if (module := _paused_at(pair.quantized)) is not None:
                groups[module].append(pair)
        if not groups:
            return
        largest = max(map(len, groups.values()))
        module = min((key for key, group in groups.items() if 3 * len(group) >= largest), key=order.__getitem__)
        for pair in groups[module]:
            if pair.original and _paused_at(pair.original) is not module:  # the two models took different branches
                pair.original.abandon()
                pair.original = None
        yield module, groups[module]


def _paused_at(thread: ForwardThread) -> nn.Module | None:
    return thread.call.module if thread.call else None
