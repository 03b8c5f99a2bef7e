"""bitsandbytes' layout: NF4 and FP4, with plain or double-quantized scales, and LLM.int8."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.dtypes import TORCH_NAMES
from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import QConvertError
from qconvert.layouts import packing
from qconvert.layouts.base import Codec, Constant
from qconvert.models.module_names import module_of
from qconvert.schemes.grids import DYNAMIC, FP4, INT8, NF4, Grid
from qconvert.schemes.scheme import WHOLE, QuantSpec, Scheme, Shape2, ceil_div

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

TABLES: dict[Grid, str] = {NF4: "nf4", FP4: "fp4"}
NESTED_BLOCK_SIZE = 256
"""The block size of double quantization: this many consecutive scales, across rows, share one outer scale."""


def dtype_name(dtype: str) -> str:
    """torch's name for a float dtype. bitsandbytes has no float64."""
    return TORCH_NAMES["F32" if dtype == "F64" else dtype]


def _table(name: str, grid: Grid) -> Constant:
    return Constant(name, "F32", (len(grid.values),), struct.pack(f"<{len(grid.values)}f", *grid.values))


def _nested_blocks_per_band(qspec: QuantSpec, nested: Scheme) -> int:
    return nested.block[0] * qspec.scheme.scale_shape(qspec.shape)[1] // NESTED_BLOCK_SIZE


class BnbCodec(Codec):
    packed_rows = 1

    def with_storable_scales(self, scheme: Scheme, matrices: Sequence[Shape2]) -> Scheme:
        """Quantize scales in bands of rows, each just tall enough to hold a whole number of bitsandbytes' blocks."""
        if not isinstance(nested := scheme.scale, Scheme):
            return replace(scheme, scale="F32")
        heights = [NESTED_BLOCK_SIZE // math.gcd(NESTED_BLOCK_SIZE, scheme.scale_shape(shape)[1]) for shape in matrices]
        return replace(scheme, scale=Scheme(DYNAMIC, (math.lcm(nested.block[0], *heights), WHOLE), "F32"))

    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        rows, columns = qspec.shape
        if qspec.scheme.grid == INT8:
            scale = TensorSpec(f"{module_of(name)}.SCB", "F32", (rows,))
            return {"weight": TensorSpec(name, "I8", qspec.shape), "SCB": scale}
        blocks, nested = math.prod(qspec.scheme.scale_shape(qspec.shape)), isinstance(qspec.scheme.scale, Scheme)
        parts = {
            "weight": TensorSpec(name, "U8", (rows * columns // 2, 1)),
            "absmax": TensorSpec(f"{name}.absmax", "U8" if nested else "F32", (blocks,)),
        }
        if nested:
            parts["nested_absmax"] = TensorSpec(f"{name}.nested_absmax", "F32", (ceil_div(blocks, NESTED_BLOCK_SIZE),))
        return parts

    def constants(self, entry: ManifestEntry, qspec: QuantSpec) -> dict[str, Constant]:
        name, scheme = entry.name, qspec.scheme
        if scheme.grid == INT8:
            return {"weight_format": Constant(f"{name}_format", "U8", (), b"\0")}
        kind, dtype = TABLES[scheme.grid], dtype_name(entry.source.dtype)
        state = {"quant_type": kind, "blocksize": scheme.block[1], "dtype": dtype, "shape": qspec.shape}
        constants = {"quant_map": _table(f"{name}.quant_map", scheme.grid)}
        if isinstance(scheme.scale, Scheme):  # searched scales have both signs, so no mean is subtracted
            state |= {"nested_blocksize": NESTED_BLOCK_SIZE, "nested_dtype": "float32", "nested_offset": 0.0}
            constants["nested_quant_map"] = _table(f"{name}.nested_quant_map", DYNAMIC)
        text = json.dumps(state).encode()
        constants["quant_state"] = Constant(f"{name}.quant_state.bitsandbytes__{kind}", "U8", (len(text),), text)
        return constants

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        scale, outer = packing.stored_scales(weight)
        if weight.scheme.grid == INT8:
            absmax = (scale * 127).expand(-1, weight.shape[0] // len(scale)).contiguous().view(-1)
            if not absmax.isfinite().all():
                raise QConvertError("its per-row absmax, which bnb stores, is beyond float32's range")
            return {"weight": packing.codes_to_8bit(weight.codes, INT8, "I8"), "SCB": absmax}
        parts = {"weight": packing.swapped_nibbles(weight.codes).view(-1, 1), "absmax": scale.reshape(-1)}
        if outer is not None and isinstance(nested := weight.scheme.scale, Scheme):
            nested_absmax = outer.view(-1).repeat_interleave(
                _nested_blocks_per_band(QuantSpec(weight.scheme, weight.shape), nested)
            )
            parts["nested_absmax"] = nested_absmax[: ceil_div(scale.numel(), NESTED_BLOCK_SIZE)]
        return parts

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        if qspec.scheme.grid == INT8:
            absmax = parts["SCB"][:: qspec.scheme.block_for(qspec.shape)[0]]
            return packing.build_weight(qspec, packing.codes_from_8bit(parts["weight"], INT8), absmax.double() / 127)
        outer = None
        if isinstance(nested := qspec.scheme.scale, Scheme):
            outer = parts["nested_absmax"][:: _nested_blocks_per_band(qspec, nested)]
        return packing.build_weight(qspec, packing.swapped_nibbles(parts["weight"]), parts["absmax"], outer=outer)
