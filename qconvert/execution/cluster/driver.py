"""The executor that submits work as Ray tasks. Only plans, checksums and metrics pass through it, never weights.

A file has one writer at a time, which flushes it before the next starts, as network file systems require.
Tasks write fixed bytes at fixed offsets, so Ray can safely retry one whose worker dies.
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
from qconvert.execution.cluster import task
from qconvert.execution.cluster.connection import connected
from qconvert.execution.executor import Executor, TaskBatch
from qconvert.execution.scheduler import Item, Result, Scheduler
from qconvert.execution.startup import start_device
from qconvert.fields import Json
from qconvert.formatting import plural

if TYPE_CHECKING:
    from qconvert.execution.device import Device

_RETRIES = 3
_BATCH_BYTES = {"CPU": 2**30, "GPU": 2**35}
"""The target size of a task's input. A GPU task starts a new process, which costs seconds, so it gets more."""
_ITEM_BYTES = 2**16
"""The fixed overhead of an item, expressed in bytes."""
_CANCEL_TIMEOUT, _LOST_NODE_TIMEOUT = 30, 60


class _Task(NamedTuple):
    batch: task.Batch
    submit: Callable[[task.Batch], Any]
    on_results: Callable[[list[Any]], None]


class RayExecutor(Executor):
    remote = True

    def __init__(self, address: str, device: str, cleanup: ExitStack) -> None:
        self._address, self._device_name, self._cleanup = address, device, cleanup
        self._stamps: dict[Path, task.Stamp] = {}
        self._waiting: list[_Task] = []
        self._running: dict[Any, _Task] = {}
        self._out_of_memory: set[str] = set()

    @cached_property
    def _resources(self) -> dict[str, float]:
        self._cleanup.enter_context(connected(self._address))
        found: dict[str, float] = ray.cluster_resources()
        for needed in ("CPU", "GPU") if self._device_name == "cuda" else ("CPU",):
            if not found.get(needed):
                raise QConvertError(f"The Ray cluster at '{self._address}' has no {needed} to run tasks on.")
        return found

    @property
    def _compute_resource(self) -> str:
        """The Ray resource that a compute task reserves one of."""
        return "GPU" if self._resources.get("GPU") and self._device_name != "cpu" else "CPU"

    def _requirements(self) -> task.WorkerRequirements:
        return task.WorkerRequirements("cuda" if self._compute_resource == "GPU" else "cpu", stamps=dict(self._stamps))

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

        def on_results(indices: list[int], found: list[Result]) -> None:
            for index, result in zip(indices, found, strict=True):
                results[index] = result
                if tasks.done:
                    tasks.done(tasks.items[index], result)
            scheduler.advance(sum(tasks.size(tasks.items[index]) for index in indices))

        def wait() -> list[Result]:
            while len(results) < len(tasks.items):
                self._collect_next()
            return [results[index] for index in range(len(results))]

        resource = self._compute_resource if computes else "CPU"
        requirements = replace(self._requirements(), facts=self.facts if computes else {})
        submit = partial(self._remote(task.run, resource), ray.put(requirements), ray.put(work))
        scheduler.at_exit(self._stop)
        for indices in batches(tasks, int(self._resources[resource]), _BATCH_BYTES[resource]):
            items = [tasks.items[index] for index in indices]
            files = sorted({file for item in items for file in tasks.writes(item)})
            for file in files:  # created here to get the user's ownership and umask
                file.parent.mkdir(parents=True, exist_ok=True)
                file.touch()
            batch = task.Batch(items, list(map(tasks.size, items)), files, computes, scheduler.max_in_flight)
            self._waiting.append(_Task(batch, submit, partial(on_results, indices)))
        self._submit()
        return wait

    def _submit(self) -> None:
        """Submit the tasks whose files are free. Ray could chain tasks, but cancelling a chain can crash it."""
        busy = {file for running in self._running.values() for file in running.batch.files}
        waiting, self._waiting = self._waiting, []
        for waiting_task in waiting:
            if busy.isdisjoint(waiting_task.batch.files):
                self._running[waiting_task.submit(waiting_task.batch)] = waiting_task
                busy.update(waiting_task.batch.files)
            else:
                self._waiting.append(waiting_task)

    def _collect_next(self) -> None:
        handle, (results, out_of_memory) = self._wait_for_first(list(self._running))
        self._out_of_memory |= out_of_memory
        self._running.pop(handle).on_results(results)
        self._submit()

    def _wait_for_first(self, handles: list[Any]) -> tuple[Any, Any]:
        """Wait for the first task to finish. Raises if lost nodes are not replaced, where Ray would wait forever."""
        missing = None
        with _translated_errors():
            while not (ended := ray.wait(handles, timeout=_LOST_NODE_TIMEOUT)[0]):
                available, was_missing = ray.cluster_resources(), missing
                missing = next((kind for kind in ("CPU", self._compute_resource) if not available.get(kind)), None)
                if was_missing and missing:
                    raise ConnectionError(f"The Ray cluster has lost its last {missing}")
            return ended[0], ray.get(ended[0])

    def _stop(self) -> None:
        """Cancel all tasks and wait, so that none writes into a folder that is about to be cleared or resumed."""
        handles, self._running, self._waiting = list(self._running), {}, []
        for handle in handles:
            ray.cancel(handle, force=True)
        ray.wait(handles, num_returns=len(handles), timeout=_CANCEL_TIMEOUT)

    def open(self) -> None:
        _ = self._resources

    def single_device_note(self, what: str) -> list[str]:
        return [f"{what} cannot be distributed, and ran in this process, on {self.device}."]

    def require(self, files: Iterable[Path]) -> None:
        self._stamps = {file: task.stamp(file) for file in files}

    @cached_property
    def device(self) -> Device:
        return start_device(self._device_name)

    @cached_property
    def facts(self) -> Json:
        describe = self._remote(task.describe, self._compute_resource)
        facts: Json = self._wait_for_first([describe(task.WorkerRequirements(self._requirements().device))])[1]
        return facts

    @property
    def description(self) -> str:
        resource = self._compute_resource
        return f"Ray, {plural(int(self._resources[resource]), resource)}: {self.facts['the device']}"

    @property
    def out_of_memory(self) -> set[str]:
        return self._out_of_memory | (self.device.out_of_memory if "device" in vars(self) else set())


def batches(tasks: TaskBatch[Item, Result], workers: int, max_bytes: int) -> Iterator[list[int]]:
    """Split the item indices into batches of similar size. Items with the same main file stay together."""
    groups: dict[object, list[int]] = {}
    for index, item in enumerate(tasks.items):
        groups.setdefault(next(iter(tasks.writes(item)), index), []).append(index)
    costs = [tasks.size(item) + _ITEM_BYTES for item in tasks.items]
    share = min(max_bytes, sum(costs) / max(1, workers))
    batch: list[int] = []
    batch_bytes = 0
    for group in groups.values():
        cost = sum(costs[index] for index in group)
        if batch and batch_bytes + cost / 2 > share:
            yield batch
            batch, batch_bytes = [], 0
        batch += group
        batch_bytes += cost
    yield batch


@contextmanager
def _translated_errors() -> Iterator[None]:
    """Re-raise a task's error unwrapped. A cluster failure becomes an OSError, which keeps the run resumable."""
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
        raise ConnectionError(f"A Ray task failed: {first_line(error).rstrip('.')}") from error
