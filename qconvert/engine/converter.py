"""The work of a conversion that needs torch: one job from source bytes to output bytes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.checkpoint.files import checksum
from qconvert.checkpoint.header import Placed
from qconvert.checkpoint.record import KEPT_PART, ROWS_FIRST
from qconvert.checkpoint.staging import Staging
from qconvert.engine.device import Device
from qconvert.engine.measure import decoded_matrix, error_between, measure
from qconvert.engine.views import Rescaling, to_matrix
from qconvert.errors import QConvertError
from qconvert.kernels import Kernels
from qconvert.layouts import Layout
from qconvert.layouts.encoded import Encoded
from qconvert.passes.pipeline import quantize_matrix
from qconvert.passes.recast import recast
from qconvert.planning.plan import Job, Outcome
from qconvert.planning.repacking import REPACK
from qconvert.schemes.quality import Error
from qconvert.weight import TORCH_DTYPES, QuantizedWeight

_SCALE_ROUNDING = 2.0**-8
"""The most that repacking may lose, where a layout stores scales in a narrower float."""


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
    vectors: dict[str, bytes]
    outer_scales: dict[str, float]
    staging: Staging

    def __call__(self, job: Job) -> Outcome:
        return self.write(job, *(self._repacked(job) if job.choice.method == REPACK else self._converted(job)))

    def outer_scale(self, name: str) -> Tensor | None:
        if name not in self.outer_scales:
            return None
        return torch.full((1, 1), self.outer_scales[name], dtype=torch.float32, device=self.device.torch)

    def write(self, job: Job, parts: dict[str, Tensor], source_checksum: str, error: Error | None) -> Outcome:
        constants = self.layout.constants(job.record, job.record.form) if job.record.form else {}
        checksums = {}
        for key, target in job.targets.items():
            with self.staging.writing(target.file, target.offset) as sink:
                if key in constants:
                    sink(0, memoryview(constants[key].data))
                    checksums[key] = checksum(constants[key].data)
                    continue
                part, dtype = parts.pop(key), TORCH_DTYPES[target.dtype]
                assert (part.dtype, part.shape, part.is_contiguous()) == (dtype, target.shape, True)
                checksums[key] = self.device.store(part, sink)
        return job.finished(source_checksum, checksums, error)

    def _converted(self, job: Job) -> tuple[dict[str, Tensor], str, Error | None]:
        record, (tensor, source_checksum) = job.record, self.device.load(job.source)
        with self.device.computing(record.name) as kernels:
            fold = Rescaling.of(record.fold, self.vectors, tensor.device) if record.fold else None
            if record.form is None:
                stored = (fold.apply(tensor) if fold else tensor).to(TORCH_DTYPES[record.source.dtype])
                if not torch.equal(stored.isfinite(), tensor.isfinite()):
                    cause = "Folding column scales into" if fold else "Decoding"
                    raise QConvertError(f"{cause} {record.name} overflows it." + " Use --no-balance." * bool(fold))
                return {KEPT_PART: stored}, source_checksum, None

            source = finite_matrix(tensor, job.source, record.view)
            seed = job.seed if record.rounding == "stochastic" else None
            method, outer = "rtn" if job.choice.method == "rtn" else "search", self.outer_scale(record.name)
            folded = fold.apply(source) if fold else source
            detachable = not self.layout.holds_extras  # a runtime may leave an adapter out, and say nothing
            weight = quantize_matrix(folded, record.form, method, kernels, seed, outer, detachable)
            del folded
            found = measure(source, decoded_matrix(weight, fold, kernels), weight, fold, record.rounding, kernels)
            self.require_within(found.bound, found.error, source, weight, record.name)
            return self.parts(weight, record.name, kernels), source_checksum, found.error

    def _repacked(self, job: Job) -> tuple[dict[str, Tensor], str, Error]:
        assert isinstance(job.source, Encoded) and job.record.form is not None
        parts, source_checksum = self.device.load_parts(job.source)
        with self.device.computing(job.record.name) as kernels:
            before = job.source.weight(parts, kernels)
            source = finite_matrix(before.decode(kernels), job.source, ROWS_FIRST)
            weight = recast(before, job.record.form.scheme, kernels)
            error = error_between(source, weight.decode(kernels), kernels)
            self.require_within(_SCALE_ROUNDING, error, source, weight, job.record.name)
            return self.parts(weight, job.record.name, kernels), source_checksum, error

    def require_within(self, bound: float, error: Error, source: Tensor, weight: QuantizedWeight, name: str) -> None:
        if not error.relative <= bound:
            storage = weight.scheme.scale if isinstance(weight.scheme.scale, str) else "quantized"
            other = "" if self.layout.holds_extras else "Use --layout native, or "
            raise QConvertError(
                f"{name} would come out with a relative error of {error.relative:.3g}, where "
                f"{weight.scheme.name} should give at most {bound:.3g}. Its values reach "
                f"{source.abs().max().item():.3g}, which {storage} scales cannot hold. {other}--skip '{name}'."
            )

    def parts(self, weight: QuantizedWeight, name: str, kernels: Kernels) -> dict[str, Tensor]:
        pair = {key: factor for key, factor in (("up", weight.up), ("down", weight.down)) if factor is not None}
        try:
            return pair | self.layout.write(weight, kernels)
        except QConvertError as error:
            raise QConvertError(f"{name} cannot be stored: {error}. Use --layout native, or --skip '{name}'.") from None
