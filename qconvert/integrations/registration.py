"""An import hook that extends transformers, diffusers and peft when they are imported. Does not import torch."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_QUANTIZERS = {
    "transformers.quantizers.auto": "qconvert.integrations.transformers_quantizer",
    "diffusers.quantizers.auto": "qconvert.integrations.diffusers_quantizer",
    "peft.tuners.lora": "qconvert.integrations.peft_experts",
}
"""Maps a library's module, such as its quantizer registry, to ours that registers itself there on import."""


def _register(registry: str) -> None:
    # A library version that lacks our base classes must still be importable. It just cannot load our checkpoints.
    with suppress(ImportError, AttributeError):
        importlib.import_module(_QUANTIZERS[registry])


class _RegisteringLoader(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register(module.__name__)


class _RegistryFinder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _QUANTIZERS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)) and spec.loader:
                spec.loader = _RegisteringLoader(spec.loader)
                return spec
        return None


def register() -> None:
    sys.meta_path.insert(0, _RegistryFinder())
    for name in _QUANTIZERS.keys() & sys.modules.keys():
        _register(name)
