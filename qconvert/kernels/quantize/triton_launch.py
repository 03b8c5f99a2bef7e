"""Launching the quantization kernels, and compiling several of them at once beforehand."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime import driver

_lock = threading.Lock()
"""Multi-GPU runs launch from several threads, and Triton's dispatcher is not thread-safe."""
_compiling: ContextVar[set[Any] | None] = ContextVar("compiling", default=None)


def launch(kernel: Any, count: int, *arguments: Tensor | float | None, **constants: float) -> None:
    # Without fused multiply-adds, results match the torch reference bit for bit.
    options = {"enable_fp_fusion": False, **constants}
    with _lock:
        if (compiling := _compiling.get()) is None:
            kernel[(count,)](*arguments, **options)
        else:
            compiling.add(kernel.warmup(*arguments, grid=(count,), **options))


@contextmanager
def compile_only(device: torch.device) -> Iterator[None]:
    """Make this thread's launches compile their kernels for a GPU, in parallel, and not run them.

    The arguments may be CPU tensors, and outputs stay uninitialized. All kernels are ready on exit.
    """

    def build_launcher(future: Any) -> None:
        """Triton 3.6 also compiles a C launcher for each kernel. This only fills the disk cache with it.

        All launchers are modules of one name, so a thread can get another's when they are imported concurrently.
        """
        kernel = future.result() if isinstance(future, triton.FutureKernel) else future
        driver.active.launcher_cls(kernel.src, kernel.metadata)

    token = _compiling.set(kernels := set[Any]())
    try:
        with torch.cuda.device(device), ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
            yield
            list(pool.map(build_launcher, kernels))
    finally:
        _compiling.reset(token)
