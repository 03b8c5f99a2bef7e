"""Checking that a plan can meet `--max-memory`."""

import math
from collections.abc import Callable

from qconvert.errors import QConvertError
from qconvert.formatting import format_at_least, format_bytes
from qconvert.layouts.merged_tensor import MergedTensor, readable_by_rows, without_updates
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.planning.calibration_memory import calibration_memory
from qconvert.planning.chunking import IO_FRACTION, bytes_per_weight
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan


def check_memory(plan: Plan, uses_text: bool, device_type: Callable[[], str]) -> None:
    """Raise if the limit is too low, and name one that is enough. `uses_text` is whether calibration uses text.

    `device_type` gives "cuda" or "cpu". It imports torch, so it is called only if the answer matters.
    """
    if plan.max_memory is None:
        return
    requirements = [_min_memory(job) for job in plan.jobs if not job.copied and not job.calibrated]
    needs = {
        kind: calibration_memory(plan, kind, uses_text).needed for kind in ("cuda", "cpu") if plan.recipe.calibration
    }
    if needs and max(needs.values()) > plan.max_memory:
        needed = needs[kind := device_type()]
        remedy = ", lower --calibration-windows" * (uses_text and kind == "cpu") + ", or turn off calibration"
        requirements.append((needed, "Calibration holds a whole block of the model, with its inputs. That", remedy))
    needed, cause, remedy = max(requirements, default=(0, "", ""))
    if needed > plan.max_memory:
        raise QConvertError(
            f"{cause} takes about {format_at_least(needed)}, and --max-memory is "
            f"{format_bytes(plan.max_memory)}. Raise it{remedy}."
        )


def _min_memory(job: TensorJob) -> tuple[int, str, str]:
    """The lowest limit in bytes that a job can meet, with the cause and a remedy for the error message."""
    name, qspec, weights, remedy = job.entry.name, job.entry.qspec, job.source.size, ""
    if qspec and job.chunking.step:
        cause, weights = f"The smallest chunk of {name}", job.chunking.step * qspec.shape[1]
    elif isinstance(without_updates(job.source), QuantizedTensor):
        cause = f"{name} is already quantized, and is dequantized whole. That"
    elif isinstance(job.source, MergedTensor) and not (qspec and readable_by_rows(job.source, job.entry.view)):
        cause = f"{name} is loaded whole to merge the adapter into it. That"
    elif qspec is None and not job.entry.fold:
        cause = f"{name} is loaded whole to convert it to {job.entry.kept_dtype}. That"
    elif qspec is None:
        cause, remedy = f"{name} is loaded whole to fold column scales into it. That", ", or use --no-balance"
    elif qspec.rank:
        cause, remedy = f"{name} is needed whole for its low-rank correction. That", ", or drop --rank"
    else:
        cause = f"{name} has too few rows to split, and"
    return math.ceil(weights * bytes_per_weight(job.source, qspec) / (1 - IO_FRACTION)), cause, remedy
