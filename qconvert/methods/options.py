"""The options that a quantization method takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from qconvert.methods.activation_stats import ActivationStats


@dataclass(frozen=True)
class MethodOptions:
    seed: int | None = None
    """If given, rounding is stochastic."""
    outer: Tensor | None = None
    """A fixed outermost scale [1, 1], such as the global scale that fused NVFP4 layers share."""
    stats: Sequence[ActivationStats] = ()
    """Empty without calibration. Otherwise the method gets a float32 copy of the matrix, which it may change."""
    drift: float = 0.0
    """The fraction of earlier layers' error that this layer compensates (after GPTAQ, arXiv 2504.02692)."""
    damping: float = 0.01
    """Added to the Hessian's diagonal, as a fraction of its mean."""
    optional_low_rank: bool = False
    """Whether the weight must be accurate without its low-rank factors, since a runtime may not load the adapter."""


DEFAULT_OPTIONS = MethodOptions()
