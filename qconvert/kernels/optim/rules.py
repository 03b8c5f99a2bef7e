"""The update rules, hyperparameters and moment formats shared by the torch and Triton optimizer steps.

With `g = gain * gradient + l2 * parameter`, a rule updates up to three moments (a, b and c) and returns an update
direction. The parameter becomes `decay_factor * parameter - lr * direction`.

An 8-bit moment has one code per element and one scale per block: the signed element of largest magnitude. A second
moment is stored as its square root, which has the same dynamic range as the first moment, and never rounds to zero.
Rounding is stochastic, because otherwise changes of less than half a quantization step would be lost.
"""

from typing import NamedTuple

from torch import Tensor

BLOCK = 256
NOISE_BITS = 15
"""The float32 mantissa bits that remain below an 8-bit code."""
NOISE_STRIDES = (0x61C88647, 0x3EC1A571, 0x6A09E667)
"""Irrational fractions of 2^32, one per moment. The noise is the top bits of the uint32 `(index + seed) * stride`."""

FIRST_MOMENT, SECOND_MOMENT = 1, 2
RULES: dict[str, tuple[int, ...]] = {
    "plain": (),
    "momentum": (FIRST_MOMENT,),
    "lion": (FIRST_MOMENT,),
    "rms": (SECOND_MOMENT,),
    "rms_momentum": (SECOND_MOMENT, FIRST_MOMENT),
    "centered": (SECOND_MOMENT, FIRST_MOMENT),
    "centered_momentum": (SECOND_MOMENT, FIRST_MOMENT, FIRST_MOMENT),
    "adam": (FIRST_MOMENT, SECOND_MOMENT),
    "amsgrad": (FIRST_MOMENT, SECOND_MOMENT, SECOND_MOMENT),
    "ademamix": (FIRST_MOMENT, SECOND_MOMENT, FIRST_MOMENT),
}
"""The kind of each moment that a rule keeps. A first moment is signed, and a second moment is not."""


class Hyperparameters(NamedTuple):
    """All floats, so that Triton specializes on none. A moment becomes `beta * moment + rate * new_value`."""

    lr: float
    gain: float = 1.0
    l2: float = 0.0
    decay_factor: float = 1.0
    eps: float = 0.0
    beta_a: float = 0.0
    rate_a: float = 0.0
    beta_b: float = 0.0
    rate_b: float = 0.0
    beta_c: float = 0.0
    rate_c: float = 0.0
    # Coefficients in the update direction, including bias corrections.
    weight_g: float = 0.0
    weight_a: float = 0.0
    weight_b: float = 0.0
    weight_c: float = 0.0


class UpdateStep(NamedTuple):
    """The settings shared by the parameters of a group that have the same step count."""

    rule: str
    numbers: Hyperparameters
    seed: int
    """Below 2^31, and uncorrelated with the previous step's seed."""
    skip_zeros: bool = False
    max_unorm: float = 0.0
    """If positive, the update direction's norm is clipped to this multiple of the parameter's norm."""
    gain: Tensor | None = None
    """An extra gradient multiplier: a float32 scalar on the parameter's device."""


Moments = list[tuple[Tensor, Tensor | None]]
"""Each moment is (float32 values, None) or (uint8 codes, float32 scales). All tensors are contiguous."""
