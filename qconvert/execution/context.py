"""What every stage of a command needs: where work runs, and where progress goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qconvert.errors import QConvertError, require_extra
from qconvert.execution.device_names import device_names
from qconvert.execution.executor import Executor, LocalExecutor, TaskBatch
from qconvert.execution.scheduler import Item, Progress, Result, Scheduler

if TYPE_CHECKING:
    from qconvert.execution.device import Device


@dataclass(frozen=True)
class RunContext:
    executor: Executor
    progress: Progress | None = None


class Stage(Scheduler):
    """A part of a run with its own progress total. Its methods start tasks, and return a function that waits."""

    def __init__(self, run: RunContext, total_bytes: int, in_flight: int | None = None) -> None:
        super().__init__(total_bytes, run.progress, in_flight)
        self._executor = run.executor

    def stream(self, work: Callable[[Item], Result], tasks: TaskBatch[Item, Result]) -> Callable[[], list[Result]]:
        return self._executor.stream(self, work, tasks)

    def compute(
        self, work: Callable[[Device, Item], Result], tasks: TaskBatch[Item, Result]
    ) -> Callable[[], list[Result]]:
        return self._executor.compute(self, work, tasks)


@contextmanager
def open_run(device: object, ray: str | None, progress: Progress | None) -> Iterator[RunContext]:
    """The context for `--device` and `--ray`. No device or cluster is started before it is needed."""
    if ray is None:
        yield RunContext(LocalExecutor(device_names(device)), progress)
        return
    require_extra("ray", "--ray")
    if str(device).lower() not in ("auto", "cpu", "cuda"):
        raise QConvertError(f"Ray assigns the GPUs, so with --ray, --device is auto, cpu or cuda, not '{device}'.")
    from qconvert.execution.cluster.connection import validate_address
    from qconvert.execution.cluster.driver import RayExecutor

    with ExitStack() as cleanup:
        yield RunContext(RayExecutor(validate_address(ray), str(device).lower(), cleanup), progress)
