"""What a conversion records in its journal, and what `--resume` restores from it."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from qconvert.checkpoint.gguf import GgufContainer, settings_checksum
from qconvert.checkpoint.journal import resume_error, stamps
from qconvert.checkpoint.merged import MergedCheckpoint
from qconvert.checkpoint.staging import StagedFiles, Staging
from qconvert.containers.files import checksum, json_bytes
from qconvert.execution.context import RunContext, Stage
from qconvert.execution.executor import TaskBatch
from qconvert.fields import Json
from qconvert.layouts.quantized_tensor import source_checksum
from qconvert.planning.jobs import JobGroup, TensorJob, TensorResult, group_jobs
from qconvert.planning.plan import Plan
from qconvert.planning.recipe import Recipe
from qconvert.schemes.error_bounds import ErrorMetrics
from qconvert.version import __version__

PREPASS = "survey"
"""The journal's key for the step that computes the fold vectors."""


@dataclass(frozen=True)
class JournalStep:
    """Work that is restored completely or not at all: the prepass, a group of jobs, or a calibrated block."""

    results: Sequence[TensorResult] = ()
    vectors: Mapping[str, bytes] = field(default_factory=dict)
    outer_scales: Mapping[str, float] = field(default_factory=dict)


class ResumeState:
    """The finished work of a conversion, from this run and from the interrupted runs that it continues."""

    def __init__(self, plan: Plan, requested: Recipe, staging: Staging, run: RunContext) -> None:
        """Restores the journal's steps whose staged bytes are intact. Refuses a journal of any other conversion."""
        self._plan, self._staging, self.journal = plan, staging, staging.journal
        self._jobs = {job.entry.name: job for job in plan.jobs}
        self.journal.check_inputs(input_facts(plan, requested))
        self.restored = self._restore(run)
        """The steps of earlier runs, by their keys."""
        self.results = {result.entry.name: result for step in self.restored.values() for result in step.results}
        """Every tensor that has been written, by name."""
        note = f"Resumed: {len(self.results)} of {len(plan.jobs)} tensors were already done."
        self.notes = [note] if self.results else []

    def _restore(self, run: RunContext) -> dict[str, JournalStep]:
        lines = {line["step"]: line for line in self.journal.earlier if "step" in line}
        if not lines:
            return {}
        self._staging.keep_only({output.file for job in self._plan.jobs for output in job.outputs.values()})

        recorded = {name: tensor for line in lines.values() for name, tensor in line["tensors"].items()}
        tasks: TaskBatch[tuple[TensorJob, Json], bool] = TaskBatch(
            [(self._jobs[name], tensor) for name, tensor in recorded.items()],
            lambda item: item[0].source.nbytes,
            writes=lambda item: self._files(item[:1]),
        )
        with Stage(run, sum(map(tasks.size, tasks.items))) as stage:
            intact = dict(zip(recorded, stage.stream(partial(_is_intact, self._staging), tasks)(), strict=True))
        return {key: self._step(line) for key, line in lines.items() if all(map(intact.get, line["tensors"]))}

    def _files(self, jobs: Iterable[TensorJob]) -> list[Path]:
        return [self._staging.path(output.file) for job in jobs for output in job.outputs.values()]

    def _step(self, line: Json) -> JournalStep:
        results = []
        for name, tensor in line["tensors"].items():
            error = tensor["error"] and ErrorMetrics(**tensor["error"])
            result = self._jobs[name].finished(tensor["source"], tensor["parts"], error)
            results.append(replace(result, output_error=tensor["output_error"], fallback=tensor["fallback"]))
        vectors = {name: base64.b64decode(text) for name, text in line["vectors"].items()}
        return JournalStep(results, vectors, line["outer_scales"])

    def record(self, step: JournalStep, key: str = "") -> None:
        """Append a finished step to the journal, by default under the name of its first tensor."""
        tensors = {
            result.entry.name: {
                "source": result.entry.source_checksum,
                "parts": {part: stored.checksum for part, stored in result.entry.parts.items()},
                "error": result.error and vars(result.error),
                "output_error": result.output_error,
                "fallback": result.fallback,
            }
            for result in step.results
        }
        vectors = {name: base64.b64encode(data).decode() for name, data in step.vectors.items()}
        key = key or f"job {step.results[0].entry.name}"
        self.journal.append({"step": key, "tensors": tensors, "vectors": vectors, "outer_scales": step.outer_scales})
        self.results.update({result.entry.name: result for result in step.results})
        self._staging.resumable |= bool(tensors)

    def remaining(self, jobs: Iterable[TensorJob]) -> TaskBatch[JobGroup, list[TensorResult]]:
        """Tasks for those of `jobs` that are not finished. Each is recorded as it finishes."""
        return TaskBatch(
            group_jobs((job for job in jobs if job.entry.name not in self.results), self._plan.scale_sets),
            lambda group: group.nbytes,
            lambda _, results: self.record(JournalStep(results)),
            lambda group: self._files(group.jobs),
        )


def input_facts(plan: Plan, requested: Recipe) -> Json:
    """What must not change before a run is resumed."""
    return {
        "qconvert's version": __version__,
        "the source": _source_stamps(plan),
        "the options": requested.to_json() | {"max_memory": plan.max_memory},
        "the importance matrix": plan.imatrix_checksum,
        "the plan": checksum(json_bytes(plan.resolved_recipe().to_json())),
    }


def _is_intact(staging: StagedFiles, item: tuple[TensorJob, Json]) -> bool:
    """Whether a job's staged bytes have the recorded checksums. Raises if its source does not."""
    job, recorded = item
    if source_checksum(job.source) != recorded["source"]:
        raise resume_error("the source", job.entry.name)
    return all(staging.rewrite(output) == recorded["parts"][key] for key, output in job.outputs.items())


def _source_stamps(plan: Plan) -> Json:
    source = plan.source
    root = source.path if source.path.is_dir() else source.path.parent
    files = [*(shard.file for shard in source.shards), *(source.path / name for name in plan.copied_files)]
    files += source.adapter_inputs if isinstance(source, MergedCheckpoint) else []
    return stamps(root, files) | {"its config": checksum(json_bytes({"config": source.config} | _gguf_settings(plan)))}


def _gguf_settings(plan: Plan) -> Json:
    """GGUF's header is written last, and its size, which depends on the tokenizer, sets every offset."""
    container = plan.deployment.arrangement.container
    return (
        {"gguf": settings_checksum(container.keys, container.constants)} if isinstance(container, GgufContainer) else {}
    )
