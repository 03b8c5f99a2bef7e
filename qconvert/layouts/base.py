"""The interface of a codec."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorSpec
from qconvert.schemes.scheme import QuantSpec, Scheme, Shape2

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight


@dataclass(frozen=True)
class Constant(TensorSpec):
    """A stored tensor whose bytes are known without the weight, such as a lookup table or a format marker."""

    data: bytes


class Codec(ABC):
    """Converts between a `QuantizedWeight` and its parts, the tensors that a file stores. It never rounds again."""

    packed_rows = 128
    """It neither packs rows together nor pads them across a multiple of this."""

    @abstractmethod
    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        """The name, dtype and shape of each tensor that stores the weight `name`, under a short key such as "scale"."""

    @abstractmethod
    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        """The values of `parts`, under the same keys."""

    @abstractmethod
    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        """The inverse of `write`."""

    def constants(self, entry: ManifestEntry, qspec: QuantSpec) -> dict[str, Constant]:
        """The tensors that the format needs in addition to `parts`."""
        return {}

    def with_storable_scales(self, scheme: Scheme, matrices: Sequence[Shape2]) -> Scheme:
        """The scheme with scales in a type that the format can store for matrices of these shapes."""
        return scheme

    def stacked_part(self, part: TensorSpec, shape: tuple[int, ...], scheme: Scheme) -> TensorSpec:
        """The stored tensor that holds a part [rows, n] of a placed weight, whose whole shape is `shape`."""
        return TensorSpec(part.name, part.dtype, (*shape[:-1], part.shape[-1]))

    def write_with_low_rank(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        """`write`, plus the low-rank factors, which go to a LoRA adapter if the format has no place for them."""
        factors = {key: factor for key, factor in (("up", weight.up), ("down", weight.down)) if factor is not None}
        return factors | self.write(weight, kernels)

    def read_with_low_rank(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        return replace(self.read(qspec, parts, kernels), up=parts.get("up"), down=parts.get("down"))
