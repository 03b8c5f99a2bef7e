"""The steps of an int8 training product, in torch (`reference`, also the CPU path) and in Triton (`triton_ops`).

Matrices are contiguous and not empty. A weight's codes are those of a checkpoint: uint8, counting from -128.
A token's are int8. Scales are float32, and one that is not finite marks a row that was not.
"""

from typing import Protocol

import torch
from torch import Tensor


class Steps(Protocol):
    def weight_scales(self, weight: Tensor, rowwise: bool) -> Tensor:
        """A scale for each row and then one for each column, or else one for all."""

    def round_weight(self, weight: Tensor, scales: Tensor, transposed: bool) -> Tensor:
        """The codes of the weight or of its transpose, under a scale for each row of the result, or one for all."""

    def round_tokens(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The codes of each row, and its scale."""

    def restore_tokens(self, line: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """What the result of `round_tokens` stands for."""

    def multiply(
        self, line: Tensor, line_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Rounded tokens times the transpose of a rounded weight, plus the bias."""
