"""The Triton side of the products: allocates, and launches `triton_kernels` with the sizes from `tiles`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from qconvert.kernels.matmul import tiles, triton_kernels
from qconvert.kernels.matmul.constants import MatmulConstants, Stack
from qconvert.kernels.matmul.launcher import CachedLaunch, Launcher
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.matmul.ptx import unpacking
from qconvert.kernels.matmul.reference import EIGHT_BITS
from qconvert.kernels.matmul.tiles import GpuInfo, Tile, power_of_two
from qconvert.kernels.quantize.reference import largest_finite
from qconvert.kernels.tables import tables
from qconvert.schemes.scheme import WHOLE, QuantSpec, Scheme, ceil_div

_MOST_LOW_RANK_PROGRAMS = 1024
"""Each transforms its token anew. Beyond so many, a product of its own is the cheaper way to `low`."""
_SUMMED_TOGETHER = 512


class TritonMatmul:
    """The launches for weights of one QuantSpec on one device. Inputs are contiguous, and end in the weight's
    columns."""

    def __init__(self, qspec: QuantSpec, device: torch.device, gpu: GpuInfo, stack: Stack) -> None:
        self._qspec, self._gpu, self._coding = qspec, gpu, MatmulConstants.of(qspec, stack)
        self._rows, self._columns = qspec.shape
        scheme, nested = qspec.scheme, qspec.scheme.scale
        grids = scheme.grid, nested.grid if isinstance(nested, Scheme) else scheme.grid
        self._lookups = tuple(tables(grid, device).values for grid in grids)
        self._launcher: Callable[..., Launcher] = partial(Launcher, early=gpu.launches_early)
        self._launchers: dict[tuple[object, ...], Launcher] = {}
        self._whole_row = max(power_of_two(self._columns), 1024)

    def _span(self, columns: int) -> int:
        """The most neighbours, up to `columns`, that always share a scale."""
        width = self._qspec.scheme.block[1]
        return columns if width == WHOLE else math.gcd(width, columns)

    @cached_property
    def _prepare(self) -> Launcher:
        warps = min(max(self._whole_row // 1024, 4), 32)
        return self._launcher(triton_kernels.prepare, warps, FORM=self._coding, COLUMNS=self._whole_row)

    @cached_property
    def _vector(self) -> tuple[int, Launcher]:
        tile = tiles.for_vector(self._qspec)
        run = self._span(128 // self._qspec.scheme.grid.bits)
        constants = {"FORM": self._coding, "ROWS": tile.rows, "RUNS": tile.columns // run, "RUN": run}
        return ceil_div(self._rows, tile.rows), self._launcher(triton_kernels.gemv, tile.warps, 1, **constants)

    def gemv(self, x: Tensor, tokens: int, parts: Parts, bias: Tensor | None, experts: Tensor | None) -> Tensor:
        """The whole product in one launch, or two with a low-rank branch. Each token reads the weight anew."""
        low, count = None, 1 if experts is None else len(parts.codes)
        if rank := self._qspec.rank:
            low = x.new_empty((tokens, rank), dtype=torch.float32)
            self._prepare((tokens, rank, 1), x, experts, parts, None, None, low, count)
        y = x.new_empty((*x.shape[:-1], self._rows))
        across, launch = self._vector
        launch((across, tokens, 1), x, experts, parts, self._lookups, low, bias, y, self._rows, count)
        return y

    def cached_gemv(self, x: Tensor, tokens: int, parts: Parts, bias: Tensor | None, y: Tensor) -> CachedLaunch | None:
        """The call of `gemv` that gave `y`, without experts or a low-rank branch."""
        across, launch = self._vector
        return launch.repeat((across, tokens, 1), x, (None, parts, self._lookups, None, bias), y, (self._rows, 1))

    def transform(self, x: Tensor, tokens: int, parts: Parts, low: Tensor | None = None) -> Tensor:
        """`x @ T`, in the type of `x`. Fills `low` too."""
        plain = parts.column_scale is None and not self._qspec.hadamard
        out = None if plain else torch.empty_like(x)
        together = low is not None and tokens * self._qspec.rank <= _MOST_LOW_RANK_PROGRAMS
        if together:
            self._prepare((tokens, self._qspec.rank, 1), x, None, parts, out, None, low, 1)
        elif not plain:
            self._prepare((tokens, 1, 1), x, None, parts, out, None, None, 1)
        line = x if out is None else out
        if low is not None and parts.down is not None and not together:
            torch.mm(line.view(tokens, -1), parts.down.to(x.dtype).T, out=low)
        return line

    def _low(self, x: Tensor, tokens: int) -> Tensor | None:
        return x.new_empty((tokens, self._qspec.rank)) if self._qspec.rank else None

    def _tiled(self, tile: Tile, steps: int, dtype: torch.dtype) -> Launcher:
        if (key := (tile, steps, dtype)) not in self._launchers:
            grid = self._qspec.scheme.grid
            self._launchers[key] = self._launcher(
                triton_kernels.gemm, tile.warps, tile.stages, FORM=replace(self._coding, stages=0),
                UNPACK=unpacking(grid, dtype) if grid.bits == 4 else None,
                ROWS=tile.rows, TOKENS=tile.tokens, COLUMNS=tile.columns, SPAN=self._span(tile.columns), STEPS=steps,
            )  # fmt: skip
        return self._launchers[key]

    def _add_shares(self, shares: Tensor, y: Tensor, tokens: int) -> None:
        if (key := (len(shares),)) not in self._launchers:
            self._launchers[key] = self._launcher(triton_kernels.add_shares, SHARES=len(shares), SIZE=_SUMMED_TOGETHER)
        self._launchers[key]((ceil_div(y.numel(), _SUMMED_TOGETHER), 1, 1), shares, y, self._rows, tokens)

    def gemm(self, x: Tensor, tokens: int, parts: Parts, bias: Tensor | None) -> Tensor:
        """For 16-bit inputs, on the tensor cores."""
        rows, low = self._rows, self._low(x, tokens)
        line = self.transform(x, tokens, parts, low)
        tile = tiles.for_tiled(rows, tokens, self._gpu)
        down, across = ceil_div(rows, tile.rows), ceil_div(tokens, tile.tokens)
        steps = tiles.steps_of_a_share(tile, down * across, self._columns, self._gpu)
        shares = ceil_div(self._columns, steps * tile.columns)
        words = x.new_empty((rows, shares * steps * tile.columns // self._span(tile.columns)), dtype=torch.int32)
        y = x.new_empty((*x.shape[:-1], rows))
        out = y if shares == 1 else x.new_empty((shares, tokens, rows), dtype=torch.float32)
        launch = self._tiled(tile, steps, x.dtype)
        launch((down, across, shares), line, parts, self._lookups, words, low, bias, out, rows, tokens)
        if shares > 1:
            self._add_shares(out, y, tokens)
        return y

    def expand(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        """The ordinary matrix."""
        tile = tiles.for_expand(self._qspec)
        if (key := (dtype,)) not in self._launchers:
            run = self._span(128 // self._qspec.scheme.grid.bits)
            self._launchers[key] = self._launcher(
                triton_kernels.expand, tile.warps, FORM=self._coding, LIMIT=largest_finite(dtype),
                ROWS=tile.rows, RUNS=tile.columns // run, RUN=run,
            )  # fmt: skip
        matrix = parts.codes.new_empty(self._qspec.shape, dtype=dtype)
        grid = ceil_div(self._rows, tile.rows) * ceil_div(self._columns, tile.columns), 1, 1
        self._launchers[key](grid, parts, self._lookups, matrix, self._rows)
        return matrix

    @cached_property
    def _requantize(self) -> Launcher:
        run, warps = self._span(128 // self._qspec.scheme.grid.bits), min(self._whole_row // 1024, 32)
        return self._launcher(triton_kernels.requantize, warps, FORM=self._coding, RUNS=self._whole_row // run, RUN=run)

    @cached_property
    def _round(self) -> Launcher:
        bare = replace(self._coding, stages=0)
        return self._launcher(
            triton_kernels.prepare, min(self._whole_row // 1024, 32), FORM=bare, COLUMNS=self._whole_row
        )

    def requantize(self, parts: Parts, kind: str, core: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weight's core as int8 or fp8, and a scale for each row. Given `core`, that is rounded instead."""
        codes = parts.codes.new_empty(self._qspec.shape, dtype=EIGHT_BITS[kind])
        scales = parts.codes.new_empty(self._rows, dtype=torch.float32)
        if core is None:
            self._requantize((self._rows, 1, 1), parts, self._lookups, codes, scales)
        else:
            self._round((self._rows, 1, 1), core, None, parts._replace(column_scale=None), codes, scales, None, 1)
        return codes, scales

    def gemm_8bit(
        self, x: Tensor, tokens: int, parts: Parts, bias: Tensor | None, kind: str, codes: Tensor, scales: Tensor
    ) -> Tensor:
        """Round the input, and multiply by 8-bit `codes` under one scale for each row, or for all."""
        if (low := self._low(x, tokens)) is not None:
            self.transform(x, tokens, parts, low)
        line, line_scales = self.round_tokens(x, tokens, parts, kind)
        y = x.new_empty((*x.shape[:-1], self._rows))
        self.multiply_rounded(line, line_scales, codes, scales, parts, low, bias, y)
        return y

    def round_tokens(self, x: Tensor, tokens: int, parts: Parts, kind: str) -> tuple[Tensor, Tensor]:
        """`x @ T` as int8 or fp8, and a scale for each token."""
        line, scales = torch.empty_like(x, dtype=EIGHT_BITS[kind]), x.new_empty(tokens, dtype=torch.float32)
        self._prepare((tokens, 1, 1), x, None, parts, line, scales, None, 1)
        return line, scales

    def multiply_rounded(
        self, line: Tensor, line_scales: Tensor, codes: Tensor, scales: Tensor, parts: Parts,
        low: Tensor | None, bias: Tensor | None, y: Tensor,
    ) -> None:  # fmt: skip
        """The second half of `gemm_8bit`, which fills `y`."""
        rows, tokens, rowwise, fp8 = self._rows, line_scales.numel(), scales.numel() > 1, line.dtype != torch.int8
        tile = tiles.for_eight(rows, tokens, fp8, self._gpu)
        if (key := (tile, rowwise)) not in self._launchers:
            self._launchers[key] = self._launcher(
                triton_kernels.gemm_8bit, tile.warps, tile.stages, FORM=self._coding, ROWWISE=int(rowwise),
                ROWS=tile.rows, TOKENS=tile.tokens, COLUMNS=tile.columns,
            )  # fmt: skip
        grid = ceil_div(rows, tile.rows) * ceil_div(tokens, tile.tokens), 1, 1
        codes = codes.view(line.dtype) if fp8 else codes
        self._launchers[key](grid, line, line_scales, codes, scales, parts, low, bias, y, rows, tokens)
