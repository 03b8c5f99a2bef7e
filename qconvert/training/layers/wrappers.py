"""Seeing a model as its checkpoint does, without the wrappers that training puts around it and its blocks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from qconvert.commands.load import unwrapped

_INNER = "_orig_mod", "_checkpoint_wrapped_module"
"""Where the wrappers of `torch.compile` and of activation checkpointing keep their module."""


def _inner(module: nn.Module) -> nn.Module:
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    names = ("module",) if parallel else _INNER
    return next((_inner(child) for name, child in module.named_children() if name in names), module)


@contextmanager
def bare(model: object, function: str) -> Iterator[nn.Module]:
    """The model with every wrapper off. They are put back at the end."""
    with ExitStack() as undo:

        def strip(module: nn.Module) -> nn.Module:
            inner = _inner(module)
            for name, child in inner._modules.items():
                if child is not None and (stripped := strip(child)) is not child:
                    undo.callback(inner._modules.__setitem__, name, child)
                    inner._modules[name] = stripped
            return inner

        yield strip(unwrapped(model, function))
