"""The native layout, which only qconvert's loader reads. It holds any scheme and any tensor."""

from typing import ClassVar

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.checkpoint.manifest import format_version
from qconvert.fields import Json
from qconvert.layouts.native import NATIVE
from qconvert.schemes.scheme import ACTIVATIONS, Scheme
from qconvert.targets.base import Entries, Refusal, Target


class NativeTarget(Target):
    name = "native"
    codec = NATIVE
    default_scheme = "nf4"
    # Most lie between 3 and 6 bits, like most budgets.
    budget_schemes = (
        "int2-sym", "int2", "int2:32", "int3-sym:128", "int3-sym", "int3", "int3-sym:32", "int3:32", "nf4:128", "nf4",
        "int4", "nf4:32", "nf4:16", "int5-sym:128", "int5-sym", "int5", "int6-sym:128", "int6-sym", "int6", "int7-sym",
        "int7", "int8-row", "int8-sym", "int8", "trellis2", "trellis3", "trellis4",
    )  # fmt: skip
    stores_transforms = True
    activations: ClassVar = dict.fromkeys(ACTIVATIONS, default_scheme)

    def check_scheme(self, scheme: Scheme) -> Refusal | None:
        has_zero = scheme.has_zero and (not isinstance(scheme.scale, Scheme) or scheme.scale.has_zero)
        return None if has_zero else Refusal("its schemes have an exact zero, and no real-valued offset")

    def check_activations(self, scheme: Scheme, kind: str) -> Refusal | None:
        return None

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme) -> Refusal | None:
        return None

    def config(self, entries: Entries) -> Json:
        return {"quant_method": "qconvert", "format_version": format_version(entries)}
