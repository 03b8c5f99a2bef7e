"""The Triton trellis kernels. `triton_ops` launches them, and `reference` explains the search."""

import triton
import triton.language as tl

from qconvert.kernels.trellis import constants
from qconvert.kernels.trellis.triton_decode import MAX_VALUE, RUN, WINDOWS, decode_rows, load_gain_codes, value_plus
from qconvert.kernels.triton_common import INTERPRETED, ROUND_MAGIC, ROUND_MAGIC_BITS, clamp

ERROR_UNIT = tl.constexpr(constants.ERROR_UNIT)
MAX_COST = tl.constexpr(constants.MAX_COST)


@triton.jit
def _search(table: tl.tensor, steps: tl.tensor, FIRST: tl.constexpr, costs: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Fill `choices` from the run's element FIRST on. The final and the returned costs are [high bits, low bits].

    `table` has the axes [branch, a state's low bits, its other bits], which keeps a state's branches in one thread.
    `steps` holds each element's weight and its weighted target.
    """
    BRANCHES: tl.constexpr = table.shape[0]
    REST: tl.constexpr = table.shape[2]
    branch = tl.arange(0, BRANCHES)[:, None]
    for i in range(RUN):
        step = RUN - 1 - i
        weight, target = tl.load(steps + (FIRST + step) % RUN), tl.load(steps + RUN + (FIRST + step) % RUN)
        error = table * weight - target
        best = tl.min(error * error + (costs | branch)[:, None, :], 0)
        position = (step * BRANCHES + branch) * REST + tl.arange(0, REST)[None, :]
        if INTERPRETED:
            tl.store(choices + position, best.to(tl.uint8))
        else:  # `tl.store` would convert the tile to a layout of its own
            STORE: tl.constexpr = "st.global.u8 [$1], $2; mov.b32 $0, 0;"
            tl.inline_asm_elementwise(STORE, "=r,l,r", [choices + position, best], tl.int32, False, 1)
        costs = tl.reshape(tl.trans(tl.minimum(best, MAX_COST) & -16), (BRANCHES, REST))
    tl.debug_barrier()
    return costs


@triton.jit
def _follow(
    choices: tl.tensor, state: tl.tensor, STEPS: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The windows [RUN] of the best path's first STEPS steps from `state`, and the state that they reach."""
    STATES: tl.constexpr = WINDOWS >> BITS
    windows = tl.zeros((RUN,), tl.int32)
    for step in range(STEPS):
        choice = tl.load(choices + step * STATES + (state & ((1 << BITS) - 1)) * (STATES >> BITS) + (state >> BITS))
        window = (choice.to(tl.int32) & 15) * STATES + state
        windows, state = tl.where(tl.arange(0, RUN) == step, window, windows), window >> BITS
    tl.debug_barrier()
    return windows, state


@triton.jit(do_not_specialize=["items", "bands", "columns"])
def viterbi(
    original: tl.tensor, current: tl.tensor, upper: tl.tensor, error_weights: tl.tensor, codes: tl.tensor,
    errors: tl.tensor, gains: tl.tensor, thresholds: tl.tensor, steps: tl.tensor, choices: tl.tensor,
    items: tl.tensor, bands: tl.tensor, columns: tl.tensor, BITS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is one band of one of several problems [columns, rows]. With `upper`, each has its own weights.

    A program takes items until none is left, and has its own part of the scratch buffers `steps` and `choices`.
    """
    BRANCHES: tl.constexpr = 1 << BITS
    STATES: tl.constexpr = WINDOWS >> BITS
    REST: tl.constexpr = STATES >> BITS
    branch, rest, row = tl.arange(0, BRANCHES), tl.arange(0, REST), tl.arange(0, RUN)
    table = value_plus(branch[:, None, None] * STATES + branch[None, :, None] + rest[None, None, :] * BRANCHES, 0)
    states = branch[:, None] * REST + rest[None, :]
    item, rows = tl.program_id(0).to(tl.int64), bands * RUN
    steps += item * 2 * RUN
    choices += item * RUN * STATES
    while item < items:
        problem = item // bands
        base = problem * columns * rows + item % bands * RUN + row
        weights = tl.load(error_weights + (item % bands if upper is None else item) * RUN + row)
        column = 0
        while column < columns:
            values = tl.load(current + base + column * rows)
            if upper is not None:
                first = 0
                while first < column:
                    earlier = first + tl.arange(0, 32)[:, None]
                    factors = tl.load(upper + (problem * columns + earlier) * columns + column, earlier < column, 0.0)
                    values += tl.sum(
                        tl.load(errors + base[None, :] + earlier * rows, earlier < column, 0.0) * factors, 0
                    )
                    first += 32
            values = tl.where(weights > 0, values, 0.0)
            used = tl.maximum(tl.sum((weights > 0).to(tl.float32)), 1.0)
            moment = tl.div_rn(tl.sum((values * values) * (values * values)), used)
            gain_code = tl.sum((moment > tl.load(thresholds + tl.arange(0, 16))).to(tl.int32))
            gain = tl.load(gains + gain_code)
            rounded = clamp(tl.div_rn(values, gain), -MAX_VALUE, MAX_VALUE) + ROUND_MAGIC
            tl.store(steps + row, weights * ERROR_UNIT)
            tl.store(steps + RUN + row, weights * ERROR_UNIT * (rounded.to(tl.int32, bitcast=True) - ROUND_MAGIC_BITS))
            tl.debug_barrier()

            costs = _search(table, steps, RUN // 2, tl.zeros_like(states), choices)
            _, state = _follow(choices, tl.min(tl.where(costs == tl.min(costs), states, STATES)), RUN // 2, BITS)
            _search(table, steps, 0, tl.where(states == state, 0, MAX_COST), choices)
            windows, _ = _follow(choices, state, RUN, BITS)
            tl.store(codes + base + column * rows, windows & (BRANCHES - 1) | gain_code << 4)
            if upper is not None:
                error = tl.load(original + base + column * rows) - value_plus(windows, 0).to(tl.float32) * gain
                tl.store(errors + base + column * rows, tl.where(weights > 0, error, 0.0))
                tl.debug_barrier()
            column += 1
        item += tl.num_programs(0)


@triton.jit(do_not_specialize=["rows"])
def trellis_dequantize(
    codes: tl.tensor, gains: tl.tensor, scale: tl.tensor, matrix: tl.tensor, rows: tl.tensor,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, LIMIT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantize 16 rows and WIDTH columns, clamped to +-LIMIT."""
    COLUMN_TILES: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    tile, start = tl.program_id(0) // COLUMN_TILES, tl.program_id(0) % COLUMN_TILES * WIDTH
    tile = tl.full((1, 1), tile, tl.int32)
    gain_codes = load_gain_codes(codes, tile, start, COLUMNS, BITS, WIDTH)
    values = decode_rows(codes, gains, gain_codes, tile, start, COLUMNS, BITS, WIDTH)
    column, limit = start + tl.arange(0, WIDTH)[None, :], tl.full((), LIMIT, tl.float32)
    for i in tl.static_range(16):
        row = tile.to(tl.int64) * 16 + i
        value = values[i] * tl.load(scale + row, row < rows)
        value = tl.minimum(tl.maximum(value, -limit, tl.PropagateNan.ALL), limit, tl.PropagateNan.ALL)
        tl.store(matrix + row * COLUMNS + column, value, (row < rows) & (column < COLUMNS))
