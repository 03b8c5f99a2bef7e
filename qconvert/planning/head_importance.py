"""Estimates, without data, how much each column of an output head matters.

The head reads the final norm's output, whose channel i has a mean square of about weight[i]² + bias[i]². In some models
a few channels are hundreds of times larger than the others, and rounding errors in their columns dominate the logits.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from qconvert.containers.dtypes import FLOAT_DTYPES
from qconvert.containers.files import read_floats
from qconvert.containers.safetensors import TensorLocation
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.models.architectures import smoothing_of
from qconvert.models.roles import ModelInfo, is_tied_embedding
from qconvert.planning.selection import TensorChoice

if TYPE_CHECKING:
    from qconvert.planning.importance import Importance

_FINAL_NORM = re.compile(
    r"((model|transformer|gpt_neox|backbone|language_model|decoder)\.)*(norm|ln_f|norm_f|final_layer_?norm)\.weight"
)
_MIN_CONTRAST = 2
"""Unless some channel is this many times the mean, the search's usual emphasis on large weights works better."""


def head_importance(
    names: Iterable[str], choices: Mapping[str, TensorChoice], model: ModelInfo, tensors: Mapping[str, TensorLocation]
) -> dict[str, Importance]:
    """For those of the named tensors that act as the head, and that get a data-free search without a transform."""
    widths = {
        name: choice.qspec.shape[1]
        for name in names
        if (choice := choices.get(name)) and choice.qspec
        if (choice.method, choice.rounding) == ("search", "nearest")
        and not (choice.qspec.column_scale or choice.qspec.hadamard)
        and (choice.role == "head" or is_tied_embedding(tensors[name], model))
    }  # fmt: skip
    if not widths or (squares := _mean_squares(model, tensors)) is None:
        return {}
    return {name: squares[None] for name, width in widths.items() if width == len(squares)}


def _mean_squares(model: ModelInfo, tensors: Mapping[str, TensorLocation]) -> Importance | None:
    import numpy as np

    norms = [name for name in tensors if _FINAL_NORM.fullmatch(name)]
    if len(norms) != 1:
        return None
    weight = tensors[norms[0]]
    bias = tensors.get(weight.name.removesuffix("weight") + "bias")
    for tensor in filter(None, (weight, bias)):
        if isinstance(tensor, QuantizedTensor) or tensor.dtype not in FLOAT_DTYPES or tensor.shape != (weight.size,):
            return None
    family = smoothing_of(model.config)
    with np.errstate(all="ignore"):
        squares = (np.array(read_floats(weight), np.float32) + (family.norms[0].offset if family else 0)) ** 2
        squares += np.array(read_floats(bias), np.float32) ** 2 if bias else 0
        return squares if squares.size and _MIN_CONTRAST * squares.mean() < squares.max() else None
