"""qconvert's own layout: a quantized weight's fields, stored as they are."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from qconvert.containers.safetensors import TensorSpec
from qconvert.layouts.base import Codec
from qconvert.schemes.scheme import QuantSpec, Scheme, packed_width

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight


def _scale_dtype(storage: str | Scheme) -> str:
    return "U8" if isinstance(storage, Scheme) or storage == "E8M0" else storage


class NativeCodec(Codec):
    packed_rows = 1

    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        scheme, (rows, columns) = qspec.scheme, qspec.shape
        scale_rows, scale_columns = blocks = scheme.scale_shape(qspec.shape)
        parts: dict[str, tuple[str, tuple[int, ...]]] = {"scale": (_scale_dtype(scheme.scale), blocks)}
        if isinstance(nested := scheme.scale, Scheme):
            parts["scale"] = "U8", (scale_rows, packed_width(scale_columns, nested.grid.bits))
            parts["scale_scale"] = _scale_dtype(nested.scale), nested.scale_shape(blocks)
        if scheme.zero:
            parts["zero"] = "U8", (scale_rows, packed_width(scale_columns, scheme.grid.bits))
        if qspec.column_scale:
            parts["column_scale"] = "BF16", (columns,)
        if qspec.rank:
            parts["up"], parts["down"] = ("BF16", (rows, qspec.rank)), ("BF16", (qspec.rank, columns))
        # The codes are stored flat, under the weight's own name. A loader that does not know this layout
        # then fails on the shape. If the name were missing, it would silently use random weights.
        codes = TensorSpec(name, "U8", (math.prod(scheme.codes_shape(qspec.shape)),))
        return {"codes": codes} | {key: TensorSpec(f"{name}_{key}", *part) for key, part in parts.items()}

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        from qconvert.weights.quantized import QuantizedWeight

        parts = {"codes": weight.codes.view(-1)}
        if isinstance(weight.scale, QuantizedWeight):
            nested = self.write(weight.scale, kernels)
            parts |= {"scale": weight.scale.codes, "scale_scale": nested["scale"]}
        else:
            parts["scale"] = weight.scale
        extras = {"zero": weight.zero, **weight.transform.tensors(), "up": weight.up, "down": weight.down}
        return parts | {key: tensor for key, tensor in extras.items() if tensor is not None}

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        from qconvert.weights.quantized import QuantizedWeight
        from qconvert.weights.transform import InputTransform

        scale: Tensor | QuantizedWeight = parts["scale"]
        if isinstance(nested := qspec.scheme.scale, Scheme):
            scale = QuantizedWeight(nested, qspec.scheme.scale_shape(qspec.shape), parts["scale"], parts["scale_scale"])
        codes = parts["codes"].view(qspec.scheme.codes_shape(qspec.shape))
        zero, transform = parts.get("zero"), InputTransform.from_tensors(qspec, parts)
        return QuantizedWeight(
            qspec.scheme, qspec.shape, codes, scale, zero, transform, parts.get("up"), parts.get("down")
        )


NATIVE = NativeCodec()
