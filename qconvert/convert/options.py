"""The options of `quantize`, parsed."""

from dataclasses import dataclass
from pathlib import Path

from qconvert.calibration.inputs import CalibrationInputs
from qconvert.planning.importance import ImportanceSource
from qconvert.planning.recipe import Recipe


@dataclass(frozen=True)
class QuantizeOptions:
    recipe: Recipe
    """The options that determine the output, and that its manifest records."""
    calibration: CalibrationInputs
    max_memory: int | None = None
    dry_run: bool = False
    write_recipe: Path | None = None
    resume: bool = False
    overwrite: bool = False
    imatrix: ImportanceSource | None = None
    writes_card: bool = True
    """False for a pipeline's components, which share the pipeline's model card."""
