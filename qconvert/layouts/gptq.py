"""The GPTQ layout: integers of 2, 3, 4 or 8 bits, packed along the inputs, with zero points stored minus one."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import QConvertError
from qconvert.layouts import packing
from qconvert.layouts.base import Codec, Constant
from qconvert.models.module_names import module_of
from qconvert.schemes.scheme import QuantSpec, Scheme, Shape2

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

BIT_WIDTHS = (2, 3, 4, 8)


@lru_cache(maxsize=16)
def default_g_idx(columns: int, size: int) -> bytes:
    """The bytes of `g_idx`, each column's group index, without activation reordering."""
    return struct.pack(f"<{columns}i", *(column // size for column in range(columns)))


def read_zeros(words: Tensor, rows: int, bits: int, v1_zeros: bool, kernels: Kernels) -> Tensor:
    """The zero points as [out, groups]."""
    if v1_zeros and 32 % bits == 0:  # runtimes add 1 to all fields of a word at once, so carries propagate
        words, v1_zeros = words + (2**32 - 1) // (2**bits - 1), False
    stored = kernels.unpack(packing.from_words(words, rows, bits), rows, bits)
    return stored.add_(int(v1_zeros)).bitwise_and_(2**bits - 1).T


def read_weight(
    qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels, v1_zeros: bool = True
) -> QuantizedWeight:
    (rows, columns), bits = qspec.shape, qspec.scheme.grid.bits
    zeros = read_zeros(parts["qzeros"], rows, bits, v1_zeros, kernels).contiguous()
    if not qspec.scheme.zero and (zeros != 2 ** (bits - 1)).any():
        raise QConvertError("its zero points do not match `sym`; `checkpoint_format` in its config may be wrong")
    zero = kernels.pack(zeros, bits) if qspec.scheme.zero else None
    return packing.build_weight(qspec, packing.from_words(parts["qweight"].T, columns, bits), parts["scales"].T, zero)


class GptqCodec(Codec):
    packed_rows = 32

    def with_storable_scales(self, scheme: Scheme, matrices: Sequence[Shape2]) -> Scheme:
        return replace(scheme, scale="F16")

    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        module, (rows, columns), bits = module_of(name), qspec.shape, qspec.scheme.grid.bits
        groups = qspec.scheme.scale_shape(qspec.shape)[1]
        return {
            "qweight": TensorSpec(f"{module}.qweight", "I32", (columns * bits // 32, rows)),
            "qzeros": TensorSpec(f"{module}.qzeros", "I32", (groups, rows * bits // 32)),
            "scales": TensorSpec(f"{module}.scales", "F16", (groups, rows)),
        }

    def constants(self, entry: ManifestEntry, qspec: QuantSpec) -> dict[str, Constant]:
        columns, size = qspec.shape[1], qspec.scheme.block_for(qspec.shape)[1]
        name = f"{module_of(entry.name)}.g_idx"
        return {"g_idx": Constant(name, "I32", (columns,), default_g_idx(columns, size))}

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        codes, (scales, _), bits = weight.codes, packing.stored_scales(weight), weight.scheme.grid.bits
        if weight.zero is None:
            zeros = codes.new_full(scales.shape, 2 ** (bits - 1))
        else:
            # A zero point of 0 cannot be stored minus one. Inverting the group's codes and scale gives the same values.
            zeros = kernels.unpack(weight.zero, scales.shape[1], bits)
            mirrored = zeros == 0
            codes = (codes.view(*scales.shape, -1) ^ (mirrored.byte() * 255)[..., None]).view(len(codes), -1)
            scales, zeros = scales.where(~mirrored, -scales), zeros.masked_fill(mirrored, 2**bits - 1)
        return {
            "qweight": packing.to_words(codes).T.contiguous(),
            "qzeros": packing.to_words(kernels.pack((zeros - 1).T.contiguous(), bits)),
            "scales": scales.T.contiguous(),
        }

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        return read_weight(qspec, parts, kernels)
