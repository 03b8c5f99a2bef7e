"""The options that a quantization method takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qconvert.methods.activation_stats import ActivationStats


@dataclass(frozen=True)
class MethodOptions:
    seed: int | None = None
    """If given, rounding is stochastic."""
    outer: Tensor | None = None
    """A fixed outermost scale [matrices, 1], such as the global scale that fused NVFP4 layers share."""
    stats: Sequence[ActivationStats] = ()
    """Empty without calibration. Otherwise the method gets a float32 copy of the matrix, which it may change."""
    drift: float = 0.0
    """The fraction of earlier layers' error that this layer compensates (after GPTAQ, arXiv 2504.02692)."""
    damping: float = 0.01
    """Added to the Hessian's diagonal, as a fraction of its mean."""
    optional_low_rank: bool = False
    """Whether the weight must be accurate without its low-rank factors, since a runtime may not load the adapter."""
    importance: Tensor | None = None
    """The mean squared input of each column of the matrix that the method gets, from an importance matrix or a norm.

    It is [in], or [experts, in] if the rows are split evenly among experts. Rows that have `stats` ignore it.
    `quantize_matrix` takes it without the transform's column scales, and applies those.
    """
    embedding: bool = False
    """Whether the matrix is an output head or a tied embedding. Its damping is the median of the Hessian's diagonal."""
    factors: list[Any] | None = None
    """For chunks of rows with the same statistics: GPTQ stores its Cholesky factors here, and reuses them."""

    def damping_term(self, stats: ActivationStats) -> Tensor:
        """The value to add to the diagonal of `stats.hessian`."""
        if not self.embedding:
            return stats.damping_term(self.damping)
        # A few huge hidden channels dominate the mean, so it only counts once calibration has raised the damping.
        diagonal = stats.hessian.diagonal()
        median = diagonal.sort().values[len(diagonal) // 2]
        raised = diagonal.mean() * max(self.damping - MethodOptions.damping, 0)
        return torch.where(median > 0, median + raised, stats.damping_term(self.damping))


DEFAULT_OPTIONS = MethodOptions()
