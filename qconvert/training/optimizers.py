"""8-bit optimizers. Each maps its options to the `Hyperparameters` of an update rule in `kernels/optim/`."""

import math
from typing import Unpack

from torch import Tensor

from qconvert.errors import QConvertError
from qconvert.kernels.optim.rules import Hyperparameters
from qconvert.training.fused_optimizer import FusedOptimizer, Options, Parameters, check_range
from qconvert.training.moments import ParamGroup

Rule = tuple[str, tuple[str, ...]]


def _lr_and_decay(group: ParamGroup, decoupled: bool) -> Hyperparameters:
    """lr, eps and weight decay, which is decoupled (as in AdamW) or added to the gradient as an L2 penalty."""
    lr, decay, eps = float(group["lr"]), group["weight_decay"], group.get("eps", 0.0)
    return (
        Hyperparameters(lr, eps=eps, decay_factor=1 - lr * decay)
        if decoupled
        else Hyperparameters(lr, eps=eps, l2=decay)
    )


def _adam_values(group: ParamGroup, step_count: int, decoupled: bool) -> Hyperparameters:
    beta1, beta2 = map(float, group["betas"][:2])
    return _lr_and_decay(group, decoupled)._replace(
        beta_a=beta1, rate_a=1 - beta1, weight_a=1 / (1 - beta1**step_count),
        beta_b=beta2, rate_b=1 - beta2, weight_b=(1 - beta2**step_count) ** -0.5,
    )  # fmt: skip


class Adam(FusedOptimizer):
    """`torch.optim.Adam`, with 8-bit or 32-bit state."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad,
            decoupled_weight_decay=decoupled_weight_decay,
        )  # fmt: skip

    def _rule(self, group: ParamGroup) -> Rule:
        names = "exp_avg", "exp_avg_sq"
        return ("amsgrad", (*names, "max_exp_avg_sq")) if group["amsgrad"] else ("adam", names)

    def _hyperparameters(self, group: ParamGroup, step_count: int) -> Hyperparameters:
        return _adam_values(group, step_count, group["decoupled_weight_decay"])


class AdamW(Adam):
    """`torch.optim.AdamW`, with 8-bit or 32-bit state."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)

    def _hyperparameters(self, group: ParamGroup, step_count: int) -> Hyperparameters:
        return _adam_values(group, step_count, decoupled=True)  # also after loading Adam's state


class SGD(FusedOptimizer):
    """`torch.optim.SGD`, with 8-bit or 32-bit momentum."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, options, lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov
        )

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        check_range("dampening", group["dampening"])
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise QConvertError("nesterov needs momentum above 0 and dampening of 0.")

    def _rule(self, group: ParamGroup) -> Rule:
        return ("momentum", ("momentum_buffer",)) if group["momentum"] else ("plain", ())

    def _hyperparameters(self, group: ParamGroup, step_count: int) -> Hyperparameters:
        momentum, nesterov = group["momentum"], group["nesterov"]
        return _lr_and_decay(group, decoupled=False)._replace(
            beta_a=momentum, rate_a=1 if step_count == 1 else 1 - group["dampening"],
            weight_a=momentum if nesterov else 1, weight_g=1 if nesterov else 0,
        )  # fmt: skip


class RMSprop(FusedOptimizer):
    """`torch.optim.RMSprop`, with 8-bit or 32-bit state."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, options, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum,
            centered=centered,
        )  # fmt: skip

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        check_range("alpha", group["alpha"], below=1)

    def _rule(self, group: ParamGroup) -> Rule:
        rule, names = ("centered", ("grad_var", "grad_avg")) if group["centered"] else ("rms", ("square_avg",))
        return (f"{rule}_momentum", (*names, "momentum_buffer")) if group["momentum"] else (rule, names)

    def _hyperparameters(self, group: ParamGroup, step_count: int) -> Hyperparameters:
        alpha = group["alpha"]
        return _lr_and_decay(group, decoupled=False)._replace(beta_a=alpha, rate_a=1 - alpha, beta_c=group["momentum"])


class Adagrad(FusedOptimizer):
    """`torch.optim.Adagrad`, with an 8-bit or 32-bit sum."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, options, lr=lr, lr_decay=lr_decay, weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value, eps=eps,
        )  # fmt: skip

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        for name in ("lr_decay", "initial_accumulator_value"):
            check_range(name, group[name])

    def _rule(self, group: ParamGroup) -> Rule:
        return "rms", ("sum",)

    def _hyperparameters(self, group: ParamGroup, step_count: int) -> Hyperparameters:
        values = _lr_and_decay(group, decoupled=False)
        return values._replace(lr=values.lr / (1 + (step_count - 1) * group["lr_decay"]), beta_a=1, rate_a=1)


class Lion(FusedOptimizer):
    """Steps by the sign of a mix of momentum and gradient, with decoupled weight decay."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, lr=lr, betas=betas, weight_decay=weight_decay)

    def _rule(self, group: ParamGroup) -> Rule:
        return "lion", ("exp_avg",)

    def _hyperparameters(self, group: ParamGroup, step_count: int) -> Hyperparameters:
        mix, keep = group["betas"]
        return _lr_and_decay(group, decoupled=True)._replace(
            weight_a=mix, weight_g=1 - mix, beta_a=keep, rate_a=1 - keep
        )


class AdEMAMix(FusedOptimizer):
    """AdamW plus `alpha` times a second, slow moving average of the gradient.

    `alpha` warms up from 0 over `t_alpha` steps. Over `t_beta3` steps, the slow average's half-life grows from that
    of the fast average to its final value.
    """

    _NUM_BETAS = 3

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, options, lr=lr, betas=betas, alpha=alpha, t_alpha=t_alpha, t_beta3=t_beta3, eps=eps,
            weight_decay=weight_decay,
        )  # fmt: skip

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        check_range("alpha", group["alpha"])
        for name in ("t_alpha", "t_beta3"):
            check_range(name, group[name] or 0)

    def _rule(self, group: ParamGroup) -> Rule:
        return "ademamix", ("exp_avg", "exp_avg_sq", "exp_avg_slow")

    def _hyperparameters(self, group: ParamGroup, step_count: int) -> Hyperparameters:
        (fast, _, slow), alpha = group["betas"], group["alpha"]
        if step_count < (group["t_alpha"] or 0):
            alpha = alpha * step_count / group["t_alpha"]
        if step_count < (group["t_beta3"] or 0) and fast < slow:
            start, end = (-1 / math.log(beta) if beta else 0.0 for beta in (fast, slow))
            slow = math.exp(-1 / (start + (end - start) * step_count / group["t_beta3"]))
        return _adam_values(group, step_count, decoupled=True)._replace(beta_c=slow, rate_c=1 - slow, weight_c=alpha)
