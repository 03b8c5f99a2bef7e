"""The Triton side of the update: launches `triton_kernels.update`, on the current device, and never waits for it."""

from functools import cache

import torch
from torch import Tensor

from qconvert.kernels.matmul.launcher import Launcher
from qconvert.kernels.optim import triton_kernels
from qconvert.kernels.optim.reference import clipping, levels
from qconvert.kernels.optim.rules import BLOCK, RULES, Moments, UpdateStep

_ROWS = 8
"""Blocks for one program of four warps."""
_GRAIN = 8
"""Sizes that this divides are read 16 bytes at a time."""
_ABSENT = (None, None, None)


@cache
def _launcher(rule: str, skip_zeros: bool, grain: int, run: int, device: torch.device) -> Launcher:
    a, b, c = (*RULES[rule], 0, 0, 0)[:3]
    return Launcher(
        triton_kernels.update, RULE=triton_kernels.RULES[rule], KIND_A=a, KIND_B=b, KIND_C=c, SKIP_ZEROS=skip_zeros,
        GRAIN=grain, ROWS=_ROWS, RUN=run,
    )  # fmt: skip


def update(step: UpdateStep, parameter: Tensor, gradient: Tensor, moments: Moments) -> None:
    """As `reference.update`."""
    size, device = parameter.numel(), parameter.device
    widest = max(parameter.itemsize, gradient.itemsize)
    slots: list[tuple[Tensor | None, ...]] = [_ABSENT] * 3
    for index, kind in enumerate(RULES[step.rule]):
        values, scales = moments[index]
        if scales is None:
            slots[index], widest = (values, None, None), 4
        else:
            slots[index] = values, scales, levels(kind, device)
    grain = 1 if size % _GRAIN else _GRAIN
    launch = _launcher(step.rule, step.skip_zeros, grain, 16 // widest, device)
    grid, clip = (-(-size // (_ROWS * BLOCK)), 1, 1), None
    if step.max_unorm:
        squares = parameter.new_empty((grid[0], 2), dtype=torch.float32)
        launch(grid, parameter, gradient, *slots, step.gain, None, squares, step.numbers, size // grain, step.seed)
        clip = clipping(squares.sum(dim=0), step.max_unorm)
    launch(grid, parameter, gradient, *slots, step.gain, clip, None, step.numbers, size // grain, step.seed)
