"""Converting a tensor, or a stack of small ones: read it, quantize it, check its error and write it."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qconvert.checkpoint.entry import ROWS_FIRST, ManifestEntry
from qconvert.checkpoint.staging import StagedFiles
from qconvert.containers.files import checksum, stream
from qconvert.convert.chunked import ChunkJoiner, quantize_chunks
from qconvert.convert.matrices import Chunks, finite_matrix, finite_stack, run_jobs
from qconvert.convert.shared_scales import shared_scales
from qconvert.errors import QConvertError
from qconvert.execution.device import Device
from qconvert.kernels.quantize import Kernels
from qconvert.layouts import quantized_tensor
from qconvert.layouts.placement import kept_parts
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.layouts.stacks import split_parts
from qconvert.methods.options import MethodOptions
from qconvert.methods.quantize_matrix import data_free_transform, quantize_matrix
from qconvert.methods.repack import repack
from qconvert.planning.jobs import TensorJob, TensorResult
from qconvert.planning.repacking import REPACK
from qconvert.schemes.error_bounds import ErrorMetrics
from qconvert.schemes.scheme import Scheme
from qconvert.targets import Target
from qconvert.weights.measure import Measurement, RowStats, error_between, row_stats, summarize_rows, summarize_stack
from qconvert.weights.quantized import TORCH_DTYPES, QuantizedWeight
from qconvert.weights.transform import by_matrix, reorder_columns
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

    def fix_shared_scale(self, *scale_sets: Sequence[TensorJob]) -> None:
        """Compute the scale that each set's tensors share, unless it is known. Call it before converting any."""
        unknown = [jobs for jobs in scale_sets if jobs and jobs[0].entry.name not in self.outer_scales]
        self.outer_scales.update(shared_scales(unknown, self.vectors, self.device))

    def convert(self, jobs: Sequence[TensorJob]) -> list[TensorResult]:
        return run_jobs(jobs, self.device, self._whole, self._chunked)

    def _whole(self, jobs: Sequence[TensorJob]) -> list[TensorResult]:
        job = jobs[0]
        if job.choice.method == REPACK:
            return [self.write(job, *self._repacked(job))]
        if job.entry.qspec is None:
            return [self.write(job, *self._kept(job), None)]
        return self._write_stack(jobs, *self._quantized(jobs))

    def fold(self, *jobs: TensorJob) -> FoldScales | None:
        """For one job, or a stack of them."""
        return FoldScales.of_stack([job.entry for job in jobs], self.vectors, self.device.torch)

    def method_options(self, *jobs: TensorJob) -> MethodOptions:
        """For one job, or a stack of them."""
        scales = [[self.outer_scales[job.entry.name]] for job in jobs if job.entry.name in self.outer_scales]
        if not self.target.stores_global_scale and isinstance(jobs[0].qspec.scheme.scale, Scheme):
            scales = [[1.0]] * len(jobs)
        return MethodOptions(
            seed=jobs[0].seed if jobs[0].entry.rounding == "stochastic" else None,
            outer=torch.tensor(scales, dtype=torch.float32, device=self.device.torch) if scales else None,
            optional_low_rank=not self.target.stores_transforms,
            importance=self._importance(jobs),
        )

    def _importance(self, jobs: Sequence[TensorJob]) -> Tensor | None:
        """For the folded matrix, with its columns in the stored order."""
        if not (given := [job.importance for job in jobs if job.importance is not None]):
            return None
        squares, fold = torch.from_numpy(np.concatenate(given)).to(self.device.torch), self.fold(*jobs)
        if fold and fold.columns is not None:
            Tensor.mul_(*by_matrix(squares, fold.columns.square()))
        return reorder_columns(squares, jobs[0].qspec.column_order)

    def write(
        self, job: TensorJob, parts: dict[str, Tensor], source_checksum: str, error: ErrorMetrics | None
    ) -> TensorResult:
        return self._write_stack([job], parts, [source_checksum], [error])[0]

    def _write_stack(
        self, jobs: Sequence[TensorJob], parts: dict[str, Tensor], source_checksums: Sequence[str],
        errors: Sequence[ErrorMetrics | None],
    ) -> list[TensorResult]:  # fmt: skip
        """With several jobs, each part has a leading axis for them. Their outputs are in the same file."""
        entry, leading = jobs[0].entry, (len(jobs),) if jobs[1:] else ()
        constants = self.target.codec_for(entry).constants(entry, entry.qspec) if entry.qspec else {}
        checksums, files = {}, {target.file for target in jobs[0].outputs.values()}
        with ExitStack() as opened:  # all parts share a file's sink, which joins adjacent writes
            sinks = {file: opened.enter_context(self.staging.writing(file)) for file in files}
            for key, target in jobs[0].outputs.items():
                sink, offsets = sinks[target.file], [job.outputs[key].offset for job in jobs]
                if key in constants:
                    for offset in offsets:
                        sink(offset, memoryview(constants[key].data))
                    checksums[key] = [checksum(constants[key].data)] * len(jobs)
                    continue
                part, dtype = parts.pop(key), TORCH_DTYPES[target.dtype]
                assert (part.dtype, part.shape, part.is_contiguous()) == (dtype, leading + target.shape, True)
                checksums[key] = self.device.store_stack(part, sink, offsets)
        return [
            job.finished(source_checksums[i], {key: found[i] for key, found in checksums.items()}, errors[i])
            for i, job in enumerate(jobs)
        ]

    def _kept(self, job: TensorJob) -> tuple[dict[str, Tensor], str]:
        entry, (tensor, source_checksum) = job.entry, self.device.load(job.source)
        with self.device.computing(entry.name):
            fold = self.fold(job)
            parts = kept_parts(entry, fold.apply(tensor) if fold else tensor)
            if sum(map(_count_finite, parts.values())) < _count_finite(tensor):
                raise _overflow(entry)
            return parts, source_checksum

    def _quantized(self, jobs: Sequence[TensorJob]) -> tuple[dict[str, Tensor], list[str], list[ErrorMetrics]]:
        """Quantize a stack of matrices as one. An error names the first of them, so `run_jobs` then tries each."""
        job, count = jobs[0], len(jobs)
        tensors, source_checksums = self.device.load_stack([each.source for each in jobs])
        with self.device.computing(job.entry.name) as kernels:
            source, fold, qspec = finite_stack(tensors, job), self.fold(*jobs), job.qspec.stacked(count)
            folded = fold.apply(source) if fold else source
            transform = data_free_transform([folded], qspec, kernels, count)
            weight = quantize_matrix(folded, qspec, job.choice.method, kernels, self.method_options(*jobs), transform)
            del folded
            stats = row_stats(source, weight, fold, kernels)
            measurements = summarize_stack(stats, count, job.qspec.scheme, job.entry.rounding)
            for measured in measurements:
                self.require_correct(measured, [source], job)
            parts = self.parts(weight, job.entry, kernels)
            if count > 1:
                parts = split_parts(parts, self.target.codec, job.qspec, count)
        return parts, source_checksums, [measured.error for measured in measurements]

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
        return job.finished(quantized_tensor.source_checksum(job.source), checksums, found.error), found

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
