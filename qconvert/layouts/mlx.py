"""MLX's layout: each row of codes is one bit stream in uint32 words, beside `scales` and, if affine, `biases`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from qconvert.containers.safetensors import TensorSpec
from qconvert.layouts import packing
from qconvert.layouts.base import Codec
from qconvert.models.module_names import module_of
from qconvert.schemes.scheme import QuantSpec, Scheme

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight


class MlxCodec(Codec):
    packed_rows = 1

    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        scheme, (rows, columns) = qspec.scheme, qspec.shape
        groups = scheme.scale_shape(qspec.shape)
        parts = {"weight": ("U32", (rows, columns * scheme.grid.bits // 32)), "scales": ("U8", groups)}
        if scheme.offset:
            parts |= dict.fromkeys(("scales", "biases"), (str(scheme.scale), groups))
        return {key: TensorSpec(f"{module_of(name)}.{key}", *part) for key, part in parts.items()}

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        import torch

        scales, global_scale = packing.stored_scales(weight)
        assert global_scale is None or (global_scale == 1).all()
        parts = {"weight": packing.view_as_dtype(weight.codes, "U32"), "scales": scales}
        return parts | ({"biases": weight.offset} if isinstance(weight.offset, torch.Tensor) else {})

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        import torch

        codes, scales = packing.view_as_dtype(parts["weight"], "U8"), parts["scales"]
        global_scale = None
        if isinstance(nested := qspec.scheme.scale, Scheme):
            global_scale = torch.ones(nested.scale_shape(qspec.scheme.scale_shape(qspec.shape)), device=codes.device)
        weight = packing.build_weight(qspec, codes, scales, outer=global_scale)
        if qspec.scheme.offset:
            return replace(weight, offset=parts["biases"].reshape(qspec.scheme.scale_shape(qspec.shape)))
        return weight
