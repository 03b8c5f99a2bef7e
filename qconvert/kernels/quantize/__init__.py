"""Kernels. Each is written twice: in torch (`reference`, also the CPU path) and in Triton (`triton_ops`).

Matrices are contiguous. Codes are packed as formats/SPEC.md says. Between kernels, scales are float32
and zero points are unpacked uint8 codes, one of each for a block.
"""

import importlib.util
import os
import shutil
from typing import Protocol

import torch
from torch import Tensor

from qconvert.kernels.quantize import reference
from qconvert.kernels.quantize.blocks import ScaleCandidates
from qconvert.schemes.grids import Grid
from qconvert.schemes.scheme import Scheme


class Kernels(Protocol):
    NAME: str

    def pack(self, codes: Tensor, bits: int) -> Tensor:
        """Each row of uint8 codes as a bit stream, low bits first."""

    def unpack(self, packed: Tensor, columns: int, bits: int) -> Tensor:
        """The inverse of `pack`."""

    def ranges(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest of each row, widened to take in zero."""

    def quantize(self, weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor | None]:
        """Plain rounding: codes, scales and zero points."""

    def encode(
        self, weight: Tensor, scheme: Scheme, scale: Tensor, zero: Tensor | None, seed: int | None = None
    ) -> Tensor:
        """The codes under given scales: the nearest ones or, with a seed, stochastic ones."""

    def dequantize(
        self, codes: Tensor, columns: int, scheme: Scheme, scale: Tensor, zero: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """`(grid[codes] - grid[zero]) * scale`, held to the finite range of `dtype`."""

    def search(self, blocks: Tensor, scheme: Scheme, trials: ScaleCandidates) -> tuple[Tensor, Tensor | None]:
        """For each row of `blocks`, the storable scale and the zero point that did best in the trials."""

    def gptq_block(
        self, wanted: Tensor, running: Tensor, upper: Tensor, scale: Tensor, offset: Tensor | None, grid: Grid
    ) -> tuple[Tensor, Tensor]:
        """Round `running` line by line, adding what line j misses of `wanted`, times `upper[j]`, to the later lines.

        A line is a column of the weight. Each weight comes with its own scale, and its zero point's value.
        The results are the codes, one to a byte, and what was missed.
        """

    def compare(self, source: Tensor, decoded: Tensor) -> Tensor:
        """For each row, in float64: the energy of source, decoded and their difference, and the largest gap."""

    def column_energies(self, weight: Tensor, factors: Tensor, cap: float) -> Tensor:
        """Each column's sum of squares in `weight * factors`, once each row has a mean square of 1.

        No square counts for more than `cap`.
        """

    def balance_factors(self, factors: Tensor, energies: Tensor, limit: float) -> Tensor:
        """The factors that would make such energies equal, with a geometric mean of 1, and then held to a range.

        The range is from `1 / limit` to `limit`. A column with no energy gets 1.
        """


def kernels_for(device: torch.device) -> Kernels:
    """Triton where it can run: on NVIDIA's Ampere or later, with a C compiler for its launchers."""
    if (
        device.type == "cuda"
        and torch.version.cuda
        and importlib.util.find_spec("triton")
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
    ):
        from qconvert.kernels.quantize import triton_ops

        return triton_ops
    return reference


__all__ = ["Kernels", "kernels_for", "reference"]
