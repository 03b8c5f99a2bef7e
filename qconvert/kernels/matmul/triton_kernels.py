"""The Triton matmul kernels. `triton_ops` launches them, and `reference` defines their results.

`rows` and `columns` are the weight's output and input dimensions. ROWS, COLUMNS and TOKENS are tile sizes. `x_down` is
`x @ T @ down.T`, of shape [tokens, rank]. SPEC is a `MatmulConstants`.
"""

import triton
import triton.language as tl

from qconvert.kernels.matmul.triton_dequantize import (
    decode_tile,
    load_chunks,
    load_weight,
    pack_scale_zero,
    scales_and_zeros,
    zero_value,
)
from qconvert.kernels.matmul.triton_inputs import load_input, quantize_8bit, rotate
from qconvert.kernels.matmul.triton_steps import add_low_rank_and_bias, expert_of, matmul_add, wait_for_dot
from qconvert.kernels.triton_common import INTERPRETED, allow_next_kernel, masked_load, wait_for_prior_kernel


@triton.jit(do_not_specialize=["num_experts"])
def prepare_input(
    x: tl.tensor, experts: tl.tensor, parts: tl.tuple, out: tl.tensor, scales: tl.tensor, x_down: tl.tensor,
    num_experts: tl.tensor, SPEC: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Transform one token into `out`, quantized to 8 bits if `scales` is given. Grid axis 1 computes `x_down`."""
    wait_for_prior_kernel()
    token, rank = tl.program_id(0).to(tl.int64), tl.program_id(1)
    expert, _ = expert_of(experts, token, num_experts)
    column = tl.arange(0, COLUMNS)
    mask = column < SPEC.columns
    x_row = load_input(x + token * SPEC.columns, parts, expert, 0, SPEC, COLUMNS // 8, 8)
    if x_down is not None:
        down = tl.load(parts.down + expert * SPEC.strides.down + rank * SPEC.columns + column, mask, other=0.0)
        tl.store(x_down + token * SPEC.rank + rank, tl.sum(x_row * down.to(tl.float32)))
    if out is not None:
        if scales is not None:
            x_row, scale = quantize_8bit(x_row, out.dtype.element_ty)
            tl.store(scales + token, scale, rank == 0)
        if rank == 0:
            tl.store(out + token * SPEC.columns + column, x_row, mask)


@triton.jit(do_not_specialize=["num_experts"])
def gemv(
    x: tl.tensor, experts: tl.tensor, parts: tl.tuple, luts: tl.tuple, x_down: tl.tensor, bias: tl.tensor,
    y: tl.tensor, rows: tl.tensor, num_experts: tl.tensor,
    SPEC: tl.constexpr, ROWS: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply one token by ROWS weight rows in float32, without tensor cores. Includes the input transform."""
    token = tl.program_id(1).to(tl.int64)
    # The last tile overlaps the previous one, so that no tile needs a mask.
    row = tl.minimum(tl.program_id(0) * ROWS, rows - ROWS).to(tl.int64) + tl.arange(0, ROWS)
    wait_for_prior_kernel()
    expert, valid = expert_of(experts, token, num_experts)
    VECTOR: tl.constexpr = 16 if SPEC.weights.bits == 8 else 32
    acc = tl.zeros((ROWS, CHUNKS), tl.float32)
    for start in range(0, SPEC.columns, CHUNKS * CHUNK):
        value, scale, zero = load_chunks(parts, luts, expert, row, start, SPEC, CHUNKS, CHUNK)
        x_tile = load_input(x + token * SPEC.columns, parts, expert, start, SPEC, CHUNKS * CHUNK // VECTOR, VECTOR)
        x_tile = tl.reshape(x_tile, (1, CHUNKS, CHUNK))
        dot = tl.sum(value * x_tile, 2)
        if SPEC.weights.kind == "int" or parts.zero is not None:
            dot -= zero * tl.sum(x_tile, 2)
        acc += dot * scale
    if x_down is not None:
        for first in range(0, SPEC.rank, CHUNKS):
            rank = first + tl.arange(0, CHUNKS)[None, :]
            up = tl.load(parts.up + expert * SPEC.strides.up + row[:, None] * SPEC.rank + rank, rank < SPEC.rank, 0.0)
            acc += up.to(tl.float32) * tl.load(x_down + token * SPEC.rank + rank, rank < SPEC.rank, 0.0)
    result = tl.sum(acc, 1)
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)
    tl.store(y + token * rows + row, tl.where(valid, result, 0.0))


@triton.jit(do_not_specialize=["tokens"])
def gemm(
    x: tl.tensor, parts: tl.tuple, luts: tl.tuple, scratch: tl.tensor, x_down: tl.tensor, bias: tl.tensor,
    y: tl.tensor, rows: tl.tensor, tokens: tl.tensor,
    SPEC: tl.constexpr, UNPACK: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
    SPAN: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply transformed tokens by the weight on tensor cores. Grid axis 2 is the split-K partition.

    The weight is the left operand, which can come from registers and leaves the small dimension to the tokens. Stored
    scales are too small and scattered for Triton to prefetch, so each program first packs the ones it needs into
    `scratch`, one word per SPAN columns.
    """
    FORMAT: tl.constexpr = SPEC.weights
    BYTES: tl.constexpr = COLUMNS * FORMAT.bits // 8
    SPANS: tl.constexpr = COLUMNS // SPAN
    SPLIT_K: tl.constexpr = (SPEC.columns + COLUMNS * STEPS - 1) // (COLUMNS * STEPS)
    EVEN: tl.constexpr = SPEC.columns % (COLUMNS * STEPS) == 0
    split = tl.program_id(2)
    out_row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    out_token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    row, token = tl.minimum(out_row, rows - 1).to(tl.int64), tl.minimum(out_token, tokens - 1)

    wait_for_prior_kernel()
    scratch += row[:, None] * (SPLIT_K * STEPS * SPANS)
    for first in tl.range(0, STEPS * SPANS, 16, num_stages=1, loop_unroll_factor=min(4, (STEPS * SPANS + 15) // 16)):
        index = first + tl.arange(0, 16)[None, :]
        span = split * STEPS * SPANS + index
        scale, zero = scales_and_zeros(parts, luts, 0, row[:, None], tl.minimum(span * SPAN, SPEC.columns - 1), SPEC)
        tl.store(scratch + span, pack_scale_zero(scale, zero), index < STEPS * SPANS)
    tl.debug_barrier()

    acc = tl.zeros((ROWS, TOKENS), tl.float32)
    codes = parts.codes + row[:, None] * (SPEC.columns * FORMAT.bits // 8)
    x += token[None, :] * SPEC.columns
    for i in range(STEPS):
        step = split * STEPS + i
        byte = masked_load(codes, step * BYTES + tl.arange(0, BYTES)[None, :], SPEC.columns * FORMAT.bits // 8, EVEN)
        word = tl.load(scratch + step * SPANS + tl.arange(0, SPANS)[None, :])
        x_tile = masked_load(x, step * COLUMNS + tl.arange(0, COLUMNS)[:, None], SPEC.columns, EVEN)
        acc = wait_for_dot(matmul_add(decode_tile(byte, word, luts[0], x_tile.dtype, FORMAT, UNPACK), x_tile, acc))
    if split == 0:
        acc = add_low_rank_and_bias(acc, parts, x_down, bias, row, token, SPEC.rank)
    y += (split * tokens + out_token[None, :]).to(tl.int64) * rows + out_row[:, None]
    tl.store(y, acc, (out_row[:, None] < rows) & (out_token[None, :] < tokens))


@triton.jit
def grouped_gemm(
    x: tl.tensor, order: tl.tensor, edges: tl.tensor, parts: tl.tuple, luts: tl.tuple, y: tl.tensor, rows: tl.tensor,
    SPEC: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply transformed tokens by their experts' weights. Grid axis 1 is the expert.

    The tokens of expert e are `order[edges[e] : edges[e + 1]]`.
    """
    COLUMNS: tl.constexpr = CHUNKS * CHUNK
    expert, out_row = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(out_row, rows - 1).to(tl.int64)
    wait_for_prior_kernel()
    first, end = tl.load(edges + expert), tl.load(edges + expert + 1)
    while first < end:
        slot = first + tl.arange(0, TOKENS)
        token = tl.load(order + tl.minimum(slot, end - 1))[None, :]
        acc = tl.zeros((ROWS, TOKENS), tl.float32)
        for start in range(0, SPEC.columns, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[:, None]
            x_tile = masked_load(x + token * SPEC.columns, column, SPEC.columns, SPEC.columns % COLUMNS == 0)
            weights = load_weight(parts, luts, expert, row, start, SPEC, CHUNKS, CHUNK).to(x_tile.dtype)
            acc = wait_for_dot(matmul_add(weights, x_tile, acc))
        tl.store(y + token * rows + out_row[:, None], acc, (out_row[:, None] < rows) & (slot[None, :] < end))
        first += TOKENS


@triton.jit
def _bits_of(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return x.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def prepare_pipeline(
    x: tl.tensor, parts: tl.tuple, luts: tl.tuple, x_out: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    SPEC: tl.constexpr, PADDED: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, SPANS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the operands of `gluon_gemm.pipelined_gemm`, for an input dimension that is padded to PADDED.

    The first programs fill `scales` [PADDED / SPAN, rows rounded up to ROWS]. A word has a 16-bit scale in its low
    half, and in its high half the number to add to a decoded code. The others write `x @ T` to `x_out`
    [tokens, PADDED], with each 128 columns viewed as [4, 16, 2] and stored as [16, 4, 2].
    """
    DTYPE: tl.constexpr = x_out.dtype.element_ty
    SPAN_TILES: tl.constexpr = (PADDED // SPAN + SPANS - 1) // SPANS
    COLUMN_TILES: tl.constexpr = (PADDED + COLUMNS - 1) // COLUMNS
    wait_for_prior_kernel()
    allow_next_kernel()
    program, row_tiles = tl.program_id(0), tl.cdiv(rows, ROWS)
    if program < row_tiles * SPAN_TILES:
        row = (program // SPAN_TILES * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        span = program % SPAN_TILES * SPANS + tl.arange(0, SPANS)[None, :]
        column = tl.minimum(span * SPAN, SPEC.columns - 1)
        scale, zero = scales_and_zeros(parts, luts, 0, tl.minimum(row, rows - 1), column, SPEC)
        offset = zero_value(zero, parts, luts, SPEC)
        if SPEC.weights.kind == "int":  # integer codes are decoded into a mantissa whose last bit is worth 1
            offset += 1 << DTYPE.fp_mantissa_width
        word = _bits_of(scale, DTYPE) | (_bits_of(-offset, DTYPE) << 16)
        tl.store(scales + span.to(tl.int64) * (row_tiles * ROWS) + row, word, span < PADDED // SPAN)
    else:
        program -= row_tiles * SPAN_TILES
        token, start = (program // COLUMN_TILES).to(tl.int64), program % COLUMN_TILES * COLUMNS
        x_tile = load_input(x + token * SPEC.columns, parts, 0, start, SPEC, COLUMNS // 8, 8).to(DTYPE)
        x_tile = tl.reshape(tl.permute(tl.reshape(x_tile, (COLUMNS // 128, 4, 16, 2)), (0, 2, 1, 3)), (COLUMNS,))
        position = start + tl.arange(0, COLUMNS)
        tl.store(x_out + token * PADDED + position, x_tile, position < PADDED)


@triton.jit(do_not_specialize=["tokens"])
def reduce_split_k(
    splits: tl.tensor, y: tl.tensor, rows: tl.tensor, tokens: tl.tensor, SPLIT_K: tl.constexpr, SIZE: tl.constexpr
) -> None:
    """Sum the split-K partial results. Unlike atomic adds, this is deterministic."""
    wait_for_prior_kernel()
    size = tokens * rows
    offset = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    acc = tl.zeros((SIZE,), tl.float32)
    for split in tl.static_range(SPLIT_K):
        acc += tl.load(splits + split * size + offset, offset < size)
    tl.store(y + offset, acc, offset < size)


@triton.jit
def dequantize(
    parts: tl.tuple, luts: tl.tuple, matrix: tl.tensor, rows: tl.tensor,
    SPEC: tl.constexpr, LIMIT: tl.constexpr, ROWS: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantize to a dense matrix in one pass, with the low-rank branch and T folded in, clamped to +-LIMIT."""
    wait_for_prior_kernel()
    COLUMN_TILES: tl.constexpr = (SPEC.columns + CHUNKS * CHUNK - 1) // (CHUNKS * CHUNK)
    out_row = (tl.program_id(0) // COLUMN_TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, start = tl.minimum(out_row, rows - 1), tl.program_id(0) % COLUMN_TILES * (CHUNKS * CHUNK)
    column = start + tl.arange(0, CHUNKS * CHUNK)[None, :]
    mask = column < SPEC.columns
    if parts.column_scale is not None:
        column_scale = tl.load(parts.column_scale + column, mask).to(tl.float32)
    tile = load_weight(parts, luts, 0, row, start, SPEC, CHUNKS, CHUNK)
    if parts.up is not None:
        for first in tl.range(0, SPEC.rank, 32, num_stages=1):
            rank = first + tl.arange(0, 32)
            up = tl.load(parts.up + row[:, None] * SPEC.rank + rank[None, :], rank[None, :] < SPEC.rank, other=0.0)
            down = parts.down + rank[:, None] * SPEC.columns + column
            tile = wait_for_dot(matmul_add(up, tl.load(down, (rank[:, None] < SPEC.rank) & mask, other=0.0), tile))
    tile = rotate(tile, start, SPEC)
    if parts.column_scale is not None:
        tile *= column_scale
    limit = tl.full((), LIMIT, tl.float32)
    tile = tl.minimum(tl.maximum(tile, -limit, tl.PropagateNan.ALL), limit, tl.PropagateNan.ALL)
    tl.store(matrix + out_row[:, None] * SPEC.columns + column, tile, (out_row[:, None] < rows) & mask)


@triton.jit
def requantize(
    parts: tl.tuple, luts: tl.tuple, out: tl.tensor, scales: tl.tensor,
    SPEC: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantize one row, and quantize it again to int8 or fp8 with a single scale."""
    wait_for_prior_kernel()
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, CHUNKS * CHUNK)
    row_values = tl.reshape(
        load_weight(parts, luts, 0, row + tl.arange(0, 1), 0, SPEC, CHUNKS, CHUNK), (CHUNKS * CHUNK,)
    )
    rounded, scale = quantize_8bit(tl.where(column < SPEC.columns, row_values, 0.0), out.dtype.element_ty)
    tl.store(scales + row, scale)
    tl.store(out + row * SPEC.columns + column, rounded, column < SPEC.columns)


@triton.jit
def _signed(code: tl.tensor) -> tl.tensor:
    """Convert stored uint8 codes, which have an offset of 128, to int8."""
    if INTERPRETED:
        weight = (code ^ 128).to(tl.int8)
    else:
        weight = tl.inline_asm_elementwise("xor.b32 $0, $1, 0x80808080;", "=r,r", [code], tl.int8, True, 4)
    return weight


@triton.jit(do_not_specialize=["tokens"])
def gemm_8bit(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, parts: tl.tuple, x_down: tl.tensor,
    bias: tl.tensor, y: tl.tensor, rows: tl.tensor, tokens: tl.tensor,
    SPEC: tl.constexpr, ROWWISE: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply 8-bit activations by an 8-bit weight, and apply both scales to the accumulator."""
    GROUP: tl.constexpr = 8  # grouped ordering: concurrent programs share this many row tiles in the L2 cache
    token_tiles = tl.cdiv(tokens, TOKENS)
    group, index = tl.program_id(0) // (GROUP * token_tiles), tl.program_id(0) % (GROUP * token_tiles)
    group_rows = tl.minimum(tl.cdiv(rows, ROWS) - group * GROUP, GROUP)
    out_row = (group * GROUP + index % group_rows) * ROWS + tl.arange(0, ROWS)
    out_token = index // group_rows * TOKENS + tl.arange(0, TOKENS)
    row, token = tl.minimum(out_row, rows - 1).to(tl.int64), tl.minimum(out_token, tokens - 1).to(tl.int64)
    EVEN: tl.constexpr = SPEC.columns % COLUMNS == 0

    wait_for_prior_kernel()
    acc = tl.zeros((ROWS, TOKENS), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, SPEC.columns, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        weight = masked_load(codes + row[:, None] * SPEC.columns, column[None, :], SPEC.columns, EVEN)
        x_tile = masked_load(x + token[None, :] * SPEC.columns, column[:, None], SPEC.columns, EVEN)
        if weight.dtype == tl.uint8:
            acc = wait_for_dot(matmul_add(_signed(weight), x_tile, acc))
        else:
            acc = matmul_add(weight, x_tile, acc)
    scale = tl.load(scales + row * ROWWISE).to(tl.float32)
    result = acc.to(tl.float32) * scale[:, None] * tl.load(x_scales + token)[None, :]
    result = add_low_rank_and_bias(result, parts, x_down, bias, row, token, SPEC.rank)
    y += out_token[None, :].to(tl.int64) * rows + out_row[:, None]
    tl.store(y, result, (out_row[:, None] < rows) & (out_token[None, :] < tokens))
