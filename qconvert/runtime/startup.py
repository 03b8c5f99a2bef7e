"""Getting to a working device quickly. Importing torch is half of a run, so other set-up goes on beside it."""

from __future__ import annotations

import ctypes
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from qconvert.runtime.device import Device


def _wake_cuda(index: int) -> None:
    """Start the driver, the context that torch will adopt, and Triton. A failure is met again, and reported, later."""
    with suppress(Exception):
        driver, card, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
        if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(card), index) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), card)
            from triton.runtime.cache import triton_key

            triton_key()  # hashes Triton's own library, once, to name its cache


def start_devices(names: Sequence[str | torch.device]) -> list[Device]:
    for name in names if "torch" not in sys.modules else ():
        if gpu := re.fullmatch(r"auto|cuda(?::(\d{1,3}))?", str(name)):
            threading.Thread(target=_wake_cuda, args=(int(gpu[1] or 0),)).start()
    from qconvert.runtime.device import open_device

    return [open_device(name) for name in names]


def start_device(name: str | torch.device) -> Device:
    return start_devices([name])[0]
