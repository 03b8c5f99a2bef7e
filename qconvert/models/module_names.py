"""The names by which runtimes refer to layers."""

import re

HEAD, EMBEDDING = "lm_head", "embed_tokens"
"""The only names under which runtimes are known to load a quantized output head and token embedding."""
_VOCABULARY_WEIGHT = re.compile(rf"(?:[a-z_]+\.)*({HEAD}|{EMBEDDING})\.weight")


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def vocabulary_layer(name: str) -> str | None:
    """`HEAD` or `EMBEDDING`, if this is the weight of that layer."""
    match = _VOCABULARY_WEIGHT.fullmatch(name)
    return match[1] if match else None


def strip_model_prefix(module: str) -> str:
    """The name from the list of blocks onward, as in `layers.3.mlp.fc1`. Runtimes rename only the prefix."""
    match = re.search(r"[^.]+\.\d+\..*", module)
    return match[0] if match else module
