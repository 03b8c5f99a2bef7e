"""GPTQ (arXiv 2210.17323): later columns compensate for the rounding error of earlier ones.

With the Hessian as U D Uᵀ, U unit upper triangular, column j rounds `w[j] + Σ (w[i] - q[i]) U[i, j]` over i < j.
That is GPTQ's result from one Cholesky factor, without an inverse (LDLQ, arXiv 2307.13304).
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels, reference
from qconvert.kernels.quantize.blocks import GPTQ_BLOCK_COLUMNS, ErrorWeights, shape_of
from qconvert.kernels.trellis.reference import pack as pack_trellis
from qconvert.methods.activation_stats import ActivationStats, panels
from qconvert.methods.batching import experts_per_batch
from qconvert.methods.options import MethodOptions
from qconvert.methods.quantizers import quantizer_for, trellis
from qconvert.methods.quantizers.affine import without_offsets
from qconvert.methods.quantizers.scaled import with_scales
from qconvert.methods.rounding import search
from qconvert.schemes.gguf import gguf_type
from qconvert.schemes.grids import TrellisGrid
from qconvert.schemes.scheme import QuantSpec, Scheme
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


def _factor_in_place(hessian: Tensor) -> Tensor:
    """Overwrite a Hessian with the upper triangular R for which it is R Rᵀ, by a blocked Cholesky from the last column.

    The library's routine would take two more matrices of this size, and a workspace.
    """
    for panel in reversed(panels(len(hessian))):
        above, done = slice(panel.start), slice(panel.stop, None)
        hessian[: panel.stop, panel].addmm_(hessian[: panel.stop, done], hessian[panel, done].T, alpha=-1)
        hessian[panel, panel] = factor = cholesky(hessian[panel, panel].flip(0, 1)).flip(0, 1)
        if panel.start:
            solved = torch.linalg.solve_triangular(factor.T, hessian[above, panel], upper=False, left=False)
            hessian[above, panel], hessian[panel, above] = solved, 0
    return hessian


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
        order, hessian = ascending.flip(0), torch.empty_like(inputs.hessian, memory_format=torch.contiguous_format)
        for rows in panels(len(order)):
            torch.index_select(inputs.hessian[order[rows]], 1, order, out=hessian[rows])
        hessian.diagonal().add_(damping_term)
        upper = _factor_in_place(hessian)
        roots = upper.diagonal().clone()
        return cls(order, upper.div_(roots), roots)

    def solve(self, matrix: Tensor) -> Tensor:
        """`matrix` times the Hessian's inverse."""
        solved: Tensor = matrix[:, self.order]
        solved = torch.linalg.solve_triangular(self.upper.T, solved, upper=False, left=False, unitriangular=True)
        solved /= self.roots.square()
        solved = torch.linalg.solve_triangular(self.upper, solved, upper=True, left=False, unitriangular=True)
        return solved[:, self.order.argsort()]


Parts = Iterable[tuple[slice, Decomposition]]
"""Ranges of a matrix's rows, such as the experts of a stack, each with the decomposition for its inputs."""


def gptq(matrix: Tensor, qspec: QuantSpec, kernels: Kernels, options: MethodOptions) -> QuantizedWeight:
    """Correct `matrix` for drift in place, search for scales, and choose the codes with error feedback."""
    return gptq_many([matrix], qspec, kernels, [options])[0]


def gptq_many(
    matrices: Sequence[Tensor], qspec: QuantSpec, kernels: Kernels, options: Sequence[MethodOptions]
) -> list[QuantizedWeight]:
    """`gptq` on several matrices, such as a layer's experts, with one loop over the columns for many of them."""
    group_size, weights, problems = _searched_group_size(qspec), [], []
    for matrix, own in zip(matrices, options, strict=True):
        parts = _decompositions(own, group_size or 1)
        if own.drift and any(stats.drift is not None for stats in own.stats):
            _correct_drift(matrix, parts := list(parts), own)
        if qspec.scheme.is_trellis:  # its codes are too slow to find twice
            weight = trellis.round_except(matrix, qspec.scheme, kernels, [stats.rows for stats in own.stats])
        else:
            weight = search(matrix, qspec, kernels, own)
        if own.stats and group_size:
            weight = search_with_feedback(matrix, weight, parts, kernels)
        elif own.stats:
            problems.append(_problems(matrix, weight, parts, kernels))
        weights.append(weight)
    _solve(chain.from_iterable(problems), qspec.scheme, kernels)
    return weights


def _decompositions(options: MethodOptions, group_size: int) -> Parts:
    """They are computed when they are needed, because those of all the experts in a stack take gigabytes."""
    parts = ((s.rows, Decomposition.of(s, options.damping_term(s), group_size)) for s in options.stats)
    if options.factors is None:
        return parts
    options.factors[:] = options.factors or list(parts)
    return options.factors


def _correct_drift(matrix: Tensor, parts: Parts, options: MethodOptions) -> None:
    for stats, (rows, decomposition) in zip(options.stats, parts, strict=True):
        if stats.drift is not None:
            for panel in panels(len(stats.drift)):
                nonzero = matrix[rows][panel].any(dim=1, keepdim=True)
                matrix[rows][panel].add_(decomposition.solve(stats.drift[panel]).mul_(nonzero * options.drift))
    if not matrix.isfinite().all():
        raise SingularHessianError("the drift correction is not finite")


def _searched_group_size(qspec: QuantSpec) -> int:
    """The group size, if `search_with_feedback` suits the scheme, and otherwise 0.

    A search gains most where few weights share a fine scale, and only on the values that it saw.
    """
    scheme, size = qspec.scheme, qspec.scheme.block[1]
    suits = scheme.offset or (gguf_type(scheme) and scheme.scale != "E8M0")
    whole_groups = scheme.grouped and GPTQ_BLOCK_COLUMNS % size == 0 and qspec.shape[1] % size == 0
    return size if suits and whole_groups and size <= _MAX_SEARCHED_GROUP and scheme.grid.bits < 8 else 0


def search_with_feedback(target: Tensor, weight: QuantizedWeight, parts: Parts, kernels: Kernels) -> QuantizedWeight:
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


def round_with_feedback(target: Tensor, weight: QuantizedWeight, parts: Parts, kernels: Kernels) -> Tensor:
    """New packed codes for the rows that `parts` covers. The scales stay fixed, so no `g_idx` is needed."""
    weight = replace(weight, codes=weight.codes.clone())
    _solve(_problems(target, weight, parts, kernels), weight.scheme, kernels)
    return weight.codes


@dataclass(frozen=True)
class _Problem:
    """Rows that share a Hessian."""

    target: Tensor
    """[rows, in]."""
    scale: Tensor
    zero: Tensor | None
    """The scales and the zero points' values, [rows, groups]."""
    decomposition: Decomposition
    packed: Tensor
    """Where the codes go: these rows of the weight's."""


def _problems(target: Tensor, weight: QuantizedWeight, parts: Parts, kernels: Kernels) -> Iterator[_Problem]:
    scheme, grid = weight.scheme, weight.scheme.grid
    block_row = torch.arange(weight.shape[0], device=target.device) // scheme.block_for(weight.shape)[0]
    scales, zeros = weight.scales(kernels), None
    if weight.zero is not None:
        zeros = reference.value_of(kernels.unpack(weight.zero, scales.shape[1], grid.bits), grid)
    target = without_offsets(target, weight.offsets(kernels), scheme)
    for rows, decomposition in parts:
        if not scheme.is_trellis:
            zero = None if zeros is None else zeros[block_row[rows]]
            yield _Problem(target[rows], scales[block_row[rows]], zero, decomposition, weight.codes[rows])
        elif len(packed := weight.codes[bands := trellis.bands_within(rows, len(target))]):
            own_target, own_scales = trellis.band_rows(target, bands), trellis.band_rows(scales, bands)
            yield _Problem(own_target, own_scales, None, decomposition, packed)


def _solve(problems: Iterable[_Problem], scheme: Scheme, kernels: Kernels) -> None:
    for shape, alike in groupby(problems, lambda problem: shape_of(problem.target)):
        while batch := list(islice(alike, experts_per_batch(*shape))):
            _solve_together(batch, scheme, kernels)
            del batch


def _solve_together(batch: Sequence[_Problem], scheme: Scheme, kernels: Kernels) -> None:
    """Round problems of one shape with error feedback. They are stacked on a first axis of experts."""
    _, columns = shape = shape_of(batch[0].target)
    order, upper = _stacked([p.decomposition.order for p in batch]), _stacked([p.decomposition.upper for p in batch])
    expert = torch.arange(len(batch), device=order.device)[:, None]
    # Transposed to [experts, in, rows], so that each column is contiguous.
    original = _stacked([p.target for p in batch]).mT[expert, order].contiguous()
    scale = _stacked([p.scale for p in batch]).mT.contiguous()
    zero = _stacked([p.zero for p in batch if p.zero is not None]).mT.contiguous() if scheme.zero else None
    current, codes = original.clone(), torch.empty_like(original, dtype=torch.uint8)
    groups, grid = order // scheme.block_for(shape)[1], scheme.grid
    for start in range(0, columns, GPTQ_BLOCK_COLUMNS):
        block = slice(start, stop := start + GPTQ_BLOCK_COLUMNS)
        inputs = original[:, block].contiguous(), current[:, block].contiguous(), upper[:, block, block].contiguous()
        if isinstance(grid, TrellisGrid):
            codes[:, block], error = trellis.gptq_block(*inputs, scale, grid, kernels)
        else:
            params = scale[expert, groups[:, block]], None if zero is None else zero[expert, groups[:, block]]
            codes[:, block], error = kernels.gptq_block(*inputs, *params, grid)
        current[:, stop:].baddbmm_(upper[:, block, stop:].mT, error)
    del original, current
    codes = codes[expert, order.argsort()].mT.contiguous().view(-1, columns)
    packed = pack_trellis(codes, grid, kernels) if isinstance(grid, TrellisGrid) else kernels.pack(codes, grid.bits)
    for problem, own in zip(batch, packed.chunk(len(batch)), strict=True):
        problem.packed.copy_(own)


def _stacked(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]
