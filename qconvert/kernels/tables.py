"""Lookup tables that kernels use to round to a quantization grid and to decode its codes."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qconvert.schemes.grids import FloatGrid, Grid, levels


def persistent_copy(constant: Tensor, device: torch.device) -> Tensor:
    """Copy a constant to `device` so that it is safe to cache.

    While `torch.compile` warms up a CUDA graph, this thread allocates from the graph's memory pool, so another thread
    makes the copy.
    """
    if device.type != "cuda":
        return constant.to(device)
    device = torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
    with ThreadPoolExecutor(1) as worker:
        return worker.submit(constant.to, device).result()


class GridTables:
    """The lookup tables for one grid on one device, each built on first use.

    Rounding to a non-uniform grid takes one load. A float32's leading bits (`raw >> shift`) select a bucket that is
    narrow enough to contain at most one rounding threshold, and the bucket's entry locates that threshold.
    """

    def __init__(self, grid: Grid, device: torch.device) -> None:
        self._grid, self._device = grid, device
        self._values = np.array(grid.values, dtype=np.float32)
        # Keying by sign keeps both zeros, so that tiny negatives get the code that other encoders give.
        codes = {(v, math.copysign(1, v)): c for c, v in reversed(list(enumerate(grid.values))) if v == v}
        self._order = np.array([codes[key] for key in sorted(codes)])
        ordered = self._values[self._order]
        midpoints = ((ordered[:-1].astype(np.float64) + ordered[1:]) / 2).astype(np.float32)
        tie_goes_up = (midpoints == 0) | (isinstance(grid, FloatGrid) & (self._order[1:] % 2 == 0))
        self._thresholds = np.where(tie_goes_up, np.nextafter(midpoints, np.float32(-np.inf)), midpoints)
        # As raw bits: the largest magnitude that is still on the side of each threshold nearer to zero.
        self._edges = self._thresholds.view(np.uint32) - (self._thresholds < 0).astype(np.uint32)

        self.shift = min(23, 32 - 2 * grid.bits)
        while len(set(self._edges >> self.shift)) < len(self._edges):
            self.shift -= 1
        self.approx_shift = max(self.shift - 3, 12)

    def _tensor(self, array: NDArray[np.generic]) -> Tensor:
        return persistent_copy(torch.from_numpy(array), self._device)

    def _nearest(self, raw: NDArray[np.integer]) -> NDArray[np.uint32]:
        codes: NDArray[np.uint32] = self._order[np.searchsorted(self._thresholds, raw.view(np.float32))]
        return codes.astype(np.uint32)

    @cached_property
    def values(self) -> Tensor:
        """The float32 value of each code."""
        return self._tensor(self._values)

    @cached_property
    def thresholds(self) -> Tensor:
        """Ascending rounding thresholds. A value above exactly i of them rounds to the code `order[i]`."""
        return self._tensor(self._thresholds)

    @cached_property
    def order(self) -> Tensor:
        return self._tensor(self._order.astype(np.uint8))

    @cached_property
    def buckets(self) -> Tensor:
        """One int32 per bucket. High to low: its threshold's low bits, the code away from zero, the code toward it."""
        first = np.arange(2 ** (32 - self.shift), dtype=np.uint32) << self.shift
        entries = self._nearest(first) | self._nearest(first | (2**self.shift - 1)) << self._grid.bits
        entries[self._edges >> self.shift] |= self._edges << (32 - self.shift)
        return self._tensor(entries.view(np.int32))

    @cached_property
    def approx(self) -> Tensor:
        """The grid value nearest the center of each bucket of `approx_shift`. Accurate enough for scale search."""
        first = np.arange(2 ** (32 - self.approx_shift), dtype=np.uint32) << self.approx_shift
        return self._tensor(self._values[self._nearest(first | 1 << (self.approx_shift - 1))])

    @cached_property
    def neighbours(self) -> Tensor:
        """The codes of the next lower and higher values, at `2 * code` and `2 * code + 1`, clamped at the ends."""
        ordered = levels(self._grid)
        pairs = np.zeros((len(self._values), 2), dtype=np.int32)
        for code in self._order:
            i = ordered.index(self._grid.values[code])
            lower, higher = (ordered[max(i - 1, 0)], ordered[min(i + 1, len(ordered) - 1)])
            pairs[code] = self._grid.values.index(lower), self._grid.values.index(higher)
        return self._tensor(pairs.reshape(-1))


@lru_cache(maxsize=64)
def tables(grid: Grid, device: torch.device) -> GridTables:
    return GridTables(grid, device)
