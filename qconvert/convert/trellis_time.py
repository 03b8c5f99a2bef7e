"""Telling the user, before a conversion starts, how long a CPU will take to find the trellis codes."""

import logging
import time
from collections.abc import Sequence

import torch

from qconvert.execution.device import Device
from qconvert.methods.rounding import round_to_nearest
from qconvert.planning.jobs import TensorJob
from qconvert.planning.repacking import REPACK
from qconvert.schemes.grids import TRELLIS_RUN

_MIN_WEIGHTS = 2**20
_COLUMNS_PER_THREAD = 64


def announce_trellis_time(jobs: Sequence[TensorJob], device: Device) -> None:
    """Log a warning with an estimate from a timed sample. Without a handler, Python prints it to stderr."""
    qspecs = [
        job.qspec for job in jobs if job.entry.qspec and job.qspec.scheme.is_trellis and job.choice.method != REPACK
    ]
    weights = sum(qspec.shape[0] * qspec.shape[1] for qspec in qspecs)
    if weights < _MIN_WEIGHTS or device.kernels.NAME == "triton":
        return
    sample = torch.ones(TRELLIS_RUN, _COLUMNS_PER_THREAD * torch.get_num_threads(), device=device.torch)
    round_to_nearest(sample[:, :1].contiguous(), qspecs[0].scheme, device.kernels)  # this compiles the kernel
    started = time.perf_counter()
    round_to_nearest(sample, qspecs[0].scheme, device.kernels).codes.cpu()
    minutes = (time.perf_counter() - started) * weights / sample.numel() / 60
    duration = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{minutes:.1f} minutes"
    logging.getLogger("qconvert").warning(
        f"Finding the trellis codes of {weights / 1e6:,.0f} million weights will take about {duration} on this device. "
        "An NVIDIA GPU is much faster. An interrupted run can be continued with --resume."
    )
