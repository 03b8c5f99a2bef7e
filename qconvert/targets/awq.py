"""AWQ: AutoAWQ's GEMM format for vLLM, SGLang and transformers, and the gemv_fast format for transformers."""

from collections.abc import Mapping

from qconvert.fields import Json
from qconvert.layouts.awq import UINT4, AwqCodec
from qconvert.layouts.awq_v2 import AwqV2Codec
from qconvert.models.module_names import HEAD
from qconvert.schemes.scheme import Scheme, Shape2
from qconvert.targets.base import Entries, Refusal, Target
from qconvert.targets.module_lists import (
    float_towers,
    fused_float_modules,
    has_quantized_head,
    prefixless_float_modules,
    skip_list,
)


class AwqTarget(Target):
    name = "awq"
    codec = AwqCodec()
    default_scheme = "int4"
    group_sizes: tuple[int, ...] = (128, 64, 32)
    adapter_folder: str | None = "adapter"
    fuses = True
    vocabulary_layers: tuple[str, ...] = (HEAD,)
    version = "gemm"

    def check_scheme(self, scheme: Scheme) -> Refusal | None:
        return (
            None
            if scheme.grid == UINT4 and scheme.grouped and not scheme.offset
            else Refusal("it supports only grouped int4")
        )

    def shape_multiples(self, scheme: Scheme) -> Shape2:
        return 8, min(self.group_sizes)

    def uniform_properties(self, scheme: Scheme) -> Mapping[str, object]:
        return {"group size": scheme.block}

    def config(self, entries: Entries) -> Json:
        skipped = skip_list(entries)
        if self.fuses:  # servers match these as substrings
            skipped += [*fused_float_modules(entries), *prefixless_float_modules(entries), *float_towers(entries)]
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": next(entry.qspec.scheme.block[1] for entry in entries if entry.qspec),
            "zero_point": True,
            "version": self.version,
            "modules_to_not_convert": list(dict.fromkeys(skipped)),
            **({"lm_head": True} if has_quantized_head(entries) else {}),
        }


class AwqV2Target(AwqTarget):
    name = "awq-v2"
    codec = AwqV2Codec()
    group_sizes = (128,)
    adapter_folder = None
    fuses = False
    vocabulary_layers = ()
    version = "gemv_fast"
