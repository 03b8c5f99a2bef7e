"""The reports that `quantize`, `verify`, `inspect` and `tune` return."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json
from qconvert.reports.outputs import OutputComparison
from qconvert.schemes.error_bounds import CALIBRATED, ErrorMetrics, Histogram, json_number


@dataclass(frozen=True)
class TensorReport:
    source: TensorSpec
    role: str
    stored_bytes: int
    scheme: str | None = None
    """Includes any extra steps, as in `nf4 +balance +rank32`. None for a tensor that is not quantized."""
    kept: str | None = None
    error: ErrorMetrics | None = None
    limit: float | None = None
    histogram: Histogram | None = None
    output_error: float | None = None
    """The relative error of the layer's output on the calibration inputs."""

    @classmethod
    def of(
        cls, entry: ManifestEntry, stored: Sequence[TensorSpec], error: ErrorMetrics | None, scheme: str | None = None,
        output_error: float | None = None,
    ) -> TensorReport:  # fmt: skip
        """`scheme` names the format of a quantized tensor that has no QuantSpec."""
        if qspec := entry.qspec:
            balanced = qspec.column_scale or (entry.fold and entry.fold.columns)
            extras = {"balance": balanced, "hadamard": qspec.hadamard, f"rank{qspec.rank}": qspec.rank}
            extras[f"{qspec.activations}-activations"] = qspec.activations
            extras["tuned" if entry.tuned else CALIBRATED] = entry.rounding == CALIBRATED
            scheme = " +".join([qspec.scheme.name, *(name for name, present in extras.items() if present)])
        changes = [*["rescaled by a fold"] * bool(entry.fold), *["tuned"] * entry.tuned]
        kept = entry.kept and ", ".join([entry.kept, *changes])
        return cls(
            entry.source, entry.role, sum(s.nbytes for s in stored), scheme, kept, error, output_error=output_error
        )

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.stored_bytes / max(1, self.source.size)

    def to_dict(self) -> Json:
        return {
            "name": self.name,
            "dtype": self.source.dtype,
            "shape": list(self.source.shape),
            "role": self.role,
            "scheme": self.scheme,
            "kept": self.kept,
            "source_bytes": self.source.nbytes,
            "stored_bytes": self.stored_bytes,
            "error": self.error.to_json() if self.error else None,
            "output_error": None if self.output_error is None else json_number(self.output_error),
            "limit": None if self.limit is None else json_number(self.limit),
        }


@dataclass(frozen=True, kw_only=True)
class Report:
    """A checkpoint, tensor by tensor. Sizes count tensor data, without headers and side files."""

    path: Path
    layout: str | None
    """None if the checkpoint is not quantized, or is in a format that qconvert cannot read."""
    tensors: Sequence[TensorReport]
    notes: Sequence[str] = ()

    @property
    def quantized(self) -> list[TensorReport]:
        return [tensor for tensor in self.tensors if tensor.scheme]

    @property
    def source_bytes(self) -> int:
        return sum(tensor.source.nbytes for tensor in self.tensors)

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.stored_bytes for tensor in self.tensors)

    @property
    def bits_per_weight(self) -> float | None:
        """The average over the quantized tensors, including scales, zero points and low-rank factors."""
        count = sum(tensor.source.size for tensor in self.quantized)
        return 8 * sum(tensor.stored_bytes for tensor in self.quantized) / count if count else None

    @property
    def quantized_share(self) -> float:
        """The fraction of the source's bytes that was quantized."""
        return sum(tensor.source.nbytes for tensor in self.quantized) / max(1, self.source_bytes)

    @property
    def error(self) -> ErrorMetrics | None:
        """The overall error of the quantized tensors, if it was measured."""
        errors = [tensor.error for tensor in self.quantized if tensor.error]
        return ErrorMetrics.overall(errors) if errors else None

    def kept(self) -> dict[str, list[TensorReport]]:
        """The unquantized tensors grouped by reason, largest group first."""
        groups = defaultdict(list)
        for tensor in self.tensors:
            if tensor.kept:
                groups[tensor.kept].append(tensor)
        return dict(sorted(groups.items(), key=lambda group: -sum(t.stored_bytes for t in group[1])))

    def worst(self, count: int = 3) -> list[TensorReport]:
        measured = [(tensor.error.relative, tensor) for tensor in self.quantized if tensor.error]
        return [tensor for _, tensor in sorted(measured, key=lambda pair: -pair[0])[:count]]

    def to_dict(self) -> Json:
        """What `--json` prints."""
        return {
            "path": str(self.path),
            "layout": self.layout,
            "source_bytes": self.source_bytes,
            "stored_bytes": self.stored_bytes,
            "bits_per_weight": self.bits_per_weight,
            "quantized_share": self.quantized_share,
            "error": error.to_json() if (error := self.error) else None,
            "notes": list(self.notes),
            "tensors": [tensor.to_dict() for tensor in self.tensors],
        }


@dataclass(frozen=True, kw_only=True)
class QuantizeReport(Report):
    dry_run: bool
    device: str | None
    """The device and the kernels that were used."""
    seconds: float = 0.0
    loading: Sequence[str]
    """Commands or code that load the output: one line for each runtime, and one for its adapter, if it has one."""
    file_bytes: int | None = None
    """The size of the output with its header, if it is a single file."""
    divergence: Divergence | None = None
    """With `max_kl`, what was measured on held-out text."""

    def to_dict(self) -> Json:
        run = {"dry_run": self.dry_run, "device": self.device, "seconds": self.seconds, "loading": list(self.loading)}
        return (
            run
            | {"file_bytes": self.file_bytes, "text": self.divergence and self.divergence.to_dict()}
            | super().to_dict()
        )


@dataclass(frozen=True, kw_only=True)
class TuneReport(Report):
    kl_before: float
    """The KL divergence from the original on the held-out text, in nats per token."""
    kl_after: float
    held_back_tokens: int
    steps: int
    """The number of steps up to the best result, which is the one that was saved."""
    device: str
    seconds: float

    @property
    def ok(self) -> bool:
        """Whether training helped. If not, nothing was written, and `path` is the model that was given."""
        return self.kl_after < self.kl_before

    def to_dict(self) -> Json:
        kls = {"kl_before": json_number(self.kl_before), "kl_after": json_number(self.kl_after)}
        run = {key: getattr(self, key) for key in ("ok", "held_back_tokens", "steps", "device", "seconds")}
        return run | kls | super().to_dict()


@dataclass(frozen=True)
class Problem:
    kind: str
    """One of: damaged, checksum, missing, extra, original, kept, config, error, kl, outputs, runtime."""
    message: str
    tensor: str | None = None


@dataclass(frozen=True)
class Divergence:
    """A comparison of the quantized model with the original on a text."""

    kl: float
    """KL(original ‖ quantized), in nats per token."""
    original_perplexity: float
    perplexity: float
    top1_agreement: float
    tokens: int

    def to_dict(self) -> Json:
        return {key: value if isinstance(value, int) else json_number(value) for key, value in vars(self).items()}


@dataclass(frozen=True, kw_only=True)
class VerifyReport(Report):
    problems: Sequence[Problem]
    compared: bool
    """False if no original was given, and only integrity was checked."""
    divergence: Divergence | None = None
    outputs: OutputComparison | None = None
    """None if the models were not run. For a language model on text, it repeats the figures of `divergence`."""
    output_check: str | None = None
    """If only the weights were checked: the command, or the Python call, that checks the outputs too."""
    runtimes: Sequence[str] = ()
    """The programs that the checkpoint is meant for, and whose limits it meets."""
    loading: Sequence[str] = ()
    """Commands or code that load the checkpoint."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_dict(self) -> Json:
        text = self.divergence and self.divergence.to_dict()
        problems = [vars(problem) for problem in self.problems]
        verdict = {"ok": self.ok, "compared": self.compared, "problems": problems, "text": text}
        outputs = {"outputs": self.outputs and self.outputs.to_dict(), "output_check": self.output_check}
        return verdict | outputs | {"runtimes": list(self.runtimes), "loading": list(self.loading)} | super().to_dict()
