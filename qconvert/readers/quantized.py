"""An opened quantized checkpoint: its entries, where their parts are, and what is wrong with it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.checkpoint import folder
from qconvert.checkpoint.entry import ManifestEntry
from qconvert.checkpoint.gguf import settings_changed
from qconvert.checkpoint.inputs import InputFiles
from qconvert.checkpoint.source import CONFIG, Checkpoint
from qconvert.containers.files import stream, whole_file
from qconvert.containers.gguf import GgufFile
from qconvert.containers.safetensors import Header, TensorLocation
from qconvert.errors import IntegrityError
from qconvert.fields import Json
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.layouts.third_party import Importer
from qconvert.readers.detection import THIRD_PARTY_CONFIG_FILES
from qconvert.reports.report import Problem, TensorReport
from qconvert.schemes.error_bounds import ErrorMetrics
from qconvert.targets import TARGETS, Target, adapter

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight


@dataclass
class QuantizedCheckpoint:
    path: Path
    layout: Target | Importer = TARGETS["native"]
    third_party: Checkpoint | None = None
    """For a third-party checkpoint: the same checkpoint with its original tensor names and shapes."""
    encoded: dict[str, QuantizedTensor] = field(default_factory=dict)
    """The quantized tensors of `third_party`."""
    manifest_json: Json | None = None
    headers: list[Header] = field(default_factory=list)
    adapter: Header | None = None
    """The LoRA adapter that holds the low-rank factors, for layouts that cannot store them."""
    entries: dict[str, ManifestEntry] = field(default_factory=dict)
    """The entries that have no missing parts."""
    parts: dict[str, dict[str, TensorLocation]] = field(default_factory=dict)
    dropped: tuple[str, ...] = ()
    """The tensors of the original that the layout leaves out."""
    vectors: dict[str, bytes] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    """Structural problems. Checksums are checked later, as the data is read."""
    gguf: GgufFile | None = None
    notes: tuple[str, ...] = ()

    @property
    def model_entries(self) -> dict[str, ManifestEntry]:
        """The entries without the scales that only a runtime uses."""
        return {name: entry for name, entry in self.entries.items() if not entry.is_runtime_scale}

    @property
    def shard_names(self) -> list[str]:
        """Paths relative to the folder. Empty for a single file."""
        if self.third_party:
            return list(self.third_party.shard_names())
        return [header.file.relative_to(self.path).as_posix() for header in self.headers if self.path.is_dir()]

    @property
    def own_files(self) -> list[str]:
        """The folder's adapter or quantization config files, which apply only to the quantized weights."""
        if isinstance(self.layout, Importer):
            return list(THIRD_PARTY_CONFIG_FILES)
        return [self.layout.adapter_path(name) for name in (adapter.WEIGHTS, adapter.CONFIG) if self.adapter]

    def input_files(self, side_files: Iterable[str]) -> InputFiles:
        """The weights files, the config and the given side files."""
        names = [*side_files, CONFIG] if self.path.is_dir() else []
        return InputFiles.of([self.path], filter(None, [*self.headers, self.adapter]), (self.path / n for n in names))

    def weight(self, entry: ManifestEntry, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        if isinstance(self.layout, Importer):
            return self.encoded[entry.name].weight(parts, kernels)
        assert entry.qspec is not None
        return self.layout.codec_for(entry).read_with_low_rank(entry.qspec, parts, kernels)

    def side_file_problems(self) -> Iterator[Problem]:
        """Side files that were changed, removed or added after the conversion. They do not prevent loading."""
        if self.gguf and not self.third_party and settings_changed(self.gguf):
            yield Problem("checksum", f"The settings or the tokenizer in {self.path} changed after the conversion.")
        if not self.manifest_json or not self.manifest_json["shards"]:
            return
        for name, checksum in self.manifest_json["side_files"].items():
            if name == folder.CARD:
                continue
            if not (file := self.path / name).is_file():
                yield Problem("missing", f"{file} is missing.")
            elif stream(whole_file(file)) != checksum:
                yield Problem("checksum", f"{file} has changed since the conversion.")
        recorded = [*self.manifest_json["shards"], *self.manifest_json["side_files"]]
        _, other_weights = folder.split_others(folder.list_files(self.path), recorded)
        for name in other_weights:
            if name.endswith((folder.SUFFIX, folder.INDEX_SUFFIX)) and "/" not in name:
                yield Problem("extra", f"{self.path / name} is not in the manifest, and a loader may prefer it.")

    def require_intact(self) -> None:
        if self.problems:
            more = f" `qconvert verify` lists {len(self.problems) - 1} more." if self.problems[1:] else ""
            raise IntegrityError(self.problems[0].message + more)

    def checksum_problem(self, entry: ManifestEntry, key: str, found: str) -> Problem | None:
        if self.third_party or found == entry.parts[key].checksum:
            return None
        part = self.parts[entry.name][key]
        return Problem("checksum", f"{part.name} in {part.file} fails its checksum: the file is damaged.", entry.name)

    def tensor_report(self, entry: ManifestEntry, error: ErrorMetrics | None) -> TensorReport:
        scheme = self.encoded[entry.name].scheme_name if entry.name in self.encoded else None
        output_error = None
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            output_error = (
                float(self.manifest_json["tensors"][entry.name]["output_error"]) if self.manifest_json else None
            )
        return TensorReport.of(entry, list(self.parts[entry.name].values()), error, scheme, output_error)

    def recorded_error(self, name: str) -> ErrorMetrics | None:
        """The error that the manifest records, if it is well formed. For display only."""
        with suppress(KeyError, TypeError, ValueError, ArithmeticError):
            error = ErrorMetrics.from_json(self.manifest_json["tensors"][name]["error"]) if self.manifest_json else None
            if error and all(0 <= value < math.inf for value in vars(error).values()) and error.to_json():
                return error  # `to_json` raises if the derived metrics cannot be computed
        return None
