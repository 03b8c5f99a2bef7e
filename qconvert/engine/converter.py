"""The work of a conversion that needs torch: one job from source bytes to output bytes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.checkpoint.header import Placed
from qconvert.checkpoint.record import KEPT_PART
from qconvert.checkpoint.staging import Staging
from qconvert.engine.device import Device
from qconvert.engine.measure import decoded_matrix, measure
from qconvert.engine.views import Rescaling, to_matrix
from qconvert.errors import QConvertError
from qconvert.kernels import Kernels
from qconvert.layouts import Layout
from qconvert.passes.pipeline import quantize_matrix
from qconvert.planning.plan import Job, Outcome
from qconvert.schemes.quality import Error
from qconvert.weight import TORCH_DTYPES


def finite_matrix(tensor: Tensor, source: Placed, view: str) -> Tensor:
    """The matrix to quantize, which must hold no NaN or Inf."""
    matrix = to_matrix(tensor, view)
    if not all(math.isfinite(end.item()) for end in torch.aminmax(matrix)):
        count = matrix.numel() - int(matrix.isfinite().sum())
        kinds = "NaN, Inf or beyond float32" if source.dtype == "F64" else "NaN or Inf"
        raise QConvertError(
            f"{source.file}: {source.name} has {count} value{'s that are' if count > 1 else ' that is'} {kinds}. "
            f"The checkpoint is probably damaged. To copy the tensor as it is: --skip '{source.name}'"
        )
    return matrix


@dataclass(frozen=True)
class Converter:
    device: Device
    layout: Layout
    vectors: Mapping[str, bytes]
    staging: Staging

    def __call__(self, job: Job) -> Outcome:
        tensor, source_checksum = self.device.load(job.source)
        with self.device.computing(job.source.name) as kernels:
            parts, error = self._convert(tensor, job, kernels)
        del tensor
        checksums = {}
        for key, target in job.targets.items():
            part = parts.pop(key)
            assert (part.dtype, part.shape, part.is_contiguous()) == (TORCH_DTYPES[target.dtype], target.shape, True)
            with self.staging.writing(target.file, target.offset) as sink:
                checksums[key] = self.device.store(part, sink)
        return job.finished(source_checksum, checksums, error)

    def _convert(self, tensor: Tensor, job: Job, kernels: Kernels) -> tuple[dict[str, Tensor], Error | None]:
        record = job.record
        fold = Rescaling.of(record.fold, self.vectors, tensor.device) if record.fold else None
        if record.form is None:
            assert fold is not None
            folded = fold.apply(tensor).to(tensor.dtype)
            if not torch.equal(folded.isfinite(), tensor.isfinite()):
                raise QConvertError(f"Folding column scales into {record.name} overflows it. Use --no-balance.")
            return {KEPT_PART: folded}, None

        source = finite_matrix(tensor, job.source, record.view)
        seed = job.seed if record.rounding == "stochastic" else None
        weight = quantize_matrix(fold.apply(source) if fold else source, record.form, job.choice.method, kernels, seed)
        found = measure(source, decoded_matrix(weight, fold, kernels), weight, fold, record.rounding, kernels)
        if not found.error.relative <= found.bound:
            storage = weight.scheme.scale if isinstance(weight.scheme.scale, str) else "quantized"
            other = "" if self.layout.holds_extras else "Use --layout native, or "
            raise QConvertError(
                f"{record.name} would come out with a relative error of {found.error.relative:.3g}, where "
                f"{weight.scheme.name} should give at most {found.bound:.3g}. Its values reach "
                f"{source.abs().max().item():.3g}, which {storage} scales cannot hold. {other}--skip '{record.name}'."
            )
        return self.layout.write(weight, kernels), found.error
