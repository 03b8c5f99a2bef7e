"""Compiling a Numba loop on first use, and running it on several threads.

The threads are a plain pool. Numba's own threading layers fail either after a fork or with several calling threads.
"""

import ctypes
import inspect
import os
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_args

import numba
import torch
from numba import types
from numba.extending import register_jitable
from torch import Tensor

# The annotations of a loop's parameters, other than `int` and `float`. Each is a pointer to a contiguous tensor.
Floats = Annotated[Any, types.float32, torch.float32]
Doubles = Annotated[Any, types.float64, torch.float64]
Ints = Annotated[Any, types.uint32, torch.int32]
Bytes = Annotated[Any, types.uint8, torch.uint8]
Weights = Annotated[Any, types.uint16, torch.float32, torch.bfloat16, torch.float16]
_SCALARS: dict[type, tuple[Any, Any]] = {int: (types.int64, ctypes.c_int64), float: (types.float32, ctypes.c_float)}

_MIN_TASK_WEIGHTS = 2**17
"""A smaller task takes less time than waking a thread."""
_TASKS_PER_THREAD = 4

inlined = register_jitable(forceinline=True, error_model="numpy")
"""Marks a function that loops may call."""


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "qconvert-kernels")  # threads start when they are needed


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


@cache
def _source_checksum() -> int:
    return zlib.crc32(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("numba_*.py"))))


class Loop:
    """A function `(start, stop, ...)` that processes a range of items. It has one signature, so it compiles once."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function, self._lock = function, threading.Lock()
        self._annotations = list(inspect.get_annotations(function).values())[:-1]
        self._native: Callable[..., None] | None = None
        # Numba notices changes only in the function's own file. The name is part of its cache key.
        function.__qualname__ += f"_{_source_checksum():08x}"

    def compile(self, cached: bool) -> Any:
        parameters = [_SCALARS[a][0] if a in _SCALARS else types.CPointer(get_args(a)[1]) for a in self._annotations]
        return numba.cfunc(types.void(*parameters), cache=cached, error_model="numpy")(self._function)

    def _load(self) -> Callable[..., None]:
        with self._lock:
            if self._native is None:
                try:
                    self._compiled = self.compile(cached=True)
                except Exception:  # no cache folder is writable, the disk is full, or a cached file is damaged
                    self._compiled = self.compile(cached=False)
                parameters = [_SCALARS[a][1] if a in _SCALARS else ctypes.c_void_p for a in self._annotations]
                self._native = ctypes.CFUNCTYPE(None, *parameters)(self._compiled.address)  # it releases the GIL
            return self._native

    def __call__(self, items: int, item_weights: int, *arguments: Tensor | float | None) -> None:
        """Process `items` items of `item_weights` weights each. Nothing checks the tensors' sizes."""
        native = self._native or self._load()
        values: list[float | None] = []
        for argument, annotation in zip(arguments, self._annotations[2:], strict=True):
            if isinstance(argument, Tensor):
                if not (argument.is_cpu and argument.is_contiguous() and argument.dtype in get_args(annotation)):
                    raise TypeError(f"argument {len(values)} of {self._function.__name__} has the wrong type or layout")
                argument = argument.data_ptr()
            values.append(argument)

        threads = torch.get_num_threads()
        tasks = min(items, items * item_weights // _MIN_TASK_WEIGHTS, threads * _TASKS_PER_THREAD)
        if min(threads, tasks) <= 1:
            return native(0, items, *values)
        remaining = iter(range(tasks))

        def work(_keep_alive: object) -> None:  # Ctrl-C may end the caller while other threads still use its tensors
            for task in remaining:
                native(items * task // tasks, items * (task + 1) // tasks, *values)

        helpers = [_pool().submit(work, arguments) for _ in range(min(threads, tasks) - 1)]
        work(arguments)
        for helper in helpers:
            if not helper.cancel():
                helper.result()
