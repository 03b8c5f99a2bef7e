"""The byte layout of ggml's blocks, as a table of bit fields that both packing and unpacking read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels
from qconvert.schemes.gguf import block_weights, gguf_type
from qconvert.schemes.grids import INT8
from qconvert.schemes.scheme import Scheme, Shape2
from qconvert.weights.quantized import QuantizedWeight


@dataclass(frozen=True)
class _Field:
    """Bits `low` to `low + bits` of some of a block's values: run number `index` of every `period` runs of `run`.

    The parts have ggml's names. `q` holds the codes, `s` and `n` the groups' integer scales and minimums, and `d` and
    `m` the bytes of the block's scale and of its offset or minimum.
    """

    part: str
    low: int = 0
    bits: int = 8
    run: int = 1
    index: int = 0
    period: int = 1

    def select(self, parts: dict[str, Tensor]) -> Tensor:
        """A view [blocks, runs, run] of the values that this field holds."""
        return torch.unflatten(parts[self.part], 1, (-1, self.period, self.run))[:, :, self.index]


_Section = tuple[_Field, ...]
"""Consecutive bytes. Each holds one value of each field, from its low bits to its high bits."""


def _plane(part: str, low: int = 0, bits: int = 8, run: int = 1) -> _Section:
    """The same bits of every value of a part. The values that share a byte are `run` apart."""
    return tuple(_Field(part, low, bits, run, index, 8 // bits) for index in range(8 // bits))


_D, _M, _NIBBLES = _plane("d"), _plane("m"), _plane("q", 0, 4, 16)
_SIX_BIT_PAIRS = (
    *((_Field(part, 0, 6, 4, 0, 2), _Field(part, 4, 2, 4, 1, 2)) for part in "sn"),
    tuple(_Field(part, 0, 4, 4, 1, 2) for part in "sn"),
)
_LAYOUTS: dict[str | None, tuple[_Section, ...]] = {
    "Q4_0": (_D, _NIBBLES),
    "Q4_1": (_D, _M, _NIBBLES),
    "Q5_0": (_D, _plane("q", 4, 1), _NIBBLES),
    "Q5_1": (_D, _M, _plane("q", 4, 1), _NIBBLES),
    "Q8_0": (_D, _plane("q")),
    "Q2_K": ((_Field("s", 0, 4), _Field("n", 0, 4)), _plane("q", 0, 2, 32), _D, _M),
    "Q3_K": (_plane("q", 2, 1, 32), _plane("q", 0, 2, 32), _plane("s", 0, 4, 8), _plane("s", 4, 2, 4), _D),
    "Q4_K": (_D, _M, *_SIX_BIT_PAIRS, _plane("q", 0, 4, 32)),
    "Q5_K": (_D, _M, *_SIX_BIT_PAIRS, _plane("q", 4, 1, 32), _plane("q", 0, 4, 32)),
    "Q6_K": (_plane("q", 0, 4, 64), _plane("q", 4, 2, 32), _plane("s"), _D),
    "IQ4_NL": (_D, _NIBBLES),
    "IQ4_XS": (_D, _plane("s", 4, 2), _plane("s", 0, 4), _NIBBLES),
    "MXFP4": (_D, _NIBBLES),
}


def _twos_complement(codes: Tensor, scheme: Scheme) -> Tensor:
    """ggml stores 8-bit integers in two's complement, and narrower ones as qconvert does. This converts both ways."""
    return codes ^ 0x80 if scheme.grid == INT8 else codes


def _negated(halves: Tensor) -> Tensor:
    """K-quants subtract their minimum. Flipping the sign bit keeps all other bits, even those of a NaN."""
    return (halves.view(torch.int16) ^ -0x8000).view(torch.float16)


def _moved(values: Tensor, bits: int, start: int, to: int) -> Tensor:
    """Only `bits` bits of each byte, moved from position `start` to position `to`. Whole bytes are not copied."""
    if bits == 8:
        return values
    mask = ((1 << bits) - 1) << to
    if start == to:
        return values & mask
    return (values >> start - to if start > to else values << to - start).bitwise_and_(mask)


def pack_blocks(weight: QuantizedWeight, kernels: Kernels) -> Tensor:
    """A weight in one of GGUF's types as uint8 [rows, bytes in a row]. Its columns may only be reordered."""
    assert not weight.transform.tensors() and not weight.transform.hadamard and weight.up is None
    rows, columns = weight.shape
    blocks = rows * columns // block_weights(weight.scheme)

    def codes(of: QuantizedWeight) -> Tensor:
        return _twos_complement(kernels.unpack(of.codes, of.shape[1], of.scheme.grid.bits), of.scheme)

    parts, scale, offset = {"q": codes(weight)}, weight.scale, weight.offset
    if isinstance(scale, QuantizedWeight):
        parts["s"], scale = codes(scale), scale.scale
    if isinstance(offset, QuantizedWeight):
        assert isinstance(offset.scale, Tensor)
        parts["n"], offset = codes(offset), _negated(offset.scale)
    parts |= {name: floats for name, floats in (("d", scale), ("m", offset)) if isinstance(floats, Tensor)}
    parts = {name: part.reshape(-1).view(torch.uint8).view(blocks, -1) for name, part in parts.items()}

    sections = []
    for section in _LAYOUTS[gguf_type(weight.scheme)]:
        first, *others = section
        packed, position = _moved(first.select(parts), first.bits, first.low, 0), first.bits
        for field in others:
            packed |= _moved(field.select(parts), field.bits, field.low, position)
            position += field.bits
        sections.append(packed.flatten(1))
    return torch.cat(sections, dim=1).view(rows, -1)


def unpack_blocks(data: Tensor, scheme: Scheme, shape: Shape2, kernels: Kernels) -> QuantizedWeight:
    """The inverse of `pack_blocks`. `data` holds the bytes of a matrix of `shape`, and may have any shape itself."""
    rows, size = shape[0], block_weights(scheme)
    data = data.reshape(rows * shape[1] // size, -1)
    groups, dtype = size // scheme.block[1], torch.uint8 if scheme.scale == "E8M0" else torch.float16
    lengths = {"q": size, "s": groups, "n": groups, "d": dtype.itemsize, "m": dtype.itemsize}
    parts = {name: data.new_zeros(len(data), length) for name, length in lengths.items()}

    start = 0
    for section in _LAYOUTS[gguf_type(scheme)]:
        _, runs, run = section[0].select(parts).shape
        packed, position = data[:, start : start + runs * run].view(-1, runs, run), 0
        for field in section:
            field.select(parts).bitwise_or_(_moved(packed, field.bits, position, field.low))
            position += field.bits
        start += runs * run

    def weight(
        part: str, of: Scheme, scale: Tensor | QuantizedWeight, offset: Tensor | QuantizedWeight | None = None
    ) -> QuantizedWeight:
        codes = _twos_complement(parts[part].view(rows, -1), of)
        return QuantizedWeight(of, (rows, codes.shape[1]), kernels.pack(codes, of.grid.bits), scale, offset=offset)

    d, m = (parts[name].view(dtype).view(rows, -1) for name in "dm")
    scale = weight("s", scheme.scale, d) if isinstance(scheme.scale, Scheme) else d
    offset = weight("n", scheme.offset, _negated(m)) if isinstance(scheme.offset, Scheme) else m
    return weight("q", scheme, scale, offset if scheme.offset else None)
