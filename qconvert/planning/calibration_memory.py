"""An upper estimate of the memory that calibration takes, from the shapes in the headers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.methods import METHODS
from qconvert.methods.batching import expert_bytes, experts_per_batch
from qconvert.models.roles import is_tied_embedding
from qconvert.planning.head_calibration import head_chunk_rows, is_head
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan
from qconvert.planning.recipe import CalibrationConfig

TOKENS_PER_BATCH = {"cuda": 8192, "cpu": 2048}
MAX_HESSIAN_BYTES = 2**31
"""The limit on Hessians held at once. Weights beyond it, such as experts, wait for another pass over the batches."""
_SMALL_MODEL_WEIGHTS = 2 * 10**8
_FRAGMENTATION = 1.15
"""The GPU's allocator reserves more than the tensors take. This also covers the workspaces of cuBLAS and cuSOLVER."""


def runs_in_float32(entries: Iterable[ManifestEntry], device_type: str) -> bool:
    return device_type != "cuda" or sum(entry.source.size for entry in deciding_entries(entries)) < _SMALL_MODEL_WEIGHTS


def deciding_entries(entries: Iterable[ManifestEntry]) -> list[ManifestEntry]:
    """The weights that decide the model's dtype. Quantizing the embeddings too must not change how the blocks run."""
    chosen = [entry for entry in entries if entry.qspec]
    return [entry for entry in chosen if not is_head(entry)] or chosen


@dataclass(frozen=True)
class CalibrationMemory:
    """Sizes in bytes."""

    working: int
    """The peak of everything but the hidden states that wait for their turn."""
    hidden_states: int
    device_type: str

    @property
    def needed(self) -> int:
        """The lowest limit that can be met. A GPU can leave the hidden states in host memory."""
        return int(self.working * _FRAGMENTATION) if self.device_type == "cuda" else self.working + self.hidden_states

    def room(self, limit: int) -> int:
        """The bytes of hidden states that a GPU keeps within a limit.

        Copying them costs little, so half of the spare memory is left for what the headers do not show, such as
        the scores of eager attention.
        """
        return max(0, int(limit / _FRAGMENTATION) - self.working) // 2


def calibration_memory(plan: Plan, device_type: str, uses_text: bool) -> CalibrationMemory:
    """The size of a user's own batches is unknown, so their activations count only if `uses_text`."""
    config = plan.recipe.calibration or CalibrationConfig()
    tokens = config.windows * config.length * uses_text
    batch_tokens = min(tokens, max(config.length, TOKENS_PER_BATCH[device_type]))
    feedback = any(METHODS[job.choice.method].error_feedback for job in plan.jobs if job.calibrated)
    drift = feedback and config.drift > 0
    itemsize = 4 if runs_in_float32(plan.model_entries, device_type) else 2

    observed = {job.entry.name for job in plan.jobs if job.calibrated or _is_scored(job, plan)}
    blocks: dict[str, list[TensorJob]] = defaultdict(list)
    resident, embeddings = 0, 0
    for job in plan.jobs:
        numbered = re.match(r"(.*?\.)??\d+\.", job.entry.name)
        if numbered or job.entry.name in observed or job.entry.role == "head":
            blocks[numbered[0] if numbered else job.entry.name].append(job)
        if not numbered and job.entry.role == "embedding":
            embeddings += itemsize * job.source.size
        elif not numbered and job.entry.role != "head":
            resident += itemsize * job.source.size

    # In float32, a GPU has no fused kernel for grouped-query attention, and holds three copies of the scores.
    unfused = device_type == "cuda" and itemsize == 4
    heads = (plan.source.config or {}).get("num_attention_heads") if unfused else 0
    scores = 12 * batch_tokens * config.length * heads if isinstance(heads, int) else 0
    sizes = [_Block(jobs, observed, itemsize, batch_tokens, drift, scores) for jobs in blocks.values()]
    # A GPU moves the embeddings to the host while it calibrates a block, and back to run the model's own code.
    staying = 0 if device_type == "cuda" else embeddings
    peak = max((max(block.calibrating + staying, block.running + embeddings) for block in sizes), default=0)
    # Each forward pass holds the embedded tokens and the current hidden states.
    states = 2 * (1 + drift) * tokens * itemsize * max((block.width for block in sizes), default=0)
    return CalibrationMemory(resident + peak, states, device_type)


def _is_scored(job: TensorJob, plan: Plan) -> bool:
    """A budget collects the inputs of every layer, even if the conversion does not use them."""
    has_inputs = job.entry.role != "embedding" or is_tied_embedding(job.source, plan.deployment.model)
    return bool(plan.recipe.has_budget and job.entry.qspec and has_inputs)


class _Block:
    """The peaks of one block, in bytes. The factors are counts of live tensors, which a test checks."""

    def __init__(
        self, jobs: Sequence[TensorJob], observed: Set[str], itemsize: int, tokens: int, drift: bool, scores: int
    ) -> None:
        self._jobs = [job for job in jobs if job.entry.name in observed]
        layers = [job for job in self._jobs if not is_head(job.entry)]
        weights = itemsize * sum(job.source.size for job in jobs)
        shapes = [_layer_shape(job) for job in layers] or [(job.qspec.shape[1],) * 2 for job in self._jobs]
        # The hidden size is the side that most of the matrices have, and the shorter one if they all have both.
        sides = sorted(side for shape in shapes for side in set(shape))
        self.width = max(sides, key=sides.count, default=0)
        hidden, widest = (itemsize * tokens * side for side in (self.width, max(sides, default=0)))
        # Reading converts the source's dtype, and stacks separate experts.
        stacked = any(job.entry.role == "expert" for job in jobs)
        converted = max(job.source.nbytes * (job.source.nbytes != itemsize * job.source.size) for job in jobs)
        weights_twice = weights * (2 if layers else 1)  # the original and the quantized ones

        self.running = max(weights * (1 + 2 * stacked) + converted, weights_twice + 12 * hidden + 4 * widest + scores)
        """Loading the block, and running it."""
        drifts = {job.entry.name: 4 * job.source.size * (drift and job.entry.role != "expert") for job in layers}
        # In one pass, each token is the input of several experts.
        activations = (16 + 24 * stacked) * hidden + (8 if drift else 6) * widest + scores
        collecting = _hessian_bytes(self._jobs) + 2 * max(drifts.values(), default=0) + activations
        solving = 0
        for columns in {job.qspec.shape[1] for job in self._jobs}:
            # With drift correction, only the layers that have the same input are calibrated together.
            stage = [job for job in self._jobs if job.qspec.shape[1] == columns]
            held = _hessian_bytes(stage if drift else self._jobs) + sum(drifts.get(job.entry.name, 0) for job in stage)
            solving = max(solving, held + max(map(_solver_bytes, stage)) + 2 * hidden)
        self.calibrating = weights_twice + max(collecting, solving)


def _layer_shape(job: TensorJob) -> tuple[int, int]:
    """The shape of one matmul's weight. A stack of experts has several."""
    rows, columns = job.qspec.shape
    return rows // _experts(job), columns


def _experts(job: TensorJob) -> int:
    return job.source.shape[0] if job.entry.role == "expert" and len(job.source.shape) == 3 else 1


def _hessian_bytes(jobs: Sequence[TensorJob]) -> int:
    sizes = [4 * _experts(job) * job.qspec.shape[1] ** 2 for job in jobs]
    return min(sum(sizes), MAX_HESSIAN_BYTES + max(sizes, default=0))


def _solver_bytes(job: TensorJob) -> int:
    qspec, (rows, columns), experts = job.qspec, _layer_shape(job), _experts(job)
    if is_head(job.entry):
        rows = min(rows, head_chunk_rows(job) or rows)
    transformed = bool(qspec.column_scale or qspec.hadamard or qspec.column_order)
    # The factor takes one more copy of a Hessian, with its temporaries.
    hessians = experts * (bool(job.entry.fold) + transformed) + 1.25 + bool(qspec.rank)
    per_weight = 24 + 8 * bool(job.entry.fold) + 4 * transformed + 24 * (qspec.scheme.block[0] != 1)
    batch = experts_per_batch(rows, columns) * expert_bytes(rows, columns) if job.entry.role == "expert" else 0
    return int(4 * hessians * columns**2) + per_weight * experts * rows * columns + batch
