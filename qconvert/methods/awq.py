"""Column scales from activations: the columns that meet large inputs are scaled up before rounding.

As in `balance`, a matrix is divided by its scales. `repeats` heads of `head_size` columns may have to share theirs.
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

_POWERS = [(balance, activation / 10) for balance in (0.0, 0.5) for activation in range(10)]
_SAMPLED_ROWS = 256
_MOST_TRIALS = 8
"""Of many experts, so many vote."""
_LIMIT = 16.0


@dataclass(frozen=True)
class Consumer:
    matrix: Tensor
    qspec: QuantSpec
    inputs: Sequence[ActivationStats]


@dataclass(frozen=True)
class HeadSharing:
    repeats: int = 1
    head_size: int = 1

    def pooled(self, each: Tensor) -> Tensor:
        heads = each.view(-1, self.repeats, self.head_size)
        return heads.mean(dim=1, keepdim=True).expand_as(heads).reshape(-1)


def _mean(consumers: Sequence[Consumer], sharing: HeadSharing, squared: bool) -> Tensor:
    """Each column's typical input, over the mean of all. A dead one counts as small."""
    inputs = [one for consumer in consumers for one in consumer.inputs]
    sizes = sharing.pooled(
        torch.stack([(one.hessian.diagonal() if squared else one.magnitude) * one.tokens for one in inputs]).sum(dim=0)
    )
    return (sizes / sizes.mean()).clamp_(min=1e-6 if squared else 1e-3)


def _centred(scales: Tensor) -> Tensor:
    return (scales / scales.log().mean().exp()).clamp_(1 / _LIMIT, _LIMIT)


def blended_scales(consumers: Sequence[Consumer], balance: Tensor, sharing: HeadSharing, _: Kernels) -> Tensor:
    """Halfway between the data-free `balance` and the inputs' sizes, for methods that weigh columns themselves."""
    return _centred((balance / _mean(consumers, sharing, squared=True) ** 0.25).sqrt())


def searched_scales(consumers: Sequence[Consumer], balance: Tensor, sharing: HeadSharing, kernels: Kernels) -> Tensor:
    """The powers of `balance` and of the inputs' sizes that lose least output (AWQ, arXiv 2306.00978)."""
    sizes = _mean(consumers, sharing, squared=False)
    candidates = [_centred(balance**first / sizes**second) for first, second in _POWERS]
    trials = sorted(((r, one) for r in consumers for one in r.inputs), key=lambda pair: -pair[1].tokens)[:_MOST_TRIALS]
    losses = sizes.new_zeros(len(candidates), dtype=torch.float64)
    for consumer, inputs in trials:
        rows = consumer.matrix[inputs.rows]
        sample, qspec = rows[:: max(1, len(rows) // _SAMPLED_ROWS)].float().contiguous(), consumer.qspec
        for index, scales in enumerate(candidates):
            transform = InputTransform(scales, qspec.hadamard)
            rounded = round_to_nearest(transform.apply(sample), qspec.scheme, kernels).decode(kernels)
            lost = transform.invert(rounded) - sample
            losses[index] += inputs.energy(lost) * (inputs.tokens * len(rows) / len(sample))
    return candidates[int(losses.nan_to_num(torch.inf).argmin())]
