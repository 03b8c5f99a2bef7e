"""Triton functions for the steps that several matmul kernels share."""

import triton
import triton.language as tl

from qconvert.kernels.triton_common import INTERPRETED, masked_load


@triton.jit
def expert_of(experts: tl.tensor, token: tl.tensor, num_experts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The token's expert index, and whether that index is in range."""
    if experts is None:
        expert, valid = 0, True
    else:
        expert = tl.load(experts + token).to(tl.int64)
        valid = (expert >= 0) & (expert < num_experts)
        expert = tl.where(valid, expert, 0)
    return expert, valid


@triton.jit
def matmul_add(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if INTERPRETED and a.dtype == tl.bfloat16:  # the interpreter would multiply the raw bits
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, out_dtype=acc.dtype)


@triton.jit
def wait_for_dot(acc: tl.tensor) -> tl.tensor:
    """Consume a `tl.dot` result, so that the loop waits for it before the next iteration.

    On Hopper, Triton 3.6 otherwise writes the next left operand into registers that the tensor cores are still reading.
    """
    if not INTERPRETED:
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], acc.dtype, True, 1)
    return acc


@triton.jit
def add_low_rank_and_bias(
    acc: tl.tensor, parts: tl.tuple, x_down: tl.tensor, bias: tl.tensor, row: tl.tensor, token: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add the low-rank branch and the bias to a [rows, tokens] tile."""
    if x_down is not None:
        for first in tl.range(0, RANK, 32, num_stages=1):
            rank = first + tl.arange(0, 32)
            up = masked_load(parts.up + row[:, None] * RANK, rank[None, :], RANK, RANK % 32 == 0)
            x_down_tile = masked_load(x_down + token[None, :] * RANK, rank[:, None], RANK, RANK % 32 == 0)
            acc = wait_for_dot(matmul_add(up.to(x_down_tile.dtype), x_down_tile, acc))
    if bias is not None:
        acc += tl.load(bias + row).to(tl.float32)[:, None]
    return acc
