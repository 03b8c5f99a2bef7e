"""Triton functions for a layer's input: its transform, and its rounding to 8 bits. FORM is a
`coding.MatmulConstants`."""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import ROUNDER, SMALLEST_SCALE


@triton.jit
def _load_runs(line: tl.tensor, first: tl.tensor, RUN: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    """RUN numbers from each `first` on, in loads of 16 bytes, which leave a whole run with one thread."""
    if RUN * line.dtype.element_ty.primitive_bitwidth <= 128:
        column = first[:, None] + tl.arange(0, RUN)[None, :]
        runs = tl.load(line + column, column < END, other=0.0).to(tl.float32)
    else:
        halves = tl.join(_load_runs(line, first, RUN // 2, END), _load_runs(line, first + RUN // 2, RUN // 2, END))
        runs = tl.reshape(tl.permute(halves, (0, 2, 1)), (first.shape[0], RUN))
    return runs


@triton.jit
def rotated(tile: tl.tensor, start: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The Hadamard rotation of a float32 tile, whose last axis holds whole runs from the column `start` on."""
    STAGES: tl.constexpr = FORM.stages
    EVEN: tl.constexpr = FORM.columns % (1 << STAGES) == 0
    for stage in tl.static_range(STAGES):
        pairs = tl.reshape(tile, (tile.numel >> (stage + 1), 2, 1 << stage))
        # The sum for the first of a pair; for the second, the sum less twice itself.
        twice = (2 * tl.arange(0, 2)).to(tl.float32)[None, :, None]
        mixed = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - twice * pairs, tile.shape)
        if EVEN:
            tile = mixed
        else:  # the last columns are rotated in shorter runs
            paired = start + tl.arange(0, tile.shape[-1]) < FORM.columns >> (stage + 1) << (stage + 1)
            tile = tl.where(paired, mixed * 0.5**0.5, tile)
    if EVEN and STAGES > 0:
        tile *= 0.5 ** (FORM.stages / 2)
    return tile


@triton.jit
def transformed(
    x: tl.tensor, parts: tl.tuple, expert: tl.tensor, start: tl.tensor,
    FORM: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`x @ T` in float32, for RUNS * RUN columns of one token, and zero past its end."""
    first = start + tl.arange(0, RUNS) * RUN
    x = _load_runs(x, first, RUN, FORM.columns)
    if parts.column_scale is not None:
        x *= _load_runs(parts.column_scale + expert * FORM.stack.column_scale, first, RUN, FORM.columns)
    return rotated(tl.reshape(x, (RUNS * RUN,)), start, FORM)


@triton.jit
def eight_bits(line: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A float32 line as int8 or fp8, and its scale."""
    TOP: tl.constexpr = 127.0 if KIND.is_int() else 448.0
    peak = tl.max(line.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)  # this way a NaN wins
    scale = tl.maximum(peak * (1 / TOP), tl.full((), SMALLEST_SCALE, tl.float32), tl.PropagateNan.ALL)
    line *= tl.div_rn(1.0, scale)
    if KIND.is_int():
        line = (line + ROUNDER).to(tl.int32, bitcast=True)
    return line.to(KIND), scale
