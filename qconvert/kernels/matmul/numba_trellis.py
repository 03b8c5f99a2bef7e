"""The CPU's matmul for trellis codes."""

import torch
from torch import Tensor

from qconvert.kernels.matmul import reference
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.trellis.numba_ops import multiply
from qconvert.schemes.grids import TrellisGrid
from qconvert.schemes.scheme import QuantSpec


class NumbaTrellisMatmul:
    """Like `NumbaMatmul`."""

    def __init__(self, qspec: QuantSpec) -> None:
        assert isinstance(qspec.scheme.grid, TrellisGrid)
        self._grid, self._hadamard = qspec.scheme.grid, qspec.hadamard

    def cached_launch(self, x: Tensor, parts: Parts, bias: Tensor | None) -> None:
        return None

    def linear(self, x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            flat = reference.transform(x.reshape(-1, x.shape[-1]).float(), parts, self._hadamard)
            y = multiply(flat, parts.codes, self._grid, parts.scale)
            if parts.up is not None and parts.down is not None:
                y.addmm_(flat @ parts.down.float().T, parts.up.float().T)
        return (y if bias is None else y.add_(bias)).to(x.dtype).view(*x.shape[:-1], -1)
