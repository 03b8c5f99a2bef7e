"""Checking that a plan can meet `--max-memory`."""

import math
import re
from collections import defaultdict

from qconvert.errors import QConvertError
from qconvert.formatting import format_bytes
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.planning.chunking import WAITING_SHARE, bytes_per_weight
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan
from qconvert.schemes.scheme import ceil_div


def check_memory(plan: Plan, on_text: bool) -> None:
    """Refuse a limit that cannot be met, naming one that can. `on_text` is whether any calibration reads text."""
    if plan.max_memory is None:
        return
    needs = [_least(job) for job in plan.jobs if not job.copied and not job.calibrated]
    if calibration := plan.recipe.calibration:
        needed = _calibration_bytes(plan, calibration.windows * calibration.length * on_text)
        way_out = ", lower --calibration-windows" * on_text + ", or do without calibration"
        needs.append((needed, "Calibration holds a whole block of the model, with its inputs. That", way_out))
    needed, what, way_out = max(needs, default=(0, "", ""))
    if needed > plan.max_memory:
        unit = 10 ** max(0, len(str(needed)) - 2)  # rounded up, so that the size shown is enough
        raise QConvertError(
            f"{what} takes about {format_bytes(ceil_div(needed + 1, unit) * unit)}, and --max-memory is "
            f"{format_bytes(plan.max_memory)}. Raise it{way_out}."
        )


def _least(job: TensorJob) -> tuple[int, str, str]:
    """The lowest limit that a job can meet, what takes that much, and another way out."""
    name, qspec, weights, way_out = job.entry.name, job.entry.qspec, job.source.size, ""
    if qspec and job.chunking.step:
        what, weights = f"The smallest chunk of {name}", job.chunking.step * qspec.shape[1]
    elif isinstance(job.source, QuantizedTensor):
        what = f"{name} is already quantized, and is decoded whole. That"
    elif qspec is None:
        what, way_out = f"{name} takes a fold, for which it is read whole. That", ", or use --no-balance"
    elif qspec.rank:
        what, way_out = f"{name} is needed whole for its low-rank correction. That", ", or drop --rank"
    else:
        what = f"{name} has too few rows to split, and"
    return math.ceil(weights * bytes_per_weight(job.source, qspec) / (1 - WAITING_SHARE)), what, way_out


def _calibration_bytes(plan: Plan, tokens: int) -> int:
    """The largest block, beside what stays in memory throughout, all in float32."""
    blocks: dict[str, list[TensorJob]] = defaultdict(list)
    outside = 0
    for job in plan.jobs:
        if numbered := re.match(r"(.*?\.)??\d+\.", job.entry.name):
            blocks[numbered[0]].append(job)
        elif job.calibrated:
            blocks[job.entry.name].append(job)
        elif job.entry.role != "head":
            outside += 4 * job.source.size
    return outside + max((_block_bytes(jobs, tokens) for jobs in blocks.values()), default=0)


def _block_bytes(jobs: list[TensorJob], tokens: int) -> int:
    shapes = [job.qspec.shape for job in jobs if job.calibrated]
    if not shapes:
        return 4 * sum(job.source.size for job in jobs)
    weights = 12 * sum(job.source.size for job in jobs)  # as they were, as rounded, and their drift
    hessians = min(sum(4 * columns**2 for _, columns in shapes), 2**31)
    solving = max(44 * rows * columns + 24 * columns**2 for rows, columns in shapes)
    waiting = 16 * tokens * min(columns for _, columns in shapes)  # in two models, each holding its embeddings too
    running = 32 * min(tokens, 8192) * max(map(max, shapes))
    return weights + hessians + waiting + max(solving, running)
