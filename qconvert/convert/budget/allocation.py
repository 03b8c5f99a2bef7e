"""The knapsack problem behind a budget: one option for each unit, with the least total loss in a number of bytes."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Option:
    nbytes: int
    loss: float
    scheme: str


Options = Mapping[str, Sequence[Option]]
"""By the unit's name."""


@dataclass(frozen=True)
class Mix:
    chosen: Mapping[str, Option]

    @property
    def nbytes(self) -> int:
        return sum(option.nbytes for option in self.chosen.values())

    @property
    def loss(self) -> float:
        return sum(option.loss for option in self.chosen.values())

    @property
    def schemes(self) -> dict[str, str]:
        return {name: option.scheme for name, option in self.chosen.items()}


def allocate(options: Options, budget: int) -> Mix:
    """Start each unit at its smallest option, then greedily take the upgrade that removes most loss per byte."""
    chosen = {name: min(by_scheme) for name, by_scheme in options.items()}
    budget -= sum(option.nbytes for option in chosen.values())
    steps: list[tuple[float, str, Option]] = []

    def push_best_upgrade(name: str) -> None:
        current = chosen[name]
        better = [
            ((option.loss - current.loss) / max(1, option.nbytes - current.nbytes), name, option)
            for option in options[name]
            if option.loss < current.loss and option.nbytes - current.nbytes <= budget
        ]
        if better:
            heapq.heappush(steps, min(better))

    for name in options:
        push_best_upgrade(name)
    while steps:
        _, name, option = heapq.heappop(steps)
        if (cost := option.nbytes - chosen[name].nbytes) <= budget:
            chosen[name], budget = option, budget - cost
        push_best_upgrade(name)
    return Mix(chosen)


def upgrades_of(options: Options, floor: Mapping[str, Option]) -> Options:
    """For each unit that has a `floor`, only that option and the larger ones. `allocate` then never makes it worse."""
    return {
        name: [o for o in by_scheme if name not in floor or o >= floor[name]] for name, by_scheme in options.items()
    }


def smallest_within(options: Options, max_loss: float) -> Mix:
    """The smallest mix whose loss is at most `max_loss`, to 0.1% of its size, or else the most accurate one."""
    low = sum(min(by_scheme).nbytes for by_scheme in options.values())
    if (smallest := allocate(options, low)).loss <= max_loss:
        return smallest
    best = allocate(options, sum(max(by_scheme).nbytes for by_scheme in options.values()))
    while best.loss <= max_loss and best.nbytes - low > 1 + low // 1000:
        if (tried := allocate(options, middle := (low + best.nbytes) // 2)).loss <= max_loss:
            best = tried
        else:
            low = middle
    return best
