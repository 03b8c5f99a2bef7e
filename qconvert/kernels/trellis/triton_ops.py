"""The `TrellisKernels` protocol in Triton: allocates the outputs and launches the kernels."""

import torch
from torch import Tensor

from qconvert.kernels.quantize.reference import largest_finite
from qconvert.kernels.quantize.triton_launch import launch
from qconvert.kernels.trellis import triton_kernels
from qconvert.kernels.trellis.constants import trellis_tables
from qconvert.schemes.grids import TRELLIS_RUN, TRELLIS_WINDOW, TrellisGrid
from qconvert.schemes.scheme import ceil_div

_MAX_PROGRAMS = 264
"""Two for each SM of an H100. Each program needs up to 256 KiB of scratch memory."""
_WARPS = 4
_DEQUANTIZE_WIDTH = 512


def _encode(
    original: Tensor | None, current: Tensor, upper: Tensor | None, error_weights: Tensor, errors: Tensor | None,
    grid: TrellisGrid,
) -> Tensor:  # fmt: skip
    (problems, columns, rows), codes = current.shape, torch.empty_like(current, dtype=torch.uint8)
    bands, (_, gains, thresholds) = rows // TRELLIS_RUN, trellis_tables(grid, current.device)
    programs = min(problems * bands, _MAX_PROGRAMS)
    steps = error_weights.new_empty(programs, 2, TRELLIS_RUN)
    choices = codes.new_empty(programs, TRELLIS_RUN, 1 << TRELLIS_WINDOW - grid.bits)
    launch(
        triton_kernels.viterbi, programs, original, current, upper, error_weights, codes, errors, gains, thresholds,
        steps, choices, problems * bands, bands, columns, BITS=grid.bits, num_warps=_WARPS, num_stages=1,
    )  # fmt: skip
    return codes


def encode(values: Tensor, error_weights: Tensor, grid: TrellisGrid) -> Tensor:
    return _encode(None, values[:, None], None, error_weights, None, grid)[:, 0]


def encode_with_feedback(
    original: Tensor, current: Tensor, upper: Tensor, error_weights: Tensor, grid: TrellisGrid
) -> tuple[Tensor, Tensor]:
    errors = torch.empty_like(original)
    return _encode(original, current, upper, error_weights, errors, grid), errors


def dequantize(codes: Tensor, columns: int, grid: TrellisGrid, scale: Tensor, dtype: torch.dtype) -> Tensor:
    matrix = codes.new_empty(rows := len(scale), columns, dtype=dtype)
    launch(
        triton_kernels.trellis_dequantize, ceil_div(rows, 16) * ceil_div(columns, _DEQUANTIZE_WIDTH), codes,
        trellis_tables(grid, codes.device).gains, scale, matrix, rows, COLUMNS=columns, BITS=grid.bits,
        LIMIT=largest_finite(dtype), WIDTH=_DEQUANTIZE_WIDTH,
    )  # fmt: skip
    return matrix
