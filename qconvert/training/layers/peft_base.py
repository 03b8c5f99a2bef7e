"""Separating a PeftModel's base model from its adapters."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from qconvert.errors import QConvertError


def is_peft_model(model: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


@contextmanager
def without_adapters(model: Any) -> Iterator[nn.Module]:
    """The base model, with peft's layers temporarily replaced by those that they wrap."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    def strip(module: Any) -> Any:
        while isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            if isinstance(module, BaseTunerLayer) and module.merged:
                raise QConvertError("The adapter is merged into its base. Call unmerge_adapter or merge_and_unload.")
            module = module.base_layer if isinstance(module, BaseTunerLayer) else module.original_module
        for name, child in module._modules.items():
            if child is not None and (stripped := strip(child)) is not child:
                undo.callback(module._modules.__setitem__, name, child)
                module._modules[name] = stripped
        return module

    with ExitStack() as undo:
        yield strip(model.get_base_model())
