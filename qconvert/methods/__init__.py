"""Quantization methods: the ways to choose scales and codes. Decoding never depends on which method ran.

`METHODS` lists them and does not import torch, so that planning can use it. `pipeline` runs one on a matrix.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from qconvert.weights.quantized import QuantizedWeight


@dataclass(frozen=True)
class Method:
    name: str
    summary: str
    """For `--help`."""
    function: str
    """`module:name` of a function `(matrix, qspec, kernels, options) -> QuantizedWeight`, imported when first used."""
    calibration: Literal["never", "optional", "required"] = "never"
    """Whether it gets activation statistics. If it does, `verify` allows its weights more error."""
    balance: bool | None = None
    """The default of `--balance`. With None, it depends on the scheme."""
    column_scales: str = "qconvert.methods.awq:blended_scales"
    """`module:name` of the function that chooses column scales when there are activation statistics."""
    error_feedback: bool = False
    """Whether it uses drift correction and damping, which calibration adjusts if the result is unacceptable."""
    refits_low_rank: bool = True
    """Whether, without calibration, `--rank` alternates between rounding and fitting the low-rank factors."""
    batched_function: str | None = None
    """`module:name` of a function `(matrices, qspec, kernels, options of each) -> list`, if that is faster for many."""

    @property
    def quantize(self) -> Callable[..., QuantizedWeight]:
        return resolve_name(self.function)  # type: ignore[no-any-return]


METHODS = {
    method.name: method
    for method in (
        Method("search", "tries several scales for each group", "qconvert.methods.rounding:search", "optional"),
        Method("rtn", "rounds to nearest", "qconvert.methods.rounding:rtn", balance=False, refits_low_rank=False),
        Method(
            "awq", "scales channels by their activations", "qconvert.methods.rounding:search", "required",
            balance=True, column_scales="qconvert.methods.awq:searched_scales",
        ),
        Method(
            "gptq", "compensates rounding errors", "qconvert.methods.gptq:gptq", "required", error_feedback=True,
            batched_function="qconvert.methods.gptq:gptq_many",
        ),
    )
}  # fmt: skip
DEFAULT_METHOD = "search"
