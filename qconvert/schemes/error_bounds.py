"""Quantization error metrics, and the limits on them that `verify` applies."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from qconvert.fields import Json
from qconvert.schemes.grids import IntGrid, levels
from qconvert.schemes.scheme import Scheme

CALIBRATED = "calibrated"
"""The rounding mode of a tensor that was quantized to minimize its layer's output error, as GPTQ does."""
MAX_TUNED_ERROR = 0.5
"""The largest acceptable relative change in a norm weight that was tuned."""
_TRELLIS_MARGIN = 2.25


@dataclass(frozen=True)
class ErrorMetrics:
    """Norms are Frobenius norms, and `largest` is the largest absolute error. A row is one output channel."""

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
        metrics = {"relative": self.relative, "snr_db": self.snr_db, "cosine": self.cosine, **vars(self)}
        return {key: value if isinstance(value, int) else json_number(value) for key, value in metrics.items()}

    @classmethod
    def from_json(cls, document: Json) -> ErrorMetrics:
        norms = (float(document[key]) for key in ("source_norm", "decoded_norm", "error_norm"))
        source, decoded, error = norms
        worst = int(document["worst_row"]), float(document["worst_row_relative"])
        return cls(source, decoded, error, float(document["largest"]), *worst)

    @classmethod
    def overall(cls, errors: Sequence[ErrorMetrics]) -> ErrorMetrics:
        """The metrics of several tensors taken together. `worst_row` is an index into the tensor that has that row."""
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
    """The fraction of weights in each bin, from -HISTOGRAM_REACH to +HISTOGRAM_REACH times the source's RMS."""

    before: Sequence[float]
    after: Sequence[float]

    @classmethod
    def pooled(cls, sized: Sequence[tuple[Histogram, int]]) -> Histogram:
        total, bins = sum(size for _, size in sized), range(HISTOGRAM_BINS)
        before = [sum(histogram.before[i] * size for histogram, size in sized) / total for i in bins]
        return cls(before, [sum(histogram.after[i] * size for histogram, size in sized) / total for i in bins])


def json_number(value: float) -> float | None:
    """Round to nine significant digits. NaN and infinity become None, since JSON cannot hold them."""
    return float(f"{value:.9g}") if math.isfinite(value) else None


def error_limit(scheme: Scheme, rounding: str) -> float:
    """The largest acceptable relative error, which applies even to a tensor that was rounded correctly."""
    return error_limit_for_bits(scheme.grid.bits) * (1.25 if rounding == CALIBRATED else 1)


def error_limit_for_bits(bits: int) -> float:
    return max(0.25, 1.5 / bits)


def trellis_error(scheme: Scheme) -> float:
    """The relative error of trellis codes on Gaussian weights. No code can do better than `2 ** -bits`."""
    return math.ldexp(1.1, -scheme.grid.bits)


def has_integer_scales(scheme: Scheme) -> bool:
    """Whether the scales, and any offsets, are small integers times a unit for each super-block, as in K-quants."""
    nested = scheme.scale
    if not (isinstance(nested, Scheme) and isinstance(nested.grid, IntGrid) and scheme.grouped and nested.grouped):
        return False
    return nested.scale == "F16" and (nested.grid.signed if scheme.grid.signed else scheme.offset == nested)


def rounding_bound(scheme: Scheme, rounding: str) -> Callable[[float], float]:
    """An upper bound on the relative error of correct rounding, as a function of ||S|| / ||W||.

    S has the shape of the weight W and holds each element's round-to-nearest scale. Both are computed from the original
    weight only.
    """
    envelopes, factor, margin = _error_envelopes(scheme), 1.0, 0.0
    if scheme.scale == "E8M0":  # a power-of-two scale is up to 1.5 times too large, or clips the largest values
        factor, margin = 1.5, 1 - scheme.grid.max_value / 2 ** (math.floor(math.log2(scheme.grid.max_value)) + 1)
    elif isinstance(scheme.scale, Scheme) and not has_integer_scales(scheme):
        margin = 0.03
    elif {scheme.scale, scheme.offset} - {"F32", None}:
        margin = 2**-8

    def bound(scale_norm: float) -> float:
        least = min([math.hypot(fixed * scale_norm, proportional) for fixed, proportional in envelopes])
        return (factor * least + margin) * (1 if rounding == "nearest" else 2) + 1e-6

    return bound


@lru_cache(maxsize=64)
def _error_envelopes(scheme: Scheme) -> list[tuple[float, float]]:
    """Pairs (a, b) such that rounding any v to the grid moves it by at most hypot(a, b * v)."""
    if scheme.is_trellis:  # the scale that it is measured in is the row's RMS over `max_value`
        return [(_TRELLIS_MARGIN * trellis_error(scheme) * scheme.grid.max_value, 0.0)]
    values, top = levels(scheme.grid), scheme.grid.max_value
    gaps = [((high - low) / 2, abs(high + low) / 2) for low, high in pairwise(values)]
    if scheme.zero or scheme.offset:  # weights may fall anywhere on the grid
        return [(max(half for half, _ in gaps), 0.0)]
    gaps += [(top - values[-1], top), (top + values[0], top)]
    return [
        (a, max((math.sqrt(half * half - a * a) / at for half, at in gaps if half > a), default=0.0))
        for a in {half for half, _ in gaps if half > 0}
    ]
