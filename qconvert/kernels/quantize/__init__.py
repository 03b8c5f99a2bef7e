"""Quantization kernels, in torch (`reference`), in Triton (`triton_ops`) and for CPUs in Numba (`numba_ops`).

Matrices are contiguous. Codes are packed as specified in formats/SPEC.md. Kernels take and return one float32 scale and
one unpacked uint8 zero point per block.
"""

import importlib.util
from typing import Protocol

import torch
from torch import Tensor

from qconvert import _os
from qconvert.kernels.quantize import reference
from qconvert.kernels.quantize.blocks import ErrorWeights, Multiples, ScaleCandidates
from qconvert.schemes.grids import Grid
from qconvert.schemes.scheme import Scheme


class Kernels(Protocol):
    NAME: str

    def pack(self, codes: Tensor, bits: int) -> Tensor:
        """Pack each row of uint8 codes into a bit stream, low bits first."""

    def unpack(self, packed: Tensor, columns: int, bits: int) -> Tensor:
        """The inverse of `pack`."""

    def ranges(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The minimum and maximum of each row, extended to include zero."""

    def quantize(self, weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor | None]:
        """Round to nearest with min-max scales. Returns packed codes, scales and zero points."""

    def encode(
        self, weight: Tensor, scheme: Scheme, scale: Tensor, zero: Tensor | None, seed: int | None = None
    ) -> Tensor:
        """Packed codes for the given scales. Rounds to nearest, or stochastically if there is a seed."""

    def dequantize(
        self, codes: Tensor, columns: int, scheme: Scheme, scale: Tensor, zero: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """`(grid[codes] - grid[zero]) * scale`, clamped to the finite range of `dtype`."""

    def search(self, blocks: Tensor, scheme: Scheme, trials: ScaleCandidates) -> tuple[Tensor, Tensor | None]:
        """For each row of `blocks`, the lowest-error candidate's scale, rounded for storage, and its zero point."""

    def fit_affine(
        self, blocks: Tensor, top: float, starts: Tensor, refits: int, nonpositive: bool, weights: ErrorWeights
    ) -> tuple[Tensor, Tensor]:
        """For each row of `blocks`, a float32 scale and offset for the integer codes from 0 to `top`.

        `starts` [starts, 2] holds scales and offsets, in units of the min-max scale and from the block's minimum. Each
        one gives codes, to which a scale and an offset are fitted by least squares. The best fit so far is then the
        start, `refits` more times. With `nonpositive`, the minimum and the offset are at most zero.
        """

    def choose_multiples(
        self, blocks: Tensor, grid: Grid, scale: Multiples, offset: Multiples | None, moves: Tensor,
        weights: ErrorWeights,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        """For each row of `blocks`, the unpacked codes of the integer scale and offset that round it best.

        Each of `moves` [moves, 2] is added to the nearest integers. The offset's nearest integer is the one that keeps
        the middle of the grid in place, given the moved scale. Of equally good moves, the first wins.
        """

    def gptq_block(
        self, original: Tensor, current: Tensor, upper: Tensor, scale: Tensor, offset: Tensor | None, grid: Grid
    ) -> tuple[Tensor, Tensor]:
        """GPTQ's inner loop on one block of weight columns, transposed to [columns, rows].

        For each column j in turn: quantize `current[j]`, measure its error against `original[j]`, and add that error
        times `upper[j]` to the later columns. `scale` and `offset` (the zero point's value) are per element. Returns
        the unpacked codes and the errors. All the tensors are contiguous, and may have a leading axis of experts.
        """

    def row_error_stats(self, source: Tensor, decoded: Tensor) -> Tensor:
        """Float64 [rows, 4]: the squared norms of source, decoded and their difference, and the max absolute error."""

    def column_energies(self, weight: Tensor, factors: Tensor, cap: float) -> Tensor:
        """Each column's sum of squares in `weight * factors`, after normalizing each row to a mean square of 1.

        Each square is clamped to `cap`. `weight` is one or more matrices, stacked along the rows. `factors` and the
        float64 result are [matrices, in], and a matrix's result does not depend on the others.
        """

    def balance_factors(self, factors: Tensor, energies: Tensor, limit: float) -> Tensor:
        """New column factors that equalize `energies`, normalized to a geometric mean of 1.

        All are float32 [matrices, in]. The result is clamped to [1 / limit, limit]. An all-zero column gets 1.
        """


def runs_triton(device: torch.device) -> bool:
    """Triton needs NVIDIA Ampere or later, and a C compiler."""
    return bool(
        device.type == "cuda"
        and torch.version.cuda
        and importlib.util.find_spec("triton")
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and _os.triton_has_compiler()
    )


def kernels_for(device: torch.device) -> Kernels:
    """The Triton kernels where they run, the Numba kernels on a CPU if Numba is installed, and otherwise torch."""
    if runs_triton(device):
        from qconvert.kernels.quantize import triton_ops

        return triton_ops
    if device.type == "cpu" and importlib.util.find_spec("numba"):
        from qconvert.kernels.quantize import numba_ops

        return numba_ops
    return reference


__all__ = ["Kernels", "kernels_for", "reference", "runs_triton"]
