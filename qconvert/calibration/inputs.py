"""The calibration arguments of `quantize` and `tune`, validated. Does not import torch."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.samples import Samples
from qconvert.checkpoint.source import PathLike
from qconvert.errors import QConvertError

SELF = "self"


class CalibrationInputs(NamedTuple):
    data: TextDataset | Samples | Iterable[object] | None
    """None means that the model generates its own calibration text."""
    model: object
    trust_remote_code: bool

    @classmethod
    def of(
        cls, calibration: object, model: object, trust_remote_code: bool, column: str | None = None,
        samples: PathLike | None = None,
    ) -> "CalibrationInputs":  # fmt: skip
        if samples is not None:
            if calibration is not None:
                raise QConvertError("Give --calibration or --samples, not both.")
            if not isinstance(samples, str | os.PathLike):
                raise QConvertError("`samples` takes a file or a folder. Give batches as `calibration`.")
            return cls(Samples.read(samples, column), model, trust_remote_code)
        data: TextDataset | Iterable[object] | None
        if calibration is None or names_self(calibration):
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


def names_self(value: object) -> bool:
    """In another letter case, the word yields to a file of that name."""
    return isinstance(value, str) and (value == SELF or (value.lower() == SELF and not Path(value).exists()))
