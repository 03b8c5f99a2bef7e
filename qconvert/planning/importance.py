"""Matches an importance matrix from llama.cpp, which goes by GGUF's names, to the source's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from qconvert.errors import QConvertError
from qconvert.formatting import short_list
from qconvert.planning.recipe import Recipe
from qconvert.planning.repacking import REPACK
from qconvert.planning.selection import TensorChoice

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Importance = NDArray[np.float32]
    """The mean squared input of each column [experts or 1, in]."""


class ImportanceSource(Protocol):
    @property
    def file(self) -> Path: ...

    @property
    def checksum(self) -> str: ...

    def for_weight(self, name: str, shape: tuple[int, ...]) -> Importance | None: ...


def require_imatrix_applies(recipe: Recipe) -> None:
    if recipe.layout != "gguf":
        raise QConvertError("--imatrix is for GGUF output. For other layouts, use --calibration.")
    if recipe.calibration:
        raise QConvertError("--imatrix takes the place of calibration, and awq and gptq need calibration. Drop one.")


def match_importance(
    imatrix: ImportanceSource, choices: Mapping[str, TensorChoice]
) -> tuple[dict[str, Importance], list[str]]:
    """The importance of each source tensor's columns, in the source's order, and notes for the user."""
    found, missing = {}, []
    for name, choice in choices.items():
        if not (choice.qspec and choice.placement) or choice.method in (REPACK, "rtn"):
            continue
        piece, width = choice.placement.pieces[0], choice.placement.width
        if (values := imatrix.for_weight(piece.name, piece.shape)) is None:
            missing += [piece.name] * (choice.role not in ("embedding", "head"))  # llama-imatrix leaves those out
            continue
        rows_per_expert = piece.shape[-2]
        first = piece.start // rows_per_expert
        values = values[first : first + max(1, piece.rows // rows_per_expert)]
        if order := choice.placement.column_order:
            values = values.reshape(len(values), *order[::-1], -1).swapaxes(1, 2)
        found[name] = values.reshape(-1, width).copy()
    if not found:
        raise QConvertError(
            f"No tensor would use {imatrix.file}. It must be made for this model, and goes with --method search."
        )
    return found, [f"The importance matrix has no entry for {short_list(missing, 3)}."] if missing else []
