"""The statistics that calibration collects on a layer's inputs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qconvert.kernels.hadamard import rotate
from qconvert.weights.transform import InputTransform


@dataclass(frozen=True)
class ActivationStats:
    """Float32 means over the inputs X [tokens, in] of some rows of a weight, such as one expert of a fused tensor."""

    rows: slice
    tokens: int
    hessian: Tensor
    """XᵀX / tokens, [in, in]."""
    magnitude: Tensor
    """The mean of |X|, [in]."""
    drift: Tensor | None = None
    """DᵀX / tokens, [rows, in], where D is the error in these rows' outputs from quantizing earlier layers."""

    def transformed(self, transform: InputTransform, row_scale: Tensor | None = None) -> ActivationStats:
        """The statistics of the transformed inputs, for a weight whose rows are also multiplied by `row_scale`."""
        hessian, magnitude = self.hessian, self.magnitude
        if transform.column_scale is not None:
            scale = transform.column_scale.float()
            hessian, magnitude = (hessian * scale).mul_(scale[:, None]), magnitude * scale
        if transform.hadamard:
            hessian = rotate(hessian, transform.hadamard).T.contiguous()
            hessian = rotate(hessian, transform.hadamard)
        drift = None if self.drift is None else transform.apply_to_inputs(self.drift)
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
