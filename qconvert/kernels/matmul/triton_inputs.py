"""Triton functions that transform a layer's input and quantize it to 8 bits. SPEC is a `MatmulConstants`."""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import ROUND_MAGIC, SMALLEST_SCALE


@triton.jit
def _load(x: tl.tensor, first: tl.tensor, CHUNK: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    """Load CHUNK values from each offset in `first`. Loads of 16 bytes keep each chunk within one thread."""
    if CHUNK * x.dtype.element_ty.primitive_bitwidth <= 128:
        column = first[:, None] + tl.arange(0, CHUNK)[None, :]
        chunks = tl.load(x + column, column < END, other=0.0).to(tl.float32)
    else:
        halves = tl.join(_load(x, first, CHUNK // 2, END), _load(x, first + CHUNK // 2, CHUNK // 2, END))
        chunks = tl.reshape(tl.permute(halves, (0, 2, 1)), (first.shape[0], CHUNK))
    return chunks


@triton.jit
def rotate(tile: tl.tensor, start: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The Hadamard rotation of a float32 tile whose last axis holds whole Hadamard blocks from column `start` on."""
    STAGES: tl.constexpr = SPEC.hadamard_stages
    EVEN: tl.constexpr = SPEC.columns % (1 << STAGES) == 0
    for stage in tl.static_range(STAGES):
        pairs = tl.reshape(tile, (tile.numel >> (stage + 1), 2, 1 << stage))
        # The butterfly (a, b) -> (a + b, a - b), with a - b computed as (a + b) - 2b.
        twice = (2 * tl.arange(0, 2)).to(tl.float32)[None, :, None]
        mixed = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - twice * pairs, tile.shape)
        if EVEN:
            tile = mixed
        else:  # the last columns are rotated in smaller blocks
            paired = start + tl.arange(0, tile.shape[-1]) < SPEC.columns >> (stage + 1) << (stage + 1)
            tile = tl.where(paired, mixed * 0.5**0.5, tile)
    if EVEN and STAGES > 0:
        tile *= 0.5 ** (SPEC.hadamard_stages / 2)
    return tile


@triton.jit
def load_input(
    x: tl.tensor, parts: tl.tuple, expert: tl.tensor, start: tl.tensor,
    SPEC: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`x @ T` in float32, for CHUNKS * CHUNK columns of one token. Out-of-bounds columns are zero."""
    first = start + tl.arange(0, CHUNKS) * CHUNK
    x = _load(x, first, CHUNK, SPEC.columns)
    if parts.column_scale is not None:
        x *= _load(parts.column_scale + expert * SPEC.strides.column_scale, first, CHUNK, SPEC.columns)
    return rotate(tl.reshape(x, (CHUNKS * CHUNK,)), start, SPEC)


@triton.jit
def quantize_8bit(x: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Quantize a float32 vector to int8 or fp8 with absmax scaling. Returns the codes and the scale."""
    MAX: tl.constexpr = 127.0 if DTYPE.is_int() else 448.0
    absmax = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)  # propagates NaN
    scale = tl.maximum(absmax * (1 / MAX), tl.full((), SMALLEST_SCALE, tl.float32), tl.PropagateNan.ALL)
    x *= tl.div_rn(1.0, scale)
    if DTYPE.is_int():
        x = (x + ROUND_MAGIC).to(tl.int32, bitcast=True)
    return x.to(DTYPE), scale
