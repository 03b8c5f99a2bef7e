"""How the work is cut up. Sizes follow from the shapes and the card, by rules fitted on an H100; nothing is timed."""

from dataclasses import dataclass

import torch

from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import QuantSpec, ceil_div


@dataclass(frozen=True)
class GpuInfo:
    processors: int
    capability: tuple[int, int]

    @classmethod
    def of(cls, device: torch.device) -> "GpuInfo":
        found = torch.cuda.get_device_properties(device)
        return cls(found.multi_processor_count, (found.major, found.minor))

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def launches_early(self) -> bool:
        """Whether it has programmatic dependent launch, which saves about half a microsecond a kernel."""
        return self.capability >= (9, 0)

    @property
    def hopper(self) -> bool:
        """Elsewhere tiles keep to the 99 KiB of shared memory that every card has."""
        return self.capability[0] == 9


@dataclass(frozen=True)
class Tile:
    rows: int
    tokens: int
    columns: int
    warps: int
    stages: int = 1


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def for_vector(qspec: QuantSpec) -> Tile:
    """A thread takes 16 bytes of each row. More rows share the cost of the token; fewer fill the card sooner."""
    (rows, columns), grid = qspec.shape, qspec.scheme.grid
    warp = 32 * 128 // grid.bits
    tall = grid.bits == 4 and rows > 2048
    integers = isinstance(grid, IntGrid)
    height = 8 if tall and (not integers or qspec.column_scale or qspec.hadamard) else 4
    if tall and rows > 10_000:
        height = 8 if integers else 16
    width = max(min((2 if tall and integers else 4) * warp, power_of_two(columns)), warp, qspec.hadamard)
    return Tile(min(height, 1 << rows.bit_length() - 1), 1, width, width // warp)


def for_tiled(rows: int, tokens: int, gpu: GpuInfo) -> Tile:
    """Two warps make Triton choose the older matrix instruction, which is the faster one for few tokens."""
    if tokens <= 16:
        return Tile(32, 8 if tokens <= 8 else 16, 256, 2, 3)
    if tokens <= 32:
        return Tile(64, 32, 128, 2, 3)
    if tokens <= 64:
        return Tile(64, 64, 128, 4, 4 if gpu.hopper else 3)
    if gpu.hopper and tokens > 128 and ceil_div(rows, 64) >= gpu.processors:
        return Tile(64, 256, 64, 4, 3)
    return Tile(64, 128, 128, 4, 3)


def steps_of_a_share(tile: Tile, programs: int, columns: int, gpu: GpuInfo) -> int:
    """The columns are shared out until each processor has eight warps."""
    shares = min(max(8 * gpu.processors // (programs * tile.warps), 1), 8)
    return max(ceil_div(columns, shares * tile.columns), min(2, ceil_div(columns, tile.columns)))


def for_expand(qspec: QuantSpec) -> Tile:
    """For a rotation of up to 128 columns."""
    rows, columns = (64, 128) if qspec.rank else (16, 256) if qspec.hadamard else (8, 512)
    return Tile(rows, 0, columns, 4)


def for_eight(rows: int, tokens: int, fp8: bool, gpu: GpuInfo) -> Tile:
    if tokens <= 64:
        return Tile(64, 16 if tokens <= 16 else 64, 256, 4, 4 if gpu.hopper else 3)
    programs = ceil_div(rows, 128) * ceil_div(tokens, 128)
    if programs < gpu.processors:
        return Tile(64, 128, 128, 4, 4)
    if fp8 and gpu.hopper and programs >= 4 * gpu.processors:
        return Tile(128, 256, 128, 8, 4)
    return Tile(128, 128, 128, 4, 3)
