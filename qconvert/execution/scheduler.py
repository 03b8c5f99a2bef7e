"""Running jobs on threads within a memory budget, and reporting progress.

Reading, hashing, writing and waiting for the GPU all release the GIL, so threads overlap them.
"""

import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar

from qconvert import _os

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[int, int], None]
"""Called with the bytes done and the total bytes, from any thread."""

IN_FLIGHT_BYTES = 768 * 2**20
"""The most bytes of source tensors on one device at a time. A larger tensor is processed alone."""


class Scheduler:
    """Leaving the `with` block drops the jobs that have not started, and waits for the others."""

    def __init__(self, total_bytes: int, progress: Progress | None, in_flight: int | None = None) -> None:
        """`in_flight` may lower IN_FLIGHT_BYTES."""
        self.max_in_flight = IN_FLIGHT_BYTES if in_flight is None else min(in_flight, IN_FLIGHT_BYTES)
        self._total, self._done, self._progress = total_bytes, 0, progress
        self._pools: list[ThreadPoolExecutor] = []
        self._futures: list[Future[Any]] = []
        self._stops: list[Callable[[], None]] = []
        self._in_flight = Counter[int]()
        self._stopping = False
        self._changed = threading.Condition()
        self.advance(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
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
        """Register a function that cancels remote jobs."""
        self._stops.append(stop)

    def start(
        self, work: Callable[[Item], Result], items: Iterable[Item], size: Callable[[Item], int], threads: int = 0
    ) -> Callable[[], list[Result]]:
        """Start jobs, and return a function that waits for their results.

        Give `threads` for jobs that hold their tensor in memory. Other jobs do not count against the memory budget.
        """
        return self.start_on_devices([work], items, size, threads)

    def start_on_devices(
        self,
        workers: Sequence[Callable[[Item], Result]],
        items: Iterable[Item],
        size: Callable[[Item], int],
        threads: int,
    ) -> Callable[[], list[Result]]:
        """`start` for several devices, given one work function for each. Threads and memory are per device."""
        device_indices, thread = itertools.cycle(range(len(workers))), threading.local()

        def assign_device() -> None:
            thread.device = next(device_indices)

        def run(item: Item) -> Result:
            device, nbytes = thread.device, size(item) if threads else 0
            with self._changed:
                self._changed.wait_for(lambda: self._stopping or self._fits(device, nbytes))
                if self._stopping:
                    raise InterruptedError
                self._in_flight[device] += nbytes
            try:
                result: Result = workers[device](item)
            finally:
                with self._changed:
                    self._in_flight[device] -= nbytes
                    self._changed.notify_all()
            self.advance(size(item))
            return result

        def results() -> list[Result]:
            done, running = set[Future[Any]](), set(self._futures)
            while running and not any(future.exception() for future in done):
                done, running = wait(running, _os.MAX_WAIT_SECONDS, FIRST_EXCEPTION)
            for future in self._futures:
                if future.done():
                    future.result()
            return [future.result() for future in futures]

        self._pools.append(
            ThreadPoolExecutor(len(workers) * threads or min(4, os.cpu_count() or 1), initializer=assign_device)
        )
        futures = [self._pools[-1].submit(run, item) for item in items]
        self._futures += futures
        return results

    def _fits(self, device: int, nbytes: int) -> bool:
        return not nbytes or not self._in_flight[device] or self._in_flight[device] + nbytes <= self.max_in_flight

    def advance(self, count: int) -> None:
        with self._changed:
            self._done += count
            if self._progress:
                self._progress(self._done, self._total)
