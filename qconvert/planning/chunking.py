"""Splitting a tensor into chunks of rows, so that it fits a memory limit.

The figures are upper estimates for the torch kernels, which take more memory than the Triton ones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorLocation
from qconvert.layouts.merged_tensor import readable_by_rows
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.schemes.scheme import WHOLE, QuantSpec, Scheme, ceil_div
from qconvert.targets import Target

IO_FRACTION = 0.25
"""The fraction of a memory limit for tensors that are being read or written. The rest is for computation."""
_MAX_UNCHUNKED_WEIGHTS = 2**31
"""A larger matrix is split into chunks, if possible, even without a memory limit."""
_MAX_CHUNK_WEIGHTS = 2**26
_PACKED_ROWS = 128
"""No layout packs rows together across a multiple of this."""


@dataclass(frozen=True)
class Chunking:
    rows: int = 0
    """Rows per chunk. 0 means that the tensor is processed in one piece."""
    step: int = 0
    """`rows` is this times a power of two. 0 means that the tensor cannot be split."""

    def at_most(self, rows: int) -> Chunking:
        """The largest valid chunks of at most `rows` rows, or the smallest valid ones if none fit."""
        return Chunking(self.step << max(0, (rows // self.step).bit_length() - 1), self.step)

    def halved(self, qspec: QuantSpec | None) -> Chunking | None:
        if qspec is None or not self.step or self.rows == self.step:
            return None
        return self.at_most(min((self.rows or qspec.shape[0]) // 2, _MAX_CHUNK_WEIGHTS // qspec.shape[1]))


def chunking_for(
    source: TensorLocation, entry: ManifestEntry, target: Target, limit: int | None, whole: bool = False
) -> Chunking:
    """`whole` is for a tensor that calibration quantizes."""
    qspec, unchunked = entry.qspec, Chunking(0, _row_step(source, entry, target))
    if qspec is None or not unchunked.step or whole:
        return unchunked
    max_weights = math.inf if limit is None else limit * (1 - IO_FRACTION) / bytes_per_weight(source, qspec)
    if source.size <= min(max_weights, _MAX_UNCHUNKED_WEIGHTS):
        return unchunked
    return unchunked.at_most(int(min(max_weights, _MAX_CHUNK_WEIGHTS)) // qspec.shape[1])


def _row_step(source: TensorLocation, entry: ManifestEntry, target: Target) -> int:
    if (qspec := entry.qspec) is None or qspec.rank or not readable_by_rows(source, entry.view):
        return 0
    height, nested = qspec.scheme.block[0], qspec.scheme.scale
    # A scale that spans all rows is computed in a prepass, so it does not prevent splitting.
    band = 1 if height == WHOLE else height * (abs(nested.block[0]) if isinstance(nested, Scheme) else 1)
    step = math.lcm(band, qspec.scheme.band_rows)
    step = math.lcm(step, entry.layer_shape[0] if entry.split else 1 if target.stores_transforms else _PACKED_ROWS)
    if entry.placement:  # an importance matrix has a row for each expert of a stack, so chunks hold whole experts
        expert_rows = qspec.shape[0] // source.shape[0] if len(source.shape) == 3 else 1
        step = math.lcm(step, entry.placement.row_step, expert_rows)
    return step if step < qspec.shape[0] else 0


def bytes_per_weight(source: TensorLocation, qspec: QuantSpec | None) -> int:
    """The peak working memory for converting a tensor, in bytes per weight."""
    source_bytes = 8 if isinstance(source, QuantizedTensor) else 2 * source.nbytes // max(1, source.size)
    if qspec is None:
        return source_bytes + 16
    block = math.prod(qspec.scheme.block_for(qspec.shape))
    block_copies = 0 if qspec.scheme.block[0] == 1 else 24  # multi-row blocks are copied for the scale search
    return source_bytes + 20 + ceil_div(256, block) + block_copies + 8 * bool(qspec.hadamard) + 16 * bool(qspec.rank)
