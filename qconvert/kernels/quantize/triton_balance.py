"""The Triton programs of column balance. `triton_ops` launches them, and `reference` says what they compute."""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import clamp, load_rows, own_tile


@triton.jit(do_not_specialize=["rows"])
def row_units(
    weight: tl.tensor, factors: tl.tensor, units: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    LEAST_PEAK: tl.constexpr, LEAST_MEAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """What gives each row of `weight * factors` a mean square of 1. Its peak is found first, so no square overflows."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    peaks = tl.full((ROWS, COLUMNS), LEAST_PEAK, tl.float32)
    step = 0
    while step * COLUMNS < columns:
        column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        peaks = tl.maximum(peaks, tl.abs(load_rows(weight, row, column, rows, columns)))
        step += 1
    unit = tl.div_rn(tl.full((ROWS,), 1.0, tl.float32), tl.max(peaks, 1))
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    while step > 0:
        step -= 1
        column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        x = load_rows(weight, row, column, rows, columns) * unit[:, None]
        x *= tl.load(factors + column, column < columns, other=0.0)
        squares += x * x
    tl.store(units + row, unit / tl.sqrt_rn(tl.maximum(tl.sum(squares, 1) / columns, LEAST_MEAN)), row < rows)


@triton.jit(do_not_specialize=["rows"])
def column_energies(
    weight: tl.tensor, units: tl.tensor, factors: tl.tensor, sums: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    CAP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A row of partial sums for each band of rows. Adding them afterwards, not atomically, keeps runs equal."""
    row, tile = own_tile(columns, ROWS, COLUMNS)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    x = load_rows(weight, row, column[None, :], rows, columns) * tl.load(units + row, row < rows, other=0.0)[:, None]
    x *= tl.load(factors + column, column < columns, other=0.0)[None, :]
    band = (tl.program_id(0) // tl.cdiv(columns, COLUMNS)).to(tl.int64)
    tl.store(sums + band * columns + column, tl.sum(tl.minimum(x * x, CAP), 0), column < columns)


@triton.jit
def _evening_logs(
    factors: tl.tensor, energies: tl.tensor, column: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The logarithms of the new factors, before they are centred, and which columns have any energy."""
    energy = tl.load(energies + column, column < columns, other=0.0)
    live = energy > 0
    return tl.log(tl.load(factors + column, live, other=1.0)) - 0.5 * tl.log(tl.where(live, energy, 1.0)), live


@triton.jit(do_not_specialize=["columns"])
def even_out(
    factors: tl.tensor, energies: tl.tensor, result: tl.tensor, columns: tl.tensor,
    LIMIT: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    total, count = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.int32)
    step = 0
    while step * COLUMNS < columns:
        logs, live = _evening_logs(factors, energies, step * COLUMNS + tl.arange(0, COLUMNS), columns)
        total += logs
        count += live.to(tl.int32)
        step += 1
    centre = tl.sum(total) / tl.maximum(tl.sum(count), 1)
    while step > 0:
        step -= 1
        column = step * COLUMNS + tl.arange(0, COLUMNS)
        logs, live = _evening_logs(factors, energies, column, columns)
        factor = clamp(tl.exp(tl.where(live, logs - centre, 0.0)), 1 / LIMIT, LIMIT)
        tl.store(result + column, factor, column < columns)
