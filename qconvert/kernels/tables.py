"""A grid as the small tensors that kernels look things up in."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qconvert.schemes.grids import FloatGrid, Grid, levels


def lasting(constant: Tensor, device: torch.device) -> Tensor:
    """A copy on `device` that may be kept for good.

    While `torch.compile` warms up a CUDA graph, what this thread allocates is the graph's, and must not outlive it.
    """
    if device.type != "cuda":
        return constant.to(device)
    device = torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
    with ThreadPoolExecutor(1) as other:
        return other.submit(constant.to, device).result()


class Tables:
    """Lookups for one grid on one device, each built at its first use.

    Rounding to an uneven grid takes one load. A float32's leading bits (`raw >> shift`) name a *cell* so
    narrow that at most one decision threshold falls in it, and the cell's entry says where.
    """

    def __init__(self, grid: Grid, device: torch.device) -> None:
        self._grid, self._device = grid, device
        self._values = np.array(grid.values, dtype=np.float32)
        # Keying by sign keeps both zeros, so that tiny negatives get the code that other encoders give.
        codes = {(v, math.copysign(1, v)): c for c, v in reversed(list(enumerate(grid.values))) if v == v}
        self._order = np.array([codes[key] for key in sorted(codes)])
        ordered = self._values[self._order]
        middles = ((ordered[:-1].astype(np.float64) + ordered[1:]) / 2).astype(np.float32)
        tie_goes_up = (middles == 0) | (isinstance(grid, FloatGrid) & (self._order[1:] % 2 == 0))
        self._thresholds = np.where(tie_goes_up, np.nextafter(middles, np.float32(-np.inf)), middles)
        # As raw bits: the largest magnitude that is still on the side of each threshold nearer to zero.
        self._edges = self._thresholds.view(np.uint32) - (self._thresholds < 0).astype(np.uint32)

        self.shift = min(23, 32 - 2 * grid.bits)
        while len(set(self._edges >> self.shift)) < len(self._edges):
            self.shift -= 1
        self.rough_shift = max(self.shift - 3, 12)

    def _tensor(self, array: NDArray[np.generic]) -> Tensor:
        return lasting(torch.from_numpy(array), self._device)

    def _nearest(self, raw: NDArray[np.integer]) -> NDArray[np.uint32]:
        codes: NDArray[np.uint32] = self._order[np.searchsorted(self._thresholds, raw.view(np.float32))]
        return codes.astype(np.uint32)

    @cached_property
    def values(self) -> Tensor:
        """The number for each code."""
        return self._tensor(self._values)

    @cached_property
    def thresholds(self) -> Tensor:
        """Rising. A number above exactly i of them rounds to the code `order[i]`."""
        return self._tensor(self._thresholds)

    @cached_property
    def order(self) -> Tensor:
        return self._tensor(self._order.astype(np.uint8))

    @cached_property
    def cells(self) -> Tensor:
        """For each cell, from the top bit down: its threshold's trailing bits, the outer code, the inner code."""
        first = np.arange(2 ** (32 - self.shift), dtype=np.uint32) << self.shift
        entries = self._nearest(first) | self._nearest(first | (2**self.shift - 1)) << self._grid.bits
        entries[self._edges >> self.shift] |= self._edges << (32 - self.shift)
        return self._tensor(entries.view(np.int32))

    @cached_property
    def rough(self) -> Tensor:
        """The grid value nearest the middle of each cell of `rough_shift`. Good enough to score a scale."""
        first = np.arange(2 ** (32 - self.rough_shift), dtype=np.uint32) << self.rough_shift
        return self._tensor(self._values[self._nearest(first | 1 << (self.rough_shift - 1))])

    @cached_property
    def neighbours(self) -> Tensor:
        """At `2 * code` the code of the next lower number, and after it the next higher. The ends stay put."""
        ladder = levels(self._grid)
        pairs = np.zeros((len(self._values), 2), dtype=np.int32)
        for code in self._order:
            rung = ladder.index(self._grid.values[code])
            lower, higher = ladder[max(rung - 1, 0)], ladder[min(rung + 1, len(ladder) - 1)]
            pairs[code] = self._grid.values.index(lower), self._grid.values.index(higher)
        return self._tensor(pairs.reshape(-1))


@lru_cache(maxsize=64)
def tables(grid: Grid, device: torch.device) -> Tables:
    return Tables(grid, device)
