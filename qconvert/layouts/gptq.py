"""The GPTQ layout: integers of 2, 3, 4 or 8 bits, packed along the inputs, with zero points stored less one."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.layouts import adapter, packing
from qconvert.layouts.base import Constant, Layout
from qconvert.models import module_names
from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import QuantSpec, Scheme, Shape2

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

WIDTHS = (2, 3, 4, 8)
# Where transformers looks for quantized layers, unless the config says otherwise.
_USUAL_BLOCKS = r"(transformer\.h|h|(model\.)?(decoder\.)?layers|gpt_neox\.layers|model\.language_model\.layers)\.\d+\."


@lru_cache(maxsize=16)
def plain_groups(columns: int, size: int) -> bytes:
    """`g_idx`, each column's group, where the columns were not reordered."""
    return struct.pack(f"<{columns}i", *(column // size for column in range(columns)))


def read_zeros(words: Tensor, rows: int, width: int, less_one: bool, kernels: Kernels) -> Tensor:
    """The zero points as [out, groups]."""
    if less_one and 32 % width == 0:  # runtimes add the ones to a whole word, so a carry reaches the neighbour
        words, less_one = words + (2**32 - 1) // (2**width - 1), False
    stored = kernels.unpack(packing.from_words(words, rows, width), rows, width)
    return stored.add_(int(less_one)).bitwise_and_(2**width - 1).T


def read_weight(
    qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels, less_one: bool = True
) -> QuantizedWeight:
    (rows, columns), width = qspec.shape, qspec.scheme.grid.bits
    zeros = read_zeros(parts["qzeros"], rows, width, less_one, kernels).contiguous()
    if not qspec.scheme.zero and (zeros != 2 ** (width - 1)).any():
        raise QConvertError("its zero points are not those of `sym`; `checkpoint_format` in its config may be wrong")
    zero = kernels.pack(zeros, width) if qspec.scheme.zero else None
    return packing.assembled(qspec, packing.from_words(parts["qweight"].T, columns, width), parts["scales"].T, zero)


class Gptq(Layout):
    name = "gptq"
    default_scheme = "int4-sym"
    group_sizes = (128, 64, 32)
    adapter_folder = "adapter"
    fuses = True

    def refusal(self, scheme: Scheme) -> str | None:
        if isinstance(scheme.grid, IntGrid) and scheme.grid.bits in WIDTHS and scheme.block[0] == 1:
            return None
        return "it holds integers of 2, 3, 4 or 8 bits, with a scale for each group or row"

    def adapt(self, scheme: Scheme, matrices: Sequence[Shape2]) -> Scheme:
        return replace(scheme, scale="F16")

    def model_wide(self, scheme: Scheme) -> Mapping[str, object]:
        return {"kind of integer": scheme.grid, "group size": scheme.block}

    def multiples(self, scheme: Scheme) -> Shape2:
        return 32 // math.gcd(32, scheme.grid.bits), 32

    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        module, (rows, columns), width = module_names.module_of(name), qspec.shape, qspec.scheme.grid.bits
        groups = qspec.scheme.scale_shape(qspec.shape)[1]
        return {
            "qweight": TensorSpec(f"{module}.qweight", "I32", (columns * width // 32, rows)),
            "qzeros": TensorSpec(f"{module}.qzeros", "I32", (groups, rows * width // 32)),
            "scales": TensorSpec(f"{module}.scales", "F16", (groups, rows)),
        }

    def constants(self, entry: ManifestEntry, qspec: QuantSpec) -> dict[str, Constant]:
        columns, size = qspec.shape[1], qspec.scheme.block_for(qspec.shape)[1]
        name = f"{module_names.module_of(entry.name)}.g_idx"
        return {"g_idx": Constant(name, "I32", (columns,), plain_groups(columns, size))}

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        codes, (scales, _), width = weight.codes, packing.stored_scales(weight), weight.scheme.grid.bits
        if weight.zero is None:
            zeros = codes.new_full(scales.shape, 2 ** (width - 1))
        else:
            # Zero less one cannot be stored. Such a group is mirrored, which leaves its values as they are.
            zeros = kernels.unpack(weight.zero, scales.shape[1], width)
            mirrored = zeros == 0
            codes = (codes.view(*scales.shape, -1) ^ (mirrored.byte() * 255)[..., None]).view(len(codes), -1)
            scales, zeros = scales.where(~mirrored, -scales), zeros.masked_fill(mirrored, 2**width - 1)
        return {
            "qweight": packing.to_words(codes).T.contiguous(),
            "qzeros": packing.to_words(kernels.pack((zeros - 1).T.contiguous(), width)),
            "scales": scales.T.contiguous(),
        }

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        return read_weight(qspec, parts, kernels)

    def config(self, entries: Sequence[ManifestEntry]) -> Json:
        scheme = next(entry.qspec.scheme for entry in entries if entry.qspec)
        quantized, kept = module_names.quantized_modules(entries), module_names.float_modules(entries)
        config: Json = {
            "quant_method": "gptq",
            "checkpoint_format": "gptq",
            "bits": scheme.grid.bits,
            "group_size": scheme.block[1],
            "sym": not scheme.zero,
            "desc_act": False,
            "lm_head": False,
            "modules_in_block_to_quantize": [_endings(quantized, kept)],
        }
        if not all(re.match(_USUAL_BLOCKS, module) for module in quantized):
            config["block_name_to_quantize"] = ""
        if inner := [module for module in kept if re.search(r"\.\d+\.", module)]:  # for SGLang, under its names too
            names = sorted(
                {name for module in inner for name in (module, module_names.fused_into(f"{module}.weight")) if name}
            )
            config["dynamic"] = {f"-:{re.escape(name)}$": {} for name in names}
        return config

    def misreading(self, entries: Sequence[ManifestEntry]) -> str | None:
        return module_names.expert_warning(self.name) if module_names.has_experts(entries) else None

    def loading(self, path: str, entries: Sequence[ManifestEntry], model: Json) -> list[str]:
        grid = next(entry.qspec.scheme.grid for entry in entries if entry.qspec)
        lines = [module_names.vllm_line(path, entries, self.adapter_folder)] * (grid.signed and grid.bits in (4, 8))
        if not self.misreading(entries):
            lines += [
                module_names.pretrained_line(path, model, "gptqmodel and optimum"),
                *adapter.loading(path, entries, self),
            ]
        return lines

    def objection(self, model: Json, role: str, scheme: Scheme) -> str | None:
        if role == "expert" and (scheme.zero or scheme.grid.bits not in (4, 8)):
            return "its runtimes load experts only as symmetric integers of 4 or 8 bits. Use -s int4-sym"
        return super().objection(model, role, scheme)


def _endings(quantized: Sequence[str], kept: Sequence[str]) -> list[str]:
    """For each quantized module, a short ending of its name that is found in no float module's name."""
    floats, endings = "\n".join(kept), set()
    for module in quantized:
        in_block = module_names.from_block(module)
        # Beside a vision tower, the language model's blocks follow "model." under every runtime's names.
        options = (re.sub(r"^[^.]+\.\d+\.", "", in_block), in_block, f"model.{in_block}")
        endings.add(next((ending for ending in options if module.endswith(ending) and ending not in floats), module))
    return sorted(endings)
