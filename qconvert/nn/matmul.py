"""What the operators compute, and the choice of a kernel for it."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qconvert.kernels.matmul import reference
from qconvert.kernels.matmul.constants import ExpertStrides, is_8bit_operand, supports_fused_matmul
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.matmul.tiles import GpuInfo
from qconvert.kernels.quantize import kernels_for
from qconvert.kernels.quantize import reference as torch_kernels
from qconvert.layouts.native import NATIVE
from qconvert.schemes.grids import TableGrid
from qconvert.schemes.scheme import QuantSpec, Scheme
from qconvert.weights.quantized import QuantizedWeight
from qconvert.weights.transform import InputTransform

if TYPE_CHECKING:
    from qconvert.kernels.matmul.launcher import CachedLaunch
    from qconvert.kernels.matmul.triton_ops import TritonMatmul

REQUANTIZE_ABOVE = 256
"""With fewer tokens, rounding a weight again to 8 bits takes longer than the faster product saves."""
WIDEST = 2**16
"""Some programs hold a whole token in registers."""
_GEMV_WORK = 2**25
"""The tokens times weights that the vector kernel gets through in the time that the tiled one takes to start."""
_GEMM_TOKENS = 256
"""With more, decoding the weight once for the BLAS is faster than decoding it in registers for each tile."""
_MOST_PROGRAMS = 2**16 - 1
_HALVES = torch.float16, torch.bfloat16
_FLOATS = (*_HALVES, torch.float32)

_kernels_for = cache(kernels_for)


def gpu_info(device: torch.device) -> GpuInfo | None:
    """None where Triton does not run."""
    return None if _kernels_for(device) is torch_kernels else GpuInfo.of(device)


class Matmul:
    """Computes with weights of one QuantSpec on one device, which must be the current one. It holds no weight."""

    def __init__(self, qspec: QuantSpec, device: torch.device, gpu: GpuInfo | None) -> None:
        self._qspec, self._device = qspec, device
        self._gpu = gpu if qspec.shape[1] <= WIDEST else None
        self._stacked: dict[ExpertStrides, TritonMatmul] = {}
        self._kernels = self._kernels_of(ExpertStrides()) if self._gpu else None
        self._in_registers = supports_fused_matmul(qspec)
        self._expands = self._kernels is not None and self._in_registers and qspec.hadamard <= 128
        self._kind = None if qspec.activations == "fp8" and gpu and not gpu.has_fp8 else qspec.activations
        self._as_stored = is_8bit_operand(qspec)
        self._rounds_above = 1 if self._as_stored else REQUANTIZE_ABOVE
        self._gemv_tokens = min(max(_GEMV_WORK // (qspec.shape[0] * qspec.shape[1]), 1), _MOST_PROGRAMS)
        large_table = isinstance(qspec.scheme.grid, TableGrid) and qspec.scheme.grid.bits > 4
        self._gemm_tokens = 0 if large_table else _GEMM_TOKENS

    def _kernels_of(self, stack: ExpertStrides) -> TritonMatmul:
        from qconvert.kernels.matmul.triton_ops import TritonMatmul

        assert self._gpu
        if stack not in self._stacked:
            self._stacked[stack] = TritonMatmul(self._qspec, self._device, self._gpu, stack)
        return self._stacked[stack]

    def _weight(self, parts: Parts) -> QuantizedWeight:
        named = {key: part for key, part in parts._asdict().items() if part is not None}
        return NATIVE.read(self._qspec, named, _kernels_for(self._device))

    def decode(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        if self._kernels and self._expands and dtype in _FLOATS:
            return self._kernels.dequantize(parts, dtype)
        return self._weight(parts).decode(_kernels_for(self._device), dtype)

    def _core(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        core = replace(self._weight(parts), transform=InputTransform(), up=None, down=None)
        return core.decode(_kernels_for(self._device), dtype)

    def rows(self, index: Tensor, parts: Parts, dtype: torch.dtype) -> Tensor:
        shape = (*index.shape, self._qspec.shape[1])
        if not index.numel():
            return index.new_empty(shape, dtype=dtype)
        return _picked(self._weight(parts), index.reshape(-1)).decode(_kernels_for(self._device), dtype).view(shape)

    def _uses_gemv(self, tokens: int) -> bool:
        rounded = self._kind is not None and tokens > self._rounds_above
        return self._in_registers and 0 < tokens <= self._gemv_tokens and not rounded

    def linear(self, x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        rows, columns = self._qspec.shape
        dtype, tokens = x.dtype, x.numel() // columns
        if not tokens:
            return x.new_empty((*x.shape[:-1], rows))
        kind = self._kind if tokens > self._rounds_above else None
        kernels = self._kernels if dtype in _FLOATS else None
        if kernels:
            x, bias = x.contiguous(), None if bias is None else bias.contiguous()
            if kind:
                return kernels.gemm_8bit(x, tokens, parts, bias, kind, *self._eight_bit_weight(kernels, parts, kind))
            if self._uses_gemv(tokens):
                return kernels.gemv(x, tokens, parts, bias, None)
            if self._in_registers and tokens <= self._gemm_tokens and dtype in _HALVES:
                return kernels.gemm(x, tokens, parts, bias)
        flat, working = x.reshape(tokens, columns), torch.float32 if kind else dtype
        with torch.autocast(self._device.type, enabled=False):
            if kernels and self._expands:
                return torch.nn.functional.linear(
                    x, kernels.dequantize(parts, dtype), None if bias is None else bias.to(dtype)
                )
            if kernels:
                line = kernels.transform(flat, tokens, parts)
            else:
                line = reference.transform(flat, parts, self._qspec.hadamard).to(working)
            core = self._core(parts, working)
            if kind and not self._as_stored:
                core = reference.fake_quantize(core, kind)
            return reference.linear(line, core, parts, bias, kind).to(dtype).view(*x.shape[:-1], rows)

    def repeat(self, x: Tensor, parts: Parts, bias: Tensor | None, y: Tensor) -> CachedLaunch | None:
        """The call of `linear` that gave `y`, for other inputs like `x`, if it was one launch on these very tensors."""
        tokens = x.numel() // self._qspec.shape[1]
        one_launch = self._uses_gemv(tokens) and x.dtype in _FLOATS and not self._qspec.rank
        uncopied = x.is_contiguous() and (bias is None or bias.is_contiguous())
        if self._kernels and one_launch and uncopied:
            return self._kernels.cached_gemv(x, tokens, parts, bias, y)
        return None

    def _eight_bit_weight(self, kernels: TritonMatmul, parts: Parts, kind: str) -> tuple[Tensor, Tensor]:
        if self._as_stored:
            return parts.codes, parts.scale
        return kernels.requantize(parts, kind, None if self._in_registers else self._core(parts, torch.float32))

    def backward(self, gradient: Tensor, parts: Parts) -> Tensor:
        """`gradient @ weight`. The weight is decoded again, so that no float copy waits for the backward pass."""
        flat, dtype = gradient.reshape(-1, self._qspec.shape[0]), gradient.dtype
        with torch.autocast(self._device.type, enabled=False):
            if self._expands:
                return gradient @ self.decode(parts, dtype)
            line = flat @ self._core(parts, dtype)
            if parts.up is not None and parts.down is not None:
                line.addmm_(flat @ parts.up.to(dtype), parts.down.to(dtype))
            if len(line):
                line = self._weight(parts).transform.invert(line)
        return line.to(dtype).view(*gradient.shape[:-1], self._qspec.shape[1])

    def routed(self, x: Tensor, expert: Tensor, parts: Parts, backward: bool) -> Tensor:
        """Few tokens each read their own expert, in one launch. Many are sorted, which makes the host wait."""
        count, (rows, columns) = len(parts.codes), self._qspec.shape
        capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
        few = len(x) <= max(2, 4 * self._gemv_tokens) * min(count, len(x))
        fused = self._kernels and self._in_registers and x.dtype in _FLOATS and 0 < len(x) <= _MOST_PROGRAMS
        if fused and not backward and (few or capturing):
            stack = ExpertStrides(*(0 if part is None else part.stride(0) for part in parts))
            return self._kernels_of(stack).gemv(x.contiguous(), len(x), parts, None, expert.contiguous())

        def through(number: int, some: Tensor) -> Tensor:
            own: list[Any] = [None if part is None else part[number] for part in parts]
            return self.backward(some, Parts(*own)) if backward else self.linear(some, Parts(*own), None)

        y = x.new_zeros(len(x), columns if backward else rows)
        if capturing:  # no shape may depend on the routing, so each expert takes every token
            for number in range(count):
                y = torch.where((expert == number)[:, None], through(number, x), y)
            return y
        ordered, order = expert.sort(stable=True)
        edges = torch.searchsorted(ordered, torch.arange(count + 1, device=x.device, dtype=expert.dtype)).tolist()
        for number in range(count):
            if edges[number] < edges[number + 1]:
                chosen = order[edges[number] : edges[number + 1]]
                y[chosen] = through(number, x[chosen])
        return y


def _picked(weight: QuantizedWeight, index: Tensor) -> QuantizedWeight:
    """Some rows, as a weight of their own in which each has its own scales."""
    codes = weight.codes.index_select(0, index)
    height = weight.scheme.block_for(weight.shape)[0]
    block = index if height == 1 else index // height
    scale = _picked(weight.scale, block) if isinstance(weight.scale, QuantizedWeight) else weight.scale[block]
    stored: str | Scheme = scale.scheme if isinstance(scale, QuantizedWeight) else weight.scheme.scale
    return replace(
        weight,
        scheme=replace(weight.scheme, block=(1, weight.scheme.block[1]), scale=stored),
        shape=(len(index), weight.shape[1]),
        codes=codes,
        scale=scale,
        zero=None if weight.zero is None else weight.zero[block],
        up=None if weight.up is None else weight.up[index],
    )
