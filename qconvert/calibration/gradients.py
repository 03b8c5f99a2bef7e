"""How much the model's output depends on each row of each weight, from a backward pass that loads one block at a time.

The gradient that enters at the logits is random, with the Fisher information of the model's own predictions as its
covariance. Half of its squared product with a small change in a layer's output is then, on average, the KL divergence.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.checkpoint import checkpoint

from qconvert.calibration.blockwise_model import BlockwiseModel, MaterializedBlock, RowRange
from qconvert.calibration.forward_threads import Call, intercepted
from qconvert.calibration.observer import matmuls
from qconvert.errors import QConvertError, first_line

_MAX_TOKENS = 2048
"""Of one batch of text. Its logits, and the input of every block, are held at once."""
_LOGIT_COPIES = 4
_MAX_TOKEN_RATIO = 1000
"""Caps a token's squared gradient, relative to the median. A norm has a huge one at a token whose embedding is zero."""
_FLOOR = 0.05
"""Added to every row, as a fraction of a typical one, for the experts and tokens that a few batches miss."""


class NoGradientsError(Exception):
    """The backward pass is not possible. The message says why."""


@dataclass(frozen=True)
class Gradients:
    """Float64 [rows] by the source tensor's name: squared gradients, summed over tokens, for each prediction."""

    outputs: Mapping[str, Tensor] = field(default_factory=dict)
    """At the row's output in a matmul or a convolution."""
    lookups: Mapping[str, Tensor] = field(default_factory=dict)
    """At an element of the row, where an embedding looks it up."""


def output_gradients(
    weights: BlockwiseModel, calls: Sequence[Call], is_text: bool, spare_bytes: int | None, device: torch.device
) -> Gradients:
    """`spare_bytes` is the memory that may be used beyond that of calibration, if there is a limit."""
    recorder, generator, predictions = _Recorder(weights), torch.Generator(device).manual_seed(0), 0
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(intercepted(weights.model, weights.blocks, recorder.forward))
        if device.type == "cuda":  # the backward pass of fused attention is not deterministic
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for binding in weights.bindings:
            for slot in (binding.slot, *binding.tied):
                if isinstance(slot.module, nn.Embedding):
                    hook = partial(recorder.look_up, binding.source.entries[0].name)
                    stack.enter_context(slot.module.register_forward_hook(hook))
        try:
            for call in calls:
                call = _fewer_sequences(call, weights, spare_bytes) if is_text else call
                output, gradient, count = _random_gradient(call.copied()(), generator)
                with recorder:
                    output.backward(gradient)  # type: ignore[no-untyped-call]
                predictions += count
                del output, gradient
        except (QConvertError, RuntimeError) as error:  # a model may not be differentiable, or memory may run out
            cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
            raise NoGradientsError(f"the backward pass failed ({first_line(cause)})") from None

    def means(sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not all(rows.isfinite().all() for rows in sums.values()):
            raise NoGradientsError("the gradients are not finite")
        typical = {name: rows[rows > 0].median().minimum(rows.mean()) for name, rows in sums.items() if rows.any()}
        return {name: (sums[name] + _FLOOR * level) / predictions for name, level in typical.items()}

    return Gradients(means(recorder.outputs), means(recorder.lookups))


def _fewer_sequences(call: Call, weights: BlockwiseModel, spare_bytes: int | None) -> Call:
    model: Any = weights.model
    length, (vocabulary, width) = call.keywords["input_ids"].shape[1], model.get_input_embeddings().weight.shape
    count = max(1, _MAX_TOKENS // length)
    if spare_bytes is not None:
        count = min(count, spare_bytes // (4 * length * (_LOGIT_COPIES * vocabulary + len(weights.blocks) * width)))
    if count < 1:
        raise NoGradientsError("the backward pass does not fit in --max-memory")
    return Call(call.function, (), {key: ids[:count] for key, ids in call.keywords.items()})


def _random_gradient(result: object, generator: torch.Generator) -> tuple[Tensor, Tensor, int]:
    """An output, the gradient to give it, and the number of predictions in it.

    An output that is not logits is taken as the mean of a Gaussian whose variance is the output's mean square.
    """
    logits = result.get("logits") if isinstance(result, Mapping) else None
    outputs = [leaf for leaf in tree_leaves([logits, result]) if isinstance(leaf, Tensor) and leaf.requires_grad]
    if not outputs:
        raise NoGradientsError("the model's output has no gradient")
    output = outputs[0]
    values = output.detach().float()
    signs = torch.empty_like(values).bernoulli_(generator=generator).mul_(2).sub_(1)
    if output is not logits or output.shape[-1] == 1:
        return output, signs.div_(values.square().mean().sqrt()).to(output.dtype), output.numel()
    probabilities = values.softmax(dim=-1)
    noise = signs.mul_(probabilities.sqrt())
    noise.sub_(probabilities.mul_(noise.sum(dim=-1, keepdim=True)))
    return output, noise.to(output.dtype), output.numel() // output.shape[-1]


class _Recorder(TorchDispatchMode):
    """Runs each block with activation checkpointing, and watches the matmuls of the backward pass."""

    def __init__(self, weights: BlockwiseModel) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.outputs: dict[str, Tensor] = {}
        self.lookups: dict[str, Tensor] = {}
        self._weights, self._inside = weights, False
        self._heights = {e.name: e.qspec.shape[0] for b in weights.bindings for e in b.source.entries if e.qspec}
        self._block: MaterializedBlock | None = None
        """The block that ran last. In the backward pass, it has just been recomputed."""

    def forward(self, module: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if self._inside or next(module.parameters(), None) is None:
            return forward(*arguments, **keywords)
        leaves, structure = tree_flatten((arguments, keywords))
        floats = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        if floats and not any(leaves[i].requires_grad for i in floats):
            leaves[floats[0]] = _differentiable(leaves[floats[0]])

        def run(*leaves: Any) -> Any:
            self._block, self._inside = None, True
            try:
                with self._weights.materialized(module) as self._block:
                    arguments, keywords = tree_unflatten(leaves, structure)
                    return forward(*arguments, **keywords)
            finally:
                self._inside = False

        return checkpoint(run, *leaves, use_reentrant=False)

    def look_up(self, name: str, module: nn.Embedding, arguments: Sequence[Any], output: Tensor) -> Tensor:
        if name not in self._heights or not arguments:
            return output
        ids = arguments[0].flatten()
        gain = output.float().square().sum() / module.weight[ids].float().square().sum()  # some models scale the rows

        def record(gradient: Tensor) -> None:
            squares = gradient.float().square().mean(dim=-1).flatten() * gain
            self._sums(self.lookups, name).index_add_(0, ids.cpu(), squares.double().cpu())

        (output := _differentiable(output)).register_hook(record)  # type: ignore[no-untyped-call]
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._block is None or self._inside:
            return result
        if func is torch.ops.aten.convolution_backward.default:
            self._add(self._block.row_ranges(args[2]), args[0].movedim(1, -1).flatten(0, -2))
        # The gradient of a layer's input is `gradient @ weight`, where the forward pass had `x @ weight.T`.
        for transposed, _, gradient, _ in matmuls(func, args, result):
            if transposed.dim() == 2 and (row_ranges := self._block.row_ranges(transposed.T)):
                self._add(row_ranges, gradient())
        return result

    def _add(self, row_ranges: Sequence[RowRange], gradient: Tensor) -> None:
        assert self._block
        squares = gradient.float().square()
        if not (by_token := squares.sum(dim=1)).any():
            return
        kept = (_MAX_TOKEN_RATIO * by_token[by_token != 0].median() / by_token).clamp_(max=1)
        squares, first = (kept @ squares).double().cpu(), 0
        for name, start, stop in row_ranges:
            for stored in self._heights.keys() & {name, *self._block.copies.get(name, ())}:
                self._sums(self.outputs, stored)[start:stop] += squares[first : first + stop - start]
            first += stop - start

    def _sums(self, sums: dict[str, Tensor], name: str) -> Tensor:
        if name not in sums:
            sums[name] = torch.zeros(self._heights[name], dtype=torch.float64)
        return sums[name]


def _differentiable(tensor: Tensor) -> Tensor:
    """A copy that starts a graph. It is no leaf, so the model may change it in place."""
    return tensor.detach().requires_grad_().clone()
