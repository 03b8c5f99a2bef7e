"""Trainable parametrizations of the stored tensors.

Each parameter is an offset in units of the tensor's quantization error: a value of 1 changes the tensor about as much
as quantization did. So one learning rate suits every scheme, model and kind of parameter.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from qconvert.kernels.quantize import Kernels, reference
from qconvert.kernels.quantize.blocks import broadcast_blocks
from qconvert.methods.quantizers.scaled import quantize_scales
from qconvert.schemes.scheme import Scheme
from qconvert.weights.quantized import QuantizedWeight, stored_scale

MAX_OFFSET = 2.5
"""The limit on an offset, in units. With the unit limits below, scales keep their signs and norms pass `verify`."""
_MAX_UNIT, _MAX_NORM_UNIT = 0.3, 0.15


class Offset:
    """The tensor `start + parameter * unit`, where `parameter` is trained from zero."""

    def __init__(self, start: Tensor, unit: Tensor) -> None:
        self._start, self._unit, self._dtype = start.float(), unit, start.dtype
        self.parameter = torch.zeros_like(self._start, requires_grad=True)

    @classmethod
    def relative(cls, start: Tensor, error: float) -> "Offset":
        return cls(start, start.float().abs() * min(error, _MAX_UNIT))

    @classmethod
    def of_norm(cls, start: Tensor, error: float) -> "Offset":
        """The unit has a floor, so that elements near zero can move too: some norms multiply by 1 + w."""
        size = start.float().abs()
        return cls(start, (size + size.mean() / 4) * min(error, _MAX_NORM_UNIT))

    def value(self) -> Tensor:
        return torch.addcmul(self._start, self.parameter, self._unit)

    def stored(self) -> Tensor:
        return self.value().detach().to(self._dtype)


class TrainedWeight:
    """A quantized matrix with trainable scales, column scales and low-rank factors. `source` also trains the codes."""

    def __init__(
        self, weight: QuantizedWeight, error: float, source: Tensor | None, kernels: Kernels, shared: bool = False
    ) -> None:
        """`shared` freezes a per-tensor scale that fused layers have in common."""
        self._weight, self._kernels, scheme = weight, kernels, weight.scheme
        scales = weight.scales(kernels)
        self._ones = scales.new_ones(scales.shape)
        self._zero = None if weight.zero is None else kernels.unpack(weight.zero, scales.shape[1], scheme.grid.bits)
        fixed = scheme.scale == "E8M0" or (shared and not isinstance(scheme.scale, Scheme))
        self._scale = Offset.relative(scales, 0.0 if fixed else error)
        self._extras = {key: Offset.relative(tensor, error) for key, tensor in weight.transform.tensors().items()}
        if weight.up is not None and weight.down is not None:
            error_norm = error * self._scaled(self._grid_values(weight.codes), scales).norm()
            for key, factor, other, side in (("up", weight.up, weight.down, 0), ("down", weight.down, weight.up, 1)):
                unit = error_norm / (other.float().norm() * math.sqrt(weight.shape[side]))
                self._extras[key] = Offset(factor, unit.nan_to_num(0, 0))
        self.offsets = [self._scale, *self._extras.values()]

        self.latent, self.latent_unit = None, 0.0
        if source is not None and not scheme.is_trellis:  # one trellis code cannot change alone
            values = self._grid_values(weight.codes)
            self.latent = self._initial_latent(source, scales, values).requires_grad_()
            self.latent_unit = error * values.square().mean().sqrt().item()

    def _grid_values(self, codes: Tensor) -> Tensor:
        """The codes' grid values [out, in], minus the zero point and before scaling."""
        return replace(self._weight, codes=codes).decode_codes(self._ones, self._kernels, torch.float32)

    def _codes(self, values: Tensor) -> Tensor:
        return self._kernels.encode(values.detach(), self._weight.scheme, self._ones, self._zero)

    def _initial_latent(self, source: Tensor, scales: Tensor, values: Tensor) -> Tensor:
        """The source in grid units wherever that rounds to the stored code, and the code's value elsewhere."""
        weight = self._weight
        matrix = weight.transform.apply(source.float())
        if weight.up is not None and weight.down is not None:
            matrix = torch.addmm(matrix, weight.up.float(), weight.down.float(), alpha=-1)
        wanted = matrix * broadcast_blocks(reference.safe_reciprocal(scales), weight.scheme, weight.shape)
        return torch.where(self._grid_values(self._codes(wanted)) == values, wanted, values)

    def _scaled(self, values: Tensor, scales: Tensor) -> Tensor:
        (rows, columns), (height, width) = self._weight.shape, self._weight.scheme.block_for(self._weight.shape)
        if ragged := rows % height or columns % width:
            values = torch.nn.functional.pad(values, (0, -columns % width, 0, -rows % height))
        scaled = (values.view(len(scales), height, -1, width) * scales[:, None, :, None]).view(values.shape)
        return scaled[:rows, :columns].contiguous() if ragged else scaled

    def _stored_scale(self, scales: Tensor) -> Tensor | QuantizedWeight:
        """Second-level scales are not trained, because layers that a runtime fuses must share them."""
        storage, old = self._weight.scheme.scale, self._weight.scale
        if not isinstance(storage, Scheme):
            return stored_scale(reference.round_scale(scales, storage), storage)
        assert isinstance(old, QuantizedWeight)
        return quantize_scales(old.scales(self._kernels), scales, storage, self._kernels)

    def value(self) -> Tensor:
        """The dequantized value of `stored()`, with straight-through gradients for each rounding."""
        scales = self._scale.value()
        if isinstance(self._weight.scale, QuantizedWeight):  # quantized scales are coarse enough to simulate
            rounded = replace(self._weight, scale=self._stored_scale(scales.detach())).scales(self._kernels)
            scales = _StraightThrough.apply(scales, rounded)  # type: ignore[no-untyped-call]
        if self.latent is None:
            values = self._grid_values(self._weight.codes)
        else:
            values = _StraightThrough.apply(self.latent, self._grid_values(self._codes(self.latent)))  # type: ignore[no-untyped-call]
        return self._with_extras(Offset.value).apply_corrections(self._scaled(values, scales))

    def _with_extras(self, read: Callable[[Offset], Tensor]) -> QuantizedWeight:
        """The weight with its trained transform and low-rank factors."""
        extras = {key: read(offset) for key, offset in self._extras.items()}
        up, down = extras.pop("up", None), extras.pop("down", None)
        return replace(self._weight, transform=replace(self._weight.transform, **extras), up=up, down=down)  # type: ignore[arg-type]

    def stored(self) -> QuantizedWeight:
        codes = self._weight.codes if self.latent is None else self._codes(self.latent)
        return replace(self._with_extras(Offset.stored), codes=codes, scale=self._stored_scale(self._scale.stored()))


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: object, exact: Tensor, rounded: Tensor) -> Tensor:
        return rounded

    @staticmethod
    def backward(context: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
