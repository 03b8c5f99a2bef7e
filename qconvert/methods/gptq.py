"""GPTQ (arXiv 2210.17323): later columns compensate for the rounding error of earlier ones.

With the Hessian as U D Uᵀ, U unit upper triangular, column j rounds `w[j] + Σ (w[i] - q[i]) U[i, j]` over i < j.
That is GPTQ's result from one Cholesky factor, without an inverse (LDLQ, arXiv 2307.13304).
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels, reference
from qconvert.kernels.quantize.blocks import GPTQ_BLOCK_COLUMNS, ErrorWeights
from qconvert.methods.activation_stats import ActivationStats
from qconvert.methods.options import MethodOptions
from qconvert.methods.quantizers import quantizer_for
from qconvert.methods.quantizers.affine import without_offsets
from qconvert.methods.quantizers.scaled import with_scales
from qconvert.methods.rounding import search
from qconvert.schemes.gguf import gguf_type
from qconvert.schemes.scheme import QuantSpec
from qconvert.weights.quantized import QuantizedWeight

_MAX_SEARCHED_GROUP = 64
"""Keeping larger groups together spoils the order of the columns by as much as searching them again gains."""


class SingularHessianError(ArithmeticError):
    """The Hessian is too close to singular."""


def cholesky(hessian: Tensor) -> Tensor:
    lower: Tensor
    lower, failed = torch.linalg.cholesky_ex(hessian)
    if failed or not lower.diagonal().isfinite().all():
        raise SingularHessianError
    return lower


@dataclass(frozen=True)
class Decomposition:
    """The damped Hessian, with its columns in `order`, as `upper @ diag(roots ** 2) @ upper.T`."""

    order: Tensor
    """Columns by decreasing input size (act-order), so that many others can still compensate for the largest."""
    upper: Tensor
    roots: Tensor

    @classmethod
    def of(cls, inputs: ActivationStats, damping_term: Tensor, group_size: int = 1) -> Decomposition:
        """The columns of a group stay together: groups are ordered by their mean, and then columns within each."""
        groups = inputs.hessian.diagonal().reshape(-1, group_size)
        by_mean = groups.mean(dim=1).argsort(stable=True)
        ascending = (groups[by_mean].argsort(dim=1, stable=True) + by_mean[:, None] * group_size).flatten()
        hessian = inputs.hessian[ascending[:, None], ascending]
        hessian.diagonal().add_(damping_term)
        lower = cholesky(hessian)
        del hessian
        upper = lower.flip(0, 1).contiguous()
        roots = upper.diagonal().clone()
        return cls(ascending.flip(0), upper.div_(roots), roots)

    def solve(self, matrix: Tensor) -> Tensor:
        """`matrix` times the Hessian's inverse."""
        solved: Tensor = matrix[:, self.order]
        solved = torch.linalg.solve_triangular(self.upper.T, solved, upper=False, left=False, unitriangular=True)
        solved /= self.roots.square()
        solved = torch.linalg.solve_triangular(self.upper, solved, upper=True, left=False, unitriangular=True)
        return solved[:, self.order.argsort()]


def gptq(matrix: Tensor, qspec: QuantSpec, kernels: Kernels, options: MethodOptions) -> QuantizedWeight:
    """Correct `matrix` for drift in place, search for scales, and choose the codes with error feedback."""
    group_size = _searched_group_size(qspec)
    parts: list[tuple[slice, Decomposition]] = [] if options.factors is None else options.factors
    if not parts:
        parts += [(s.rows, Decomposition.of(s, options.damping_term(s), group_size or 1)) for s in options.stats]
    for stats, (rows, decomposition) in zip(options.stats, parts, strict=True):
        if options.drift and stats.drift is not None:
            nonzero = matrix[rows].any(dim=1, keepdim=True)
            matrix[rows] += decomposition.solve(stats.drift).mul_(nonzero * options.drift)
    if parts and not matrix.isfinite().all():
        raise SingularHessianError("the drift correction is not finite")
    weight = search(matrix, qspec, kernels, options)
    if parts and group_size:
        return search_with_feedback(matrix, weight, parts, kernels)
    return replace(weight, codes=round_with_feedback(matrix, weight, parts, kernels)) if parts else weight


def _searched_group_size(qspec: QuantSpec) -> int:
    """The group size, if `search_with_feedback` suits the scheme, and otherwise 0.

    A search gains most where few weights share a fine scale, and only on the values that it saw.
    """
    scheme, size = qspec.scheme, qspec.scheme.block[1]
    suits = scheme.offset or (gguf_type(scheme) and scheme.scale != "E8M0")
    whole_groups = scheme.grouped and GPTQ_BLOCK_COLUMNS % size == 0 and qspec.shape[1] % size == 0
    return size if suits and whole_groups and size <= _MAX_SEARCHED_GROUP and scheme.grid.bits < 8 else 0


def search_with_feedback(
    target: Tensor, weight: QuantizedWeight, parts: list[tuple[slice, Decomposition]], kernels: Kernels
) -> QuantizedWeight:
    """Like `round_with_feedback`, but each group's scale is searched again once earlier groups have changed its values.

    The decompositions must keep each group's columns together.
    """
    scheme, size = weight.scheme, weight.scheme.block[1]
    quantizer, packed = quantizer_for(scheme), weight.codes.clone()
    scales, offsets = weight.scales(kernels).clone(), weight.offsets(kernels)
    offsets = None if offsets is None else offsets.clone()
    for subset, decomposition in parts:
        order, upper = decomposition.order, decomposition.upper
        # What a column's rounding error costs, after the later columns have compensated for it.
        costs = (decomposition.roots / decomposition.roots.max()).square_()
        original = target[subset].T[order].contiguous()
        current, codes = original.clone(), torch.empty_like(original, dtype=torch.uint8)
        for index, group in enumerate((order[::size] // size).tolist()):
            block = slice(start := index * size, stop := start + size)
            values = current[block].T.contiguous()
            weights = ErrorWeights(importance=costs[block].expand_as(values).contiguous())
            scale, offset = quantizer.search_group(values, weight, subset, group, kernels, weights)
            scales[subset, group] = scale
            if offsets is not None and offset is not None:
                offsets[subset, group] = offset
                original[block].sub_(offset), current[block].sub_(offset)
            factor, scale = upper[block, block].contiguous(), scale.expand(size, -1).contiguous()
            codes[block], error = kernels.gptq_block(original[block], current[block], factor, scale, None, scheme.grid)
            # The errors replace the originals. Columns beyond this batch of columns get them all in one matmul.
            original[block], first = error, start - start % GPTQ_BLOCK_COLUMNS
            last = first + GPTQ_BLOCK_COLUMNS
            done, later = (block, slice(stop, last)) if stop < last else (slice(first, last), slice(last, None))
            current[later].addmm_(upper[done, later].T, original[done])
        packed[subset] = kernels.pack(codes[order.argsort()].T.contiguous(), scheme.grid.bits)
    return with_scales(replace(weight, codes=packed), scales, offsets, kernels)


def round_with_feedback(
    target: Tensor, weight: QuantizedWeight, parts: list[tuple[slice, Decomposition]], kernels: Kernels
) -> Tensor:
    """New packed codes for the rows that `parts` covers. The scales stay fixed, so no `g_idx` is needed."""
    scheme, (rows, columns) = weight.scheme, weight.shape
    grid, (height, width) = scheme.grid, scheme.block_for(weight.shape)
    block_row = torch.arange(rows, device=target.device) // height
    scales, offsets = weight.scales(kernels), None
    if weight.zero is not None:
        offsets = reference.value_of(kernels.unpack(weight.zero, scales.shape[1], grid.bits), grid)
    target = without_offsets(target, weight.offsets(kernels), scheme)
    packed = weight.codes.clone()
    for subset, decomposition in parts:
        order, upper = decomposition.order, decomposition.upper
        # Transposed to [in, rows], so that each column is contiguous.
        original = target[subset].T[order].contiguous()
        scale, offset = (None if each is None else each[block_row[subset]].T.contiguous() for each in (scales, offsets))
        assert scale is not None
        current, codes, groups = original.clone(), torch.empty_like(original, dtype=torch.uint8), order // width
        for start in range(0, columns, GPTQ_BLOCK_COLUMNS):
            block = slice(start, stop := start + GPTQ_BLOCK_COLUMNS)
            params = scale[groups[block]], None if offset is None else offset[groups[block]]
            factor = upper[block, block].contiguous()
            codes[block], error = kernels.gptq_block(original[block], current[block], factor, *params, grid)
            current[stop:].addmm_(upper[block, stop:].T, error)
        packed[subset] = kernels.pack(codes[order.argsort()].T.contiguous(), grid.bits)
    return packed
