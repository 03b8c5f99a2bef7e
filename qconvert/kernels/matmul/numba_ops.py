"""Calls the Numba matmul, for the weights that `supports_cpu_matmul` accepts."""

from collections.abc import Callable

import torch
from torch import Tensor

from qconvert.kernels.matmul import numba_kernels as loops
from qconvert.kernels.matmul import reference
from qconvert.kernels.matmul.numba_kernels import CHUNK, ROWS
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.numba_vectors import LANES
from qconvert.kernels.quantize.numba_kernels import ROUND_MAGIC
from qconvert.kernels.quantize.numba_ops import MANTISSAS, sized
from qconvert.kernels.tables import tables
from qconvert.schemes.grids import FloatGrid, IntGrid
from qconvert.schemes.scheme import QuantSpec, Scheme, ceil_div, packed_width

_GEMV_TOKENS = 4
"""Up to this many tokens are multiplied one by one. More are padded to a multiple of 16."""
_CPU = torch.device("cpu")
_OUTPUT_DTYPES = torch.float32, torch.bfloat16

Launch = Callable[[Tensor], Tensor]


def _floats(tensor: Tensor | None, count: int) -> tuple[int, Tensor | None]:
    return (0, None) if tensor is None else (MANTISSAS[tensor.dtype], sized(tensor, count))


def _is_readable(tensor: Tensor | None) -> bool:
    return tensor is None or (tensor.is_contiguous() and (tensor.dtype == torch.uint8 or tensor.dtype in MANTISSAS))


def _readable(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or _is_readable(tensor):
        return tensor
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous()


class NumbaMatmul:
    """Matmuls for weights of one QuantSpec. It holds no weights."""

    def __init__(self, qspec: QuantSpec) -> None:
        self._qspec, scheme, grid = qspec, qspec.scheme, qspec.scheme.grid
        values = tables(grid, _CPU).values
        if grid.bits <= 4 and not scheme.zero:
            kind, values = loops.SMALL_TABLE, values.repeat(LANES >> grid.bits)
        elif isinstance(grid, IntGrid):
            kind = loops.INTEGER
        else:
            kind = loops.FLOAT if isinstance(grid, FloatGrid) and grid.signed else loops.TABLE
        self._grid = kind, grid.bits, getattr(grid, "mantissa", 0), values
        self._zero_base = ROUND_MAGIC - grid.lowest if isinstance(grid, IntGrid) else 0.0

        (height, width), self._blocks = scheme.block_for(qspec.shape), scheme.scale_shape(qspec.shape)
        groups = torch.arange(0, qspec.shape[1], 4, dtype=torch.int32, device=_CPU) // width
        self._groups = height, self._blocks[1], width % CHUNK == 0, groups
        self._scale_values, self._outer_height = None, qspec.shape[0]
        if isinstance(scheme.scale, Scheme):
            self._scale_values = tables(scheme.scale.grid, _CPU).values
            self._outer_height = height * scheme.scale.block_for(self._blocks)[0]
        elif scheme.scale == "E8M0":
            self._scale_values = torch.arange(256, dtype=torch.uint8, device=_CPU).view(torch.float8_e8m0fnu).float()

    def _weight(self, parts: Parts) -> tuple[Tensor | float | None, ...]:
        """The arguments of `multiply` that describe the weight."""
        (rows, columns), (scale_rows, groups), bits = self._qspec.shape, self._blocks, self._qspec.scheme.grid.bits
        if self._scale_values is None:
            scale = *_floats(parts.scale, scale_rows * groups), None, None
        else:
            scale = 0, None, sized(parts.scale, scale_rows * groups), self._scale_values  # type: ignore[assignment]
        outer = _floats(parts.scale_scale, ceil_div(rows, self._outer_height))
        zero = None if parts.zero is None else sized(parts.zero, scale_rows * packed_width(groups, bits))
        return (
            rows, columns, sized(parts.codes, rows * packed_width(columns, bits)), *self._grid, *self._groups, *scale,
            *outer, self._outer_height, zero is not None, zero, self._zero_base,
        )  # fmt: skip

    def _bind(self, x: Tensor, parts: Parts, bias: Tensor | None, hadamard: int, dtype: torch.dtype) -> Launch:
        """A function that multiplies contiguous inputs like `x`, without the low-rank correction."""
        rows, columns = self._qspec.shape
        tokens, shape = x.numel() // columns, (*x.shape[:-1], rows)
        tile = 1 if tokens <= _GEMV_TOKENS else LANES
        padded, column_scale = ceil_div(tokens, tile) * tile, _floats(parts.column_scale, columns)
        arrange = loops.arrange_inputs.bind(
            padded // tile, tile * columns, MANTISSAS[x.dtype], tokens, tile, columns, *column_scale, hadamard
        )
        multiply = loops.multiply.bind(
            ceil_div(rows, ROWS), ROWS * columns * tokens, MANTISSAS[dtype], tokens, tile, *_floats(bias, rows),
            *self._weight(parts),
        )  # fmt: skip

        def launch(x: Tensor) -> Tensor:
            inputs, y = x.new_empty(padded * columns, dtype=torch.float32), x.new_empty(shape, dtype=dtype)
            arrange(x.data_ptr(), address := inputs.data_ptr())
            multiply(address, y.data_ptr())
            return y

        return launch

    def cached_launch(self, x: Tensor, parts: Parts, bias: Tensor | None) -> Launch | None:
        """`linear` for inputs like `x`, and tensors at these addresses. None if it needs more than the two loops."""
        if x.dtype in _OUTPUT_DTYPES and not self._qspec.rank and all(map(_is_readable, (x, bias, *parts))):
            return self._bind(x, parts, bias, self._qspec.hadamard, x.dtype)
        return None

    def linear(self, x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        if launch := self.cached_launch(x, parts, bias):
            return launch(x)
        flat, bias, hadamard = x.reshape(-1, x.shape[-1]).contiguous(), _readable(bias), self._qspec.hadamard
        parts = Parts(*map(_readable, parts))  # type: ignore[arg-type]
        y = self._bind(flat, parts, bias, hadamard, torch.float32)(flat)
        if parts.up is not None and parts.down is not None:
            with torch.autocast("cpu", enabled=False):
                y.addmm_(reference.transform(flat.float(), parts, hadamard) @ parts.down.float().T, parts.up.float().T)
        return y.to(x.dtype).view(*x.shape[:-1], -1)
