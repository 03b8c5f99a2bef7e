"""Tile sizes, computed from the shapes and the GPU by heuristics fitted on an H100. There is no autotuning."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from qconvert.kernels.matmul.constants import codes_per_thread
from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import QuantSpec, ceil_div, next_power_of_2

MAX_GEMM_TOKENS, MAX_PIPELINED_TOKENS = 256, 1024
"""Above these, dequantizing the weight once and calling cuBLAS is faster than the gemm and the pipelined gemm."""
MAX_4BIT_GEMM_TOKENS = 16


@dataclass(frozen=True)
class GpuInfo:
    sm_count: int
    capability: tuple[int, int]

    @classmethod
    def of(cls, device: torch.device) -> "GpuInfo":
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, (properties.major, properties.minor))

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_pdl(self) -> bool:
        """Whether the GPU has programmatic dependent launch, which saves about 0.5 us per kernel."""
        return self.capability >= (9, 0)

    @property
    def is_hopper(self) -> bool:
        """On other GPUs, tiles stay within the 99 KiB of shared memory that every supported GPU has."""
        return self.capability[0] == 9


@dataclass(frozen=True)
class Tile:
    rows: int
    tokens: int
    columns: int
    warps: int
    stages: int = 1
    wgmma: bool = False
    """Whether the pipelined kernel uses Hopper's asynchronous matmul instruction."""


def for_gemv(qspec: QuantSpec) -> Tile:
    """Each thread loads 16 bytes per row. Taller tiles amortize the input load, and shorter ones raise occupancy."""
    (rows, columns), grid = qspec.shape, qspec.scheme.grid
    per_warp = 32 * codes_per_thread(grid.bits)
    tall = grid.bits <= 4 and rows > 2048
    integers = isinstance(grid, IntGrid)
    height = 8 if tall and (not integers or qspec.column_scale or qspec.hadamard) else 4
    if tall and rows > 10_000:
        height = 8 if integers else 16
    width = max(min((2 if tall and integers else 4) * per_warp, next_power_of_2(columns)), per_warp, qspec.hadamard)
    return Tile(min(height, 1 << rows.bit_length() - 1), 1, width, width // per_warp)


def for_gemm(rows: int, tokens: int, gpu: GpuInfo) -> Tile:
    """With two warps Triton emits `mma` instead of `wgmma`, which is faster at small batch sizes."""
    if tokens <= 16:
        return Tile(32, 8 if tokens <= 8 else 16, 256, 2, 3)
    if tokens <= 32:
        return Tile(64, 32, 128, 2, 3)
    if tokens <= 64:
        return Tile(64, 64, 128, 4, 4 if gpu.is_hopper else 3)
    if gpu.is_hopper and tokens > 128 and ceil_div(rows, 64) >= gpu.sm_count:
        return Tile(64, 256, 64, 4, 3)
    return Tile(64, 128, 128, 4, 3)


def for_grouped_gemm(tokens_per_expert: int) -> Tile:
    """A tile holds more than the mean number of tokens, so that most experts are decoded once."""
    return Tile(64, min(max(next_power_of_2(tokens_per_expert * 3 // 2), 16), 128), 128, 4, 3)


def steps_per_split(tile: Tile, programs: int, columns: int, gpu: GpuInfo) -> int:
    """The number of column tiles in each split-K partition, chosen so that every SM gets eight warps."""
    splits = min(max(8 * gpu.sm_count // (programs * tile.warps), 1), 8)
    return max(ceil_div(columns, splits * tile.columns), min(2, ceil_div(columns, tile.columns)))


def for_pipelined_gemm(qspec: QuantSpec, tokens: int, gpu: GpuInfo) -> tuple[Tile, int]:
    """The tile, and the number of column tiles in each split-K partition."""
    tile = Tile(64, min(max(next_power_of_2(tokens), 16), 64), 128, 4, 3, gpu.is_hopper)
    programs = ceil_div(qspec.shape[0], tile.rows) * ceil_div(tokens, tile.tokens)
    return tile, steps_per_split(tile, programs, qspec.shape[1], gpu)


class PrepareTile(NamedTuple):
    """A program takes either `rows` x `spans` scales, or `columns` of one token."""

    rows: int
    spans: int
    columns: int
    warps: int


def for_prepare_pipeline(qspec: QuantSpec, spans: int) -> PrepareTile:
    return PrepareTile(32, 32, max(2048, qspec.hadamard), 4)


def for_dequantize(qspec: QuantSpec) -> Tile:
    """Supports Hadamard blocks of up to 128 columns."""
    rows, columns = (64, 128) if qspec.rank else (16, 256) if qspec.hadamard else (8, 512)
    return Tile(rows, 0, columns, 4)


def for_gemm_8bit(rows: int, tokens: int, fp8: bool, gpu: GpuInfo) -> Tile:
    if tokens <= 64:
        return Tile(64, 16 if tokens <= 16 else 64, 256, 4, 4 if gpu.is_hopper else 3)
    programs = ceil_div(rows, 128) * ceil_div(tokens, 128)
    if programs < gpu.sm_count:
        return Tile(64, 128, 128, 4, 4)
    if fp8 and gpu.is_hopper and programs >= 4 * gpu.sm_count:
        return Tile(128, 256, 128, 8, 4)
    return Tile(128, 128, 128, 4, 3)
