"""Lets peft's `target_parameters` adapt quantized parameters, such as the stacked experts of an MoE layer.

peft finds them among a module's parameters, and adds its update through torch's parametrizations. A quantized weight
has neither, and peft has no hook for this, so two of its methods are wrapped. They behave as before for other modules.
This module is imported while peft is being imported.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any

from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

_inject_adapter, _activate_lora = BaseTuner.inject_adapter, ParamWrapper._activate_lora


def _quantized_names(module: nn.Module) -> Sequence[str]:
    """In the order in which float experts define them, which determines the names in a saved adapter."""
    return sorted(vars(module).get("_packed", ()), key=lambda name: "down" in name)


@wraps(_inject_adapter)
def inject_adapter(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """List the quantized weights among the parameters while peft looks for its targets."""
    with ExitStack() as undo:
        for module in filter(_quantized_names, model.modules()):
            from qconvert.nn.modules import takes_lora

            for name in _quantized_names(module) if takes_lora(module) else ():
                module._parameters[name] = getattr(module, name)
                undo.callback(module._parameters.pop, name, None)
        return _inject_adapter(self, model, *args, **kwargs)


@wraps(_activate_lora)
def activate_lora(self: Any, active_adapters: Sequence[str]) -> AbstractContextManager[object]:
    is_quantized = self.parameter_name in _quantized_names(self.get_base_layer())
    return (_with_factors if is_quantized else _activate_lora)(self, active_adapters)


@contextmanager
def _with_factors(wrapper: Any, adapters: Sequence[str]) -> Iterator[None]:
    from qconvert.nn.lora import LoraFactors, with_lora

    experts, factors = wrapper.num_experts, []
    for adapter in (adapter for adapter in adapters if adapter in wrapper.lora_A):
        down, up = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight * wrapper.scaling[adapter]
        pair = LoraFactors(up.view(len(up), -1, experts).permute(2, 0, 1), down.view(experts, -1, down.shape[1]))
        # Unless peft has swapped them, it takes a stack's axes to be [experts, in, out].
        is_reversed = wrapper.get_param().ndim == 3 and not getattr(wrapper, "_did_swap_in_out_features", False)
        factors.append(pair.transposed() if is_reversed else pair)
    with with_lora(wrapper.get_base_layer(), wrapper.parameter_name, factors):
        yield


BaseTuner.inject_adapter, ParamWrapper._activate_lora = inject_adapter, activate_lora
