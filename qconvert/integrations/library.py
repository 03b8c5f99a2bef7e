"""What a model's library does to a checkpoint as it loads it. A plain torch module does next to nothing."""

import warnings
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.errors import QConvertError
from qconvert.formatting import short_list
from qconvert.nn.matching import Match, Source, match
from qconvert.readers.checkpoint import QuantizedCheckpoint


class Library:
    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def sources(self, entries: Mapping[str, ManifestEntry]) -> dict[str, Source]:
        """By the names that the model gives its tensors."""
        return {name: Source.of(entry) for name, entry in entries.items()}

    def ties(self) -> Mapping[str, str]:
        """For tensors that the model means to tie, those that they follow."""
        return {}

    def unexcused(self, missing: Collection[str], extra: Collection[str]) -> tuple[set[str], set[str]]:
        """Without the names that the library is known to do without."""
        return set(missing), set(extra)

    def rebuilt_buffers(self, module: nn.Module) -> dict[str, Tensor]:
        """Values for those of a module's buffers on the meta device that the library can work out."""
        return {}

    def mark(self) -> None:
        """Tell the library that the model has quantized layers."""

    def unmark(self) -> None:
        """Tell it that they are gone."""

    def match(self, entries: Mapping[str, ManifestEntry]) -> Match:
        found = match(self.model, self.sources(entries), self.ties())
        if found.decoded:
            warnings.warn(
                f"{type(self.model).__name__} cannot use {some(found.decoded)} as quantized, and holds floats instead.",
                stacklevel=2,
            )
        return found


def require_whole(converted: QuantizedCheckpoint, model: nn.Module, missing: Collection[str]) -> None:
    """For a model that its library has built, and for which it would only warn."""
    if missing:
        name = type(model).__name__
        raise QConvertError(
            f"{converted.path} does not fit {name}: it lacks {some(missing)}. "
            f"If the model may start without those, use {name}.from_pretrained."
        )


def some(names: Collection[str]) -> str:
    return short_list(sorted(names), 3)
