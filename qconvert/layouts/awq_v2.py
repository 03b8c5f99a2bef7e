"""AWQ's gemv_fast layout: int4, four rows interleaved in int16, with shifts (-zero point * scale) in float16."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import QConvertError
from qconvert.layouts import packing
from qconvert.layouts.awq import AwqCodec
from qconvert.models.module_names import module_of
from qconvert.schemes.scheme import QuantSpec, ceil_div

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

_GROUP_PADDING = 8
"""Loaders expect scales and shifts to be padded to a multiple of this many groups."""


class AwqV2Codec(AwqCodec):
    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        module, (rows, columns) = module_of(name), qspec.shape
        groups = ceil_div(qspec.scheme.scale_shape(qspec.shape)[1], _GROUP_PADDING) * _GROUP_PADDING
        return {
            "qweight": TensorSpec(f"{module}.qweight", "I16", (rows // 4, columns)),
            "qzeros": TensorSpec(f"{module}.qzeros", "F16", (groups, rows)),
            "scales": TensorSpec(f"{module}.scales", "F16", (groups, rows)),
        }

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        (rows, columns), (scales, _) = weight.shape, packing.stored_scales(weight)
        assert weight.zero is not None
        shifts = -(scales.float() * kernels.unpack(weight.zero, scales.shape[1], 4)).half()
        if not shifts.isfinite().all():
            raise QConvertError("its values are beyond float16, in which awq-v2 stores shifts")
        # Axes: 4 rows, tiles of 64 columns, their 2 halves, and each half as 4 x 8, which is stored transposed.
        codes = kernels.unpack(weight.codes, columns, 4).view(-1, 4, columns // 64, 2, 4, 8).permute(0, 2, 1, 3, 5, 4)
        return {
            "qweight": packing.view_as_dtype(kernels.pack(codes.reshape(rows // 4, -1), 4), "I16"),
            "qzeros": packing.padded(shifts.T, _GROUP_PADDING, 1).contiguous(),
            "scales": packing.padded(scales.T, _GROUP_PADDING, 1).contiguous(),
        }

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        (rows, columns), groups = qspec.shape, qspec.scheme.scale_shape(qspec.shape)[1]
        scales, shifts = (parts[key][:groups].T.float() for key in ("scales", "qzeros"))
        zero = (-shifts / scales).nan_to_num_(0, 0, 0).round_().clamp_(0, 15)
        if ((zero * scales + shifts).abs() > scales.abs() / 8).any():
            raise QConvertError("its shifts are not integer multiples of its scales")
        codes = kernels.unpack(packing.view_as_dtype(parts["qweight"], "U8"), 4 * columns, 4)
        codes = codes.view(-1, columns // 64, 4, 2, 8, 4).permute(0, 2, 1, 3, 5, 4).reshape(rows, columns)
        return packing.build_weight(qspec, kernels.pack(codes, 4), scales, kernels.pack(zero.byte().contiguous(), 4))
