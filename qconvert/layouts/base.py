"""What every layout answers. All but `write` and `read` work without torch, so that a plan can ask them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from qconvert.checkpoint.entry import ROWS_FIRST, ManifestEntry
from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import QuantSpec, Scheme, Shape2

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

_MISREAD = {
    "falcon": "does not take Falcon's own Linear class for quantized",
    **dict.fromkeys(["llama4", "llama4_text"], "looks for Llama 4's experts under other names, and runs random ones"),
    "nomic_bert": "renames and splits this model's layers as it loads them",
}


@dataclass(frozen=True)
class Constant(TensorSpec):
    """A part whose bytes follow from the record alone, such as a table or a marker."""

    data: bytes


class Layout(ABC):
    """How quantized weights are named and arranged in a file. A layout rearranges, and never rounds again."""

    name: str
    default_scheme: str
    aliases: ClassVar[Mapping[str, str]] = {}
    """Names that its runtimes' users give to what is another scheme here."""
    activations: ClassVar[Mapping[str, str]] = {}
    """The 8-bit types that its runtimes can round a layer's input to, each with the scheme that goes with it."""
    group_sizes: tuple[int, ...] = ()
    """If not empty, a group has one of these sizes, and must divide the width."""
    views: tuple[str, ...] = (ROWS_FIRST,)
    holds_extras = False
    """Whether there is a place for column scales, a rotation and a low-rank pair."""
    adapter_folder: str | None = None
    """Where its runtimes can apply a low-rank pair as a LoRA adapter: the adapter's place in the output."""
    fuses = False
    """Whether its runtimes join q, k and v, and gate and up, which must then be stored alike."""
    in_diffusers = False
    one_file = False
    """Whether a folder too becomes a lone file, which needs no config."""

    def refusal(self, scheme: Scheme) -> str | None:
        """Why the layout cannot hold a scheme, whatever its group size."""
        return None

    def takes_activations(self, scheme: Scheme, kind: str) -> bool:
        partner = self.activations.get(kind)
        return partner is not None and not scheme.grouped and scheme.grid == parse_scheme(partner).grid

    def adapt(self, scheme: Scheme, matrices: Sequence[Shape2]) -> Scheme:
        """The scheme with scales that the layout can store for these matrices. The passes then keep to it."""
        return scheme

    def preferred(self, scheme: Scheme, dtype: str) -> Scheme:
        """The scheme with scales that its runtimes will not round, in a model of this dtype."""
        return scheme

    def model_wide(self, scheme: Scheme) -> Mapping[str, object]:
        """What its config states once for all tensors."""
        return {}

    def shares_tensor_scale(self, scheme: Scheme) -> bool:
        """Whether layers that its runtimes fuse must agree on the one scale that spans each of them."""
        return False

    def multiples(self, scheme: Scheme) -> Shape2:
        """What a layer's outputs and inputs must be multiples of, under the smallest group."""
        return 1, 1

    def leaves(self, tensor: TensorSpec, role: str, view: str, scheme: Scheme) -> str | None:
        """Why the layout's runtimes need this tensor in floating point."""
        linear = len(tensor.shape) == 2 and view in self.views and tensor.name.endswith(".weight")
        if not linear or role not in ("linear", "expert", "vision"):
            return f"{self.name} runtimes quantize only a model's inner nn.Linear layers"
        if tensor.name.endswith(".dt_proj.weight"):
            return "Mamba reads this weight without calling its layer"
        sides = tensor.shape if view == ROWS_FIRST else tensor.shape[::-1]
        for what, side, step in zip(("outputs", "inputs"), sides, self.multiples(scheme), strict=True):
            if side % step:
                return f"{self.name} needs {what} in multiples of {step}"
        return None

    def objection(self, model: Json, role: str, scheme: Scheme) -> str | None:
        """Why its runtimes would misread such a tensor in the model of this config, and a choice that works."""
        why = _MISREAD.get(str(model.get("model_type")))
        return f"transformers {why}. Use --layout native" if why and not (self.holds_extras or self.one_file) else None

    def serves(self, model: Json) -> bool:
        """Whether any of its runtimes runs the model of this config."""
        return self.in_diffusers or self.one_file or "_class_name" not in model

    def holds(self, entry: ManifestEntry) -> bool:
        """Whether a plan for this layout could have made the record."""
        if (qspec := entry.qspec) is None:
            return True
        scheme, group = qspec.scheme, qspec.scheme.block[1]
        return (
            (self.holds_extras or not (qspec.column_scale or qspec.hadamard))
            and (self.holds_extras or self.adapter_folder is not None or not qspec.rank)
            and not self.refusal(scheme)
            and (qspec.activations is None or self.takes_activations(scheme, qspec.activations))
            and (not self.sizes_groups(scheme) or (group in self.group_sizes and qspec.shape[1] % group == 0))
            and self.adapt(scheme, [qspec.shape]) == scheme
            and not self.leaves(entry.source, entry.role, entry.view, scheme)
        )

    def sizes_groups(self, scheme: Scheme) -> bool:
        """Whether `group_sizes` applies to the scheme."""
        return bool(self.group_sizes) and scheme.grouped

    @abstractmethod
    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        """The tensors that store a weight's values, by their role."""

    def constants(self, entry: ManifestEntry, qspec: QuantSpec) -> dict[str, Constant]:
        """The tensors that its runtimes need beside `parts`."""
        return {}

    @abstractmethod
    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        """The values of `parts`."""

    @abstractmethod
    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        """The inverse of `write`."""

    def write_corrected(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        """`write`, with the low-rank pair wherever it is to be stored."""
        pair = {key: factor for key, factor in (("up", weight.up), ("down", weight.down)) if factor is not None}
        return pair | self.write(weight, kernels)

    def read_corrected(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        """`read`, with the low-rank pair wherever it was stored."""
        return replace(self.read(qspec, parts, kernels), up=parts.get("up"), down=parts.get("down"))

    @abstractmethod
    def config(self, entries: Sequence[ManifestEntry]) -> Json:
        """The `quantization_config` entry of config.json."""

    def misreading(self, entries: Sequence[ManifestEntry]) -> str | None:
        """A warning, if one of its runtimes would load the output wrongly while others load it well."""
        return None

    @abstractmethod
    def loading(self, path: str, entries: Sequence[ManifestEntry], model: Json) -> list[str]:
        """Lines that load the output at `path`, one for each runtime that can. `model` is its config.json."""
