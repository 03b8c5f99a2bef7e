"""Reading a quantized checkpoint's tensors onto a device, and verifying their checksums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.errors import IntegrityError, QConvertError
from qconvert.execution.device import Device
from qconvert.kernels.quantize import Kernels
from qconvert.layouts.placement import kept_tensor
from qconvert.layouts.stacks import join_parts
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.reports.report import Problem
from qconvert.targets import Target
from qconvert.weights.measure import decoded_matrix
from qconvert.weights.quantized import TORCH_DTYPES, QuantizedWeight, saturating_cast
from qconvert.weights.views import FoldScales, from_matrix


@dataclass(frozen=True)
class TensorReader:
    converted: QuantizedCheckpoint
    device: Device

    def parts(self, entry: ManifestEntry) -> tuple[dict[str, Tensor], list[Problem]]:
        tensors, problems = {}, []
        for key, part in self.converted.parts[entry.name].items():
            tensors[key], checksum = self.device.load(part)
            if problem := self.converted.checksum_problem(entry, key, checksum):
                problems.append(problem)
        return tensors, problems

    def stacked_parts(self, entries: Sequence[ManifestEntry]) -> tuple[dict[str, Tensor], list[list[Problem]]]:
        """`parts` for entries that can be stacked. With several of them, each part has a leading axis for them."""
        if not entries[1:]:
            tensors, found = self.parts(entries[0])
            return tensors, [found]
        stored, tensors = [self.converted.parts[entry.name] for entry in entries], {}
        problems: list[list[Problem]] = [[] for _ in entries]
        for key in stored[0]:
            tensors[key], checksums = self.device.load_stack([parts[key] for parts in stored])
            for entry, checksum, found in zip(entries, checksums, problems, strict=True):
                if problem := self.converted.checksum_problem(entry, key, checksum):
                    found.append(problem)
        return tensors, problems

    def stacked_weight(
        self, entries: Sequence[ManifestEntry], parts: Mapping[str, Tensor], kernels: Kernels
    ) -> QuantizedWeight:
        """The entries' weights, stacked along the rows, from their `stacked_parts`."""
        target, qspec, count = self.converted.layout, entries[0].qspec, len(entries)
        if count == 1:
            return self.converted.weight(entries[0], parts, kernels)
        assert qspec and isinstance(target, Target)
        weight = target.codec.read(qspec.stacked(count), join_parts(parts, target.codec, qspec), kernels)
        return replace(weight, transform=replace(weight.transform, matrices=count))

    def verified_parts(self, entry: ManifestEntry) -> dict[str, Tensor]:
        parts, problems = self.parts(entry)
        if problems:
            raise IntegrityError(problems[0].message)
        return parts

    def weight(self, entry: ManifestEntry) -> QuantizedWeight:
        """A quantized weight from any layout. Folded scales are not undone."""
        parts = self.verified_parts(entry)
        with self.device.computing(entry.name) as kernels:
            return self.converted.weight(entry, parts, kernels)

    def fold(self, entry: ManifestEntry) -> FoldScales | None:
        return FoldScales.of(entry.fold, self.converted.vectors, self.device.torch) if entry.fold else None

    def tensor(self, entry: ManifestEntry, dtype: torch.dtype | None) -> Tensor:
        """The dequantized tensor, in its original shape and with folded scales undone. `dtype` applies to floats."""
        parts = self.verified_parts(entry)
        source_dtype = TORCH_DTYPES[entry.source.dtype]
        dtype = dtype if dtype is not None and source_dtype.is_floating_point else source_dtype
        with self.device.computing(entry.name) as kernels:
            fold = self.fold(entry)
            if entry.kept is not None:
                tensor = kept_tensor(entry, parts)
                tensor = fold.undo(tensor) if fold else tensor
                return _to_float16(tensor, entry) if dtype == torch.float16 != source_dtype else tensor.to(dtype)
            casts_to_half = dtype == torch.float16 != source_dtype
            if entry.qspec is None:
                matrix = self.converted.encoded[entry.name].matrix(parts, kernels)
            elif fold or casts_to_half:
                matrix = decoded_matrix(self.converted.weight(entry, parts, kernels), fold, kernels)
            else:
                return from_matrix(self.converted.weight(entry, parts, kernels).decode(kernels, dtype), entry)
            return from_matrix(_to_float16(matrix, entry) if casts_to_half else saturating_cast(matrix, dtype), entry)


def _to_float16(tensor: Tensor, entry: ManifestEntry) -> Tensor:
    """Cast to float16, raising on overflow. Huge mask values, such as `finfo.min`, may become infinite."""
    half, wide = tensor.half(), tensor.float()
    if (half.isinf() & (wide.abs() < 1e30)).any():
        raise QConvertError(f"{entry.name} has values beyond the range of float16. Ask for bfloat16 or float32.")
    return half
