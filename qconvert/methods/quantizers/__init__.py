"""Quantizers: how each family of schemes fits its scales and offsets. The methods are the same for all of them."""

from typing import Protocol

from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.kernels.quantize.blocks import ErrorWeights
from qconvert.methods.quantizers import affine, scaled, super_blocks, trellis
from qconvert.schemes.error_bounds import has_integer_scales
from qconvert.schemes.scheme import Scheme
from qconvert.weights.quantized import QuantizedWeight


class Quantizer(Protocol):
    """With a `seed`, rounding is stochastic. `outer` fixes a scale that all rows share, in schemes that have one."""

    def round_to_nearest(
        self, matrix: Tensor, scheme: Scheme, kernels: Kernels, seed: int | None, outer: Tensor | None
    ) -> QuantizedWeight:
        """Map each block's range onto the grid."""

    def round_with_search(
        self, matrix: Tensor, scheme: Scheme, kernels: Kernels, seed: int | None, outer: Tensor | None,
        weights: ErrorWeights,
    ) -> QuantizedWeight:  # fmt: skip
        """Search for the stored scales that give each block the least weighted error, and round with them."""

    def search_group(
        self, values: Tensor, weight: QuantizedWeight, rows: slice, group: int, kernels: Kernels, weights: ErrorWeights
    ) -> tuple[Tensor, Tensor | None]:
        """The best scales and offsets [rows] that one group of `weight` can store, for new `values` [rows, group size].

        They are float32. What several groups share, such as a super-block's units, stays as it is in `weight`.
        """


def quantizer_for(scheme: Scheme) -> Quantizer:
    if scheme.is_trellis:
        return trellis
    if has_integer_scales(scheme):
        return super_blocks
    if scheme.offset:
        return affine
    return scaled
