"""ComfyUI's layout: one file, in which each quantized layer has a marker that names its format."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json
from qconvert.layouts import packing
from qconvert.layouts.base import Codec, Constant
from qconvert.models.module_names import module_of
from qconvert.schemes.grids import E2M1, E4M3, E5M2, INT8, Grid
from qconvert.schemes.presets import ROW
from qconvert.schemes.scheme import QuantSpec, Shape2, ceil_div

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

FORMATS: dict[Grid, tuple[str, str]] = {
    E4M3: ("float8_e4m3fn", "F8_E4M3"),
    E5M2: ("float8_e5m2", "F8_E5M2"),
    INT8: ("int8_tensorwise", "I8"),
    E2M1: ("nvfp4", "U8"),
}
"""For each grid: the format's name, and the dtype of its weight."""


def tiled_shape(blocks: Shape2) -> Shape2:
    return ceil_div(blocks[0], 128) * 128, ceil_div(blocks[1], 4) * 4


def _tiled(scales: Tensor) -> Tensor:
    """Swizzle block scales into cuBLAS' order: tiles of 128 x 4, each stored as 32 rows of 4 x 4."""
    rows, columns = (scales := packing.padded(scales, 128, 4)).shape
    return scales.view(-1, 4, 32, columns // 4, 4).permute(0, 3, 2, 1, 4).reshape(rows, columns)


def untiled(scales: Tensor, blocks: Shape2) -> Tensor:
    rows, columns = tiled_shape(blocks)
    plain = (
        packing.view_as_dtype(scales, "U8")
        .view(-1, columns // 4, 32, 4, 4)
        .permute(0, 3, 2, 1, 4)
        .reshape(rows, columns)
    )
    return plain[: blocks[0], : blocks[1]]


class ComfyuiCodec(Codec):
    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        scheme, (rows, columns) = qspec.scheme, qspec.shape
        if scheme.grid == E2M1:
            return {
                "weight": TensorSpec(name, "U8", (rows, columns // 2)),
                "weight_scale": TensorSpec(f"{name}_scale", "F8_E4M3", tiled_shape(scheme.scale_shape(qspec.shape))),
                "weight_scale_2": TensorSpec(f"{name}_scale_2", "F32", ()),
            }
        return {
            "weight": TensorSpec(name, FORMATS[scheme.grid][1], qspec.shape),
            "weight_scale": TensorSpec(f"{name}_scale", "F32", (rows, 1) if scheme.block == ROW else ()),
        }

    def constants(self, entry: ManifestEntry, qspec: QuantSpec) -> dict[str, Constant]:
        marker: Json = {"format": FORMATS[qspec.scheme.grid][0]}
        if qspec.scheme.grid != E2M1 and not qspec.activations:
            marker["full_precision_matrix_mult"] = True
        text = json.dumps(marker).encode()
        return {"comfy_quant": Constant(f"{module_of(entry.name)}.comfy_quant", "U8", (len(text),), text)}

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        scheme, (scale, outer) = weight.scheme, packing.stored_scales(weight)
        if outer is not None:
            return {
                "weight": packing.swapped_nibbles(weight.codes),
                "weight_scale": packing.view_as_dtype(_tiled(scale), "F8_E4M3"),
                "weight_scale_2": outer.squeeze(),
            }
        numbers = packing.codes_to_8bit(weight.codes, scheme.grid, FORMATS[scheme.grid][1])
        return {"weight": numbers, "weight_scale": scale if scheme.block == ROW else scale.squeeze()}

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        scheme, scale = qspec.scheme, parts["weight_scale"]
        if scheme.grouped:
            scale = untiled(scale, scheme.scale_shape(qspec.shape))
        if scheme.grid == E2M1:
            outer = parts["weight_scale_2"].float()
            return packing.build_weight(qspec, packing.swapped_nibbles(parts["weight"]), scale, outer=outer)
        return packing.build_weight(qspec, packing.codes_from_8bit(parts["weight"], scheme.grid), scale)
