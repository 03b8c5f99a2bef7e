"""AutoAWQ's GEMM layout, which vLLM, SGLang and transformers load: int4, transposed, packed along the outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from qconvert.containers.safetensors import TensorSpec
from qconvert.layouts import packing
from qconvert.layouts.base import Codec
from qconvert.models.module_names import module_of
from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import QuantSpec, Scheme, Shape2

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

UINT4 = IntGrid(4, signed=False)


def _to_words(packed: Tensor, columns: int, kernels: Kernels) -> Tensor:
    """Repack [out, columns] codes as int32 [columns, out / 8], in AWQ's order 0 2 4 6 1 3 5 7 from the low nibble."""
    codes = kernels.unpack(packed, columns, 4).view(-1, 4, 2, columns).permute(3, 0, 2, 1)
    return packing.view_as_dtype(kernels.pack(codes.contiguous().view(columns, -1), 4), "I32")


def _from_words(words: Tensor, kernels: Kernels) -> Tensor:
    columns, count = words.shape
    codes = (
        kernels.unpack(packing.view_as_dtype(words, "U8"), count * 8, 4).view(columns, count, 2, 4).permute(1, 3, 2, 0)
    )
    return kernels.pack(codes.contiguous().view(-1, columns), 4)


class AwqCodec(Codec):
    packed_rows = 8

    def with_storable_scales(self, scheme: Scheme, matrices: Sequence[Shape2]) -> Scheme:
        return replace(scheme, scale="F16")

    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        module, (rows, columns) = module_of(name), qspec.shape
        groups = qspec.scheme.scale_shape(qspec.shape)[1]
        return {
            "qweight": TensorSpec(f"{module}.qweight", "I32", (columns, rows // 8)),
            "qzeros": TensorSpec(f"{module}.qzeros", "I32", (groups, rows // 8)),
            "scales": TensorSpec(f"{module}.scales", "F16", (groups, rows)),
        }

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        scales, _ = packing.stored_scales(weight)
        assert weight.zero is not None
        return {
            "qweight": _to_words(weight.codes, weight.shape[1], kernels),
            "qzeros": _to_words(weight.zero, scales.shape[1], kernels),
            "scales": scales.T.contiguous(),
        }

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        codes, zero = (_from_words(parts[key], kernels) for key in ("qweight", "qzeros"))
        return packing.build_weight(qspec, codes, parts["scales"].T, zero)
