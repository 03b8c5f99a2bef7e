"""The pipelined matmul for codes of 2 to 7 bits, in Gluon, Triton's dialect with explicit layouts and shared memory.

The weight is the tensor cores' left operand, in which four threads share a row. Of each block of 128 columns, a thread
decodes 32 consecutive codes, which fill whole words at every width. The tensor cores expect other columns from that
thread, so `triton_kernels.prepare_pipeline` first reorders the input's columns to match. It also packs the scales.

SPEC is a `MatmulConstants`, DECODE a `ptx.StreamPtx` and TILE a `tiles.Tile`. Gluon has no interpreter.
"""

import math
from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from qconvert.kernels.matmul.constants import PIPELINE_BLOCK
from qconvert.kernels.triton_common import allow_next_kernel, stack, wait_for_prior_kernel

BLOCK = gl.constexpr(PIPELINE_BLOCK)
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # Triton 3.6's name


@gluon.constexpr_function
def _mma_layout(tile: Any) -> Any:
    version, shape = ([3, 0], [16, tile.tokens, 16]) if tile.wgmma else ([2, 0], [16, 8])
    return gl.NVMMADistributedLayout(version, [tile.warps, 1], shape)


@gluon.constexpr_function
def _operand_layout(tile: Any, columns: int, lane_strides: Any) -> Any:
    """The left operand's rows, with a row's four threads `lane_strides` columns apart. A stride of 0 shares columns."""
    powers = [1 << i for i in range(8)]
    registers = [[0, step] for step in powers if step < columns and step not in list(lane_strides)]
    registers += [[8, 0]] + [[step, 0] for step in powers if 16 * tile.warps <= step < tile.rows]
    lanes = [[0, step] for step in lane_strides] + [[1, 0], [2, 0], [4, 0]]
    warps = [[16 * step, 0] for step in powers if step < tile.warps]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [tile.rows, columns])


@gluon.constexpr_function
def _row_major(width: int, vector: int, warps: int) -> Any:
    """A layout in which consecutive threads hold consecutive vectors of a row."""
    lanes = min(width // vector, 32)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.constexpr_function
def _padded_bits(bits: int) -> int:
    return 1 << (bits - 1).bit_length()


@gluon.constexpr_function
def _unit(bits: int) -> int:
    """The number of words in the widest vector to which every thread's codes are aligned."""
    return math.gcd(bits, 4)


@gluon.jit
def _indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    row, column = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return row[:, None], column[None, :]


@gluon.jit
def _unstack(tile: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """Split [rows, 4, n] into n tensors [rows, 4], each with one element for each of a row's threads."""
    COUNT: gl.constexpr = tile.shape[2]
    if COUNT == 1:
        items = (gl.convert_layout(gl.reshape(tile, (TILE.rows, 4)), _operand_layout(TILE, 4, (1, 2)), True),)
    else:
        first, second = gl.split(gl.permute(gl.reshape(tile, (TILE.rows, 4, 2, COUNT // 2)), (0, 1, 3, 2)))
        items = _unstack(first, TILE) + _unstack(second, TILE)
    return items


@gluon.jit
def _read_codes(buffer: gl.shared_memory_descriptor, BITS: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """The BITS words that hold each thread's 32 codes.

    Layouts have strides that are powers of two. So a row's threads read every fourth unit, and then exchange them.
    """
    UNIT: gl.constexpr = _unit(BITS)
    UNITS: gl.constexpr = BITS // UNIT
    WORDS: gl.constexpr = _padded_bits(BITS)
    tile = buffer.load(_operand_layout(TILE, 4 * WORDS, (UNIT, 2 * UNIT)))
    tile = gl.permute(gl.reshape(tile, (TILE.rows, WORDS // UNIT, 4, UNIT)), (0, 2, 1, 3))
    held = _unstack(gl.reshape(tile, (TILE.rows, 4, WORDS)), TILE)
    if UNITS == 1:
        words = held
    else:
        _, lane = _indices(TILE.rows, 4, _operand_layout(TILE, 4, (1, 2)))
        SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;"  # within each group of four lanes
        words = ()
        for j in gl.static_range(UNITS):
            for i in gl.static_range(UNIT):
                sent = held[j // 4 * UNIT + i]
                for unit in gl.static_range(j + UNITS, 4 * UNITS, UNITS):  # what the other three threads need
                    sent = gl.where(lane == unit % 4, held[unit // 4 * UNIT + i], sent)
                words += (gl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [sent, lane * UNITS + j], gl.int32, True, 1),)
    return words


@gluon.jit
def _read_scales(buffer: gl.shared_memory_descriptor, TILE: gl.constexpr) -> gl.tuple:
    """The scale words of each thread's first and last 16 codes, from a buffer [spans, rows]."""
    SPANS: gl.constexpr = buffer.shape[0]
    if SPANS == 8:
        tile = buffer.permute((1, 0)).load(_operand_layout(TILE, 8, (2, 4)))
        words = _unstack(gl.reshape(tile, (TILE.rows, 4, 2)), TILE)
    else:
        lanes = gl.reshape(
            gl.full((TILE.rows, 4), 0, gl.int32, _operand_layout(TILE, 4, (1, 2))), (TILE.rows, SPANS, 4 // SPANS)
        )
        word = buffer.permute((1, 0)).load(gl.SliceLayout(2, lanes.type.layout))[:, :, None] + lanes
        words = _unstack(gl.reshape(word, (TILE.rows, 4, 1)), TILE)
        words += words
    return words


@gluon.jit
def _load_table(
    table: gl.tensor, DTYPE: gl.constexpr, SIZE: gl.constexpr, DECODE: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    row, column = _indices(TILE.rows, 4, _operand_layout(TILE, 4, (1, 2)))
    lane = row % 8 * 4 + column
    ENTRIES: gl.constexpr = 64 * DECODE.table_registers
    registers = ()
    for first in gl.static_range(0, ENTRIES, 64):
        low = gl.load(table + (first + lane) % SIZE).to(DTYPE).to(gl.uint16, bitcast=True)
        high = gl.load(table + (first + 32 + lane) % SIZE).to(DTYPE).to(gl.uint16, bitcast=True)
        registers += (low.to(gl.int32) | (high.to(gl.int32) << 16),)
    return registers


@gluon.jit
def _decode(
    scale: gl.tensor, words: gl.tuple, HALF: gl.constexpr, DTYPE: gl.constexpr, DECODE: gl.constexpr, TILE: gl.constexpr
) -> gl.tensor:
    """Half a block of weights [rows, 64], as the left operand."""
    operands = (scale,) + words  # noqa: RUF005 (Triton has no starred expressions)
    values = gl.inline_asm_elementwise(DECODE.halves[HALF], DECODE.constraints, operands, _sixteen(DTYPE), True, 1)
    tile = gl.permute(gl.reshape(stack(values), (TILE.rows, 4, 8, 2)), (0, 2, 1, 3))
    return gl.convert_layout(gl.reshape(tile, (TILE.rows, 64)), gl.DotOperandLayout(0, _mma_layout(TILE), 2), True)


@gluon.constexpr_function
def _sixteen(dtype: Any) -> Any:
    return (dtype,) * 16


@gluon.jit
def _multiply(
    weights: gl.tensor, x_buffer: gl.shared_memory_descriptor, acc: gl.tensor, TILE: gl.constexpr
) -> gl.tensor:
    """Add `weights @ x_buffer.T` to `acc`. With `wgmma`, this only starts the matmul."""
    if TILE.wgmma:
        acc = hopper.warpgroup_mma(weights, x_buffer.permute((1, 0)), acc, is_async=True)
    else:
        acc = mma_v2(weights, x_buffer.permute((1, 0)).load(gl.DotOperandLayout(1, _mma_layout(TILE), 2)), acc)
    return acc


@gluon.jit
def _wait(acc: gl.tensor, PENDING: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    """Wait until at most PENDING matmuls are running."""
    if TILE.wgmma:
        acc = hopper.warpgroup_mma_wait(PENDING, deps=[acc])
    return acc


@gluon.jit
def _copy_codes(
    buffers: gl.shared_memory_descriptor, codes: gl.tensor, word: gl.tensor, first: gl.tensor, step: gl.tensor,
    SPEC: gl.constexpr, TILE: gl.constexpr, PADDED: gl.constexpr,
) -> None:  # fmt: skip
    """Start copying the codes of a step. `codes` points to each row's `word`s, and `first` is the first block."""
    BLOCKS: gl.constexpr = TILE.columns // BLOCK
    WORDS: gl.constexpr = 4 * SPEC.weights.bits
    for i in gl.static_range(BLOCKS):
        start = (first + step * BLOCKS + i) * WORDS
        mask = word < WORDS
        if SPEC.columns != PADDED:
            mask &= start + word < SPEC.columns * SPEC.weights.bits // 32
        _async_load(buffers.index(step % TILE.stages * BLOCKS + i), codes + start, mask)


@gluon.jit
def _copy_scales(
    buffers: gl.shared_memory_descriptor, scales: gl.tensor, stride: gl.tensor, step: gl.tensor, TILE: gl.constexpr
) -> None:
    BLOCKS: gl.constexpr = TILE.columns // BLOCK
    for i in gl.static_range(BLOCKS):
        _async_load(buffers.index(step % TILE.stages * BLOCKS + i), scales + (step * BLOCKS + i) * stride)


@gluon.jit
def _copy_input(buffers: gl.shared_memory_descriptor, x: gl.tensor, step: gl.tensor, TILE: gl.constexpr) -> None:
    HALVES: gl.constexpr = TILE.columns // 64
    for i in gl.static_range(HALVES):
        _async_load(buffers.index(step % TILE.stages * HALVES + i), x + (step * HALVES + i) * 64)


@gluon.jit
def _add_low_rank(
    acc: gl.tensor, up: gl.tensor, x_down: gl.tensor, first_row: gl.tensor, first_token: gl.tensor, rows: gl.tensor,
    tokens: gl.tensor, SPEC: gl.constexpr, TILE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    DTYPE: gl.constexpr = x_down.dtype.element_ty
    RANK: gl.constexpr = SPEC.rank
    row, up_rank = _indices(TILE.rows, 32, gl.DotOperandLayout(0, _mma_layout(TILE), 2))
    token, rank = _indices(TILE.tokens, 32, _row_major(32, 8, TILE.warps))
    up += gl.minimum(first_row + row, rows - 1).to(gl.int64) * RANK + up_rank
    x_down += gl.minimum(first_token + token, tokens - 1) * RANK + rank
    buffer = gl.allocate_shared_memory(DTYPE, [TILE.tokens, 32], gl.NVMMASharedLayout(64, 16))
    for first in range(0, RANK, 32):
        weights = gl.load(up + first, first + up_rank < RANK, 0.0).to(DTYPE)
        buffer.store(gl.load(x_down + first, first + rank < RANK, 0.0))
        if TILE.wgmma:
            hopper.fence_async_shared()
        tl.debug_barrier()
        acc = _wait(_multiply(weights, buffer, acc, TILE), 0, TILE)
        tl.debug_barrier()
    return acc


@gluon.jit(do_not_specialize=["tokens"])
def pipelined_gemm(
    x: gl.tensor, scales: gl.tensor, parts: gl.tuple, table: gl.tensor, x_down: gl.tensor, bias: gl.tensor,
    y: gl.tensor, rows: gl.tensor, scale_rows: gl.tensor, tokens: gl.tensor,
    SPEC: gl.constexpr, DECODE: gl.constexpr, TILE: gl.constexpr, PADDED: gl.constexpr, SPAN: gl.constexpr,
    STEPS: gl.constexpr,
) -> None:  # fmt: skip
    """Multiply the output of `prepare_pipeline` by the weight. Grid axis 1 is the split-K partition.

    That kernel must come directly before this one. It lets this one start only when all earlier kernels have ended,
    so the weight can be read before waiting for it.
    """
    DTYPE: gl.constexpr = x.dtype.element_ty
    BITS: gl.constexpr = SPEC.weights.bits
    WORDS: gl.constexpr = _padded_bits(BITS)
    BLOCKS: gl.constexpr = TILE.columns // BLOCK
    SLOTS: gl.constexpr = TILE.stages * BLOCKS
    SPANS: gl.constexpr = BLOCK // SPAN
    AHEAD: gl.constexpr = TILE.stages - 1
    token_tiles, split = gl.cdiv(tokens, TILE.tokens), gl.program_id(1)
    first_row, first_token = gl.program_id(0) // token_tiles * TILE.rows, gl.program_id(0) % token_tiles * TILE.tokens
    first_block = split * STEPS * BLOCKS

    SWIZZLE: gl.constexpr = gl.SwizzledSharedLayout(4 * _unit(BITS), 8 // WORDS, WORDS // _unit(BITS), [1, 0])
    x_buffers = gl.allocate_shared_memory(DTYPE, [2 * SLOTS, TILE.tokens, 64], gl.NVMMASharedLayout(128, 16))
    code_buffers = gl.allocate_shared_memory(gl.int32, [SLOTS, TILE.rows, 4 * WORDS], SWIZZLE)
    scale_buffers = gl.allocate_shared_memory(
        gl.int32, [SLOTS, SPANS, TILE.rows], gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    )

    row, word = _indices(TILE.rows, 4 * WORDS, _row_major(4 * WORDS, 4, TILE.warps))
    codes = parts.codes.to(gl.pointer_type(gl.int32))
    codes += gl.minimum(first_row + row, rows - 1).to(gl.int64) * (SPEC.columns * BITS // 32) + word
    for step in range(min(AHEAD, STEPS)):
        _copy_codes(code_buffers, codes, word, first_block, step, SPEC, TILE, PADDED)
    registers = _load_table(table, DTYPE, 1 << BITS, DECODE, TILE)

    token, column = _indices(TILE.tokens, 64, _row_major(64, 8, TILE.warps))
    x += first_token.to(gl.int64) * PADDED + first_block * BLOCK
    x += token * PADDED + column
    span, scale_row = _indices(SPANS, TILE.rows, _row_major(TILE.rows, 4, TILE.warps))
    scales += (first_block * SPANS + span).to(gl.int64) * scale_rows + first_row + scale_row
    scale_stride = scale_rows.to(gl.int64) * SPANS
    wait_for_prior_kernel()
    for step in range(AHEAD):
        if step < STEPS:
            _copy_input(x_buffers, x, step, TILE)
            _copy_scales(scale_buffers, scales, scale_stride, step, TILE)
        async_copy.commit_group()

    acc = gl.full((TILE.rows, TILE.tokens), 0, gl.float32, _mma_layout(TILE))
    for step in range(STEPS):
        async_copy.wait_group(AHEAD - 1)
        tl.debug_barrier()
        for i in gl.static_range(BLOCKS):
            slot = step % TILE.stages * BLOCKS + i
            words = registers + _read_codes(code_buffers.index(slot), BITS, TILE)
            scale_words = _read_scales(scale_buffers.index(slot), TILE)
            for half in gl.static_range(2):  # one half is decoded while the tensor cores multiply the other
                weights = _decode(scale_words[half], words, half, DTYPE, DECODE, TILE)
                acc = _wait(_multiply(weights, x_buffers.index(2 * slot + half), acc, TILE), 1, TILE)
        if step + AHEAD < STEPS:
            tl.debug_barrier()  # every warp has finished the previous step, so its buffers are free
            _copy_input(x_buffers, x, step + AHEAD, TILE)
            _copy_codes(code_buffers, codes, word, first_block, step + AHEAD, SPEC, TILE, PADDED)
            _copy_scales(scale_buffers, scales, scale_stride, step + AHEAD, TILE)
        async_copy.commit_group()
    allow_next_kernel()
    acc = _wait(acc, 0, TILE)
    tl.debug_barrier()
    x_buffers._keep_alive()

    if split == 0:
        if x_down is not None:
            acc = _add_low_rank(acc, parts.up, x_down, first_row, first_token, rows, tokens, SPEC, TILE)
        if bias is not None:
            bias_row, _ = _indices(TILE.rows, TILE.tokens, _mma_layout(TILE))
            acc += gl.load(bias + gl.minimum(first_row + bias_row, rows - 1)).to(gl.float32)
    OUT: gl.constexpr = _row_major(TILE.rows, 128 // y.dtype.element_ty.primitive_bitwidth, TILE.warps)
    result = gl.convert_layout(gl.permute(acc.to(y.dtype.element_ty), (1, 0)), OUT)
    out_token, out_row = _indices(TILE.tokens, TILE.rows, OUT)
    out_token, out_row = first_token + out_token, first_row + out_row
    gl.store(
        y + (split * tokens + out_token).to(gl.int64) * rows + out_row, result, (out_token < tokens) & (out_row < rows)
    )
