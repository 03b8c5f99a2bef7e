"""What the optimizers share: their options, the walk over parameters, and loading state."""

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

from qconvert.errors import QConvertError, nearest
from qconvert.kernels.optim import reference as twin
from qconvert.kernels.optim.rules import RULES, Hyperparameters, Moments, UpdateStep
from qconvert.kernels.quantize import kernels_for, reference
from qconvert.training.moments import Group, Kinds, State, moments_of, restored

Parameters = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SMALLEST_EPS = 1e-30
"""Even with eps=0, an element that never had a gradient must not become 0 / 0 and spoil its block's scale."""


class Options(TypedDict, total=False):
    """The keywords of every optimizer. The last four are torch's choices of implementation, of which there is one."""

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


class _Job(NamedTuple):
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
    if parameter.dtype not in _FLOATS or gradient.dtype not in _FLOATS:
        found = gradient.dtype if parameter.dtype in _FLOATS else parameter.dtype
        raise QConvertError(f"Parameters and gradients must be float32, bfloat16 or float16, not {found}.")
    if parameter.layout != torch.strided or type(parameter).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise QConvertError(f"A parameter must be a plain dense tensor, not a {parameter.layout} {type(parameter)}.")
    if gradient.shape != parameter.shape or gradient.device != parameter.device:
        raise QConvertError("A parameter has changed its shape or device since its gradient was computed.")


@cache
def update_for(device: torch.device) -> Callable[[UpdateStep, Tensor, Tensor, Moments], None]:
    if kernels_for(device) is reference:
        return twin.update
    from qconvert.kernels.optim import triton_ops

    return triton_ops.update


def _run(jobs: list[_Job], device: torch.device) -> None:
    update = update_for(device)
    for step, parameter, gradient, moments, state in jobs:
        dense = parameter.contiguous()
        if gradient.layout != torch.strided:
            gradient = gradient.to_dense()
        update(step, dense, gradient.contiguous(), moments)
        if dense is not parameter:
            parameter.copy_(dense)
        state["step"] += 1
    torch.autograd.graph.increment_version([job.parameter for job in jobs])


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its rule and its moments, and works out the rule's numbers."""

    _BETAS = 2
    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf`, and leaves gradients alone

    def __init__(self, params: Parameters, options: Options, **defaults: object) -> None:
        for name in options.keys() - Options.__annotations__.keys():
            known = (*Options.__annotations__, *defaults)
            raise QConvertError(f"{type(self).__name__} has no option '{name}'. {nearest(name, known)}")
        super().__init__(params, {**defaults, **_DEFAULTS, **options})

    def _rule(self, group: Group) -> tuple[str, tuple[str, ...]]:
        """A key of RULES, and what the state calls that rule's moments."""
        raise NotImplementedError

    def _numbers(self, group: Group, count: int) -> Hyperparameters:
        """For a parameter's `count`th step, from 1."""
        raise NotImplementedError

    def _check(self, group: Group) -> None:
        if group["state_bits"] not in (8, 32):
            raise QConvertError(f"state_bits must be 8 or 32, not {group['state_bits']!r}.")
        for name in ("capturable", "differentiable"):
            if group.get(name):
                raise QConvertError(f"{type(self).__name__} cannot be {name}. Use torch's own optimizer for that.")
        for name in ("lr", "eps", "weight_decay", "momentum", "min_8bit_size", "max_unorm"):
            if name in self.defaults:
                check_range(name, group[name])
        if "betas" in self.defaults:
            count = self._BETAS
            if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != count:
                raise QConvertError(f"{type(self).__name__} takes {count} betas, not {group['betas']!r}.")
            for beta in group["betas"]:
                check_range("Each of betas", beta, below=1)

    def _kinds(self, group: Group) -> Kinds:
        rule, names = self._rule(group)
        return dict(zip(names, RULES[rule], strict=True))

    def add_param_group(self, param_group: Group) -> None:
        self._check({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def _step(self, group: Group, count: int, gain: float, factor: Tensor | None) -> UpdateStep:
        numbers = self._numbers(group, count)
        numbers = numbers._replace(gain=-gain if group["maximize"] else gain, eps=max(numbers.eps, _SMALLEST_EPS))
        seed = random.Random(count).getrandbits(31)
        options = bool(group["skip_zeros"]), float(group["max_unorm"])
        return UpdateStep(self._rule(group)[0], Hyperparameters(*map(float, numbers)), seed, *options, factor)

    def _jobs(self, group: Group, gain: float, factor: Tensor | None) -> Iterator[_Job]:
        kinds = self._kinds(group)
        steps: dict[tuple[int, torch.device], UpdateStep] = {}
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None or not parameter.numel():
                continue
            _check_parameter(parameter, gradient)
            state = self.state[parameter]
            count, device = key = state.setdefault("step", 0) + 1, parameter.device
            if key not in steps:
                steps[key] = self._step(group, count, gain, None if factor is None else factor.to(device))
            yield _Job(steps[key], parameter, gradient, moments_of(state, kinds, parameter, group), state)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, *, gradient_scale: float | Tensor = 1.0) -> Any:
        """Update every parameter that has a gradient, as if that were multiplied by `gradient_scale`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if getattr(self, "found_inf", False):
            return loss
        divisor = getattr(self, "grad_scale", None)
        gain, factor = 1.0 if divisor is None else 1 / float(divisor), None
        if not isinstance(gradient_scale, Tensor):
            gain *= gradient_scale
        elif gradient_scale.numel() == 1:
            factor = gradient_scale.float().view(())
        else:
            raise QConvertError(f"gradient_scale must be one number, not {gradient_scale.numel()}.")

        # Everything is checked and allocated before any parameter moves.
        jobs: defaultdict[torch.device, list[_Job]] = defaultdict(list)
        for group in self.param_groups:
            for job in self._jobs(group, gain, factor):
                jobs[job.parameter.device].append(job)
        for device, batch in jobs.items():
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                    raise QConvertError("A CUDA graph cannot hold this optimizer's step, which is counted on the host.")
                _run(batch, device)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, which would cast codes and float32 moments to the parameter's dtype, and so never sees them."""
        states: dict[Tensor, State] = {}

        def set_aside(_: object, whole: dict[str, Any]) -> dict[str, Any]:
            groups = [dict(group) for group in whole["param_groups"]]
            theirs, ours = ([len(group["params"]) for group in side] for side in (groups, self.param_groups))
            if theirs != ours:
                raise QConvertError(f"The saved groups have {theirs} parameters, and this optimizer's have {ours}.")
            for group, current in zip(groups, self.param_groups, strict=True):
                group.update({key: current.get(key, value) for key, value in self.defaults.items() if key not in group})
                self._check(group)
                for key, parameter in zip(group["params"], current["params"], strict=True):
                    if saved := whole["state"].get(key):
                        states[parameter] = restored(saved, self._kinds(group), parameter, group)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)
