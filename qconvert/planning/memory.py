"""What jobs take of memory, and the row chunks that keep them within a limit. Free of torch.

The figures are upper estimates for the torch kernels, which take more than Triton's.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import Record
from qconvert.containers.safetensors import Placed
from qconvert.errors import QConvertError
from qconvert.formatting import size
from qconvert.layouts import Layout
from qconvert.layouts.quantized_tensor import Encoded
from qconvert.schemes.error_bounds import CALIBRATED
from qconvert.schemes.scheme import WHOLE, Form, Scheme, ceil_div

if TYPE_CHECKING:
    from qconvert.planning.plan import Job, Plan

WAITING_SHARE = 0.25
"""Of a limit, for tensors that are being read or written. The rest is for the one that computes."""
MOST_WHOLE = 2**31
"""A matrix of more weights goes in chunks whatever the limit, if it can."""
_MOST_IN_CHUNK = 2**26
_PACKED_ROWS = 128
"""No runtime's layout mixes rows across a multiple of this."""


@dataclass(frozen=True)
class Chunking:
    rows: int = 0
    """In a chunk. With 0 the tensor is done whole."""
    step: int = 0
    """Chunks have this many rows times a power of two. With 0 the tensor cannot be split."""

    def within(self, rows: int) -> Chunking:
        """The largest chunks of at most so many rows, or else the smallest."""
        return Chunking(self.step << max(0, (rows // self.step).bit_length() - 1), self.step)

    def halved(self, form: Form | None) -> Chunking | None:
        if form is None or not self.step or self.rows == self.step:
            return None
        return self.within(min((self.rows or form.shape[0]) // 2, _MOST_IN_CHUNK // form.shape[1]))


def chunking_for(source: Placed, record: Record, layout: Layout, limit: int | None) -> Chunking:
    form, whole = record.form, Chunking(0, _step(source, record, layout))
    if form is None or not whole.step or record.rounding == CALIBRATED:
        return whole
    fitting = math.inf if limit is None else limit * (1 - WAITING_SHARE) / _bytes_a_weight(source, form)
    if source.size <= min(fitting, MOST_WHOLE):
        return whole
    return whole.within(int(min(fitting, _MOST_IN_CHUNK)) // form.shape[1])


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
            f"{what} takes about {size(ceil_div(needed + 1, unit) * unit)}, and --max-memory is "
            f"{size(plan.max_memory)}. Raise it{way_out}."
        )


def _least(job: Job) -> tuple[int, str, str]:
    """The lowest limit that a job can meet, what takes that much, and another way out."""
    name, form, weights, way_out = job.record.name, job.record.form, job.source.size, ""
    if form and job.chunking.step:
        what, weights = f"The smallest chunk of {name}", job.chunking.step * form.shape[1]
    elif isinstance(job.source, Encoded):
        what = f"{name} is already quantized, and is decoded whole. That"
    elif form is None:
        what, way_out = f"{name} takes a fold, for which it is read whole. That", ", or use --no-balance"
    elif form.rank:
        what, way_out = f"{name} is needed whole for its low-rank correction. That", ", or drop --rank"
    else:
        what = f"{name} has too few rows to split, and"
    return math.ceil(weights * _bytes_a_weight(job.source, form) / (1 - WAITING_SHARE)), what, way_out


def _step(source: Placed, record: Record, layout: Layout) -> int:
    if (form := record.form) is None or form.rank or isinstance(source, Encoded):
        return 0
    height, nested = form.scheme.block[0], form.scheme.scale
    # A block that spans all rows is fitted beforehand, and so does not bind them together.
    band = 1 if height == WHOLE else height * (abs(nested.block[0]) if isinstance(nested, Scheme) else 1)
    step = math.lcm(band, 1 if layout.holds_extras else _PACKED_ROWS)
    return step if step < form.shape[0] else 0


def _bytes_a_weight(source: Placed, form: Form | None) -> int:
    held = 8 if isinstance(source, Encoded) else 2 * source.nbytes // max(1, source.size)
    if form is None:
        return held + 16
    block = math.prod(form.scheme.block_for(form.shape))
    tall = 0 if form.scheme.block[0] == 1 else 24  # its blocks are copied, and may be searched all at once
    return held + 20 + ceil_div(256, block) + tall + 8 * bool(form.hadamard) + 16 * bool(form.rank)


def _calibration_bytes(plan: Plan, tokens: int) -> int:
    """The largest block, beside what stays in memory throughout, all in float32."""
    blocks: dict[str, list[Job]] = defaultdict(list)
    outside = 0
    for job in plan.jobs:
        if numbered := re.match(r"(.*?\.)??\d+\.", job.record.name):
            blocks[numbered[0]].append(job)
        elif job.calibrated:
            blocks[job.record.name].append(job)
        elif job.record.role != "head":
            outside += 4 * job.source.size
    return outside + max((_block_bytes(jobs, tokens) for jobs in blocks.values()), default=0)


def _block_bytes(jobs: list[Job], tokens: int) -> int:
    shapes = [job.form.shape for job in jobs if job.calibrated]
    if not shapes:
        return 4 * sum(job.source.size for job in jobs)
    weights = 12 * sum(job.source.size for job in jobs)  # as they were, as rounded, and their drift
    hessians = min(sum(4 * columns**2 for _, columns in shapes), 2**31)
    solving = max(44 * rows * columns + 24 * columns**2 for rows, columns in shapes)
    waiting = 16 * tokens * min(columns for _, columns in shapes)  # in two models, each holding its embeddings too
    running = 32 * min(tokens, 8192) * max(map(max, shapes))
    return weights + hessians + waiting + max(solving, running)
