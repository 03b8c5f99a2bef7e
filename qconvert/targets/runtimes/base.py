"""The interface of a runtime, and the deployment that joins a model, a layout and the runtimes that must load it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from qconvert.checkpoint.entry import KV_SCALE, ManifestEntry
from qconvert.errors import QConvertError
from qconvert.formatting import shell_path
from qconvert.models.experts import experts_module, has_unloadable_experts
from qconvert.models.fused import FusedSet, fused_sets
from qconvert.models.module_names import vocabulary_layer
from qconvert.models.roles import ModelInfo
from qconvert.models.transformers_limits import reads_weight_directly
from qconvert.schemes.scheme import Scheme
from qconvert.targets.base import Arrangement, Entries, Refusal, Target, keep


class Runtime(ABC):
    """One value of `--runtime`. Its limits apply to planning and to `verify`, and never stop a file from opening."""

    name: str
    title: str
    layouts: tuple[str, ...]
    """The layouts that it loads, the default first."""
    tensor_parallel = False
    quantizes_kv_cache = False
    loads_stacked_experts = False
    """Whether it loads a 3-D stack of experts that has been quantized and split into layers."""

    def applies_by_default(self, model: ModelInfo) -> bool:
        """Whether its limits apply to one of its layouts when no `--runtime` is given."""
        return True

    def default_layout(self, model: ModelInfo) -> str:
        return self.layouts[0]

    def needed_activations(self, scheme: Scheme, model: ModelInfo) -> str | None:
        """The value of `--activations` without which it cannot run this scheme, if any."""
        return None

    def check_kv_scales(self, model: ModelInfo, per_head: bool) -> Refusal | None:
        """For a runtime that quantizes its KV cache: why it would not read this model's scales."""
        return None

    def check_source(self, deployment: Deployment) -> Refusal | None:
        """Whether it runs this kind of model at all."""
        if not deployment.has_config:
            return Refusal("it needs a config.json. Convert the model's folder, and not a weights file")
        return None

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        """Why a tensor must stay in floating point. The scheme's group size may still change."""
        reason = reads_weight_directly(entry.name, deployment.model.tensors, deployment.model.config)
        return keep(reason) if reason else None

    def check_model(self, entries: Entries, deployment: Deployment) -> Refusal | None:
        """Why it cannot load the whole output, and what would work. With `--runtime`, every refusal is fatal."""
        return None

    def has_fast_kernel(self, entry: ManifestEntry) -> bool:
        """Whether it runs a tensor fast in the entry's scheme, which is one of the layout's `budget_schemes`."""
        return True

    def uniform_tensors(self, entries: Entries, deployment: Deployment) -> list[str]:
        """The names of any tensors that it loads only if they all have one scheme, although it does not fuse them."""
        return []

    def notes(self, entries: Entries, deployment: Deployment) -> Iterator[str]:
        yield from ()

    def companion_files(self, output: Path, deployment: Deployment) -> dict[Path, str]:
        """Text files that it needs beside the output. They are not part of the checkpoint, and users may edit them."""
        return {}

    @abstractmethod
    def load_commands(self, path: str, entries: Entries, deployment: Deployment) -> list[str]: ...


@dataclass(frozen=True)
class Deployment:
    target: Target
    model: ModelInfo
    runtimes: tuple[Runtime, ...]
    explicit: bool = False
    """Whether the user named the runtime."""
    tp_size: int = 1
    """The size of tensor parallelism."""
    has_config: bool = True
    """Whether the output has a config.json."""
    arrangement: Arrangement = field(default_factory=Arrangement)

    @property
    def splits_experts(self) -> bool:
        return self.target.fuses and any(runtime.loads_stacked_experts for runtime in self.runtimes)

    @cached_property
    def fused(self) -> dict[str, FusedSet]:
        """The fused set of each weight that is in one."""
        sets = fused_sets(self.model.tensors) if self.target.fuses else []
        return {name: fused for fused in sets for name in fused.members}

    @cached_property
    def same_scheme_groups(self) -> list[list[str]]:
        """The sets of weights that must be stored in the same way: each fused set, and all experts of a layer."""
        sets: dict[str, list[str]] = {}
        for name in self.model.tensors if self.target.fuses else ():
            if module := experts_module(name) or (self.fused[name].module if name in self.fused else None):
                sets.setdefault(module, []).append(name)
        return [names for names in sets.values() if names[1:]]

    def native_layout_hint(self, text: str = ", or use --layout native") -> str:
        """The end of an error message that offers the native layout, unless the chosen runtime cannot load it."""
        return text if not self.explicit or "native" in self.runtimes[0].layouts else ""

    def default_activations(self, scheme: Scheme) -> str | None:
        return self.runtimes[0].needed_activations(scheme, self.model) if self.explicit else None

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme) -> Refusal | None:
        if self.target.stores_transforms:  # qconvert's own layers run it, in every runtime
            return None
        if vocabulary_layer(entry.name) and (refusal := self.target.check_tensor(entry, scheme)):
            return refusal  # no other runtime or scheme would help
        refusals = (runtime.check_tensor(entry, scheme, self) for runtime in self.runtimes)
        return next(filter(None, refusals), None) or self.target.check_tensor(entry, scheme) or self._check_stack(entry)

    def _check_stack(self, entry: ManifestEntry) -> Refusal | None:
        """Without `--runtime`, a stack of experts that no server could load is kept, and the run is not refused."""
        servers = [runtime for runtime in self.runtimes if runtime.loads_stacked_experts]
        if entry.split and not self.explicit and self.tp_size == 1:
            refusal = servers[0].check_model([entry], self)
            if refusal and refusal.fatal:
                return keep(f"experts that {servers[0].title} cannot load in this format")
        return None

    def require_loadable_source(self) -> None:
        if self.explicit and (refusal := self.runtimes[0].check_source(self)):
            raise QConvertError(f"{self.runtimes[0].title} cannot load this model: {refusal.reason}.")

    def refusals(self, entries: Entries) -> dict[Runtime, Refusal]:
        """The runtimes that cannot load the output, each with a complete message."""
        found = {runtime: runtime.check_model(entries, self) for runtime in self.runtimes}
        return {
            runtime: Refusal(f"{runtime.title} cannot load this: {refusal.reason}.", refusal.fatal or self.explicit)
            for runtime, refusal in found.items()
            if refusal
        }

    def checked_notes(self, entries: Entries) -> list[str]:
        """The warnings and notes for an output. Raises if a refusal is fatal."""
        refusals = self.refusals(entries)
        if fatal := next((refusal for refusal in refusals.values() if refusal.fatal), None):
            raise QConvertError(fatal.reason)
        notes = (note for runtime in self._loading(refusals) for note in runtime.notes(entries, self))
        return [*(f"WARNING: {refusal.reason}" for refusal in refusals.values()), *notes]

    def load_commands(self, path: str, entries: Entries) -> list[str]:
        """The lines that load the output at `path`, for each runtime that can, or else for qconvert's loader."""
        loading, path = self._loading(self.refusals(entries)), shell_path(path)
        lines = [line for runtime in loading for line in runtime.load_commands(path, entries, self)]
        return lines or self.qconvert_commands(path)

    def companion_files(self, output: Path) -> dict[Path, str]:
        return {file: text for runtime in self.runtimes for file, text in runtime.companion_files(output, self).items()}

    def qconvert_commands(self, path: str) -> list[str]:
        named = self.has_config and self.model.config.keys() & {"model_type", "_class_name"}
        builds_model = bool(named) and not has_unloadable_experts(self.model)
        return [f"qconvert.from_pretrained({path!r})"] * builds_model + [f"qconvert.load_into(model, {path!r})"]

    def _loading(self, refused: Container[Runtime]) -> list[Runtime]:
        return [runtime for runtime in self.runtimes if runtime not in refused and not runtime.check_source(self)]


def max_rank(entries: Entries) -> int:
    """The highest rank of any tensor's low-rank correction, or 0."""
    return max((entry.qspec.rank for entry in entries if entry.qspec), default=0)


def has_kv_scales(entries: Entries) -> bool:
    return any(entry.role == KV_SCALE for entry in entries)


def is_diffusers(model: ModelInfo) -> bool:
    return "_class_name" in model.config
