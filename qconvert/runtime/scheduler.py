"""Running jobs on threads, within a memory budget, with progress. Free of torch.

Reading, hashing, writing and waiting for the GPU all release the interpreter lock, so threads overlap them.
"""

import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from types import TracebackType
from typing import Any, Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all, from any thread."""

IN_FLIGHT_BYTES = 768 * 2**20
"""Tensors held at once on a device add up to no more than this. A larger one is handled alone."""


class Scheduler:
    """Leaving the `with` block drops the jobs that have not started, and waits for the others."""

    def __init__(self, total_bytes: int, progress: Progress | None, in_flight: int | None = None) -> None:
        """`in_flight` may lower IN_FLIGHT_BYTES."""
        self.room = IN_FLIGHT_BYTES if in_flight is None else min(in_flight, IN_FLIGHT_BYTES)
        self._total, self._done, self._progress = total_bytes, 0, progress
        self._pools: list[ThreadPoolExecutor] = []
        self._futures: list[Future[Any]] = []
        self._stops: list[Callable[[], None]] = []
        self._held = Counter[int]()
        self._stopping = False
        self._changed = threading.Condition()
        self.advance(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
        for pool in self._pools:
            pool.shutdown()
        for stop in self._stops:
            stop()

    def at_exit(self, stop: Callable[[], None]) -> None:
        """For jobs that run elsewhere."""
        self._stops.append(stop)

    def start(
        self, work: Callable[[Item], Result], items: Iterable[Item], size: Callable[[Item], int], threads: int = 0
    ) -> Callable[[], list[Result]]:
        """Start jobs, and return a function that waits for their results.

        Give `threads` for jobs that hold their tensor in memory. Without it they are taken to stream.
        """
        return self.spread([work], items, size, threads)

    def spread(
        self,
        works: Sequence[Callable[[Item], Result]],
        items: Iterable[Item],
        size: Callable[[Item], int],
        threads: int,
    ) -> Callable[[], list[Result]]:
        """`start` for several devices, with a way to do a job on each. Each has threads, and room, of its own."""
        seats, thread = itertools.cycle(range(len(works))), threading.local()

        def sit() -> None:
            thread.seat = next(seats)

        def run(item: Item) -> Result:
            seat, held = thread.seat, size(item) if threads else 0
            with self._changed:
                self._changed.wait_for(
                    lambda: self._stopping or not held or not self._held[seat] or self._held[seat] + held <= self.room
                )
                if self._stopping:
                    raise InterruptedError
                self._held[seat] += held
            try:
                result: Result = works[seat](item)
            finally:
                with self._changed:
                    self._held[seat] -= held
                    self._changed.notify_all()
            self.advance(size(item))
            return result

        def results() -> list[Result]:
            wait(self._futures, return_when=FIRST_EXCEPTION)
            for future in self._futures:
                if future.done():
                    future.result()
            return [future.result() for future in futures]

        self._pools.append(ThreadPoolExecutor(len(works) * threads or min(4, os.cpu_count() or 1), initializer=sit))
        futures = [self._pools[-1].submit(run, item) for item in items]
        self._futures += futures
        return results

    def advance(self, count: int) -> None:
        with self._changed:
            self._done += count
            if self._progress:
                self._progress(self._done, self._total)
