"""The calibration arguments of `quantize` and `tune`, validated. Does not import torch."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from qconvert.calibration.dataset import TextDataset
from qconvert.errors import QConvertError

SELF = "self"


class CalibrationInputs(NamedTuple):
    data: TextDataset | Iterable[object] | None
    """None means that the model generates its own calibration text."""
    model: object
    trust_remote_code: bool

    @classmethod
    def of(
        cls, calibration: object, model: object, trust_remote_code: bool, column: str | None = None
    ) -> "CalibrationInputs":
        data: TextDataset | Iterable[object] | None
        if calibration is None or (isinstance(calibration, str) and calibration == SELF):
            data = None
        elif isinstance(calibration, str | os.PathLike):
            data = TextDataset.read(calibration, column)
        elif isinstance(calibration, Mapping | bytes) or hasattr(calibration, "shape"):
            raise QConvertError("`calibration` takes several batches. Put a single one in a list.")
        elif isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__"):
            data = calibration  # type: ignore[assignment]
        else:
            raise QConvertError(f"`calibration` takes a file, '{SELF}' or batches, not {calibration!r}.")
        if column is not None and not isinstance(data, TextDataset):
            raise QConvertError("--column picks a column of a dataset. Give the dataset with --calibration.")
        return cls(data, model, trust_remote_code)
