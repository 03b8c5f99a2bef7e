"""The Triton matmuls for trellis codes, and their launches. They take an input that is already transformed."""

from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from qconvert.kernels.matmul import tiles
from qconvert.kernels.matmul.launcher import Launcher
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.matmul.tiles import Tile
from qconvert.kernels.matmul.triton_ops import Gemm, TritonMatmul
from qconvert.kernels.matmul.triton_steps import add_low_rank_and_bias, expert_of, matmul_add, wait_for_dot
from qconvert.kernels.trellis.constants import trellis_tables
from qconvert.kernels.trellis.triton_decode import as_tile, decode_rows, load_gain_codes
from qconvert.kernels.triton_common import masked_load, stack, wait_for_prior_kernel
from qconvert.schemes.scheme import ceil_div


@triton.jit(do_not_specialize=["num_experts"])
def trellis_gemv(
    x: tl.tensor, experts: tl.tensor, parts: tl.tuple, gains: tl.tensor, x_down: tl.tensor, bias: tl.tensor,
    y: tl.tensor, rows: tl.tensor, num_experts: tl.tensor, SPEC: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply one token by 16 rows in float32, without tensor cores."""
    tile, token = tl.full((1, 1), tl.program_id(0), tl.int32), tl.program_id(1).to(tl.int64)
    wait_for_prior_kernel()
    expert, valid = expert_of(experts, token, num_experts)
    codes, x = parts.codes + expert * SPEC.strides.codes, x + token * SPEC.columns
    acc = tl.zeros((COLUMNS // 8, 16), tl.float32)
    for start in range(0, SPEC.columns, COLUMNS):
        x_tile = masked_load(x, start + tl.arange(0, COLUMNS)[None, :], SPEC.columns, SPEC.columns % COLUMNS == 0)
        gain_codes = load_gain_codes(codes, tile, start, SPEC.columns, SPEC.weights.bits, COLUMNS)
        values = decode_rows(codes, gains, gain_codes, tile, start, SPEC.columns, SPEC.weights.bits, COLUMNS)
        sums = ()
        for i in tl.static_range(16):
            sums += (tl.sum(tl.reshape(values[i] * x_tile.to(tl.float32), (COLUMNS // 8, 8)), 1),)
        acc += tl.reshape(stack(sums), acc.shape)
    out_row = tl.program_id(0) * 16 + tl.arange(0, 16)
    row = tl.minimum(out_row, rows - 1).to(tl.int64)
    result = tl.sum(acc, 0) * tl.load(parts.scale + expert * SPEC.strides.scale + row).to(tl.float32)
    if x_down is not None:
        for first in range(0, SPEC.rank, 32):
            rank = first + tl.arange(0, 32)[None, :]
            up = masked_load(parts.up + expert * SPEC.strides.up + row[:, None] * SPEC.rank, rank, SPEC.rank, False)
            result += tl.sum(up.to(tl.float32) * masked_load(x_down + token * SPEC.rank, rank, SPEC.rank, False), 1)
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)
    tl.store(y + token * rows + out_row, tl.where(valid, result, 0.0), out_row < rows)


@triton.jit
def _multiply_band(
    x: tl.tensor, codes: tl.tensor, gains: tl.tensor, first_step: tl.tensor, SPEC: tl.constexpr, COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """This program's band of 64 rows, without their scales, times the tokens that `x` [1, tokens] points to."""
    EVEN: tl.constexpr = SPEC.columns % (COLUMNS * STEPS) == 0
    LAST: tl.constexpr = (SPEC.columns - 1) // COLUMNS * COLUMNS  # the last steps may lie beyond this tile
    BITS: tl.constexpr = SPEC.weights.bits
    tile, acc = tl.program_id(0) * 4 + tl.arange(0, 4)[:, None], tl.zeros((64, x.shape[1]), tl.float32)
    following = load_gain_codes(codes, tile, first_step * COLUMNS, SPEC.columns, BITS, COLUMNS)
    for step in range(STEPS):
        first = (first_step + step) * COLUMNS
        x_tile = masked_load(x, first + tl.arange(0, COLUMNS)[:, None], SPEC.columns, EVEN)
        gain_codes = following
        following = load_gain_codes(codes, tile, tl.minimum(first + COLUMNS, LAST), SPEC.columns, BITS, COLUMNS)
        values = decode_rows(codes, gains, gain_codes, tile, tl.minimum(first, LAST), SPEC.columns, BITS, COLUMNS)
        acc = wait_for_dot(matmul_add(as_tile(values, x_tile.dtype), x_tile, acc))
    return acc


@triton.jit
def trellis_grouped_gemm(
    x: tl.tensor, order: tl.tensor, edges: tl.tensor, parts: tl.tuple, luts: tl.tuple, y: tl.tensor, rows: tl.tensor,
    SPEC: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Like `triton_kernels.grouped_gemm`."""
    STEPS: tl.constexpr = (SPEC.columns + COLUMNS - 1) // COLUMNS
    expert, row = tl.program_id(1).to(tl.int64), tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    wait_for_prior_kernel()
    codes = parts.codes + expert * SPEC.strides.codes
    first, end = tl.load(edges + expert), tl.load(edges + expert + 1)
    while first < end:
        slot = first + tl.arange(0, TOKENS)[None, :]
        token = tl.load(order + tl.minimum(slot, end - 1))
        acc = _multiply_band(x + token * SPEC.columns, codes, luts[0], 0, SPEC, COLUMNS, STEPS)
        scale = tl.load(parts.scale + expert * SPEC.strides.scale + row, row < rows).to(tl.float32)
        tl.store(y + token * rows + row, acc * scale, (row < rows) & (slot < end))
        first += TOKENS


@triton.jit(do_not_specialize=["tokens"])
def trellis_gemm(
    x: tl.tensor, parts: tl.tuple, gains: tl.tensor, x_down: tl.tensor, bias: tl.tensor, y: tl.tensor, rows: tl.tensor,
    tokens: tl.tensor, SPEC: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply tokens by one band on tensor cores. Grid axis 2 is the split-K partition."""
    out_row, out_token = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    row, token, split = tl.minimum(out_row, rows - 1).to(tl.int64), tl.minimum(out_token, tokens - 1), tl.program_id(2)
    wait_for_prior_kernel()
    acc = _multiply_band(x + token[None, :] * SPEC.columns, parts.codes, gains, split * STEPS, SPEC, COLUMNS, STEPS)
    acc *= tl.load(parts.scale + row).to(tl.float32)[:, None]
    if split == 0:
        acc = add_low_rank_and_bias(acc, parts, x_down, bias, row, token, SPEC.rank)
    y += (split * tokens + out_token[None, :]).to(tl.int64) * rows + out_row[:, None]
    tl.store(y, acc, (out_row[:, None] < rows) & (out_token[None, :] < tokens))


class TritonTrellisMatmul(TritonMatmul):
    """Replaces the three matmuls that decode the weight. `supports_fused_matmul` keeps callers from the others."""

    def _lookup_tables(self, device: torch.device) -> tuple[Tensor, ...]:
        return (trellis_tables(self._qspec.scheme.grid, device).gains,)

    @cached_property
    def _gemv(self) -> tuple[int, Launcher]:
        tile = tiles.for_trellis_gemv(self._qspec)
        launcher = self._launcher(trellis_gemv, tile.warps, tile.stages, SPEC=self._constants, COLUMNS=tile.columns)
        return ceil_div(self._rows, tile.rows), launcher

    def gemv(self, x: Tensor, tokens: int, parts: Parts, bias: Tensor | None, experts: Tensor | None) -> Tensor:
        rank, num_experts = self._qspec.rank, 1 if experts is None else len(parts.codes)
        x_in, y = torch.empty_like(x), x.new_empty((*x.shape[:-1], self._rows))
        x_down = x.new_empty((tokens, rank), dtype=torch.float32) if rank else None
        self._prepare((tokens, rank or 1, 1), x, experts, parts, x_in, None, x_down, num_experts)
        row_tiles, launch = self._gemv
        launch((row_tiles, tokens, 1), x_in, experts, parts, *self._luts, x_down, bias, y, self._rows, num_experts)
        return y

    def cached_gemv(self, x: Tensor, tokens: int, parts: Parts, bias: Tensor | None, y: Tensor) -> None:
        return None

    def fused_gemm(self, tokens: int, dtype: torch.dtype) -> Gemm | None:
        return self.gemm if tokens <= tiles.MAX_TRELLIS_GEMM_TOKENS else None

    def _grouped_gemm(self, tile: Tile) -> Launcher:
        constants = {"SPEC": self._constants, "TOKENS": tile.tokens, "COLUMNS": tile.columns}
        return self._launcher(trellis_grouped_gemm, tile.warps, tiles.for_trellis_gemm(tile.tokens).stages, **constants)

    def gemm(self, x: Tensor, tokens: int, parts: Parts, bias: Tensor | None) -> Tensor:
        rows, x_down, tile = self._rows, self._new_x_down(x, tokens), tiles.for_trellis_gemm(tokens)
        x_in, row_tiles, token_tiles = (
            self.transform(x, tokens, parts, x_down),
            ceil_div(rows, 64),
            ceil_div(tokens, tile.tokens),
        )
        steps = tiles.trellis_steps_per_split(tile, row_tiles * token_tiles, self._columns, self._gpu)
        splits = ceil_div(self._columns, steps * tile.columns)
        y = x.new_empty((*x.shape[:-1], rows))
        out = y if splits == 1 else x.new_empty((splits, tokens, rows), dtype=torch.float32)
        if (key := (tile, steps)) not in self._launchers:
            self._launchers[key] = self._launcher(
                trellis_gemm, tile.warps, tile.stages, SPEC=self._constants, TOKENS=tile.tokens, COLUMNS=tile.columns,
                STEPS=steps,
            )  # fmt: skip
        self._launchers[key](
            (row_tiles, token_tiles, splits), x_in, parts, *self._luts, x_down, bias, out, rows, tokens
        )
        if splits > 1:
            self._reduce_split_k(out, y, tokens)
        return y
