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
from qconvert.runtime.executor import Machine, Order
from qconvert.runtime.scheduler import Crew
from qconvert.version import __version__

Stamp = tuple[int, ...] | None


def stamp(path: Path) -> Stamp:
    """Equal on two machines if they see the same file, or both see the folder."""
    if not path.exists():
        return None
    return () if path.is_dir() else ((status := path.stat()).st_size, int(status.st_mtime))


@dataclass(frozen=True)
class Terms:
    """What a worker must have in common with the driver, or with the other workers. Each task checks that first."""

    device: str
    folder: Path = field(default_factory=Path.cwd)
    version: str = __version__
    stamps: Mapping[Path, Stamp] = field(default_factory=dict)
    facts: Json = field(default_factory=dict)

    def check(self, machine: Machine) -> None:
        worker = f"The Ray worker on {socket.gethostname()}"
        if self.version != __version__:
            raise QConvertError(f"{worker} has qconvert {__version__}, and this is {self.version}.")
        for path, expected in self.stamps.items():
            if (found := stamp(path)) != expected:
                seen = f"does not see {path}" if found is None else f"sees another {path}"
                raise QConvertError(f"{worker} {seen}. Every node needs the same storage, at the same path.")
        for what, agreed in self.facts.items():
            if (fact := machine.facts[what]) != agreed:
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


def describe(terms: Terms) -> Json:
    terms.check(machine := Machine([terms.device]))
    return machine.facts


def run(terms: Terms, work: Callable[..., Any], batch: Batch) -> tuple[list[Any], set[str]]:
    """The results, and the tensors that ran out of memory."""
    machine = Machine([terms.device])
    order: Order[int, Any] = Order(range(len(batch.items)), batch.sizes.__getitem__)
    with chdir(terms.folder) if os.access(terms.folder, os.X_OK) else nullcontext():
        terms.check(machine)
        with Crew(0, None, batch.room) as crew:
            if batch.computes:
                results = machine.compute(crew, lambda device, index: work(device, batch.items[index]), order)()
            else:
                results = machine.stream(crew, lambda index: work(batch.items[index]), order)()
        for file in batch.files:
            _os.fsync(file)
    return results, machine.crowded if batch.computes else set()
