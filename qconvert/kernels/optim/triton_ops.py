"""Launches the fused optimizer kernel on the current device, without synchronizing."""

from functools import cache

import torch
from torch import Tensor

from qconvert.kernels.matmul.launcher import Launcher
from qconvert.kernels.optim import triton_kernels
from qconvert.kernels.optim.reference import levels, unorm_clip_factor
from qconvert.kernels.optim.rules import BLOCK, RULES, Moments, UpdateStep

_ROWS = 8
"""Quantization blocks per program of four warps."""
_ALIGN = 8
"""Tensors whose size is a multiple of this are loaded 16 bytes at a time."""
_ABSENT = (None, None, None)


@cache
def _launcher(rule: str, skip_zeros: bool, align: int, vector: int, device: torch.device) -> Launcher:
    a, b, c = (*RULES[rule], 0, 0, 0)[:3]
    return Launcher(
        triton_kernels.update, RULE=triton_kernels.RULES[rule], KIND_A=a, KIND_B=b, KIND_C=c, SKIP_ZEROS=skip_zeros,
        ALIGN=align, ROWS=_ROWS, VECTOR=vector,
    )  # fmt: skip


def update(step: UpdateStep, parameter: Tensor, gradient: Tensor, moments: Moments) -> None:
    """See `reference.update`."""
    size, device = parameter.numel(), parameter.device
    itemsize = max(parameter.itemsize, gradient.itemsize)
    slots: list[tuple[Tensor | None, ...]] = [_ABSENT] * 3
    for index, kind in enumerate(RULES[step.rule]):
        values, scales = moments[index]
        if scales is None:
            slots[index], itemsize = (values, None, None), 4
        else:
            slots[index] = values, scales, levels(kind, device)
    align = 1 if size % _ALIGN else _ALIGN
    launch = _launcher(step.rule, step.skip_zeros, align, 16 // itemsize, device)
    grid, clip = (-(-size // (_ROWS * BLOCK)), 1, 1), None
    if step.max_unorm:
        sq_norms = parameter.new_empty((grid[0], 2), dtype=torch.float32)
        launch(grid, parameter, gradient, *slots, step.gain, None, sq_norms, step.numbers, size // align, step.seed)
        clip = unorm_clip_factor(sq_norms.sum(dim=0), step.max_unorm)
    launch(grid, parameter, gradient, *slots, step.gain, clip, None, step.numbers, size // align, step.seed)
