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
from qconvert.planning.plan import Job, Outcome, Plan
from qconvert.planning.recipe import Recipe
from qconvert.runtime.executor import Order, Workers
from qconvert.runtime.scheduler import Crew, Progress
from qconvert.schemes.error_bounds import ErrorMetrics
from qconvert.version import __version__

SURVEY = "survey"
"""The step that finds what tensors share, before any is rounded."""


@dataclass(frozen=True)
class Step:
    """Work that is taken up whole or not at all: a job, the survey, or a block of a calibrated model."""

    outcomes: list[Outcome] = field(default_factory=list)
    vectors: Mapping[str, bytes] = field(default_factory=dict)
    outer_scales: Mapping[str, float] = field(default_factory=dict)


class Ledger:
    """The steps of one conversion, in this run and in those that it continues."""

    def __init__(self, plan: Plan, asked: Recipe, staging: Staging) -> None:
        """Refuses a journal that was begun for anything but this plan."""
        self._plan, self._staging, self.journal = plan, staging, staging.journal
        self._jobs = {job.entry.name: job for job in plan.jobs}
        self.finished: dict[str, Step] = {}
        self.journal.agree(
            {
                "qconvert's version": __version__,
                "the source": _stamps(plan),
                "the options": asked.to_json() | {"max_memory": plan.max_memory},
                "the plan": checksum(json_bytes(plan.resolved_recipe().to_json())),
            }
        )

    def take_up(self, workers: Workers, progress: Progress | None) -> None:
        """Fill `finished` with the steps of earlier runs whose staged bytes are whole."""
        lines = {line["step"]: line for line in self.journal.earlier if "step" in line}
        if not lines:
            return
        self._staging.keep_only({target.file for job in self._plan.jobs for target in job.targets.values()})

        noted = {name: said for line in lines.values() for name, said in line["tensors"].items()}
        order: Order[tuple[Job, Json], bool] = Order(
            [(self._jobs[name], said) for name, said in noted.items()],
            lambda item: item[0].source.nbytes,
            writes=lambda item: self._files(item[0]),
        )
        with Crew(sum(map(order.size, order.items)), progress) as crew:
            whole = dict(zip(noted, workers.stream(crew, partial(_is_whole, self._staging), order)(), strict=True))
        sound = (key for key, line in lines.items() if all(map(whole.get, line["tensors"])))
        self.finished = {key: self._step(lines[key]) for key in sound}

    def _files(self, job: Job) -> list[Path]:
        return [self._staging.path(target.file) for target in job.targets.values()]

    def _step(self, line: Json) -> Step:
        outcomes = []
        for name, noted in line["tensors"].items():
            job = self._jobs[name]
            outcome = job.finished(noted["source"], noted["parts"], noted["error"] and ErrorMetrics(**noted["error"]))
            outcomes.append(replace(outcome, output_error=noted["output_error"], fallback=noted["fallback"]))
        vectors = {name: base64.b64decode(text) for name, text in line["vectors"].items()}
        return Step(outcomes, vectors, line["outer_scales"])

    def note(self, key: str, step: Step) -> None:
        tensors = {
            outcome.entry.name: {
                "source": outcome.entry.source_checksum,
                "parts": {part: stored.checksum for part, stored in outcome.entry.parts.items()},
                "error": outcome.error and vars(outcome.error),
                "output_error": outcome.output_error,
                "fallback": outcome.fallback,
            }
            for outcome in step.outcomes
        }
        vectors = {name: base64.b64encode(data).decode() for name, data in step.vectors.items()}
        self.journal.append({"step": key, "tensors": tensors, "vectors": vectors, "outer_scales": step.outer_scales})
        self._staging.worth_keeping |= bool(tensors)

    def once(self, work: Callable[[Job], Outcome]) -> Callable[[Job], Outcome]:
        """`work` as a step of its own, which is passed over if it is finished."""

        def step(job: Job) -> Outcome:
            if (key := _key(job)) in self.finished:
                return self.finished[key].outcomes[0]
            self.note(key, Step([outcome := work(job)]))
            return outcome

        return step

    def order(self, jobs: Sequence[Job], crew: Crew) -> tuple[Order[Job, Outcome], list[Outcome]]:
        """The jobs that are left, each as a step of its own, and the outcomes of the others."""
        left = [job for job in jobs if _key(job) not in self.finished]
        earlier = [self.finished[_key(job)].outcomes[0] for job in jobs if _key(job) in self.finished]
        if earlier:
            crew.advance(sum(outcome.entry.source.nbytes for outcome in earlier))

        def done(job: Job, outcome: Outcome) -> None:
            self.note(_key(job), Step([outcome]))

        return Order(left, lambda job: job.source.nbytes, done, self._files), earlier

    def remarks(self) -> Iterable[str]:
        if count := sum(len(step.outcomes) for step in self.finished.values()):
            yield f"Resumed: {count} of {len(self._jobs)} tensors were already done."


def _key(job: Job) -> str:
    return f"job {job.entry.name}"


def _is_whole(staging: StagedFiles, item: tuple[Job, Json]) -> bool:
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
