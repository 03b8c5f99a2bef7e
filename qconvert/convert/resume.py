"""What a conversion notes in its journal, and what `--resume` may take from it. Free of torch."""

import base64
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from qconvert.checkpoint.journal import refusal, stamps
from qconvert.checkpoint.staging import StagedFiles, Staging
from qconvert.containers.files import checksum, json_bytes, stream
from qconvert.containers.safetensors import TensorLocation
from qconvert.fields import Json
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.planning.plan import Plan, TensorJob, TensorResult
from qconvert.planning.recipe import Recipe
from qconvert.runtime.executor import Executor, TaskBatch
from qconvert.runtime.scheduler import Progress, Scheduler
from qconvert.schemes.error_bounds import ErrorMetrics
from qconvert.version import __version__

PREPASS = "survey"
"""The step that finds what tensors share, before any is rounded."""


@dataclass(frozen=True)
class JournalStep:
    """Work that is taken up whole or not at all: a job, the survey, or a block of a calibrated model."""

    results: list[TensorResult] = field(default_factory=list)
    vectors: Mapping[str, bytes] = field(default_factory=dict)
    outer_scales: Mapping[str, float] = field(default_factory=dict)


class ResumeState:
    """The steps of one conversion, in this run and in those that it continues."""

    def __init__(self, plan: Plan, asked: Recipe, staging: Staging) -> None:
        """Refuses a journal that was begun for anything but this plan."""
        self._plan, self._staging, self.journal = plan, staging, staging.journal
        self._jobs = {job.entry.name: job for job in plan.jobs}
        self.finished: dict[str, JournalStep] = {}
        self.journal.agree(
            {
                "qconvert's version": __version__,
                "the source": _stamps(plan),
                "the options": asked.to_json() | {"max_memory": plan.max_memory},
                "the plan": checksum(json_bytes(plan.resolved_recipe().to_json())),
            }
        )

    def restore(self, executor: Executor, progress: Progress | None) -> None:
        """Fill `finished` with the steps of earlier runs whose staged bytes are whole."""
        lines = {line["step"]: line for line in self.journal.earlier if "step" in line}
        if not lines:
            return
        self._staging.keep_only({target.file for job in self._plan.jobs for target in job.targets.values()})

        noted = {name: said for line in lines.values() for name, said in line["tensors"].items()}
        tasks: TaskBatch[tuple[TensorJob, Json], bool] = TaskBatch(
            [(self._jobs[name], said) for name, said in noted.items()],
            lambda item: item[0].source.nbytes,
            writes=lambda item: self._files(item[0]),
        )
        with Scheduler(sum(map(tasks.size, tasks.items)), progress) as scheduler:
            whole = dict(
                zip(noted, executor.stream(scheduler, partial(_is_whole, self._staging), tasks)(), strict=True)
            )
        sound = (key for key, line in lines.items() if all(map(whole.get, line["tensors"])))
        self.finished = {key: self._step(lines[key]) for key in sound}

    def _files(self, job: TensorJob) -> list[Path]:
        return [self._staging.path(target.file) for target in job.targets.values()]

    def _step(self, line: Json) -> JournalStep:
        results = []
        for name, noted in line["tensors"].items():
            job = self._jobs[name]
            result = job.finished(noted["source"], noted["parts"], noted["error"] and ErrorMetrics(**noted["error"]))
            results.append(replace(result, output_error=noted["output_error"], fallback=noted["fallback"]))
        vectors = {name: base64.b64decode(text) for name, text in line["vectors"].items()}
        return JournalStep(results, vectors, line["outer_scales"])

    def note(self, key: str, step: JournalStep) -> None:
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
        self.journal.append({"step": key, "tensors": tensors, "vectors": vectors, "outer_scales": step.outer_scales})
        self._staging.worth_keeping |= bool(tensors)

    def once(self, work: Callable[[TensorJob], TensorResult]) -> Callable[[TensorJob], TensorResult]:
        """`work` as a step of its own, which is passed over if it is finished."""

        def step(job: TensorJob) -> TensorResult:
            if (key := _key(job)) in self.finished:
                return self.finished[key].results[0]
            self.note(key, JournalStep([result := work(job)]))
            return result

        return step

    def tasks(
        self, jobs: Sequence[TensorJob], scheduler: Scheduler
    ) -> tuple[TaskBatch[TensorJob, TensorResult], list[TensorResult]]:
        """The jobs that are left, each as a step of its own, and the outcomes of the others."""
        left = [job for job in jobs if _key(job) not in self.finished]
        earlier = [self.finished[_key(job)].results[0] for job in jobs if _key(job) in self.finished]
        if earlier:
            scheduler.advance(sum(result.entry.source.nbytes for result in earlier))

        def done(job: TensorJob, result: TensorResult) -> None:
            self.note(_key(job), JournalStep([result]))

        return TaskBatch(left, lambda job: job.source.nbytes, done, self._files), earlier

    def remarks(self) -> Iterable[str]:
        if count := sum(len(step.results) for step in self.finished.values()):
            yield f"Resumed: {count} of {len(self._jobs)} tensors were already done."


def _key(job: TensorJob) -> str:
    return f"job {job.entry.name}"


def _is_whole(staging: StagedFiles, item: tuple[TensorJob, Json]) -> bool:
    """Whether a job's staged bytes are as was noted."""
    job, noted = item
    if _source_checksum(job.source) != noted["source"]:
        raise refusal("the source", job.entry.name)
    return all(staging.rewrite(target) == noted["parts"][key] for key, target in job.targets.items())


def _stamps(plan: Plan) -> Json:
    """Each source file's size and time. The bytes of finished tensors are compared as well, as they are taken up."""
    source = plan.source
    root = source.path if source.path.is_dir() else source.path.parent
    files = [*(shard.file for shard in source.shards), *(source.path / name for name in plan.copied_files)]
    return stamps(root, files) | {"its config": checksum(json_bytes({"config": source.config}))}


def _source_checksum(tensor: TensorLocation) -> str:
    """As `Device.load` gives it."""
    if isinstance(tensor, QuantizedTensor):
        return checksum("".join(_source_checksum(part) for _, part in sorted(tensor.parts.items())).encode())
    return stream(tensor)
