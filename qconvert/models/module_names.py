"""The names by which runtimes refer to layers."""

import re

from qconvert.models.architectures import FUSED_MODULES


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def fused_into(name: str) -> str | None:
    """The module into which vLLM and SGLang fuse this weight, if any."""
    parent, dot, module = module_of(name).rpartition(".")
    return f"{parent}{dot}{FUSED_MODULES[module]}" if module in FUSED_MODULES and name.endswith(".weight") else None


def from_block(module: str) -> str:
    """The name from the list of blocks onward, as in `layers.3.mlp.fc1`. Runtimes rename only the prefix."""
    match = re.search(r"[^.]+\.\d+\..*", module)
    return match[0] if match else module
