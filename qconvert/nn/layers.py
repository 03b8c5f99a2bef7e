"""The `forward` methods of quantized layers. Pickled models refer to these classes by name."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from qconvert.checkpoint.entry import TRANSPOSED
from qconvert.nn.lora import lora_of
from qconvert.nn.packed import FusedExperts, Packed, StackedExperts


class Linear(nn.Linear):
    _packed: dict[str, Packed]

    def forward(self, input: Tensor) -> Tensor:
        piece, parameters = self._packed["weight"].pieces[0], self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401 (`self.bias` is slow)
        return piece.operators.linear(input, piece.parts(self), bias)


class Embedding(nn.Embedding):
    _packed: dict[str, Packed]

    def forward(self, input: Tensor) -> Tensor:
        packed = self._packed["weight"]
        piece = packed.pieces[0]
        return piece.operators.rows(input, piece.parts(self), packed.dtype)


class Convolution(nn.Module):
    """Dequantizes the weight on each call, and runs torch's own convolution."""

    _packed: dict[str, Packed]
    _conv_forward: Callable[..., Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self._packed["weight"].decode(self, input.dtype), self.bias)


class Conv1D(nn.Module):
    """GPT-2's linear layer, whose weight is [in, out]."""

    _packed: dict[str, Packed]

    def forward(self, x: Tensor) -> Tensor:
        piece = self._packed["weight"].pieces[0]
        return piece.operators.linear(x, piece.parts(self), self._parameters["bias"])


class Experts(nn.Module):
    """A transformers MoE experts module. No shape depends on the routing, so torch.compile and CUDA graphs work."""

    _packed: dict[str, Any]
    _apply_gate: Any
    act_fn: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, top_k = top_k_index.shape
        x, expert = hidden_states.repeat_interleave(top_k, dim=0), top_k_index.reshape(-1)
        if self.has_gate:
            inner = self._apply_gate(self._project("gate_up_proj", x, expert))
        else:
            inner = self.act_fn(self._project("up_proj", x, expert))
        y = self._project("down_proj", inner, expert)
        weighted = y.view(tokens, top_k, y.shape[1]) * top_k_weights[..., None]
        return weighted.sum(dim=1).to(hidden_states.dtype)

    def _project(self, name: str, x: Tensor, expert: Tensor) -> Tensor:
        packed = self._packed[name]
        y: Tensor = packed.routed(self, x, expert)
        for factors in lora_of(self, name):
            y = y + (factors.transposed() if self.is_transposed else factors).routed(x, expert)
        if self.has_bias:  # the index `num_experts` means no expert, and has a routing weight of zero
            y = y + getattr(self, f"{name}_bias")[expert.clamp(max=packed.shape[0] - 1)]
        return y


def layer_for(module: nn.Module, base: type[nn.Module], packed: Mapping[str, Packed]) -> type[nn.Module] | None:
    """The class with a quantized `forward` for `module`. If None, its own `forward` runs on a `LazyWeight`."""
    if weight := packed.get("weight"):
        if issubclass(base, nn.Linear) and weight.is_matrix():
            return Linear
        if issubclass(base, nn.Embedding) and weight.is_matrix():
            return Embedding
        if base.forward in (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward):
            return Convolution
        if (base.__module__, base.__name__) == ("transformers.pytorch_utils", "Conv1D"):
            return Conv1D if weight.is_matrix(TRANSPOSED) else None
    if {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys() and hasattr(base, "_apply_gate"):
        both = packed.get("gate_up_proj" if module.has_gate else "up_proj"), packed.get("down_proj")
        if all(
            isinstance(one, FusedExperts | StackedExperts) and (one.view == TRANSPOSED) == bool(module.is_transposed)
            for one in both
        ):
            return Experts
    return None
