"""Splitting a tensor into chunks of rows, so that it fits a memory limit.

The figures are upper estimates for the torch kernels, which take more memory than the Triton ones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorLocation
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.schemes.error_bounds import CALIBRATED
from qconvert.schemes.scheme import WHOLE, QuantSpec, Scheme, ceil_div
from qconvert.targets import Target

WAITING_SHARE = 0.25
"""Of a limit, for tensors that are being read or written. The rest is for the one that computes."""
MOST_WHOLE = 2**31
"""A matrix of more weights goes in chunks whatever the limit, if it can."""
_MOST_IN_CHUNK = 2**26
_PACKED_ROWS = 128
"""No runtime's layout mixes rows across a multiple of this."""


@dataclass(frozen=True)
class Chunking:
    rows: int = 0
    """In a chunk. With 0 the tensor is done whole."""
    step: int = 0
    """Chunks have this many rows times a power of two. With 0 the tensor cannot be split."""

    def within(self, rows: int) -> Chunking:
        """The largest chunks of at most so many rows, or else the smallest."""
        return Chunking(self.step << max(0, (rows // self.step).bit_length() - 1), self.step)

    def halved(self, qspec: QuantSpec | None) -> Chunking | None:
        if qspec is None or not self.step or self.rows == self.step:
            return None
        return self.within(min((self.rows or qspec.shape[0]) // 2, _MOST_IN_CHUNK // qspec.shape[1]))


def chunking_for(source: TensorLocation, entry: ManifestEntry, target: Target, limit: int | None) -> Chunking:
    qspec, whole = entry.qspec, Chunking(0, _step(source, entry, target))
    if qspec is None or not whole.step or entry.rounding == CALIBRATED:
        return whole
    fitting = math.inf if limit is None else limit * (1 - WAITING_SHARE) / bytes_per_weight(source, qspec)
    if source.size <= min(fitting, MOST_WHOLE):
        return whole
    return whole.within(int(min(fitting, _MOST_IN_CHUNK)) // qspec.shape[1])


def _step(source: TensorLocation, entry: ManifestEntry, target: Target) -> int:
    if (qspec := entry.qspec) is None or qspec.rank or isinstance(source, QuantizedTensor):
        return 0
    height, nested = qspec.scheme.block[0], qspec.scheme.scale
    # A block that spans all rows is fitted beforehand, and so does not bind them together.
    band = 1 if height == WHOLE else height * (abs(nested.block[0]) if isinstance(nested, Scheme) else 1)
    step = math.lcm(band, 1 if target.stores_transforms else _PACKED_ROWS)
    return step if step < qspec.shape[0] else 0


def bytes_per_weight(source: TensorLocation, qspec: QuantSpec | None) -> int:
    held = 8 if isinstance(source, QuantizedTensor) else 2 * source.nbytes // max(1, source.size)
    if qspec is None:
        return held + 16
    block = math.prod(qspec.scheme.block_for(qspec.shape))
    tall = 0 if qspec.scheme.block[0] == 1 else 24  # its blocks are copied, and may be searched all at once
    return held + 20 + ceil_div(256, block) + tall + 8 * bool(qspec.hadamard) + 16 * bool(qspec.rank)
