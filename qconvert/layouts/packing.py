"""Packing, padding and dtype helpers that the codecs share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from qconvert.schemes.grids import Grid, IntGrid
from qconvert.schemes.scheme import QuantSpec, Scheme, packed_width

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight


def view_as_dtype(tensor: Tensor, dtype: str) -> Tensor:
    """Reinterpret the bytes as another dtype. The last dimension grows or shrinks."""
    from qconvert.weights.quantized import TORCH_DTYPES

    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(TORCH_DTYPES[dtype]).view(*tensor.shape[:-1], -1)


def padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Pad with zeros to multiples of `rows` and `columns`."""
    import torch

    return torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows))


def to_words(packed: Tensor) -> Tensor:
    """Packed rows as int32 words."""
    return view_as_dtype(padded(packed, 1, 4), "I32")


def from_words(words: Tensor, columns: int, bits: int) -> Tensor:
    return view_as_dtype(words, "U8")[:, : packed_width(columns, bits)].contiguous()


def transposed(packed: Tensor, columns: int, bits: int, kernels: Kernels) -> Tensor:
    """Transpose a matrix of packed codes."""
    return kernels.pack(kernels.unpack(packed, columns, bits).T.contiguous(), bits)


def swapped_nibbles(packed: Tensor) -> Tensor:
    return packed << 4 | packed >> 4


def codes_to_8bit(codes: Tensor, grid: Grid, dtype: str) -> Tensor:
    """Convert 8-bit codes to the int8 or float8 values that they represent."""
    return view_as_dtype(codes ^ 128 if isinstance(grid, IntGrid) else codes, dtype)


def codes_from_8bit(numbers: Tensor, grid: Grid) -> Tensor:
    return view_as_dtype(numbers, "U8") ^ 128 if isinstance(grid, IntGrid) else view_as_dtype(numbers, "U8")


def decode_grid(codes: Tensor, grid: Grid) -> Tensor:
    """Convert unpacked codes to their float32 grid values."""
    from qconvert.kernels.quantize.reference import value_of

    return value_of(codes, grid)


def read_8bit_weight(qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
    """Read a weight that is stored as int8 or float8 `weight` and its `scale`."""
    return build_weight(qspec, codes_from_8bit(parts["weight"], qspec.scheme.grid), parts["scale"])


def build_weight(
    qspec: QuantSpec, codes: Tensor, scale: Tensor, zero: Tensor | None = None, outer: Tensor | None = None
) -> QuantizedWeight:
    """Build a weight from packed codes and scales of any shape. With double quantization, `outer` scales the scales."""
    from qconvert.weights.quantized import TORCH_DTYPES, QuantizedWeight

    scheme, blocks = qspec.scheme, qspec.scheme.scale_shape(qspec.shape)
    stored: Tensor | QuantizedWeight
    if isinstance(nested := scheme.scale, Scheme):
        assert outer is not None
        outer = outer.reshape(nested.scale_shape(blocks)).contiguous()
        stored = QuantizedWeight(nested, blocks, view_as_dtype(scale.reshape(blocks), "U8"), outer)
    elif nested == "E8M0":
        stored = view_as_dtype(scale.reshape(blocks), "U8")
    else:
        stored = scale.reshape(blocks).to(TORCH_DTYPES[nested]).contiguous()
    return QuantizedWeight(scheme, qspec.shape, codes.reshape(qspec.shape[0], -1).contiguous(), stored, zero)


def stored_scales(weight: QuantizedWeight) -> tuple[Tensor, Tensor | None]:
    """The stored scales and, with double quantization, their outer scales."""
    from qconvert.weights.quantized import QuantizedWeight

    if isinstance(weight.scale, QuantizedWeight):
        return weight.scale.codes, stored_scales(weight.scale)[0]
    return weight.scale, None
