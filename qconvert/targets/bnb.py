"""bitsandbytes, through transformers or diffusers."""

from collections.abc import Mapping
from typing import ClassVar

from qconvert.checkpoint.entry import ROWS_FIRST, TRANSPOSED
from qconvert.fields import Json
from qconvert.layouts.bnb import TABLES, BnbCodec, dtype_name
from qconvert.models.module_names import HEAD
from qconvert.schemes.grids import INT8
from qconvert.schemes.presets import ROW, TENSOR
from qconvert.schemes.scheme import Scheme, Shape2
from qconvert.targets.base import Entries, Refusal, Target
from qconvert.targets.module_lists import skip_list


class BnbTarget(Target):
    name = "bnb"
    codec = BnbCodec()
    default_scheme = "nf4"
    aliases: ClassVar = {"int8": "int8-row"}
    activations: ClassVar = {"int8": "int8-row"}
    group_sizes = (4096, 2048, 1024, 512, 256, 128, 64, 32)
    views = (ROWS_FIRST, TRANSPOSED)
    vocabulary_layers = (HEAD,)
    adapter_folder = ""  # beside config.json, where from_pretrained applies it automatically

    def check_scheme(self, scheme: Scheme) -> Refusal | None:
        if (scheme.grid in TABLES and scheme.grouped) or (scheme.grid == INT8 and scheme.block in (ROW, TENSOR)):
            return None
        return Refusal("it supports grouped nf4 and fp4, int8-row and int8-global")

    def shape_multiples(self, scheme: Scheme) -> Shape2:
        return 1, min(self.group_sizes) if scheme.grouped else 1

    def uniform_properties(self, scheme: Scheme) -> Mapping[str, object]:
        return {"number of bits": scheme.grid.bits}

    def config(self, entries: Entries) -> Json:
        scheme, dtype = next((entry.qspec.scheme, entry.source.dtype) for entry in entries if entry.qspec)
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": scheme.grid != INT8,
            "load_in_8bit": scheme.grid == INT8,
            "bnb_4bit_quant_type": TABLES.get(scheme.grid, "fp4"),
            "bnb_4bit_use_double_quant": isinstance(scheme.scale, Scheme),
            "bnb_4bit_compute_dtype": dtype_name(dtype),
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_threshold": 6.0,
            "llm_int8_has_fp16_weight": False,
            "llm_int8_enable_fp32_cpu_offload": False,
            "llm_int8_skip_modules": skip_list(entries),
        }
