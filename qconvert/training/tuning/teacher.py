"""The original's predictions, worked out once. It then leaves the device to the student."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.calibration.blockwise_model import BlockwiseModel
from qconvert.calibration.forward_threads import Call
from qconvert.calibration.sequences import TokenSequences, batched
from qconvert.errors import QConvertError
from qconvert.runtime.device import total_memory
from qconvert.schemes.scheme import ceil_div

_TRAINING_TOKENS, _JUDGING_TOKENS = 256, 2048
"""How many of the vocabulary are kept for each prediction."""
_HELD_BACK_EVERY, _MOST_HELD_BACK = 16, 16
_AT_ONCE = 2048
_MASKED_SHARE = 0.15


@dataclass(frozen=True)
class TeacherLogits:
    """One window. It waits in the CPU's memory."""

    ids: Tensor
    tokens: Tensor
    shares: Tensor
    """Of `tokens`, in each prediction. On average they are very nearly the original's probabilities."""
    entropy: float
    """Summed over the predictions, and estimated from the same tokens."""


def logits_of(model: nn.Module, windows: TokenSequences, ids: Tensor) -> Tensor:
    logits = getattr(Call(model, (), windows.inputs(ids))(), "logits", None)
    if not isinstance(logits, Tensor):
        raise QConvertError(f"tune compares logits, and {type(model).__name__} gives none.")
    return logits


def total_kl(
    model: nn.Module, windows: TokenSequences, lessons: Sequence[TeacherLogits], device: torch.device
) -> Tensor:
    """KL(original ‖ model), summed over the predictions."""
    ids, tokens, shares = (
        torch.stack([getattr(lesson, key) for lesson in lessons]).to(device, non_blocking=True)
        for key in ("ids", "tokens", "shares")
    )
    scores = logits_of(model, windows, ids).log_softmax(dim=-1, dtype=torch.float32).gather(-1, tokens.long())
    return -(shares * scores.where(shares > 0, 0)).sum() - sum(lesson.entropy for lesson in lessons)


def predictions_in(lessons: Sequence[TeacherLogits]) -> int:
    return sum(lesson.tokens[..., 0].numel() for lesson in lessons)


def mean_kl(
    model: nn.Module, windows: TokenSequences, lessons: Sequence[TeacherLogits], size: int, device: torch.device
) -> float:
    with torch.no_grad():
        sums = [total_kl(model, windows, batch, device) for batch in in_batches(lessons, size)]
    return torch.stack(sums).double().sum().item() / predictions_in(lessons)


def in_batches(lessons: Sequence[TeacherLogits], size: int) -> Iterator[list[TeacherLogits]]:
    """A short text gives shorter windows than sampling does, and a batch has one length."""
    for length in sorted({len(lesson.ids) for lesson in lessons}):
        alike = [lesson for lesson in lessons if len(lesson.ids) == length]
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def sketch(scores: Tensor, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Tokens and their shares, from log-probabilities, by priority sampling.

    The likeliest tokens alone would teach nothing about the rest. Here a likely one keeps its probability, and the
    unlikely ones that are drawn stand in, equally, for all others.
    """
    chances = scores.exp()
    if size >= scores.shape[-1]:
        return torch.arange(scores.shape[-1], device=scores.device).expand(scores.shape), chances
    luck = torch.rand(scores.shape, device=scores.device, generator=generator).neg_().add_(1)
    priorities, tokens = (chances / luck).topk(size + 1)
    chances = chances.gather(-1, tokens := tokens[..., :-1])
    drawn = chances < priorities[..., -1:]
    rest = (1 - chances.where(~drawn, 0).sum(dim=-1, keepdim=True)).clamp_(min=0)
    return tokens, torch.where(drawn, rest / drawn.sum(dim=-1, keepdim=True), chances)


class Teacher:
    def __init__(self, weights: BlockwiseModel, windows: TokenSequences, device: torch.device, seed: int) -> None:
        self._weights, self._windows, self._device = weights, windows, device
        self._generator = torch.Generator(device).manual_seed(seed)

    def lessons(self, advance: Callable[[int], None]) -> tuple[list[TeacherLogits], list[TeacherLogits]]:
        """Those to train on, and those to hold back: some of each kind of text, spread over it."""
        training: list[TeacherLogits] = []
        held_back: list[TeacherLogits] = []
        with self._present():
            for kind in (self._windows.given, self._windows.sampled):
                count = min(ceil_div(len(kind) - 1, _HELD_BACK_EVERY), _MOST_HELD_BACK)
                held = torch.zeros(len(kind), dtype=torch.bool)
                held[(2 * torch.arange(count) + 1) * len(kind) // max(1, 2 * count)] = True
                training += self._taught(kind[~held], _TRAINING_TOKENS, advance)
                held_back += self._taught(kind[held], _JUDGING_TOKENS, advance)
        if not held_back:
            raise QConvertError(
                "There is too little text to hold some back. Give more, or more or shorter windows, with "
                "--calibration-windows and --calibration-length."
            )
        return training, held_back

    @contextmanager
    def _present(self) -> Iterator[None]:
        """With all its weights on the device if they fit well, and else with each block's as it runs."""
        weights = self._weights
        with ExitStack() as stack:
            if weights.nbytes < 0.6 * total_memory(self._device):
                stack.enter_context(weights.materialized(weights.model))
            else:
                inside = {module for block in weights.blocks for module in block.modules()}
                holders = {slot.module for binding in weights.bindings for slot in (binding.slot, *binding.tied)}
                leaves = [module for module in holders - inside if next(module.children(), None) is None]
                for module in (*weights.blocks, *leaves):
                    stack.enter_context(wrapped(module, partial(_within, partial(weights.materialized, module))))
            yield

    def _taught(self, windows: Tensor, size: int, advance: Callable[[int], None]) -> Iterator[TeacherLogits]:
        for ids in batched(windows.to(self._device), _AT_ONCE):
            if (mask := self._windows.mask) is not None:
                hidden = torch.rand(ids.shape, device=self._device, generator=self._generator) < _MASKED_SHARE
                ids = ids.masked_fill(hidden, mask)
            with torch.no_grad():
                logits = logits_of(self._weights.model, self._windows, ids)
            for window, predicted in zip(ids, logits, strict=True):
                scores = predicted.log_softmax(dim=-1, dtype=torch.float32)
                if scores.isnan().any():
                    raise QConvertError("The original's own predictions are NaN, so there is nothing to learn from.")
                tokens, shares = sketch(scores, size, self._generator)
                entropy = -(shares * scores.gather(-1, tokens).where(shares > 0, 0)).sum().item()
                yield TeacherLogits(window.cpu(), tokens.int().cpu(), shares.cpu(), entropy)
            advance(len(ids))


def _within(context: Callable[[], AbstractContextManager[object]], forward: Callable[[], Any]) -> Any:
    with context():
        return forward()


@contextmanager
def wrapped(module: nn.Module, around: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Each call of the module is handed to `around`, which makes it."""
    forward = module.forward
    vars(module)["forward"] = lambda *arguments, **keywords: around(partial(forward, *arguments, **keywords))
    try:
        yield
    finally:
        del vars(module)["forward"]
