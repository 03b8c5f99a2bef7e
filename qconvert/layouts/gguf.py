"""GGUF's quantized tensors. Each row is a sequence of blocks, which hold their own scales."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from qconvert.containers.gguf import GgufSpec
from qconvert.containers.safetensors import TensorSpec
from qconvert.layouts.base import Codec
from qconvert.schemes.gguf import gguf_type
from qconvert.schemes.scheme import QuantSpec, Scheme

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

_BLOCKS = "blocks"


class GgufCodec(Codec):
    packed_rows = 1

    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        rows, columns = qspec.shape
        return {
            _BLOCKS: TensorSpec(name, "U8", (rows, GgufSpec(name, str(gguf_type(qspec.scheme)), (columns,)).nbytes))
        }

    def stacked_part(self, part: TensorSpec, shape: tuple[int, ...], scheme: Scheme) -> TensorSpec:
        return GgufSpec(part.name, str(gguf_type(scheme)), shape)

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        from qconvert.layouts.gguf_blocks import pack_blocks

        return {_BLOCKS: pack_blocks(weight, kernels)}

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        from qconvert.layouts.gguf_blocks import unpack_blocks

        return unpack_blocks(parts[_BLOCKS], qspec.scheme, qspec.shape, kernels)
