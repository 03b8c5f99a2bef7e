"""Removing DDP, `torch.compile` and activation checkpointing wrappers, so that names match the checkpoint's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from qconvert.commands.load import unwrapped

_WRAPPED_ATTRIBUTES = "_orig_mod", "_checkpoint_wrapped_module"
"""The attributes in which the `torch.compile` and activation checkpointing wrappers keep the wrapped module."""


def _unwrap(module: nn.Module) -> nn.Module:
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    names = ("module",) if parallel else _WRAPPED_ATTRIBUTES
    return next((_unwrap(child) for name, child in module.named_children() if name in names), module)


@contextmanager
def without_wrappers(model: object, function: str) -> Iterator[nn.Module]:
    """Temporarily remove all wrappers from the model and its submodules. `function` names the caller in errors."""
    with ExitStack() as undo:

        def strip(module: nn.Module) -> nn.Module:
            inner = _unwrap(module)
            for name, child in inner._modules.items():
                if child is not None and (stripped := strip(child)) is not child:
                    undo.callback(inner._modules.__setitem__, name, child)
                    inner._modules[name] = stripped
            return inner

        yield strip(unwrapped(model, function))
