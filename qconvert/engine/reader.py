"""Reading a converted checkpoint's tensors onto a device, checksums checked."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.checkpoint.record import KEPT_PART, Record
from qconvert.converted import Converted
from qconvert.engine.device import Device
from qconvert.engine.views import Rescaling, from_matrix
from qconvert.errors import IntegrityError
from qconvert.reports.report import Problem
from qconvert.weight import TORCH_DTYPES, narrowed


@dataclass(frozen=True)
class Reader:
    converted: Converted
    device: Device

    def parts(self, record: Record) -> tuple[dict[str, Tensor], list[Problem]]:
        tensors, problems = {}, []
        for key, part in self.converted.parts[record.name].items():
            tensors[key], checksum = self.device.load(part)
            if problem := self.converted.checksum_problem(record, key, checksum):
                problems.append(problem)
        return tensors, problems

    def fold(self, record: Record) -> Rescaling | None:
        return Rescaling.of(record.fold, self.converted.vectors, self.device.torch) if record.fold else None

    def tensor(self, record: Record, dtype: torch.dtype | None) -> Tensor:
        """The ordinary tensor, in the source's shape and with any fold undone. `dtype` applies to floats."""
        parts, problems = self.parts(record)
        if problems:
            raise IntegrityError(problems[0].message)
        own = TORCH_DTYPES[record.source.dtype]
        dtype = dtype if dtype is not None and own.is_floating_point else own
        with self.device.computing(record.name) as kernels:
            fold = self.fold(record)
            if record.form is None:
                return (fold.undo(parts[KEPT_PART]) if fold else parts[KEPT_PART]).to(dtype)
            weight = self.converted.layout.read(record.form, parts, kernels)
            if fold:
                return from_matrix(narrowed(fold.undo(weight.decode(kernels)), dtype), record)
            return from_matrix(weight.decode(kernels, dtype), record)
