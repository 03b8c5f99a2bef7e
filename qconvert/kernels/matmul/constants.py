"""A `QuantSpec` translated into the compile-time constants of the matmul kernels."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from qconvert.schemes.grids import E4M3, FloatGrid, Grid, IntGrid
from qconvert.schemes.scheme import WHOLE, QuantSpec, Scheme, Shape2, packed_width

PIPELINE_BLOCK = 128
"""The number of columns that the pipelined gemm decodes at a time."""
_UNBOUNDED = 2**30
"""A block size larger than any matrix dimension."""


def grid_kind(grid: Grid) -> str:
    """How the kernels find a code's value. Minifloats without a sign are looked up like tables."""
    return "int" if isinstance(grid, IntGrid) else "float" if isinstance(grid, FloatGrid) and grid.signed else "table"


def codes_per_thread(bits: int) -> int:
    """The number of consecutive codes that a thread loads. They fill whole 32-bit words."""
    return 16 if bits == 8 else 32


@dataclass(frozen=True)
class CodeFormat:
    """The format of one matrix of codes: the weights or, with double quantization, their scales."""

    kind: str
    bits: int
    lowest: int
    """The minimum value of an integer grid."""
    mantissa: int
    block_rows: int
    block_columns: int
    blocks_per_row: int
    zero_row_bytes: int
    """The size of one row of packed zero points."""

    @classmethod
    def of(cls, scheme: Scheme, shape: Shape2) -> CodeFormat:
        grid, blocks = scheme.grid, scheme.scale_shape(shape)[1]
        height, width = (_UNBOUNDED if side == WHOLE else min(side, _UNBOUNDED) for side in scheme.block)
        lowest, mantissa = getattr(grid, "lowest", 0), getattr(grid, "mantissa", 0)
        return cls(grid_kind(grid), grid.bits, lowest, mantissa, height, width, blocks, packed_width(blocks, grid.bits))


@dataclass(frozen=True)
class ExpertStrides:
    """For stacked MoE experts: each tensor's stride from one expert to the next, in elements."""

    codes: int = 0
    scale: int = 0
    scale_scale: int = 0
    zero: int = 0
    column_scale: int = 0
    up: int = 0
    down: int = 0


@dataclass(frozen=True)
class MatmulConstants:
    """Excludes the number of rows, so that layers with the same input dimension share compiled kernels."""

    columns: int
    weights: CodeFormat
    scales: CodeFormat | None
    hadamard_stages: int
    """The number of butterfly stages: log2 of the Hadamard block size."""
    rank: int
    strides: ExpertStrides

    @classmethod
    def of(cls, qspec: QuantSpec, strides: ExpertStrides) -> MatmulConstants:
        scheme, nested = qspec.scheme, qspec.scheme.scale
        scales = CodeFormat.of(nested, scheme.scale_shape(qspec.shape)) if isinstance(nested, Scheme) else None
        hadamard_stages = max(min(qspec.hadamard, qspec.shape[1]).bit_length() - 1, 0)
        return cls(qspec.shape[1], CodeFormat.of(scheme, qspec.shape), scales, hadamard_stages, qspec.rank, strides)


def supports_fused_matmul(qspec: QuantSpec) -> bool:
    """Whether the fused kernels support this weight: rows of whole words, and groups that are multiples of 16."""
    scheme, group_size = qspec.scheme, qspec.scheme.block[1]
    return (
        qspec.shape[1] % 32 == 0
        and not scheme.is_trellis
        and (group_size == WHOLE or group_size % 16 == 0)
        and (not isinstance(scheme.scale, Scheme) or scheme.scale.grid.bits == 8)
    )


def supports_gemm(scheme: Scheme) -> bool:
    """Whether `triton_kernels.gemm`, which decodes byte by byte, supports a scheme that the other fused kernels do."""
    kind, bits = grid_kind(scheme.grid), scheme.grid.bits
    return (bits == 4 or (bits == 8 and kind != "table")) and (kind == "int" or not scheme.zero)


def supports_pipelined_gemm(scheme: Scheme, dtype: torch.dtype) -> bool:
    """That kernel keeps scales in `dtype`. In float16, those of a grid with very large values would underflow."""
    return scheme.grid.bits < 8 and (dtype == torch.bfloat16 or max(scheme.grid.values) <= 128)


def supports_cpu_matmul(qspec: QuantSpec) -> bool:
    """Whether the Numba kernel supports this weight. Nested scales must have 8 bits, and one scale in each row."""
    scheme, columns, nested = qspec.scheme, qspec.shape[1], qspec.scheme.scale
    blocks = scheme.scale_shape(qspec.shape)
    if scheme.is_trellis:
        return columns % 16 == 0
    return (
        columns % 64 == 0
        and scheme.block_for(qspec.shape)[1] % 4 == 0
        and columns <= 2**17  # the stack holds a row of the input,
        and blocks[1] <= 2**12  # and a few rows of scales
        and not (scheme.offset or qspec.column_order)
        and not (
            isinstance(nested, Scheme)
            and (nested.grid.bits != 8 or nested.scale == "E8M0" or nested.scale_shape(blocks)[1] > 1)
        )
    )


def is_8bit_operand(qspec: QuantSpec) -> bool:
    """Whether the 8-bit GEMM can use the codes as stored: the activations' type, scaled per channel or per tensor."""
    scheme = qspec.scheme
    return (
        scheme.grid == {"int8": IntGrid(8, signed=True), "fp8": E4M3}.get(qspec.activations or "")
        and scheme.block in ((1, WHOLE), (WHOLE, WHOLE))
        and scheme.scale in ("F32", "F16", "BF16")
    )
