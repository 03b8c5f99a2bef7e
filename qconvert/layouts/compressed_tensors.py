"""The compressed-tensors layout of vLLM and SGLang: packed integers, W8A8, FP8, NVFP4 and MXFP4."""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json
from qconvert.layouts import adapter, packing
from qconvert.layouts.base import Constant, Layout
from qconvert.models import module_names
from qconvert.schemes.grids import E2M1, E4M3, INT8, IntGrid
from qconvert.schemes.presets import PRESETS, ROW, TENSOR
from qconvert.schemes.scheme import QuantSpec, Scheme, Shape2, ceil_div

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

PACKED, INTEGERS, FLOATS = "pack-quantized", "int-quantized", "float-quantized"
NVFP4, MXFP4 = "nvfp4-pack-quantized", "mxfp4-pack-quantized"
_TILE = (128, 128)


def format_of(qspec: QuantSpec) -> str:
    if qspec.scheme.grid == E2M1:
        return MXFP4 if qspec.scheme.scale == "E8M0" else NVFP4
    if qspec.scheme.grid == E4M3:
        return FLOATS
    return INTEGERS if qspec.activations else PACKED


def read_weight(kind: str, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
    """A weight of any of the formats."""
    scheme, (rows, columns), scale = qspec.scheme, qspec.shape, parts["weight_scale"]
    if kind in (NVFP4, MXFP4):
        outer = parts["weight_global_scale"].float().reciprocal() if kind == NVFP4 else None
        return packing.assembled(qspec, parts["weight_packed"], scale, outer=outer)
    if kind != PACKED:
        return packing.assembled(qspec, packing.from_numbers(parts["weight"], scheme.grid), scale)
    zero, width = None, scheme.grid.bits
    if scheme.zero:
        zero = packing.transposed(packing.from_words(parts["weight_zero_point"].T, rows, width), rows, width, kernels)
    return packing.assembled(qspec, packing.from_words(parts["weight_packed"], columns, width), scale, zero)


def _group(qspec: QuantSpec) -> Json:
    scheme, kind = qspec.scheme, format_of(qspec)
    numbers = {"num_bits": scheme.grid.bits, "type": "int" if isinstance(scheme.grid, IntGrid) else "float"}
    blocks: Json = {"strategy": "tensor_group" if kind == NVFP4 else "group", "group_size": scheme.block[1]}
    if not scheme.grouped:
        blocks = {"strategy": {ROW: "channel", TENSOR: "tensor", _TILE: "block"}[scheme.block]}
    if scheme.block == _TILE:
        blocks["block_structure"] = list(_TILE)
    if kind in (NVFP4, MXFP4):
        blocks["scale_dtype"] = "torch.uint8" if kind == MXFP4 else "torch.float8_e4m3fn"
    inputs = None
    if qspec.activations:
        runs = {"strategy": "group", "group_size": _TILE[1]} if scheme.block == _TILE else {"strategy": "token"}
        inputs = {**numbers, "symmetric": True, "dynamic": True, **runs}
    weights = {**numbers, "symmetric": not scheme.zero, "dynamic": False, **blocks}
    return {"format": kind, "weights": weights, "input_activations": inputs, "output_activations": None}


class CompressedTensors(Layout):
    name = "compressed-tensors"
    default_scheme = "int4-sym"
    activations: ClassVar = {"int8": "int8-row", "fp8": "fp8"}
    group_sizes = (128, 64, 32)
    adapter_folder = "adapter"  # beside config.json, from_pretrained would attach it to packed layers, and fail
    fuses = True

    def refusal(self, scheme: Scheme) -> str | None:
        if isinstance(scheme.grid, IntGrid):
            return None if scheme.block[0] == 1 else "its runtimes take integers with a scale for each group or row"
        if scheme.grid == E4M3 and scheme.block in (ROW, TENSOR, _TILE) and scheme.scale != "E8M0":
            return None
        if scheme in (PRESETS["nvfp4"], PRESETS["mxfp4"]):
            return None
        return "it holds integers, fp8, fp8:tensor, fp8-block, nvfp4 and mxfp4"

    def sizes_groups(self, scheme: Scheme) -> bool:
        return scheme.grouped and isinstance(scheme.grid, IntGrid)

    def preferred(self, scheme: Scheme, dtype: str) -> Scheme:
        """Scales are loaded in the model's dtype."""
        if scheme.grid == E2M1 or dtype not in ("F16", "BF16"):
            return scheme
        # The scales of 8-bit floats are too small for float16 to hold with all their digits.
        return replace(scheme, scale="BF16" if scheme.grid == E4M3 else dtype)

    def shares_tensor_scale(self, scheme: Scheme) -> bool:
        return isinstance(scheme.scale, Scheme) or scheme.block == TENSOR

    def multiples(self, scheme: Scheme) -> Shape2:
        if scheme.block == _TILE:
            return 1, _TILE[1]
        return 1, min(self.group_sizes) if self.sizes_groups(scheme) else max(1, scheme.block[1])

    def objection(self, model: Json, role: str, scheme: Scheme) -> str | None:
        if role == "expert" and scheme.zero:
            return f"transformers loads experts without their zero points. Use -s int{scheme.grid.bits}-sym"
        return super().objection(model, role, scheme)

    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        scheme, (rows, columns), kind = qspec.scheme, qspec.shape, format_of(qspec)
        blocks, width = scheme.scale_shape(qspec.shape), scheme.grid.bits
        parts: dict[str, tuple[str, tuple[int, ...]]]
        if kind in (NVFP4, MXFP4):
            parts = {"weight_packed": ("U8", (rows, columns // 2))}
            parts["weight_scale"] = "U8" if kind == MXFP4 else "F8_E4M3", blocks
        else:
            parts = {"weight": ("I8" if kind == INTEGERS else "F8_E4M3", qspec.shape)}
            if kind == PACKED:
                parts = {"weight_packed": ("I32", (rows, ceil_div(columns * width, 32)))}
            parts["weight_scale"] = str(scheme.scale), (1,) if scheme.block == TENSOR else blocks
        if kind == NVFP4:
            parts["weight_global_scale"] = "F32", (1,)
        if scheme.zero:
            parts["weight_zero_point"] = "I32", (ceil_div(rows * width, 32), blocks[1])
        return {key: TensorSpec(f"{module_names.module_of(name)}.{key}", *part) for key, part in parts.items()}

    def constants(self, entry: ManifestEntry, qspec: QuantSpec) -> dict[str, Constant]:
        if format_of(qspec) != PACKED:
            return {}
        return {"weight_shape": Constant(f"{entry.name}_shape", "I64", (2,), struct.pack("<2q", *qspec.shape))}

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        scheme, (scale, outer) = weight.scheme, packing.stored_scales(weight)
        parts = {"weight_scale": scale.view(-1) if scheme.block == TENSOR else scale}
        if outer is not None:
            parts = {
                "weight_scale": packing.viewed(scale, "F8_E4M3"),
                "weight_global_scale": outer.view(1).reciprocal(),
            }
        if weight.zero is not None:
            zero = packing.transposed(weight.zero, scale.shape[1], scheme.grid.bits, kernels)
            parts["weight_zero_point"] = packing.to_words(zero).T.contiguous()
        if scheme.grid in (E4M3, INT8) and not scheme.grouped:  # a weight does not know which of the two its form wants
            parts["weight"] = packing.to_numbers(weight.codes, scheme.grid, "I8" if scheme.grid == INT8 else "F8_E4M3")
        if scheme.grid != E4M3:
            parts["weight_packed"] = weight.codes if scheme.grid == E2M1 else packing.to_words(weight.codes)
        return parts

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        return read_weight(format_of(qspec), qspec, parts, kernels)

    def config(self, entries: Sequence[ManifestEntry]) -> Json:
        members: dict[QuantSpec, list[str]] = defaultdict(list)
        for entry in entries:
            if qspec := entry.qspec:
                members[QuantSpec(qspec.scheme, (1, 1), activations=qspec.activations)].append(
                    module_names.module_of(entry.name)
                )
        # The largest group takes every Linear that is not ignored. A name wins over a class, in all runtimes.
        largest, *others = sorted(members, key=lambda qspec: -len(members[qspec]))
        groups = [{"targets": _targets(members[qspec], entries), **_group(qspec)} for qspec in others]
        groups.append({"targets": ["Linear"], **_group(largest)})
        formats = {group["format"] for group in groups}
        renamed = [f"re:{pattern}" for pattern in module_names.renamed_float_modules(entries)]
        return {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision" if len(formats) > 1 else formats.pop(),
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": module_names.float_modules(entries) + renamed,
        }

    def misreading(self, entries: Sequence[ManifestEntry]) -> str | None:
        experts = [entry.qspec for entry in entries if ".experts." in entry.name and entry.name.endswith(".weight")]
        qspecs = [qspec for qspec in experts if qspec]
        if len(qspecs) < len(experts) or len({qspec.scheme for qspec in qspecs}) > 1:
            return module_names.expert_warning("floats or mixed schemes in compressed-tensors")
        if qspecs and format_of(qspecs[0]) in (NVFP4, INTEGERS):
            return module_names.expert_warning(format_of(qspecs[0]))
        return None

    def loading(self, path: str, entries: Sequence[ManifestEntry], model: Json) -> list[str]:
        qspecs = [entry.qspec for entry in entries if entry.qspec]
        lines = [module_names.vllm_line(path, entries, self.adapter_folder)]
        if self.misreading(entries):
            return lines
        arguments = ['dtype="bfloat16"'] * any(qspec.scheme.grid == E2M1 for qspec in qspecs)
        if corrected := adapter.loading(path, entries, self):
            arguments.append("quantization_config=transformers.CompressedTensorsConfig(dequantize=True)")
        return [*lines, module_names.pretrained_line(path, model, "compressed-tensors", *arguments), *corrected]


def _targets(members: Sequence[str], entries: Sequence[ManifestEntry]) -> list[str]:
    """By pattern, so that a prefix that a runtime adds does not matter. transformers finds experts only so."""
    others = {module_names.from_block(module) for module in set(module_names.quantized_modules(entries)) - set(members)}
    endings = {
        module if module_names.from_block(module) in others else module_names.from_block(module) for module in members
    }
    return [rf"re:(.*\.)?{re.escape(ending)}$" for ending in sorted(endings)]
