"""The Triton programs that round, decode and measure. `triton_ops` launches them, and `reference` is their twin.

A grid arrives as constants: BITS, LOWEST (an integer grid's first number), TOP, and SHIFT, which is 0 for
an integer grid and otherwise says how `tables.Tables` cut floats into cells. A tile of a matrix is
[ROWS, SPANS, SPAN], where the SPAN neighbours in a row share one scale.
"""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import (
    LARGEST_SCALE,
    ROUNDER,
    ROUNDER_BITS,
    SMALLEST_SCALE,
    clamp,
    inverse,
    load_rows,
    look_up,
    own_tile,
)


@triton.jit
def _nearest(
    x: tl.tensor, cells: tl.tensor, BITS: tl.constexpr, LOWEST: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    if SHIFT == 0:
        rounded = clamp(x, LOWEST, LOWEST + (1 << BITS) - 1) + ROUNDER
        code = rounded.to(tl.int32, bitcast=True) - (ROUNDER_BITS + LOWEST)
    else:
        raw = x.to(tl.uint32, bitcast=True)
        entry = look_up(cells, raw >> SHIFT).to(tl.uint32, bitcast=True)
        chosen = tl.where((raw << (32 - SHIFT)) > entry, entry >> BITS, entry)
        code = chosen.to(tl.int32, bitcast=True) & ((1 << BITS) - 1)
    return code


@triton.jit
def _value(code: tl.tensor, values: tl.tensor, LOWEST: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    if SHIFT == 0:
        value = (code | ROUNDER_BITS).to(tl.float32, bitcast=True) - (ROUNDER - LOWEST)
    else:
        value = look_up(values, code.to(tl.uint32, bitcast=True))
    return value


@triton.jit
def _storable(scale: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    if MANTISSA == 10:
        scale = clamp(scale, -65504.0, 65504.0).to(tl.float16).to(tl.float32)
    elif MANTISSA < 23:
        raw = clamp(scale, -LARGEST_SCALE, LARGEST_SCALE).to(tl.int32, bitcast=True)
        scale = ((raw + (1 << (22 - MANTISSA))) & -(1 << (23 - MANTISSA))).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x45D9F3B
    x = (x ^ (x >> 16)) * 0x45D9F3B
    return x ^ (x >> 16)


@triton.jit
def _block_index(
    row: tl.tensor, column: tl.tensor, columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Where a block's scale is. A side of -1 spans the matrix."""
    if HEIGHT == -1:
        down = row * 0
    else:
        down = row // HEIGHT
    if WIDTH == -1:
        index = down + column * 0
    else:
        index = down * tl.cdiv(columns, WIDTH) + column // WIDTH
    return index


@triton.jit
def _byte_run(start: tl.tensor, LENGTH: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Byte offsets, with a hint that gives a thread the bytes of 8 codes: those of one 16-byte run of weights."""
    return tl.max_contiguous(start + tl.arange(0, LENGTH), BITS)[None, :]


@triton.jit
def _store_packed(
    packed: tl.tensor, code: tl.tensor, row: tl.tensor, tile: tl.tensor, rows: tl.tensor, width: tl.tensor,
    BITS: tl.constexpr,
) -> None:  # fmt: skip
    """Store a [rows, columns] tile of codes in rows of `width` bytes. Codes past the edge must be 0."""
    ROWS: tl.constexpr = code.shape[0]
    COLUMNS: tl.constexpr = code.shape[1]
    start = tile * (COLUMNS * BITS // 8)
    if 8 % BITS == 0:
        COUNT: tl.constexpr = 8 // BITS
        if COUNT > 1:
            code = tl.sum(tl.reshape(code, (ROWS, COLUMNS // COUNT, COUNT)) << (tl.arange(0, COUNT) * BITS), 2)
        byte = _byte_run(start, COLUMNS // COUNT, BITS)
        tl.store(packed + row[:, None] * width + byte, code.to(tl.uint8), (row[:, None] < rows) & (byte < width))
    else:
        place = tl.arange(0, 8)[None, None, :]
        word = tl.sum(tl.reshape(code, (ROWS, COLUMNS // 8, 8)).to(tl.int64) << (place * BITS), 2)
        byte = start + tl.arange(0, COLUMNS // 8)[None, :, None] * BITS + place
        inside = (row[:, None, None] < rows) & (byte < width) & (place < BITS)
        tl.store(packed + row[:, None, None] * width + byte, (word[:, :, None] >> (place * 8)).to(tl.uint8), inside)


@triton.jit
def _load_packed(
    packed: tl.tensor, row: tl.tensor, tile: tl.tensor, rows: tl.tensor, width: tl.tensor,
    BITS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A [rows, COLUMNS] tile of codes."""
    line = packed + row[:, None] * width
    inside = row[:, None] < rows
    start = tile * (COLUMNS * BITS // 8)
    if 8 % BITS == 0:
        byte = _byte_run(start, COLUMNS * BITS // 8, BITS)
        code = tl.load(line + byte, inside & (byte < width), other=0).to(tl.int32)
        if BITS <= 4:
            code = tl.interleave(code & 15, code >> 4)
        if BITS == 2:
            code = tl.interleave(code & 3, code >> 2)
    else:
        bit = tl.arange(0, COLUMNS)[None, :] * BITS
        byte = start + bit // 8
        low = tl.load(line + byte, inside & (byte < width), other=0).to(tl.int32)
        high = tl.load(line + byte + 1, inside & (byte + 1 < width), other=0).to(tl.int32)
        code = ((low | (high << 8)) >> (bit % 8)) & ((1 << BITS) - 1)
    return code


@triton.jit(do_not_specialize=["rows"])
def pack(
    codes: tl.tensor, packed: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor,
    BITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, tile = own_tile(columns, ROWS, COLUMNS)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    code = tl.load(codes + row[:, None] * columns + column, (row[:, None] < rows) & (column < columns), other=0)
    _store_packed(packed, code.to(tl.int32), row, tile, rows, width, BITS)


@triton.jit(do_not_specialize=["rows"])
def unpack(
    packed: tl.tensor, codes: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor,
    BITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, tile = own_tile(columns, ROWS, COLUMNS)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    code = _load_packed(packed, row, tile, rows, width, BITS, COLUMNS)
    tl.store(codes + row[:, None] * columns + column, code.to(tl.uint8), (row[:, None] < rows) & (column < columns))


@triton.jit(do_not_specialize=["rows", "seed"])
def quantize(
    weight: tl.tensor, packed: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    cells: tl.tensor, values: tl.tensor, neighbours: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, width: tl.tensor, seed: tl.tensor,
    BITS: tl.constexpr, LOWEST: tl.constexpr, SHIFT: tl.constexpr, TOP: tl.constexpr, MANTISSA: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, FIT: tl.constexpr, RAGGED: tl.constexpr,
    ROWS: tl.constexpr, SPANS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Round and pack. With FIT each span is a whole block, whose scale is found here and stored."""
    row, tile = own_tile(columns, ROWS, SPANS * SPAN)
    line = row[:, None, None]
    first = (tile * SPANS + tl.arange(0, SPANS)[None, :, None]) * SPAN
    column = first + tl.arange(0, SPAN)[None, None, :]
    inside = (line < rows) & (column < columns)
    x = tl.load(weight + line * columns + column, inside, other=0.0, eviction_policy="evict_first").to(tl.float32)

    block = _block_index(line, first, columns, HEIGHT, WIDTH)
    exists = (line < rows) & (first < columns)
    if FIT:
        if zeros is not None:
            low = tl.minimum(tl.min(x, 2, keep_dims=True), 0.0)
            reach = tl.maximum(tl.max(x, 2, keep_dims=True), 0.0) * 0.5 - low * 0.5
            scale = tl.div_rn(reach, tl.full(reach.shape, TOP / 2, tl.float32))
        else:
            reach = tl.max(tl.abs(x), 2, keep_dims=True)
            scale = reach if TOP == 1 else tl.div_rn(reach, tl.full(reach.shape, TOP, tl.float32))
        if MANTISSA == 0 and zeros is None:  # the MX rule: TOP is a power of two, and the scale rounds down
            scale = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        else:
            scale = _storable(scale, MANTISSA)
        tl.store(scales + block, scale, exists)
    else:
        scale = look_up(scales, tl.where(exists, block, 0))
    factor = inverse(scale)
    x *= factor
    if zeros is not None:
        if FIT:
            zero = _nearest(tl.abs(low) * factor, cells, BITS, LOWEST, SHIFT)
            tl.store(zeros + block, zero.to(tl.uint8), exists)
        else:
            zero = tl.load(zeros + block, exists, other=0).to(tl.int32)
        x += _value(zero, values, LOWEST, SHIFT)

    code = _nearest(x, cells, BITS, LOWEST, SHIFT)
    if neighbours is not None:
        near = _value(code, values, LOWEST, SHIFT)
        other = look_up(neighbours, code * 2 + (x > near).to(tl.int32))
        noise = _mix(_mix((line ^ seed).to(tl.uint32)) ^ _mix((column + 1).to(tl.uint32)))
        chance = (noise >> 8).to(tl.float32) * (1.0 / 16777216) * tl.abs(_value(other, values, LOWEST, SHIFT) - near)
        code = tl.where(chance < tl.abs(x - near), other, code)
    if RAGGED:
        code = tl.where(column < columns, code, 0)
    _store_packed(packed, tl.reshape(code, (ROWS, SPANS * SPAN)), row, tile, rows, width, BITS)


@triton.jit(do_not_specialize=["rows"])
def dequantize(
    packed: tl.tensor, scales: tl.tensor, zeros: tl.tensor, values: tl.tensor, matrix: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, width: tl.tensor,
    BITS: tl.constexpr, LOWEST: tl.constexpr, SHIFT: tl.constexpr, LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, SPANS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, tile = own_tile(columns, ROWS, SPANS * SPAN)
    line = row[:, None, None]
    first = (tile * SPANS + tl.arange(0, SPANS)[None, :, None]) * SPAN
    column = first + tl.arange(0, SPAN)[None, None, :]
    block = _block_index(line, first, columns, HEIGHT, WIDTH)
    exists = (line < rows) & (first < columns)
    scale = look_up(scales, tl.where(exists, block, 0))

    code = _load_packed(packed, row, tile, rows, width, BITS, SPANS * SPAN)
    x = _value(tl.reshape(code, (ROWS, SPANS, SPAN)), values, LOWEST, SHIFT)
    if zeros is not None:
        x -= _value(tl.load(zeros + block, exists, other=0).to(tl.int32), values, LOWEST, SHIFT)
    limit = tl.full((), LIMIT, tl.float32)
    x = tl.minimum(tl.maximum(x * scale, -limit, tl.PropagateNan.ALL), limit, tl.PropagateNan.ALL)
    tl.store(matrix + line * columns + column, x.to(matrix.dtype.element_ty), (line < rows) & (column < columns))


@triton.jit
def _pieces(
    size: tl.tensor, SPLIT: tl.constexpr, PIECES: tl.constexpr, PIECE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's pieces, the block of each, and where in it each starts. With SPLIT a block has several."""
    piece = tl.program_id(0).to(tl.int64) * PIECES + tl.arange(0, PIECES)
    parts = tl.cdiv(size, PIECE) if SPLIT else 1
    return piece, piece // parts, (piece % parts)[:, None] * PIECE


@triton.jit(do_not_specialize=["count"])
def ranges(
    blocks: tl.tensor, lows: tl.tensor, highs: tl.tensor, count: tl.tensor, size: tl.tensor,
    SPLIT: tl.constexpr, PIECES: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    piece, block, start = _pieces(size, SPLIT, PIECES, PIECE)
    x = load_rows(blocks, block, start + tl.arange(0, PIECE)[None, :], count, size)
    tl.store(lows + piece, tl.minimum(tl.min(x, 1), 0.0), block < count)
    tl.store(highs + piece, tl.maximum(tl.max(x, 1), 0.0), block < count)


@triton.jit
def _trial_zero(
    middle: tl.tensor, candidate: tl.tensor, cells: tl.tensor,
    BITS: tl.constexpr, SHIFT: tl.constexpr, TOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return _nearest(TOP / 2 - tl.div_rn(middle, tl.load(candidate)) + tl.load(candidate + 1), cells, BITS, 0, SHIFT)


@triton.jit(do_not_specialize=["count", "stride"])
def try_scales(
    blocks: tl.tensor, plains: tl.tensor, middles: tl.tensor, candidates: tl.tensor, sums: tl.tensor,
    cells: tl.tensor, values: tl.tensor, rough: tl.tensor, count: tl.tensor, size: tl.tensor, stride: tl.tensor,
    BITS: tl.constexpr, LOWEST: tl.constexpr, SHIFT: tl.constexpr, TOP: tl.constexpr, ROUGH_SHIFT: tl.constexpr,
    EMPHASIS: tl.constexpr, TRIALS: tl.constexpr, SPLIT: tl.constexpr, PIECES: tl.constexpr, PIECE: tl.constexpr,
    RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Round under each candidate, and store the weighted sums of x * q and q * q, from which its error follows.

    A piece is read as several runs of one vector load each. One thread then holds all of it, and sums it
    without exchanging anything with its neighbours.
    """
    piece, block, start = _pieces(size, SPLIT, PIECES, PIECE)
    unit = inverse(look_up(plains, tl.minimum(block, count - 1)))
    if middles is not None:
        middle = look_up(middles, tl.minimum(block, count - 1)) * unit
    runs = ()
    for run in tl.static_range(PIECE // RUN):
        place = start + run * RUN + tl.arange(0, RUN)[None, :]
        runs = runs + (load_rows(blocks, block, place, count, size) * unit[:, None],)  # type: ignore[assignment]  # noqa: RUF005

    out = sums + piece
    for trial in range(TRIALS):
        factor = tl.div_rn(1.0, tl.load(candidates + 2 * trial))
        if middles is not None:
            zero = _trial_zero(middle, candidates + 2 * trial, cells, BITS, SHIFT, TOP)
            offset = _value(zero, values, 0, SHIFT)[:, None]
        cross = tl.zeros((PIECES, RUN), tl.float32)
        power = tl.zeros((PIECES, RUN), tl.float32)
        for run in tl.static_range(PIECE // RUN):
            q = runs[run] * factor
            if middles is not None:
                q += offset
            if SHIFT == 0:
                q = (clamp(q, LOWEST, TOP) + ROUNDER) - ROUNDER
            else:
                q = look_up(rough, q.to(tl.uint32, bitcast=True) >> ROUGH_SHIFT)
            if middles is not None:
                q -= offset
            weighted = (runs[run] * runs[run] * EMPHASIS + 1.0) * q
            cross += weighted * runs[run]
            power += weighted * q
        tl.store(out, tl.sum(cross, 1), block < count)
        out += stride
        tl.store(out, tl.sum(power, 1), block < count)
        out += stride


@triton.jit(do_not_specialize=["count"])
def choose_scales(
    sums: tl.tensor, plains: tl.tensor, middles: tl.tensor, outers: tl.tensor, candidates: tl.tensor,
    scales: tl.tensor, zeros: tl.tensor, cells: tl.tensor, outer_cells: tl.tensor, outer_values: tl.tensor,
    count: tl.tensor,
    BITS: tl.constexpr, SHIFT: tl.constexpr, TOP: tl.constexpr, MANTISSA: tl.constexpr,
    OUTER_BITS: tl.constexpr, OUTER_LOWEST: tl.constexpr, OUTER_SHIFT: tl.constexpr,
    TRIALS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Refit each trial's scale by least squares, round it as it will be stored, and keep the best."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    exists = block < count
    plain = tl.load(plains + block, exists, other=0.0)
    unit = inverse(plain)
    if outers is not None:
        outer = tl.load(outers + block, exists, other=0.0)
        outer_unit = inverse(outer)
    least = tl.full((BLOCKS,), float("inf"), tl.float32)
    scale = tl.zeros((BLOCKS,), tl.float32)
    best = tl.zeros((BLOCKS,), tl.int32)
    source = sums + block
    for trial in range(TRIALS):
        cross = tl.load(source, exists, other=0.0)
        source += count
        power = tl.load(source, exists, other=0.0)
        source += count
        fitted = _storable(tl.div_rn(cross, tl.maximum(power, SMALLEST_SCALE)) * plain, MANTISSA)
        if outers is not None:
            code = _nearest(fitted * outer_unit, outer_cells, OUTER_BITS, OUTER_LOWEST, OUTER_SHIFT)
            fitted = _value(code, outer_values, OUTER_LOWEST, OUTER_SHIFT) * outer
        ratio = fitted * unit
        loss = ratio * (ratio * power - 2 * cross)
        scale = tl.where(loss < least, fitted, scale)
        best = tl.where(loss < least, trial, best)
        least = tl.minimum(loss, least)
    tl.store(scales + block, scale, exists)
    if middles is not None:
        middle = tl.load(middles + block, exists, other=0.0) * unit
        tl.store(
            zeros + block, _trial_zero(middle, candidates + 2 * best, cells, BITS, SHIFT, TOP).to(tl.uint8), exists
        )


@triton.jit(do_not_specialize=["lines", "rows"])
def gptq_block(
    wanted: tl.tensor, running: tl.tensor, upper: tl.tensor, scales: tl.tensor, offsets: tl.tensor, codes: tl.tensor,
    losses: tl.tensor, cells: tl.tensor, values: tl.tensor, lines: tl.tensor, rows: tl.tensor,
    BITS: tl.constexpr, LOWEST: tl.constexpr, SHIFT: tl.constexpr, LINES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Rows are independent, so one warp takes a few through all the lines, and waits for no other."""
    target = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    row, line = tl.minimum(target, rows - 1), tl.arange(0, LINES)[:, None]
    kept = tl.minimum(line, lines - 1)
    tile = look_up(running, kept * rows + row)
    j = 0
    while j < lines:
        place = j * rows + row
        scale, offset = look_up(scales, place), 0.0
        if offsets is not None:
            offset = look_up(offsets, place)
        goal, weights = look_up(wanted, place), look_up(upper, j * lines + kept)
        x = tl.sum(tl.where(line == j, tile, 0.0), 0, keep_dims=True)
        code = _nearest(x * inverse(scale) + offset, cells, BITS, LOWEST, SHIFT)
        lost = goal - (_value(code, values, LOWEST, SHIFT) - offset) * scale
        tile += weights * lost
        tl.store(codes + place, code.to(tl.uint8), target < rows)
        tl.store(losses + place, lost, target < rows)
        j += 1


@triton.jit
def compare(source: tl.tensor, decoded: tl.tensor, sums: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    before = tl.zeros((COLUMNS,), tl.float64)
    after = tl.zeros((COLUMNS,), tl.float64)
    lost = tl.zeros((COLUMNS,), tl.float64)
    largest = tl.zeros((COLUMNS,), tl.float64)
    step = 0
    while step * COLUMNS < columns:
        column = step * COLUMNS + tl.arange(0, COLUMNS)
        a = tl.load(source + row * columns + column, column < columns, other=0.0).to(tl.float32).to(tl.float64)
        b = tl.load(decoded + row * columns + column, column < columns, other=0.0).to(tl.float32).to(tl.float64)
        before += a * a
        after += b * b
        lost += (a - b) * (a - b)
        largest = tl.maximum(largest, tl.abs(a - b))
        step += 1
    tl.store(sums + row * 4, tl.sum(before))
    tl.store(sums + row * 4 + 1, tl.sum(after))
    tl.store(sums + row * 4 + 2, tl.sum(lost))
    tl.store(sums + row * 4 + 3, tl.max(largest))
