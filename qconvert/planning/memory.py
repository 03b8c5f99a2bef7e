"""Checking that a plan can meet `--max-memory`."""

import math
import re
from collections import defaultdict

from qconvert.errors import QConvertError
from qconvert.formatting import format_bytes
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.planning.chunking import IO_FRACTION, bytes_per_weight
from qconvert.planning.head_calibration import head_chunk_rows, is_head
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan
from qconvert.schemes.scheme import ceil_div


def check_memory(plan: Plan, uses_text: bool) -> None:
    """Raise if the limit is too low, and name one that is enough. `uses_text` is whether calibration uses text."""
    if plan.max_memory is None:
        return
    requirements = [_min_memory(job) for job in plan.jobs if not job.copied and not job.calibrated]
    if calibration := plan.recipe.calibration:
        needed = _calibration_bytes(plan, calibration.windows * calibration.length * uses_text)
        remedy = ", lower --calibration-windows" * uses_text + ", or turn off calibration"
        requirements.append((needed, "Calibration holds a whole block of the model, with its inputs. That", remedy))
    needed, cause, remedy = max(requirements, default=(0, "", ""))
    if needed > plan.max_memory:
        unit = 10 ** max(0, len(str(needed)) - 2)  # rounded up, so that the size shown is enough
        raise QConvertError(
            f"{cause} takes about {format_bytes(ceil_div(needed + 1, unit) * unit)}, and --max-memory is "
            f"{format_bytes(plan.max_memory)}. Raise it{remedy}."
        )


def _min_memory(job: TensorJob) -> tuple[int, str, str]:
    """The lowest limit in bytes that a job can meet, with the cause and a remedy for the error message."""
    name, qspec, weights, remedy = job.entry.name, job.entry.qspec, job.source.size, ""
    if qspec and job.chunking.step:
        cause, weights = f"The smallest chunk of {name}", job.chunking.step * qspec.shape[1]
    elif isinstance(job.source, QuantizedTensor):
        cause = f"{name} is already quantized, and is dequantized whole. That"
    elif qspec is None and not job.entry.fold:
        cause = f"{name} is loaded whole to convert it to {job.entry.kept_dtype}. That"
    elif qspec is None:
        cause, remedy = f"{name} is loaded whole to fold column scales into it. That", ", or use --no-balance"
    elif qspec.rank:
        cause, remedy = f"{name} is needed whole for its low-rank correction. That", ", or drop --rank"
    else:
        cause = f"{name} has too few rows to split, and"
    return math.ceil(weights * bytes_per_weight(job.source, qspec) / (1 - IO_FRACTION)), cause, remedy


def _calibration_bytes(plan: Plan, tokens: int) -> int:
    """The bytes for the largest transformer block, plus the tensors outside blocks, all in float32."""
    blocks: dict[str, list[TensorJob]] = defaultdict(list)
    resident, heads = 0, []
    for job in plan.jobs:
        if job.calibrated and is_head(job.entry):
            heads.append(_head_bytes(job, tokens))
            resident += 4 * job.source.size * (job.entry.role == "embedding")
        elif numbered := re.match(r"(.*?\.)??\d+\.", job.entry.name):
            blocks[numbered[0]].append(job)
        elif job.calibrated:
            blocks[job.entry.name].append(job)
        elif job.entry.role != "head":
            resident += 4 * job.source.size
    return resident + max([*heads, *(_block_bytes(jobs, tokens) for jobs in blocks.values())], default=0)


def _head_bytes(job: TensorJob, tokens: int) -> int:
    """The model holds an untied head only while it is calibrated, after reading it in the source's dtype."""
    rows, columns = job.qspec.shape
    weights = (4 * job.source.size + job.source.nbytes) * (job.entry.role == "head")
    solver = 44 * min(rows, head_chunk_rows(job) or rows) * columns + 28 * columns**2
    return weights + solver + 16 * tokens * columns


def _block_bytes(jobs: list[TensorJob], tokens: int) -> int:
    shapes = [job.qspec.shape for job in jobs if job.calibrated]
    if not shapes:
        return 4 * sum(job.source.size for job in jobs)
    weights = 12 * sum(job.source.size for job in jobs)  # the original weights, the quantized ones and the drift
    hessians = min(sum(4 * columns**2 for _, columns in shapes), 2**31)
    solver = max(44 * rows * columns + 24 * columns**2 for rows, columns in shapes)
    hidden_states = 16 * tokens * min(columns for _, columns in shapes)  # of both models, with their embeddings
    forward = 32 * min(tokens, 8192) * max(map(max, shapes))
    return weights + hessians + hidden_states + max(solver, forward)
