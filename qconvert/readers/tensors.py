"""Reading a converted checkpoint's tensors onto a device, checksums checked."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.checkpoint.entry import KEPT_PART, Record
from qconvert.errors import IntegrityError, QConvertError
from qconvert.readers.checkpoint import Converted
from qconvert.reports.report import Problem
from qconvert.runtime.device import Device
from qconvert.weights.measure import decoded_matrix
from qconvert.weights.quantized import TORCH_DTYPES, QuantizedWeight, narrowed
from qconvert.weights.views import Rescaling, from_matrix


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

    def sound_parts(self, record: Record) -> dict[str, Tensor]:
        parts, problems = self.parts(record)
        if problems:
            raise IntegrityError(problems[0].message)
        return parts

    def weight(self, record: Record) -> QuantizedWeight:
        """A quantized tensor, whatever its layout, with any fold still in it."""
        parts = self.sound_parts(record)
        with self.device.computing(record.name) as kernels:
            return self.converted.weight(record, parts, kernels)

    def fold(self, record: Record) -> Rescaling | None:
        return Rescaling.of(record.fold, self.converted.vectors, self.device.torch) if record.fold else None

    def tensor(self, record: Record, dtype: torch.dtype | None) -> Tensor:
        """The ordinary tensor, in the source's shape and with any fold undone. `dtype` applies to floats."""
        parts = self.sound_parts(record)
        own = TORCH_DTYPES[record.source.dtype]
        dtype = dtype if dtype is not None and own.is_floating_point else own
        with self.device.computing(record.name) as kernels:
            fold = self.fold(record)
            if record.kept is not None:
                tensor = fold.undo(parts[KEPT_PART]) if fold else parts[KEPT_PART]
                return _half(tensor, record) if dtype == torch.float16 != own else tensor.to(dtype)
            halved = dtype == torch.float16 != own
            if record.form is None:
                matrix = self.converted.encoded[record.name].matrix(parts, kernels)
            elif fold or halved:
                matrix = decoded_matrix(self.converted.weight(record, parts, kernels), fold, kernels)
            else:
                return from_matrix(self.converted.weight(record, parts, kernels).decode(kernels, dtype), record)
            return from_matrix(_half(matrix, record) if halved else narrowed(matrix, dtype), record)


def _half(tensor: Tensor, record: Record) -> Tensor:
    """As float16, which a wider source may not fit. A mask's stand-in for minus infinity becomes the real one."""
    half, wide = tensor.half(), tensor.float()
    if (half.isinf() & (wide.abs() < 1e30)).any():
        raise QConvertError(f"{record.name} has values beyond the range of float16. Ask for bfloat16 or float32.")
    return half
