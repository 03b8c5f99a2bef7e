"""The Triton quantization kernels. `triton_ops` launches them, and `reference` defines their results.

A grid is described by constants: BITS, LOWEST (an integer grid's minimum), TOP (the maximum) and SHIFT (0 for an
integer grid, otherwise `GridTables.shift`). HEIGHT and WIDTH are the quantization block's shape. A tile is [ROWS,
SPANS, SPAN], where a span is consecutive columns that share one scale.
"""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import (
    LARGEST_SCALE,
    ROUND_MAGIC,
    ROUND_MAGIC_BITS,
    SMALLEST_SCALE,
    clamp,
    inverse,
    load_rows,
    look_up,
    tile_position,
)


@triton.jit
def _nearest(
    x: tl.tensor, buckets: tl.tensor, BITS: tl.constexpr, LOWEST: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    if SHIFT == 0:
        rounded = clamp(x, LOWEST, LOWEST + (1 << BITS) - 1) + ROUND_MAGIC
        code = rounded.to(tl.int32, bitcast=True) - (ROUND_MAGIC_BITS + LOWEST)
    else:
        raw = x.to(tl.uint32, bitcast=True)
        entry = look_up(buckets, raw >> SHIFT).to(tl.uint32, bitcast=True)
        chosen = tl.where((raw << (32 - SHIFT)) > entry, entry >> BITS, entry)
        code = chosen.to(tl.int32, bitcast=True) & ((1 << BITS) - 1)
    return code


@triton.jit
def _value(code: tl.tensor, values: tl.tensor, LOWEST: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    if SHIFT == 0:
        value = (code | ROUND_MAGIC_BITS).to(tl.float32, bitcast=True) - (ROUND_MAGIC - LOWEST)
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
    """The flat index of a block's scale. A HEIGHT or WIDTH of -1 covers the whole dimension."""
    if HEIGHT == -1:
        block_row = row * 0
    else:
        block_row = row // HEIGHT
    if WIDTH == -1:
        index = block_row + column * 0
    else:
        index = block_row * tl.cdiv(columns, WIDTH) + column // WIDTH
    return index


@triton.jit
def _byte_offsets(start: tl.tensor, LENGTH: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Byte offsets, with a hint that gives each thread the bytes of 8 codes, matching one 16-byte load of weights."""
    return tl.max_contiguous(start + tl.arange(0, LENGTH), BITS)[None, :]


@triton.jit
def _store_packed(
    packed: tl.tensor, code: tl.tensor, row: tl.tensor, tile: tl.tensor, rows: tl.tensor, width: tl.tensor,
    BITS: tl.constexpr,
) -> None:  # fmt: skip
    """Pack and store a [rows, columns] tile of codes in rows of `width` bytes. Out-of-bounds codes must be 0."""
    ROWS: tl.constexpr = code.shape[0]
    COLUMNS: tl.constexpr = code.shape[1]
    start = tile * (COLUMNS * BITS // 8)
    if 8 % BITS == 0:
        COUNT: tl.constexpr = 8 // BITS
        if COUNT > 1:
            code = tl.sum(tl.reshape(code, (ROWS, COLUMNS // COUNT, COUNT)) << (tl.arange(0, COUNT) * BITS), 2)
        byte = _byte_offsets(start, COLUMNS // COUNT, BITS)
        tl.store(packed + row[:, None] * width + byte, code.to(tl.uint8), (row[:, None] < rows) & (byte < width))
    else:
        index = tl.arange(0, 8)[None, None, :]
        word = tl.sum(tl.reshape(code, (ROWS, COLUMNS // 8, 8)).to(tl.int64) << (index * BITS), 2)
        byte = start + tl.arange(0, COLUMNS // 8)[None, :, None] * BITS + index
        mask = (row[:, None, None] < rows) & (byte < width) & (index < BITS)
        tl.store(packed + row[:, None, None] * width + byte, (word[:, :, None] >> (index * 8)).to(tl.uint8), mask)


@triton.jit
def _load_packed(
    packed: tl.tensor, row: tl.tensor, tile: tl.tensor, rows: tl.tensor, width: tl.tensor,
    BITS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load and unpack a [rows, COLUMNS] tile of codes."""
    pointer = packed + row[:, None] * width
    mask = row[:, None] < rows
    start = tile * (COLUMNS * BITS // 8)
    if 8 % BITS == 0:
        byte = _byte_offsets(start, COLUMNS * BITS // 8, BITS)
        code = tl.load(pointer + byte, mask & (byte < width), other=0).to(tl.int32)
        if BITS <= 4:
            code = tl.interleave(code & 15, code >> 4)
        if BITS == 2:
            code = tl.interleave(code & 3, code >> 2)
    else:
        bit = tl.arange(0, COLUMNS)[None, :] * BITS
        byte = start + bit // 8
        low = tl.load(pointer + byte, mask & (byte < width), other=0).to(tl.int32)
        high = tl.load(pointer + byte + 1, mask & (byte + 1 < width), other=0).to(tl.int32)
        code = ((low | (high << 8)) >> (bit % 8)) & ((1 << BITS) - 1)
    return code


@triton.jit(do_not_specialize=["rows"])
def pack(
    codes: tl.tensor, packed: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor,
    BITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, tile = tile_position(columns, ROWS, COLUMNS)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    code = tl.load(codes + row[:, None] * columns + column, (row[:, None] < rows) & (column < columns), other=0)
    _store_packed(packed, code.to(tl.int32), row, tile, rows, width, BITS)


@triton.jit(do_not_specialize=["rows"])
def unpack(
    packed: tl.tensor, codes: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor,
    BITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, tile = tile_position(columns, ROWS, COLUMNS)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    code = _load_packed(packed, row, tile, rows, width, BITS, COLUMNS)
    tl.store(codes + row[:, None] * columns + column, code.to(tl.uint8), (row[:, None] < rows) & (column < columns))


@triton.jit(do_not_specialize=["rows", "seed"])
def quantize(
    weight: tl.tensor, packed: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    buckets: tl.tensor, values: tl.tensor, neighbours: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, width: tl.tensor, seed: tl.tensor,
    BITS: tl.constexpr, LOWEST: tl.constexpr, SHIFT: tl.constexpr, TOP: tl.constexpr, MANTISSA: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, FIND_SCALE: tl.constexpr, RAGGED: tl.constexpr,
    ROWS: tl.constexpr, SPANS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Round and pack. With FIND_SCALE, each span is a whole block, and its scale is computed and stored here too."""
    row, tile = tile_position(columns, ROWS, SPANS * SPAN)
    row_3d = row[:, None, None]
    first = (tile * SPANS + tl.arange(0, SPANS)[None, :, None]) * SPAN
    column = first + tl.arange(0, SPAN)[None, None, :]
    mask = (row_3d < rows) & (column < columns)
    x = tl.load(weight + row_3d * columns + column, mask, other=0.0, eviction_policy="evict_first").to(tl.float32)

    block = _block_index(row_3d, first, columns, HEIGHT, WIDTH)
    valid = (row_3d < rows) & (first < columns)
    if FIND_SCALE:
        if zeros is not None:
            low = tl.minimum(tl.min(x, 2, keep_dims=True), 0.0)
            extent = tl.maximum(tl.max(x, 2, keep_dims=True), 0.0) * 0.5 - low * 0.5
            scale = tl.div_rn(extent, tl.full(extent.shape, TOP / 2, tl.float32))
        else:
            extent = tl.max(tl.abs(x), 2, keep_dims=True)
            scale = extent if TOP == 1 else tl.div_rn(extent, tl.full(extent.shape, TOP, tl.float32))
        if MANTISSA == 0 and zeros is None:  # OCP MX scales: TOP is a power of two, and the scale rounds down
            scale = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        else:
            scale = _storable(scale, MANTISSA)
        tl.store(scales + block, scale, valid)
    else:
        scale = look_up(scales, tl.where(valid, block, 0))
    factor = inverse(scale)
    x *= factor
    if zeros is not None:
        if FIND_SCALE:
            zero = _nearest(tl.abs(low) * factor, buckets, BITS, LOWEST, SHIFT)
            tl.store(zeros + block, zero.to(tl.uint8), valid)
        else:
            zero = tl.load(zeros + block, valid, other=0).to(tl.int32)
        x += _value(zero, values, LOWEST, SHIFT)

    code = _nearest(x, buckets, BITS, LOWEST, SHIFT)
    if neighbours is not None:
        near = _value(code, values, LOWEST, SHIFT)
        other = look_up(neighbours, code * 2 + (x > near).to(tl.int32))
        noise = _mix(_mix((row_3d ^ seed).to(tl.uint32)) ^ _mix((column + 1).to(tl.uint32)))
        threshold = (noise >> 8).to(tl.float32) * (1.0 / 16777216) * tl.abs(_value(other, values, LOWEST, SHIFT) - near)
        code = tl.where(threshold < tl.abs(x - near), other, code)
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
    row, tile = tile_position(columns, ROWS, SPANS * SPAN)
    row_3d = row[:, None, None]
    first = (tile * SPANS + tl.arange(0, SPANS)[None, :, None]) * SPAN
    column = first + tl.arange(0, SPAN)[None, None, :]
    block = _block_index(row_3d, first, columns, HEIGHT, WIDTH)
    valid = (row_3d < rows) & (first < columns)
    scale = look_up(scales, tl.where(valid, block, 0))

    code = _load_packed(packed, row, tile, rows, width, BITS, SPANS * SPAN)
    x = _value(tl.reshape(code, (ROWS, SPANS, SPAN)), values, LOWEST, SHIFT)
    if zeros is not None:
        x -= _value(tl.load(zeros + block, valid, other=0).to(tl.int32), values, LOWEST, SHIFT)
    limit = tl.full((), LIMIT, tl.float32)
    x = tl.minimum(tl.maximum(x * scale, -limit, tl.PropagateNan.ALL), limit, tl.PropagateNan.ALL)
    tl.store(matrix + row_3d * columns + column, x.to(matrix.dtype.element_ty), (row_3d < rows) & (column < columns))


@triton.jit
def _chunks(
    size: tl.tensor, SPLIT: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's chunk indices, with each chunk's block and start offset. With SPLIT, a block has many chunks."""
    chunk = tl.program_id(0).to(tl.int64) * CHUNKS + tl.arange(0, CHUNKS)
    splits = tl.cdiv(size, CHUNK) if SPLIT else 1
    return chunk, chunk // splits, (chunk % splits)[:, None] * CHUNK


@triton.jit(do_not_specialize=["count"])
def ranges(
    blocks: tl.tensor, lows: tl.tensor, highs: tl.tensor, count: tl.tensor, size: tl.tensor,
    SPLIT: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    chunk, block, start = _chunks(size, SPLIT, CHUNKS, CHUNK)
    x = load_rows(blocks, block, start + tl.arange(0, CHUNK)[None, :], count, size)
    tl.store(lows + chunk, tl.minimum(tl.min(x, 1), 0.0), block < count)
    tl.store(highs + chunk, tl.maximum(tl.max(x, 1), 0.0), block < count)


@triton.jit
def _candidate_zero(
    middle: tl.tensor, candidate: tl.tensor, buckets: tl.tensor,
    BITS: tl.constexpr, SHIFT: tl.constexpr, TOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return _nearest(TOP / 2 - tl.div_rn(middle, tl.load(candidate)) + tl.load(candidate + 1), buckets, BITS, 0, SHIFT)


@triton.jit(do_not_specialize=["count", "stride"])
def score_scales(
    blocks: tl.tensor, base_scales: tl.tensor, middles: tl.tensor, candidates: tl.tensor, sums: tl.tensor,
    buckets: tl.tensor, values: tl.tensor, approx: tl.tensor, importance: tl.tensor,
    count: tl.tensor, size: tl.tensor, stride: tl.tensor,
    BITS: tl.constexpr, LOWEST: tl.constexpr, SHIFT: tl.constexpr, TOP: tl.constexpr, APPROX_SHIFT: tl.constexpr,
    EMPHASIS: tl.constexpr, CANDIDATES: tl.constexpr, SPLIT: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize x to q with each candidate, and store the weighted sums of x * q and q * q, which give its error.

    A chunk is read as several vector loads, so that one thread holds all of it and needs no cross-thread reduction.
    """
    chunk, block, start = _chunks(size, SPLIT, CHUNKS, CHUNK)
    inv_scale = inverse(look_up(base_scales, tl.minimum(block, count - 1)))
    if middles is not None:
        middle = look_up(middles, tl.minimum(block, count - 1)) * inv_scale
    vectors = ()
    importances = ()
    for v in tl.static_range(CHUNK // VECTOR):
        index = start + v * VECTOR + tl.arange(0, VECTOR)[None, :]
        vectors = vectors + (load_rows(blocks, block, index, count, size) * inv_scale[:, None],)  # type: ignore[assignment]  # noqa: RUF005
        if importance is not None:
            importances = importances + (load_rows(importance, block, index, count, size),)  # type: ignore[assignment]  # noqa: RUF005

    out = sums + chunk
    for i in range(CANDIDATES):
        factor = tl.div_rn(1.0, tl.load(candidates + 2 * i))
        if middles is not None:
            zero = _candidate_zero(middle, candidates + 2 * i, buckets, BITS, SHIFT, TOP)
            offset = _value(zero, values, 0, SHIFT)[:, None]
        sum_xq = tl.zeros((CHUNKS, VECTOR), tl.float32)
        sum_qq = tl.zeros((CHUNKS, VECTOR), tl.float32)
        for v in tl.static_range(CHUNK // VECTOR):
            q = vectors[v] * factor
            if middles is not None:
                q += offset
            if SHIFT == 0:
                q = (clamp(q, LOWEST, TOP) + ROUND_MAGIC) - ROUND_MAGIC
            else:
                q = look_up(approx, q.to(tl.uint32, bitcast=True) >> APPROX_SHIFT)
            if middles is not None:
                q -= offset
            weighted = (vectors[v] * vectors[v] * EMPHASIS + 1.0) * q
            if importance is not None:
                weighted *= importances[v]
            sum_xq += weighted * vectors[v]
            sum_qq += weighted * q
        tl.store(out, tl.sum(sum_xq, 1), block < count)
        out += stride
        tl.store(out, tl.sum(sum_qq, 1), block < count)
        out += stride


@triton.jit(do_not_specialize=["count"])
def choose_scales(
    sums: tl.tensor, base_scales: tl.tensor, middles: tl.tensor, outers: tl.tensor, candidates: tl.tensor,
    scales: tl.tensor, zeros: tl.tensor, buckets: tl.tensor, outer_buckets: tl.tensor, outer_values: tl.tensor,
    count: tl.tensor,
    BITS: tl.constexpr, SHIFT: tl.constexpr, TOP: tl.constexpr, MANTISSA: tl.constexpr,
    OUTER_BITS: tl.constexpr, OUTER_LOWEST: tl.constexpr, OUTER_SHIFT: tl.constexpr,
    CANDIDATES: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Refit each candidate's scale by least squares, round it to its storage format, and keep the best."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    valid = block < count
    base_scale = tl.load(base_scales + block, valid, other=0.0)
    inv_scale = inverse(base_scale)
    if outers is not None:
        outer = tl.load(outers + block, valid, other=0.0)
        inv_outer = inverse(outer)
    best_loss = tl.full((BLOCKS,), float("inf"), tl.float32)
    scale = tl.zeros((BLOCKS,), tl.float32)
    best = tl.zeros((BLOCKS,), tl.int32)
    source = sums + block
    for i in range(CANDIDATES):
        sum_xq = tl.load(source, valid, other=0.0)
        source += count
        sum_qq = tl.load(source, valid, other=0.0)
        source += count
        fitted = _storable(tl.div_rn(sum_xq, tl.maximum(sum_qq, SMALLEST_SCALE)) * base_scale, MANTISSA)
        if outers is not None:
            code = _nearest(fitted * inv_outer, outer_buckets, OUTER_BITS, OUTER_LOWEST, OUTER_SHIFT)
            fitted = _value(code, outer_values, OUTER_LOWEST, OUTER_SHIFT) * outer
        ratio = fitted * inv_scale
        loss = ratio * (ratio * sum_qq - 2 * sum_xq)
        scale = tl.where(loss < best_loss, fitted, scale)
        best = tl.where(loss < best_loss, i, best)
        best_loss = tl.minimum(loss, best_loss)
    tl.store(scales + block, scale, valid)
    if middles is not None:
        middle = tl.load(middles + block, valid, other=0.0) * inv_scale
        tl.store(
            zeros + block, _candidate_zero(middle, candidates + 2 * best, buckets, BITS, SHIFT, TOP).to(tl.uint8), valid
        )


@triton.jit(do_not_specialize=["columns", "rows"])
def gptq_block(
    original: tl.tensor, current: tl.tensor, upper: tl.tensor, scales: tl.tensor, offsets: tl.tensor, codes: tl.tensor,
    errors: tl.tensor, buckets: tl.tensor, values: tl.tensor, columns: tl.tensor, rows: tl.tensor,
    BITS: tl.constexpr, LOWEST: tl.constexpr, SHIFT: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Weight rows are independent, so each warp takes a few rows through all the columns without synchronizing."""
    tiles = (rows + ROWS - 1) // ROWS
    expert = tl.program_id(0) // tiles
    out_row = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[None, :]
    row, column = expert * columns * rows + tl.minimum(out_row, rows - 1), tl.arange(0, COLUMNS)[:, None]
    clamped = tl.minimum(column, columns - 1)
    tile = look_up(current, clamped * rows + row)
    j = 0
    while j < columns:
        index = j * rows + row
        scale, offset = look_up(scales, index), 0.0
        if offsets is not None:
            offset = look_up(offsets, index)
        target, coefficients = look_up(original, index), look_up(upper, (expert * columns + j) * columns + clamped)
        x = tl.sum(tl.where(column == j, tile, 0.0), 0, keep_dims=True)
        code = _nearest(x * inverse(scale) + offset, buckets, BITS, LOWEST, SHIFT)
        error = target - (_value(code, values, LOWEST, SHIFT) - offset) * scale
        tile += coefficients * error
        tl.store(codes + index, code.to(tl.uint8), out_row < rows)
        tl.store(errors + index, error, out_row < rows)
        j += 1


@triton.jit
def row_error_stats(
    source: tl.tensor, decoded: tl.tensor, sums: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    source_sq = tl.zeros((COLUMNS,), tl.float64)
    decoded_sq = tl.zeros((COLUMNS,), tl.float64)
    error_sq = tl.zeros((COLUMNS,), tl.float64)
    max_error = tl.zeros((COLUMNS,), tl.float64)
    step = 0
    while step * COLUMNS < columns:
        column = step * COLUMNS + tl.arange(0, COLUMNS)
        a = tl.load(source + row * columns + column, column < columns, other=0.0).to(tl.float32).to(tl.float64)
        b = tl.load(decoded + row * columns + column, column < columns, other=0.0).to(tl.float32).to(tl.float64)
        source_sq += a * a
        decoded_sq += b * b
        error_sq += (a - b) * (a - b)
        max_error = tl.maximum(max_error, tl.abs(a - b))
        step += 1
    tl.store(sums + row * 4, tl.sum(source_sq))
    tl.store(sums + row * 4 + 1, tl.sum(decoded_sq))
    tl.store(sums + row * 4 + 2, tl.sum(error_sq))
    tl.store(sums + row * 4 + 3, tl.max(max_error))
