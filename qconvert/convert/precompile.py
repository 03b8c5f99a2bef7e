"""Compiling a conversion's Triton kernels in parallel. On a first run, compiling one by one would double the time."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from qconvert.checkpoint.entry import ROWS_FIRST
from qconvert.execution.device import Device
from qconvert.kernels.quantize import Kernels
from qconvert.methods.balance import column_scales
from qconvert.methods.options import MethodOptions
from qconvert.methods.quantize_matrix import quantize_matrix
from qconvert.planning.jobs import TensorJob
from qconvert.planning.repacking import REPACK
from qconvert.schemes.scheme import QuantSpec
from qconvert.targets import Target
from qconvert.weights.measure import row_stats
from qconvert.weights.quantized import TORCH_DTYPES
from qconvert.weights.views import FoldScales, to_matrix

_ROWS = 8
"""No kernel is specialized on the number of rows, so a few stand for the whole matrix."""


def precompile(jobs: Iterable[TensorJob], target: Target, device: Device) -> None:
    """A kernel that this misses is compiled on its first launch."""
    if device.torch.type == "cuda" and device.kernels.NAME == "triton":
        from qconvert.kernels.quantize.triton_launch import compile_only

        with compile_only(device.torch):
            request_kernels(jobs, target, device.kernels)


def request_kernels(jobs: Iterable[TensorJob], target: Target, kernels: Kernels) -> None:
    """Convert a few rows of zeros on the CPU for each kind of job. The results are meaningless, and are discarded."""
    kinds = {
        (_shortened(job.qspec), job.source.dtype, job.choice.method, _folds(job), job.importance is None): job
        for job in jobs
        if job.entry.qspec and not job.calibrated and job.choice.method != REPACK
    }
    for (qspec, dtype, method, (folds_rows, folds_columns), _), job in kinds.items():
        source = to_matrix(torch.zeros(qspec.shape, dtype=TORCH_DTYPES[dtype]), ROWS_FIRST)
        ones = torch.ones(qspec.shape[1])
        fold = FoldScales(columns=ones) if folds_rows or folds_columns else None
        options = MethodOptions(
            seed=job.seed if job.entry.rounding == "stochastic" else None,
            importance=None if job.importance is None else ones,
        )
        with np.errstate(all="ignore"), suppress(Exception):  # checks may fail on the kernels' uninitialized outputs
            if folds_columns:
                column_scales(source, kernels)
            weight = quantize_matrix(fold.apply(source) if fold else source, qspec, method, kernels, options)
            row_stats(source, weight, fold, kernels)
            target.codec.write(weight, kernels)


def _shortened(qspec: QuantSpec) -> QuantSpec:
    rows, columns = qspec.shape
    return replace(qspec, shape=(min(rows, max(_ROWS, qspec.scheme.block[0])), columns), rank=0)


def _folds(job: TensorJob) -> tuple[bool, bool]:
    fold = job.entry.fold
    return bool(fold and fold.rows), bool(fold and fold.columns)
