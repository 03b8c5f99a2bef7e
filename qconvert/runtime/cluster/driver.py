"""Handing orders to Ray as tasks. Only plans, checksums and figures come through here, and no weights.

A file has one writer at a time, which flushes it before the next one starts: network file systems promise no more.
Tasks write fixed bytes at fixed offsets, so Ray may run one again when its worker dies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from qconvert.errors import QConvertError, first_line
from qconvert.fields import Json
from qconvert.formatting import plural
from qconvert.runtime.cluster import task
from qconvert.runtime.cluster.connection import connected
from qconvert.runtime.executor import Executor, TaskBatch
from qconvert.runtime.scheduler import Item, Result, Scheduler
from qconvert.runtime.startup import start_device

if TYPE_CHECKING:
    from qconvert.runtime.device import Device

_RETRIES = 3
_BATCH_BYTES = {"CPU": 2**30, "GPU": 2**35}
"""A task takes whole files until it has this much. One on a GPU starts a new process, which costs seconds."""
_ITEM_BYTES = 2**16
"""What an item is taken to cost beside its size."""
_STOPPING_SECONDS, _REPLACING_SECONDS = 30, 60


class _Task(NamedTuple):
    batch: task.Batch
    submit: Callable[[task.Batch], Any]
    take: Callable[[list[Any]], None]


class RayExecutor(Executor):
    remote = True

    def __init__(self, address: str, device: str, ending: ExitStack) -> None:
        self._address, self._asked, self._ending = address, device, ending
        self._stamps: dict[Path, task.Stamp] = {}
        self._waiting: list[_Task] = []
        self._running: dict[Any, _Task] = {}
        self._out_of_memory: set[str] = set()

    @cached_property
    def _resources(self) -> dict[str, float]:
        self._ending.enter_context(connected(self._address))
        found: dict[str, float] = ray.cluster_resources()
        for needed in ("CPU", "GPU") if self._asked == "cuda" else ("CPU",):
            if not found.get(needed):
                raise QConvertError(f"The Ray cluster at '{self._address}' has no {needed} to run tasks on.")
        return found

    @property
    def _computer(self) -> str:
        """The resource that a computing task takes one of."""
        return "GPU" if self._resources.get("GPU") and self._asked != "cpu" else "CPU"

    def _requirements(self) -> task.WorkerRequirements:
        return task.WorkerRequirements("cuda" if self._computer == "GPU" else "cpu", stamps=dict(self._stamps))

    def _remote(self, function: Callable[..., Any], resource: str) -> Callable[..., Any]:
        needs = {"num_gpus": 1, "num_cpus": 0} if resource == "GPU" else {"num_cpus": 1}
        submit: Callable[..., Any] = ray.remote(max_retries=_RETRIES, **needs)(function).remote
        return submit

    def stream(
        self, scheduler: Scheduler, work: Callable[[Item], Result], tasks: TaskBatch[Item, Result]
    ) -> Callable[[], list[Result]]:
        return self._start(scheduler, work, tasks, computes=False)

    def compute(
        self, scheduler: Scheduler, work: Callable[[Device, Item], Result], tasks: TaskBatch[Item, Result]
    ) -> Callable[[], list[Result]]:
        return self._start(scheduler, work, tasks, computes=True)

    def _start(
        self, scheduler: Scheduler, work: Callable[..., Result], tasks: TaskBatch[Item, Result], computes: bool
    ) -> Callable[[], list[Result]]:
        if not tasks.items:
            return list
        results: dict[int, Result] = {}

        def take(indices: list[int], found: list[Result]) -> None:
            for index, result in zip(indices, found, strict=True):
                results[index] = result
                if tasks.done:
                    tasks.done(tasks.items[index], result)
            scheduler.advance(sum(tasks.size(tasks.items[index]) for index in indices))

        def wait() -> list[Result]:
            while len(results) < len(tasks.items):
                self._take_next()
            return [results[index] for index in range(len(results))]

        resource = self._computer if computes else "CPU"
        requirements = replace(self._requirements(), facts=self.facts if computes else {})
        submit = partial(self._remote(task.run, resource), ray.put(requirements), ray.put(work))
        scheduler.at_exit(self._stop)
        for indices in batches(tasks, int(self._resources[resource]), _BATCH_BYTES[resource]):
            items = [tasks.items[index] for index in indices]
            files = sorted({file for item in items for file in tasks.writes(item)})
            for file in files:  # made here, to be the user's own and to follow the user's umask
                file.parent.mkdir(parents=True, exist_ok=True)
                file.touch()
            batch = task.Batch(items, list(map(tasks.size, items)), files, computes, scheduler.room)
            self._waiting.append(_Task(batch, submit, partial(take, indices)))
        self._submit()
        return wait

    def _submit(self) -> None:
        """All tasks whose files are free. Ray could chain them, but cancelling such a chain can crash its driver."""
        busy = {file for running in self._running.values() for file in running.batch.files}
        waiting, self._waiting = self._waiting, []
        for one in waiting:
            if busy.isdisjoint(one.batch.files):
                self._running[one.submit(one.batch)] = one
                busy.update(one.batch.files)
            else:
                self._waiting.append(one)

    def _take_next(self) -> None:
        handle, (results, out_of_memory) = self._first(list(self._running))
        self._out_of_memory |= out_of_memory
        self._running.pop(handle).take(results)
        self._submit()

    def _first(self, handles: list[Any]) -> tuple[Any, Any]:
        """The first task to end, and its result. Ray by itself waits for ever for lost nodes to be replaced."""
        lacking = None
        with _explained():
            while not (ended := ray.wait(handles, timeout=_REPLACING_SECONDS)[0]):
                left = ray.cluster_resources()
                before, lacking = lacking, next((kind for kind in ("CPU", self._computer) if not left.get(kind)), None)
                if before and lacking:
                    raise ConnectionError(f"The Ray cluster has lost its last {lacking}")
            return ended[0], ray.get(ended[0])

    def _stop(self) -> None:
        """No task may write on into a folder that is about to be cleared, or resumed."""
        handles, self._running, self._waiting = list(self._running), {}, []
        for handle in handles:
            ray.cancel(handle, force=True)
        ray.wait(handles, num_returns=len(handles), timeout=_STOPPING_SECONDS)

    def open(self) -> None:
        _ = self._resources

    def single_device_note(self, what: str) -> list[str]:
        return [f"{what} cannot be spread, and ran in this process, on {self.device}."]

    def require(self, files: Iterable[Path]) -> None:
        self._stamps = {file: task.stamp(file) for file in files}

    @cached_property
    def device(self) -> Device:
        return start_device(self._asked)

    @cached_property
    def facts(self) -> Json:
        describe = self._remote(task.describe, self._computer)
        facts: Json = self._first([describe(task.WorkerRequirements(self._requirements().device))])[1]
        return facts

    @property
    def described(self) -> str:
        return f"Ray, {plural(int(self._resources[self._computer]), self._computer)}: {self.facts['the device']}"

    @property
    def out_of_memory(self) -> set[str]:
        return self._out_of_memory | (self.device.out_of_memory if "device" in vars(self) else set())


def batches(tasks: TaskBatch[Item, Result], executor: int, most: int) -> Iterator[list[int]]:
    """The items' indices, in about even shares. Those that write the same file first stay together."""
    groups: dict[object, list[int]] = {}
    for index, item in enumerate(tasks.items):
        groups.setdefault(next(iter(tasks.writes(item)), index), []).append(index)
    costs = [tasks.size(item) + _ITEM_BYTES for item in tasks.items]
    share = min(most, sum(costs) / max(1, executor))
    batch: list[int] = []
    held = 0
    for group in groups.values():
        cost = sum(costs[index] for index in group)
        if batch and held + cost / 2 > share:
            yield batch
            batch, held = [], 0
        batch += group
        held += cost
    yield batch


@contextmanager
def _explained() -> Iterator[None]:
    """A task's own error as if it were raised here. A cluster's failure is an OSError, so that the work is kept."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, QConvertError | OSError):
            raise error.cause from None
        if "No module named" in str(error):
            missing = str(error).rpartition("No module named")[2].splitlines()[0]
            raise QConvertError(f"A Ray worker has no module{missing}. Install qconvert on every node.") from None
        raise
    except ray.exceptions.RayError as error:
        raise ConnectionError(f"Ray gave a task up: {first_line(error).rstrip('.')}") from error
