"""The compressed-tensors layout of vLLM and SGLang: packed integers, W8A8, FP8, NVFP4 and MXFP4."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorSpec
from qconvert.layouts import packing
from qconvert.layouts.base import Codec, Constant
from qconvert.models.module_names import module_of
from qconvert.schemes.grids import E2M1, E4M3, INT8
from qconvert.schemes.presets import TENSOR
from qconvert.schemes.scheme import QuantSpec, ceil_div

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

PACKED, INTEGERS, FLOATS = "pack-quantized", "int-quantized", "float-quantized"
NVFP4, MXFP4 = "nvfp4-pack-quantized", "mxfp4-pack-quantized"
FP8_BLOCK = (128, 128)


def format_of(qspec: QuantSpec) -> str:
    if qspec.scheme.grid == E2M1:
        return MXFP4 if qspec.scheme.scale == "E8M0" else NVFP4
    if qspec.scheme.grid == E4M3:
        return FLOATS
    return INTEGERS if qspec.activations else PACKED


def read_weight(kind: str, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
    """Read a weight in the compressed-tensors format `kind`."""
    scheme, (rows, columns), scale = qspec.scheme, qspec.shape, parts["weight_scale"]
    if kind in (NVFP4, MXFP4):
        outer = parts["weight_global_scale"].float().reciprocal() if kind == NVFP4 else None
        return packing.build_weight(qspec, parts["weight_packed"], scale, outer=outer)
    if kind != PACKED:
        return packing.build_weight(qspec, packing.codes_from_8bit(parts["weight"], scheme.grid), scale)
    zero, bits = None, scheme.grid.bits
    if scheme.zero:
        zero = packing.transposed(packing.from_words(parts["weight_zero_point"].T, rows, bits), rows, bits, kernels)
    return packing.build_weight(qspec, packing.from_words(parts["weight_packed"], columns, bits), scale, zero)


class CompressedTensorsCodec(Codec):
    packed_rows = 32

    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        scheme, (rows, columns), kind = qspec.scheme, qspec.shape, format_of(qspec)
        blocks, bits = scheme.scale_shape(qspec.shape), scheme.grid.bits
        parts: dict[str, tuple[str, tuple[int, ...]]]
        if kind in (NVFP4, MXFP4):
            parts = {"weight_packed": ("U8", (rows, columns // 2))}
            parts["weight_scale"] = "U8" if kind == MXFP4 else "F8_E4M3", blocks
        else:
            parts = {"weight": ("I8" if kind == INTEGERS else "F8_E4M3", qspec.shape)}
            if kind == PACKED:
                parts = {"weight_packed": ("I32", (rows, ceil_div(columns * bits, 32)))}
            parts["weight_scale"] = str(scheme.scale), (1,) if scheme.block == TENSOR else blocks
        if kind == NVFP4:
            parts["weight_global_scale"] = "F32", (1,)
        if scheme.zero:
            parts["weight_zero_point"] = "I32", (ceil_div(rows * bits, 32), blocks[1])
        return {key: TensorSpec(f"{module_of(name)}.{key}", *part) for key, part in parts.items()}

    def constants(self, entry: ManifestEntry, qspec: QuantSpec) -> dict[str, Constant]:
        if format_of(qspec) != PACKED:
            return {}
        return {"weight_shape": Constant(f"{entry.name}_shape", "I64", (2,), struct.pack("<2q", *qspec.shape))}

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        scheme, (scale, outer) = weight.scheme, packing.stored_scales(weight)
        parts = {"weight_scale": scale.view(-1) if scheme.block == TENSOR else scale}
        if outer is not None:
            parts = {
                "weight_scale": packing.view_as_dtype(scale, "F8_E4M3"),
                "weight_global_scale": outer.view(-1).reciprocal(),
            }
        if weight.zero is not None:
            zero = packing.transposed(weight.zero, scale.shape[1], scheme.grid.bits, kernels)
            parts["weight_zero_point"] = packing.to_words(zero).T.contiguous()
        if scheme.grid in (E4M3, INT8) and not scheme.grouped:  # the caller picks this or the packed part
            parts["weight"] = packing.codes_to_8bit(
                weight.codes, scheme.grid, "I8" if scheme.grid == INT8 else "F8_E4M3"
            )
        if scheme.grid != E4M3:
            parts["weight_packed"] = weight.codes if scheme.grid == E2M1 else packing.to_words(weight.codes)
        return parts

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        return read_weight(format_of(qspec), qspec, parts, kernels)
