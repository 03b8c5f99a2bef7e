"""bitsandbytes' layout: NF4 and FP4, with plain or double-quantized scales, and LLM.int8."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from qconvert.checkpoint.entry import ROWS_FIRST, TRANSPOSED, ManifestEntry
from qconvert.containers.safetensors import DTYPE_NAMES, TensorSpec
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.layouts import packing
from qconvert.layouts.base import Constant, Layout
from qconvert.models import module_names
from qconvert.schemes.grids import DYNAMIC, FP4, INT8, NF4, Grid
from qconvert.schemes.presets import ROW, TENSOR
from qconvert.schemes.scheme import WHOLE, QuantSpec, Scheme, Shape2, ceil_div

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

TABLES: dict[Grid, str] = {NF4: "nf4", FP4: "fp4"}
RUN = 256
"""Double quantization gives a scale to each run of this many scales, whatever rows they are in."""
_DTYPE_WORDS = {dtype: word for word, dtype in DTYPE_NAMES.items()}


def _table(name: str, grid: Grid) -> Constant:
    return Constant(name, "F32", (len(grid.values),), struct.pack(f"<{len(grid.values)}f", *grid.values))


def _runs_in_band(qspec: QuantSpec, nested: Scheme) -> int:
    return nested.block[0] * qspec.scheme.scale_shape(qspec.shape)[1] // RUN


class Bnb(Layout):
    name = "bnb"
    default_scheme = "nf4"
    aliases: ClassVar = {"int8": "int8-row"}
    activations: ClassVar = {"int8": "int8-row"}
    group_sizes = (4096, 2048, 1024, 512, 256, 128, 64, 32)
    views = (ROWS_FIRST, TRANSPOSED)
    in_diffusers = True
    adapter_folder = ""  # where from_pretrained applies it unasked

    def refusal(self, scheme: Scheme) -> str | None:
        if (scheme.grid in TABLES and scheme.grouped) or (scheme.grid == INT8 and scheme.block in (ROW, TENSOR)):
            return None
        return "it holds nf4 and fp4 in groups, int8-row and int8-global"

    def adapt(self, scheme: Scheme, matrices: Sequence[Shape2]) -> Scheme:
        """Scales are quantized in bands of rows, just high enough that every band is a whole number of runs."""
        if not isinstance(nested := scheme.scale, Scheme):
            return replace(scheme, scale="F32")
        heights = [RUN // math.gcd(RUN, scheme.scale_shape(shape)[1]) for shape in matrices]
        return replace(scheme, scale=Scheme(DYNAMIC, (math.lcm(nested.block[0], *heights), WHOLE), "F32"))

    def model_wide(self, scheme: Scheme) -> Mapping[str, object]:
        return {"number of bits": scheme.grid.bits}

    def multiples(self, scheme: Scheme) -> Shape2:
        return 1, min(self.group_sizes) if scheme.grouped else 1

    def leaves(self, tensor: TensorSpec, role: str, view: str, scheme: Scheme) -> str | None:
        why = module_names.fused_expert(tensor.name, self.name) or module_names.stays_float32(tensor.name)
        return why or super().leaves(tensor, role, view, scheme)

    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        rows, columns = qspec.shape
        if qspec.scheme.grid == INT8:
            scale = TensorSpec(f"{module_names.module_of(name)}.SCB", "F32", (rows,))
            return {"weight": TensorSpec(name, "I8", qspec.shape), "SCB": scale}
        blocks, nested = math.prod(qspec.scheme.scale_shape(qspec.shape)), isinstance(qspec.scheme.scale, Scheme)
        parts = {
            "weight": TensorSpec(name, "U8", (rows * columns // 2, 1)),
            "absmax": TensorSpec(f"{name}.absmax", "U8" if nested else "F32", (blocks,)),
        }
        if nested:
            parts["nested_absmax"] = TensorSpec(f"{name}.nested_absmax", "F32", (ceil_div(blocks, RUN),))
        return parts

    def constants(self, entry: ManifestEntry, qspec: QuantSpec) -> dict[str, Constant]:
        name, scheme = entry.name, qspec.scheme
        if scheme.grid == INT8:
            return {"weight_format": Constant(f"{name}_format", "U8", (), b"\0")}
        kind, dtype = TABLES[scheme.grid], _DTYPE_WORDS["F32" if entry.source.dtype == "F64" else entry.source.dtype]
        state = {"quant_type": kind, "blocksize": scheme.block[1], "dtype": dtype, "shape": qspec.shape}
        constants = {"quant_map": _table(f"{name}.quant_map", scheme.grid)}
        if isinstance(scheme.scale, Scheme):  # searched scales have both signs, so there is no mean to take out
            state |= {"nested_blocksize": RUN, "nested_dtype": "float32", "nested_offset": 0.0}
            constants["nested_quant_map"] = _table(f"{name}.nested_quant_map", DYNAMIC)
        text = json.dumps(state).encode()
        constants["quant_state"] = Constant(f"{name}.quant_state.bitsandbytes__{kind}", "U8", (len(text),), text)
        return constants

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        scale, outer = packing.stored_scales(weight)
        if weight.scheme.grid == INT8:
            peaks = (scale * 127).view(-1).expand(weight.shape[0]).contiguous()
            if not peaks.isfinite().all():
                raise QConvertError("its rows' peaks, which bnb stores, round to beyond float32")
            return {"weight": packing.to_numbers(weight.codes, INT8, "I8"), "SCB": peaks}
        parts = {"weight": packing.swapped_nibbles(weight.codes).view(-1, 1), "absmax": scale.reshape(-1)}
        if outer is not None and isinstance(nested := weight.scheme.scale, Scheme):
            runs = outer.view(-1).repeat_interleave(_runs_in_band(QuantSpec(weight.scheme, weight.shape), nested))
            parts["nested_absmax"] = runs[: ceil_div(scale.numel(), RUN)]
        return parts

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        if qspec.scheme.grid == INT8:
            peaks = parts["SCB"][: qspec.scheme.scale_shape(qspec.shape)[0]]
            return packing.assembled(qspec, packing.from_numbers(parts["weight"], INT8), peaks.double() / 127)
        outer = None
        if isinstance(nested := qspec.scheme.scale, Scheme):
            outer = parts["nested_absmax"][:: _runs_in_band(qspec, nested)]
        return packing.assembled(qspec, packing.swapped_nibbles(parts["weight"]), parts["absmax"], outer=outer)

    def config(self, entries: Sequence[ManifestEntry]) -> Json:
        scheme, dtype = next((entry.qspec.scheme, entry.source.dtype) for entry in entries if entry.qspec)
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": scheme.grid != INT8,
            "load_in_8bit": scheme.grid == INT8,
            "bnb_4bit_quant_type": TABLES.get(scheme.grid, "fp4"),
            "bnb_4bit_use_double_quant": isinstance(scheme.scale, Scheme),
            "bnb_4bit_compute_dtype": _DTYPE_WORDS["F32" if dtype == "F64" else dtype],
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_threshold": 6.0,
            "llm_int8_has_fp16_weight": False,
            "llm_int8_enable_fp32_cpu_offload": False,
            "llm_int8_skip_modules": module_names.skip_list(entries),
        }

    def loading(self, path: str, entries: Sequence[ManifestEntry], model: Json) -> list[str]:
        corrected = any(entry.qspec and entry.qspec.rank for entry in entries)
        return [module_names.pretrained_line(path, model, "bitsandbytes and peft" if corrected else "bitsandbytes")]
