"""What the numbers mean: reference scores from docs/benchmarks.md, and warnings about a large loss of quality."""

import math
from collections.abc import Sequence

from qconvert.reports.report import TensorReport
from qconvert.schemes.error_bounds import CALIBRATED

REFERENCE_SETUP = "SmolLM2-135M on WikiText-2"
REFERENCE_KL = {
    "int8": 0.005,
    "int4 with GPTQ": 0.034,
    "llama.cpp Q4_K_M": 0.061,
    "qconvert nf4": 0.094,
    "bitsandbytes NF4": 0.192,
    "llama.cpp Q4_0": 0.197,
    "mlx-lm 4-bit": 0.372,
    "int3": 0.592,
}
"""The KL divergence of common formats, in nats per token."""

_LARGE_KL = 0.5
_LARGE_ERROR = 0.14
"""4-bit schemes have a relative error of 0.08 to 0.12, and 3-bit schemes of about 0.18."""
_CALIBRATED_DISCOUNT = 1.8
"""GPTQ and tuning move the weights further, and still lose less than plain rounding with a smaller error does."""
_FEW_BITS = 3.5


def large_kl_warning(kl: float | None) -> list[str]:
    warning = (
        f"WARNING: the loss of quality is large. The KL divergence of most 4-bit formats is far below {_LARGE_KL}."
    )
    return [warning] if kl is not None and kl > _LARGE_KL else []


def expected_loss_warning(tensors: Sequence[TensorReport]) -> list[str]:
    """A warning if the weights' errors predict a large loss. Where those were not measured, their bits decide."""
    quantized = [tensor for tensor in tensors if tensor.scheme]
    count = max(1, sum(tensor.source.size for tensor in quantized))
    bits = 8 * sum(tensor.stored_bytes for tensor in quantized) / count
    if any(tensor.error for tensor in quantized):
        large = math.sqrt(sum(t.source.size * _effective_error(t) ** 2 for t in quantized) / count) > _LARGE_ERROR
    else:
        large = 0 < bits < _FEW_BITS
    warning = (
        f"WARNING: at {bits:.2f} bits per weight, the expected loss of quality is large. Measure it with "
        "`qconvert verify` and --text or --samples. More bits, --method gptq or `qconvert tune` reduce it."
    )
    return [warning] if large else []


def _effective_error(tensor: TensorReport) -> float:
    fitted = (tensor.scheme or "").endswith((f"+{CALIBRATED}", "+tuned"))
    return min(tensor.error.relative, 1.0) / (_CALIBRATED_DISCOUNT if fitted else 1) if tensor.error else 0.0
