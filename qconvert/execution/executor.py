"""The `Executor` interface, and its implementation for local devices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Generic

from qconvert.errors import QConvertError
from qconvert.execution.scheduler import Item, Result, Scheduler
from qconvert.execution.startup import start_devices
from qconvert.fields import Json

if TYPE_CHECKING:
    from qconvert.execution.device import Device


@dataclass(frozen=True)
class TaskBatch(Generic[Item, Result]):
    """Items that may be processed in any order, on any worker, and more than once. The callbacks run locally."""

    items: Sequence[Item]
    size: Callable[[Item], int]
    done: Callable[[Item, Result], None] | None = None
    """Called, from any thread, once an item's work is written."""
    writes: Callable[[Item], Sequence[Path]] = field(default=lambda _: ())
    """The staged files that an item writes, the main one first."""


class Executor(ABC):
    """Work and items may be pickled, so they should hold no more than they need.

    `stream` and `compute` start the work, within `scheduler`'s limits and progress, and return a function that
    waits for it.
    """

    remote = False

    @abstractmethod
    def stream(
        self, scheduler: Scheduler, work: Callable[[Item], Result], tasks: TaskBatch[Item, Result]
    ) -> Callable[[], list[Result]]:
        """Work that only reads and writes."""

    @abstractmethod
    def compute(
        self, scheduler: Scheduler, work: Callable[[Device, Item], Result], tasks: TaskBatch[Item, Result]
    ) -> Callable[[], list[Result]]:
        """Work that loads its item onto a device."""

    @abstractmethod
    def open(self) -> None:
        """Start the devices or cluster now. Call it before importing torch, so that GPU start-up overlaps that."""

    @abstractmethod
    def single_device_note(self, what: str) -> list[str]:
        """A note that `what` ran only on `device`. Empty if there are no other workers."""

    @abstractmethod
    def require(self, files: Iterable[Path]) -> None:
        """From now on, refuse a worker that does not see these files and folders as this process does."""

    @property
    @abstractmethod
    def device(self) -> Device:
        """The local device, for work that cannot be distributed."""

    @property
    @abstractmethod
    def facts(self) -> Json:
        """The properties of the workers that affect the output bytes. The number of workers is not one of them."""

    @property
    @abstractmethod
    def description(self) -> str: ...

    @property
    @abstractmethod
    def out_of_memory(self) -> set[str]:
        """The tensors that ran out of memory and were retried in smaller chunks."""


class LocalExecutor(Executor):
    """Threads of this process, on one device or on several."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    @cached_property
    def _devices(self) -> list[Device]:
        first, *others = devices = start_devices(self._names)
        for other in others:
            if other.kind != first.kind:
                raise QConvertError(
                    f"The devices differ: {first.description}, and {other.description}. The output would depend on "
                    "which device processed each tensor. Use GPUs of the same model."
                )
        return devices

    def stream(
        self, scheduler: Scheduler, work: Callable[[Item], Result], tasks: TaskBatch[Item, Result]
    ) -> Callable[[], list[Result]]:
        return scheduler.start(partial(_run_item, work, tasks), tasks.items, tasks.size)

    def compute(
        self, scheduler: Scheduler, work: Callable[[Device, Item], Result], tasks: TaskBatch[Item, Result]
    ) -> Callable[[], list[Result]]:
        workers = [partial(_run_item, partial(work, device), tasks) for device in self._devices]
        return scheduler.start_on_devices(workers, tasks.items, tasks.size, self.device.threads)

    def open(self) -> None:
        _ = self._devices

    def single_device_note(self, what: str) -> list[str]:
        return [f"{what} cannot be distributed, and ran only on {self.device}."] if self._names[1:] else []

    def require(self, files: Iterable[Path]) -> None:
        pass

    @property
    def device(self) -> Device:
        return self._devices[0]

    @property
    def facts(self) -> Json:
        return {"the device": self.device.kind, "torch's version": self.device.torch_version}

    @property
    def description(self) -> str:
        if not self._devices[1:]:
            return self.device.description
        return f"{','.join(str(device.torch) for device in self._devices)}: {self.device.kind}"

    @property
    def out_of_memory(self) -> set[str]:
        return {name for device in self._devices for name in device.out_of_memory}


def _run_item(work: Callable[[Item], Result], tasks: TaskBatch[Item, Result], item: Item) -> Result:
    result = work(item)
    if tasks.done:
        tasks.done(item, result)
    return result
