"""The names by which runtimes refer to layers."""

import re


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def strip_model_prefix(module: str) -> str:
    """The name from the list of blocks onward, as in `layers.3.mlp.fc1`. Runtimes rename only the prefix."""
    match = re.search(r"[^.]+\.\d+\..*", module)
    return match[0] if match else module
