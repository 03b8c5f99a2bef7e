"""What both sides of the update kernel are told: the rule, its numbers, and the moments that it keeps.

With `g = gain * gradient + l2 * parameter`, a rule advances up to three moments, a, b and c, and gives a direction.
The parameter becomes `shrink * parameter - lr * direction`.

An 8-bit moment is a code for each element, and a scale for each block: its element of greatest size, sign included.
A mean square is kept as its root, which then spans as many decades as the mean that it divides, and it never rounds
to zero. Rounding is stochastic, or a moment that moves by less than half a code in a step would never move.
"""

from typing import NamedTuple

from torch import Tensor

BLOCK = 256
NOISE_BITS = 15
"""What float32 has left below a code's eight bits."""
NOISE_STRIDES = (0x61C88647, 0x3EC1A571, 0x6A09E667)
"""Irrational shares of 2^32, one for each moment. Noise is the top of `(index + seed) * stride`, in 32 bits."""

MEAN, SQUARE = 1, 2
RULES: dict[str, tuple[int, ...]] = {
    "plain": (),
    "momentum": (MEAN,),
    "lion": (MEAN,),
    "rms": (SQUARE,),
    "rms_momentum": (SQUARE, MEAN),
    "centered": (SQUARE, MEAN),
    "centered_momentum": (SQUARE, MEAN, MEAN),
    "adam": (MEAN, SQUARE),
    "amsgrad": (MEAN, SQUARE, SQUARE),
    "ademamix": (MEAN, SQUARE, MEAN),
}
"""The kinds of each rule's moments."""


class Hyperparameters(NamedTuple):
    """All floats, so that none is compiled in. A moment moves to `keep * moment + take * news`."""

    lr: float
    gain: float = 1.0
    l2: float = 0.0
    shrink: float = 1.0
    eps: float = 0.0
    keep_a: float = 0.0
    take_a: float = 0.0
    keep_b: float = 0.0
    take_b: float = 0.0
    keep_c: float = 0.0
    take_c: float = 0.0
    # Shares of the direction, bias corrections included.
    weight_g: float = 0.0
    weight_a: float = 0.0
    weight_b: float = 0.0
    weight_c: float = 0.0


class UpdateStep(NamedTuple):
    """What the parameters of a group share, if they have taken equally many steps."""

    rule: str
    numbers: Hyperparameters
    seed: int
    """Below 2^31, and unrelated to the last step's."""
    skip_zeros: bool = False
    max_unorm: float = 0.0
    """If above 0, the direction's norm is held to this times the parameter's."""
    gain: Tensor | None = None
    """One float32 on the parameter's device: a further factor of the gradient."""


Moments = list[tuple[Tensor, Tensor | None]]
"""Each is float32 values and None, or uint8 codes and their float32 scales. All are contiguous."""
