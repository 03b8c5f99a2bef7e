"""The base class of the optimizers: shared options, the step loop, and loading state."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import cache
from numbers import Real
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from qconvert.errors import QConvertError, suggest
from qconvert.kernels.optim import reference as optim_reference
from qconvert.kernels.optim.rules import RULES, Hyperparameters, Moments, UpdateStep
from qconvert.kernels.quantize import runs_triton
from qconvert.training.moments import MomentKinds, ParamGroup, State, prepare_moments, restore_state

Parameters = Iterable[Tensor] | Iterable[ParamGroup] | Iterable[tuple[str, Tensor]]

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MIN_EPS = 1e-30
"""With eps=0, an element that never had a gradient would compute 0 / 0, and the NaN would reach its block's scale."""


class Options(TypedDict, total=False):
    """Keyword arguments of every optimizer. The last four exist only for compatibility with `torch.optim`."""

    state_bits: int
    min_8bit_size: int
    skip_zeros: bool
    max_unorm: float
    maximize: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


_DEFAULTS: Options = {"state_bits": 8, "min_8bit_size": 4096, "skip_zeros": False, "max_unorm": 0.0, "maximize": False}


class _Update(NamedTuple):
    step: UpdateStep
    parameter: Tensor
    gradient: Tensor
    moments: Moments
    state: State


def check_range(name: str, value: object, below: float = math.inf) -> None:
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(number, Real) or not 0 <= float(number) < below:
        limit = "" if below == math.inf else f" and below {below}"
        raise QConvertError(f"{name} must be a number, at least 0{limit}, not {value!r}.")


def _check_parameter(parameter: Tensor, gradient: Tensor) -> None:
    if parameter.dtype not in _FLOAT_DTYPES or gradient.dtype not in _FLOAT_DTYPES:
        found = gradient.dtype if parameter.dtype in _FLOAT_DTYPES else parameter.dtype
        raise QConvertError(f"Parameters and gradients must be float32, bfloat16 or float16, not {found}.")
    if parameter.layout != torch.strided or type(parameter).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise QConvertError(f"A parameter must be a plain dense tensor, not a {parameter.layout} {type(parameter)}.")
    if gradient.shape != parameter.shape or gradient.device != parameter.device:
        raise QConvertError("A parameter has changed its shape or device since its gradient was computed.")


@cache
def update_for(device: torch.device) -> Callable[[UpdateStep, Tensor, Tensor, Moments], None]:
    """The Triton update kernel if the device supports it, and the reference implementation otherwise."""
    if not runs_triton(device):
        return optim_reference.update
    from qconvert.kernels.optim import triton_ops

    return triton_ops.update


def _apply_updates(updates: list[_Update], device: torch.device) -> None:
    kernel = update_for(device)
    for step, parameter, gradient, moments, state in updates:
        contiguous = parameter.contiguous()
        if gradient.layout != torch.strided:
            gradient = gradient.to_dense()
        kernel(step, contiguous, gradient.contiguous(), moments)
        if contiguous is not parameter:
            parameter.copy_(contiguous)
        state["step"] += 1
    torch.autograd.graph.increment_version([update.parameter for update in updates])


class FusedOptimizer(torch.optim.Optimizer):
    """Updates each parameter with one fused kernel. Subclasses choose the update rule and its hyperparameters."""

    _NUM_BETAS = 2
    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf`, and leaves gradients alone

    def __init__(self, params: Parameters, options: Options, **defaults: object) -> None:
        for name in options.keys() - Options.__annotations__.keys():
            known = (*Options.__annotations__, *defaults)
            raise QConvertError(f"{type(self).__name__} has no option '{name}'. {suggest(name, known)}")
        super().__init__(params, {**defaults, **_DEFAULTS, **options})

    def _rule(self, group: ParamGroup) -> tuple[str, tuple[str, ...]]:
        """A key of RULES, and the names of that rule's moments in the optimizer's state."""
        raise NotImplementedError

    def _hyperparameters(self, group: ParamGroup, step_count: int) -> Hyperparameters:
        """The rule's coefficients for a parameter's step number `step_count`, which starts at 1."""
        raise NotImplementedError

    def _check_group(self, group: ParamGroup) -> None:
        if group["state_bits"] not in (8, 32):
            raise QConvertError(f"state_bits must be 8 or 32, not {group['state_bits']!r}.")
        for name in ("capturable", "differentiable"):
            if group.get(name):
                raise QConvertError(f"{type(self).__name__} cannot be {name}. Use torch's own optimizer for that.")
        for name in ("lr", "eps", "weight_decay", "momentum", "min_8bit_size", "max_unorm"):
            if name in self.defaults:
                check_range(name, group[name])
        if "betas" in self.defaults:
            if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != self._NUM_BETAS:
                raise QConvertError(f"{type(self).__name__} takes {self._NUM_BETAS} betas, not {group['betas']!r}.")
            for beta in group["betas"]:
                check_range("Each of betas", beta, below=1)

    def _moment_kinds(self, group: ParamGroup) -> MomentKinds:
        rule, names = self._rule(group)
        return dict(zip(names, RULES[rule], strict=True))

    def add_param_group(self, param_group: ParamGroup) -> None:
        self._check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def _update_step(self, group: ParamGroup, step_count: int, gain: float, tensor_gain: Tensor | None) -> UpdateStep:
        values = self._hyperparameters(group, step_count)
        values = values._replace(gain=-gain if group["maximize"] else gain, eps=max(values.eps, _MIN_EPS))
        seed = random.Random(step_count).getrandbits(31)
        options = bool(group["skip_zeros"]), float(group["max_unorm"])
        return UpdateStep(self._rule(group)[0], Hyperparameters(*map(float, values)), seed, *options, tensor_gain)

    def _prepare_updates(self, group: ParamGroup, gain: float, tensor_gain: Tensor | None) -> Iterator[_Update]:
        kinds = self._moment_kinds(group)
        steps: dict[tuple[int, torch.device], UpdateStep] = {}
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None or not parameter.numel():
                continue
            _check_parameter(parameter, gradient)
            state = self.state[parameter]
            step_count, device = key = state.setdefault("step", 0) + 1, parameter.device
            if key not in steps:
                device_gain = None if tensor_gain is None else tensor_gain.to(device)
                steps[key] = self._update_step(group, step_count, gain, device_gain)
            yield _Update(steps[key], parameter, gradient, prepare_moments(state, kinds, parameter, group), state)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, *, gradient_scale: float | Tensor = 1.0) -> Any:
        """Update every parameter that has a gradient, as if the gradient were multiplied by `gradient_scale`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if getattr(self, "found_inf", False):
            return loss
        divisor = getattr(self, "grad_scale", None)
        gain, tensor_gain = 1.0 if divisor is None else 1 / float(divisor), None
        if not isinstance(gradient_scale, Tensor):
            gain *= gradient_scale
        elif gradient_scale.numel() == 1:
            tensor_gain = gradient_scale.float().view(())
        else:
            raise QConvertError(f"gradient_scale must have one element, not {gradient_scale.numel()}.")

        # Everything is checked and allocated before any parameter is updated.
        updates: defaultdict[torch.device, list[_Update]] = defaultdict(list)
        for group in self.param_groups:
            for update in self._prepare_updates(group, gain, tensor_gain):
                updates[update.parameter.device].append(update)
        for device, batch in updates.items():
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                    raise QConvertError("CUDA graphs cannot capture this optimizer, which counts steps on the CPU.")
                _apply_updates(batch, device)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the moments outside torch's loader, which would cast them to each parameter's dtype."""
        states: dict[Tensor, State] = {}

        def extract_state(_: object, loaded: dict[str, Any]) -> dict[str, Any]:
            groups = [dict(group) for group in loaded["param_groups"]]
            saved_sizes, own_sizes = ([len(group["params"]) for group in side] for side in (groups, self.param_groups))
            if saved_sizes != own_sizes:
                raise QConvertError(f"The saved groups have {saved_sizes} parameters, instead of {own_sizes}.")
            for group, current in zip(groups, self.param_groups, strict=True):
                group.update({key: current.get(key, value) for key, value in self.defaults.items() if key not in group})
                self._check_group(group)
                for key, parameter in zip(group["params"], current["params"], strict=True):
                    if saved := loaded["state"].get(key):
                        states[parameter] = restore_state(saved, self._moment_kinds(group), parameter, group)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(extract_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)
