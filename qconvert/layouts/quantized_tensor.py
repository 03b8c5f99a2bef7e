"""A quantized tensor of a checkpoint, standing in for the ordinary tensor that it decodes to. Free of torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import ROWS_FIRST
from qconvert.containers.safetensors import Placed
from qconvert.errors import QConvertError
from qconvert.schemes.scheme import Form

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

    Parts = Mapping[str, Tensor]


@dataclass(frozen=True)
class Opaque:
    """A format that no Scheme describes, such as one whose zero points lie between codes. It can only be decoded."""

    name: str
    bits: int
    decode: Callable[[Parts, Kernels], Tensor]
    """Gives the [out, in] matrix in float32."""


@dataclass(frozen=True)
class Formed:
    form: Form
    read: Callable[[Form, Parts, Kernels], QuantizedWeight]


@dataclass(frozen=True)
class Encoded(Placed):
    """Name, dtype and shape are the ordinary tensor's. Its bytes are those of `parts`, and `offset` means nothing."""

    parts: Mapping[str, Placed]
    coding: Formed | Opaque
    view: str = ROWS_FIRST

    @property
    def form(self) -> Form | None:
        return self.coding.form if isinstance(self.coding, Formed) else None

    @property
    def scheme_name(self) -> str:
        return self.coding.name if isinstance(self.coding, Opaque) else self.coding.form.scheme.name

    @property
    def bits(self) -> int:
        return self.coding.bits if isinstance(self.coding, Opaque) else self.coding.form.scheme.grid.bits

    def weight(self, parts: Parts, kernels: Kernels) -> QuantizedWeight:
        assert isinstance(self.coding, Formed)
        try:
            return self.coding.read(self.coding.form, parts, kernels)
        except QConvertError as error:
            raise QConvertError(f"{self.name} in {self.file} cannot be read: {error}.") from None

    def matrix(self, parts: Parts, kernels: Kernels) -> Tensor:
        if isinstance(self.coding, Opaque):
            return self.coding.decode(parts, kernels)
        return self.weight(parts, kernels).decode(kernels)
