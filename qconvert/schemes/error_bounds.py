"""How far a decoded tensor is from its source, and how far a scheme may take it. Free of torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from qconvert.fields import Json
from qconvert.schemes.grids import levels
from qconvert.schemes.scheme import Scheme

CALIBRATED = "calibrated"
"""The rounding of a tensor that traded error in its weights for less in its outputs."""
TUNED_CEILING = 0.5
"""The relative distance from its source past which a norm that was tuned counts as ruined."""


@dataclass(frozen=True)
class ErrorMetrics:
    """Norms are Frobenius norms. A row is a row of the [out, in] matrix: one output of the layer."""

    source_norm: float
    decoded_norm: float
    error_norm: float
    largest: float
    worst_row: int
    worst_row_relative: float

    @property
    def relative(self) -> float:
        return self.error_norm / self.source_norm if self.source_norm else float(self.error_norm != 0)

    @property
    def snr_db(self) -> float:
        return -20 * math.log10(self.relative) if self.relative else math.inf

    @property
    def cosine(self) -> float:
        if not (self.source_norm and self.decoded_norm):
            return float(self.error_norm == 0)
        a, b = self.source_norm / self.decoded_norm, self.error_norm / self.decoded_norm
        return max(-1.0, min(1.0, (a + (1 - b * b) / a) / 2))

    def to_json(self) -> Json:
        figures = {"relative": self.relative, "snr_db": self.snr_db, "cosine": self.cosine, **vars(self)}
        return {key: value if isinstance(value, int) else json_number(value) for key, value in figures.items()}

    @classmethod
    def from_json(cls, document: Json) -> ErrorMetrics:
        norms = (float(document[key]) for key in ("source_norm", "decoded_norm", "error_norm"))
        source, decoded, error = norms
        worst = int(document["worst_row"]), float(document["worst_row_relative"])
        return cls(source, decoded, error, float(document["largest"]), *worst)

    @classmethod
    def overall(cls, errors: Sequence[ErrorMetrics]) -> ErrorMetrics:
        """As if the tensors were one. The worst row is that of the tensor which has the worst."""
        worst = max(errors, key=lambda error: error.worst_row_relative)
        return cls(
            math.hypot(*(error.source_norm for error in errors)),
            math.hypot(*(error.decoded_norm for error in errors)),
            math.hypot(*(error.error_norm for error in errors)),
            max(error.largest for error in errors),
            worst.worst_row,
            worst.worst_row_relative,
        )


HISTOGRAM_REACH, HISTOGRAM_BINS = 6, 121


@dataclass(frozen=True)
class Histogram:
    """The share of weights in each bin, from -HISTOGRAM_REACH to +HISTOGRAM_REACH times the source's RMS."""

    before: Sequence[float]
    after: Sequence[float]

    @classmethod
    def pooled(cls, sized: Sequence[tuple[Histogram, int]]) -> Histogram:
        total, bins = sum(size for _, size in sized), range(HISTOGRAM_BINS)
        before = [sum(histogram.before[i] * size for histogram, size in sized) / total for i in bins]
        return cls(before, [sum(histogram.after[i] * size for histogram, size in sized) / total for i in bins])


def json_number(value: float) -> float | None:
    """Nine digits, or null for what JSON cannot hold."""
    return float(f"{value:.9g}") if math.isfinite(value) else None


def ceiling(scheme: Scheme, rounding: str) -> float:
    """The relative error past which a tensor counts as ruined, even if it was rounded correctly."""
    return ceiling_at(scheme.grid.bits) * (1.25 if rounding == CALIBRATED else 1)


def ceiling_at(bits: int) -> float:
    return max(0.25, 1.5 / bits)


def rounding_bound(scheme: Scheme, scale_norm: float, rounding: str) -> float:
    """The most relative error that correct rounding can give.

    `scale_norm` is the norm of the matrix that has each weight's plain scale in its place, over the
    norm of the weights. Both come from the original alone.
    """
    bound = min(math.hypot(fixed * scale_norm, growing) for fixed, growing in _envelopes(scheme))
    if scheme.scale == "E8M0":  # the scale is up to half as large again, or clips the top of a binade
        bound = 1.5 * bound + 1 - scheme.grid.top / 2 ** (math.floor(math.log2(scheme.grid.top)) + 1)
    elif isinstance(scheme.scale, Scheme):
        bound += 0.03
    elif scheme.scale != "F32":
        bound += 2**-8
    return bound * (1 if rounding == "nearest" else 2) + 1e-6


@lru_cache(maxsize=64)
def _envelopes(scheme: Scheme) -> list[tuple[float, float]]:
    """Pairs (a, b) such that rounding any v to the grid moves it by at most hypot(a, b * v)."""
    ladder, top = levels(scheme.grid), scheme.grid.top
    gaps = [((high - low) / 2, abs(high + low) / 2) for low, high in pairwise(ladder)]
    if scheme.zero:  # weights may sit anywhere on the grid
        return [(max(half for half, _ in gaps), 0.0)]
    gaps += [(top - ladder[-1], top), (top + ladder[0], top)]
    return [
        (a, max((math.sqrt(half * half - a * a) / at for half, at in gaps if half > a), default=0.0))
        for a in {half for half, _ in gaps if half > 0}
    ]
