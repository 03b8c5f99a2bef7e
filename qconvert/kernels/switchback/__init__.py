"""The operations of SwitchBack int8 training, in torch (`reference`) and in Triton (`triton_ops`).

Matrices are contiguous and not empty. Weight codes are uint8 with an offset of 128, as in a checkpoint, and activation
codes are int8. Scales are float32. A row that contains NaN or infinity gets a non-finite scale.
"""

from typing import Protocol

import torch
from torch import Tensor


class SwitchBackKernels(Protocol):
    def weight_scales(self, weight: Tensor, rowwise: bool) -> Tensor:
        """Absmax scales. With `rowwise`: one per row, followed by one per column. Otherwise one for the tensor."""

    def round_weight(self, weight: Tensor, scales: Tensor, transposed: bool) -> Tensor:
        """Quantize the weight or its transpose. `scales` has one entry per row of the result, or a single entry."""

    def quantize_per_token(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Quantize [tokens, features] activations per token. Returns the codes and the scales."""

    def dequantize_per_token(self, x_codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Dequantize the result of `quantize_per_token`."""

    def multiply(
        self, x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """`x @ weight.T + bias`, from quantized activations and a quantized weight."""
