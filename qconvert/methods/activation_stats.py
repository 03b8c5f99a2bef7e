"""The statistics that calibration collects on a layer's inputs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qconvert.weights.transform import InputTransform, reorder_columns

PANEL = 2048
"""A Hessian can take a gigabyte, so it is updated in place, this many rows or columns at a time."""


def panels(size: int) -> list[slice]:
    return [slice(start, min(start + PANEL, size)) for start in range(0, size, PANEL)]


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
        if transform:
            hessian = torch.empty_like(hessian)
            for rows in panels(len(hessian)):
                hessian[rows] = transform.apply_to_inputs(self.hessian[rows])
            for columns in panels(len(hessian)):
                hessian[:, columns] = transform.apply_to_inputs(hessian[:, columns].T).T
        if transform.column_scale is not None:
            magnitude = magnitude * transform.column_scale.float()
        magnitude = reorder_columns(magnitude, transform.column_order)
        drift = None if self.drift is None else transform.apply_to_inputs(self.drift)
        if row_scale is not None and drift is not None:
            drift = drift * row_scale[self.rows, None]
        return replace(self, hessian=hessian, magnitude=magnitude, drift=drift)

    def damping_term(self, damping: float) -> Tensor:
        """The value to add to the Hessian's diagonal. It is larger with few tokens, which leave it rank deficient."""
        return self.hessian.diagonal().mean() * (damping + 0.1 * len(self.hessian) / self.tokens)

    def output_power(self, matrix: Tensor) -> Tensor:
        """The mean squared norm of the output `X @ matrix.T`, for a matrix [rows, in]."""
        return (matrix @ self.hessian).mul_(matrix).sum(dtype=torch.float64).clamp_(min=0)


def output_error(source: Tensor, decoded: Tensor, inputs: list[ActivationStats]) -> float:
    """`‖X (decoded - source)ᵀ‖ / ‖X sourceᵀ‖` over all tokens."""
    signal = sum(s.tokens * float(s.output_power(source[s.rows].float())) for s in inputs)
    noise = sum(s.tokens * float(s.output_power(decoded[s.rows] - source[s.rows])) for s in inputs)
    return float((noise / signal) ** 0.5) if signal else 0.0
