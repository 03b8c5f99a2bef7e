"""The torch reference implementation of the optimizer step, also used where Triton is unavailable."""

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
    SECOND_MOMENT,
    Hyperparameters,
    Moments,
    UpdateStep,
)
from qconvert.kernels.tables import persistent_copy
from qconvert.schemes.grids import DYNAMIC, UNSIGNED_DYNAMIC

Result = tuple[Tensor, ...]
"""The update direction, followed by the new moments."""


def _plain(hp: Hyperparameters, g: Tensor) -> Result:
    return (g,)


def _momentum(hp: Hyperparameters, g: Tensor, a: Tensor) -> Result:
    a = hp.beta_a * a + hp.rate_a * g
    return hp.weight_a * a + hp.weight_g * g, a


def _lion(hp: Hyperparameters, g: Tensor, a: Tensor) -> Result:
    return (hp.weight_a * a + hp.weight_g * g).sign(), hp.beta_a * a + hp.rate_a * g


def _rms(hp: Hyperparameters, g: Tensor, a: Tensor) -> Result:
    a = hp.beta_a * a + hp.rate_a * g * g
    return g / (a.sqrt() + hp.eps), a


def _rms_momentum(hp: Hyperparameters, g: Tensor, a: Tensor, b: Tensor) -> Result:
    direction, a = _rms(hp, g, a)
    b = hp.beta_c * b + direction
    return b, a, b


def _centered(hp: Hyperparameters, g: Tensor, a: Tensor, b: Tensor) -> Result:
    """Tracks the variance directly in `a`. Computed as a difference of two quantized moments, it could go negative."""
    a = hp.beta_a * (a + hp.rate_a * (g - b) * (g - b))
    return g / (a.sqrt() + hp.eps), a, hp.beta_a * b + hp.rate_a * g


def _centered_momentum(hp: Hyperparameters, g: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Result:
    direction, a, b = _centered(hp, g, a, b)
    c = hp.beta_c * c + direction
    return c, a, b, c


def _adam(hp: Hyperparameters, g: Tensor, a: Tensor, b: Tensor) -> Result:
    a, b = hp.beta_a * a + hp.rate_a * g, hp.beta_b * b + hp.rate_b * g * g
    return hp.weight_a * a / (hp.weight_b * b.sqrt() + hp.eps), a, b


def _amsgrad(hp: Hyperparameters, g: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Result:
    a, b = hp.beta_a * a + hp.rate_a * g, hp.beta_b * b + hp.rate_b * g * g
    c = torch.maximum(b, c)
    return hp.weight_a * a / (hp.weight_b * c.sqrt() + hp.eps), a, b, c


def _ademamix(hp: Hyperparameters, g: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Result:
    a, b, c = hp.beta_a * a + hp.rate_a * g, hp.beta_b * b + hp.rate_b * g * g, hp.beta_c * c + hp.rate_c * g
    return (hp.weight_a * a + hp.weight_c * c) / (hp.weight_b * b.sqrt() + hp.eps), a, b, c


_RULES: dict[str, Callable[..., Result]] = {name: globals()[f"_{name}"] for name in RULES}


@cache
def levels(kind: int, device: torch.device) -> Tensor:
    """The value of each 8-bit code, in ascending order."""
    values = UNSIGNED_DYNAMIC if kind == SECOND_MOMENT else DYNAMIC.values
    return persistent_copy(torch.tensor(values, dtype=torch.float32, device="cpu"), device)


def _blocks(flat: Tensor) -> Tensor:
    return pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)


def decode(codes: Tensor, scales: Tensor, kind: int) -> Tensor:
    """Dequantize a flat 8-bit moment to float32."""
    values = _blocks(levels(kind, codes.device).index_select(0, codes.int())) * scales[:, None]
    return (values * values if kind == SECOND_MOMENT else values).view(-1)[: len(codes)]


def encode(moment: Tensor, kind: int, noise: Tensor | int = 1 << NOISE_BITS - 1) -> tuple[Tensor, Tensor]:
    """Quantize a flat moment to codes and per-block scales. The default `noise` rounds to nearest."""
    blocks = _blocks(moment.sqrt() if kind == SECOND_MOMENT else moment)
    low, high = blocks.amin(dim=1), blocks.amax(dim=1)
    scales = torch.where(-low >= high, low, high)
    inverse = torch.where(scales.abs() >= 2.0**-126, 1 / scales, 0.0)
    x, table = (blocks * inverse[:, None]).view(-1)[: len(moment)], levels(kind, moment.device)
    lower = torch.bucketize(x, table[1:-1], right=True, out_int32=True)
    fraction = (x - table.index_select(0, lower)) / table.diff().index_select(0, lower)
    codes = lower + ((fraction.clamp(0, 1) * 2**NOISE_BITS).round() + noise >= 2**NOISE_BITS)
    return (torch.maximum(codes, moment > 0) if kind == SECOND_MOMENT else codes).to(torch.uint8), scales


def unorm_clip_factor(sq_norms: Tensor, max_unorm: float) -> Tensor:
    """The factor that enforces `max_unorm`, from the squared norms of (update, parameter). 1 for a zero parameter."""
    direction, parameter = sq_norms.sqrt()
    return torch.where(parameter > 0, max_unorm * parameter / direction, 1.0).clamp(max=1.0)


def _chunks(parameter: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield (element range, block range), small enough to limit temporaries and to stay in a CPU's cache."""
    length = 2**16 if parameter.is_cpu else 2**23
    for start in range(0, len(parameter), length):
        yield slice(start, start + length), slice(start // BLOCK, (start + length) // BLOCK)


def _apply_rule(step: UpdateStep, p: Tensor, gradient: Tensor, moments: Moments, chunk: slice, blocks: slice) -> Result:
    hp, gradient = step.numbers, gradient[chunk].float()
    old = [
        values[chunk] if scales is None else decode(values[chunk], scales[blocks], kind)
        for (values, scales), kind in zip(moments, RULES[step.rule], strict=True)
    ]
    g = gradient * (hp.gain if step.gain is None else hp.gain * step.gain)
    result = _RULES[step.rule](hp, g + hp.l2 * p if hp.l2 else g, *old)
    if step.skip_zeros:
        kept = torch.zeros_like(p), *old
        return tuple(torch.where(gradient == 0, *pair) for pair in zip(kept, result, strict=True))
    return result


def update(step: UpdateStep, parameter: Tensor, gradient: Tensor, moments: Moments) -> None:
    """Update a contiguous parameter and its moments in place. The arithmetic is in float32."""
    parameter, gradient = parameter.view(-1), gradient.view(-1)
    moments = [(values.view(-1), scales) for values, scales in moments]
    rate: Tensor | float = step.numbers.lr
    if step.max_unorm:
        sq_norms = parameter.new_zeros(2, dtype=torch.float32)
        for chunk, blocks in _chunks(parameter):
            p = parameter[chunk].float()
            sq_norms += torch.stack([_apply_rule(step, p, gradient, moments, chunk, blocks)[0], p]).square().sum(dim=1)
        rate = rate * unorm_clip_factor(sq_norms, step.max_unorm)

    for chunk, blocks in _chunks(parameter):
        p = parameter[chunk].float()
        direction, *new_moments = _apply_rule(step, p, gradient, moments, chunk, blocks)
        updated = step.numbers.decay_factor * p - rate * direction
        parameter[chunk] = torch.where(gradient[chunk] == 0, p, updated) if step.skip_zeros else updated
        for (values, scales), new, kind, stride in zip(
            moments, new_moments, RULES[step.rule], NOISE_STRIDES, strict=False
        ):
            if scales is None:
                values[chunk] = new
            else:
                noise = torch.arange(len(p), device=p.device) * stride + (chunk.start + step.seed) * stride % 2**32
                values[chunk], scales[blocks] = encode(new, kind, (noise & 2**32 - 1) >> 32 - NOISE_BITS)
