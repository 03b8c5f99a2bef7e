"""ComfyUI, which loads one file without a config."""

from typing import ClassVar

from qconvert.fields import Json
from qconvert.layouts.comfyui import ComfyuiCodec
from qconvert.schemes.grids import E2M1, E4M3, E5M2, INT8
from qconvert.schemes.presets import PRESETS, ROW, TENSOR
from qconvert.schemes.scheme import Scheme, Shape2
from qconvert.targets.base import Entries, Refusal, Target


class ComfyuiTarget(Target):
    name = "comfyui"
    codec = ComfyuiCodec()
    default_scheme = "fp8:tensor"
    aliases: ClassVar = {"fp8": "fp8:tensor", "fp8-e5m2": "fp8-e5m2:tensor", "int8": "int8-row"}
    activations: ClassVar = {"fp8": "fp8:tensor", "int8": "int8-row"}
    stores_input_scales = True
    single_file = True

    def check_scheme(self, scheme: Scheme) -> Refusal | None:
        blocks = {E4M3: (TENSOR,), E5M2: (TENSOR,), INT8: (TENSOR, ROW)}.get(scheme.grid, ())
        if scheme == PRESETS["nvfp4"] or (scheme.block in blocks and scheme.scale == "F32"):
            return None
        return Refusal("it supports per-tensor fp8 and fp8-e5m2, int8-row, int8-global and nvfp4")

    def shape_multiples(self, scheme: Scheme) -> Shape2:
        return (16, 16) if scheme.grid == E2M1 else (1, 1)

    def config(self, entries: Entries) -> Json:
        return {}
