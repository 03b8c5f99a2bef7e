"""The Triton kernels for column balancing. `triton_ops` launches them, and `reference` defines their results."""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import clamp, load_rows, tile_position


@triton.jit(do_not_specialize=["rows"])
def row_normalizers(
    weight: tl.tensor, factors: tl.tensor, row_scale: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    MIN_ABSMAX: tl.constexpr, MIN_MEAN_SQ: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The multiplier that gives each row of `weight * factors` a mean square of 1, computed without overflow."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    absmax = tl.full((ROWS, COLUMNS), MIN_ABSMAX, tl.float32)
    step = 0
    while step * COLUMNS < columns:
        column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        absmax = tl.maximum(absmax, tl.abs(load_rows(weight, row, column, rows, columns)))
        step += 1
    inv_max = tl.div_rn(tl.full((ROWS,), 1.0, tl.float32), tl.max(absmax, 1))
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    while step > 0:
        step -= 1
        column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        x = load_rows(weight, row, column, rows, columns) * inv_max[:, None]
        x *= tl.load(factors + column, column < columns, other=0.0)
        squares += x * x
    tl.store(row_scale + row, inv_max / tl.sqrt_rn(tl.maximum(tl.sum(squares, 1) / columns, MIN_MEAN_SQ)), row < rows)


@triton.jit(do_not_specialize=["rows"])
def column_energies(
    weight: tl.tensor, row_scale: tl.tensor, factors: tl.tensor, sums: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    CAP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one row of partial sums per tile of rows. Unlike atomic adds, summing them afterwards is deterministic."""
    row, tile = tile_position(columns, ROWS, COLUMNS)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    x = (
        load_rows(weight, row, column[None, :], rows, columns)
        * tl.load(row_scale + row, row < rows, other=0.0)[:, None]
    )
    x *= tl.load(factors + column, column < columns, other=0.0)[None, :]
    row_tile = (tl.program_id(0) // tl.cdiv(columns, COLUMNS)).to(tl.int64)
    tl.store(sums + row_tile * columns + column, tl.sum(tl.minimum(x * x, CAP), 0), column < columns)


@triton.jit
def _log_factors(
    factors: tl.tensor, energies: tl.tensor, column: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The logarithms of the new factors before centering, and a mask of the nonzero columns."""
    energy = tl.load(energies + column, column < columns, other=0.0)
    nonzero = energy > 0
    return tl.log(tl.load(factors + column, nonzero, other=1.0)) - 0.5 * tl.log(tl.where(nonzero, energy, 1.0)), nonzero


@triton.jit(do_not_specialize=["columns"])
def balance_factors(
    factors: tl.tensor, energies: tl.tensor, result: tl.tensor, columns: tl.tensor,
    LIMIT: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    total, count = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.int32)
    step = 0
    while step * COLUMNS < columns:
        logs, nonzero = _log_factors(factors, energies, step * COLUMNS + tl.arange(0, COLUMNS), columns)
        total += logs
        count += nonzero.to(tl.int32)
        step += 1
    centre = tl.sum(total) / tl.maximum(tl.sum(count), 1)
    while step > 0:
        step -= 1
        column = step * COLUMNS + tl.arange(0, COLUMNS)
        logs, nonzero = _log_factors(factors, energies, column, columns)
        factor = clamp(tl.exp(tl.where(nonzero, logs - centre, 0.0)), 1 / LIMIT, LIMIT)
        tl.store(result + column, factor, column < columns)
