"""What calibration learns about the inputs of a matrix."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qconvert.kernels.hadamard import rotate


@dataclass(frozen=True)
class ActivationStats:
    """Float32 means over the tokens X that some rows of a matrix met. Each expert of a fused tensor has its own."""

    rows: slice
    tokens: int
    hessian: Tensor
    """Of XᵀX."""
    magnitude: Tensor
    """Of |X|."""
    drift: Tensor | None = None
    """Of DᵀX, where D is what the rounding of earlier layers has taken from these rows' outputs."""

    def through(self, row_scale: Tensor | None, column_scale: Tensor | None, hadamard: int = 0) -> ActivationStats:
        """For the matrix with its rows multiplied, its columns divided, and then rotated."""
        hessian, magnitude, drift = self.hessian, self.magnitude, self.drift
        if column_scale is not None:
            scale = column_scale.float()
            hessian, magnitude = (hessian * scale).mul_(scale[:, None]), magnitude * scale
            drift = None if drift is None else drift * scale
        if hadamard:
            hessian = rotate(hessian, hadamard).T.contiguous()
            hessian = rotate(hessian, hadamard)
            drift = None if drift is None else rotate(drift, hadamard)
        if row_scale is not None and drift is not None:
            drift = drift * row_scale[self.rows, None]
        return replace(self, hessian=hessian, magnitude=magnitude, drift=drift)

    def ridge(self, damping: float) -> Tensor:
        """What to add to the Hessian's diagonal. Few tokens miss many directions, which must not count as free."""
        return self.hessian.diagonal().mean() * (damping + 0.1 * len(self.hessian) / self.tokens)

    def energy(self, matrix: Tensor) -> Tensor:
        """The mean squared output of some rows."""
        return (matrix @ self.hessian).mul_(matrix).sum(dtype=torch.float64).clamp_(min=0)


def output_error(source: Tensor, decoded: Tensor, inputs: list[ActivationStats]) -> float:
    """`‖X (decoded - source)ᵀ‖ / ‖X sourceᵀ‖` over all tokens."""
    whole = sum(one.tokens * float(one.energy(source[one.rows].float())) for one in inputs)
    lost = sum(one.tokens * float(one.energy(decoded[one.rows] - source[one.rows])) for one in inputs)
    return float((lost / whole) ** 0.5) if whole else 0.0
