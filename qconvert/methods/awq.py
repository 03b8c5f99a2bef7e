"""Activation-aware column scales (AWQ and SmoothQuant): columns with large inputs are scaled up before rounding.

As in `balance`, a matrix is divided by its scales.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.methods.activation_stats import ActivationStats
from qconvert.methods.rounding import round_to_nearest
from qconvert.schemes.scheme import QuantSpec
from qconvert.weights.transform import InputTransform

_EXPONENTS = [(balance, activation / 10) for balance in (0.0, 0.5) for activation in range(10)]
_SAMPLED_ROWS = 256
_MAX_TRIALS = 8
"""The search evaluates only this many matrices or experts: those that saw the most tokens."""
_MAX_SCALE = 16.0
_MAX_SMOOTHING_SCALE = 64.0


@dataclass(frozen=True)
class Consumer:
    """A layer whose input is scaled."""

    matrix: Tensor
    qspec: QuantSpec
    inputs: Sequence[ActivationStats]


@dataclass(frozen=True)
class GqaScaleSharing:
    """With grouped-query attention, `repeats` consecutive heads of `head_size` columns must share their scales."""

    repeats: int = 1
    head_size: int = 1

    def pooled(self, values: Tensor) -> Tensor:
        heads = values.view(-1, self.repeats, self.head_size)
        return heads.mean(dim=1, keepdim=True).expand_as(heads).reshape(-1)


def _channel_means(consumers: Sequence[Consumer], sharing: GqaScaleSharing, squared: bool) -> Tensor:
    """Each channel's mean absolute or squared input, relative to the mean of all, and clamped above zero."""
    inputs = [s for consumer in consumers for s in consumer.inputs]
    magnitudes = sharing.pooled(
        torch.stack([(s.hessian.diagonal() if squared else s.magnitude) * s.tokens for s in inputs]).sum(dim=0)
    )
    return (magnitudes / magnitudes.mean()).clamp_(min=1e-6 if squared else 1e-3)


def _normalized(scales: Tensor, limit: float = _MAX_SCALE) -> Tensor:
    return (scales / scales.log().mean().exp()).clamp_(1 / limit, limit)


def _is_w8a8(consumers: Sequence[Consumer]) -> bool:
    """Whether rounding the inputs costs as much as rounding the weights. A rotation already removes their outliers."""
    return all(c.qspec.activations and c.qspec.scheme.grid.bits >= 8 and not c.qspec.hadamard for c in consumers)


def smoothing_scales(consumers: Sequence[Consumer], sharing: GqaScaleSharing) -> Tensor:
    """Scales that divide the outliers evenly between inputs and weights, as SmoothQuant does (arXiv 2211.10438).

    Rounding either of them adds output noise roughly in proportion to `‖X diag(s)‖ ‖W / s‖`. That product is least when
    each channel's input and its column have the same norm, so norms are used in place of SmoothQuant's maxima.
    """
    columns = sharing.pooled(torch.stack([c.matrix.float().square().sum(dim=0) for c in consumers]).sum(dim=0))
    columns = (columns / columns.mean()).nan_to_num_(1.0).clamp_(min=1e-6)
    return _normalized((columns / _channel_means(consumers, sharing, squared=True)) ** 0.25, _MAX_SMOOTHING_SCALE)


def blended_scales(consumers: Sequence[Consumer], balance: Tensor, sharing: GqaScaleSharing, _: Kernels) -> Tensor:
    """The geometric mean of the data-free `balance` and activation-based scales, for `search` and GPTQ."""
    if _is_w8a8(consumers):
        return smoothing_scales(consumers, sharing)
    return _blended(balance, _channel_means(consumers, sharing, squared=True))


def blend(balance: Tensor, squares: Tensor) -> Tensor:
    """`blended_scales` from each channel's mean squared input alone, which is what an importance matrix has."""
    return _blended(balance, (squares / squares.mean()).clamp_(min=1e-6))


def _blended(balance: Tensor, relative_squares: Tensor) -> Tensor:
    return _normalized((balance / relative_squares**0.25).sqrt())


def searched_scales(
    consumers: Sequence[Consumer], balance: Tensor, sharing: GqaScaleSharing, kernels: Kernels
) -> Tensor:
    """Grid search over powers of `balance` and of the input magnitudes, by output error (arXiv 2306.00978)."""
    if _is_w8a8(consumers):
        return smoothing_scales(consumers, sharing)
    magnitudes = _channel_means(consumers, sharing, squared=False)
    candidates = [_normalized(balance**beta / magnitudes**alpha) for beta, alpha in _EXPONENTS]
    trials = sorted(((c, s) for c in consumers for s in c.inputs), key=lambda pair: -pair[1].tokens)[:_MAX_TRIALS]
    losses = magnitudes.new_zeros(len(candidates), dtype=torch.float64)
    for consumer, inputs in trials:
        rows = consumer.matrix[inputs.rows]
        sample, qspec = rows[:: max(1, len(rows) // _SAMPLED_ROWS)].float().contiguous(), consumer.qspec
        for index, scales in enumerate(candidates):
            transform = InputTransform(scales, qspec.hadamard)
            rounded = round_to_nearest(transform.apply(sample), qspec.scheme, kernels).decode(kernels)
            error = transform.invert(rounded) - sample
            losses[index] += inputs.output_power(error) * (inputs.tokens * len(rows) / len(sample))
    return candidates[int(losses.nan_to_num(torch.inf).argmin())]
