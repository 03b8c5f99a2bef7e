"""The Triton kernels for column balancing. `triton_ops` launches them, and `reference` defines their results.

`weight` is a stack of matrices of `rows` rows each, and every matrix has its own row of `factors`.
"""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import clamp, load_rows


@triton.jit
def _band(index: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a band of ROWS rows: its matrix, its rows in the stack, and the row at which its matrix ends."""
    bands = tl.cdiv(rows, ROWS)
    matrix = (index // bands).to(tl.int64)
    return matrix, matrix * rows + index % bands * ROWS + tl.arange(0, ROWS), (matrix + 1) * rows


@triton.jit(do_not_specialize=["rows"])
def row_normalizers(
    weight: tl.tensor, factors: tl.tensor, row_scale: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    MIN_ABSMAX: tl.constexpr, MIN_MEAN_SQ: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The multiplier that gives each row of `weight * factors` a mean square of 1, computed without overflow."""
    matrix, row, end = _band(tl.program_id(0), rows, ROWS)
    factors += matrix * columns
    absmax = tl.full((ROWS, COLUMNS), MIN_ABSMAX, tl.float32)
    step = 0
    while step * COLUMNS < columns:
        column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        absmax = tl.maximum(absmax, tl.abs(load_rows(weight, row, column, end, columns)))
        step += 1
    inv_max = tl.div_rn(tl.full((ROWS,), 1.0, tl.float32), tl.max(absmax, 1))
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    while step > 0:
        step -= 1
        column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        x = load_rows(weight, row, column, end, columns) * inv_max[:, None]
        x *= tl.load(factors + column, column < columns, other=0.0)
        squares += x * x
    tl.store(row_scale + row, inv_max / tl.sqrt_rn(tl.maximum(tl.sum(squares, 1) / columns, MIN_MEAN_SQ)), row < end)


@triton.jit(do_not_specialize=["rows"])
def column_energies(
    weight: tl.tensor, row_scale: tl.tensor, factors: tl.tensor, sums: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    cap: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one row of partial sums per band of rows. Unlike atomic adds, summing them afterwards is deterministic."""
    tiles = tl.cdiv(columns, COLUMNS)
    band, column = tl.program_id(0) // tiles, tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    matrix, row, end = _band(band, rows, ROWS)
    x = load_rows(weight, row, column[None, :], end, columns) * tl.load(row_scale + row, row < end, other=0.0)[:, None]
    x *= tl.load(factors + matrix * columns + column, column < columns, other=0.0)[None, :]
    tl.store(sums + band.to(tl.int64) * columns + column, tl.sum(tl.minimum(x * x, cap), 0), column < columns)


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
    start = tl.program_id(0).to(tl.int64) * columns
    factors, energies, result = factors + start, energies + start, result + start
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
