"""The native layout, which only qconvert's loader reads. It holds any scheme and any tensor."""

from typing import ClassVar

from qconvert.checkpoint.manifest import FORMAT_VERSION
from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json
from qconvert.layouts.native import NATIVE
from qconvert.schemes.scheme import ACTIVATIONS, Scheme
from qconvert.targets.base import Entries, Refusal, Target


class NativeTarget(Target):
    name = "native"
    codec = NATIVE
    default_scheme = "nf4"
    stores_transforms = True
    in_diffusers = True
    activations: ClassVar = dict.fromkeys(ACTIVATIONS, default_scheme)

    def check_activations(self, scheme: Scheme, kind: str) -> Refusal | None:
        return None

    def check_tensor(self, tensor: TensorSpec, role: str, view: str, scheme: Scheme, config: Json) -> Refusal | None:
        return None

    def config(self, entries: Entries) -> Json:
        return {"quant_method": "qconvert", "format_version": FORMAT_VERSION}
