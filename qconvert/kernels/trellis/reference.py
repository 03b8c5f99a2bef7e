"""The torch reference implementation of the `TrellisKernels` protocol, and the packing of trellis codes."""

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.kernels.quantize.reference import largest_finite
from qconvert.kernels.trellis.constants import ERROR_UNIT, MAX_COST, trellis_tables
from qconvert.schemes.grids import TRELLIS_RUN, TRELLIS_WINDOW, TrellisGrid

_HALF = TRELLIS_RUN // 2
_MAX_OUTLIER = 5.0


def _best_path(targets: Tensor, weights: Tensor, end: Tensor | None, grid: TrellisGrid) -> Tensor:
    """The windows [runs, steps] of the cheapest path. If `end` [runs] is given, it starts and ends in that state.

    A state is the low bits of a window, which the window before it has as its high bits.
    """
    table, branches = trellis_tables(grid, targets.device).values, 1 << grid.bits
    states, tags = len(table) // branches, torch.arange(branches, dtype=torch.int32, device=targets.device)[:, None]
    costs, choices = targets.new_full((len(targets), states), 0 if end is None else MAX_COST), []
    if end is not None:
        costs.scatter_(1, end[:, None], 0)
    for step in reversed(range(TRELLIS_RUN)):
        errors = (table - targets[:, step, None]).mul_(weights[:, step, None])
        totals = errors.mul_(errors).view(len(targets), states, branches).add_(costs[:, :, None])
        best = totals.view(len(targets), branches, states).add_(tags).amin(dim=1)
        choices.append((best & 15).to(torch.uint8))
        costs = best.clamp_(max=MAX_COST) & -16
    state, windows = costs.argmin(dim=1) if end is None else end, []
    for choice in reversed(choices):
        windows.append(choice.gather(1, state[:, None])[:, 0].long() * states + state)
        state = windows[-1] >> grid.bits
    return torch.stack(windows, dim=1)


def _encode_runs(values: Tensor, weights: Tensor, grid: TrellisGrid) -> tuple[Tensor, Tensor]:
    """The codes of `values` [runs, TRELLIS_RUN], and what they decode to."""
    tables, used = trellis_tables(grid, values.device), weights > 0
    values = values * used
    moment = values.square().square_().sum(dim=1, keepdim=True) / used.sum(dim=1, keepdim=True).clamp(min=1)
    gain_code = (moment > tables.thresholds).sum(dim=1, keepdim=True)
    gain, weights = tables.gains[gain_code], weights * ERROR_UNIT
    targets = (values / gain).nan_to_num_().clamp_(-grid.max_value, grid.max_value).round_().int()
    # A run is circular. A first search, from its middle, chooses the state in which the second starts and ends.
    crossing = _best_path(targets.roll(_HALF, 1), weights.roll(_HALF, 1), None, grid)[:, _HALF - 1] >> grid.bits
    windows = _best_path(targets, weights, crossing, grid)
    return (windows & ((1 << grid.bits) - 1) | gain_code << 4).to(torch.uint8), tables.values[windows] * gain


def encode(values: Tensor, error_weights: Tensor, grid: TrellisGrid) -> Tensor:
    count = 16 if values.is_cpu else 512
    runs, weights = (each.reshape(-1, TRELLIS_RUN).split(count) for each in (values, error_weights.expand_as(values)))  # type: ignore[no-untyped-call]
    return torch.cat([_encode_runs(*chunk, grid)[0] for chunk in zip(runs, weights, strict=True)]).view(values.shape)


def encode_with_feedback(
    original: Tensor, current: Tensor, upper: Tensor, error_weights: Tensor, grid: TrellisGrid
) -> tuple[Tensor, Tensor]:
    current, codes, errors = current.clone(), torch.empty_like(original, dtype=torch.uint8), torch.empty_like(original)
    for j in range(original.shape[1]):
        code, decoded = _encode_runs(current[:, j].reshape(-1, TRELLIS_RUN), error_weights.view(-1, TRELLIS_RUN), grid)
        codes[:, j] = code.view_as(error_weights)
        errors[:, j] = (original[:, j] - decoded.view_as(error_weights)) * (error_weights > 0)
        current[:, j + 1 :].addcmul_(upper[:, j, j + 1 :, None], errors[:, j, None])
    return codes, errors


def pack(codes: Tensor, grid: TrellisGrid, kernels: Kernels) -> Tensor:
    """The stored bytes [bands, band bytes] of the result of `encode`, transposed to [rows, columns]."""
    runs = codes.view(-1, TRELLIS_RUN, codes.shape[1]).mT
    streams = kernels.pack((runs & 15).reshape(-1, TRELLIS_RUN).contiguous(), grid.bits)
    words = streams.view(*runs.shape[:2], -1, 2).transpose(1, 2).flatten(1)
    gains = torch.nn.functional.pad(runs[..., 0] >> 4, (0, -codes.shape[1] % 4))
    return torch.cat([words, kernels.pack(gains.contiguous(), 4)], dim=1)


def decode_rows(codes: Tensor, rows: Tensor, columns: int, grid: TrellisGrid) -> Tensor:
    """Some `rows` of a matrix, in float32 and without their scales."""
    tables, count = trellis_tables(grid, codes.device), grid.run_words
    words = codes.view(torch.int16)
    streams, gains = words[:, : count * columns].unflatten(1, (count, columns)), words[:, count * columns :]  # type: ignore[no-untyped-call]
    band, bit = rows // TRELLIS_RUN, rows % TRELLIS_RUN * grid.bits
    pairs = streams[band, bit // 16].int() & 0xFFFF | streams[band, (bit // 16 + 1) % count].int() << 16
    windows = pairs >> (bit % 16).int()[:, None] & (1 << TRELLIS_WINDOW) - 1
    shifts = torch.arange(0, 16, 4, dtype=torch.int32, device=codes.device)
    gain_codes = (gains[band].int()[..., None] >> shifts & 15).flatten(1)[:, :columns]
    return tables.values[windows] * tables.gains[gain_codes]


def dequantize(codes: Tensor, columns: int, grid: TrellisGrid, scale: Tensor, dtype: torch.dtype) -> Tensor:
    matrix, limit = codes.new_empty(len(scale), columns, dtype=dtype), largest_finite(dtype)
    step = max(1, (2**18 if codes.is_cpu else 2**23) // columns)
    for rows in torch.arange(len(scale), device=codes.device).split(step):  # type: ignore[no-untyped-call]
        matrix[rows] = decode_rows(codes, rows, columns, grid).mul_(scale[rows]).clamp_(-limit, limit).to(dtype)
    return matrix


def row_sizes(matrix: Tensor, kernels: Kernels) -> Tensor:
    """Each row's float64 RMS, or more if that leaves an outlier too far beyond the other rows of its run."""
    low, high = kernels.ranges(matrix)
    rms = (kernels.row_error_stats(matrix, matrix)[:, 0] / matrix.shape[1]).sqrt_()
    return rms.maximum(torch.maximum(high, -low) / _MAX_OUTLIER)
