"""Encoding and decoding trellis codes, in torch (`reference`), in Triton (`triton_ops`) and in Numba (`numba_ops`).

`TrellisGrid` defines the code, and formats/SPEC.md how it is packed. A band is the TRELLIS_RUN rows that a run spans.
Path costs are integers, so the three implementations find the same paths.
"""

from importlib import import_module
from typing import Protocol

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.kernels.trellis import reference
from qconvert.schemes.grids import TrellisGrid


class TrellisKernels(Protocol):
    def encode(self, values: Tensor, error_weights: Tensor, grid: TrellisGrid) -> Tensor:
        """Run the Viterbi algorithm on each run of `values` [columns, rows], whose rows are whole bands.

        The values are float32, in units of the grid. Each error is multiplied by its row's element of the int32
        `error_weights`, from 0 to MAX_ERROR_WEIGHT, before it is squared. The result is uint8 and has the same shape,
        with a code in the low four bits and its run's gain code in the high four.
        """

    def encode_with_feedback(
        self, original: Tensor, current: Tensor, upper: Tensor, error_weights: Tensor, grid: TrellisGrid
    ) -> tuple[Tensor, Tensor]:
        """`Kernels.gptq_block` with `encode` as the quantizer. All the tensors have a leading axis of experts."""

    def dequantize(self, codes: Tensor, columns: int, grid: TrellisGrid, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """The matrix of packed `codes` and float32 scales [rows, 1], clamped to the finite range of `dtype`."""


def trellis_kernels(kernels: Kernels) -> TrellisKernels:
    """The trellis kernels of the same kind as `kernels`."""
    return reference if kernels.NAME == "torch" else import_module(f"{__name__}.{kernels.NAME}_ops")
