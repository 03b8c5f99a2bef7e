"""`QuantizedWeight`: what every method produces and every layout stores, and the one function that decodes it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.containers.dtypes import TORCH_NAMES
from qconvert.kernels.quantize import Kernels
from qconvert.kernels.quantize.blocks import add_blocks
from qconvert.kernels.quantize.reference import largest_finite
from qconvert.kernels.trellis import trellis_kernels
from qconvert.schemes.grids import TrellisGrid
from qconvert.schemes.scheme import Scheme, Shape2
from qconvert.weights.transform import InputTransform

TORCH_DTYPES: dict[str, torch.dtype] = {dtype: getattr(torch, name) for dtype, name in TORCH_NAMES.items()}
_IDENTITY = InputTransform()


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix [out, in], as it is stored.

        core = (grid[codes] - grid[zero]) * scale
        y    = (x @ T) @ (core + up @ down).T

    T is `transform`. `up` [out, rank] and `down` [rank, in] are the optional low-rank correction. If the scheme has an
    offset, the core is `grid[codes] * scale + offset`.
    """

    scheme: Scheme
    shape: Shape2
    codes: Tensor
    scale: Tensor | QuantizedWeight
    zero: Tensor | None = None
    transform: InputTransform = _IDENTITY
    up: Tensor | None = None
    down: Tensor | None = None
    offset: Tensor | QuantizedWeight | None = None

    def scales(self, kernels: Kernels) -> Tensor:
        """Each block's scale, in float32."""
        if isinstance(self.scale, QuantizedWeight):
            return self.scale.decode(kernels)
        if self.scheme.scale == "E8M0":
            return self.scale.view(torch.float8_e8m0fnu).float()
        return self.scale.float()

    def offsets(self, kernels: Kernels) -> Tensor | None:
        """Each block's offset, in float32."""
        if isinstance(self.offset, QuantizedWeight):
            return self.offset.decode(kernels)
        return None if self.offset is None else self.offset.float()

    def decode(self, kernels: Kernels, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dequantized matrix [out, in]. It is computed in float32 and clamped to the range of `dtype`."""
        core_only = self.up is None and self.offset is None and not self.transform
        matrix = self.decode_codes(self.scales(kernels), kernels, dtype if core_only else torch.float32)
        if (offsets := self.offsets(kernels)) is not None:
            add_blocks(matrix, offsets, self.scheme)
        return matrix if core_only else saturating_cast(self.apply_corrections(matrix), dtype)

    def decode_codes(self, scales: Tensor, kernels: Kernels, dtype: torch.dtype) -> Tensor:
        """`(grid[codes] - grid[zero]) * scales`, for any float32 scales."""
        grid, columns = self.scheme.grid, self.shape[1]
        if isinstance(grid, TrellisGrid):
            return trellis_kernels(kernels).dequantize(self.codes, columns, grid, scales, dtype)
        zero = None if self.zero is None else kernels.unpack(self.zero, scales.shape[1], grid.bits)
        return kernels.dequantize(self.codes, columns, self.scheme, scales, zero, dtype)

    def apply_corrections(self, matrix: Tensor) -> Tensor:
        """Add the low-rank correction to the float32 core `matrix`, and undo the transform. May overwrite it."""
        if self.up is not None and self.down is not None:
            matrix.addmm_(self.up.float(), self.down.float())
        return self.transform.invert(matrix)


def saturating_cast(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a float32 tensor to `dtype`, clamping to its finite range. May overwrite `matrix`."""
    limit = largest_finite(dtype)
    return matrix.clamp_(-limit, limit).to(dtype)


def stored_scale(scale: Tensor, storage: str) -> Tensor:
    """Convert float32 scales, already rounded to the `storage` format, to the dtype that files hold."""
    if storage == "E8M0":
        return (scale.view(torch.int32) >> 23).to(torch.uint8)
    return scale.to(TORCH_DTYPES[storage])
