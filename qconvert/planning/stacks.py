"""Stacking small matrices of one shape along their rows, so that they share each read, kernel launch and copy.

A matrix gets the same bytes and the same error in any stack, and alone.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorLocation
from qconvert.planning.chunking import IO_FRACTION, bytes_per_weight
from qconvert.schemes.scheme import WHOLE, Scheme
from qconvert.targets import Target

Item = TypeVar("Item")

MAX_STACK_WEIGHTS = 2**25
"""About as many as a matrix of an 8B model has, which keeps a GPU busy."""
MIN_STACKS = 32
"""A stack is at most the inverse of this of a model, so that all workers get some, and progress is steady."""


class Stacking(NamedTuple):
    kind: Hashable = None
    """Only tensors of one kind are stacked together."""
    weights: int = 1
    """In each of them."""
    capacity: int = 1
    """The most tensors that a stack may hold."""


ALONE = Stacking()


def plan_stacking(
    tensors: Iterable[tuple[ManifestEntry, TensorLocation, Hashable]], target: Target, max_memory: int | None = None
) -> dict[str, Stacking]:
    """By name, for the tensors that can be stacked. Each comes with its source, and what else a stack must share."""
    kinds: dict[object, list[tuple[ManifestEntry, TensorLocation]]] = {}
    total = 0
    for entry, source, traits in tensors:
        if qspec := entry.qspec:
            total += source.size
            fold = entry.fold and (bool(entry.fold.rows), bool(entry.fold.columns), entry.fold.offset)
            moved = entry.split or (entry.placement and not entry.placement.keeps_order)
            if not moved:
                key = qspec, qspec.scheme.name, type(source), source.dtype, source.shape, entry.view, entry.rounding
                kinds.setdefault((key, entry.shard, fold, traits), []).append((entry, source))

    found: dict[str, Stacking] = {}
    for kind, members in enumerate(kinds.values()):
        entry, source = members[0]
        limit = min(MAX_STACK_WEIGHTS, total // MIN_STACKS)
        if max_memory is not None:
            limit = min(limit, int(max_memory * (1 - IO_FRACTION) / bytes_per_weight(source, entry.qspec)))
        if limit >= 2 * source.size and _is_stackable(entry, target):
            stacking = Stacking(kind, source.size, limit // source.size)
            found |= {entry.name: stacking for entry, _ in members}
    return found


def _is_stackable(entry: ManifestEntry, target: Target) -> bool:
    """Whether no block of scales and no packed word would span two matrices, and each is rounded row by row."""
    assert entry.qspec
    scheme, rows = entry.qspec.scheme, entry.qspec.shape[0]
    nested = [storage.block[0] for storage in (scheme.scale, scheme.offset) if isinstance(storage, Scheme)]
    heights = [height for height in (scheme.block[0], *nested) if height != WHOLE]
    return (
        rows > 1
        and rows % math.lcm(target.codec.packed_rows, scheme.band_rows, *heights) == 0
        and (scheme.block[0] == 1 or not nested)
        and not entry.qspec.rank
        and entry.rounding != "stochastic"  # the random numbers depend on the tensor's name
        and entry.source.dtype != "F64"  # each is checked for underflow
    )


def stacked(
    items: Iterable[Item], stacking: Callable[[Item], Stacking], max_weights: int = MAX_STACK_WEIGHTS
) -> list[list[Item]]:
    """All items in stacks, in the order of each stack's first item."""
    stacks: list[list[Item]] = []
    last: dict[Hashable, list[Item]] = {}
    for item in items:
        kind, weights, capacity = stacking(item)
        stack = last.get(kind)
        if stack is None or len(stack) >= min(capacity, max_weights // weights):
            stacks.append(stack := [])
            last[kind] = stack
        stack.append(item)
    return stacks


def joint_stacking(members: Sequence[Stacking]) -> Stacking:
    """For tensors that must go to one worker together."""
    if not members[1:]:
        return members[0]
    count = max(1, min(member.capacity for member in members) // len(members))
    return Stacking(tuple(member.kind for member in members), sum(member.weights for member in members), count)
