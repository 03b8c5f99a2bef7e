"""The original model's predictions, computed once up front so that the student has the device to itself."""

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
from qconvert.execution.device import total_memory
from qconvert.schemes.scheme import ceil_div

_TRAINING_TOKENS, _EVAL_TOKENS = 256, 2048
"""How many vocabulary entries are stored per position, for training and for evaluation."""
_HELD_OUT_EVERY, _MAX_HELD_OUT = 16, 16
_TOKENS_PER_BATCH = 2048
_MASKED_SHARE = 0.15


@dataclass(frozen=True)
class TeacherLogits:
    """The teacher's sparse predictions for one sequence of `ids` [length], held in CPU memory."""

    ids: Tensor
    tokens: Tensor
    probs: Tensor
    """The probabilities of `tokens`, both [positions, k]. Their expectation is very nearly the full distribution."""
    entropy: float
    """The teacher's entropy in nats, summed over positions and estimated from the same tokens."""


def logits_of(model: nn.Module, sequences: TokenSequences, ids: Tensor) -> Tensor:
    logits = getattr(Call(model, (), sequences.inputs(ids))(), "logits", None)
    if not isinstance(logits, Tensor):
        raise QConvertError(f"tune compares logits, but {type(model).__name__} returns none.")
    return logits


def total_kl(
    model: nn.Module, sequences: TokenSequences, targets: Sequence[TeacherLogits], device: torch.device
) -> Tensor:
    """KL(original ‖ model), summed over positions."""
    ids, tokens, probs = (
        torch.stack([getattr(target, key) for target in targets]).to(device, non_blocking=True)
        for key in ("ids", "tokens", "probs")
    )
    log_probs = logits_of(model, sequences, ids).log_softmax(dim=-1, dtype=torch.float32).gather(-1, tokens.long())
    return -(probs * log_probs.where(probs > 0, 0)).sum() - sum(target.entropy for target in targets)


def count_positions(targets: Sequence[TeacherLogits]) -> int:
    return sum(target.tokens[..., 0].numel() for target in targets)


def mean_kl(
    model: nn.Module, sequences: TokenSequences, targets: Sequence[TeacherLogits], batch_size: int, device: torch.device
) -> float:
    with torch.no_grad():
        sums = [total_kl(model, sequences, batch, device) for batch in in_batches(targets, batch_size)]
    return torch.stack(sums).double().sum().item() / count_positions(targets)


def in_batches(targets: Sequence[TeacherLogits], size: int) -> Iterator[list[TeacherLogits]]:
    """Batches of equal-length sequences. A short text gives shorter sequences than sampling does."""
    for length in sorted({len(target.ids) for target in targets}):
        same_length = [target for target in targets if len(target.ids) == length]
        yield from (same_length[start : start + size] for start in range(0, len(same_length), size))


def sparsify(log_probs: Tensor, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Reduce log-probabilities [positions, vocabulary] to `size` tokens and probabilities, by priority sampling.

    Plain top-k would give no signal about the tail. Here likely tokens keep their probability, and the unlikely ones
    that are drawn share the remaining mass equally.
    """
    probs = log_probs.exp()
    if size >= log_probs.shape[-1]:
        return torch.arange(log_probs.shape[-1], device=log_probs.device).expand(log_probs.shape), probs
    uniform = torch.rand(log_probs.shape, device=log_probs.device, generator=generator).neg_().add_(1)
    priorities, tokens = (probs / uniform).topk(size + 1)
    probs = probs.gather(-1, tokens := tokens[..., :-1])
    drawn = probs < priorities[..., -1:]
    rest = (1 - probs.where(~drawn, 0).sum(dim=-1, keepdim=True)).clamp_(min=0)
    return tokens, torch.where(drawn, rest / drawn.sum(dim=-1, keepdim=True), probs)


class Teacher:
    def __init__(self, weights: BlockwiseModel, sequences: TokenSequences, device: torch.device, seed: int) -> None:
        self._weights, self._sequences, self._device = weights, sequences, device
        self._generator = torch.Generator(device).manual_seed(seed)

    def targets(self, advance: Callable[[int], None]) -> tuple[list[TeacherLogits], list[TeacherLogits]]:
        """The training set and the held-out set. The latter is spread evenly over both the given and sampled text."""
        training: list[TeacherLogits] = []
        held_out: list[TeacherLogits] = []
        with self._loaded():
            for subset in (self._sequences.given, self._sequences.sampled):
                count = min(ceil_div(len(subset) - 1, _HELD_OUT_EVERY), _MAX_HELD_OUT)
                held = torch.zeros(len(subset), dtype=torch.bool)
                held[(2 * torch.arange(count) + 1) * len(subset) // max(1, 2 * count)] = True
                training += self._predict(subset[~held], _TRAINING_TOKENS, advance)
                held_out += self._predict(subset[held], _EVAL_TOKENS, advance)
        if not held_out:
            raise QConvertError(
                "There is too little text for a held-out set. Give more text, or use more or shorter sequences with "
                "--calibration-windows and --calibration-length."
            )
        return training, held_out

    @contextmanager
    def _loaded(self) -> Iterator[None]:
        """Load the whole model if it fits comfortably on the device, and otherwise each block as it runs."""
        weights = self._weights
        with ExitStack() as stack:
            if weights.nbytes < 0.6 * total_memory(self._device):
                stack.enter_context(weights.materialized(weights.model))
            else:
                inside = {module for block in weights.blocks for module in block.modules()}
                holders = {slot.module for binding in weights.bindings for slot in (binding.slot, *binding.tied)}
                leaves = [module for module in holders - inside if next(module.children(), None) is None]
                for module in (*weights.blocks, *leaves):
                    stack.enter_context(wrap_forward(module, partial(_within, partial(weights.materialized, module))))
            yield

    def _predict(self, sequences: Tensor, size: int, advance: Callable[[int], None]) -> Iterator[TeacherLogits]:
        for ids in batched(sequences.to(self._device), _TOKENS_PER_BATCH):
            if (mask := self._sequences.mask) is not None:
                masked = torch.rand(ids.shape, device=self._device, generator=self._generator) < _MASKED_SHARE
                ids = ids.masked_fill(masked, mask)
            with torch.no_grad():
                logits = logits_of(self._weights.model, self._sequences, ids)
            for sequence, predicted in zip(ids, logits, strict=True):
                log_probs = predicted.log_softmax(dim=-1, dtype=torch.float32)
                if log_probs.isnan().any():
                    raise QConvertError("The original model's predictions are NaN, so it cannot be distilled.")
                tokens, probs = sparsify(log_probs, size, self._generator)
                entropy = -(probs * log_probs.gather(-1, tokens).where(probs > 0, 0)).sum().item()
                yield TeacherLogits(sequence.cpu(), tokens.int().cpu(), probs.cpu(), entropy)
            advance(len(ids))


def _within(context: Callable[[], AbstractContextManager[object]], forward: Callable[[], Any]) -> Any:
    with context():
        return forward()


@contextmanager
def wrap_forward(module: nn.Module, wrapper: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Route each call of the module through `wrapper`, which receives the call as a function of no arguments."""
    forward = module.forward
    vars(module)["forward"] = lambda *arguments, **keywords: wrapper(partial(forward, *arguments, **keywords))
    try:
        yield
    finally:
        del vars(module)["forward"]
