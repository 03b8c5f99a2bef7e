"""Opening devices quickly. Importing torch can take half of a run, so CUDA starts in parallel with it."""

from __future__ import annotations

import ctypes
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from qconvert import _os

if TYPE_CHECKING:
    import torch

    from qconvert.execution.device import Device


def _init_cuda(index: int) -> None:
    """Initialize the driver, the primary context and Triton. Errors are ignored, since torch reports them later."""
    with suppress(Exception):
        driver, device, context = ctypes.CDLL(_os.CUDA_DRIVER), ctypes.c_int(), ctypes.c_void_p()
        if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(device), index) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
            from triton.backends.nvidia.driver import CudaUtils
            from triton.runtime.cache import triton_key

            CudaUtils()  # on a first run, this compiles a C module
            triton_key()  # hashes Triton's library for its cache key, and remembers the result


def start_devices(names: Sequence[str | torch.device]) -> list[Device]:
    for name in names if "torch" not in sys.modules else ():
        if gpu := re.fullmatch(r"auto|cuda(?::(\d{1,3}))?", str(name)):
            threading.Thread(target=_init_cuda, args=(int(gpu[1] or 0),)).start()
    from qconvert.execution.device import open_device

    return [open_device(name) for name in names]


def start_device(name: str | torch.device) -> Device:
    return start_devices([name])[0]
