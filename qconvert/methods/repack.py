"""Converting a weight to an equivalent scheme without changing its codes."""

from dataclasses import replace

from qconvert.kernels.quantize import Kernels
from qconvert.schemes.scheme import Scheme
from qconvert.weights.quantized import QuantizedWeight, stored_scale


def repack(weight: QuantizedWeight, scheme: Scheme, kernels: Kernels) -> QuantizedWeight:
    """`scheme` may use another scale dtype, per-channel copies of a per-tensor scale, or an explicit zero point."""
    if scheme == weight.scheme:
        return replace(weight, scheme=scheme)
    blocks, zero, bits = scheme.scale_shape(weight.shape), weight.zero, scheme.grid.bits
    assert isinstance(scheme.scale, str)
    scale = stored_scale(weight.scales(kernels).expand(blocks).contiguous(), scheme.scale)
    if scheme.zero and zero is None:
        zero = kernels.pack(weight.codes.new_full(blocks, 2 ** (bits - 1)), bits)
    return replace(weight, scheme=scheme, scale=scale, zero=zero)
