"""Converting one tensor: read it, quantize it, check its error and write it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from qconvert.checkpoint.entry import ROWS_FIRST, ManifestEntry
from qconvert.checkpoint.staging import StagedFiles
from qconvert.containers.files import checksum, stream
from qconvert.convert.chunked import ChunkJoiner, quantize_chunks
from qconvert.convert.matrices import Chunks, finite_matrix, retry_on_oom
from qconvert.convert.shared_scales import shared_scale
from qconvert.errors import QConvertError
from qconvert.execution.device import Device
from qconvert.kernels.quantize import Kernels
from qconvert.layouts.placement import kept_parts
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.methods.options import MethodOptions
from qconvert.methods.quantize_matrix import quantize_matrix
from qconvert.methods.repack import repack
from qconvert.planning.jobs import TensorJob, TensorResult
from qconvert.planning.repacking import REPACK
from qconvert.schemes.error_bounds import ErrorMetrics
from qconvert.schemes.scheme import Scheme
from qconvert.targets import Target
from qconvert.weights.measure import Measurement, RowStats, error_between, row_stats, summarize_rows
from qconvert.weights.quantized import TORCH_DTYPES, QuantizedWeight
from qconvert.weights.transform import reorder_columns
from qconvert.weights.views import FoldScales

_SCALE_ROUNDING = 2.0**-8
"""The largest relative error of repacking, which arises when a layout stores scales in a narrower float."""


def _count_finite(tensor: Tensor) -> int:
    return int(tensor.isfinite().count_nonzero())


def _overflow(entry: ManifestEntry) -> QConvertError:
    if entry.fold:
        return QConvertError(f"Folding column scales into {entry.name} overflows it. Use --no-balance.")
    if entry.placement and entry.kept_dtype == "F16":
        return QConvertError(f"{entry.name} has values beyond the range of F16. Use BF16, with -s or --set.")
    return QConvertError(f"Decoding {entry.name} overflows it.")


@dataclass(frozen=True)
class TensorConverter:
    device: Device
    target: Target
    vectors: dict[str, bytes]
    outer_scales: dict[str, float]
    staging: StagedFiles

    def fix_shared_scale(self, scale_set: Sequence[TensorJob]) -> None:
        """Compute the scale that these tensors share, unless it is known. Call it before converting any of them."""
        if scale_set and scale_set[0].entry.name not in self.outer_scales:
            scale = shared_scale(scale_set, self.vectors, self.device)
            self.outer_scales.update({job.entry.name: scale for job in scale_set})

    def convert(self, job: TensorJob) -> TensorResult:
        return retry_on_oom(job, self.device, partial(self._whole, job), self._chunked)

    def _whole(self, job: TensorJob) -> TensorResult:
        return self.write(job, *(self._repacked(job) if job.choice.method == REPACK else self._converted(job)))

    def fold(self, job: TensorJob) -> FoldScales | None:
        return FoldScales.of(job.entry.fold, self.vectors, self.device.torch) if job.entry.fold else None

    def method_options(self, job: TensorJob) -> MethodOptions:
        scale = self.outer_scales.get(job.entry.name)
        if not self.target.stores_global_scale and isinstance(job.qspec.scheme.scale, Scheme):
            scale = 1.0
        return MethodOptions(
            seed=job.seed if job.entry.rounding == "stochastic" else None,
            outer=None if scale is None else torch.full((1, 1), scale, dtype=torch.float32, device=self.device.torch),
            optional_low_rank=not self.target.stores_transforms,
            importance=self._importance(job),
        )

    def _importance(self, job: TensorJob) -> Tensor | None:
        """For the matrix that the method gets, whose columns are scaled and reordered."""
        if job.importance is None:
            return None
        squares, fold = torch.from_numpy(job.importance.copy()).to(self.device.torch), self.fold(job)
        if fold and fold.columns is not None:
            squares = squares * fold.columns.square()
        return reorder_columns(squares, job.qspec.column_order)

    def write(
        self, job: TensorJob, parts: dict[str, Tensor], source_checksum: str, error: ErrorMetrics | None
    ) -> TensorResult:
        constants = self.target.codec_for(job.entry).constants(job.entry, job.entry.qspec) if job.entry.qspec else {}
        checksums = {}
        for key, target in job.outputs.items():
            with self.staging.writing(target.file, target.offset) as sink:
                if key in constants:
                    sink(0, memoryview(constants[key].data))
                    checksums[key] = checksum(constants[key].data)
                    continue
                part, dtype = parts.pop(key), TORCH_DTYPES[target.dtype]
                assert (part.dtype, part.shape, part.is_contiguous()) == (dtype, target.shape, True)
                checksums[key] = self.device.store(part, sink)
        return job.finished(source_checksum, checksums, error)

    def _converted(self, job: TensorJob) -> tuple[dict[str, Tensor], str, ErrorMetrics | None]:
        entry, (tensor, source_checksum) = job.entry, self.device.load(job.source)
        with self.device.computing(entry.name) as kernels:
            fold = self.fold(job)
            if entry.qspec is None:
                parts = kept_parts(entry, fold.apply(tensor) if fold else tensor)
                if sum(map(_count_finite, parts.values())) < _count_finite(tensor):
                    raise _overflow(entry)
                return parts, source_checksum, None

            source = finite_matrix(tensor, job.source, entry.view)
            folded = fold.apply(source) if fold else source
            weight = quantize_matrix(folded, entry.qspec, job.choice.method, kernels, self.method_options(job))
            del folded
            found = summarize_rows([row_stats(source, weight, fold, kernels)], weight.scheme, entry.rounding)
            self.require_correct(found, [source], job)
            return self.parts(weight, entry, kernels), source_checksum, found.error

    def _chunked(self, chunks: Chunks, kernels: Kernels) -> TensorResult:
        job = chunks.job
        weights = quantize_chunks(chunks, self.fold(job), kernels, self.method_options(job))
        result, found = self.write_chunks(job, weights, kernels)
        self.require_correct(found, chunks, job)
        return result

    def write_chunks(
        self, job: TensorJob, weights: Iterable[tuple[QuantizedWeight, RowStats]], kernels: Kernels
    ) -> tuple[TensorResult, Measurement]:
        """Write a matrix from its quantized chunks of rows. The caller must check the measurement."""
        entry, staging = job.entry, self.staging
        constants = self.target.codec_for(entry).constants(entry, job.qspec)
        joiners = {key: ChunkJoiner(target) for key, target in job.outputs.items() if key not in constants}
        stats, first_row = [], 0
        for weight, measured in weights:
            stats.append(measured)
            parts = self.parts(weight, entry, kernels, first_row)
            first_row += weight.shape[0]
            for key in [key for key in parts if key in joiners]:
                part, target = parts.pop(key), job.outputs[key]
                assert (part.dtype, part.is_contiguous()) == (TORCH_DTYPES[target.dtype], True)
                with staging.writing(target.file, target.offset) as sink:
                    self.device.store(part, joiners[key].place(part, sink))
        found = summarize_rows(stats, job.qspec.scheme, entry.rounding)
        for key, constant in constants.items():
            with staging.writing(job.outputs[key].file, job.outputs[key].offset) as sink:
                sink(0, memoryview(constant.data))
        # Chunks are not read or written in byte order, so the checksums need a second read.
        checksums = {key: stream(staging.location(target)) for key, target in job.outputs.items()}
        return job.finished(stream(job.source), checksums, found.error), found

    def _repacked(self, job: TensorJob) -> tuple[dict[str, Tensor], str, ErrorMetrics]:
        assert isinstance(job.source, QuantizedTensor) and job.entry.qspec is not None
        parts, source_checksum = self.device.load_parts(job.source)
        with self.device.computing(job.entry.name) as kernels:
            before = job.source.weight(parts, kernels)
            source = finite_matrix(before.decode(kernels), job.source, ROWS_FIRST)
            weight = repack(before, job.entry.qspec.scheme, kernels)
            error = error_between(source, weight.decode(kernels), kernels)
            self.require_correct(Measurement(error, _SCALE_ROUNDING, _SCALE_ROUNDING, None), [source], job)
            return self.parts(weight, job.entry, kernels), source_checksum, error

    def require_correct(self, measured: Measurement, source: Iterable[Tensor], job: TensorJob) -> None:
        """Raise if the error is larger than rounding can explain, which means that a scale was out of range."""
        if measured.rounded_correctly:
            return
        name, scheme, error = job.entry.name, job.qspec.scheme, measured.error.relative
        fault = f"a relative error of {error:.3g}, where {scheme.name} should give at most {measured.bound:.3g}"
        if error <= measured.bound:
            fault = f"far more error in row {measured.outlier_row} than {scheme.name} should give"
        storage = scheme.scale if isinstance(scheme.scale, str) else "quantized"
        peak = max(chunk.abs().max().item() for chunk in source)
        other = "" if self.target.stores_transforms else "Use --layout native, or "
        if storage == "quantized" and not self.target.stores_global_scale:
            storage, other = "without a global scale, E4M3", "Use -s mxfp4, or "
        if self.target.name == "gguf":
            other = f"Use --set '{name}=BF16', or "
        raise QConvertError(
            f"{name} would have {fault}. Its values reach {peak:.3g}, which {storage} scales cannot hold. "
            f"{other}--skip '{name}'."
        )

    def parts(
        self, weight: QuantizedWeight, entry: ManifestEntry, kernels: Kernels, first_row: int = 0
    ) -> dict[str, Tensor]:
        name = entry.name
        try:
            return self.target.codec_for(entry, first_row).write_with_low_rank(weight, kernels)
        except QConvertError as error:
            raise QConvertError(f"{name} cannot be stored: {error}. Use --layout native, or --skip '{name}'.") from None
