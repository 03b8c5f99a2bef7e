"""Creating, checking and restoring the moments (such as `exp_avg`) in an optimizer's state.

A moment has its parameter's shape, and is contiguous whatever the parameter's strides. An 8-bit moment NAME holds
uint8 codes, and NAME_scale holds one float32 scale per block.
"""

import math
from typing import Any

import torch
from torch import Tensor

from qconvert.errors import QConvertError
from qconvert.kernels.optim.reference import encode
from qconvert.kernels.optim.rules import BLOCK, SECOND_MOMENT, Moments
from qconvert.schemes.grids import DYNAMIC
from qconvert.schemes.scheme import ceil_div

State = dict[str, Any]
ParamGroup = dict[str, Any]
MomentKinds = dict[str, int]
"""The name and kind (first or second) of each moment, in the order that the update rule expects."""


def _uses_8bit_state(parameter: Tensor, group: ParamGroup) -> bool:
    return bool(group["state_bits"] == 8 and parameter.numel() >= group["min_8bit_size"])


def _initialize(state: State, name: str, kind: int, parameter: Tensor, group: ParamGroup) -> None:
    value = group.get("initial_accumulator_value", 0.0)
    if _uses_8bit_state(parameter, group):
        code = 255 if value else 0 if kind == SECOND_MOMENT else DYNAMIC.values.index(0)
        blocks = ceil_div(parameter.numel(), BLOCK)
        state[f"{name}_scale"] = parameter.new_full((blocks,), math.sqrt(value), dtype=torch.float32)
        state[name] = parameter.new_full(parameter.shape, code, dtype=torch.uint8)
    else:
        state[name] = parameter.new_full(parameter.shape, value, dtype=torch.float32)


def _check_shape(name: str, values: Tensor, parameter: Tensor) -> None:
    if values.shape != parameter.shape:
        raise QConvertError(
            f"The optimizer's '{name}' has shape {tuple(values.shape)}, but its parameter has {tuple(parameter.shape)}."
        )


def prepare_moments(state: State, kinds: MomentKinds, parameter: Tensor, group: ParamGroup) -> Moments:
    """The (values, scales) of each moment, created on first use and moved to the parameter's device."""
    moments: Moments = []
    device = parameter.device
    for name, kind in kinds.items():
        if name not in state:
            _initialize(state, name, kind, parameter, group)
        values = state[name]
        scales = state[f"{name}_scale"] if values.dtype == torch.uint8 else None
        _check_shape(name, values, parameter)
        if values.device != device:
            values = state[name] = values.to(device)
        if scales is not None and scales.device != device:
            scales = state[f"{name}_scale"] = scales.to(device)
        moments.append((values, scales))
    return moments


def restore_state(saved: State, kinds: MomentKinds, parameter: Tensor, group: ParamGroup) -> State:
    """Copy state that qconvert or `torch.optim` saved to the parameter's device, quantizing it if needed."""

    def copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.detach().to(parameter.device, dtype, copy=True).contiguous()

    state: State = {"step": int(saved.get("step", 1))}  # torch's SGD stores no step count
    for name, kind in kinds.items():
        values, scales = saved.get(name), saved.get(f"{name}_scale")
        if not isinstance(values, Tensor):
            raise QConvertError(f"The saved state has no '{name}'. It is from another kind of optimizer.")
        _check_shape(name, values, parameter)
        if not values.is_floating_point():
            blocks = ceil_div(values.numel(), BLOCK)
            if values.dtype != torch.uint8 or not isinstance(scales, Tensor) or scales.shape != (blocks,):
                raise QConvertError(f"The saved '{name}' must be floats, or uint8 codes with {blocks} scales.")
            state[name], state[f"{name}_scale"] = copy(values, torch.uint8), copy(scales, torch.float32)
        elif scales is not None:
            raise QConvertError(f"The saved '{name}' held 8-bit codes, and has been cast to {values.dtype}.")
        elif _uses_8bit_state(parameter, group):
            codes, state[f"{name}_scale"] = encode(copy(values, torch.float32).view(-1), kind)
            state[name] = codes.view(parameter.shape)
        else:
            state[name] = copy(values, torch.float32)
    return state
