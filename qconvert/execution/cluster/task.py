"""The code that a Ray worker runs: one batch of items, on local threads."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qconvert import _os
from qconvert.errors import QConvertError
from qconvert.execution.executor import LocalExecutor, TaskBatch
from qconvert.execution.scheduler import Scheduler
from qconvert.fields import Json
from qconvert.version import __version__

Stamp = tuple[int, ...] | None


def stamp(path: Path) -> Stamp:
    """A fingerprint that is equal on two machines if they see the same file, or if both see the folder."""
    if not path.exists():
        return None
    return () if path.is_dir() else ((status := path.stat()).st_size, int(status.st_mtime))


@dataclass(frozen=True)
class WorkerRequirements:
    """What a worker must have in common with the driver and the other workers. Each task checks it first."""

    device: str
    folder: Path = field(default_factory=Path.cwd)
    version: str = __version__
    stamps: Mapping[Path, Stamp] = field(default_factory=dict)
    facts: Json = field(default_factory=dict)

    def check(self, executor: LocalExecutor) -> None:
        worker = f"The Ray worker on {socket.gethostname()}"
        if self.version != __version__:
            raise QConvertError(f"{worker} has qconvert {__version__}, and this is {self.version}.")
        for path, expected in self.stamps.items():
            if (found := stamp(path)) != expected:
                seen = f"does not see {path}" if found is None else f"sees a different {path}"
                raise QConvertError(f"{worker} {seen}. Every node needs the same storage, at the same path.")
        for what, required in self.facts.items():
            if (fact := executor.facts[what]) != required:
                raise QConvertError(
                    f"{worker} differs from the others in {what}: {fact}, not {required}. The output would depend "
                    "on which worker processed each tensor."
                )


@dataclass(frozen=True)
class Batch:
    items: Sequence[Any]
    sizes: Sequence[int]
    files: Sequence[Path]
    """The files that the batch writes."""
    computes: bool
    max_in_flight: int


def describe(requirements: WorkerRequirements) -> Json:
    requirements.check(executor := LocalExecutor([requirements.device]))
    return executor.facts


def run(requirements: WorkerRequirements, work: Callable[..., Any], batch: Batch) -> tuple[list[Any], set[str]]:
    """Returns the results, and the names of the tensors that ran out of memory."""
    executor = LocalExecutor([requirements.device])
    tasks: TaskBatch[int, Any] = TaskBatch(range(len(batch.items)), batch.sizes.__getitem__)
    with chdir(requirements.folder) if os.access(requirements.folder, os.X_OK) else nullcontext():
        requirements.check(executor)
        with Scheduler(0, None, batch.max_in_flight) as scheduler:
            if batch.computes:
                results = executor.compute(scheduler, lambda device, index: work(device, batch.items[index]), tasks)()
            else:
                results = executor.stream(scheduler, lambda index: work(batch.items[index]), tasks)()
        for file in batch.files:
            _os.fsync(file)
    return results, executor.out_of_memory if batch.computes else set()
