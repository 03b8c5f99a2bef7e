"""Allocates outputs and launches the matmul kernels, with tile sizes from `tiles`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from qconvert.kernels.matmul import tiles, triton_kernels
from qconvert.kernels.matmul.constants import (
    PIPELINE_BLOCK,
    ExpertStrides,
    MatmulConstants,
    codes_per_thread,
    supports_fused_matmul,
    supports_gemm,
    supports_pipelined_gemm,
)
from qconvert.kernels.matmul.launcher import CachedLaunch, Launcher
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.matmul.ptx import stream_ptx, unpack_ptx
from qconvert.kernels.matmul.reference import ACTIVATION_DTYPES
from qconvert.kernels.matmul.tiles import GpuInfo, Tile
from qconvert.kernels.quantize.reference import largest_finite
from qconvert.kernels.tables import tables
from qconvert.kernels.triton_common import INTERPRETED
from qconvert.schemes.scheme import WHOLE, QuantSpec, Scheme, ceil_div, next_power_of_2

_MAX_LOW_RANK_PROGRAMS = 1024
"""Each program transforms its token again. Above this many, a separate matmul computes `x_down` faster."""
_REDUCE_TILE = 512
Gemm = Callable[[Tensor, int, Parts, Tensor | None], Tensor]


class TritonMatmul:
    """Launches the kernels for one `QuantSpec` on one device. Inputs are contiguous, of shape [..., columns]."""

    def __init__(self, qspec: QuantSpec, device: torch.device, gpu: GpuInfo, strides: ExpertStrides) -> None:
        self._qspec, self._gpu, self._constants = qspec, gpu, MatmulConstants.of(qspec, strides)
        self._rows, self._columns = qspec.shape
        self._luts = self._lookup_tables(device)
        self._launcher: Callable[..., Launcher] = partial(Launcher, pdl=gpu.has_pdl)
        self._launchers: dict[tuple[object, ...], Launcher] = {}
        self._pipelines: dict[tuple[object, ...], tuple[Launcher, Launcher]] = {}
        self._row_size = max(next_power_of_2(self._columns), 1024)

    def _lookup_tables(self, device: torch.device) -> tuple[Tensor, ...]:
        scheme, nested = self._qspec.scheme, self._qspec.scheme.scale
        grids = scheme.grid, nested.grid if isinstance(nested, Scheme) else scheme.grid
        return tuple(tables(grid, device).values for grid in grids)

    def _span(self, columns: int) -> int:
        """The largest number of consecutive columns, up to `columns`, that always share a scale."""
        width = self._qspec.scheme.block[1]
        return columns if width == WHOLE else math.gcd(width, columns)

    @cached_property
    def _prepare(self) -> Launcher:
        warps = min(max(self._row_size // 1024, 4), 32)
        return self._launcher(triton_kernels.prepare_input, warps, SPEC=self._constants, COLUMNS=self._row_size)

    @cached_property
    def _gemv(self) -> tuple[int, Launcher]:
        tile = tiles.for_gemv(self._qspec)
        chunk = self._span(codes_per_thread(self._qspec.scheme.grid.bits))
        constants = {"SPEC": self._constants, "ROWS": tile.rows, "CHUNKS": tile.columns // chunk, "CHUNK": chunk}
        return ceil_div(self._rows, tile.rows), self._launcher(triton_kernels.gemv, tile.warps, 1, **constants)

    def gemv(self, x: Tensor, tokens: int, parts: Parts, bias: Tensor | None, experts: Tensor | None) -> Tensor:
        """The matmul for few tokens: one launch, or two with a low-rank branch. It reads the weight once per token."""
        x_down, num_experts = None, 1 if experts is None else len(parts.codes)
        if rank := self._qspec.rank:
            x_down = x.new_empty((tokens, rank), dtype=torch.float32)
            self._prepare((tokens, rank, 1), x, experts, parts, None, None, x_down, num_experts)
        y = x.new_empty((*x.shape[:-1], self._rows))
        row_tiles, launch = self._gemv
        launch((row_tiles, tokens, 1), x, experts, parts, self._luts, x_down, bias, y, self._rows, num_experts)
        return y

    def cached_gemv(self, x: Tensor, tokens: int, parts: Parts, bias: Tensor | None, y: Tensor) -> CachedLaunch | None:
        """A fast way to repeat the `gemv` call that returned `y`. Experts and low-rank branches are not supported."""
        row_tiles, launch = self._gemv
        return launch.bind((row_tiles, tokens, 1), x, (None, parts, self._luts, None, bias), y, (self._rows, 1))

    def transform(self, x: Tensor, tokens: int, parts: Parts, x_down: Tensor | None = None) -> Tensor:
        """Return `x @ T` in the dtype of `x`, and fill `x_down` if it is given."""
        no_transform = parts.column_scale is None and not self._qspec.hadamard
        out = None if no_transform else torch.empty_like(x)
        fused = x_down is not None and tokens * self._qspec.rank <= _MAX_LOW_RANK_PROGRAMS
        if fused:
            self._prepare((tokens, self._qspec.rank, 1), x, None, parts, out, None, x_down, 1)
        elif not no_transform:
            self._prepare((tokens, 1, 1), x, None, parts, out, None, None, 1)
        x_in = x if out is None else out
        if x_down is not None and parts.down is not None and not fused:
            torch.mm(x_in.view(tokens, -1), parts.down.to(x.dtype).T, out=x_down)
        return x_in

    def _new_x_down(self, x: Tensor, tokens: int) -> Tensor | None:
        return x.new_empty((tokens, self._qspec.rank)) if self._qspec.rank else None

    def fused_gemm(self, tokens: int, dtype: torch.dtype) -> Gemm | None:
        """The fastest tensor-core matmul for this many tokens. None if that is cuBLAS on the dequantized weight."""
        scheme = self._qspec.scheme
        if not supports_fused_matmul(self._qspec):
            return None
        can_pipeline = supports_pipelined_gemm(scheme, dtype) and not INTERPRETED
        if can_pipeline and tiles.prefers_pipelined_gemm(self._qspec, tokens, self._gpu):
            return self.pipelined_gemm
        return self.gemm if supports_gemm(scheme) and tokens <= tiles.MAX_GEMM_TOKENS else None

    def _gemm(self, tile: Tile, steps: int, dtype: torch.dtype) -> Launcher:
        if (key := (tile, steps, dtype)) not in self._launchers:
            grid = self._qspec.scheme.grid
            self._launchers[key] = self._launcher(
                triton_kernels.gemm, tile.warps, tile.stages, SPEC=replace(self._constants, hadamard_stages=0),
                UNPACK=unpack_ptx(grid, dtype) if grid.bits == 4 else None,
                ROWS=tile.rows, TOKENS=tile.tokens, COLUMNS=tile.columns, SPAN=self._span(tile.columns), STEPS=steps,
            )  # fmt: skip
        return self._launchers[key]

    def _reduce_split_k(self, splits: Tensor, y: Tensor, tokens: int) -> None:
        if (key := (len(splits),)) not in self._launchers:
            self._launchers[key] = self._launcher(triton_kernels.reduce_split_k, SPLIT_K=len(splits), SIZE=_REDUCE_TILE)
        self._launchers[key]((ceil_div(y.numel(), _REDUCE_TILE), 1, 1), splits, y, self._rows, tokens)

    def gemm(self, x: Tensor, tokens: int, parts: Parts, bias: Tensor | None) -> Tensor:
        """The tensor-core matmul, for float16 and bfloat16 inputs."""
        rows, x_down = self._rows, self._new_x_down(x, tokens)
        x_in = self.transform(x, tokens, parts, x_down)
        tile = tiles.for_gemm(rows, tokens, self._gpu)
        row_tiles, token_tiles = ceil_div(rows, tile.rows), ceil_div(tokens, tile.tokens)
        steps = tiles.steps_per_split(tile, row_tiles * token_tiles, self._columns, self._gpu)
        splits = ceil_div(self._columns, steps * tile.columns)
        scratch = x.new_empty((rows, splits * steps * tile.columns // self._span(tile.columns)), dtype=torch.int32)
        y = x.new_empty((*x.shape[:-1], rows))
        out = y if splits == 1 else x.new_empty((splits, tokens, rows), dtype=torch.float32)
        launch = self._gemm(tile, steps, x.dtype)
        launch((row_tiles, token_tiles, splits), x_in, parts, self._luts, scratch, x_down, bias, out, rows, tokens)
        if splits > 1:
            self._reduce_split_k(out, y, tokens)
        return y

    def _grouped_gemm(self, tile: Tile) -> Launcher:
        chunk = self._span(codes_per_thread(self._qspec.scheme.grid.bits))
        return self._launcher(
            triton_kernels.grouped_gemm, tile.warps, tile.stages, SPEC=self._constants, ROWS=tile.rows,
            TOKENS=tile.tokens, CHUNKS=tile.columns // chunk, CHUNK=chunk,
        )  # fmt: skip

    def grouped_gemm(self, x: Tensor, parts: Parts, experts: Tensor, order: Tensor, edges: Tensor) -> Tensor:
        """The tensor-core matmul for a stack of experts without low-rank branches, on float16 and bfloat16 inputs."""
        count, y = len(parts.codes), x.new_zeros((len(x), self._rows))
        if parts.column_scale is not None or self._qspec.hadamard:
            raw, x = x, torch.empty_like(x)
            self._prepare((len(x), 1, 1), raw, experts, parts, x, None, None, count)
        tile = tiles.for_grouped_gemm(ceil_div(len(x), count))
        if (key := (tile,)) not in self._launchers:
            self._launchers[key] = self._grouped_gemm(tile)
        self._launchers[key](
            (ceil_div(self._rows, tile.rows), count, 1), x, order, edges, parts, self._luts, y, self._rows
        )
        return y

    def _pipeline(self, tile: Tile, steps: int, padded: int, dtype: torch.dtype) -> tuple[Launcher, Launcher]:
        if (key := (tile, steps, dtype)) not in self._pipelines:
            from qconvert.kernels.matmul import gluon_gemm

            scheme, span = self._qspec.scheme, self._span(PIPELINE_BLOCK)
            spec = replace(self._constants, hadamard_stages=0) if self._qspec.rank else self._constants
            part = tiles.for_prepare_pipeline(self._qspec, padded // span)
            prepare = self._launcher(
                triton_kernels.prepare_pipeline, part.warps, SPEC=spec, PADDED=padded, SPAN=span, ROWS=part.rows,
                SPANS=part.spans, COLUMNS=part.columns,
            )  # fmt: skip
            self._pipelines[key] = prepare, self._launcher(
                gluon_gemm.pipelined_gemm, tile.warps, SPEC=replace(spec, hadamard_stages=0),
                DECODE=stream_ptx(scheme.grid, scheme.zero, dtype), TILE=tile, PADDED=padded, SPAN=span, STEPS=steps,
            )  # fmt: skip
        return self._pipelines[key]

    def pipelined_gemm(self, x: Tensor, tokens: int, parts: Parts, bias: Tensor | None) -> Tensor:
        """Like `gemm`, for codes of 2 to 7 bits. It takes one more launch, but decodes while the tensor cores work."""
        rows, x_down = self._rows, self._new_x_down(x, tokens)
        if x_down is not None:
            x, parts = self.transform(x, tokens, parts, x_down), parts._replace(column_scale=None)
        span = self._span(PIPELINE_BLOCK)
        tile, steps = tiles.for_pipelined_gemm(self._qspec, span, tokens, self._gpu)
        row_tiles, token_tiles = ceil_div(rows, tile.rows), ceil_div(tokens, tile.tokens)
        splits = ceil_div(self._columns, steps * tile.columns)
        padded = splits * steps * tile.columns
        spans = padded // span
        part = tiles.for_prepare_pipeline(self._qspec, spans)
        scale_tiles = ceil_div(rows, part.rows)
        x_in = x.new_empty((token_tiles * tile.tokens, padded))
        scale_rows = scale_tiles * part.rows
        scales = x.new_empty(spans * scale_rows + tile.rows, dtype=torch.int32)  # the last row tile reads past `rows`
        y = x.new_empty((*x.shape[:-1], rows))
        out = y if splits == 1 else x.new_empty((splits, tokens, rows), dtype=torch.float32)
        prepare, gemm = self._pipeline(tile, steps, padded, x.dtype)
        programs = scale_tiles * ceil_div(spans, part.spans) + tokens * ceil_div(padded, part.columns)
        prepare((programs, 1, 1), x, parts, self._luts, x_in, scales, rows)
        arguments = x_in, scales, parts, self._luts[0], x_down, bias, out, rows, scale_rows, tokens
        gemm((row_tiles * token_tiles, splits, 1), *arguments)
        if splits > 1:
            self._reduce_split_k(out, y, tokens)
        return y

    def dequantize(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        """Dequantize to a dense [rows, columns] matrix, with the low-rank branch and T folded in."""
        tile = tiles.for_dequantize(self._qspec)
        if (key := (dtype,)) not in self._launchers:
            chunk = self._span(codes_per_thread(self._qspec.scheme.grid.bits))
            self._launchers[key] = self._launcher(
                triton_kernels.dequantize, tile.warps, SPEC=self._constants, LIMIT=largest_finite(dtype),
                ROWS=tile.rows, CHUNKS=tile.columns // chunk, CHUNK=chunk,
            )  # fmt: skip
        matrix = parts.codes.new_empty(self._qspec.shape, dtype=dtype)
        grid = ceil_div(self._rows, tile.rows) * ceil_div(self._columns, tile.columns), 1, 1
        self._launchers[key](grid, parts, self._luts, matrix, self._rows)
        return matrix

    @cached_property
    def _requantize(self) -> Launcher:
        chunk, warps = self._span(codes_per_thread(self._qspec.scheme.grid.bits)), min(self._row_size // 1024, 32)
        return self._launcher(
            triton_kernels.requantize, warps, SPEC=self._constants, CHUNKS=self._row_size // chunk, CHUNK=chunk
        )

    @cached_property
    def _quantize(self) -> Launcher:
        no_rotation = replace(self._constants, hadamard_stages=0)
        return self._launcher(
            triton_kernels.prepare_input, min(self._row_size // 1024, 32), SPEC=no_rotation, COLUMNS=self._row_size
        )

    def requantize(self, parts: Parts, kind: str, dense: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weight as int8 or fp8 codes and per-row scales. `dense`, if given, is the already decoded weight."""
        codes = parts.codes.new_empty(self._qspec.shape, dtype=ACTIVATION_DTYPES[kind])
        scales = parts.codes.new_empty(self._rows, dtype=torch.float32)
        if dense is None:
            self._requantize((self._rows, 1, 1), parts, self._luts, codes, scales)
        else:
            self._quantize((self._rows, 1, 1), dense, None, parts._replace(column_scale=None), codes, scales, None, 1)
        return codes, scales

    def gemm_8bit(
        self, x: Tensor, tokens: int, parts: Parts, bias: Tensor | None, kind: str, codes: Tensor, scales: Tensor
    ) -> Tensor:
        """Quantize the input per token, and multiply by 8-bit `codes` with per-row or per-tensor `scales`."""
        if (x_down := self._new_x_down(x, tokens)) is not None:
            self.transform(x, tokens, parts, x_down)
        x_codes, x_scales = self.quantize_per_token(x, tokens, parts, kind)
        y = x.new_empty((*x.shape[:-1], self._rows))
        self.scaled_mm(x_codes, x_scales, codes, scales, parts, x_down, bias, y)
        return y

    def quantize_per_token(self, x: Tensor, tokens: int, parts: Parts, kind: str) -> tuple[Tensor, Tensor]:
        """`x @ T` as int8 or fp8, and a scale for each token."""
        x_codes, scales = torch.empty_like(x, dtype=ACTIVATION_DTYPES[kind]), x.new_empty(tokens, dtype=torch.float32)
        self._prepare((tokens, 1, 1), x, None, parts, x_codes, scales, None, 1)
        return x_codes, scales

    def scaled_mm(
        self, x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, parts: Parts,
        x_down: Tensor | None, bias: Tensor | None, y: Tensor,
    ) -> None:  # fmt: skip
        """Multiply already quantized activations by 8-bit `codes`, writing into `y`."""
        rows, tokens, rowwise, fp8 = self._rows, x_scales.numel(), scales.numel() > 1, x_codes.dtype != torch.int8
        tile = tiles.for_gemm_8bit(rows, tokens, fp8, self._gpu)
        if (key := (tile, rowwise)) not in self._launchers:
            self._launchers[key] = self._launcher(
                triton_kernels.gemm_8bit, tile.warps, tile.stages, SPEC=self._constants, ROWWISE=int(rowwise),
                ROWS=tile.rows, TOKENS=tile.tokens, COLUMNS=tile.columns,
            )  # fmt: skip
        grid = ceil_div(rows, tile.rows) * ceil_div(tokens, tile.tokens), 1, 1
        codes = codes.view(x_codes.dtype) if fp8 else codes
        self._launchers[key](grid, x_codes, x_scales, codes, scales, parts, x_down, bias, y, rows, tokens)
