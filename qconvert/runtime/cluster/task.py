"""What runs in a Ray worker: a batch of items, on this machine's own threads."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qconvert import _os
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.runtime.executor import LocalExecutor, TaskBatch
from qconvert.runtime.scheduler import Scheduler
from qconvert.version import __version__

Stamp = tuple[int, ...] | None


def stamp(path: Path) -> Stamp:
    """Equal on two machines if they see the same file, or both see the folder."""
    if not path.exists():
        return None
    return () if path.is_dir() else ((status := path.stat()).st_size, int(status.st_mtime))


@dataclass(frozen=True)
class WorkerRequirements:
    """What a worker must have in common with the driver, or with the other workers. Each task checks that first."""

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
                seen = f"does not see {path}" if found is None else f"sees another {path}"
                raise QConvertError(f"{worker} {seen}. Every node needs the same storage, at the same path.")
        for what, agreed in self.facts.items():
            if (fact := executor.facts[what]) != agreed:
                raise QConvertError(
                    f"{worker} differs from another in {what}: {fact}, and {agreed}. The output would depend "
                    "on which of them got a tensor."
                )


@dataclass(frozen=True)
class Batch:
    items: Sequence[Any]
    sizes: Sequence[int]
    files: Sequence[Path]
    """Those that it writes."""
    computes: bool
    room: int


def describe(requirements: WorkerRequirements) -> Json:
    requirements.check(executor := LocalExecutor([requirements.device]))
    return executor.facts


def run(requirements: WorkerRequirements, work: Callable[..., Any], batch: Batch) -> tuple[list[Any], set[str]]:
    """The results, and the tensors that ran out of memory."""
    executor = LocalExecutor([requirements.device])
    tasks: TaskBatch[int, Any] = TaskBatch(range(len(batch.items)), batch.sizes.__getitem__)
    with chdir(requirements.folder) if os.access(requirements.folder, os.X_OK) else nullcontext():
        requirements.check(executor)
        with Scheduler(0, None, batch.room) as scheduler:
            if batch.computes:
                results = executor.compute(scheduler, lambda device, index: work(device, batch.items[index]), tasks)()
            else:
                results = executor.stream(scheduler, lambda index: work(batch.items[index]), tasks)()
        for file in batch.files:
            _os.fsync(file)
    return results, executor.out_of_memory if batch.computes else set()
