"""The update in torch: the reference for the Triton kernel, and what runs where that cannot."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from qconvert.kernels.optim.rules import (
    BLOCK,
    NOISE_BITS,
    NOISE_STRIDES,
    RULES,
    SQUARE,
    Hyperparameters,
    Moments,
    UpdateStep,
)
from qconvert.kernels.tables import lasting
from qconvert.schemes.grids import DYNAMIC, UNSIGNED_DYNAMIC

Result = tuple[Tensor, ...]
"""The direction, and then the new moments."""


def _plain(n: Hyperparameters, g: Tensor) -> Result:
    return (g,)


def _momentum(n: Hyperparameters, g: Tensor, a: Tensor) -> Result:
    a = n.keep_a * a + n.take_a * g
    return n.weight_a * a + n.weight_g * g, a


def _lion(n: Hyperparameters, g: Tensor, a: Tensor) -> Result:
    return (n.weight_a * a + n.weight_g * g).sign(), n.keep_a * a + n.take_a * g


def _rms(n: Hyperparameters, g: Tensor, a: Tensor) -> Result:
    a = n.keep_a * a + n.take_a * g * g
    return g / (a.sqrt() + n.eps), a


def _rms_momentum(n: Hyperparameters, g: Tensor, a: Tensor, b: Tensor) -> Result:
    direction, a = _rms(n, g, a)
    b = n.keep_c * b + direction
    return b, a, b


def _centered(n: Hyperparameters, g: Tensor, a: Tensor, b: Tensor) -> Result:
    """`a` is the variance itself. As a difference of two rounded moments, it could fall to zero or below."""
    a = n.keep_a * (a + n.take_a * (g - b) * (g - b))
    return g / (a.sqrt() + n.eps), a, n.keep_a * b + n.take_a * g


def _centered_momentum(n: Hyperparameters, g: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Result:
    direction, a, b = _centered(n, g, a, b)
    c = n.keep_c * c + direction
    return c, a, b, c


def _adam(n: Hyperparameters, g: Tensor, a: Tensor, b: Tensor) -> Result:
    a, b = n.keep_a * a + n.take_a * g, n.keep_b * b + n.take_b * g * g
    return n.weight_a * a / (n.weight_b * b.sqrt() + n.eps), a, b


def _amsgrad(n: Hyperparameters, g: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Result:
    a, b = n.keep_a * a + n.take_a * g, n.keep_b * b + n.take_b * g * g
    c = torch.maximum(b, c)
    return n.weight_a * a / (n.weight_b * c.sqrt() + n.eps), a, b, c


def _ademamix(n: Hyperparameters, g: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Result:
    a, b, c = n.keep_a * a + n.take_a * g, n.keep_b * b + n.take_b * g * g, n.keep_c * c + n.take_c * g
    return (n.weight_a * a + n.weight_c * c) / (n.weight_b * b.sqrt() + n.eps), a, b, c


_RULES: dict[str, Callable[..., Result]] = {name: globals()[f"_{name}"] for name in RULES}


@cache
def levels(kind: int, device: torch.device) -> Tensor:
    """The number for each code, rising."""
    values = UNSIGNED_DYNAMIC if kind == SQUARE else DYNAMIC.values
    return lasting(torch.tensor(values, dtype=torch.float32, device="cpu"), device)


def _blocks(line: Tensor) -> Tensor:
    return pad(line, (0, -len(line) % BLOCK)).view(-1, BLOCK)


def decode(codes: Tensor, scales: Tensor, kind: int) -> Tensor:
    """A flat 8-bit moment as float32."""
    values = _blocks(levels(kind, codes.device).index_select(0, codes.int())) * scales[:, None]
    return (values * values if kind == SQUARE else values).view(-1)[: len(codes)]


def encode(moment: Tensor, kind: int, noise: Tensor | int = 1 << NOISE_BITS - 1) -> tuple[Tensor, Tensor]:
    """The codes and scales of a flat moment. Without noise, the codes are the nearest."""
    blocks = _blocks(moment.sqrt() if kind == SQUARE else moment)
    low, high = blocks.amin(dim=1), blocks.amax(dim=1)
    scales = torch.where(-low >= high, low, high)
    inverse = torch.where(scales.abs() >= 2.0**-126, 1 / scales, 0.0)
    x, table = (blocks * inverse[:, None]).view(-1)[: len(moment)], levels(kind, moment.device)
    lower = torch.bucketize(x, table[1:-1], right=True, out_int32=True)
    share = (x - table.index_select(0, lower)) / table.diff().index_select(0, lower)
    codes = lower + ((share.clamp(0, 1) * 2**NOISE_BITS).round() + noise >= 2**NOISE_BITS)
    return (torch.maximum(codes, moment > 0) if kind == SQUARE else codes).to(torch.uint8), scales


def clipping(squares: Tensor, max_unorm: float) -> Tensor:
    """The direction's factor, from its squared norm and the parameter's. A parameter of zeros may move freely."""
    direction, parameter = squares.sqrt()
    return torch.where(parameter > 0, max_unorm * parameter / direction, 1.0).clamp(max=1.0)


def _pieces(parameter: Tensor) -> Iterator[tuple[slice, slice]]:
    """Runs of elements and their blocks, short enough that temporaries stay small, and on a CPU in its cache."""
    length = 2**16 if parameter.is_cpu else 2**23
    for start in range(0, len(parameter), length):
        yield slice(start, start + length), slice(start // BLOCK, (start + length) // BLOCK)


def _advance(step: UpdateStep, p: Tensor, gradient: Tensor, moments: Moments, run: slice, blocks: slice) -> Result:
    n, gradient = step.numbers, gradient[run].float()
    old = [
        values[run] if scales is None else decode(values[run], scales[blocks], kind)
        for (values, scales), kind in zip(moments, RULES[step.rule], strict=True)
    ]
    g = gradient * (n.gain if step.gain is None else n.gain * step.gain)
    result = _RULES[step.rule](n, g + n.l2 * p if n.l2 else g, *old)
    if step.skip_zeros:
        kept = torch.zeros_like(p), *old
        return tuple(torch.where(gradient == 0, *pair) for pair in zip(kept, result, strict=True))
    return result


def update(step: UpdateStep, parameter: Tensor, gradient: Tensor, moments: Moments) -> None:
    """Change a contiguous parameter and its moments in place. The arithmetic is in float32."""
    parameter, gradient = parameter.view(-1), gradient.view(-1)
    moments = [(values.view(-1), scales) for values, scales in moments]
    rate: Tensor | float = step.numbers.lr
    if step.max_unorm:
        squares = parameter.new_zeros(2, dtype=torch.float32)
        for run, blocks in _pieces(parameter):
            p = parameter[run].float()
            squares += torch.stack([_advance(step, p, gradient, moments, run, blocks)[0], p]).square().sum(dim=1)
        rate = rate * clipping(squares, step.max_unorm)

    for run, blocks in _pieces(parameter):
        p = parameter[run].float()
        direction, *advanced = _advance(step, p, gradient, moments, run, blocks)
        moved = step.numbers.shrink * p - rate * direction
        parameter[run] = torch.where(gradient[run] == 0, p, moved) if step.skip_zeros else moved
        for (values, scales), new, kind, stride in zip(
            moments, advanced, RULES[step.rule], NOISE_STRIDES, strict=False
        ):
            if scales is None:
                values[run] = new
            else:
                noise = torch.arange(len(p), device=p.device) * stride + (run.start + step.seed) * stride % 2**32
                values[run], scales[blocks] = encode(new, kind, (noise & 2**32 - 1) >> 32 - NOISE_BITS)
