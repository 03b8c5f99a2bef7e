"""Inline PTX that unpacks four bytes of 4-bit codes into eight scaled 16-bit floats, two per register.

Triton's own code would convert through float32, one weight at a time. Each byte's result depends only on its own
operands, so the snippets are valid under any thread layout.
"""

from dataclasses import dataclass

import torch

from qconvert.schemes.grids import Grid, IntGrid

_SIGNS = 0x80008000


@dataclass(frozen=True)
class UnpackPtx:
    unpack: str
    """Computes $0-$3 from the four bytes in $4, their broadcast scales $5-$8 and their zero points $9-$12."""
    broadcast: str
    """Converts a float32 to a 16-bit float in both halves of a register."""
    zero_bias: int
    """Added to a zero point that fills both halves of a register, this gives the operand that `unpack` expects."""


def unpack_ptx(grid: Grid, dtype: torch.dtype) -> UnpackPtx:
    pair = "bf16x2" if dtype == torch.bfloat16 else "f16x2"
    # In `magic` the last bit of the mantissa is worth one, so OR-ing a code into it adds the code.
    one, magic = (_broadcast(number, dtype) for number in (1, 1 / torch.finfo(dtype).eps))
    lines = [
        "{ .reg .b32 a, b, c, s, p, plane<2>, t<4>, v<4>;",
        *(_unpack_integers(pair, one, magic) if isinstance(grid, IntGrid) else _unpack_table(grid, dtype)),
        f"mov.b32 c, {_SIGNS};",  # Ampere has no bf16x2 multiply, so use an FMA that adds -0
        *(f"fma.rn.{pair} ${i}, v{i}, ${5 + i}, c;" for i in range(4)),
        "}",
    ]
    return UnpackPtx("\n".join(lines), f"cvt.rn.{pair}.f32 $0, $1, $1;", (magic | _SIGNS) - 2**32)


def _broadcast(number: float, dtype: torch.dtype) -> int:
    return int(torch.tensor([number] * 2, dtype=dtype, device="cpu").view(torch.int32))


def _unpack_integers(pair: str, one: int, magic: int) -> list[str]:
    lines = ["shr.u32 s, $4, 4;", f"mov.b32 b, {one};"]
    for i in range(4):
        lines += [
            f"prmt.b32 a, $4, s, {i | (4 + i) << 8};",
            f"lop3.b32 a, a, 0x000F000F, {magic}, 0xEA;",
            f"fma.rn.{pair} v{i}, a, b, ${9 + i};",
        ]
    return lines


def _unpack_table(grid: Grid, dtype: torch.dtype) -> list[str]:
    """A 16-entry table lookup with `prmt`, which selects four of eight bytes.

    Three `prmt` instructions find the low bytes of four values, and three more find the high bytes.
    """
    planes = torch.tensor(grid.values, dtype=dtype, device="cpu").view(torch.uint8).view(16, 2).T.contiguous()
    words = [word & 0xFFFFFFFF for word in planes.view(torch.int32).flatten().tolist()]
    lines = [
        # XOR with a zero that the assembler cannot fold keeps the table in registers, so it is not reloaded.
        "mov.u32 a, %lanemask_lt;",
        "shr.u32 a, a, 31;",
        *(f"xor.b32 t{i}, a, {words[2 * i]};" for i in range(4)),
        # `s` holds each code's index within its half of the table, and `p` selects the half.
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
