"""The methods `rtn` (round to nearest) and `search` (round after a search for the best scales)."""

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.kernels.quantize.blocks import ErrorWeights, to_blocks
from qconvert.methods.options import MethodOptions
from qconvert.methods.quantizers import quantizer_for
from qconvert.schemes.scheme import QuantSpec, Scheme
from qconvert.weights.quantized import QuantizedWeight

_LARGE_WEIGHT_EMPHASIS = 4.0
_IMPORTANCE_FLOOR = 0.01
"""Added to an importance matrix, relative to its mean, so that a column which its text never used still counts."""


def rtn(matrix: Tensor, qspec: QuantSpec, kernels: Kernels, options: MethodOptions) -> QuantizedWeight:
    return round_to_nearest(matrix, qspec.scheme, kernels, options.seed, options.outer)


def search(matrix: Tensor, qspec: QuantSpec, kernels: Kernels, options: MethodOptions) -> QuantizedWeight:
    """With calibration or an importance matrix, each column's error is weighted by its mean squared input."""
    importance = _importance(matrix, options)
    # Large weights need no extra emphasis after a rotation, or when the inputs show which columns matter.
    emphasis = 0.0 if importance is not None or qspec.hadamard else _LARGE_WEIGHT_EMPHASIS
    return round_with_search(matrix, qspec.scheme, kernels, options.seed, options.outer, emphasis, importance)


def _importance(matrix: Tensor, options: MethodOptions) -> Tensor | None:
    """The weight of each squared error, [out, in]. They are positive, and about 1 on average."""
    if not options.stats and options.importance is None:
        return None
    importance = torch.ones_like(matrix, dtype=torch.float32)
    if options.importance is not None:
        squares = options.importance.to(matrix.device, torch.float64).view(-1, 1, matrix.shape[1])
        relative = (squares / squares.mean(dim=2, keepdim=True)).nan_to_num_(1.0)  # an expert may have seen no token
        importance.view(len(squares), -1, matrix.shape[1])[:] = relative + _IMPORTANCE_FLOOR
    for stats in options.stats:
        squares = stats.hessian.diagonal() + options.damping_term(stats)
        importance[stats.rows] = squares / squares.mean()
    return importance


def round_to_nearest(
    matrix: Tensor, scheme: Scheme, kernels: Kernels, seed: int | None = None, outer: Tensor | None = None
) -> QuantizedWeight:
    """Map each block's range onto the grid."""
    return quantizer_for(scheme).round_to_nearest(matrix, scheme, kernels, seed, outer)


def round_with_search(
    matrix: Tensor,
    scheme: Scheme,
    kernels: Kernels,
    seed: int | None = None,
    outer: Tensor | None = None,
    emphasis: float = _LARGE_WEIGHT_EMPHASIS,
    importance: Tensor | None = None,
) -> QuantizedWeight:
    """Try several scales for each block, and round with the best one, as it will be stored.

    The squared error of a block's largest weight counts `1 + emphasis` times, and that of a zero once: an unweighted
    search clips large weights, which lowers the weight error but harms the model. `importance` [out, in] is a further
    weight on each squared error.
    """
    weights = ErrorWeights(emphasis, None if importance is None else to_blocks(importance, scheme), matrix.shape[1])
    return quantizer_for(scheme).round_with_search(matrix, scheme, kernels, seed, outer, weights)
