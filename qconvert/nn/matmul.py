"""Implements the operators: chooses a Triton kernel, a Numba kernel or the reference implementation for each call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qconvert.kernels.matmul import reference
from qconvert.kernels.matmul.constants import ExpertStrides, is_8bit_operand, supports_cpu_matmul, supports_fused_matmul
from qconvert.kernels.matmul.numba_trellis import NumbaTrellisMatmul
from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.matmul.tiles import GpuInfo
from qconvert.kernels.quantize import kernels_for, numba_ops, runs_triton
from qconvert.kernels.trellis.reference import decode_rows
from qconvert.layouts.native import NATIVE
from qconvert.schemes.grids import TrellisGrid
from qconvert.schemes.scheme import QuantSpec, Scheme
from qconvert.weights.quantized import QuantizedWeight, saturating_cast
from qconvert.weights.transform import InputTransform

if TYPE_CHECKING:
    from qconvert.kernels.matmul.numba_ops import NumbaMatmul
    from qconvert.kernels.matmul.triton_ops import TritonMatmul

REQUANTIZE_ABOVE = 256
"""The token count above which the faster 8-bit matmul repays requantizing the weight to 8 bits."""
MAX_IN_FEATURES = 2**16
"""The largest input dimension for the Triton kernels, some of which hold a whole input row in registers."""
_GEMV_WORK = 2**25
"""The work (tokens * weights) that the gemv kernel completes within the gemm kernel's fixed overhead."""
_GEMV_TOKENS_PER_EXPERT = 2
"""Above this mean, sorting the tokens for the grouped gemm kernel is faster than reading a weight for each token."""
_CPU_TOKENS = 128
"""Above this, dequantizing the weight once and calling torch's matmul is faster than the Numba kernel."""
_MAX_GRID_SIZE = 2**16 - 1
_16BIT_FLOATS = torch.float16, torch.bfloat16
_FLOATS = (*_16BIT_FLOATS, torch.float32)

_kernels_for, _runs_triton = cache(kernels_for), cache(runs_triton)


def gpu_info(device: torch.device) -> GpuInfo | None:
    """None where Triton does not run."""
    return GpuInfo.of(device) if _runs_triton(device) else None


class Matmul:
    """Matmuls for weights of one QuantSpec on one device, which must be the current device. It holds no weights."""

    def __init__(self, qspec: QuantSpec, device: torch.device, gpu: GpuInfo | None) -> None:
        self._qspec, self._device = qspec, device
        self._gpu = gpu if qspec.shape[1] <= MAX_IN_FEATURES else None
        self._by_strides: dict[ExpertStrides, TritonMatmul] = {}
        self._kernels = self._kernels_of(ExpertStrides()) if self._gpu else None
        self._fused = supports_fused_matmul(qspec)
        self._has_matmuls = self._fused or qspec.scheme.is_trellis
        self._has_dequantize_kernel = self._kernels is not None and self._fused and qspec.hadamard <= 128
        self._activations = None if qspec.activations == "fp8" and gpu and not gpu.has_fp8 else qspec.activations
        self._stored_as_8bit = is_8bit_operand(qspec)
        self._8bit_above = 1 if self._stored_as_8bit else REQUANTIZE_ABOVE
        self._gemv_tokens = min(max(_GEMV_WORK // (qspec.shape[0] * qspec.shape[1]), 1), _MAX_GRID_SIZE)

    def _kernels_of(self, stack: ExpertStrides) -> TritonMatmul:
        from qconvert.kernels.matmul.triton_ops import TritonMatmul
        from qconvert.kernels.matmul.triton_trellis import TritonTrellisMatmul

        assert self._gpu
        if stack not in self._by_strides:
            kind = TritonTrellisMatmul if self._qspec.scheme.is_trellis else TritonMatmul
            self._by_strides[stack] = kind(self._qspec, self._device, self._gpu, stack)
        return self._by_strides[stack]

    @cached_property
    def _numba(self) -> NumbaMatmul | NumbaTrellisMatmul | None:
        """None unless the CPU's kernel applies. A tiny model is not worth the second that Numba takes to start."""
        rows, columns = self._qspec.shape
        large = columns >= numba_ops.MIN_WIDTH or rows * columns >= numba_ops.MIN_WEIGHTS
        if not (large and _kernels_for(self._device) is numba_ops and supports_cpu_matmul(self._qspec)):
            return None
        from qconvert.kernels.matmul.numba_ops import NumbaMatmul

        return (NumbaTrellisMatmul if self._qspec.scheme.is_trellis else NumbaMatmul)(self._qspec)

    def _numba_for(self, tokens: int, dtype: torch.dtype) -> NumbaMatmul | NumbaTrellisMatmul | None:
        uses_8bit = self._activations is not None and tokens > self._8bit_above
        return self._numba if 0 < tokens <= _CPU_TOKENS and dtype in _FLOATS and not uses_8bit else None

    def _weight(self, parts: Parts) -> QuantizedWeight:
        named = {key: part for key, part in parts._asdict().items() if part is not None}
        return NATIVE.read(self._qspec, named, _kernels_for(self._device))

    def decode(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        if self._kernels and self._has_dequantize_kernel and dtype in _FLOATS:
            return self._kernels.dequantize(parts, dtype)
        return self._weight(parts).decode(_kernels_for(self._device), dtype)

    def _decode_codes(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        """Dequantize without the input transform and the low-rank correction."""
        core = replace(self._weight(parts), transform=InputTransform(), up=None, down=None)
        return core.decode(_kernels_for(self._device), dtype)

    def rows(self, index: Tensor, parts: Parts, dtype: torch.dtype) -> Tensor:
        shape = (*index.shape, self._qspec.shape[1])
        if not index.numel():
            return index.new_empty(shape, dtype=dtype)
        weight, index = self._weight(parts), index.reshape(-1)
        if isinstance(grid := weight.scheme.grid, TrellisGrid):
            scale = parts.scale.index_select(0, index)  # first, because it rejects a negative index
            core = decode_rows(weight.codes, index, shape[-1], grid).mul_(scale)
            selected = replace(weight, up=None if parts.up is None else parts.up[index])
            return saturating_cast(selected.apply_corrections(core), dtype).view(shape)
        return _select_rows(weight, index).decode(_kernels_for(self._device), dtype).view(shape)

    def _uses_gemv(self, tokens: int) -> bool:
        uses_8bit = self._activations is not None and tokens > self._8bit_above
        return self._has_matmuls and 0 < tokens <= self._gemv_tokens and not uses_8bit

    def linear(self, x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        rows, columns = self._qspec.shape
        dtype, tokens = x.dtype, x.numel() // columns
        if not tokens:
            return x.new_empty((*x.shape[:-1], rows))
        if numba := self._numba_for(tokens, dtype):
            return numba.linear(x, parts, bias)
        activations = self._activations if tokens > self._8bit_above else None
        kernels = self._kernels if dtype in _FLOATS else None
        if kernels:
            x, bias = x.contiguous(), None if bias is None else bias.contiguous()
            if activations:
                codes, scale = self._eight_bit_weight(kernels, parts, activations)
                return kernels.gemm_8bit(x, tokens, parts, bias, activations, codes, scale)
            if self._uses_gemv(tokens):
                return kernels.gemv(x, tokens, parts, bias, None)
            if dtype in _16BIT_FLOATS and (gemm := kernels.fused_gemm(tokens, dtype)):
                return gemm(x, tokens, parts, bias)
        flat, compute_dtype = x.reshape(tokens, columns), torch.float32 if activations else dtype
        with torch.autocast(self._device.type, enabled=False):
            if kernels and self._has_dequantize_kernel:
                return torch.nn.functional.linear(
                    x, kernels.dequantize(parts, dtype), None if bias is None else bias.to(dtype)
                )
            if kernels:
                transformed = kernels.transform(flat, tokens, parts)
            else:
                transformed = reference.transform(flat, parts, self._qspec.hadamard).to(compute_dtype)
            core = self._decode_codes(parts, compute_dtype)
            if activations and not self._stored_as_8bit:
                core = reference.fake_quantize(core, activations)
            return reference.linear(transformed, core, parts, bias, activations).to(dtype).view(*x.shape[:-1], rows)

    def cached_launch(
        self, x: Tensor, parts: Parts, bias: Tensor | None, y: Tensor
    ) -> Callable[[Tensor], Tensor] | None:
        """A cached launch that redoes the `linear` call that gave `y`. None unless that was one gemv with no copies."""
        tokens = x.numel() // self._qspec.shape[1]
        if numba := self._numba_for(tokens, x.dtype):
            return numba.cached_launch(x, parts, bias)
        one_launch = self._uses_gemv(tokens) and x.dtype in _FLOATS and not self._qspec.rank
        uncopied = x.is_contiguous() and (bias is None or bias.is_contiguous())
        if self._kernels and one_launch and uncopied:
            return self._kernels.cached_gemv(x, tokens, parts, bias, y)
        return None

    def _eight_bit_weight(self, kernels: TritonMatmul, parts: Parts, activations: str) -> tuple[Tensor, Tensor]:
        if self._stored_as_8bit:
            return parts.codes, parts.scale
        return kernels.requantize(parts, activations, None if self._fused else self._decode_codes(parts, torch.float32))

    def backward(self, gradient: Tensor, parts: Parts) -> Tensor:
        """`gradient @ weight`. The weight is dequantized again, so that autograd saves no float copy."""
        flat, dtype = gradient.reshape(-1, self._qspec.shape[0]), gradient.dtype
        with torch.autocast(self._device.type, enabled=False):
            if self._has_dequantize_kernel:
                return gradient @ self.decode(parts, dtype)
            grad_x = flat @ self._decode_codes(parts, dtype)
            if parts.up is not None and parts.down is not None:
                grad_x.addmm_(flat @ parts.up.to(dtype), parts.down.to(dtype))
            if len(grad_x):
                grad_x = self._weight(parts).transform.invert(grad_x)
        return grad_x.to(dtype).view(*gradient.shape[:-1], self._qspec.shape[1])

    def routed(self, x: Tensor, expert: Tensor, parts: Parts, backward: bool) -> Tensor:
        """A few tokens take one gemv launch, and many one grouped gemm. Other cases run each expert in turn."""
        count, (rows, columns) = len(parts.codes), self._qspec.shape
        capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
        if self._kernels and self._has_matmuls and x.dtype in _FLOATS and len(x) and not backward:
            kernels = self._kernels_of(ExpertStrides(*(0 if part is None else part.stride(0) for part in parts)))
            x, expert = x.contiguous(), expert.contiguous()
            groups = x.dtype in _16BIT_FLOATS and not (self._qspec.rank or self._activations)
            per_expert = _GEMV_TOKENS_PER_EXPERT if groups else max(2, 4 * self._gemv_tokens)
            if len(x) <= _MAX_GRID_SIZE and (len(x) <= per_expert * count or (capturing and not groups)):
                return kernels.gemv(x, len(x), parts, None, expert)
            if groups:
                return kernels.grouped_gemm(x, parts, expert, *_sorted_by_expert(expert, count))

        def run_expert(index: int, inputs: Tensor) -> Tensor:
            selected = select_parts(parts, index)
            return self.backward(inputs, selected) if backward else self.linear(inputs, selected, None)

        y = x.new_zeros(len(x), columns if backward else rows)
        if capturing:  # in a CUDA graph no shape may depend on the routing, so every expert runs on every token
            for index in range(count):
                y = torch.where((expert == index)[:, None], run_expert(index, x), y)
            return y
        order, edges = _sorted_by_expert(expert, count)
        for index, (start, stop) in enumerate(pairwise(edges.tolist())):
            if start < stop:
                y[order[start:stop]] = run_expert(index, x[order[start:stop]])
        return y


def _sorted_by_expert(expert: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The token indices in the order of their experts, and where each expert's start and the last one's end."""
    ordered, order = expert.sort(stable=True)
    return order, torch.searchsorted(ordered, torch.arange(count + 1, device=expert.device, dtype=expert.dtype))


def select_parts(parts: Parts, index: int) -> Parts:
    """One matrix of a stack."""
    selected: list[Any] = [None if part is None else part[index] for part in parts]
    return Parts(*selected)


def _select_rows(weight: QuantizedWeight, index: Tensor) -> QuantizedWeight:
    """The given rows as a new quantized weight, with the scales expanded to one row of scales for each."""
    codes = weight.codes.index_select(0, index)
    height = weight.scheme.block_for(weight.shape)[0]
    block = index if height == 1 else index // height
    scale = _select_rows(weight.scale, block) if isinstance(weight.scale, QuantizedWeight) else weight.scale[block]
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
