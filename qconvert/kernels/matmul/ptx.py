"""PTX that turns four bytes of 4-bit codes into eight scaled 16-bit floats, two to a register.

Triton would go through float32, one weight at a time. A byte's result here depends on nothing but its own
operands, so the snippets hold under any thread layout.
"""

from dataclasses import dataclass

import torch

from qconvert.schemes.grids import Grid, IntGrid

_SIGNS = 0x80008000


@dataclass(frozen=True)
class Unpacking:
    four: str
    """Gives $0 to $3 from the bytes $4, their doubled scales $5 to $8, and their zero points $9 to $12."""
    double: str
    """Gives a float32 twice over as 16-bit floats."""
    minus_magic: int
    """Added to a doubled zero point, this gives the form that `four` takes."""


def unpacking(grid: Grid, dtype: torch.dtype) -> Unpacking:
    pair = "bf16x2" if dtype == torch.bfloat16 else "f16x2"
    # In `magic` the last bit of the mantissa is worth one, so OR-ing a code into it adds the code.
    one, magic = (_doubled(number, dtype) for number in (1, 1 / torch.finfo(dtype).eps))
    lines = [
        "{ .reg .b32 a, b, c, s, p, plane<2>, t<4>, v<4>;",
        *(_integers(pair, one, magic) if isinstance(grid, IntGrid) else _table(grid, dtype)),
        f"mov.b32 c, {_SIGNS};",  # Ampere has no plain product of bf16 pairs, so minus zero is added
        *(f"fma.rn.{pair} ${i}, v{i}, ${5 + i}, c;" for i in range(4)),
        "}",
    ]
    return Unpacking("\n".join(lines), f"cvt.rn.{pair}.f32 $0, $1, $1;", (magic | _SIGNS) - 2**32)


def _doubled(number: float, dtype: torch.dtype) -> int:
    return int(torch.tensor([number] * 2, dtype=dtype, device="cpu").view(torch.int32))


def _integers(pair: str, one: int, magic: int) -> list[str]:
    lines = ["shr.u32 s, $4, 4;", f"mov.b32 b, {one};"]
    for i in range(4):
        lines += [
            f"prmt.b32 a, $4, s, {i | (4 + i) << 8};",
            f"lop3.b32 a, a, 0x000F000F, {magic}, 0xEA;",
            f"fma.rn.{pair} v{i}, a, b, ${9 + i};",
        ]
    return lines


def _table(grid: Grid, dtype: torch.dtype) -> list[str]:
    """`prmt` picks four of eight bytes. Three of them find the low bytes of four values, and three the high bytes."""
    planes = torch.tensor(grid.values, dtype=dtype, device="cpu").view(torch.uint8).view(16, 2).T.contiguous()
    words = [word & 0xFFFFFFFF for word in planes.view(torch.int32).flatten().tolist()]
    lines = [
        # The assembler would copy a constant into a register before each use. It cannot see that `a` is zero.
        "mov.u32 a, %lanemask_lt;",
        "shr.u32 a, a, 31;",
        *(f"xor.b32 t{i}, a, {words[2 * i]};" for i in range(4)),
        # `s` has each code's place in its half of the table, and `p` says which half.
        "and.b32 s, $4, 0x77777777;",
        "shr.u32 p, $4, 1;",
        "lop3.b32 p, p, 0x44444444, 0x32103210, 0xEA;",
    ]
    for i in (0, 2):
        for plane in (0, 1):
            lines += [
                f"prmt.b32 a, t{2 * plane}, {words[4 * plane + 1]}, s;",
                f"prmt.b32 b, t{2 * plane + 1}, {words[4 * plane + 3]}, s;",
                f"prmt.b32 plane{plane}, a, b, p;",
            ]
        lines += [f"prmt.b32 v{i}, plane0, plane1, 0x5140;", f"prmt.b32 v{i + 1}, plane0, plane1, 0x7362;"]
        lines += ["shr.u32 s, s, 16;", "shr.u32 p, p, 16;"]
    return lines
