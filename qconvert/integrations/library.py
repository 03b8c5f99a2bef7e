"""How a model's library (transformers, diffusers or plain torch) maps a checkpoint's tensors to the model's."""

import warnings
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.errors import QConvertError
from qconvert.formatting import short_list
from qconvert.nn.matching import Match, Source, match
from qconvert.readers.quantized import QuantizedCheckpoint


class Library:
    """The behaviour for a plain torch module, which the subclasses for transformers and diffusers override."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def sources(self, entries: Mapping[str, ManifestEntry]) -> dict[str, Source]:
        """The manifest entries that make up each tensor, keyed by the tensor's name in the model."""
        return {name: Source.of(entry) for name, entry in entries.items()}

    def ties(self) -> Mapping[str, str]:
        """Maps the name of each tied weight to the name of the weight that it is tied to."""
        return {}

    def filter_ignored_keys(self, missing: Collection[str], unexpected: Collection[str]) -> tuple[set[str], set[str]]:
        """Drop the missing and unexpected keys that the library ignores when it loads this model."""
        return set(missing), set(unexpected)

    def rebuilt_buffers(self, module: nn.Module) -> dict[str, Tensor]:
        """Values for the module's meta-device buffers, where the library can recompute them."""
        return {}

    def mark_quantized(self) -> None:
        """Attach our quantizer to the model, so that the library treats it as quantized."""

    def unmark_quantized(self) -> None:
        """Remove the quantizer, after the model has been dequantized."""

    def match(self, entries: Mapping[str, ManifestEntry]) -> Match:
        matched = match(self.model, self.sources(entries), self.ties())
        if matched.decoded:
            warnings.warn(
                f"{type(self.model).__name__} cannot use {format_names(matched.decoded)} as quantized weights, "
                "so they are dequantized.",
                stacklevel=2,
            )
        return matched


def require_no_missing_keys(checkpoint: QuantizedCheckpoint, model: nn.Module, missing: Collection[str]) -> None:
    """Raise where `from_pretrained` would only warn and initialize the missing weights randomly."""
    if missing:
        name = type(model).__name__
        raise QConvertError(
            f"{checkpoint.path} does not fit {name}: it lacks {format_names(missing)}. "
            f"To initialize the missing weights randomly, use {name}.from_pretrained."
        )


def format_names(names: Collection[str]) -> str:
    """The first three names in sorted order, for a message."""
    return short_list(sorted(names), 3)
