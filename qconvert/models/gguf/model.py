"""A model as a GGUF file describes it, and as transformers does."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from qconvert.checkpoint.placement import Placement
from qconvert.fields import Json

Shape = tuple[int, ...]


@dataclass(frozen=True)
class GgufModel:
    """What a GGUF file of a source model holds, apart from the tokenizer and the tensors' values."""

    architecture: str
    metadata: dict[str, Any]
    """`general.architecture` and that architecture's keys. An int is stored as u32, a float as f32, a list as i32."""
    placements: dict[str, Placement]
    """By source tensor."""
    dropped: dict[str, str] = field(default_factory=dict)
    """The reason for leaving out each of the other source tensors."""
    constants: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """F32 vectors that are computed from the config, such as `rope_freqs.weight`."""
    notes: tuple[str, ...] = ()
    """Sentences for the user about what the file lacks."""

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each GGUF tensor but the constants, in the file's order: embeddings, blocks, then the head."""
        shapes = {piece.name: piece.shape for placement in self.placements.values() for piece in placement.pieces}
        return {name: shapes[name] for name in sorted(shapes, key=_file_position)}


@dataclass(frozen=True)
class RestoredModel:
    """A GGUF file's model under transformers' names."""

    config: Json | None
    """The content of config.json, or None if the file does not determine one."""
    shapes: dict[str, Shape]
    """By transformers' tensor name, as are the placements."""
    placements: dict[str, Placement]
    notes: tuple[str, ...] = ()


def _file_position(name: str) -> tuple[int, str]:
    section = 0 if name.startswith(("token_", "position_embd")) else 2 if name.startswith("output") else 1
    return section, re.sub(r"\d+", lambda number: number[0].zfill(6), name)
