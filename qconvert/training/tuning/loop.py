"""The training loop, which evaluates on held-out text at intervals and keeps the best state."""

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
from qconvert.training.tuning.teacher import TeacherLogits, count_positions, in_batches, mean_kl, total_kl
from qconvert.training.tuning.trainable import MAX_OFFSET

_EVALUATIONS = 8
_BETAS, _EPSILON = (0.9, 0.99), 1e-14
_LATENT_RATE = 0.1
"""The latent weights' learning rate relative to the scales'. At 0.5, so many codes flip that accuracy drops."""


def train(
    student: Student, sequences: TokenSequences, training: Sequence[TeacherLogits],
    held_out: Sequence[TeacherLogits], schedule: Schedule, device: torch.device, advance: Callable[[int], None],
) -> tuple[int, Snapshot]:  # fmt: skip
    """Return the best step and its snapshot. The step is 0 if none improved on the start."""

    def evaluate() -> float:
        with torch.no_grad(), student.running() as model:
            return mean_kl(model, sequences, held_out, schedule.batch_size, device)

    offsets = [offset.parameter for offset in student.offsets]
    optimizers = _optimizers(student, schedule.learning_rate)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, schedule.lr_multiplier) for optimizer in optimizers]
    eval_steps = {math.ceil(schedule.steps * (n + 1) / _EVALUATIONS) for n in range(_EVALUATIONS)}
    with _fast_and_deterministic(device):
        best_kl, best = evaluate(), (0, Snapshot())
        for step, batch in zip(range(1, schedule.steps + 1), _epochs(training, schedule), strict=False):
            with torch.enable_grad(), student.running() as model:
                loss = total_kl(model, sequences, batch, device) / count_positions(batch)
                loss.backward()  # type: ignore[no-untyped-call]
            for optimizer, rate in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                rate.step()
            with torch.no_grad():
                torch._foreach_clamp_min_(offsets, -MAX_OFFSET)
                torch._foreach_clamp_max_(offsets, MAX_OFFSET)
            advance(len(batch))
            if step in eval_steps:
                if not math.isfinite(kl := evaluate()):
                    break
                if kl < best_kl:
                    best_kl, best = kl, (step, student.snapshot())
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


def _epochs(targets: Sequence[TeacherLogits], schedule: Schedule) -> Iterator[list[TeacherLogits]]:
    rng = random.Random(schedule.seed)
    while True:
        batches = list(in_batches(rng.sample(targets, len(targets)), schedule.batch_size))
        yield from rng.sample(batches, len(batches))


@contextmanager
def _fast_and_deterministic(device: torch.device) -> Iterator[None]:
    """On a GPU, use TF32 matmuls and the attention backend whose backward pass is deterministic."""
    if device.type != "cuda":
        yield
        return
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        matmul.fp32_precision = before
