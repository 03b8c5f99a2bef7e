"""The training loop. It is judged on held-back text as it goes, and gives the best state that it saw."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from qconvert.calibration.sequences import TokenSequences
from qconvert.planning.tuning import Schedule
from qconvert.training.optimizers import Adam
from qconvert.training.tuning.student import Snapshot, Student
from qconvert.training.tuning.teacher import TeacherLogits, in_batches, mean_kl, predictions_in, total_kl
from qconvert.training.tuning.trainable import REACH

_JUDGEMENTS = 8
_BETAS, _EPSILON = (0.9, 0.99), 1e-14
_LATENT_RATE = 0.1
"""The weights' learning rate, over that of the scales. At 0.5 so many codes flip that it does harm."""


def train(
    student: Student, windows: TokenSequences, training: Sequence[TeacherLogits], held_back:
    Sequence[TeacherLogits], schedule: Schedule,
    device: torch.device, advance: Callable[[int], None],
) -> tuple[int, Snapshot]:  # fmt: skip
    """The best state, and the steps behind it. Those are 0 if none was better than the start."""

    def judged() -> float:
        with torch.no_grad(), student.running() as model:
            return mean_kl(model, windows, held_back, schedule.batch_size, device)

    offsets = [offset.parameter for offset in student.offsets]
    optimizers = _optimizers(student, schedule.learning_rate)
    rates = [torch.optim.lr_scheduler.LambdaLR(optimizer, schedule.rate_at) for optimizer in optimizers]
    stops = {math.ceil(schedule.steps * (n + 1) / _JUDGEMENTS) for n in range(_JUDGEMENTS)}
    with _fast_and_repeatable(device):
        least, best = judged(), (0, Snapshot())
        for step, batch in zip(range(1, schedule.steps + 1), _epochs(training, schedule), strict=False):
            with torch.enable_grad(), student.running() as model:
                loss = total_kl(model, windows, batch, device) / predictions_in(batch)
                loss.backward()  # type: ignore[no-untyped-call]
            for optimizer, rate in zip(optimizers, rates, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                rate.step()
            with torch.no_grad():
                torch._foreach_clamp_min_(offsets, -REACH)
                torch._foreach_clamp_max_(offsets, REACH)
            advance(len(batch))
            if step in stops:
                if not math.isfinite(kl := judged()):
                    break
                if kl < least:
                    least, best = kl, (step, student.snapshot())
    return best


def _optimizers(student: Student, rate: float) -> list[torch.optim.Optimizer]:
    offsets = [offset.parameter for offset in student.offsets]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.Adam(offsets, rate, _BETAS, _EPSILON, fused=True)]
    if groups := [
        {"params": [matrix.latent], "lr": rate * _LATENT_RATE * matrix.latent_unit}
        for matrix in student.matrices
        if matrix.latent is not None
    ]:
        optimizers.append(Adam(groups, betas=_BETAS, eps=_EPSILON))
    return optimizers


def _epochs(lessons: Sequence[TeacherLogits], schedule: Schedule) -> Iterator[list[TeacherLogits]]:
    chance = random.Random(schedule.seed)
    while True:
        batches = list(in_batches(chance.sample(lessons, len(lessons)), schedule.batch_size))
        yield from chance.sample(batches, len(batches))


@contextmanager
def _fast_and_repeatable(device: torch.device) -> Iterator[None]:
    """On a GPU: float32 products on the tensor cores, and the attention whose gradient sums in a fixed order."""
    if device.type != "cuda":
        yield
        return
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        products.fp32_precision = before
