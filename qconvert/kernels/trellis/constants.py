"""The tables and limits that all implementations of the trellis kernels share."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.kernels.tables import persistent_copy
from qconvert.schemes.grids import TRELLIS_GAINS, TRELLIS_RMS, TrellisGrid

MAX_ERROR_WEIGHT = 8
ERROR_UNIT = 4
"""Errors are multiples of this, so the low four bits of a path's cost are free to say which branch it takes."""
MAX_COST = 2**30
"""Costs saturate here. One more squared error still fits in an int32."""


class TrellisTables(NamedTuple):
    values: Tensor
    """The int32 value of each window."""
    gains: Tensor
    thresholds: Tensor
    """A run gets the gain code i if the mean fourth power of its values is above i of these 16 floats."""


@lru_cache(maxsize=16)
def trellis_tables(grid: TrellisGrid, device: torch.device) -> TrellisTables:
    # The grid's tails are lighter than a Gaussian's, which matters more with more bits. So the gain has some headroom,
    # and follows the fourth moment, which is 3 for a unit Gaussian.
    unit = TRELLIS_RMS / (1 + 0.04 * (grid.bits - 2))
    thresholds = [3 * (low * high) ** 2 * unit**4 for low, high in pairwise(TRELLIS_GAINS)]
    tables = (grid.values, torch.int32), (TRELLIS_GAINS, torch.float32), ([*thresholds, torch.inf], torch.float32)
    return TrellisTables(*(persistent_copy(torch.tensor(t, dtype=dtype, device="cpu"), device) for t, dtype in tables))
