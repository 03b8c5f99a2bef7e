"""A quantized tensor in a source checkpoint, presented as the float tensor that it dequantizes to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import ROWS_FIRST
from qconvert.containers.files import checksum, stream
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import QConvertError
from qconvert.schemes.scheme import QuantSpec

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

    Parts = Mapping[str, Tensor]


@dataclass(frozen=True)
class OpaqueFormat:
    """A format that no Scheme describes, such as one with fractional zero points. It can only be dequantized."""

    name: str
    bits: int
    decode: Callable[[Parts, Kernels], Tensor]
    """Returns the [out, in] matrix in float32."""


@dataclass(frozen=True)
class KnownFormat:
    qspec: QuantSpec
    read: Callable[[QuantSpec, Parts, Kernels], QuantizedWeight]


@dataclass(frozen=True)
class QuantizedTensor(TensorLocation):
    """The name, dtype and shape are those of the float tensor. The bytes are in `parts`, and `offset` is unused."""

    parts: Mapping[str, TensorLocation]
    coding: KnownFormat | OpaqueFormat
    view: str = ROWS_FIRST

    @property
    def qspec(self) -> QuantSpec | None:
        return self.coding.qspec if isinstance(self.coding, KnownFormat) else None

    @property
    def scheme_name(self) -> str:
        return self.coding.name if isinstance(self.coding, OpaqueFormat) else self.coding.qspec.scheme.name

    @property
    def bits(self) -> int:
        return self.coding.bits if isinstance(self.coding, OpaqueFormat) else self.coding.qspec.scheme.grid.bits

    def weight(self, parts: Parts, kernels: Kernels) -> QuantizedWeight:
        assert isinstance(self.coding, KnownFormat)
        try:
            return self.coding.read(self.coding.qspec, parts, kernels)
        except QConvertError as error:
            raise QConvertError(f"{self.name} in {self.file} cannot be read: {error}.") from None

    def matrix(self, parts: Parts, kernels: Kernels) -> Tensor:
        if isinstance(self.coding, OpaqueFormat):
            return self.coding.decode(parts, kernels)
        return self.weight(parts, kernels).decode(kernels)


def source_checksum(tensor: TensorLocation) -> str:
    """The checksum that `Device.load` returns."""
    if isinstance(tensor, QuantizedTensor):
        return checksum("".join(source_checksum(part) for _, part in sorted(tensor.parts.items())).encode())
    return stream(tensor)
