"""Low-rank updates of a quantized parameter, which are attached to its module for the length of a forward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn


class LoraFactors(NamedTuple):
    """The update of a parameter [experts, rows, columns] is `left @ right`. A matrix counts as one expert."""

    left: Tensor
    """[experts, rows, rank]"""
    right: Tensor
    """[experts, rank, columns]"""

    def transposed(self) -> LoraFactors:
        return LoraFactors(self.right.mT, self.left.mT)

    def routed(self, x: Tensor, expert: Tensor) -> Tensor:
        """`x[i] @ update[expert[i]].T` for x [tokens, columns], without forming the update.

        Every token goes through all experts' factors and is then masked, so that no shape depends on the routing.
        """
        chosen = expert[:, None] == torch.arange(len(self.left), device=expert.device)
        hidden = torch.einsum("tc,ekc->tek", x, self.right.to(x.dtype)) * chosen[..., None]
        return torch.einsum("tek,erk->tr", hidden, self.left.to(x.dtype))


def lora_of(module: nn.Module, name: str) -> Sequence[LoraFactors]:
    factors: Sequence[LoraFactors] = module.__dict__.get(f"_{name}_lora", ())
    return factors


@contextmanager
def with_lora(module: nn.Module, name: str, factors: Sequence[LoraFactors]) -> Iterator[None]:
    setattr(module, f"_{name}_lora", factors)
    try:
        yield
    finally:
        setattr(module, f"_{name}_lora", ())
