"""The interface of a target, with defaults that suit most runtimes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import ClassVar

from qconvert.checkpoint.container import Container
from qconvert.checkpoint.entry import ROWS_FIRST, ManifestEntry
from qconvert.checkpoint.placement import Placement
from qconvert.checkpoint.source import Checkpoint
from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json
from qconvert.layouts.base import Codec
from qconvert.layouts.experts import SplitExperts
from qconvert.layouts.placement import PlacedCodec, kept_specs
from qconvert.models.module_names import vocabulary_layer
from qconvert.models.roles import ModelInfo
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import Scheme, Shape2
from qconvert.targets import adapter

Entries = Sequence[ManifestEntry]


@dataclass(frozen=True)
class Refusal:
    """Why a layout cannot store something, or a runtime cannot load it. Every `check_` method returns one, or None."""

    reason: str
    fatal: bool = True
    """If not, the conversion goes on: a refused tensor stays in floating point, and a refused model gets a warning."""


@dataclass(frozen=True)
class Arrangement:
    """How a layout names and arranges one model's tensors. By default, they are stored as in the source."""

    placements: Mapping[str, Placement] = field(default_factory=dict)
    """By source tensor. One that has none keeps its name."""
    dropped: Mapping[str, str] = field(default_factory=dict)
    """The reason for each source tensor that is left out."""
    notes: Sequence[str] = ()
    container: Container = field(default_factory=Container)
    config: Json | None = None
    """What takes the place of the source's config.json, if the layout's runtimes read other keys."""


class Target:
    """One value of `--layout`: a codec, what its files can store, and their config. See `Runtime` for the rest."""

    name: str
    codec: Codec
    default_scheme: str
    aliases: ClassVar[Mapping[str, str]] = {}
    """Scheme names that mean something else to its users, such as "int8" for "int8-row"."""
    activations: ClassVar[Mapping[str, str]] = {}
    """The values of `--activations` that it supports, each with the scheme that goes with it."""
    budget_schemes: tuple[str, ...] = ()
    """The schemes that a budget chooses from. Each has a fast kernel in its runtimes. Empty if it takes no budget."""
    group_sizes: tuple[int, ...] = ()
    """If not empty, the group size must be one of these, and must divide each layer's input dimension."""
    views: tuple[str, ...] = (ROWS_FIRST,)
    vocabulary_layers: tuple[str, ...] = ()
    """Which of `HEAD` and `EMBEDDING` its config can mark as quantized. Each runtime has further limits."""
    stores_transforms = False
    """Whether its files can store input transforms and low-rank factors."""
    adapter_folder: str | None = None
    """Where in the output a LoRA adapter holds the low-rank factors instead, if its runtimes can load one."""
    fuses = False
    """Whether its runtimes fuse layers such as q, k and v, which must then be quantized alike.

    These runtimes also load a stack of experts as one layer for each expert.
    """
    stores_kv_scales = False
    stores_input_scales = False
    """Whether a repacked weight keeps the static `input_scale` that the source has for it."""
    stores_global_scale = True
    """Whether its files have a place for the per-tensor scale of nvfp4. If not, that scale is 1."""
    single_file = False
    """Whether the output is always a single file without a config."""
    quantizes_embeddings = False
    """Whether the token embedding and the output head are quantized without `--embeddings`."""

    def arrange(self, model: ModelInfo, source: Checkpoint) -> Arrangement:
        """Raises if the layout cannot store this model at all."""
        return Arrangement()

    def check_scheme(self, scheme: Scheme) -> Refusal | None:
        """The group size is checked separately, against `group_sizes`."""
        return None

    def check_activations(self, scheme: Scheme, kind: str) -> Refusal | None:
        partner = self.activations.get(kind)
        if partner and not scheme.grouped and scheme.grid == parse_scheme(partner).grid:
            return None
        remedy = f"Use -s {partner}" if partner else "Drop it"
        return Refusal(f"does not support --activations {kind} with {scheme.name}. {remedy}")

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme) -> Refusal | None:
        """Whether the layout can store the tensor. Files are checked against this, so it must never get stricter."""
        linear = len(entry.source.shape) == 2 and entry.view in self.views and entry.name.endswith(".weight")
        listed = entry.role in ("linear", "expert", "vision") or vocabulary_layer(entry.name) in self.vocabulary_layers
        if not (linear or (entry.split and self.fuses)) or not listed:
            return self.only_inner_layers()
        outputs, inputs = self.shape_multiples(scheme)
        if entry.split:  # no block of scales, and no word of zero points, may span two experts
            outputs = math.lcm(outputs, max(1, scheme.block[0]), codes_per_word(scheme) if scheme.zero else 1)
        for what, size, multiple in zip(("outputs", "inputs"), entry.layer_shape, (outputs, inputs), strict=True):
            if size % multiple:
                return keep(f"{self.name} needs {what} in multiples of {multiple}")
        return None

    def shape_multiples(self, scheme: Scheme) -> Shape2:
        """What a layer's output and input dimensions must be multiples of, with the smallest group size."""
        return 1, 1

    def limits_group_size(self, scheme: Scheme) -> bool:
        return bool(self.group_sizes) and scheme.grouped

    def with_load_dtype_scales(self, scheme: Scheme, dtype: str) -> Scheme:
        """The scheme with scales that its runtimes will not round as they load a model of this dtype."""
        return scheme

    def uniform_properties(self, scheme: Scheme) -> Mapping[str, object]:
        """The properties that its config states once, and that all tensors must therefore share."""
        return {}

    def shares_tensor_scale(self, scheme: Scheme) -> bool:
        """Whether fused layers must have the same per-tensor scale."""
        return False

    def config(self, entries: Entries) -> Json:
        """The `quantization_config` entry of config.json."""
        return {"quant_method": self.name}

    def config_entries(self, entries: Entries) -> Json:
        """The keys that are added to config.json."""
        return {"quantization_config": self.config(entries)}

    # Subclasses need not override what follows.

    def only_inner_layers(self) -> Refusal:
        return keep(f"{self.name} runtimes quantize only a model's inner nn.Linear layers")

    def accepts(self, entry: ManifestEntry) -> bool:
        """Whether a plan for this target could have produced the entry."""
        if (qspec := entry.qspec) is None:
            return True
        scheme, group = qspec.scheme, qspec.scheme.block[1]
        return (
            (self.stores_transforms or not (qspec.column_scale or qspec.hadamard))
            and (self.stores_transforms or self.adapter_folder is not None or not qspec.rank)
            and not self.check_scheme(scheme)
            and not (qspec.activations and self.check_activations(scheme, qspec.activations))
            and (not self.limits_group_size(scheme) or (group in self.group_sizes and qspec.shape[1] % group == 0))
            and self.codec.with_storable_scales(scheme, [qspec.shape]) == scheme
            and not self.check_tensor(entry, scheme)
            and (self.fuses or not entry.split)
        )

    def codec_for(self, entry: ManifestEntry, first_row: int = 0) -> Codec:
        """`first_row` is where a chunk starts, for writing a matrix in chunks."""
        if entry.placement:
            return PlacedCodec(self.codec, entry.placement)
        return SplitExperts(self.codec, entry, first_row) if entry.split else self.codec

    def stored_specs(self, entry: ManifestEntry) -> dict[str, TensorSpec]:
        """Every tensor that is stored for an entry, by part name."""
        if (qspec := entry.qspec) is None:
            return kept_specs(entry)
        codec = self.codec_for(entry)
        return {**codec.parts(entry.name, qspec), **codec.constants(entry, qspec), **self.adapter_specs(entry)}

    def adapter_specs(self, entry: ManifestEntry) -> dict[str, TensorSpec]:
        """Those of `stored_specs` that are in the LoRA adapter's file, and not in the entry's shard."""
        return adapter.parts(entry.name, entry.qspec) if entry.qspec and not self.stores_transforms else {}

    def adapter_path(self, file: str) -> str:
        return str(PurePosixPath(self.adapter_folder or "", file))


def keep(reason: str) -> Refusal:
    return Refusal(reason, fatal=False)


def codes_per_word(scheme: Scheme) -> int:
    """The fewest codes that fill whole 32-bit words."""
    return 32 // math.gcd(32, scheme.grid.bits)
