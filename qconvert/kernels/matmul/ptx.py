"""Inline PTX that unpacks codes into scaled 16-bit floats, two per register.

Triton's own code would convert through float32, one weight at a time.
"""

import math
from dataclasses import dataclass

import torch

from qconvert.kernels.matmul.constants import grid_kind
from qconvert.schemes.grids import FloatGrid, Grid, IntGrid

_SIGNS = 0x80008000
_PAIRS = {torch.bfloat16: "bf16x2", torch.float16: "f16x2"}


@dataclass(frozen=True)
class UnpackPtx:
    """Unpacks 4-bit codes. Each byte's result depends only on its own operands, so any thread layout is valid."""

    unpack: str
    """Computes $0-$3 from the four bytes in $4, their broadcast scales $5-$8 and their zero points $9-$12."""
    broadcast: str
    """Converts a float32 to a 16-bit float in both halves of a register."""
    zero_bias: int
    """Added to a zero point that fills both halves of a register, this gives the operand that `unpack` expects."""


def unpack_ptx(grid: Grid, dtype: torch.dtype) -> UnpackPtx:
    pair, one, magic = _PAIRS[dtype], _broadcast(1, dtype), _magic(dtype)
    lines = [
        "{ .reg .b32 a, b, c, s, p, plane<2>, t<4>, v<4>;",
        *(_unpack_integers(pair, one, magic) if isinstance(grid, IntGrid) else _unpack_table(grid, dtype, "$4", 0)),
        f"mov.b32 c, {_SIGNS};",  # Ampere has no bf16x2 multiply, so use an FMA that adds -0
        *(f"fma.rn.{pair} ${i}, v{i}, ${5 + i}, c;" for i in range(4)),
        "}",
    ]
    return UnpackPtx("\n".join(lines), f"cvt.rn.{pair}.f32 $0, $1, $1;", (magic | _SIGNS) - 2**32)


def _broadcast(number: float, dtype: torch.dtype) -> int:
    return int(torch.tensor([number] * 2, dtype=dtype, device="cpu").view(torch.int32))


def _magic(dtype: torch.dtype) -> int:
    """A pair of floats whose last mantissa bit is worth one, so that OR-ing a code into it adds the code."""
    return _broadcast(1 / torch.finfo(dtype).eps, dtype)


def _unpack_integers(pair: str, one: int, magic: int) -> list[str]:
    lines = ["shr.u32 s, $4, 4;", f"mov.b32 b, {one};"]
    for i in range(4):
        lines += [
            f"prmt.b32 a, $4, s, {i | (4 + i) << 8};",
            f"lop3.b32 a, a, 0x000F000F, {magic}, 0xEA;",
            f"fma.rn.{pair} v{i}, a, b, ${9 + i};",
        ]
    return lines


def _unpack_table(grid: Grid, dtype: torch.dtype, word: str, first: int) -> list[str]:
    """Look up the eight 4-bit codes of `word`, into the four registers from `v{first}` on.

    `prmt` selects four of eight bytes. Three of them find the low bytes of four values, and three the high bytes.
    """
    planes = torch.tensor(grid.values, dtype=dtype, device="cpu").view(torch.uint8).view(16, 2).T.contiguous()
    words = [word & 0xFFFFFFFF for word in planes.view(torch.int32).flatten().tolist()]
    lines = [
        # XOR with a zero that the assembler cannot fold keeps the table in registers, so it is not reloaded.
        "mov.u32 a, %lanemask_lt;",
        "shr.u32 a, a, 31;",
        *(f"xor.b32 t{i}, a, {words[2 * i]};" for i in range(4)),
        # `s` holds each code's index within its half of the table, and `p` selects the half.
        f"and.b32 s, {word}, 0x77777777;",
        f"shr.u32 p, {word}, 1;",
        "lop3.b32 p, p, 0x44444444, 0x32103210, 0xEA;",
    ]
    for i in (first, first + 2):
        for plane in (0, 1):
            lines += [
                f"prmt.b32 a, t{2 * plane}, {words[4 * plane + 1]}, s;",
                f"prmt.b32 b, t{2 * plane + 1}, {words[4 * plane + 3]}, s;",
                f"prmt.b32 plane{plane}, a, b, p;",
            ]
        lines += [f"prmt.b32 v{i}, plane0, plane1, 0x5140;", f"prmt.b32 v{i + 1}, plane0, plane1, 0x7362;"]
        lines += ["shr.u32 s, s, 16;", "shr.u32 p, p, 16;"]
    return lines


@dataclass(frozen=True)
class StreamPtx:
    """Decodes 32 codes of 2 to 7 bits, which one thread holds in `bits` words."""

    halves: tuple[str, str]
    """Each computes 16 weights $0-$15 from a word of prepared scales, the table's registers and the codes."""
    constraints: str
    table_registers: int
    """Register r of lane l must hold the table's entries 64r + l and 64r + 32 + l, both modulo its size."""


def stream_ptx(grid: Grid, has_zero: bool, dtype: torch.dtype) -> StreamPtx:
    registers = -(-len(grid.values) // 64) if grid_kind(grid) == "table" and grid.bits != 4 else 0
    first, second = (_decode_half(grid, has_zero, dtype, half, registers) for half in (0, 1))
    return StreamPtx((first, second), ",".join(["=h"] * 16 + ["r"] * (1 + registers + grid.bits)), registers)


def _decode_half(grid: Grid, has_zero: bool, dtype: torch.dtype, half: int, table_registers: int) -> str:
    kind, bits, pair = grid_kind(grid), grid.bits, _PAIRS[dtype]
    words = [f"${17 + table_registers + i}" for i in range(bits)]
    codes = range(16 * half * bits, 16 * (half + 1) * bits, bits)  # the position of each code's first bit
    lines = ["{ .reg .b32 a, b, c, s, p, scale, offset, plane<2>, t<4>, v<8>, w<16>;"]
    factor = 1.0
    if kind != "int" and bits == 4:
        lines += [line for i in (0, 1) for line in _unpack_table(grid, dtype, words[2 * half + i], 4 * i)]
    elif kind == "table":
        lines += _shuffle_table(codes, words, table_registers)
    else:
        lines += _align_pairs(codes, words)
        if isinstance(grid, FloatGrid):
            lines += _widen_floats(grid, dtype)
            factor = grid.values[1 << grid.mantissa] / torch.finfo(dtype).smallest_normal
        else:
            lines += [f"lop3.b32 v{i}, v{i}, {(2**bits - 1) * 0x10001}, {_magic(dtype)}, 0xEA;" for i in range(8)]
    lines += ["prmt.b32 scale, $16, $16, 0x1010;", "prmt.b32 offset, $16, $16, 0x3232;"]
    lines += [f"mov.b32 b, {_broadcast(factor, dtype)};", f"mov.b32 c, {_SIGNS};"]
    for i in range(8):
        if kind == "int" or has_zero or factor != 1:
            lines.append(f"fma.rn.{pair} v{i}, v{i}, b, offset;")
        lines += [f"fma.rn.{pair} v{i}, v{i}, scale, c;", f"mov.b32 {{${2 * i}, ${2 * i + 1}}}, v{i};"]
    return "\n".join([*lines, "}"])


def _shift(target: str, words: list[str], bit: int) -> str:
    """Read the 32 bits of the stream from `bit` on. Those beyond its end are arbitrary."""
    low, high = words[bit // 32], words[min(bit // 32 + 1, len(words) - 1)]
    return f"shf.r.wrap.b32 {target}, {low}, {high}, {bit % 32};"


def _align_pairs(codes: range, words: list[str]) -> list[str]:
    """Move two codes to bits 0 and 16 of each of `v0` to `v7`. The other bits are arbitrary.

    `prmt` moves any code that starts on a byte boundary, so several codes can share one shifted copy of the stream.
    """
    lines, places = [], []
    windows = {32 * i: word for i, word in enumerate(words)}
    for i, bit in enumerate(codes):
        start = next((bit - shift for shift in (0, 8, 16, 24) if bit - shift in windows), bit)
        if start not in windows:
            windows[start] = f"w{i}"
            lines.append(_shift(f"w{i}", words, start))
        places.append((windows[start], (bit - start) // 8))
    for i, ((low, low_byte), (high, high_byte)) in enumerate(zip(places[::2], places[1::2], strict=True)):
        lines.append(f"prmt.b32 v{i}, {low}, {high}, {low_byte | (4 + high_byte) << 8};")
    return lines


def _widen_floats(grid: FloatGrid, dtype: torch.dtype) -> list[str]:
    """Move the fields of aligned minifloats to those of `dtype`. The exponent's bias is still to be corrected."""
    magnitude, shift = (2 ** (grid.bits - 1) - 1) * 0x10001, -int(math.log2(torch.finfo(dtype).eps)) - grid.mantissa
    lines = []
    for i in range(8):
        lines += [
            f"and.b32 a, v{i}, {magnitude};",
            f"shl.b32 a, a, {shift};",
            f"shl.b32 s, v{i}, {16 - grid.bits};",
            f"lop3.b32 v{i}, s, {_SIGNS}, a, 0xEA;",
        ]
    return lines


def _shuffle_table(codes: range, words: list[str], table_registers: int) -> list[str]:
    """Look each code up in the warp's registers. Its low five bits select a lane, and any others one of its entries."""
    bits, lines = len(words), []
    for i, bit in enumerate(codes):
        lines.append(_shift("s", words, bit))
        lines += [f"shfl.sync.idx.b32 t{r}, ${17 + r}, s, 31, -1;" for r in range(table_registers)]
        lines += [f"bfe.u32 p, s, 5, {bits - 5};", "mad.lo.u32 p, p, 0x22, 0x10;"] if bits > 5 else []
        lines.append(f"prmt.b32 w{i}, t0, t{table_registers - 1}, p;" if bits > 5 else f"mov.b32 w{i}, t0;")
    return lines + [f"prmt.b32 v{i}, w{2 * i}, w{2 * i + 1}, 0x5410;" for i in range(8)]
