"""The Triton programs that multiply. `triton_ops` launches them, and `reference` says what they compute.

A *token* is a row of the input, and a *row* one of the weight. `low` is the transformed input times the low-rank
factor `down`. FORM is a `coding.MatmulConstants`.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from qconvert.kernels.matmul.triton_decode import as_word, decode_tile, load_core, load_runs, scales_and_zeros
from qconvert.kernels.matmul.triton_inputs import eight_bits, rotated, transformed
from qconvert.kernels.triton_common import INTERPRETED


@triton.jit
def _await_turn() -> None:
    """Wait for the kernel before. From Hopper on a program is launched early, and must call this before any access."""
    if not INTERPRETED:  # noqa: SIM102 (Triton prunes one condition at a time)
        if cuda_capability_geq(9, 0):
            tl.extra.cuda.gdc_wait()


@triton.jit
def _expert_of(experts: tl.tensor, token: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The token's expert, and whether there is such a one."""
    if experts is None:
        expert, exists = 0, True
    else:
        expert = tl.load(experts + token).to(tl.int64)
        exists = (expert >= 0) & (expert < count)
        expert = tl.where(exists, expert, 0)
    return expert, exists


@triton.jit(do_not_specialize=["count"])
def prepare(
    x: tl.tensor, experts: tl.tensor, parts: tl.tuple, out: tl.tensor, scales: tl.tensor, low: tl.tensor,
    count: tl.tensor, FORM: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Transform a token, and round it if there are `scales`. With `low`, a program for each rank finds that too."""
    _await_turn()
    token, rank = tl.program_id(0).to(tl.int64), tl.program_id(1)
    expert, _ = _expert_of(experts, token, count)
    column = tl.arange(0, COLUMNS)
    inside = column < FORM.columns
    line = transformed(x + token * FORM.columns, parts, expert, 0, FORM, COLUMNS // 8, 8)
    if low is not None:
        down = tl.load(parts.down + expert * FORM.stack.down + rank * FORM.columns + column, inside, other=0.0)
        tl.store(low + token * FORM.rank + rank, tl.sum(line * down.to(tl.float32)))
    if out is not None:
        if scales is not None:
            line, scale = eight_bits(line, out.dtype.element_ty)
            tl.store(scales + token, scale, rank == 0)
        if rank == 0:
            tl.store(out + token * FORM.columns + column, line, inside)


@triton.jit(do_not_specialize=["count"])
def gemv(
    x: tl.tensor, experts: tl.tensor, parts: tl.tuple, lookups: tl.tuple, low: tl.tensor, bias: tl.tensor,
    y: tl.tensor, rows: tl.tensor, count: tl.tensor,
    FORM: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """One token times some rows, as plain float32 sums. The token is transformed here."""
    token = tl.program_id(1).to(tl.int64)
    # The last program overlaps the one before, which spares all of them a mask.
    row = tl.minimum(tl.program_id(0) * ROWS, rows - ROWS).to(tl.int64) + tl.arange(0, ROWS)
    _await_turn()
    expert, exists = _expert_of(experts, token, count)
    HELD: tl.constexpr = 128 // FORM.weights.bits
    total = tl.zeros((ROWS, RUNS), tl.float32)
    for start in range(0, FORM.columns, RUNS * RUN):
        number, scale, zero = load_runs(parts, lookups, expert, row, start, FORM, RUNS, RUN)
        line = transformed(x + token * FORM.columns, parts, expert, start, FORM, RUNS * RUN // HELD, HELD)
        line = tl.reshape(line, (1, RUNS, RUN))
        product = tl.sum(number * line, 2)
        if FORM.weights.kind == "int":
            product -= zero * tl.sum(line, 2)
        total += product * scale
    if low is not None:
        for first in range(0, FORM.rank, RUNS):
            rank = first + tl.arange(0, RUNS)[None, :]
            up = tl.load(parts.up + expert * FORM.stack.up + row[:, None] * FORM.rank + rank, rank < FORM.rank, 0.0)
            total += up.to(tl.float32) * tl.load(low + token * FORM.rank + rank, rank < FORM.rank, 0.0)
    result = tl.sum(total, 1)
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)
    tl.store(y + token * rows + row, tl.where(exists, result, 0.0))


@triton.jit
def _load_within(lines: tl.tensor, place: tl.tensor, LENGTH: tl.constexpr, ALWAYS: tl.constexpr) -> tl.tensor:
    if ALWAYS:
        tile = tl.load(lines + place)
    else:
        tile = tl.load(lines + place, place < LENGTH, other=0.0)
    return tile


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED and a.dtype == tl.bfloat16:  # the interpreter would multiply their bits
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, out_dtype=total.dtype)


@triton.jit
def _settled(total: tl.tensor) -> tl.tensor:
    """Use a product's result, so that a loop waits for it before its next turn.

    On Hopper, Triton 3.6 otherwise writes the next left operand into registers that the tensor cores still read.
    """
    if not INTERPRETED:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], total.dtype, True, 1)
    return total


@triton.jit
def _add_branches(
    total: tl.tensor, parts: tl.tuple, low: tl.tensor, bias: tl.tensor, row: tl.tensor, token: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add the low-rank branch and the bias to a [rows, tokens] tile."""
    if low is not None:
        for first in tl.range(0, RANK, 32, num_stages=1):
            rank = first + tl.arange(0, 32)
            up = _load_within(parts.up + row[:, None] * RANK, rank[None, :], RANK, RANK % 32 == 0)
            narrow = _load_within(low + token[None, :] * RANK, rank[:, None], RANK, RANK % 32 == 0)
            total = _settled(_dot(up.to(narrow.dtype), narrow, total))
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)[:, None]
    return total


@triton.jit(do_not_specialize=["tokens"])
def gemm(
    x: tl.tensor, parts: tl.tuple, lookups: tl.tuple, words: tl.tensor, low: tl.tensor, bias: tl.tensor,
    y: tl.tensor, rows: tl.tensor, tokens: tl.tensor,
    FORM: tl.constexpr, UNPACK: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
    SPAN: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """Transformed tokens times some rows on the tensor cores, over the share of the columns that axis 2 names.

    The weight is the left operand, which may come from registers and leaves the narrow side to the tokens.
    Stored scales are too small and scattered for Triton to prefetch, so a program first lays out its own in `words`.
    """
    LEVEL: tl.constexpr = FORM.weights
    BYTES: tl.constexpr = COLUMNS * LEVEL.bits // 8
    SPANS: tl.constexpr = COLUMNS // SPAN
    SHARES: tl.constexpr = (FORM.columns + COLUMNS * STEPS - 1) // (COLUMNS * STEPS)
    EVEN: tl.constexpr = FORM.columns % (COLUMNS * STEPS) == 0
    share = tl.program_id(2)
    target_row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    target_token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    row, token = tl.minimum(target_row, rows - 1).to(tl.int64), tl.minimum(target_token, tokens - 1)

    _await_turn()
    words += row[:, None] * (SHARES * STEPS * SPANS)
    for first in tl.range(0, STEPS * SPANS, 16, num_stages=1, loop_unroll_factor=min(4, (STEPS * SPANS + 15) // 16)):
        nth = first + tl.arange(0, 16)[None, :]
        span = share * STEPS * SPANS + nth
        scale, zero = scales_and_zeros(parts, lookups, 0, row[:, None], tl.minimum(span * SPAN, FORM.columns - 1), FORM)
        tl.store(words + span, as_word(scale, zero), nth < STEPS * SPANS)
    tl.debug_barrier()

    total = tl.zeros((ROWS, TOKENS), tl.float32)
    codes = parts.codes + row[:, None] * (FORM.columns * LEVEL.bits // 8)
    x += token[None, :] * FORM.columns
    for turn in range(STEPS):
        step = share * STEPS + turn
        byte = _load_within(codes, step * BYTES + tl.arange(0, BYTES)[None, :], FORM.columns * LEVEL.bits // 8, EVEN)
        word = tl.load(words + step * SPANS + tl.arange(0, SPANS)[None, :])
        line = _load_within(x, step * COLUMNS + tl.arange(0, COLUMNS)[:, None], FORM.columns, EVEN)
        total = _settled(_dot(decode_tile(byte, word, lookups[0], line.dtype, LEVEL, UNPACK), line, total))
    if share == 0:
        total = _add_branches(total, parts, low, bias, row, token, FORM.rank)
    y += (share * tokens + target_token[None, :]).to(tl.int64) * rows + target_row[:, None]
    tl.store(y, total, (target_row[:, None] < rows) & (target_token[None, :] < tokens))


@triton.jit(do_not_specialize=["tokens"])
def add_shares(
    shares: tl.tensor, y: tl.tensor, rows: tl.tensor, tokens: tl.tensor, SHARES: tl.constexpr, SIZE: tl.constexpr
) -> None:
    """Adding afterwards, and not atomically, keeps runs equal."""
    _await_turn()
    size = tokens * rows
    place = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    total = tl.zeros((SIZE,), tl.float32)
    for share in tl.static_range(SHARES):
        total += tl.load(shares + share * size + place, place < size)
    tl.store(y + place, total, place < size)


@triton.jit
def expand(
    parts: tl.tuple, lookups: tl.tuple, matrix: tl.tensor, rows: tl.tensor,
    FORM: tl.constexpr, LIMIT: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """The ordinary matrix in one pass, with the low-rank branch and T folded in, and held to LIMIT."""
    _await_turn()
    ACROSS: tl.constexpr = (FORM.columns + RUNS * RUN - 1) // (RUNS * RUN)
    target = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, start = tl.minimum(target, rows - 1), tl.program_id(0) % ACROSS * (RUNS * RUN)
    column = start + tl.arange(0, RUNS * RUN)[None, :]
    inside = column < FORM.columns
    if parts.column_scale is not None:
        column_scale = tl.load(parts.column_scale + column, inside).to(tl.float32)
    tile = load_core(parts, lookups, row, start, FORM, RUNS, RUN)
    if parts.up is not None:
        for first in tl.range(0, FORM.rank, 32, num_stages=1):
            rank = first + tl.arange(0, 32)
            up = tl.load(parts.up + row[:, None] * FORM.rank + rank[None, :], rank[None, :] < FORM.rank, other=0.0)
            down = parts.down + rank[:, None] * FORM.columns + column
            tile = _settled(_dot(up, tl.load(down, (rank[:, None] < FORM.rank) & inside, other=0.0), tile))
    tile = rotated(tile, start, FORM)
    if parts.column_scale is not None:
        tile *= column_scale
    limit = tl.full((), LIMIT, tl.float32)
    tile = tl.minimum(tl.maximum(tile, -limit, tl.PropagateNan.ALL), limit, tl.PropagateNan.ALL)
    tl.store(matrix + target[:, None] * FORM.columns + column, tile, (target[:, None] < rows) & inside)


@triton.jit
def requantize(
    parts: tl.tuple, lookups: tl.tuple, out: tl.tensor, scales: tl.tensor,
    FORM: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Decode a row, and round it again to int8 or fp8 under one scale."""
    _await_turn()
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, RUNS * RUN)
    line = tl.reshape(load_core(parts, lookups, row + tl.arange(0, 1), 0, FORM, RUNS, RUN), (RUNS * RUN,))
    rounded, scale = eight_bits(tl.where(column < FORM.columns, line, 0.0), out.dtype.element_ty)
    tl.store(scales + row, scale)
    tl.store(out + row * FORM.columns + column, rounded, column < FORM.columns)


@triton.jit
def _signed(code: tl.tensor) -> tl.tensor:
    """A file's integer codes count from -128, and the tensor cores' from 0."""
    if INTERPRETED:
        weight = (code ^ 128).to(tl.int8)
    else:
        weight = tl.inline_asm_elementwise("xor.b32 $0, $1, 0x80808080;", "=r,r", [code], tl.int8, True, 4)
    return weight


@triton.jit(do_not_specialize=["tokens"])
def gemm_8bit(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, parts: tl.tuple, low: tl.tensor,
    bias: tl.tensor, y: tl.tensor, rows: tl.tensor, tokens: tl.tensor,
    FORM: tl.constexpr, ROWWISE: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """8-bit tokens times 8-bit rows, with the scales of both applied to the sums."""
    BAND: tl.constexpr = 8  # programs that run together share so many tiles of rows, which then stay in the cache
    across = tl.cdiv(tokens, TOKENS)
    band, place = tl.program_id(0) // (BAND * across), tl.program_id(0) % (BAND * across)
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * BAND, BAND)
    target_row = (band * BAND + place % height) * ROWS + tl.arange(0, ROWS)
    target_token = place // height * TOKENS + tl.arange(0, TOKENS)
    row, token = tl.minimum(target_row, rows - 1).to(tl.int64), tl.minimum(target_token, tokens - 1).to(tl.int64)
    EVEN: tl.constexpr = FORM.columns % COLUMNS == 0

    _await_turn()
    sums = tl.zeros((ROWS, TOKENS), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, FORM.columns, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        weight = _load_within(codes + row[:, None] * FORM.columns, column[None, :], FORM.columns, EVEN)
        line = _load_within(x + token[None, :] * FORM.columns, column[:, None], FORM.columns, EVEN)
        if weight.dtype == tl.uint8:
            sums = _settled(_dot(_signed(weight), line, sums))
        else:
            sums = _dot(weight, line, sums)
    scale = tl.load(scales + row * ROWWISE).to(tl.float32)
    total = sums.to(tl.float32) * scale[:, None] * tl.load(x_scales + token)[None, :]
    total = _add_branches(total, parts, low, bias, row, token, FORM.rank)
    y += target_token[None, :].to(tl.int64) * rows + target_row[:, None]
    tl.store(y, total, (target_row[:, None] < rows) & (target_token[None, :] < tokens))
