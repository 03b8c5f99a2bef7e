"""Tile sizes, computed from the shapes and the GPU by heuristics fitted on Hopper GPUs. There is no autotuning."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from qconvert.kernels.matmul.constants import codes_per_thread, supports_gemm
from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import QuantSpec, ceil_div, next_power_of_2

MAX_GEMM_TOKENS, MAX_TRELLIS_GEMM_TOKENS = 256, 128
"""Above this, dequantizing the weight once and calling cuBLAS is faster than the gemm kernel."""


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
    tall = grid.bits < 8 and rows > 2048
    integers = isinstance(grid, IntGrid)
    int4 = integers and grid.bits == 4
    height = 8 if tall and (not int4 or qspec.column_scale or qspec.hadamard) else 4
    if tall and rows > 10_000:
        height = 16 if grid.bits == 4 and not integers else 8
    width = max(min((2 if tall and int4 else 4) * per_warp, next_power_of_2(columns)), per_warp, qspec.hadamard)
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
    """A tile holds more than the mean number of tokens, so that most experts are decoded once.

    The trellis kernel needs these 64 rows.
    """
    return Tile(64, min(max(next_power_of_2(tokens_per_expert * 3 // 2), 16), 128), 128, 4, 3)


def for_trellis_gemv(qspec: QuantSpec) -> Tile:
    """Each thread decodes 8 columns of all 16 rows."""
    width = max(min(1024, next_power_of_2(qspec.shape[1])), 256)
    return Tile(16, 1, width, width // 256, 2)


def for_trellis_gemm(tokens: int) -> Tile:
    return Tile(64, max(next_power_of_2(tokens), 16), 128, 4, 3 if tokens <= 32 else 2)


def trellis_steps_per_split(tile: Tile, programs: int, columns: int, gpu: GpuInfo) -> int:
    """A program does not decode while it multiplies, so each SM gets as many programs as fit on it."""
    return _steps(tile, columns, (7 if tile.tokens <= 64 else 2) * gpu.sm_count // programs)


def steps_per_split(tile: Tile, programs: int, columns: int, gpu: GpuInfo) -> int:
    """The number of column tiles in each split-K partition, chosen so that every SM gets eight warps."""
    return _steps(tile, columns, 8 * gpu.sm_count // (programs * tile.warps))


def _steps(tile: Tile, columns: int, splits: int) -> int:
    return max(ceil_div(columns, min(max(splits, 1), 8) * tile.columns), min(2, ceil_div(columns, tile.columns)))


def prefers_pipelined_gemm(qspec: QuantSpec, tokens: int, gpu: GpuInfo) -> bool:
    """Whether it is faster than both the gemm kernel and cuBLAS on the dequantized weight."""
    large = gpu.is_hopper and qspec.shape[0] * qspec.shape[1] >= 2**23
    if supports_gemm(qspec.scheme) and (tokens <= 16 or not large):
        return False
    return tokens <= (512 if large and qspec.scheme.grid.bits <= 4 else 128)


def for_pipelined_gemm(qspec: QuantSpec, span: int, tokens: int, gpu: GpuInfo) -> tuple[Tile, int]:
    """The tile, and the number of column tiles in each split-K partition. `span` columns share a scale.

    The partitions fill every SM with as many programs as fit on it. A kernel that starts early is not spread evenly,
    so with fewer programs some SMs would stay idle.
    """
    (rows, columns), bits = qspec.shape, qspec.scheme.grid.bits
    if tokens <= 64 or not gpu.is_hopper:
        width = min(max(next_power_of_2(tokens), 16), 64)
        tile, per_sm = Tile(64, width, 128, 4, 4 if gpu.is_hopper else 3, gpu.is_hopper), 7 if width < 64 else 2
    elif tokens > 128 and bits <= 4 and span >= 32:  # more codes or scales would not fit in shared memory
        tile, per_sm = Tile(128, 256, 128, 8, 3, True), 1
    elif bits == 4 and span >= 64:
        tile, per_sm = Tile(64, 128, 128, 4, 3, True), 2
    else:
        tile, per_sm = Tile(128, 128, 128, 8, 4, True), 1
    programs = ceil_div(rows, tile.rows) * ceil_div(tokens, tile.tokens)
    return tile, _steps(tile, columns, per_sm * gpu.sm_count // programs)


class PrepareTile(NamedTuple):
    """A program takes either `rows` x `spans` scales, or `columns` of one token."""

    rows: int
    spans: int
    columns: int
    warps: int


def for_prepare_pipeline(qspec: QuantSpec, spans: int) -> PrepareTile:
    return PrepareTile(16, min(next_power_of_2(spans), 64), max(2048, qspec.hadamard), 4)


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
