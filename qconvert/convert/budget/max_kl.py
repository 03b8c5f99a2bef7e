"""`--max-kl`: convert the smallest mix that is estimated to meet the limit, measure it, and correct the estimate."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from qconvert.convert.budget.allocation import Mix, Options, allocate, smallest_within

MAX_CONVERSIONS = 4
"""One more, of the most accurate mix, follows if none of them met the limit."""
_AIM, _CLOSE_ENOUGH = 0.95, 0.88
"""Fractions of the limit. KL falls fourfold with each bit, so at 0.88 a tenth of a bit per weight is left to gain."""
_MAX_CORRECTION = 256
_SMALLEST_GAIN = 0.003
"""The fraction of the size below which another conversion is not worth its time."""


class Attempt(NamedTuple):
    mix: Mix
    kl: float


def first_estimate(options: Options, max_kl: float) -> Mix:
    return smallest_within(options, _AIM * max_kl)


def search(options: Options, max_kl: float, measure: Callable[[Mix], float]) -> list[Attempt]:
    """The conversions that were made, in order. If none is within the limit, one of them is the most accurate mix."""
    attempts: list[Attempt] = []
    mix = first_estimate(options, max_kl)
    while len(attempts) < MAX_CONVERSIONS and all(mix != tried.mix for tried in attempts):
        attempts.append(Attempt(mix, measure(mix)))
        best = smallest_passing(attempts, max_kl)
        if best and best.kl >= _CLOSE_ENOUGH * max_kl:
            break
        mix = _next_mix(options, attempts, max_kl)
        if best and mix.nbytes > (1 - _SMALLEST_GAIN) * best.mix.nbytes:
            break
    largest = smallest_within(options, 0)
    if not smallest_passing(attempts, max_kl) and all(largest != tried.mix for tried in attempts):
        attempts.append(Attempt(largest, measure(largest)))
    return attempts


def smallest_passing(attempts: Sequence[Attempt], max_kl: float) -> Attempt | None:
    return min((tried for tried in attempts if tried.kl <= max_kl), key=lambda tried: tried.mix.nbytes, default=None)


def _next_mix(options: Options, attempts: Sequence[Attempt], max_kl: float) -> Mix:
    """Between a mix that failed and one that passed, log KL is nearly linear in the size. Else scale the estimate."""
    best = smallest_passing(attempts, max_kl)
    failed = [tried for tried in attempts if tried.kl > max_kl and (not best or tried.mix.nbytes < best.mix.nbytes)]
    worse = max(failed, key=lambda tried: tried.mix.nbytes, default=None)
    if best and worse:
        share = 0.5
        if best.kl > 0 and worse.kl < math.inf:
            share = math.log(worse.kl / (_AIM * max_kl)) / math.log(worse.kl / best.kl)
        return allocate(options, worse.mix.nbytes + int(share * (best.mix.nbytes - worse.mix.nbytes)))
    # Until a mix has passed, each try aims further below the limit.
    nearest, aim = best or worse or attempts[-1], _AIM ** (1 if best else len(attempts) ** 2)
    correction = aim * max_kl / nearest.kl if nearest.kl > 0 else _MAX_CORRECTION
    return smallest_within(options, nearest.mix.loss * min(_MAX_CORRECTION, max(1 / _MAX_CORRECTION, correction)))
