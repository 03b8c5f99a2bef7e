"""Estimates, without data, how much each column of an output head matters.

The head reads the final norm's output, whose channel i has a mean square of about weight[i]² + bias[i]². In some models
a few channels are hundreds of times larger than the others, and rounding errors in their columns dominate the logits.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from qconvert.containers.files import read_floats
from qconvert.containers.safetensors import TensorLocation
from qconvert.layouts.merged_tensor import BASE, MergedTensor, Update
from qconvert.layouts.placement import RearrangedTensor
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.models.roles import ModelInfo, is_tied_embedding
from qconvert.planning.selection import TensorChoice

if TYPE_CHECKING:
    from qconvert.planning.importance import Importance

_FINAL_NORM = re.compile(
    r"((model|transformer|gpt_neox|backbone|language_model|decoder)\.)*(norm|ln_f|norm_f|final_layer_?norm)\.weight"
)
_PLUS_ONE_NORMS = re.compile(
    r"(gemma[23]?|t5gemma2?|vaultgemma|qwen3_next|qwen3_5(_moe)?|nemotron|minimax_m3_vl|step3p5)(_text)?"
)
"""The types of text model whose final norm multiplies by 1 + weight."""
_MIN_CONTRAST = 2
"""Unless some channel is this many times the mean, the search's usual emphasis on large weights works better."""


def head_importance(
    names: Iterable[str], choices: Mapping[str, TensorChoice], model: ModelInfo, tensors: Mapping[str, TensorLocation]
) -> dict[str, Importance]:
    """For those of the named tensors that act as the head, and that get a data-free search without a rotation."""
    widths = {
        name: choice.qspec.shape[1]
        for name in names
        if (choice := choices.get(name)) and choice.qspec
        if (choice.method, choice.rounding) == ("search", "nearest")
        and not choice.qspec.hadamard
        and (choice.role == "head" or is_tied_embedding(tensors[name], model))
    }  # fmt: skip
    found = {name: head_input_squares(model, tensors, width) for name, width in widths.items()}
    return {
        name: squares[None]
        for name, squares in found.items()
        if squares is not None and _MIN_CONTRAST * squares.mean() < squares.max()
    }


def head_input_squares(model: ModelInfo, tensors: Mapping[str, TensorLocation], width: int) -> Importance | None:
    """The mean square of each of a head's `width` inputs, or None if its norm is not found."""
    import numpy as np

    norms = [name for name in tensors if _FINAL_NORM.fullmatch(name)]
    if len(norms) != 1:
        return None
    weight = _values(tensors[norms[0]])
    bias = _values(tensor) if (tensor := tensors.get(norms[0].removesuffix("weight") + "bias")) else [0.0] * len(weight)
    if not len(weight) == len(bias) == width:
        return None
    text = text if isinstance(text := model.config.get("text_config"), dict) else {}
    offset = bool(_PLUS_ONE_NORMS.fullmatch(str(text.get("model_type", model.config.get("model_type")))))
    with np.errstate(all="ignore"):
        squares: Importance = (np.array(weight, np.float32) + offset) ** 2 + np.array(bias, np.float32) ** 2
        return squares if 0 < squares.mean() < np.inf else None


def _values(vector: TensorLocation) -> list[float]:
    """Empty if the tensor is not a vector of floats, or if decoding it needs torch."""
    if vector.shape != (vector.size,):
        return []
    if isinstance(vector, MergedTensor) and type(vector.update) is Update:  # an adapter's norm, in another dtype
        return _values(vector.parts[BASE])
    if isinstance(vector, RearrangedTensor) and vector.placement and vector.placement.values == "plus-one":
        return [value - 1 for part in vector.parts.values() for value in read_floats(part)]
    return [] if isinstance(vector, QuantizedTensor) else read_floats(vector)
