"""Module names, by which runtimes know layers."""

import re

from qconvert.models.architectures import FUSED_MODULES


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def fused_into(name: str) -> str | None:
    """The one module that servers make of this weight and its siblings."""
    parent, dot, module = module_of(name).rpartition(".")
    return f"{parent}{dot}{FUSED_MODULES[module]}" if module in FUSED_MODULES and name.endswith(".weight") else None


def from_block(module: str) -> str:
    """A module's name from its list of blocks on, as in `layers.3.mlp.fc1`. Runtimes rename only what is above."""
    match = re.search(r"[^.]+\.\d+\..*", module)
    return match[0] if match else module
